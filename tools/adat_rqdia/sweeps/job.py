"""One run of a sweep: how to start it, and what its folder says about it."""

import json
import os
import shlex
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adat_rqdia.sweeps.modules import fingerprint

MODULES_FILE = "sweep.json"  # in a run folder: the local modules that its run was started with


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
