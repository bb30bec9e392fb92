"""Time each script's own training loop at the paper's sizes. On a GPU: eagerly, and as CUDA graphs."""

import multiprocessing
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

import torch
import tyro

from adat_rqdia.cli import RunError, require, tool
from adat_rqdia.scripts import CONTROL, PROCGEN, load_script
from adat_rqdia.stopwatch import time_training

Case = Literal["der", "der-rqdia", "adat", "ppo", "ppo-adat", "drq", "drq-rqdia"]
CASES: dict[Case, str] = {"der": "rqdia_der_atari", "der-rqdia": "rqdia_der_atari", "adat": "adat_rainbow"}
CASES |= {"ppo": PROCGEN, "ppo-adat": PROCGEN, "drq": CONTROL, "drq-rqdia": CONTROL}
PLAIN: Any = {"der": {"aux": "none"}, "ppo": {"aux": "none", "translate_rl": False}, "drq": {"aux": "none"}}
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


def in_turns(trials: list[tuple[str, dict]], args: Args) -> list[Any]:
    """Each one's times, and the peak memory of its process. Taking turns cancels a machine's drift."""
    context, pipes, counts = multiprocessing.get_context("spawn"), [], [{0} for _ in trials]
    with ExitStack() as cleanup, suppress(EOFError, ConnectionError):
        for trial in trials:
            ours, its = context.Pipe()
            with its:
                context.Process(
                    target=time_training, args=(*trial, args.threads, args.update_only, its)
                ).start()
            pipes.append(cleanup.enter_context(ours))  # its closing tells the process to leave
        while min(map(len, counts)) <= args.rounds:
            results = []
            for pipe, updates in zip(pipes, counts, strict=True):
                pipe.send("go")
                results.append(pipe.recv())
                updates.add(len(results[-1][0]["update"] + results[-1][0]["update_actor"]))
        return results
    raise RunError("a script stopped, for the reason above")


def figures(script: str, times: dict[str, list[float]], peak: int) -> list[float]:
    """The COLUMNS, from the mean of each kind of call without its first fifth."""
    times = times | {"rest": times["rest"][1:-1]}
    ms = {name: 1e3 * fmean(each[len(each) // 5 :] or [0]) for name, each in times.items()}
    envs, updates_a_step = (64, 3 / 2048) if script == PROCGEN else (1, 1)
    update = ms["update_critic"] + ms["update_actor"] / 2 if script == CONTROL else ms["update"]
    step = (ms["act"] + ms["rest"]) / envs + update * updates_a_step
    steps = {PROCGEN: 40_000_000, CONTROL: 125_000}.get(script, 100_000)
    return [ms["act"] / envs, ms["rest"] / envs, update, 1e3 / step, peak / 1e9, step * steps / 3.6e6]


@tool
def main(argv: list[str]) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    require(min(args.threads, args.rounds) >= 1, "--threads and --rounds must be at least 1")
    copies, gpu = (
        {str(x): load_script(x).SCRIPT for x in args.against},
        args.cuda and torch.cuda.is_available(),
    )
    print(
        f"{torch.cuda.get_device_name() if gpu else 'cpu'}, {args.threads} thread(s), torch",
        torch.__version__,
    )
    columns = COLUMNS + ["update time / ours", "step time / ours"] * bool(copies)
    print("\n| " + " | ".join(columns) + " |\n|---" + "|--:" * (len(columns) - 1) + "|", flush=True)
    for case, graphs in product(args.cases, [False, True] if gpu else [False]):
        script, bf16 = CASES[case], args.bf16 and CASES[case] in (PROCGEN, CONTROL)
        settings = dict(PLAIN.get(case, {}), cuda=gpu, cudagraphs=graphs)
        if script != PROCGEN:  # replay is no larger than its run needs
            settings |= dict(buffer_size=args.buffer_size, learning_starts=30, total_timesteps=10**8)
        others = [path for path, kind in copies.items() if kind == script]
        trials = [(script, settings | {"bf16": True} if bf16 else settings), *product(others, [settings])]
        rows = [figures(script, *result) for result in in_turns(trials, args)]
        for name, row in zip([case + " (bf16)" * bf16 + " (graphs)" * graphs, *others], rows, strict=True):
            cells = [f"{x:.{2 if x > 0.1 else 3}f}" for x in [*row, row[2] / rows[0][2], rows[0][3] / row[3]]]
            print("| " + " | ".join([name, *cells][: len(columns)]) + " |", flush=True)
