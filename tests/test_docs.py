"""The manual's code runs, and its links lead somewhere."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

from adat_rqdia.scripts import load_script
from helpers import CATCH, ROOT, adat, der, learner, logged, ppo

PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]


def snippet(word):
    blocks = re.findall(r"(?s)```(?:python|diff)\n(.*?)```", "".join(page.read_text() for page in PAGES))
    (found,) = [block for block in blocks if word in block]
    return found


def test_the_readmes_snippet_trains_an_encoder_of_fixed_size_with_both_losses():
    names = {}
    exec(snippet("update_keys"), names)
    assert names["adat"] > 0 and names["rqdia"] > 0
    for parameter in (names["encoder"][0].weight, names["q_head"].weight, names["contrast"].W):
        assert parameter.grad.any() and parameter in names["optimizer"].state


def test_a_model_loads_and_plays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adat.train(adat.Args(**CATCH, run_dir="RUN"))
    names = {}
    exec(snippet("RUN/model.pt"), names)
    assert names["score"] in (-1, 1)


def test_the_edit_applies_and_its_loss_is_logged(tmp_path):
    text = der.SOURCE
    for hunk in snippet("q_penalty").split("@@\n"):
        old, new = re.sub(r"(?m)^\+.*\n|^ ", "", hunk), re.sub(r"(?m)^[+ ]", "", hunk)
        text = text.replace(old, new)
    (tmp_path / "idea.py").write_text(text)
    idea = load_script(tmp_path / "idea.py")
    idea.train(
        idea.Args(**CATCH | dict(total_timesteps=100, learning_starts=99), q_penalty=1, run_dir=tmp_path)
    )
    assert logged(tmp_path)["losses/q_penalty"][0][1] > 0


@pytest.mark.skipif(not shutil.which("patch"), reason="needs patch")
def test_the_patch_gives_adat_an_adam_of_its_own(tmp_path):
    command = ["patch", "-o", tmp_path / "own_adam.py", ppo.__file__, ROOT / "results/own_adam.patch"]
    subprocess.run(command, check=True)
    patched, (_, rollout) = load_script(tmp_path / "own_adam.py"), learner(ppo)
    agent = patched.Agent(patched.Args(), (6, 64, 64), 15, torch.device("cpu"))
    agent.update(rollout, torch.arange(16))
    weights = [agent.policy.weight, agent.encoder.norm.weight, agent.contrast.W]
    assert [weight in agent.optimizer.state for weight in weights] == [True, True, False]
    assert [weight in agent.adat_optimizer.state for weight in weights] == [False, True, True]


def test_adats_diagnostic():
    queries, keys, actions = torch.randn(5, 3), torch.randn(5, 3), torch.tensor([0, 1, 0, 2, 0])
    logs, p = {}, (queries.double() @ keys.double().T).sigmoid().numpy()
    exec(snippet("adat_off_diagonal"), vars(adat) | locals())
    chances = [p[i, j] if actions[i] == actions[j] else 1 - p[i, j] for i, j in np.ndindex(5, 5) if i != j]
    assert logs["adat_off_diagonal"].item() == pytest.approx(-np.log(chances).mean())
    assert logs["adat_base_rate_entropy"].item() == pytest.approx(-0.3 * np.log(0.3) - 0.7 * np.log(0.7))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
