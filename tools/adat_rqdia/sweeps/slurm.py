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
from importlib import import_module
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from adat_rqdia.errors import RunError
from adat_rqdia.sweeps.job import Job
from adat_rqdia.sweeps.progress import Progress

JOB_NAME = "adat-rqdia"
ID_FILE = "slurm_job.txt"  # in a run folder: the latest Slurm job that was given the run
MAX_TIMEOUTS = 100  # ends the requeueing of a run whose time limit is too short for any progress
POLL_SECONDS = 10
# For each of our options, those of the user's that Slurm refuses beside it, or that say the same thing.
REPLACED_BY = {
    "mem": "mem(-per-.*)?=",
    "gpus_per_node": "gpus(-per-.*)?=|gres=.*gpu|tres-per-task=.*gpu",
    "cpus_per_task": "cpus-per-(task|gpu)=|tres-per-task=.*cpu",
    "requeue": "no-requeue",
}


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
                raise RunError(f"--job.{name.replace('_', '-')} must be at least {low}, not {getattr(self, name)}")
        for option in [*self.sbatch, f"partition={self.partition}"]:
            if not re.fullmatch(r"[a-z][a-z_-]*(=.+)?", option):
                raise RunError(f"{option!r} is no option of sbatch. Write NAME=VALUE or NAME, on one line")
            if option.partition("=")[0].replace("_", "-") in ("job-name", "array", "signal", "output"):
                raise RunError(f"--job.sbatch {option}: the sweep needs to set this option itself")

    def options(self) -> dict[str, Any]:
        """For sbatch, spelt as submitit wants them."""
        ours = {"partition": self.partition, "time": self.minutes, "cpus_per_task": self.cpus, "requeue": True}
        ours |= {"gpus_per_node": self.gpus, "mem": f"{self.memory_gb}G"}
        for name, rivals in REPLACED_BY.items():
            if any(re.match(rivals, option.replace("_", "-")) for option in self.sbatch):
                del ours[name]
        theirs = {name.replace("-", "_"): value or True for name, _, value in (o.partition("=") for o in self.sbatch)}
        return {name: value for name, value in ours.items() if value} | theirs


class Task(submitit.helpers.Checkpointable):
    """What runs on a node: the script, which is told to save when the job is about to end."""

    def __call__(self, job: Job, needs_gpu: bool) -> None:
        if needs_gpu and job.cuda and not import_module("torch").cuda.is_available():
            job.note("error: torch cannot use this job's GPU. Install a torch for the node's driver, or --job.gpus 0")
            sys.exit(f"No usable GPU. The log: {job.log}")
        threads = int(os.environ.get("SLURM_CPUS_PER_TASK") or len(os.sched_getaffinity(0)))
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
    options, tools = resources.options(), Path(__file__).resolve().parents[2]
    needs_gpu = any(re.match("gpus|[gt]res.*gpu", f"{name}={value}") for name, value in options.items())
    executor.update_parameters(
        job_name=JOB_NAME,
        array_parallelism=limit or len(jobs),
        stderr_to_stdout=True,
        additional_parameters=options,
        setup=[f"export PYTHONPATH={shlex.quote(str(tools))}${{PYTHONPATH:+:$PYTHONPATH}}"],
        # Not every version of srun inherits this.
        srun_args=[f"--cpus-per-task={options['cpus_per_task']}"] if "cpus_per_task" in options else [],
    )
    for job in jobs:
        job.note("Waiting for Slurm")  # first, so that a folder that cannot be written stops the sweep here
    try:
        preferences = {k: v for k, v in os.environ.items() if re.match("SBATCH_|SLURM_(CONF|CLUSTERS)", k)}
        with submitit.helpers.clean_env():  # of an allocation that the sweep itself may be running in
            os.environ.update(preferences)
            tasks = executor.map_array(Task(), jobs, [needs_gpu] * len(jobs))
    except FailedJobError as error:
        advice = "The --job options say what a run asks for; without GPUs, add --job.gpus 0"
        raise RunError(f"Slurm refused the jobs. {advice}\n{error}") from error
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
        except RunError as error:
            if progress.signal:
                raise RunError(f"{error}\nThe jobs may still be running; see: squeue --name {JOB_NAME}") from error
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
        raise RunError(f"{command[0]} failed: {done.stderr.strip()}")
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
