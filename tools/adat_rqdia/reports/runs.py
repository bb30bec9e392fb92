"""Find result.json files, of any released format, and read them into tables."""

import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from adat_rqdia.cli import RunError, require
from adat_rqdia.reports.benchmarks import ATARI, BENCHMARKS, DMC, PROCGEN

SCRIPTS = {"adat_rainbow": ATARI, "rqdia_der_atari": ATARI, "adat_ppo_procgen": PROCGEN, "rqdia_drq_dmc": DMC}
FIELDS = dict(script=str, method=str, env=str, seed=int, steps=int, id=str, args=dict, defaults=dict)
OLDER: Any = {"code": "format-1", "defaults": {}, "device": None, "id": ""}
LEVELS = {"returns": "test", "train_returns": "training"}


class Notes(list[str]):
    def add(self, note: str) -> None:
        self.append(note)
        print(note, file=sys.stderr)


def read(path: Path) -> dict[str, Any]:
    run = OLDER | json.loads(path.read_bytes())
    require(run["format"] in (1, 2, 3), f"format is {run['format']}, and this tool reads formats 1 to 3")
    for name, kind in FIELDS.items():
        require(type(run.get(name)) is kind, f"{name} is missing, or is not of type {kind.__name__}")
    run["file"] = str(run.get("file", f"{run['script']}.py"))
    run.setdefault("own_env", not run["env"].isidentifier())  # an id has a colon or a version
    run["started"] = float(run["id"]) if "." in run["id"] else 0.0  # before format 3, an id was no time
    benchmark = BENCHMARKS["own"] if run["own_env"] else SCRIPTS[run["script"]]
    if benchmark is PROCGEN and run["args"].get("distribution_mode", "easy") != "easy":
        benchmark = BENCHMARKS["procgen_not_easy"]
    returns = {(LEVELS[k], int(e["step"])): e[k] for e in run["evaluations"] for k in LEVELS if k in e}
    curve = {point: fmean(each) for point, each in returns.items()} | {("test", run["steps"]): run["score"]}
    require(all(map(math.isfinite, curve.values())), "a score is not finite")
    code = " then ".join(run.get("trained_by", [run["code"]]))
    return run | {"path": path, "benchmark": benchmark, "code": code, "returns": returns, "curve": curve}


def find(folders: Sequence[Path], notes: Notes) -> Iterator[dict[str, Any]]:
    """Each run once, however many folders or links lead to it."""
    seen = set()
    for top in folders:
        require(top.is_dir(), f"{top} is not a folder")
        walk = os.walk(top, onerror=lambda error: notes.add(f"Unreadable: {error}"), followlinks=True)
        for folder, subfolders, files in walk:
            path = Path(folder, "result.json")
            if (real := os.path.realpath(path)) in seen:
                subfolders.clear()
            elif path.name in files:
                try:
                    yield read(path)
                except (RunError, OSError, LookupError, TypeError, ValueError, OverflowError) as error:
                    notes.add(f"Damaged, left out: {path}: {type(error).__name__}: {error}")
            elif "settings.json" in files or "checkpoint.pt" in files:
                notes.add(f"Unfinished, left out: {folder}")
            seen.add(real)


def load(folders: Sequence[Path], notes: Notes) -> list[pd.DataFrame]:
    """For each benchmark that has any, a line for each run: the newest first, and then by path."""
    runs = pd.DataFrame(find(folders, notes))
    require(len(runs), f"no finished run (a sound result.json) in the folders {list(map(str, folders))}")
    runs = runs.sort_values(["started", "path"], ascending=[False, True])
    return [own for benchmark in BENCHMARKS.values() if len(own := runs[runs.benchmark == benchmark])]


def scores_of(runs: pd.DataFrame) -> pd.DataFrame:
    """A line for each run, set of levels and step."""
    lines = [(run, *point, score) for run, curve in runs.curve.items() for point, score in curve.items()]
    scores = pd.DataFrame(lines, columns=["run", "levels", "step", "raw"])
    scores = scores.join(runs[["method", "label", "title", "steps", "env"]], on="run")
    return scores.assign(normalised=list(map(runs.benchmark.iloc[0].normalise, scores.env, scores.raw)))
