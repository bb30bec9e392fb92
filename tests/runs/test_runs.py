"""The command line and the run folder. The plumbing is identical in all scripts, so its details are tried on one."""

import errno
import fcntl
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys

import filelock
import pytest
import torch
from helpers import ALL_SCRIPTS, ROOT, TINY, adat, der, drq, flags, logged, name_of, ppo, result_in, same_weights, saved_step, tiny, weights_in
from tensorboard.summary.writer.record_writer import RecordWriter


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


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
    assert 0 < saved_step(folder) < settings["total_timesteps"]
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
    assert (result["format"], result["script"], result["env"]) == (2, script.SCRIPT, settings["env"])
    ours, theirs = logged(folder), logged(unbroken)
    assert ours.keys() == theirs.keys() > {"eval/episodic_return", "hyperparameters/text_summary"}
    del ours["hyperparameters/text_summary"]  # which each start logs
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

    def start(stop_at=None, stop=lambda: signal.raise_signal(signal.SIGTERM), **changes):
        def adding(replay, *args, **kwargs):
            add(replay, *args, **kwargs)
            if replay.slot == stop_at:
                stop()

        monkeypatch.setattr(der.Replay, "add", adding)
        return der.train(tiny(der, **{"run_dir": tmp_path / "run", "learning_starts": 55} | changes))

    start.folder = tmp_path / "run"
    return start


@pytest.fixture
def stopped(run):
    with pytest.raises(KeyboardInterrupt):
        run(stop_at=30)
    return run


def test_the_score_is_the_last_evaluation_and_a_finished_run_is_left_alone(run, capsys):
    handler = signal.getsignal(signal.SIGINT)
    assert run(eval_frequency=20) == 3 == result_in(run.folder)["score"]
    assert logged(run.folder)["eval/episodic_return"] == [(20, 1), (40, 9), (60, 3)]
    before = files(run.folder)
    capsys.readouterr()
    assert run(eval_frequency=20, cudagraphs=True) == 3 and "nothing was trained. Score 3" in capsys.readouterr().out
    assert files(run.folder) == before and signal.getsignal(signal.SIGINT) is handler


def test_losses_and_speed_are_logged_every_100_steps(run):
    run(total_timesteps=101, learning_starts=99)
    points = logged(run.folder)
    assert [step for step, _ in points["losses/td_loss"]] == [100] and points["charts/SPS"][0][1] > 0


def test_checkpoints_are_written_by_the_clock(run, monkeypatch):
    monkeypatch.setattr(der, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(der.Agent, "update", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(learning_starts=5)
    assert saved_step(run.folder) == 4


@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_signal_saves_unless_it_is_ignored(run, name):
    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(KeyboardInterrupt, match=str(int(number))):
            run(stop_at=7, stop=lambda: signal.raise_signal(number))
        assert saved_step(run.folder) == 7 and signal.signal(number, signal.SIG_IGN) == signal.SIG_DFL
        assert run(stop_at=9, stop=lambda: signal.raise_signal(number)) == 1  # as under nohup
    finally:
        signal.signal(number, before)


def test_a_stop_in_an_evaluation_is_prompt_and_the_evaluation_is_made_once(run, monkeypatch):
    def evaluate(agent, args, on_step):
        signal.raise_signal(signal.SIGTERM)
        on_step(None)
        pytest.fail("the evaluation went on")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(der, "evaluate", evaluate)
        run(eval_frequency=20)
    assert saved_step(run.folder) == 20 and run(eval_frequency=20) == 3


def test_a_broken_pipe_still_saves(run, monkeypatch):
    """Ctrl-C ends `tee` too, and the progress bar meets that before the loop meets the signal."""

    def update(bar, steps):
        if bar.n == 9:
            signal.raise_signal(signal.SIGTERM)
            raise BrokenPipeError
        bar.n += steps

    monkeypatch.setattr(der.tqdm, "update", update)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert saved_step(run.folder) == 10


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_failed_write_of_the_event_file_saves_the_work(run, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    settings = dict(total_timesteps=450, learning_starts=449)  # in which qbert ends a game
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        run(stop_at=5, stop=lambda: patch.setattr(RecordWriter, "write", full), eval_frequency=10, **settings)
    assert 10 < saved_step(run.folder) < 450 and run(eval_frequency=10, **settings) in (1, 9, 3)


def test_other_settings_are_refused_by_name(stopped):
    before = files(stopped.folder)
    with pytest.raises(der.RunError, match=r"seed=1 \(now 2\), gamma=0.99 \(now 0.5\)"):
        stopped(seed=2, gamma=0.5)
    with pytest.raises(adat.RunError, match="script=rqdia_der_atari"):
        adat.train(tiny(adat, run_dir=stopped.folder))
    assert files(stopped.folder) == before


def test_a_live_run_is_refused(stopped):
    with filelock.FileLock(stopped.folder / ".lock"), pytest.raises(der.RunError, match="another process"):
        stopped()


def test_without_flock_a_run_trains_and_a_second_is_refused(run, monkeypatch):
    def missing(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def second():
        with pytest.raises(filelock.Timeout, match="running.lock"):
            der.train(tiny(der, run_dir=run.folder, learning_starts=55))

    monkeypatch.setattr(fcntl, "flock", missing)
    assert run(stop_at=5, stop=second) == 1 and not (run.folder / "running.lock").exists()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("damage", ["cut", "flip", "empty", "code", "newer"])
def test_a_damaged_checkpoint_is_refused_and_kept(stopped, damage):
    path = stopped.folder / "checkpoint.pt"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    if damage in ("code", "newer"):
        torch.save(torch.load(path, weights_only=True) | {"format": Trap() if damage == "code" else 3}, path)
    else:
        path.write_bytes({"cut": data[:5000], "flip": data, "empty": b""}[damage])
    before = files(stopped.folder)
    with pytest.raises(der.RunError, match="format 3" if damage == "newer" else "checkpoint.pt is damaged"):
        stopped()
    assert files(stopped.folder) == before and not os.path.exists("unpickled")


def test_a_full_disk_leaves_the_checkpoint_before(stopped):
    before, limits = files(stopped.folder)["checkpoint.pt"], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(der.RunError, match="cannot write .*checkpoint.pt"):
            stopped(stop_at=40)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(stopped.folder)["checkpoint.pt"] == before and not list(stopped.folder.glob("*.tmp"))
    assert stopped() == 1


def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(run):
    with pytest.raises(FloatingPointError, match="not finite at step 60"):
        run(learning_rate=1e30, eval_frequency=50)
    assert saved_step(run.folder) == 50
    assert not (run.folder / "result.json").exists()


@pytest.mark.parametrize("content", [b"", b"{}", b"[]", b"null"])
def test_the_advice_on_a_damaged_result_works(run, content):
    run()
    (run.folder / "result.json").write_bytes(content)
    with pytest.raises(der.RunError, match="Move its whole folder away"):
        run()
    run.folder.rename("away")
    assert run() == 9


def test_a_run_that_runs_out_of_memory_says_so_and_the_corrected_command_runs(monkeypatch, tmp_path):
    line = flags(TINY[der] | {"eval_episodes": 1, "run_dir": tmp_path})
    monkeypatch.setattr(sys, "argv", ["script", *line, "--no-cuda", "--batch-size", str(10**14)])
    with pytest.raises(SystemExit, match="^error: out of memory"):
        der.main()
    monkeypatch.setattr(sys, "argv", ["script", *line, "--no-cuda"])
    der.main()
    assert result_in(tmp_path)["args"]["batch_size"] == 4


def test_only_a_lack_of_memory_is_called_that(monkeypatch):
    def fail(_):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(der, "train", fail)
    monkeypatch.setattr(sys, "argv", ["script"])
    with pytest.raises(RuntimeError, match="no kernel image"):
        der.main()


@pytest.mark.parametrize("name", ["model.pt", "settings.json"])
def test_a_strangers_file_is_not_overwritten(run, name):
    run.folder.mkdir()
    der.write(run.folder / name, {"layer": 1})
    with pytest.raises(der.RunError, match="not from this program"):
        run()
    assert list(files(run.folder)) == [name]


def test_the_folder_name_depends_on_settings_and_not_on_the_device():
    def folder(**changes):
        return der.Run(der.Args(**changes)).folder

    assert folder().as_posix().startswith("runs/ms_pacman__rqdia_der_atari__1__")
    assert folder() == folder(cuda=False, cudagraphs=True, track=True, allow_edits=True) != folder(gamma=0.9)
    assert folder(exp_name="../a b/c").parent.name == "runs"


@pytest.mark.parametrize(
    "script, meant, spellings",
    [
        (ppo, "bigfish", ["BigFish", " big_fish ", "procgen:procgen-bigfish-v0"]),
        (der, "ms_pacman", ["MsPacman", "ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4", "Ms. Pac-Man", "mspacman"]),
        (der, "qbert", ["Q*bert", "QbertDeterministic-v4", "ale_py:ALE/Qbert-v5"]),
        (der, "CartPole-v1", [" cartpole-v1"]),
        (ppo, "examples.catch:Catch-v0", ["examples/catch.py:Catch-v0", "./examples/catch:Catch-v0"]),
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
        (ppo, "--env-id bigfsh", "Near it: bigfish"),
        (ppo, "--gamma 1.5", "--gamma must be from 0 to 1"),
        (ppo, "--learning-rate nan", "--learning-rate"),
        (ppo, "--aux-coef inf", "--aux-coef"),
        (ppo, "--total-timesteps 100", "at least a rollout"),
        (ppo, "--num-minibatches 7", "must divide"),
        (der, "--env pacmn", "Near it: pacman"),
        (der, "--env warlords", "is unknown"),
        (der, "--env CartPole", "Near it: CartPole-v"),
        (der, "--env MiniGrid-Empty-5x5-v0", "write package:Id-v0"),
        (der, "--env nowhere:Game-v0", "No module named .nowhere"),
        (der, "--env examples.catch:Cach-v0", "Cach.*Did you mean: `Catch`"),
        (der, "--env Pendulum-v1", "Box actions. rqdia_drq_dmc.py"),
        (drq, "--env CartPole-v1", "Discrete actions.*adat_rainbow.py"),
        (der, "--buffer-size 1", "--buffer-size"),
        (adat, "--seed -1", "--seed"),
        (adat, "--buffer-size 100000000000 --total-timesteps 100000000000", "out of memory"),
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
    [(ppo, "procgen", "procgen-mirror"), (der, "cv2", "opencv"), (drq, "dm_control", "pip install dm-control")],
    ids=name_of,
)
def test_a_missing_simulator_is_named(script, module, remedy, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(sys, "argv", ["script", "--run-dir", str(tmp_path / "run")])
    drq.start_opengl.cache_clear()
    with pytest.raises(SystemExit, match=f"^error: .*{remedy}"):
        script.main()
    assert not list(tmp_path.iterdir())
