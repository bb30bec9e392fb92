"""The scripts repeat each other on purpose. These tests keep the copies from drifting apart."""

import ast
import itertools
import re
import sys
import tokenize
from pathlib import Path

import pytest
import torch

import saliency
from helpers import ROOT, adat, der, drq, images, name_of, ppo

SCRIPTS = [ppo, adat, der, drq]
# Names that scripts of different families use for different things.
OWN = set("Agent Args Encoder Replay SCRIPT STACK evaluate find_game make_env make_own_env train".split())
OWN |= {"random_translate", "rqdia_loss"}


def definitions(script):
    """Source text by name, with decorators and comments, of top-level definitions and of methods."""
    lines, found = Path(script.__file__).read_text().splitlines(), {}

    def visit(nodes, prefix):
        for node in nodes:
            if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
                name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
                first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
                found[prefix + name] = lines[first - 1 : node.end_lineno]
                if isinstance(node, ast.ClassDef):
                    visit(node.body, name + ".")

    visit(ast.parse("\n".join(lines)).body, "")
    return found


def differing(a, b):
    a, b = definitions(a), definitions(b)
    return {name for name in a.keys() & b.keys() if a[name] != b[name]}


@pytest.mark.parametrize("a, b", list(itertools.combinations(SCRIPTS, 2)), ids=name_of)
def test_shared_definitions_are_identical(a, b):
    assert {name.split(".")[0] for name in differing(a, b)} <= OWN
    assert len({Path(s.__file__).read_text().split("# ---- The run folder")[1] for s in (a, b)}) == 1


def test_the_atari_scripts_differ_only_in_their_papers():
    methods = {"Args.method", "Agent.__init__", "Agent.act", "Agent.update"}
    assert differing(adat, der) == {"SCRIPT", "Args", "Agent", "Replay"} | methods


@pytest.mark.parametrize("script", SCRIPTS, ids=name_of)
def test_a_script_stays_short(script):
    text = Path(script.__file__).read_text()
    assert text.count("\n") <= 600 and text.partition("# ---- The run folder")[2].count("\n") <= 110
    if sys.version_info < (3, 12):  # from then on, an f-string is many tokens
        tokens = tokenize.generate_tokens(iter(text.splitlines(True)).__next__)
        assert sum(bool(token.string.strip()) and token.type != tokenize.COMMENT for token in tokens) < 6200


def test_replay_and_the_networks_work_when_pasted_elsewhere():
    elsewhere, found = {}, definitions(der)
    names = "STACK ATOMS Encoder NoisyLinear QNetwork Replay".split()
    imports = [
        "import torch, torch.nn.functional as F",
        "from torch import Tensor, nn",
        "from typing import Any",
    ]
    exec("\n".join(imports + [line for name in names for line in found[name]]), elsewhere)
    replay, obs = elsewhere["Replay"](10, (4, 84, 84), 1, 0.9), images(4, 84, 84)
    replay.start_episode(obs)
    replay.add(0, 25.0, obs, True)
    slots, _ = replay.sample(2, torch.tensor(1.0))
    network = elsewhere["QNetwork"](elsewhere["Encoder"](4, 75), 3, 0, 100)
    assert replay.returns[slots].tolist() == [25, 25]
    assert (network.q_values(network(replay.observations(slots))) - 50).abs().max() < 5


@pytest.mark.parametrize("script", SCRIPTS, ids=name_of)
def test_inline_metadata_asks_for_what_requirements_txt_does(script):
    block = re.search(r"(?ms)^# /// script$(.*?)^# ///$", Path(script.__file__).read_text())[1].replace(
        "\n#", "\n"
    )
    needs = ast.literal_eval(block.partition("dependencies = ")[2])
    listed = {line.partition(";")[0] for line in (ROOT / "requirements.txt").read_text().splitlines()}
    assert {need.partition(";")[0] for need in needs} <= listed and len(needs) > 6


def test_public_functions_work_when_pasted_elsewhere():
    obs, x, actions, row = images(3, 2, 6, 6), torch.rand(3, 3), torch.tensor([0, 1, 0]), torch.rand(3)
    for script, name, arguments in [
        (adat, "random_translate", [obs]),
        (ppo, "adat_loss", [x, x, actions]),
        (saliency, "saliency_map", [lambda batch: batch.float().mean((1, 2, 3)), obs[0]]),
        (ppo, "compute_gae", [x, x, x > 0.5, row, 0.9, 0.8]),
        (adat, "unbiased_sample", [torch.tensor(9), 4]),
        (der, "project_distribution", [x, row, row, torch.linspace(-1, 1, 3)]),
        (der, "random_shift", [obs]),
        (der, "rqdia_loss", [x, x.T]),
        (drq, "rqdia_loss", [lambda features, actions: (features * actions).T, x, x.T, x]),
    ]:
        elsewhere, results = {}, []
        imports = [
            "from collections.abc import Callable",
            "import torch, torch.nn.functional as F",
            "from torch import Tensor",
        ]
        exec("\n".join(imports + definitions(script)[name]), elsewhere)
        for function in (elsewhere[name], getattr(script, name)):
            torch.manual_seed(0)
            results.append(function(*arguments))
        assert torch.equal(*results), name
