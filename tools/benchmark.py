"""Time each script's own code at the paper's sizes, beside the machine's limit. docs/speed.md has the method.

python tools/benchmark.py
python tools/benchmark.py --cases der-rqdia adat --buffer-size 1000000
python tools/benchmark.py --update-only     # needs no simulator
"""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

from benchmark_cases import CASES
from models import require

Case = Literal["der", "der-rqdia", "adat", "ppo", "ppo-adat", "drq", "drq-rqdia"]
PARTS = ["simulator", "acting", "sampling", "update"]


@dataclass
class Args:
    """Time the four scripts. On a GPU, each case runs twice: eagerly, and as CUDA graphs."""

    cases: tuple[Case, ...] = ("der", "der-rqdia", "adat", "ppo", "ppo-adat", "drq", "drq-rqdia")
    """what to time"""
    update_only: bool = False
    """leave out the simulators, which then need not be installed"""
    threads: int = 1
    """CPU threads, for the cases and for the matrix product alike"""
    cuda: bool = True
    """use a GPU if there is one"""
    buffer_size: int = 100_000
    """agent steps in replay, which is full"""
    rounds: int = 5
    """each figure is the median of this many measurements"""


def seconds(fn: Callable[[], object], device: torch.device, at_least: float = 0.3) -> float:
    """The mean time of a call, over as many calls as fill `at_least` seconds."""
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < at_least:
        for _ in range(1 + calls // 4):  # waiting for a GPU after every short call would time the wait
            fn()
            calls += 1
        if device.type == "cuda":
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def count_flops(fn: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        fn()
    return counter.get_total_flops()


def measure(case: str, args: Args, cudagraphs: bool) -> dict[str, Any]:
    torch.set_num_threads(args.threads)
    work = CASES[case](args.buffer_size, not args.update_only, cuda=args.cuda, cudagraphs=cudagraphs)
    matrix = torch.randn(2048, 2048, device=work.device)
    flops = {name: count_flops(part.run) for name, part in work.parts.items()}  # a first call is never a graph's
    timed = {name: part.run for name, part in work.parts.items()} | {"limit": lambda: matrix @ matrix}
    if work.device.type == "cuda":  # past the capture
        for fn in 4 * list(timed.values()):
            fn()
    # The rounds take turns, so that a machine whose speed drifts moves the limit along with the rest.
    rounds = [{name: seconds(fn, work.device) for name, fn in timed.items()} for _ in range(args.rounds)]
    times = {name: statistics.median(one[name] for one in rounds) for name in timed}

    per_step = {name: times[name] / part.agent_steps for name, part in work.parts.items()}
    total = sum(per_step.values()) - per_step["sampling"]  # an update draws its own batch
    per_step["update"] -= per_step["sampling"]
    unit_flops = sum(flops[name] for name in work.unit) / work.units
    unit_seconds = sum(times[name] for name in work.unit) / work.units
    limit = 2 * 2048**3 / times["limit"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if work.device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    return {
        "case": case + " (graphs)" * cudagraphs,
        **{f"{name} ms": f"{1e3 * per_step[name]:.3f}" if name in per_step else "-" for name in PARTS},
        "steps/s": f"{1 / total:.2f}",
        "peak GB": f"{peak / 1e9:.2f}",
        "unit GFLOP": f"{unit_flops / 1e9:.2f}",
        "unit ms": f"{1e3 * unit_seconds:.1f}",
        "limit GFLOP/s": f"{limit / 1e9:.0f}",
        "share": f"{unit_flops / unit_seconds / limit:.0%}",
    }


def main(args: Args) -> None:
    require(min(args.threads, args.rounds) >= 1, "--threads and --rounds must be at least 1")
    gpu = args.cuda and torch.cuda.is_available()
    device = f"{torch.cuda.get_device_name()} with TF32" if gpu else "cpu"
    print(f"{device}, {args.threads} thread(s), torch {torch.__version__}")
    print("Times are per agent step. A unit is an Atari step without the simulator, a PPO minibatch or a DrQ update.\n")
    rows = [(case, graphs) for case in args.cases for graphs in ([False, True] if gpu else [False])]
    for number, (case, graphs) in enumerate(rows):
        # A process each, so that peak memory is the case's own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            row = pool.submit(measure, case, args, graphs).result()
        if number == 0:
            print("| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
        print("| " + " | ".join(row.values()) + " |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Args))
