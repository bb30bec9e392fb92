"""Run jobs on this machine, a few at a time."""

import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Generator, Sequence
from importlib import import_module

from adat_rqdia.sweeps.job import Job

Worker = tuple[int, dict[str, str]]  # threads, and variables for its processes
Endings = Generator[tuple[Job, str], None, None]  # each job as it ends, with what to say if it failed


def share_machine(count: int | None) -> list[Worker]:
    """Divide the cores evenly, and deal out the GPUs. By default there is a worker for each GPU, or one."""
    torch, visible = import_module("torch"), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [visible.split(",")[i].strip() if visible else str(i) for i in range(torch.cuda.device_count())]
    count = count or len(gpus) or 1
    threads = max(1, torch.get_num_threads() // count)  # torch counts the cores within the CPU affinity
    return [(threads, {"CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)]} if gpus else {}) for i in range(count)]


def run_locally(jobs: Sequence[Job], workers: Sequence[Worker]) -> Endings:
    waiting, idle = deque(jobs), deque(workers)
    running: dict[Job, tuple[subprocess.Popen, Worker]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                job = waiting.popleft()
                try:
                    running[job] = job.start(*idle[0]), idle.popleft()
                except OSError as error:
                    yield job, f"could not start: {error}"
            time.sleep(0.2)
            for job, (process, _) in list(running.items()):
                if (status := process.poll()) is not None:
                    idle.append(running.pop(job)[1])
                    yield job, f"exit status {status}" if status >= 0 else f"{signal.strsignal(-status)}"
    finally:
        for process, _ in running.values():
            process.kill()  # its last checkpoint stays
            process.wait()
