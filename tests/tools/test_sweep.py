"""tools/sweep.py on this machine: what it plans, what it refuses, and real runs that it stops and continues."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import pytest
import torch

import report
import sweep
from adat_rqdia.errors import RunError
from adat_rqdia.reports.benchmarks import ATARI, DMC, PROCGEN
from adat_rqdia.sweeps.job import Job
from adat_rqdia.sweeps.local import Worker, run_locally, share_machine
from adat_rqdia.sweeps.plan import plan
from adat_rqdia.sweeps.presets import PRESETS
from adat_rqdia.sweeps.progress import watch
from adat_rqdia.sweeps.slurm import Resources, Task, submit
from helpers import der

SWEEP = [sys.executable, sweep.__file__]
AWKWARD = """it's "100%" %j %a $HOME `x` #1"""
SMALL = "--learning-starts 100 --eval-episodes 1 --batch-size 8 --no-cuda".split()


def jobs_of(*experiments: str, methods=None, envs=None, seeds=None, flags="", out=Path("/runs")) -> list[Job]:
    return plan(experiments, methods, envs, seeds, flags.split(), out)


def wait_for(condition: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def listening() -> None:
    """A session of its own, which hears signals even if the tests run in the background or under nohup."""
    os.setsid()
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def same_weights(one: Path, other: Path) -> bool:
    ours, theirs = (torch.load(folder / "model.pt", weights_only=True)["weights"] for folder in (one, other))
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def saved_step(job: Job) -> int:
    return torch.load(job.folder / "checkpoint.pt", weights_only=True)["step"]


# ---- Planning ----


@pytest.mark.parametrize(
    ("name", "benchmark", "runs"),
    [
        ("adat-table3", ATARI, 520),
        ("adat-figure5", PROCGEN, 20),
        ("rqdia-table1", DMC, 240),
        ("rqdia-table2", ATARI, 520),
    ],
)
def test_a_preset_has_the_methods_and_games_of_the_published_scores(name, benchmark, runs):
    jobs, methods = jobs_of(name), [method.name for method in PRESETS[name].methods]
    assert Counter(job.method for job in jobs) == dict.fromkeys(methods, runs // len(methods))
    for method in methods:
        published = next(scores for scores in benchmark.published if scores.method == method)
        assert {job.settings["env"] for job in jobs if job.method == method} == set(published.mean)
    assert all(job.settings["total_timesteps"] in benchmark.paper_scale["total_timesteps"] for job in jobs)


def test_presets_share_their_baseline_and_spellings_their_run():
    envs = ["MsPacman", "ALE/MsPacman-v5", "ms_pacman"]
    jobs = jobs_of("ADAT_Table-3", "rqdia-table2", methods=["der", "der-rqdia", "adat+"], envs=envs, seeds=[2, 1, 2])
    expected = [f"{method} on ms_pacman, seed {seed}" for seed in (1, 2) for method in ("ADAT+", "DER", "DER+rQdia")]
    assert list(map(str, jobs)) == expected
    assert [job.settings["env"] for job in jobs_of("rqdia_drq_dmc.py", envs=["cheetah-run"])] == ["cheetah_run"]


def test_flags_multiply_and_override_the_presets():
    jobs = jobs_of("adat_rainbow", flags="--aux-coef 0.1 1 --aux_coef=1.0 --translate-rl --no-translate-rl")
    settings = [(job.settings["aux_coef"], job.settings["translate_rl"]) for job in jobs]
    assert sorted(settings) == [(0.1, False), (0.1, True), (1, False), (1, True)]
    for flags, sizes in ("", [128, 512]), ("--batch-size 32", [32, 32]):
        jobs = jobs_of("rqdia-table1", envs=["cartpole_swingup"], seeds=[1], flags=flags)
        assert [job.settings["batch_size"] for job in jobs] == sizes


def test_the_file_that_was_named_is_the_one_that_runs(tmp_path):
    copy = Path(shutil.copy(der.__file__, tmp_path))
    assert [job.command[1] for job in jobs_of(str(copy))] == [str(copy)]
    with pytest.raises(RunError, match="Rename the copy"):
        jobs_of(str(copy), "rqdia_der_atari")
    (job,) = jobs_of(str(copy), out=tmp_path)
    copy.write_text("# an edit while the job waits")
    with pytest.raises(OSError, match="edited since the sweep began"):
        job.start(1, {})


def test_a_shell_reads_the_dry_run_as_the_commands(tmp_path, capsys):
    out = tmp_path / AWKWARD
    assert sweep.main(["rqdia_der_atari", "--dry-run", "--out", str(out), "--", "--exp-name", AWKWARD]) == 0
    words = subprocess.check_output(["sh", "-c", "printf '%s\\n' " + capsys.readouterr().out], text=True).splitlines()
    assert words[:2] == [sys.executable, str(Path(__file__).resolve().parents[2] / "rqdia_der_atari.py")]
    assert words[words.index("--exp-name") + 1] == AWKWARD
    assert Path(words[-1]).parent == out
    assert not out.exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "name one or more presets"),
        ("table9", "'table9'. Choose from: adat-table3"),
        ("rqdia-table2 --methods ADAT", "'ADAT'. Choose from: DER+rQdia, DER"),
        ("rqdia-table2 --envs pong qbret", "Near it: qbert"),
        ("mine/idea.py", "there is no script mine/idea.py"),
        ("rqdia-table2 --envs", "--envs needs at least one value"),
        ("rqdia-table2 --seeds 1 -1", "--seed must be from 0"),
        ("rqdia-table2 --total-timesteps 0", "--total-timesteps must be"),
        ("rqdia-table2 --workers 0", "--workers must be"),
        ("rqdia-table2 --gamma 0.9", "no option --gamma"),
        ("rqdia-table2 -- --gama 0.9", "--gama"),
        ("rqdia-table2 -- --gamma 0.9 2", "--gamma must be from 0 to 1"),
        ("rqdia-table2 -- 0.9", "'0.9' belongs to no flag"),
        ("rqdia-table2 -- --run_dir x", "Use --out"),
        ("rqdia-table2 --job.gpus 0", "add --slurm"),
        ("rqdia-table2 --slurm", "needs sbatch"),
        ("rqdia-table2 --slurm --dry-run --job.minutes 2", "--job.minutes must be at least 5"),
        ("rqdia-table2 --slurm --dry-run --job.sbatch job-name=x", "set this option itself"),
        ("rqdia-table2 --slurm --dry-run --job.sbatch 'qos=a\nb'", "on one line"),
        (f"rqdia-table2 --out {shlex.quote(__file__)}", "is not a folder"),
    ],
)
def test_bad_input_is_named_before_anything_starts(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sweep, "run", lambda *_: pytest.fail("the sweep started"))
    with pytest.raises(SystemExit) as stopped:
        sweep.main(shlex.split(arguments))
    assert stopped.value.code
    assert cause in f"{stopped.value.code} {capsys.readouterr().err}"
    assert not list(tmp_path.iterdir())


# ---- Sharing the machine ----


@pytest.mark.parametrize(
    ("visible", "gpus", "count", "threads", "expected"),
    [
        (None, 0, None, 8, [None]),
        ("", 0, 9, 1, [None] * 9),
        (None, 2, None, 4, ["0", "1"]),
        ("5, GPU-ab", 2, 3, 2, ["5", "GPU-ab", "5"]),
    ],
)
def test_workers_share_cores_and_visible_gpus(visible, gpus, count, threads, expected, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    workers = share_machine(count)
    assert [worker.variables.get("CUDA_VISIBLE_DEVICES") for worker in workers] == expected
    assert {worker.threads for worker in workers} == {threads}


def test_a_worker_has_one_run_at_a_time_and_outlives_its_failures(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    # Holds a directory named after its GPU, which fails if another run has that GPU.
    script = 'g="$0/gpu$CUDA_VISIBLE_DEVICES"; mkdir "$g" && sleep 0.3 && rmdir "$g" && echo $OMP_NUM_THREADS; exit 7'
    command = "sh", "-c", script, str(tmp_path)
    jobs = [Job("sh", command, tmp_path / str(seed), {"env": "none", "seed": seed}) for seed in range(5)]
    jobs[0].folder.touch()
    with watch(jobs) as progress:
        run_locally(jobs, [Worker(3, {"CUDA_VISIBLE_DEVICES": gpu}) for gpu in "45"], progress)
    assert "could not start" in progress.failures[jobs[0]]
    assert [(progress.failures[job], job.last_words()) for job in jobs[1:]] == [("exit status 7", "3")] * 4


# ---- What Slurm is asked for ----


@pytest.mark.parametrize(
    ("theirs", "gone"),
    [
        ("mem-per-cpu=3G", "mem"),
        ("mem_per_gpu=3G", "mem"),
        ("gres=gpu:a100:1", "gpus_per_node"),
        ("gpus=1", "gpus_per_node"),
        ("cpus-per-gpu=2", "cpus_per_task"),
        ("no-requeue", "requeue"),
        ("gres=tmp:9G", None),
        ("mem-bind=local", None),
    ],
)
def test_a_users_slurm_option_replaces_ours(theirs, gone):
    options = Resources(sbatch=(theirs, "time=9")).options()
    assert Resources().options().keys() - options.keys() == ({gone} - {None}) and options["time"] == "9"
    assert theirs.partition("=")[0].replace("-", "_") in options


def test_jobs_inherit_nothing_of_an_allocation_that_the_sweep_runs_in(tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\nenv | cat - "$1" > {tmp_path}/seen; echo Submitted batch job 7\n')
    (tmp_path / "sbatch").chmod(0o755)
    (tmp_path / "srun").symlink_to("sbatch")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name in ("SLURM_MEM_PER_CPU", "SLURM_CPU_BIND", "SLURM_CONF", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "x")
    submit(jobs_of("rqdia_der_atari", out=tmp_path), Resources(sbatch=("mem-per-cpu=3G",)), None, tmp_path / "slurm")
    seen = (tmp_path / "seen").read_text()
    assert "SLURM_MEM" not in seen and "SLURM_CPU" not in seen and os.environ["SLURM_CPU_BIND"] == "x"
    assert (
        all(text in seen for text in ("SLURM_CONF=x", "SBATCH_ACCOUNT=x", "--mem-per-cpu=3G")) and "--mem=" not in seen
    )


def test_a_job_whose_gpu_torch_cannot_use_fails_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (job,) = jobs_of("rqdia_der_atari", out=tmp_path)
    with pytest.raises(SystemExit, match="No usable GPU"):
        Task()(job, needs_gpu=True)
    assert "cannot use this job's GPU" in job.last_words() and "$ " not in job.log.read_text()


# ---- Real runs ----


def test_interrupt_fail_continue_skip_and_report(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    out = tmp_path / AWKWARD
    arguments = [*"rqdia-table2 --envs Qbert --seeds 1 --total-timesteps 400 --out".split(), str(out)]
    flags = "--total-timesteps 400 " + " ".join(SMALL)
    rqdia, plain = jobs = jobs_of("rqdia-table2", envs=["qbert"], seeds=[1], flags=flags, out=out)

    # Ctrl-C reaches the whole process group.
    command = [*SWEEP, *arguments, "--workers", "2", "--", *SMALL]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=listening) as process:
        try:
            wait_for(lambda: all("%|" in job.log_tail() for job in jobs))
            time.sleep(0.2)
        finally:
            os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert "Runs left: 2 of 2" in errors and "Failed" not in errors and "Traceback" not in errors
    assert all(0 < saved_step(job) < 400 for job in jobs)

    # The first run fails, and the only worker goes on to the second.
    checkpoint = rqdia.folder / "checkpoint.pt"
    sound = checkpoint.read_bytes()
    checkpoint.write_bytes(b"damaged")
    assert sweep.main([*arguments, "--workers", "1", "--", *SMALL]) == 1
    errors = capsys.readouterr().err
    assert f"{checkpoint} is damaged" in errors and f"Log: {rqdia.log}" in errors and str(plain.log) not in errors
    assert plain.finished()

    checkpoint.write_bytes(sound)
    log = plain.log.read_bytes()
    with subprocess.Popen([*rqdia.command[:-1], tmp_path / "unbroken"], stderr=subprocess.DEVNULL):
        assert sweep.main([*arguments, "--", *SMALL]) == 0
    assert plain.log.read_bytes() == log
    assert same_weights(rqdia.folder, tmp_path / "unbroken")

    capsys.readouterr()
    report.main([str(out), "--json"])
    assert set(json.loads(capsys.readouterr().out)) == {"DER", "DER+rQdia"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_sweep_alone_saves_the_run_and_starts_no_other(number, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    first, second = jobs_of("rqdia_der_atari", seeds=[1, 2], flags="--buffer-size 100", out=tmp_path)
    options = "rqdia_der_atari --seeds 1 2 --workers 1 --out . -- --buffer-size 100".split()
    with subprocess.Popen([*SWEEP, *options], cwd=tmp_path, preexec_fn=listening) as process:
        try:
            wait_for(lambda: "%|" in first.log_tail())
        finally:
            process.send_signal(number)
    assert process.returncode == 128 + number
    assert (first.folder / "checkpoint.pt").exists() and not second.folder.exists()
