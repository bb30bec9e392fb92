"""Run jobs as a Slurm job array, and wait for them."""

import hashlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from sweep_job import Job, SweepError
from sweep_progress import Progress

JOB_NAME = "adat-rqdia"
ID_FILE = "slurm_job.txt"  # in a run folder: the latest Slurm job that was given the run
MAX_TIMEOUTS = 100  # ends the requeueing of a run whose time limit is too short for any progress
POLL_SECONDS = 10


@dataclass(frozen=True)
class Resources:
    """With --slurm: what each run asks for."""

    partition: str | None = None
    """by default the cluster's"""
    minutes: int = 240
    """the time limit; a run that needs longer is requeued"""
    cpus: int = 4
    """cores"""
    gpus: int = 1
    """1 or 0"""
    memory_gb: int = 16
    """main memory"""
    sbatch: tuple[str, ...] = ()
    """further options of sbatch, without their dashes, as in: account=lab qos=low"""

    def check(self) -> None:
        # Slurm warns a job 90 to 150 seconds before its limit.
        for name, low in {"minutes": 5, "cpus": 1, "gpus": 0, "memory_gb": 1}.items():
            if getattr(self, name) < low:
                raise SweepError(f"--job.{name.replace('_', '-')} must be at least {low}, not {getattr(self, name)}")
        for option in [*self.sbatch, f"partition={self.partition}"]:
            if not re.fullmatch(r"[a-z][a-z_-]*(=.+)?", option):
                raise SweepError(f"{option!r} is no option of sbatch. Write NAME=VALUE or NAME, on one line")
            if option.partition("=")[0].replace("_", "-") in ("job-name", "array", "signal", "output"):
                raise SweepError(f"--job.sbatch {option}: the sweep needs to set this option itself")


class Task(submitit.helpers.Checkpointable):
    """What runs on a node: the script, which is told to save when the job is about to end."""

    def __call__(self, job: Job, threads: int) -> None:
        received: list[int] = []

        def stop(number: int, _frame: object) -> None:
            received.append(number)
            script.terminate()
            print(f"{signal.Signals(number).name}: stopping the script", flush=True)

        # Slurm sends its warning of the time limit to every process of the job, and it would kill the script.
        script = job.start(threads, {}, preexec_fn=partial(signal.signal, signal.SIGUSR2, signal.SIG_IGN))
        requeue: Any = signal.signal(signal.SIGUSR2, stop)  # submitit's handler, which must wait for the checkpoint
        signal.signal(signal.SIGTERM, stop)
        status = script.wait()
        stopped = received and status in (128 + signal.SIGTERM, -signal.SIGTERM)
        # A job that still counts as running was only warned, of its time limit or of pre-emption, and would end for
        # good if it exited now. Any other has been cancelled or requeued already.
        if stopped and queue().get(submitit.JobEnvironment().job_id) == "RUNNING":
            requeue(signal.SIGUSR2, None)
        if status:
            sys.exit(f"The script ended with status {status}. Its log: {job.log}")


def run_on_slurm(jobs: Sequence[Job], resources: Resources, limit: int | None, out: Path, progress: Progress) -> None:
    """Submit the runs that are not in the queue from an earlier sweep, and wait for all."""
    queued = queue()
    ids = {job: (job.folder / ID_FILE).read_text().strip() for job in jobs if (job.folder / ID_FILE).exists()}
    ids = {job: number for job, number in ids.items() if number in queued}
    if ids:
        progress.say(f"Runs already in Slurm's queue: {len(ids)}")
    if new := [job for job in jobs if job not in ids]:
        ids |= submit(new, resources, limit, out / "slurm")
        progress.say(f"Runs submitted as Slurm job {ids[new[0]].partition('_')[0]}: {len(new)}")
    wait(ids, out / "slurm", progress)


def submit(jobs: Sequence[Job], resources: Resources, limit: int | None, folder: Path) -> dict[Job, str]:
    """Returns each run's job id. `folder` is for submitit's files and Slurm's logs."""
    executor = submitit.SlurmExecutor(plain_path(folder), max_num_timeout=MAX_TIMEOUTS)
    options = {name: value or True for name, _, value in (option.partition("=") for option in resources.sbatch)}
    executor.update_parameters(
        job_name=JOB_NAME,
        partition=resources.partition,
        time=resources.minutes,
        cpus_per_task=resources.cpus,
        gpus_per_node=resources.gpus or None,
        mem=f"{resources.memory_gb}G",
        array_parallelism=limit or len(jobs),
        stderr_to_stdout=True,
        additional_parameters={"requeue": True} | {name.replace("-", "_"): value for name, value in options.items()},
        setup=[f"export PYTHONPATH={shlex.quote(str(Path(__file__).resolve().parent))}${{PYTHONPATH:+:$PYTHONPATH}}"],
        srun_args=[f"--cpus-per-task={resources.cpus}"],  # not every version of srun inherits it
    )
    for job in jobs:
        job.note("Waiting for Slurm")  # first, so that a folder that cannot be written stops the sweep here
    try:
        tasks = executor.map_array(Task(), jobs, [resources.cpus] * len(jobs))
    except FailedJobError as error:
        advice = "The --job options say what a run asks for; without GPUs, add --job.gpus 0"
        raise SweepError(f"Slurm refused the jobs. {advice}\n{error}") from error
    ids = {job: task.job_id for job, task in zip(jobs, tasks, strict=True)}
    for job, number in ids.items():
        (job.folder / ID_FILE).write_text(f"{number}\n")
    return ids


def wait(ids: dict[Job, str], folder: Path, progress: Progress) -> None:
    """Follow the jobs until they have left the queue; cancel them if the sweep is told to stop."""
    ids, cancelled = dict(ids), False
    while ids:
        try:
            if progress.signal and not cancelled:
                slurm("scancel", *ids.values())  # sends SIGTERM, so the scripts save
                cancelled = True
            states = queue()
        except SweepError as error:
            if progress.signal:
                raise SweepError(f"{error}\nThe jobs may still be running; see: squeue --name {JOB_NAME}") from error
            progress.say(f"{error}\nTrying again.")  # a busy controller is no failed run
        else:
            for job in [job for job in ids if ids[job] not in states]:
                progress.ended(job, f"Slurm's log: {folder / f'{ids.pop(job)}_0_log.out'}")
            progress.show([job for job in ids if states[ids[job]] != "PENDING"])
        for _ in range(POLL_SECONDS if ids else 0):
            time.sleep(1)
            if progress.signal:
                break


def queue() -> dict[str, str]:
    """The state of each of this user's sweep jobs, by id. submitit would ask sacct, which needs accounting."""
    lines = slurm("squeue", "--me", "--all", "--array", "--noheader", f"--name={JOB_NAME}", "--format=%i %T")
    return dict(line.split() for line in lines.splitlines())


def slurm(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)  # out of Ctrl-C's reach
    if done.returncode:
        raise SweepError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def plain_path(folder: Path) -> Path:
    """The folder, or a link to it if Slurm and submitit would read its path as a pattern; the latter has no escape."""
    folder.mkdir(parents=True, exist_ok=True)
    if not re.search(r"[%\\\n]", str(folder)):
        return folder
    link = Path.home() / ".cache" / JOB_NAME / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.is_symlink():
        link.symlink_to(folder)
    return link
