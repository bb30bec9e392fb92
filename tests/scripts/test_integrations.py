"""Weights & Biases, Optuna and examples/dqn.py."""

import os
import re
import subprocess
import sys
from collections import Counter

import optuna
import pytest
from wandb.proto.wandb_internal_pb2 import Record

from examples import dqn
from helpers import CATCH, ROOT, der, edited, flags, spy


def records(path):
    """An offline W&B log: a header, and then records in pieces that cross no block of 32 kB."""
    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_gets_each_point_once_a_failure_as_a_failure_and_one_id_for_a_continued_run(tmp_path):
    fault = "        assert 'FAIL' not in os.environ\n        loss.backward()"
    copy = edited(der, tmp_path / "idea.py", "        loss.backward()", fault)
    command = [
        sys.executable,
        copy,
        *flags(CATCH),
        "--track",
        "--run-dir",
        "runs/a",
        "--checkpoint-seconds",
        "0",
    ]
    variables = os.environ | dict(
        WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=str(tmp_path), PYTHONPATH=str(ROOT)
    )
    assert subprocess.run(command, cwd=tmp_path, env=variables | {"FAIL": ""}).returncode == 1
    assert subprocess.run(command, cwd=tmp_path, env=variables).returncode == 0
    logs = [list(records(path)) for path in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))]
    assert [r.exit.exit_code for log in logs for r in log if r.HasField("exit")] == [1, 0]
    assert len({r.run.run_id for log in logs for r in log if r.HasField("run")}) == 1
    counts = Counter(item.key or "/".join(item.nested_key) for r in logs[1] for item in r.history.item)
    assert counts["eval/episodic_return"] == 1 and counts["charts/episodic_return"] <= 2
    assert not [path for path in (tmp_path / "runs/a").iterdir() if path.is_dir()]


def test_the_manuals_optuna_study_outlives_a_trial_that_diverges(tmp_path, monkeypatch):
    pages = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    (snippet,) = [code for code in re.findall(r"(?s)```python\n(.*?)```", pages) if "optuna" in code]
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(snippet.replace("600", "306").replace("n_trials=4", "n_trials=2"), names)
    failed, done = names["study"].trials
    assert failed.state == optuna.trial.TrialState.FAIL and -1 <= done.value <= 1


@pytest.mark.parametrize("flag", ["adat", "rqdia"])
def test_each_loss_changes_what_the_example_dqn_learns(flag, monkeypatch):
    evaluations = spy(monkeypatch, dqn, "evaluate")
    for options in ({}, {}, {flag: True}):
        dqn.train(steps=205, **options)
    plain, again, other = (arguments[0].encoder[0].weight for arguments, _ in evaluations)
    assert plain.equal(again) and not plain.equal(other)
