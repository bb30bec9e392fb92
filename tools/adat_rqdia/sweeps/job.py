"""One run of a sweep: how to start it, and what its folder says about it."""

import os
import re
import shlex
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    method: str
    command: tuple[str, ...]
    folder: Path
    settings: dict[str, Any] = field(compare=False)
    cuda: bool = True
    source: str | None = None  # the script's text when the sweep began, unless edits are allowed

    def __str__(self) -> str:
        return f"{self.method} on {self.settings['env']}, seed {self.settings['seed']}"

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def start(self, threads: int, variables: dict[str, str], **options: Any) -> subprocess.Popen:
        """Start the script. An OMP_NUM_THREADS of the user's overrides `threads`."""
        if self.source and Path(self.command[1]).read_text("utf-8") != self.source:
            self.note(message := f"{self.command[1]} has been edited since the sweep began")
            raise OSError(message)
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "TQDM_MININTERVAL": "5", **variables}
        self.note(f"$ {shlex.join(self.command)}")
        with self.log.open("ab") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(self.command, env=environment, **streams, **options)

    def note(self, line: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            log.write(os.fsencode(f"\n{line}\n"))

    def finished(self) -> bool:
        """The plan has made sure that any result in the folder is this run's."""
        return (self.folder / "result.json").exists()

    def fraction_done(self) -> float:
        """As the script's own progress bar last showed it."""
        percentages = re.findall(r"(\d+)%\|", self.log_tail())
        return int(percentages[-1]) / 100 if percentages else 0.0

    def last_words(self) -> str:
        return (self.log_tail().strip().splitlines() or ["nothing was logged"])[-1]

    def log_tail(self) -> str:
        try:
            with self.log.open("rb") as log:
                log.seek(max(0, self.log.stat().st_size - 8192))
                return log.read().decode(errors="replace")
        except OSError:
            return ""
