"""Find and read result.json files, and group them into rows: the runs that differ in game and seed alone."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from reports.benchmarks import BENCHMARK_OF, BENCHMARKS, PROCGEN, Benchmark

NOT_SETTINGS = {"env", "seed", "cuda", "cudagraphs", "run_dir"}


@dataclass(frozen=True)
class Config:
    """What the runs of one row share."""

    method: str
    script: str
    steps: int
    settings: dict[str, Any]


@dataclass(frozen=True)
class Run:
    path: Path
    config: Config
    env: str
    seed: int
    curve: dict[int, float]  # mean return by step; for Procgen, on test levels
    train_curve: dict[int, float]  # Procgen's training levels


@dataclass
class Row:
    label: str
    config: Config
    runs: dict[str, dict[int, Run]] = field(default_factory=dict)  # by game, then by seed

    @property
    def benchmark(self) -> Benchmark:
        return BENCHMARK_OF[self.config.script]

    @property
    def scaled(self) -> dict[str, Any]:
        """The settings in which the size of these runs differs from the paper's."""
        settings = {"total_timesteps": self.config.steps, **self.config.settings}
        paper = self.benchmark.paper_scale
        return {name: value for name, value in settings.items() if name in paper and value not in paper[name]}

    @property
    def title(self) -> str:
        return f"{self.label}, scaled" if self.scaled else self.label


def read_rows(folders: Sequence[Path], notes: list[str]) -> list[Row]:
    """The rows of all runs below `folders`. Each missing, doubled, unfinished or damaged run is added to `notes`."""
    runs = []
    for path in find_results(folders, notes):
        try:
            runs.append(read_run(path))
        except (OSError, ValueError, OverflowError) as error:
            notes.append(f"Damaged, left out: {path}: {error}")
    rows = group(runs, notes)
    for own in by_benchmark(rows).values():
        notes.extend(missing_runs(own))
    return rows


def by_benchmark(rows: Sequence[Row]) -> dict[Benchmark, list[Row]]:
    return {bench: own for bench in BENCHMARKS if (own := [row for row in rows if row.benchmark is bench])}


def find_results(folders: Sequence[Path], notes: list[str]) -> Iterator[Path]:
    """Every result.json once, however many folders or links lead to it."""
    seen: set[str] = set()

    def first_visit(path: Path) -> bool:
        real = os.path.realpath(path)
        new = real not in seen
        seen.add(real)
        return new

    def unreadable(error: OSError) -> None:
        notes.append(f"Unreadable, left out: {error.filename}: {error.strerror}")

    for top in folders:
        for name, subfolders, files in os.walk(top, onerror=unreadable, followlinks=True):
            folder = Path(name)
            subfolders.sort()
            if not first_visit(folder):
                subfolders.clear()
            elif "result.json" in files:
                if first_visit(folder / "result.json"):
                    yield folder / "result.json"
            elif "settings.json" in files or "checkpoint.pt" in files:
                notes.append(f"Unfinished, left out: {folder}")


def read_run(path: Path) -> Run:
    """Read one result.json, or raise a ValueError that says what is wrong with it."""
    try:
        result = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"not JSON ({error})") from error
    if _field(result, "format", int) != 1:
        raise ValueError(f"format is {result['format']}, and this tool reads format 1")
    script = _field(result, "script", str)
    if script not in BENCHMARK_OF:
        raise ValueError(f"script is {script!r}, not one of {', '.join(BENCHMARK_OF)}")
    steps = _field(result, "steps", int)
    evaluations = _field(result, "evaluations", list)
    curve = {**_curve(evaluations, "returns"), steps: _finite(result.get("score"), "score")}
    train_curve = _curve(evaluations, "train_returns") if BENCHMARK_OF[script] is PROCGEN else {}
    settings = {name: value for name, value in _field(result, "args", dict).items() if name not in NOT_SETTINGS}
    config = Config(_field(result, "method", str), script, steps, settings)
    return Run(path, config, _field(result, "env", str), _field(result, "seed", int), curve, train_curve)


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


def group(runs: Sequence[Run], notes: list[str]) -> list[Row]:
    """Sort runs into rows. Of two runs with the same settings, game and seed, the first counts."""
    configs: list[Config] = []
    for run in runs:
        if run.config not in configs:
            configs.append(run.config)
    rows = [Row(label(config, configs), config) for config in configs]
    for run in runs:
        row = rows[configs.index(run.config)]
        first = row.runs.setdefault(run.env, {}).setdefault(run.seed, run)
        if first is not run:
            used, unused = (f"{twin.path} (score {twin.curve[row.config.steps]:g})" for twin in (first, run))
            notes.append(f"Doubled: {row.label}, {run.env}, seed {run.seed}: {used} counts, {unused} is left out")
    return sorted(rows, key=lambda row: (row.benchmark.key, row.config.method, row.config.steps, row.label))


def label(config: Config, configs: Sequence[Config]) -> str:
    """The method, and what tells this configuration from the method's others."""
    peers = [other for other in configs if other.method == config.method]
    # Scripts have different flags, so settings are compared within a script.
    siblings = [other for other in peers if other.script == config.script]
    telling: dict[str, Any] = {"script": config.script} if len(siblings) < len(peers) else {}
    for name, value in sorted(config.settings.items()):
        if any(name not in other.settings or other.settings[name] != value for other in siblings):
            telling[name] = value
    if any(other.settings == config.settings and other.steps != config.steps for other in siblings):
        telling["steps"] = config.steps
    return f"{config.method} ({assignments(telling)})" if telling else config.method


def missing_runs(rows: Sequence[Row]) -> Iterator[str]:
    """Name the gaps in one benchmark's grid of rows, games and seeds."""
    envs = sorted({env for row in rows for env in row.runs})
    seeds = {seed for row in rows for runs in row.runs.values() for seed in runs}
    for row in rows:
        gaps = defaultdict(list)
        for env in envs:
            if absent := seeds - set(row.runs.get(env, {})):
                gaps[f"seed{'s' * (len(absent) > 1)} {listed(sorted(absent))}"].append(env)
        for which, where in gaps.items():
            yield f"Missing: {row.label} has no run with {which} on {listed(where)}"


def assignments(settings: dict[str, Any]) -> str:
    return listed(f"{name}={value}" for name, value in settings.items())


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
