"""Find result.json files, of any released format, and read them as runs."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from adat_rqdia.reports.benchmarks import BENCHMARK_OF, OWN_ENVS, PROCGEN, PROCGEN_NOT_EASY, Benchmark

NOT_SETTINGS = {"env", "seed", "cuda", "cudagraphs", "run_dir"}


@dataclass(frozen=True)
class Run:
    path: Path
    benchmark: Benchmark
    method: str
    script: str  # one of the four, also for an edited copy
    file: str  # the file that ran
    code: str  # the digest of each version of the code that trained it
    steps: int
    settings: dict[str, Any]
    defaults: dict[str, Any]
    env: str
    seed: int
    curve: dict[int, float]  # mean return by step; for Procgen, on test levels
    train_curve: dict[int, float]  # Procgen's training levels


def find_runs(folders: Sequence[Path], notes: list[str]) -> Iterator[Run]:
    """Every run once, however many folders or links lead to it. What cannot be read is added to `notes`."""
    seen: set[str] = set()

    def first_visit(path: Path) -> bool:
        real = os.path.realpath(path)
        new = real not in seen
        seen.add(real)
        return new

    def unreadable(error: OSError) -> None:
        notes.append(f"Unreadable, left out: {error.filename}: {error.strerror}")

    for top in folders:
        for folder, subfolders, files in os.walk(top, onerror=unreadable, followlinks=True):
            path = Path(folder, "result.json")
            subfolders.sort()
            if not first_visit(path.parent):
                subfolders.clear()
            elif path.name not in files:
                if "settings.json" in files or "checkpoint.pt" in files:
                    notes.append(f"Unfinished, left out: {folder}")
            elif first_visit(path):
                try:
                    yield read_run(path)
                except (OSError, ValueError, OverflowError) as error:
                    notes.append(f"Damaged, left out: {path}: {error}")


def read_run(path: Path) -> Run:
    """Read one result.json, or raise a ValueError that says what is wrong with it."""
    try:
        result = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"not JSON ({error})") from error
    if _field(result, "format", int) not in (1, 2):
        raise ValueError(f"format is {result['format']}, and this tool reads formats 1 and 2")
    script = _field(result, "script", str)
    if script not in BENCHMARK_OF:
        raise ValueError(f"script is {script!r}, not one of {', '.join(BENCHMARK_OF)}")
    if result["format"] == 1:
        result |= {"file": f"{script}.py", "trained_by": ["format-1"], "defaults": {}, "own_env": False}
    benchmark = OWN_ENVS if _field(result, "own_env", bool) else BENCHMARK_OF[script]
    if benchmark is PROCGEN and _field(result, "args", dict).get("distribution_mode", "easy") != "easy":
        benchmark = PROCGEN_NOT_EASY
    steps, evaluations = _field(result, "steps", int), _field(result, "evaluations", list)
    return Run(
        path=path,
        benchmark=benchmark,
        method=_field(result, "method", str),
        script=script,
        file=_field(result, "file", str),
        code=" then ".join(map(str, _field(result, "trained_by", list))),
        steps=steps,
        settings={name: value for name, value in _field(result, "args", dict).items() if name not in NOT_SETTINGS},
        defaults={name: value for name, value in _field(result, "defaults", dict).items() if name not in NOT_SETTINGS},
        env=_field(result, "env", str),
        seed=_field(result, "seed", int),
        curve=_curve(evaluations, "returns") | {steps: _finite(result.get("score"), "score")},
        train_curve=_curve(evaluations, "train_returns") if benchmark.has_levels else {},
    )


def _field(record: Any, name: str, kind: type) -> Any:
    if not isinstance(record, dict) or name not in record:
        raise ValueError(f"{name} is missing")
    if type(record[name]) is not kind:
        raise ValueError(f"{name} is {record[name]!r:.40}, not of type {kind.__name__}")
    return record[name]


def _finite(value: Any, name: str) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError(f"{name} is {value!r:.40}, not a finite number")
    return float(value)


def _curve(evaluations: list[Any], name: str) -> dict[int, float]:
    curve = {}
    for evaluation in evaluations:
        step, returns = _field(evaluation, "step", int), _field(evaluation, name, list)
        if not returns:
            raise ValueError(f"{name} at step {step} is empty")
        curve[step] = fmean(_finite(value, f"one of the {name} at step {step}") for value in returns)
    return curve
