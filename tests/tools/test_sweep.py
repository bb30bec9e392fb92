"""tools/sweep.py on this machine: what it plans and refuses, and real runs that it stops and continues."""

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
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest
import torch

import migrate
import report
import sweep
from adat_rqdia.cli import RunError
from adat_rqdia.reports.benchmarks import ATARI, DMC, PROCGEN
from adat_rqdia.scripts import load_script
from adat_rqdia.sweeps.job import Job, run_locally, share_machine
from adat_rqdia.sweeps.plan import plan
from adat_rqdia.sweeps.presets import PRESETS
from adat_rqdia.sweeps.slurm import Resources, Task, submit
from helpers import der, edited, flags, listening, released, result_in, write_package

SWEEP = [sys.executable, sweep.__file__]
AWKWARD = """it's "100%" %j %a $HOME `x` #1"""
SMALL = "--learning-starts 300 --eval-episodes 1 --batch-size 8 --no-cuda".split()


def jobs_of(*experiments: str, methods=None, envs=None, seeds=None, flags="", out=Path("/runs")) -> list[Job]:
    return plan(sweep.Args(experiments, methods, envs, seeds, out=out), flags.split())


def wait_for(condition: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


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
    jobs = jobs_of(
        "ADAT_Table-3", "rqdia-table2", methods=["der", "der-rqdia", "adat+"], envs=envs, seeds=[2, 1, 2]
    )
    expected = [
        f"{method} on ms_pacman, seed {seed}" for seed in (1, 2) for method in ("ADAT+", "DER", "DER+rQdia")
    ]
    assert list(map(str, jobs)) == expected
    assert [job.settings["env"] for job in jobs_of("rqdia_drq_dmc.py", envs=["cheetah-run"])] == [
        "cheetah_run"
    ]


def test_flags_multiply_and_override_the_presets():
    jobs = jobs_of("adat_rainbow", flags="--aux-coef 0.1 1 --aux_coef=1.0 --translate-rl --no-translate-rl")
    settings = [(job.settings["aux_coef"], job.settings["translate_rl"]) for job in jobs]
    assert sorted(settings) == [(0.1, False), (0.1, True), (1, False), (1, True)]
    for words, sizes in ("", [128, 512]), ("--batch-size 32", [32, 32]):
        jobs = jobs_of("rqdia-table1", envs=["cartpole_swingup"], seeds=[1], flags=words)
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
    sweep.main(["rqdia_der_atari", "--dry-run", "--out", str(out), "--", "--exp-name", AWKWARD])
    words = subprocess.check_output(
        ["sh", "-c", "printf '%s\\n' " + capsys.readouterr().out], text=True
    ).splitlines()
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
        ("rqdia-table2 --envs pong qbret", "qbret is no Atari game"),
        ("mine/idea.py", "there is no script mine/idea.py"),
        ("rqdia-table2 --envs", "--envs needs at least one value"),
        ("rqdia-table2 --seeds 1 -1", "greater than or equal to 0"),
        ("rqdia-table2 --total-timesteps 0", "total_timesteps"),
        ("rqdia-table2 --workers 0", "--workers must be"),
        ("rqdia-table2 --gamma 0.9", "no option --gamma"),
        ("rqdia-table2 -- --gama 0.9", "--gama"),
        ("rqdia-table2 -- --gamma 0.9 2", "less than or equal to 1"),
        ("rqdia-table2 -- 0.9", "'0.9'] belongs to no flag"),
        ("rqdia-table2 -- --run_dir x", "Use --out"),
        ("rqdia-table2 --job.gpus 0", "add --slurm"),
        ("rqdia-table2 --slurm", "needs sbatch"),
        ("rqdia-table2 --slurm --dry-run --job.minutes 2", "--job.minutes must be at least 5"),
        ("rqdia-table2 --slurm --dry-run --job.sbatch job-name=x", "sweep sets job-name"),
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
    assert [variables.get("CUDA_VISIBLE_DEVICES") for _, variables in workers] == expected
    assert {own for own, _ in workers} == {threads}


def test_a_worker_has_one_run_at_a_time_and_outlives_its_failures(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    # Holds a directory named after its GPU, which fails if another run has that GPU.
    script = 'g="$0/gpu$CUDA_VISIBLE_DEVICES"; '
    script += 'mkdir "$g" && sleep 0.3 && rmdir "$g" && echo $OMP_NUM_THREADS; exit 7'
    command = "sh", "-c", script, str(tmp_path)
    jobs = [Job("sh", command, tmp_path / str(seed), {"env": "none", "seed": seed}) for seed in range(5)]
    jobs[0].folder.touch()
    causes = dict(run_locally(jobs, [(3, {"CUDA_VISIBLE_DEVICES": gpu}) for gpu in "45"]))
    assert "could not start" in causes[jobs[0]]
    assert [(causes[job], job.last_words()) for job in jobs[1:]] == [("exit status 7", "3")] * 4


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
    (tmp_path / "sbatch").write_text(
        f'#!/bin/sh\nenv | cat - "$1" > {tmp_path}/seen; echo Submitted batch job 7\n'
    )
    (tmp_path / "sbatch").chmod(0o755)
    (tmp_path / "srun").symlink_to("sbatch")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name in ("SLURM_MEM_PER_CPU", "SLURM_CPU_BIND", "SLURM_CONF", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "x")
    submit(
        jobs_of("rqdia_der_atari", out=tmp_path),
        Resources(sbatch=("mem-per-cpu=3G",)),
        None,
        tmp_path / "slurm",
    )
    seen = (tmp_path / "seen").read_text()
    assert "SLURM_MEM" not in seen and "SLURM_CPU" not in seen and os.environ["SLURM_CPU_BIND"] == "x"
    assert (
        all(text in seen for text in ("SLURM_CONF=x", "SBATCH_ACCOUNT=x", "--mem-per-cpu=3G"))
        and "--mem=" not in seen
    )


@pytest.fixture
def on_a_node(monkeypatch):
    monkeypatch.setattr("submitit.JobEnvironment", lambda: SimpleNamespace(job_id="7_0"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def test_a_job_whose_gpu_torch_cannot_use_fails_at_once(on_a_node, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    job = Job("sh", ("true",), tmp_path, {})
    with pytest.raises(SystemExit, match="cannot use this job's GPU"):
        Task()(job, gpu=True)
    assert "cannot use this job's GPU" in job.last_words() and "$ " not in job.log.read_text()


def test_a_job_that_is_requeued_twice_with_no_new_checkpoint_fails(on_a_node, tmp_path):
    job = Job("sh", ("true",), tmp_path, {})
    for _ in range(2):
        Task()(job, gpu=False)
    (tmp_path / "checkpoint.pt").touch()
    for _ in range(2):
        Task()(job, gpu=False)
    with pytest.raises(SystemExit, match="no new checkpoint"):
        Task()(job, gpu=False)
    assert "--job.minutes" in job.last_words() and job.log.read_text().count("$ true") == 4


# ---- Other code ----


def finish(job):
    """As if the job had run, with the files that a sweep looks at."""
    replace(job, command=("true",)).start(1, {}).wait()
    header = dict(format=3, script=der.SCRIPT, code=load_script(job.command[1]).CODE, args=job.settings)
    (job.folder / "result.json").write_text(json.dumps(header))


def test_an_edit_to_any_local_module_is_other_code_for_the_runs_that_import_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_package(tmp_path)
    for name in ("helper", "late", "unused"):
        Path(f"{name}.py").write_text(f"NAME = {name!r}\n")
    new = "import_module('helper')\ndef lazy():\n    import late\nSCRIPT ="
    copy = str(edited(der, tmp_path / "idea.py", "SCRIPT =", new))
    options = dict(envs=["mygame:Grid-v0"], out=tmp_path / "runs")
    jobs = jobs_of(copy, "rqdia_der_atari", **options)
    ours, theirs = ({Path(path).name for path in job.sources} for job in jobs)
    assert theirs == {"rqdia_der_atari.py", "__init__.py", "grid.py", "rules.py"}
    assert ours ^ theirs == {"rqdia_der_atari.py", "idea.py", "helper.py", "late.py"}
    for job in jobs:
        finish(job)
    Path("late.py").write_text("NAME = 2")
    assert jobs_of("rqdia_der_atari", **options)[0].finished()
    Path("mygame/rules.py").write_text("REWARD = -1")
    with pytest.raises(RunError, match=r"no record of, (\S*(late|rules).py\W+){2}.*--out.*--allow-edits"):
        jobs_of(copy, **options)
    assert jobs_of("rqdia_der_atari", flags="--allow-edits", **options)[0].finished()


def test_a_run_by_hand_counts_if_its_code_is_the_same_and_a_changed_default_never_does(tmp_path):
    copy = edited(der, tmp_path / "idea.py")
    (job,) = jobs_of(str(copy), out=tmp_path)
    finish(job)
    by_hand = job.folder.rename(tmp_path / "ms_pacman__idea__1__1799084466.420748")
    assert jobs_of(str(copy), out=tmp_path)[0].folder == by_hand
    edited(der, copy, "gamma: Fraction = 0.99", "gamma: Fraction = 0.5")
    assert jobs_of(str(copy), out=tmp_path)[0].folder == job.folder and not job.finished()
    by_hand.rename(job.folder)
    with pytest.raises(RunError, match="other defaults"):
        jobs_of(str(copy), out=tmp_path, flags="--allow-edits")


# ---- Real runs ----


def test_the_folders_of_the_last_releases_sweep_are_skipped_and_continued(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    old = load_script(released("2e6063b", "rqdia_der_atari.py", tmp_path / "rqdia_der_atari.py"))
    settings = dict(total_timesteps=30, learning_starts=25, eval_episodes=1, batch_size=2)
    old.train(old.Args(env="qbert", **settings))
    monkeypatch.setattr(old.Run, "finish", lambda *_: 0)
    old.train(old.Args(env="qbert", seed=2, **settings))
    words = ["rqdia_der_atari", "--envs", "qbert", "--seeds", "1", "2", "--", *flags(settings)]
    with pytest.raises(SystemExit, match="other code.*--allow-edits.*migrate"):
        sweep.main(words)
    migrate.main(["runs"])
    sweep.main(words)
    done, continued = sorted(Path("runs").iterdir())
    assert "of which 1 to do" in capsys.readouterr().err and not (done / "log.txt").exists()
    assert "30.0/30.0" in (continued / "log.txt").read_text() and result_in(continued)["steps"] == 30


def test_interrupt_fail_continue_skip_and_report(tmp_path, capsys):
    out, small = tmp_path / AWKWARD, ["--checkpoint-seconds", "0", *SMALL]
    arguments = [*"rqdia-table2 --envs Qbert --seeds 1 --total-timesteps 400 --out".split(), str(out)]
    rqdia, plain = jobs = jobs_of(
        "rqdia-table2", envs=["qbert"], seeds=[1], flags="--total-timesteps 400 " + " ".join(SMALL), out=out
    )

    # Ctrl-C reaches the whole process group.
    command = [*SWEEP, *arguments, "--workers", "2", "--", *small]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=listening) as process:
        try:
            wait_for(lambda: all((job.folder / "checkpoint.pt").exists() for job in jobs))
        finally:
            os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "Failed" not in errors and "Traceback" not in errors

    # The first run fails, and the only worker goes on to the second.
    checkpoint = rqdia.folder / "checkpoint.pt"
    sound = checkpoint.read_bytes()
    checkpoint.write_bytes(b"damaged")
    with pytest.raises(SystemExit, match="1 of 2 runs failed"):
        sweep.main([*arguments, "--workers", "1", "--", *small])
    errors = capsys.readouterr().err
    assert "damaged" in errors and f"Log: {rqdia.log}" in errors and str(plain.log) not in errors

    checkpoint.write_bytes(sound)
    log = plain.log.read_bytes()
    sweep.main([*arguments, "--", *small])
    assert plain.log.read_bytes() == log
    capsys.readouterr()
    report.main([str(out), "--json"])
    assert set(json.loads(capsys.readouterr().out)) == {"DER", "DER+rQdia"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_sweep_alone_stops_the_run_and_starts_no_other(number, tmp_path):
    options = "rqdia_der_atari --seeds 1 2 --workers 1 --out . -- --buffer-size 100".split()
    with subprocess.Popen([*SWEEP, *options], cwd=tmp_path, preexec_fn=listening) as process:
        try:
            wait_for(lambda: list(tmp_path.glob("*/settings.json")))
        finally:
            process.send_signal(number)
    (folder,) = tmp_path.iterdir()
    with filelock.FileLock(folder / ".lock", timeout=0):
        assert process.returncode == 128 + number
