"""The command line and the run folder. All scripts share that code, so its details are tried on one."""

import itertools
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch

from adat_rqdia.scripts import load_script
from helpers import (
    ALL_SCRIPTS,
    CATCH,
    ROOT,
    TINY,
    adat,
    command_line,
    der,
    drq,
    edited,
    flags,
    listening,
    logged,
    name_of,
    needs_procgen,
    ppo,
    result_in,
    same_weights,
    saved_step,
    spy,
    stop_at,
    tiny,
    weights_in,
)

FLAGS = [*flags(CATCH), "--no-cuda"]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


@pytest.mark.parametrize("script", ALL_SCRIPTS, ids=name_of)
def test_smoke_run_alone_in_an_empty_folder(script, tmp_path):
    shutil.copy(script.__file__, tmp_path)
    command = [sys.executable, f"{script.SCRIPT}.py", *flags(TINY[script]), "--eval-episodes", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and not re.search("Warning|unmaintained", done.stderr), done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    result, steps = result_in(folder), TINY[script]["total_timesteps"]
    assert (result["format"], result["script"], result["steps"]) == (3, script.SCRIPT, steps)
    assert f"--run-dir runs/{folder.name}" in done.stdout and f"Evaluation at step {steps}" in done.stdout
    assert f"Score {result['score']:g} " in done.stdout.splitlines()[-1] and "Evaluating" in done.stderr
    assert (folder / f"script.{result['code']}.py").read_text() == script.SOURCE


# Runs in which an episode ends after learning has begun, and replay has wrapped by then.
BREAKS = {
    adat: dict(
        env="examples.catch:CatchDistracting-v0", total_timesteps=26, learning_starts=4, buffer_size=2
    ),
    der: dict(total_timesteps=800, learning_starts=270, buffer_size=99, batch_size=1),
    drq: dict(total_timesteps=2500, action_repeat=250, learning_starts=2, buffer_size=3),
}
KILL = """
import os, sys, time, {name} as script
checkpoint = script.Run.checkpoint
def killing(run, step):
    if step > run.step:
        run.writer.flush()
        os.kill(os.getpid(), 9)
    checkpoint(run, step)
script.Run.checkpoint = killing
script.train(script.tyro.cli(script.Args))
"""


@pytest.mark.parametrize("script", BREAKS, ids=name_of)
def test_a_stopped_and_killed_run_ends_as_the_unbroken_one(script, monkeypatch, tmp_path):
    changes, broken, whole = BREAKS[script], tmp_path / "broken", tmp_path / "whole"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, script, 1)
        script.train(tiny(script, **changes, run_dir=broken))
    words = [*flags(TINY[script] | changes | {"eval_episodes": 1, "run_dir": broken}), "--no-cuda"]
    killed = subprocess.run([sys.executable, "-c", KILL.format(name=script.SCRIPT), *words], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    time.sleep(1)  # TensorBoard orders its files by the second
    script.train(tiny(script, **changes, run_dir=broken))

    # The unbroken run evaluates in mid-episode too, which must change nothing.
    half = changes["total_timesteps"] // 2
    score = script.train(tiny(script, **changes, run_dir=whole, eval_frequency=half))
    assert same_weights(weights_in(broken), weights_in(whole)) and not (broken / "checkpoint.pt").exists()
    assert result_in(broken)["evaluations"] == result_in(whole)["evaluations"][1:]
    assert result_in(broken)["score"] == score
    for tag, points in logged(whole).items():
        assert not tag.startswith(("losses", "charts/episodic")) or logged(broken)[tag] == points, tag


@needs_procgen
def test_ppo_goes_on_with_its_weights_and_moments_and_new_episodes(monkeypatch, tmp_path):
    resets, updates = spy(monkeypatch, ppo.Procgen, "reset"), spy(monkeypatch, ppo.Agent, "update")
    stop_at(monkeypatch, ppo, 32)
    args = tiny(ppo, run_dir=tmp_path, normalize_rewards=True)
    with pytest.raises(KeyboardInterrupt):
        ppo.train(args)
    before, starts, checkpoint = updates[0][0][0].state_dict(), [], ppo.Run.checkpoint

    def look(run, step):
        starts.append(
            (step, same_weights(run.parts["agent"].state_dict(), before), run.parts["scaler"].sums[0] > 31)
        )
        checkpoint(run, step)

    monkeypatch.setattr(ppo.Run, "checkpoint", look)
    ppo.train(args)
    assert starts == [(32, True, True)] and not torch.equal(resets[0][1][0], resets[1][1][0])
    assert {int(state["step"]) for state in updates[-1][0][0].optimizer.state.values()} == {6}


@pytest.fixture
def run(monkeypatch, tmp_path):
    """A quick run whose evaluations score 1, 9, 3."""
    scores = itertools.cycle([1, 9, 3])
    monkeypatch.setattr(der, "evaluate", lambda *_: {"returns": [next(scores)]})
    monkeypatch.chdir(tmp_path)

    def start(**changes):
        return der.train(der.Args(**CATCH | {"run_dir": start.folder, "cuda": False} | changes))

    start.folder = tmp_path / "run"
    return start


@pytest.fixture
def stopped(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, der, 6)
        run()
    return run


def test_every_launch_is_a_new_run(run):
    assert [run(run_dir=None, exp_name="../a b/c") for _ in range(2)] == [1, 9]
    names = [folder.name for folder in Path("runs").iterdir()]
    assert len(names) == 2 and all(
        name.startswith("examples.catch_Catch-v0__.._a_b_c__1__") for name in names
    )


def test_the_score_is_the_last_evaluation_and_a_finished_run_is_left_alone(run, capsys):
    assert run(eval_frequency=4) == 3 == result_in(run.folder)["score"]
    assert logged(run.folder)["eval/episodic_return"] == [(4, 1), (8, 9), (12, 3)]
    before = files(run.folder)
    assert run(eval_frequency=4, cudagraphs=True, checkpoint_seconds=1) == 3
    assert "nothing was trained. Score 3" in capsys.readouterr().out and files(run.folder) == before


def test_the_terminal_and_the_log_show_returns_losses_and_speed(run, capsys):
    run(total_timesteps=150, learning_starts=99)
    points = logged(run.folder)
    assert [step for step, _ in points["losses/td_loss"]] == [100] and points["charts/SPS"][-1][1] > 0
    recent = np.mean([score for _, score in points["charts/episodic_return"][-20:]])
    assert float(re.findall(r"150/150.*recent_return=([-\d.]+)", capsys.readouterr().err)[-1]) == recent


def test_ppos_bar_moves_with_every_step_and_minibatch(monkeypatch, tmp_path):
    moves = spy(monkeypatch, ppo.tqdm, "update")
    settings = dict(env=CATCH["env"], num_steps=32, total_timesteps=64, update_epochs=2)
    ppo.train(tiny(ppo, **settings, run_dir=tmp_path))
    amounts = [arguments[1] for arguments, _ in moves if arguments[0].total]
    assert len(amounts) == 32 + 4 and min(amounts) > 0 and sum(amounts) == 64


@pytest.mark.parametrize("seconds, step", [(0, 6), (120, None)])
def test_checkpoints_go_by_the_clock_and_fall_between_episodes(run, monkeypatch, seconds, step):
    monkeypatch.setattr(der.Agent, "update", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(checkpoint_seconds=seconds)
    assert saved_step(run.folder) == step if step else not (run.folder / "checkpoint.pt").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_stuck_run_and_its_checkpoint_stays(number, tmp_path):
    stuck = (
        "        print('stuck', flush=True)\n        while True:\n            pass\n        loss.backward()"
    )
    copy = edited(der, tmp_path / "idea.py", "        loss.backward()", stuck)
    command = [sys.executable, copy, *FLAGS, "--run-dir", tmp_path, "--checkpoint-seconds", "0"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, preexec_fn=listening) as process:
        try:
            assert any(line == b"stuck\n" for line in process.stdout)
            process.send_signal(number)
            assert process.wait(30) == -number and saved_step(tmp_path) == 6
        finally:
            process.kill()


def test_other_settings_and_a_live_run_are_refused(stopped):
    before = files(stopped.folder)
    with pytest.raises(der.RunError, match=r"'seed': 1, 'gamma': 0.99"):
        stopped(seed=2, gamma=0.5)
    with pytest.raises(adat.RunError, match="'aux': 'rqdia'"):
        adat.train(adat.Args(**CATCH, run_dir=stopped.folder, allow_edits=True))
    with filelock.FileLock(stopped.folder / ".lock"), pytest.raises(der.RunError, match="locked.*Timeout"):
        stopped()
    assert files(stopped.folder) == before and stopped() == 1


@pytest.mark.parametrize("finished", [False, True])
def test_edited_code_is_refused_unless_allowed_and_a_new_flag_counts_as_its_default(
    stopped, finished, tmp_path
):
    if finished:
        stopped()
    flag = "    n_step: PositiveInt"
    copy = load_script(edited(der, tmp_path / "idea.py", flag, f"    mine: Path = Path('a')\n{flag}"))
    settings, before = CATCH | dict(run_dir=stopped.folder, exp_name=der.SCRIPT), files(stopped.folder)
    with pytest.raises(copy.RunError, match="other code.*--allow-edits"):
        copy.train(copy.Args(**settings))
    with pytest.raises(copy.RunError, match="'mine': 'a'"):
        copy.train(copy.Args(**settings, allow_edits=True, mine="b"))
    assert files(stopped.folder) == before
    copy.train(copy.Args(**settings, allow_edits=True))
    assert result_in(stopped.folder)["code"] == (der.CODE if finished else copy.CODE)


def test_a_folder_with_nothing_to_lose_is_taken_over(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(der.Agent, "update", lambda *_: 1 / 0)
        run(seed=5)
    assert run() == 1 and len(logged(run.folder)["charts/episodic_return"]) == 2


def test_a_stop_between_the_model_and_the_result_doubles_no_evaluation(run):
    run()
    (run.folder / "result.json").unlink()
    assert run() == 9 and len(result_in(run.folder)["evaluations"]) == 1


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("damage", ["cut", "empty", "code", "newer", "model", "result"])
def test_a_damaged_or_strange_file_is_refused_and_kept(stopped, damage):
    path = stopped.folder / {"model": "model.pt", "result": "result.json"}.get(damage, "checkpoint.pt")
    if damage in ("code", "newer"):
        torch.save(torch.load(path, weights_only=True) | {"format": Trap() if damage == "code" else 4}, path)
    elif damage == "model":
        torch.save({"layer": torch.ones(1)}, path)
    else:
        path.write_bytes(path.read_bytes()[:5000] if damage == "cut" else b"")
    before = files(stopped.folder)
    with pytest.raises(
        der.RunError, match="another format" if damage == "newer" else f"{path.name}, .*damaged"
    ):
        stopped()
    assert files(stopped.folder) == before and not os.path.exists("unpickled")


def test_a_full_disk_leaves_the_checkpoint_before(stopped):
    before, limits = files(stopped.folder)["checkpoint.pt"], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(RuntimeError):
            stopped(checkpoint_seconds=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(stopped.folder)["checkpoint.pt"] == before and stopped() == 1


def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(run):
    with pytest.raises(FloatingPointError, match="not finite"):
        run(learning_rate=1e30, total_timesteps=24, checkpoint_seconds=0)
    assert saved_step(run.folder) == 6 and not (run.folder / "result.json").exists()


def test_from_python_it_takes_numpys_numbers_runs_in_a_thread_and_leaves_randomness_alone(run):
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    der.reseed("a caller")
    expected = draws()
    der.reseed("a caller")
    numbers = dict(seed=np.int64(2), gamma=np.float32(0.5), total_timesteps=1.2e1, whole_frame=np.False_)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run, **numbers, checkpoint_seconds=0).result() == 1
    assert draws() == expected and result_in(run.folder)["args"].items() > numbers.items()
    with pytest.raises(ValueError, match="gama"):
        run(gama=0.9)


@pytest.mark.parametrize(
    "script, meant, spellings",
    [
        (ppo, "bigfish", ["bigfish", "BigFish", " big_fish "]),
        (
            der,
            "ms_pacman",
            ["ms_pacman", "MsPacman", "ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4", "Ms. Pac-Man"],
        ),
        (der, "qbert", ["Q*bert", "ale_py:QbertNoFrameskip-v4", "Qbert-v4", "ale_py:ALE/Qbert-v5"]),
        (der, None, ["Blackjack-v1", "mine:Pong-v5", "warlords"]),
        (drq, "ball_in_cup_catch", ["Ball In Cup Catch", "ball_in_cup-catch"]),
        (drq, "humanoid_CMU_stand", ["humanoid_CMU_stand", "humanoid_cmu-stand"]),
    ],
    ids=name_of,
)
def test_names_as_people_type_them(script, meant, spellings):
    assert set(map(script.find_game, spellings)) == {meant}


@pytest.mark.parametrize(
    "script, line, message",
    [
        (ppo, "--env-id bigfsh", "bigfsh is none of.*bigfish"),
        (ppo, "--gamma 1.5", "gamma.*less than or equal to 1"),
        (ppo, "--learning-rate nan", "learning_rate.*finite"),
        (ppo, "--aux-coef inf", "aux_coef.*finite"),
        (ppo, "--total-timesteps 100", "must cover a rollout"),
        (ppo, "--num-minibatches 7", "must divide"),
        (der, "--env pacmn", "pacmn is no Atari game"),
        (der, "--env ./nowhere.py:Game-v0", "No module named .nowhere"),
        (der, "--env nowhere:Game-v0", "No module named .nowhere"),
        (der, "--env examples.catch:Cach-v0", "Did you mean: `Catch`"),
        (der, "--env CartPole-v1", "examples/envs.py"),
        (der, "--v-min 10", "--v-min must be below --v-max"),
        (der, "--buffer-size 1", "buffer_size"),
        (der, f"--total-timesteps 5 --run-dir {__file__}", "FileExistsError"),
        (der, "--total-timesteps 5 --track", "pip install wandb"),
        (adat, "--seed -1", "seed.*greater than or equal to 0"),
        (drq, "--env examples.catch:Catch-v0", "no bounded Box"),
        (drq, "--env cheetah", "no domain_task"),
        (drq, "--action-repeat 0", "action_repeat"),
        (drq, "--rqdia-action-fraction 0", "rqdia_action_fraction"),
        (drq, "--env cartpole_swingup --total-timesteps 1004", "divide by the repeat, 8"),
    ],
    ids=name_of,
)
def test_bad_input_is_named_and_leaves_no_folder(script, line, message, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SystemExit) as stop:
        command_line(monkeypatch, script, *line.split(), "--no-cuda")
    assert re.search(message, f"{stop.value.code} {capsys.readouterr().err}", re.DOTALL)
    assert stop.value.code and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "fault, kind",
    [("torch.load('missing.pt')", OSError), ("import nope", ImportError), ("int('x')", ValueError)],
)
def test_a_fault_in_the_users_code_keeps_its_traceback(fault, kind, monkeypatch, tmp_path):
    copy = edited(der, tmp_path / "idea.py", "        loss.backward()", f"        {fault}")
    with pytest.raises(kind):
        command_line(monkeypatch, copy, *FLAGS, "--run-dir", tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="about GNU's OpenMP")
def test_idle_threads_soon_sleep_and_the_users_count_holds():
    """OpenMP reads this as torch loads. With its own default, two runs at once nearly stop each other."""
    environment = {k: v for k, v in os.environ.items() if k != "GOMP_SPINCOUNT"} | {
        "OMP_DISPLAY_ENV": "verbose"
    }
    done = subprocess.run(
        [sys.executable, "-c", "import adat_rainbow"], cwd=ROOT, env=environment, capture_output=True
    )
    assert b"GOMP_SPINCOUNT = '1000'" in done.stderr and b"OMP_NUM_THREADS = '1'" in done.stderr
