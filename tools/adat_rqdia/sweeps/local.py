"""Run jobs on this machine, a few at a time."""

import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from adat_rqdia.sweeps.job import Job
from adat_rqdia.sweeps.progress import Progress


class Worker(NamedTuple):
    threads: int
    variables: dict[str, str]


def share_machine(count: int | None) -> list[Worker]:
    """Divide the cores evenly, and deal out the GPUs in turn. By default there is a worker for each GPU, or one."""
    import torch  # slow to load, so not before the command line has been checked

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [visible.split(",")[i].strip() if visible else str(i) for i in range(torch.cuda.device_count())]
    count = count or len(gpus) or 1
    threads = max(1, torch.get_num_threads() // count)  # torch counts the cores within the CPU affinity
    return [Worker(threads, {"CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)]} if gpus else {}) for i in range(count)]


def run_locally(jobs: Sequence[Job], workers: Sequence[Worker], progress: Progress) -> None:
    waiting, idle = deque(jobs), deque(workers)
    running: dict[Job, tuple[subprocess.Popen, Worker]] = {}
    try:
        while (waiting or running) and not progress.signal:
            while waiting and idle:
                job = waiting.popleft()
                try:
                    running[job] = job.start(*idle[0]), idle.popleft()
                except OSError as error:
                    progress.ended(job, f"could not start: {error}")
            progress.show(running)
            time.sleep(0.2)
            for job, (process, worker) in list(running.items()):
                if (status := process.poll()) is not None:
                    progress.ended(job, f"exit status {status}" if status >= 0 else f"{signal.strsignal(-status)}")
                    del running[job]
                    idle.append(worker)
    finally:
        for process, _ in running.values():
            process.terminate()  # the script saves its checkpoint and exits
        progress.show(running)
        for job, (process, _) in running.items():
            process.wait()
            progress.ended(job, "stopped")
