"""A sweep's runs as processes: how to start one, and how to run a few at a time on this machine."""

import json
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from adat_rqdia.sweeps.folders import MODULES_FILE, fingerprint

Worker = tuple[int, dict[str, str]]  # threads, and variables for its processes
Endings = Generator[tuple["Job", str], None, None]  # each job as it ends, with what to say if it failed


@dataclass(frozen=True)
class Job:
    method: str
    command: tuple[str, ...]
    folder: Path
    settings: dict[str, Any] = field(compare=False)
    sources: dict[str, str] = field(compare=False, default_factory=dict)  # fingerprints as the sweep began

    def __str__(self) -> str:
        return f"{self.method} on {self.settings['env']}, seed {self.settings['seed']}"

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def start(self, threads: int, variables: dict[str, str], **options: Any) -> subprocess.Popen:
        """Start the script. An OMP_NUM_THREADS of the user's overrides `threads`."""
        sources = {path: fingerprint(path) for path in self.sources}
        if sources != self.sources and "--allow-edits" not in self.command:
            self.note(message := "its code has been edited since the sweep began")
            raise OSError(message)
        self.note(f"$ {shlex.join(self.command)}")
        (self.folder / MODULES_FILE).write_text(json.dumps(sources))
        variables = {"OMP_NUM_THREADS": str(threads), **os.environ, "TQDM_MININTERVAL": "5", **variables}
        with self.log.open("ab") as log:
            options |= {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "env": variables}
            return subprocess.Popen(self.command, **options)

    def note(self, line: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            log.write(os.fsencode(f"\n{line}\n"))

    def finished(self) -> bool:
        """The plan has made sure that any result in the folder is this run's."""
        return (self.folder / "result.json").exists()

    def last_words(self) -> str:
        lines = self.log.read_text("utf-8", "replace").strip().splitlines() if self.log.exists() else []
        return (lines or ["nothing was logged"])[-1]


def share_machine(count: int | None) -> list[Worker]:
    """Divide the cores evenly, and deal out the GPUs. By default there is a worker for each GPU, or one."""
    torch, visible = import_module("torch"), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [visible.split(",")[i].strip() if visible else str(i) for i in range(torch.cuda.device_count())]
    count = count or len(gpus) or 1
    threads = max(1, torch.get_num_threads() // count)  # torch counts the cores within the CPU affinity
    return [(threads, {"CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)]} if gpus else {}) for i in range(count)]


def run_locally(jobs: list[Job], workers: list[Worker]) -> Endings:
    waiting, idle = list(jobs), list(workers)
    running: dict[Job, tuple[subprocess.Popen, Worker]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                job = waiting.pop(0)
                try:
                    running[job] = job.start(*idle[0]), idle.pop(0)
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
