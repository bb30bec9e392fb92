"""The list of single runs, and ADAT's loss in it."""

import json
import subprocess
import sys

import pytest
from torch.utils.tensorboard import SummaryWriter

import list_runs


def printed(capsys, *argv):
    """The cells of each line about maze."""
    list_runs.main([str(word) for word in argv])
    lines = capsys.readouterr().out.splitlines()
    return [line.strip("| ").split(" | ") for line in lines if line.startswith("| maze")]


@pytest.fixture
def run(tmp_path):
    evaluations = [{"step": 1000, "returns": [1, 3], "train_returns": [7]}]
    result = dict(format=1, script="adat_ppo_procgen", method="PPO+ADAT", env="maze", seed=4, steps=1000)
    result |= dict(score=2, args={}, evaluations=evaluations, device="cuda")
    (tmp_path / "result.json").write_text(json.dumps(result))
    return tmp_path


def test_procgen_has_a_line_for_each_set_of_levels_and_no_column_without_adat(run, capsys):
    assert printed(capsys, run) == [
        ["maze, test", "4", "format-1", "cuda", "2.00 ± 1.00"],
        ["maze, training", "4", "format-1", "cuda", "7.00"],
    ]


def test_the_last_tenth_of_the_logs_is_kept_as_one_line_which_serves_without_them(run, capsys):
    # The first process was killed after its checkpoint at step 940.
    for purge_step, values in ((0, {900: 9, 940: 0.2, 950: 9, 960: 9}), (941, {950: 0.3, 1000: 0.7})):
        with SummaryWriter(run, purge_step=purge_step) as writer:
            for step, value in values.items():
                writer.add_scalar("losses/adat_off_diagonal", value, step)
                writer.add_scalar("losses/adat_base_rate_entropy", 2 * value, step)
    lines = printed(capsys, run)
    assert lines[0][-1] == "0.400 / 0.800"
    assert not (run / "adat_losses.csv").exists()
    assert printed(capsys, run, "--keep-losses") == lines
    assert (run / "adat_losses.csv").read_text().split() == ["step,loss,entropy", "1000,0.4,0.8"]
    for path in run.glob("events*"):
        path.unlink()
    assert printed(capsys, run, "--keep-losses") == lines


def test_a_csv_of_every_step_is_read_and_left_as_it_is(run, capsys):
    long = "step,loss,entropy\n100,9,9\n950,0.25,0.5\n1000,0.75,1.0\n"
    (run / "adat_losses.csv").write_text(long)
    assert printed(capsys, run, "--keep-losses")[0][-1] == "0.500 / 0.750"
    assert (run / "adat_losses.csv").read_text() == long


@pytest.mark.parametrize("content", ["step,loss,entropy\n1000,0.5\n", "step,loss\n1000,0.5\n", ""])
def test_a_damaged_csv_is_named(run, capsys, content):
    (run / "adat_losses.csv").write_text(content)
    with pytest.raises(SystemExit, match="adat_losses.csv is damaged"):
        printed(capsys, run)


def test_the_command_imports_no_torch(run):
    command = [sys.executable, "-X", "importtime", list_runs.__file__, run]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tensorboard" in imported and "torch" not in imported
