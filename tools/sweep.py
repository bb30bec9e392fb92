"""Run a paper's experiment, or any scripts x environments x seeds x flags, on this machine or on Slurm.

Flags after -- go to the scripts; with several values, each is run, as in: -- --aux-coef 0.1 1 10
"""

import shlex
import shutil
import signal
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, NamedTuple

import tyro
from tqdm import tqdm

from adat_rqdia.cli import require, shell_line, tool
from adat_rqdia.scripts import SCRIPTS
from adat_rqdia.sweeps.job import Job, run_locally, share_machine
from adat_rqdia.sweeps.plan import plan
from adat_rqdia.sweeps.presets import PRESETS
from adat_rqdia.sweeps.slurm import Resources, run_on_slurm

EXPERIMENTS = f"presets ({', '.join(PRESETS)}) or scripts ({', '.join(SCRIPTS)}, or a copy's path)"


@tyro.conf.configure(tyro.conf.DisallowNone)
class Args(NamedTuple):
    experiments: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(help=EXPERIMENTS)]
    methods: tuple[str, ...] | None = None  # only these of the presets' methods, as in: DER ADAT+
    envs: Annotated[tuple[str, ...] | None, tyro.conf.arg(aliases=["--env"])] = None  # or the preset's
    seeds: Annotated[tuple[int, ...] | None, tyro.conf.arg(aliases=["--seed"])] = None  # as in: 1 2 3
    total_timesteps: int | None = None  # each run's budget, in its script's unit; by default the paper's
    out: Path = Path("runs")  # the folder that holds the run folders
    workers: int | None = None  # runs at a time; by default one for each GPU, and no limit on Slurm
    allow_edits: bool = False  # count and continue runs although the code has changed since
    dry_run: bool = False  # print the commands of the runs that are not finished, and start nothing
    slurm: bool = False  # submit the runs as a job array, and wait for them
    job: Resources = Resources()

    def check(self) -> None:
        require(self.experiments, f"name one or more {EXPERIMENTS}, before any option")
        for name in ("methods", "envs", "seeds"):
            require(getattr(self, name) != (), f"--{name} needs at least one value")
        require(self.workers is None or self.workers >= 1, "--workers must be at least 1")
        require(self.slurm or self.job == Resources(), "the --job options are for Slurm; add --slurm")
        require(not self.slurm or self.dry_run or shutil.which("sbatch"), "--slurm needs sbatch on the PATH")
        require(self.out.is_dir() or not self.out.exists(), f"--out {self.out} is not a folder")
        self.job.check()


def interrupt(number: int, _frame: object) -> None:
    raise KeyboardInterrupt(number)


def run(jobs: list[Job], args: Args) -> None:
    endings, failed = run_locally(jobs, share_machine(args.workers)), 0
    if args.slurm:
        endings = run_on_slurm(jobs, args.job, args.workers, args.out / "slurm")
    with ExitStack() as cleanup, closing(endings):
        for number in [signal.SIGTERM] if args.slurm else [signal.SIGTERM, signal.SIGHUP]:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                cleanup.callback(signal.signal, number, signal.signal(number, interrupt))
        for job, cause in tqdm(endings, total=len(jobs), unit="run", smoothing=0):
            if not job.finished():
                tqdm.write(f"Failed: {job} ({cause})\n  {job.last_words()}\n  Log: {job.log}", sys.stderr)
                failed += 1
    require(not failed, f"{failed} of {len(jobs)} runs failed. The same command tries them again")


@tool
def main(argv: list[str]) -> None:
    split = argv.index("--") if "--" in argv else len(argv)
    args, unknown = tyro.cli(Args, args=argv[:split], description=__doc__, return_unknown_args=True)
    require(not unknown, f"the sweep has no option {' '.join(unknown)}. Flags for the scripts go after --")
    args = args._replace(out=args.out.expanduser().resolve())
    args.check()
    budget = [] if args.total_timesteps is None else ["--total-timesteps", str(args.total_timesteps)]
    edits = ["--allow-edits"] * args.allow_edits
    planned = plan(args, [*argv[split + 1 :], *budget, *edits])
    jobs = [job for job in planned if not job.finished()]
    print(f"Runs: {len(planned)}, of which {len(jobs)} to do. After a stop, repeat this", file=sys.stderr)
    if args.dry_run:
        sys.stdout.writelines(shlex.join(job.command) + "\n" for job in jobs)
        return
    if jobs:
        run(jobs, args)
    print(f"Every run is finished. For tables and figures: {shell_line('report', args.out, *edits)}")
