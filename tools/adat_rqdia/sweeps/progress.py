"""What a sweep knows while it runs: how far each run is, which have failed, and whether to stop."""

import signal
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

from adat_rqdia.sweeps.job import Job

BAR = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"


class Progress:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self.fractions = {job: job.fraction_done() for job in jobs}
        self.finished: list[Job] = []
        self.failures: dict[Job, str] = {}
        self.signal = 0
        self.bar = tqdm(total=len(jobs), initial=sum(self.fractions.values()), bar_format=BAR, smoothing=0)

    def show(self, running: Collection[Job]) -> None:
        self.fractions |= {job: job.fraction_done() for job in running}
        done = sum(self.fractions.values())
        counts = f"{len(self.finished)}/{len(self.fractions)} finished, {len(running)} running"
        counts += f", {len(self.failures)} failed" if self.failures else ""
        counts += ", saving to stop" if self.signal and running else ""
        if (done, counts) != (self.bar.n, self.bar.desc):
            self.bar.n = done
            self.bar.set_description_str(counts)

    def ended(self, job: Job, cause: str) -> None:
        """Take note of a run whose process or Slurm job is gone. `cause` is shown if that is a failure."""
        if job.finished():
            self.finished.append(job)
        elif self.signal:
            return
        else:
            self.failures[job] = cause
            self.say(f"Failed: {job}")
        self.fractions[job] = 1.0

    def say(self, message: str) -> None:
        self.bar.write(message, file=sys.stderr)

    def on_signal(self, number: int, _frame: object) -> None:
        self.signal = number


@contextmanager
def watch(jobs: Sequence[Job], hang_up: bool = True) -> Iterator[Progress]:
    """Show the bar, and turn signals into a request to stop. SIGHUP is one only with `hang_up`."""
    progress = Progress(jobs)
    with progress.bar, ExitStack() as cleanup:
        for number in [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2] + [signal.SIGHUP] * hang_up:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                cleanup.callback(signal.signal, number, signal.signal(number, progress.on_signal))
        yield progress
        progress.show([])
