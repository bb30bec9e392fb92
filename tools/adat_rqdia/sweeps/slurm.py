"""Run jobs as a Slurm job array, and wait for them."""

import hashlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import submitit
from submitit.core.utils import FailedJobError
from tqdm import tqdm

from adat_rqdia.cli import RunError, require
from adat_rqdia.sweeps.job import Endings, Job

JOB_NAME = "adat-rqdia"
ID_FILE = "slurm_job.txt"  # in a run folder: the latest Slurm job that was given the run
STUCK = "error: requeued twice with no new checkpoint. Raise --job.minutes, or lower --checkpoint-seconds"
BLIND = "error: torch cannot use this job's GPU. Install a torch for its driver, or add --job.gpus 0"
# For each of our options, those of the user's that Slurm refuses beside it, or that say the same thing.
REPLACED_BY = dict(mem="mem(-per-.*)?=", gpus_per_node="gpus(-per-.*)?=|gres=.*gpu|tres-per-task=.*gpu")
REPLACED_BY |= dict(cpus_per_task="cpus-per-(task|gpu)=|tres-per-task=.*cpu", requeue="no-requeue")


class Resources(NamedTuple):
    """With --slurm: what each run asks for."""

    partition: str | None = None  # by default the cluster's
    minutes: int = 240  # the time limit; a run that needs longer is requeued
    cpus: int = 4  # cores
    gpus: int = 1  # 1 or 0
    memory_gb: int = 16  # main memory
    sbatch: tuple[str, ...] = ()  # further options of sbatch, without their dashes, as in: account=lab

    def check(self) -> None:
        for name, low in {"minutes": 5, "cpus": 1, "gpus": 0, "memory_gb": 1}.items():
            require(getattr(self, name) >= low, f"--job.{name.replace('_', '-')} must be at least {low}")
        for option in [*self.sbatch, f"partition={self.partition}"]:
            plain = re.fullmatch(r"[a-z][a-z_-]*(=.+)?", option)
            require(plain, f"{option!r} is no option of sbatch. Write NAME=VALUE or NAME, on one line")
            require(not re.match("(job.name|array|signal|output)=", option), f"the sweep sets {option}")

    def options(self) -> dict[str, Any]:
        """For sbatch, spelt as submitit wants them."""
        ours = dict(partition=self.partition, time=self.minutes, cpus_per_task=self.cpus, requeue=True)
        ours |= dict(gpus_per_node=self.gpus, mem=f"{self.memory_gb}G")
        for name, rivals in REPLACED_BY.items():
            if any(re.match(rivals, option.replace("_", "-")) for option in self.sbatch):
                del ours[name]
        pairs = (option.partition("=") for option in self.sbatch)
        theirs = {name.replace("-", "_"): value or True for name, _, value in pairs}
        return {name: value for name, value in ours.items() if value} | theirs


class Task(submitit.helpers.Checkpointable):
    """What runs on a node: the script, requeued when its time is up."""

    def __call__(self, job: Job, gpu: bool) -> None:
        number, checkpoint = submitit.JobEnvironment().job_id, job.folder / "checkpoint.pt"
        job.note(start := f"Job {number}, checkpoint {checkpoint.exists() and checkpoint.stat().st_mtime}")
        stuck = job.log.read_bytes().count(f"{start}\n".encode()) > 2
        blind = gpu and "--no-cuda" not in job.command and not import_module("torch").cuda.is_available()
        if stuck or blind:
            job.note(STUCK if stuck else BLIND)
            sys.exit(job.last_words())

        def stop(*_: object) -> None:
            script.kill()
            time.sleep(3)  # until Slurm has finished signalling, the job's state says nothing
            if queue().get(number) == "RUNNING":  # only warned, of its time limit or of pre-emption
                requeue(signal.SIGUSR2, None)
            sys.exit("Stopped by Slurm")

        # Slurm signals every process of the job, and the script's end must not be taken for a failure.
        threads = int(os.environ.get("SLURM_CPUS_PER_TASK") or len(os.sched_getaffinity(0)))
        deaf = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGUSR2, signal.SIGTERM])
        script = job.start(threads, {}, preexec_fn=deaf)
        requeue: Any = signal.signal(signal.SIGUSR2, stop)  # submitit's own handler
        signal.signal(signal.SIGTERM, stop)
        if status := script.wait():
            sys.exit(f"The script ended with status {status}. Its log: {job.log}")


def run_on_slurm(jobs: list[Job], resources: Resources, limit: int | None, folder: Path) -> Endings:
    """Submit the runs that are not in the queue from an earlier sweep, and wait for all."""
    queued = queue()
    ids = {job: (job.folder / ID_FILE).read_text().strip() for job in jobs if (job.folder / ID_FILE).exists()}
    ids = {job: number for job, number in ids.items() if number in queued}
    new = [job for job in jobs if job not in ids]
    try:
        ids |= submit(new, resources, limit, folder) if new else {}
        tqdm.write(f"Submitted: {len(new)}. Already in Slurm's queue: {len(jobs) - len(new)}", sys.stderr)
        while ids:
            time.sleep(10)
            with suppress(RunError):  # a busy controller is no failed run
                queued = queue()
                for job in [job for job in ids if ids[job] not in queued]:
                    yield job, f"Slurm's log: {folder / f'{ids.pop(job)}_0_log.out'}"
    except KeyboardInterrupt:
        slurm("scancel", *ids.values())
        raise


def submit(jobs: list[Job], resources: Resources, limit: int | None, folder: Path) -> dict[Job, str]:
    """Returns each run's job id. `folder` is for submitit's files and Slurm's logs."""
    executor = submitit.SlurmExecutor(plain_path(folder), max_num_timeout=sys.maxsize)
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


def queue() -> dict[str, str]:
    """The state of this user's sweep jobs, by id. submitit would ask sacct, which needs accounting."""
    lines = slurm("squeue", "--me", "--all", "--array", "--noheader", f"--name={JOB_NAME}", "--format=%i %T")
    return dict(line.split() for line in lines.splitlines())


def slurm(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    require(not done.returncode, f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def plain_path(folder: Path) -> Path:
    """The folder, or a link to it if Slurm and submitit would read its path as a pattern."""
    folder.mkdir(parents=True, exist_ok=True)
    if not re.search(r"[%\\\n]", str(folder)):
        return folder
    link = Path.home() / ".cache" / JOB_NAME / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.is_symlink():
        link.symlink_to(folder)
    return link
