"""Time each script's own training loop at the paper's sizes. On a GPU: eagerly, and as CUDA graphs."""

import multiprocessing
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import tyro

from adat_rqdia.errors import RunError, one_line_errors, require
from adat_rqdia.scripts import CONTROL, PROCGEN, load_script
from adat_rqdia.stopwatch import Figures, time_training

Case = Literal["der", "der-rqdia", "adat", "ppo", "ppo-adat", "drq", "drq-rqdia"]
CASES: dict[Case, tuple[str, dict[str, Any], int]] = {  # with the agent steps of the paper's setting
    "der": ("rqdia_der_atari", {"aux": "none"}, 100_000),
    "der-rqdia": ("rqdia_der_atari", {}, 100_000),
    "adat": ("adat_rainbow", {}, 100_000),
    "ppo": (PROCGEN, {"aux": "none", "translate_rl": False}, 40_000_000),
    "ppo-adat": (PROCGEN, {}, 40_000_000),
    "drq": (CONTROL, {"aux": "none"}, 125_000),
    "drq-rqdia": (CONTROL, {}, 125_000),
}
COLUMNS = ["case", "acting ms", "the rest ms", "update ms", "steps/s", "peak GB", "hours a run"]


class Args(NamedTuple):
    cases: tuple[Case, ...] = tuple(CASES)  # what to time
    against: tuple[Path, ...] = ()  # other copies of the scripts, timed in turn with ours, and without --bf16
    bf16: bool = False  # pass --bf16 to the scripts that have it
    update_only: bool = False  # put a still frame in place of the simulators, which need not be installed
    threads: int = 1  # on the CPU
    cuda: bool = True  # use a GPU if there is one
    buffer_size: int = 100_000  # the size of replay
    rounds: int = 5  # each copy gets this many turns with updates in them, each of a second or more


def in_turns(trials: list[tuple[str, dict[str, Any]]], args: Args) -> list[Figures]:
    """Each has a process, so that its peak memory is its own. Taking turns cancels a machine's drift."""
    context, pipes = multiprocessing.get_context("spawn"), []
    figures, updates = list[Any]([None] * len(trials)), [{0} for _ in trials]
    with ExitStack() as cleanup:
        for trial in trials:
            ours, theirs = context.Pipe()
            process = context.Process(
                target=time_training, args=(*trial, args.threads, not args.update_only, theirs)
            )
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            pipes.append(cleanup.enter_context(ours))  # its closing tells the process to leave
        while min(map(len, updates)) <= args.rounds:
            for i, pipe in enumerate(pipes):
                try:
                    pipe.send("go")
                    figures[i] = pipe.recv()
                except (EOFError, OSError) as error:
                    raise RunError(f"{trials[i][0]} stopped, for the reason above") from error
                updates[i].add(figures[i].updates if figures[i] else 0)
    return figures


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    require(min(args.threads, args.rounds) >= 1, "--threads and --rounds must be at least 1")
    copies = {str(path): load_script(path).SCRIPT for path in args.against}
    gpu = args.cuda and torch.cuda.is_available()
    print(
        f"{torch.cuda.get_device_name() if gpu else 'cpu'}, {args.threads} thread(s), torch {torch.__version__}"
    )
    columns = COLUMNS + ["update time / ours", "step time / ours"] * bool(copies)
    print("\n| " + " | ".join(columns) + " |\n|---" + "|--:" * (len(columns) - 1) + "|", flush=True)
    for case, graphs in product(args.cases, [False, True] if gpu else [False]):
        script, settings, steps = CASES[case]
        settings = settings | {"cuda": args.cuda, "cudagraphs": graphs}
        if script != PROCGEN:  # replay is no larger than its run needs
            settings |= dict(buffer_size=args.buffer_size, learning_starts=30, total_timesteps=10**8)
        bf16 = args.bf16 and script in (PROCGEN, CONTROL)
        others = [path for path, kind in copies.items() if kind == script]
        trials = [(script, settings | {"bf16": True} if bf16 else settings), *product(others, [settings])]
        results = in_turns(trials, args)
        for name, own in zip([case + " (bf16)" * bf16 + " (graphs)" * graphs, *others], results, strict=True):
            values = [1e3 * own.acting, 1e3 * own.rest, 1e3 * own.update, 1 / own.step, own.peak / 1e9]
            values += [own.step * steps / 3600, own.update / results[0].update, own.step / results[0].step]
            cells = [name, *(f"{value:.{2 if value > 0.1 else 3}f}" for value in values)]
            print("| " + " | ".join(cells[: len(columns)]) + " |", flush=True)


if __name__ == "__main__":
    main()
