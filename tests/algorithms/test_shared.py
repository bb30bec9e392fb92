"""The scripts repeat each other on purpose. These tests keep the copies from drifting apart."""

import ast
import itertools
import re
from pathlib import Path

import pytest
import torch

import saliency
from helpers import ROOT, adat, der, drq, images, name_of, ppo

SCRIPTS = [ppo, adat, der, drq]
# Names that scripts of different families use for different things.
OWN = {
    *("AFFIXES", "Agent", "Args", "Encoder", "Replay", "SCRIPT", "STACK"),
    *("benchmark_envs", "evaluate", "make_env", "rqdia_loss", "rqdia_term", "train"),
}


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
    assert len({Path(s.__file__).read_text().split("# ---- Plumbing")[1] for s in (a, b)}) == 1


def test_the_atari_scripts_differ_only_in_their_papers():
    methods = {"Args.__post_init__", "Args.method", "Agent.__init__", "Agent.q_values", "Agent.update"}
    assert differing(adat, der) == {"SCRIPT", "Args", "Agent"} | methods


@pytest.mark.parametrize("script", SCRIPTS, ids=name_of)
def test_inline_metadata_asks_for_what_requirements_txt_does(script):
    block = re.search(r"(?ms)^# /// script$(.*?)^# ///$", Path(script.__file__).read_text())[1].replace("\n#", "\n")
    needs = ast.literal_eval(block.partition("dependencies = ")[2])
    listed = {line.partition(";")[0] for line in (ROOT / "requirements.txt").read_text().splitlines()}
    assert {need.partition(";")[0] for need in needs} <= listed and len(needs) > 6


def test_public_functions_work_when_pasted_elsewhere():
    obs, x, actions, row = images(3, 2, 6, 6), torch.rand(3, 3), torch.tensor([0, 1, 0]), torch.rand(3)
    for script, name, arguments in [
        (ppo, "random_translate", [obs]),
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
