"""The command line and the run folder. The plumbing is identical in all scripts, so its details are tried on one."""

import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import filelock
import pytest
import torch
from helpers import ALL_SCRIPTS, CPU, ROOT, TINY, adat, der, drq, logged, name_of, ppo, same_weights, tiny, weights_in


def flags(settings):
    return [text for name, value in settings.items() for text in (ppo.flag(name), str(value))]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


# For each script: changes to its tiny settings, its update, and the calls of that which get SIGTERM and then SIGKILL.
BREAKS = {
    ppo: ({"num_steps": 32, "total_timesteps": 192}, "Agent.update", 4, 4),
    adat: ({"total_timesteps": 230, "learning_starts": 190, "buffer_size": 50}, "Agent.update", 5, 20),
    der: ({"total_timesteps": 230, "learning_starts": 190}, "Agent.update", 5, 20),
    drq: ({"total_timesteps": 2400, "learning_starts": 11, "buffer_size": 8}, "Agent.update_critic", 2, 9),
}


@pytest.mark.parametrize("script", ALL_SCRIPTS, ids=name_of)
def test_a_broken_run_ends_as_the_unbroken_one_alone_in_an_empty_folder(script, tmp_path):
    changes, update, term_at, kill_at = BREAKS[script]
    settings = TINY[script] | changes | {"eval_episodes": 1}
    command = [*flags(settings), "--no-cuda"]
    shutil.copy(script.__file__, tmp_path)

    def launch(*start):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.run(
            [sys.executable, *start, *command], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    def interrupt(function, call, number):
        return launch(ROOT / "tests/interrupt.py", script.SCRIPT, function, str(call), number)

    stopped = interrupt(update, term_at, "SIGTERM")
    assert stopped.returncode == 128 + signal.SIGTERM and "Traceback" not in stopped.stderr, stopped.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert 0 < torch.load(folder / "checkpoint.pt", weights_only=True)["step"] < settings["total_timesteps"]
    assert interrupt(update, kill_at, "SIGKILL").returncode == -signal.SIGKILL
    assert interrupt("evaluate", 1, "SIGINT").returncode == 128 + signal.SIGINT
    assert not (folder / "result.json").exists()
    done = launch(f"{script.SCRIPT}.py")
    assert done.returncode == 0, done.stderr
    assert "device cpu" in done.stdout.splitlines()[0] and folder.name in done.stdout.splitlines()[0]

    # The unbroken run evaluates twice as often, which must change nothing.
    unbroken, half = tmp_path / "unbroken", settings["total_timesteps"] // 2
    score = script.train(tiny(script, **changes, run_dir=unbroken, eval_frequency=half))
    assert same_weights(weights_in(folder), weights_in(unbroken)) and not (folder / "checkpoint.pt").exists()
    result = result_in(folder)
    assert result["evaluations"] == result_in(unbroken)["evaluations"][1:] and result["score"] == score
    assert (result["format"], result["script"], result["env"]) == (1, script.SCRIPT, settings["env"])
    ours, theirs = logged(folder), logged(unbroken)
    assert ours.keys() == theirs.keys() > {"eval/episodic_return", "hyperparameters/text_summary"}
    for tag, points in ours.items():
        assert len(dict(points)) == len(points), tag
        assert points == theirs[tag] or not tag.startswith(("losses", "charts/episodic")), tag


@pytest.fixture
def run(monkeypatch, tmp_path):
    """A quick Atari run whose evaluations score 1, 9, 3; it can be stopped at a step."""
    scores = itertools.cycle([1, 9, 3])
    monkeypatch.setattr(der, "evaluate", lambda *_: {"returns": [next(scores)]})
    monkeypatch.chdir(tmp_path)
    add = der.Replay.add

    def start(stop_at=None, **changes):
        def adding(replay, step):
            add(replay, step)
            if replay.frames_added - 1 == stop_at:
                signal.raise_signal(signal.SIGTERM)

        monkeypatch.setattr(der.Replay, "add", adding)
        return der.train(tiny(der, **{"run_dir": tmp_path / "run", "learning_starts": 55} | changes))

    start.folder = tmp_path / "run"
    return start


@pytest.fixture
def stopped(run):
    with pytest.raises(SystemExit, match="143"):
        run(stop_at=30)
    return run


def test_the_score_is_the_last_evaluation_and_a_finished_run_is_left_alone(run, capsys):
    handler = signal.getsignal(signal.SIGINT)
    assert run(eval_frequency=20) == 3 == result_in(run.folder)["score"]
    assert logged(run.folder)["eval/episodic_return"] == [(20, 1), (40, 9), (60, 3)]
    before = files(run.folder)
    capsys.readouterr()
    assert run(eval_frequency=20, cudagraphs=True) == 3 and "Score 3" in capsys.readouterr().out
    assert files(run.folder) == before and signal.getsignal(signal.SIGINT) is handler


def test_checkpoints_are_written_by_the_clock(run, monkeypatch):
    monkeypatch.setattr(der, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(der.Agent, "update", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(learning_starts=5)
    assert torch.load(run.folder / "checkpoint.pt", weights_only=True)["step"] == 4


def test_a_broken_pipe_still_saves(run, monkeypatch):
    """Ctrl-C ends `tee` too, and the progress bar meets that before the loop meets the signal."""

    def update(bar, steps):
        if bar.n == 9:
            signal.raise_signal(signal.SIGINT)
            raise BrokenPipeError
        bar.n += steps

    monkeypatch.setattr(der.tqdm, "update", update)
    with pytest.raises(SystemExit, match="130"):
        run()
    assert torch.load(run.folder / "checkpoint.pt", weights_only=True)["step"] == 10


def test_other_settings_are_refused_by_name(stopped):
    before = files(stopped.folder)
    with pytest.raises(SystemExit, match=r"--seed 1 \(now 2\), --gamma 0.99 \(now 0.5\)"):
        stopped(seed=2, gamma=0.5)
    with pytest.raises(SystemExit, match="holds a run of rqdia_der_atari"):
        adat.train(tiny(adat, run_dir=stopped.folder))
    assert files(stopped.folder) == before


def test_a_live_run_is_refused(stopped):
    with filelock.FileLock(stopped.folder / ".lock"), pytest.raises(SystemExit, match="another process"):
        stopped()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("damage", ["cut", "flip", "empty", "code", "newer"])
def test_a_damaged_checkpoint_is_refused_and_kept(stopped, damage):
    path = stopped.folder / "checkpoint.pt"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    if damage in ("code", "newer"):
        torch.save(torch.load(path, weights_only=True) | {"format": Trap() if damage == "code" else 2}, path)
    else:
        path.write_bytes({"cut": data[:5000], "flip": data, "empty": b""}[damage])
    before = files(stopped.folder)
    with pytest.raises(SystemExit, match="format 2" if damage == "newer" else "checkpoint.pt is damaged"):
        stopped()
    assert files(stopped.folder) == before and not os.path.exists("unpickled")


def test_a_full_disk_leaves_the_checkpoint_before(stopped):
    before, limits = files(stopped.folder)["checkpoint.pt"], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(SystemExit, match="cannot write .*checkpoint.pt"):
            stopped(stop_at=40)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(stopped.folder)["checkpoint.pt"] == before and not list(stopped.folder.glob("*.tmp"))
    assert stopped() == 1


def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(run):
    with pytest.raises(SystemExit, match="not finite at step 60"):
        run(learning_rate=1e30, eval_frequency=50)
    assert torch.load(run.folder / "checkpoint.pt", weights_only=True)["step"] == 50
    assert not (run.folder / "result.json").exists()


def test_a_stranger_s_model_is_not_overwritten(run):
    run.folder.mkdir()
    torch.save({"layer": torch.ones(2)}, run.folder / "model.pt")
    with pytest.raises(SystemExit, match="not from this program"):
        run()
    assert list(files(run.folder)) == ["model.pt"]


def test_the_folder_name_depends_on_settings_and_not_on_the_device():
    def folder(**changes):
        return der.Run(der.Args(**changes), CPU, {}).folder

    assert folder().as_posix().startswith("runs/ms_pacman__rqdia_der_atari__1__")
    assert folder() == folder(cuda=False, cudagraphs=True) != folder(gamma=0.9)
    assert folder(exp_name="../a b/c").parent.name == "runs"


@pytest.mark.parametrize(
    "script, meant, spellings",
    [
        (ppo, "bigfish", ["BigFish", " big_fish ", "procgen:procgen-bigfish-v0"]),
        (der, "ms_pacman", ["MsPacman", "ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4", "Ms. Pac-Man", "mspacman"]),
        (der, "qbert", ["Q*bert", "QbertDeterministic-v4"]),
        (drq, "ball_in_cup_catch", ["Ball In Cup Catch", "ball_in_cup-catch", "cup_catch"]),
        (drq, "cheetah_run", ["cheetah-run", "dm_control/cheetah-run-v0"]),
    ],
    ids=name_of,
)
def test_names_as_people_type_them(script, meant, spellings):
    assert {script.find_env(name) for name in [meant, *spellings]} == {meant}


@pytest.mark.parametrize(
    "script, line, message",
    [
        (ppo, "--env-id bigfsh", "nearest names are bigfish"),
        (ppo, "--gamma 1.5", "--gamma must be from 0 to 1"),
        (ppo, "--learning-rate nan", "--learning-rate"),
        (ppo, "--aux-coef inf", "--aux-coef"),
        (ppo, "--total-timesteps 100", "at least a rollout"),
        (ppo, "--num-minibatches 7", "must divide"),
        (der, "--env pacmn", "nearest names are pacman"),
        (der, "--env warlords", "two players"),
        (der, "--buffer-size 8", "at least --batch-size"),
        (adat, "--seed -1", "--seed"),
        (adat, "--buffer-size 100000000000 --total-timesteps 100000000000", "do not fit on cpu; lower --buffer-size"),
        (drq, "--env cheetah", "cheetah_run"),
        (drq, "--action-repeat 0", "--action-repeat"),
        (drq, "--rqdia-action-fraction 0", "--rqdia-action-fraction"),
        (drq, "--env cartpole_swingup --total-timesteps 1004", "divide by the repeat, 8"),
    ],
    ids=name_of,
)
def test_bad_input_is_named_and_leaves_no_folder(script, line, message, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["script", *line.split(), "--no-cuda"])
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        script.main()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "script, module, remedy",
    [(ppo, "procgen", "procgen-mirror"), (der, "cv2", "opencv"), (drq, "dm_control", "dm-control")],
    ids=name_of,
)
def test_a_missing_simulator_is_named(script, module, remedy, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=f"pip install .*{remedy}"):
        script.train(tiny(script, run_dir=tmp_path / "run"))
    assert not list(tmp_path.iterdir())
