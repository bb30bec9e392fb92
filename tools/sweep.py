"""Run a paper's experiment, or any scripts x environments x seeds x flags, on this machine or on Slurm.

    python tools/sweep.py rqdia-table2 --envs pong qbert --seeds 1 2 --workers 2
    python tools/sweep.py adat-table3 --slurm --job.partition gpu
    python tools/sweep.py adat_rainbow --envs pong -- --aux-coef 0.1 1 10
    python tools/sweep.py idea.py rqdia_der_atari --envs pong qbert --seeds 1 2 3

Flags after -- go to the scripts; with several values, each is run. The same command again skips the finished runs
and continues the stopped ones. docs/reproduce.md describes the presets.
"""

import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from adat_rqdia.errors import RunError, one_line_errors
from adat_rqdia.scripts import SCRIPTS
from adat_rqdia.sweeps.job import Job
from adat_rqdia.sweeps.local import run_locally, share_machine
from adat_rqdia.sweeps.plan import plan
from adat_rqdia.sweeps.presets import PRESETS
from adat_rqdia.sweeps.progress import Progress, watch
from adat_rqdia.sweeps.slurm import Resources, run_on_slurm

EXPERIMENTS = f"presets ({', '.join(PRESETS)}) or scripts ({', '.join(SCRIPTS)}, or a copy's path)"


@dataclass
class Args:
    experiments: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(help=EXPERIMENTS)]
    methods: tuple[str, ...] | None = None
    """only these of the presets' methods, as in: DER ADAT+"""
    envs: Annotated[tuple[str, ...] | None, tyro.conf.arg(aliases=["--env"])] = None
    """games or tasks; by default the preset's, or the script's one"""
    seeds: Annotated[tuple[int, ...] | None, tyro.conf.arg(aliases=["--seed"])] = None
    """the seeds themselves, as in: 1 2 3; by default the preset's, or 1"""
    total_timesteps: int | None = None
    """each run's budget, in its script's unit; by default the paper's"""
    out: Path = Path("runs")
    """the folder that holds the run folders"""
    workers: int | None = None
    """runs at a time; by default one for each GPU, or one without any, and no limit on Slurm"""
    allow_edits: bool = False
    """count and continue runs although the code has changed since"""
    dry_run: bool = False
    """print the commands of the runs that are not finished, and start nothing"""
    slurm: bool = False
    """submit the runs as a job array, and wait for them"""
    job: Resources = Resources()

    def check(self) -> None:
        if not self.experiments:
            raise RunError(f"name one or more {EXPERIMENTS}, before any option")
        for name in ("methods", "envs", "seeds"):
            if getattr(self, name) == ():
                raise RunError(f"--{name} needs at least one value")
        if self.workers is not None and self.workers < 1:
            raise RunError(f"--workers must be at least 1, not {self.workers}")
        if self.job != Resources() and not self.slurm:
            raise RunError("the --job options are for Slurm; add --slurm")
        if self.slurm and not self.dry_run and not shutil.which("sbatch"):
            raise RunError("--slurm needs sbatch, which is not on the PATH. Run this on a cluster's login node")
        self.job.check()


def sweep(args: Args, flags: Sequence[str]) -> int:
    """Returns the exit status."""
    args.check()
    out = args.out.expanduser().resolve()
    if out.exists() and not out.is_dir():
        raise RunError(f"--out {args.out} is not a folder")
    budget = [] if args.total_timesteps is None else ["--total-timesteps", str(args.total_timesteps)]
    edits = ["--allow-edits"] * args.allow_edits
    planned = plan(args.experiments, args.methods, args.envs, args.seeds, [*flags, *budget, *edits], out)
    jobs = [job for job in planned if not job.finished()]
    print(f"Runs: {len(planned)}, of which {len(planned) - len(jobs)} finished and {len(jobs)} to do", file=sys.stderr)
    if args.dry_run:
        for job in jobs:
            print(shlex.join(job.command))
        return 0
    if jobs and (status := summarise(jobs, run(jobs, args, out))):
        return status
    report = shlex.join([sys.executable, str(Path(__file__).with_name("report.py")), str(out), *edits])
    print(f"Every run is finished. For tables and figures: {report}")
    return 0


def run(jobs: Sequence[Job], args: Args, out: Path) -> Progress:
    out.mkdir(parents=True, exist_ok=True)
    with watch(jobs, hang_up=not args.slurm) as progress:  # Slurm's jobs outlive the terminal
        if args.slurm:
            run_on_slurm(jobs, args.job, args.workers, out, progress)
        else:
            run_locally(jobs, share_machine(args.workers), progress)
    return progress


def summarise(jobs: Sequence[Job], progress: Progress) -> int:
    for job, cause in progress.failures.items():
        print(f"\nFailed: {job} ({cause})\n  {job.last_words()}\n  Log: {job.log}", file=sys.stderr)
    left = len(jobs) - len(progress.finished)
    if not left:
        return 0
    outcome = "Stopped. Runs left" if progress.signal else "Runs failed"
    print(f"\n{outcome}: {left} of {len(jobs)}. The same command continues them.", file=sys.stderr)
    return 128 + progress.signal if progress.signal else 1


@one_line_errors()
def main(argv: Sequence[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    config = tyro.conf.DisallowNone, tyro.conf.FlagCreatePairsOff
    args, unknown = tyro.cli(Args, args=argv[:split], description=__doc__, config=config, return_unknown_args=True)
    if unknown:
        raise RunError(f"the sweep has no option {unknown[0]}; see --help. Flags for the scripts go after --")
    return sweep(args, argv[split + 1 :])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
