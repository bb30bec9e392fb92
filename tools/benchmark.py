"""Time each script's own training loop at the paper's sizes. docs/speed.md has the method.

python tools/benchmark.py
python tools/benchmark.py --cases der-rqdia --against idea.py   # an edited copy, in turn with the original
python tools/benchmark.py --update-only                         # needs no simulator
"""

import multiprocessing
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from adat_rqdia.errors import RunError, one_line_errors, require
from adat_rqdia.scripts import CONTROL, PROCGEN, load_script
from adat_rqdia.stopwatch import Figures, Trial, time_training

Case = Literal["der", "der-rqdia", "adat", "ppo", "ppo-adat", "drq", "drq-rqdia"]
CASES: dict[Case, tuple[str, dict[str, Any]]] = {
    "der": ("rqdia_der_atari", {"aux": "none"}),
    "der-rqdia": ("rqdia_der_atari", {}),
    "adat": ("adat_rainbow", {}),
    "ppo": (PROCGEN, {"aux": "none", "translate_rl": False}),
    "ppo-adat": (PROCGEN, {}),
    "drq": (CONTROL, {"aux": "none"}),
    "drq-rqdia": (CONTROL, {}),
}
COLUMNS = ["case", "acting ms", "the rest ms", "update ms", "steps/s", "peak GB", "hours a run"]


@dataclass
class Args:
    """Time the four scripts. On a GPU, each case runs twice: eagerly, and as CUDA graphs."""

    cases: tuple[Case, ...] = tuple(CASES)
    """what to time"""
    against: tuple[Path, ...] = ()
    """other copies of the scripts, each timed in turn with ours on its cases, and without --bf16"""
    bf16: bool = False
    """pass --bf16 to the scripts that have it"""
    update_only: bool = False
    """put random frames in place of the simulators, which then need not be installed"""
    threads: int = 1
    """CPU threads"""
    cuda: bool = True
    """use a GPU if there is one"""
    buffer_size: int = 100_000
    """the size of replay"""
    rounds: int = 5
    """each copy gets this many turns with updates in them, each of a second or more"""


def in_turns(trials: list[Trial], rounds: int) -> list[Figures]:
    """Each has a process, so that its peak memory is its own. Taking turns cancels a machine's drift."""
    context = multiprocessing.get_context("spawn")
    with ExitStack() as cleanup:
        pipes, figures = [], list[Any]([None] * len(trials))
        for trial in trials:
            ours, theirs = context.Pipe()
            process = context.Process(target=time_training, args=(trial, theirs))
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(ours.close)  # which tells the process to leave
            pipes.append(ours)
        while min(each.turns if each else 0 for each in figures) < rounds:
            for i, pipe in enumerate(pipes):
                try:
                    pipe.send("go")
                    figures[i] = pipe.recv()
                except (EOFError, OSError) as error:
                    raise RunError(f"{trials[i].script} stopped, for the reason above") from error
    return figures


def row(name: str, figures: Figures) -> list[str]:
    times = (f"{1e3 * seconds:.2f}" for seconds in (figures.acting, figures.rest, figures.update))
    hours = figures.step * figures.steps_in_run / 3600
    return [name, *times, f"{1 / figures.step:.2f}", f"{figures.peak / 1e9:.2f}", f"{hours:.2f}"]


@one_line_errors()
def main(args: Args) -> None:
    require(min(args.threads, args.rounds) >= 1, "--threads and --rounds must be at least 1")
    copies = {path: load_script(path).SCRIPT for path in args.against}
    gpu = args.cuda and torch.cuda.is_available()
    print(f"{torch.cuda.get_device_name() if gpu else 'cpu'}, {args.threads} thread(s), torch {torch.__version__}\n")
    columns = COLUMNS + ["update time / ours", "step time / ours"] * bool(copies)
    print("| " + " | ".join(columns) + " |\n|---" + "|--:" * (len(columns) - 1) + "|", flush=True)
    for case in args.cases:
        script, settings = CASES[case]
        bf16 = args.bf16 and script in (PROCGEN, CONTROL)
        others = [str(path) for path, kind in copies.items() if kind == script]
        for graphs in [False, True] if gpu else [False]:
            shared = settings | {"cuda": args.cuda, "cudagraphs": graphs}
            shared |= {} if script == PROCGEN else {"buffer_size": args.buffer_size, "learning_starts": 30}
            trials = [Trial(script, shared | ({"bf16": True} if bf16 else {}), args.threads, args.update_only)]
            trials += [Trial(path, shared, args.threads, args.update_only) for path in others]
            results = in_turns(trials, args.rounds)
            for name, figures in zip([case + " (bf16)" * bf16 + " (graphs)" * graphs, *others], results, strict=True):
                ratios = [f"{figures.update / results[0].update:.2f}", f"{figures.step / results[0].step:.2f}"]
                print("| " + " | ".join(row(name, figures) + ratios * bool(copies)) + " |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Args))
