"""tools/list_runs.py, on runs of the real scripts and on the published ones."""

import json
from statistics import fmean, stdev

import pytest
from torch.utils.tensorboard import SummaryWriter

import list_runs
from helpers import CATCH, ROOT, adat, logged, result_in, tiny


def printed(capsys, *argv):
    capsys.readouterr()
    list_runs.main([str(word) for word in argv])
    return capsys.readouterr().out


def cells(page, game):
    return [line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith(f"| {game}")]


def test_a_real_run_is_listed_alike_from_its_logs_and_from_the_kept_losses(tmp_path, capsys):
    settings = CATCH | dict(total_timesteps=200, learning_starts=95, eval_frequency=150, eval_episodes=20, batch_size=8)
    adat.train(tiny(adat, **settings, run_dir=tmp_path))
    result, logs, before = result_in(tmp_path), logged(tmp_path), set(tmp_path.iterdir())
    scores = [f"{fmean(e['returns']):.1f} ± {stdev(e['returns']) / 20**0.5:.1f}" for e in result["evaluations"]]
    losses = " / ".join(f"{dict(logs[tag])[200]:.3f}" for tag in list_runs.TAGS)  # step 100 is not in the last tenth
    page = printed(capsys, tmp_path)
    assert cells(page, "examples") == [[CATCH["env"], "1", result["code"], "cpu", *scores, losses]]
    assert set(tmp_path.iterdir()) == before

    assert printed(capsys, tmp_path, "--keep-losses") == page
    for path in tmp_path.glob("events*"):
        path.unlink()
    assert printed(capsys, tmp_path, "--keep-losses") == page == printed(capsys, tmp_path)


@pytest.fixture
def run(tmp_path):
    evaluations = [{"step": 1000, "returns": [1, 3], "train_returns": [7]}]
    result = dict(format=1, script="adat_ppo_procgen", method="PPO+ADAT", env="maze", seed=4, steps=1000, score=2)
    (tmp_path / "result.json").write_text(json.dumps(result | dict(args={}, evaluations=evaluations, device="cuda")))
    return tmp_path


def test_procgen_has_a_line_for_each_set_of_levels_and_no_column_without_adat(run, capsys):
    assert cells(printed(capsys, run), "maze") == [
        ["maze, test", "4", "format-1", "cuda", "2.0 ± 1.0"],
        ["maze, training", "4", "format-1", "cuda", "7.0"],
    ]


def test_what_a_killed_process_logged_after_its_checkpoint_does_not_count(run, capsys):
    for purge_step, values in ((0, {900: 9, 940: 0.2, 950: 9, 960: 9}), (941, {950: 0.3, 1000: 0.7})):
        with SummaryWriter(run, purge_step=purge_step) as writer:
            for step, value in values.items():
                writer.add_scalar(list_runs.TAGS[0], value, step)
                writer.add_scalar(list_runs.TAGS[1], 2 * value, step)
    assert cells(printed(capsys, run), "maze")[0][-1] == "0.400 / 0.800"


def test_bad_input_is_named(run, capsys):
    (run / "empty").mkdir()
    (run / list_runs.LOSSES).write_text("step,loss,entropy\n1000,0.5\n")
    for argv, cause in ([], "name at least"), ([run / "x"], "not a folder"), ([run / "empty"], "no finished run"):
        with pytest.raises(SystemExit, match=cause):
            printed(capsys, *argv)
    with pytest.raises(SystemExit, match="adat_losses.csv is damaged"):
        printed(capsys, run)


def test_the_published_list_is_made_from_the_published_runs(capsys):
    assert printed(capsys, ROOT / "results") == (ROOT / "docs/results/runs.md").read_text("utf-8")
