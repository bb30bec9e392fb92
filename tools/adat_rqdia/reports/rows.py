"""Group a benchmark's runs into rows, whose runs differ in game and seed alone, and name the rows."""

from typing import Any

import pandas as pd

from adat_rqdia.reports.benchmarks import LATER_FLAGS
from adat_rqdia.reports.runs import Notes
from adat_rqdia.reports.text import listed

NOT_SETTINGS = {"env", "seed", "cuda", "cudagraphs", "run_dir"}


def departures(run: Any, paper: dict[str, list[Any]]) -> list[str]:
    return [f"{name}={value}" for name, value in run.args.items() if value not in paper.get(name, [value])]


def settings(args: dict[str, Any]) -> frozenset[tuple[str, Any]]:
    flags = {name: value for name, value in (LATER_FLAGS | args).items() if name not in NOT_SETTINGS}
    return frozenset((k, str(v) if isinstance(v, list | dict) else v) for k, v in flags.items())


def label(row: Any, rows: pd.DataFrame) -> str:
    """The method, and what tells this row from the method's others. A short trial renames no row."""
    peers = rows[(rows.method == row.method) & (rows.effort >= row.effort)]
    siblings = peers[peers.script == row.script]  # scripts have different flags
    telling = [f"script={row.script}"] if len(siblings) < len(peers) else []
    differing = sorted(row.settings - frozenset.intersection(*siblings.settings))
    telling += [f"{name}={value}" for name, value in differing if name not in row.benchmark.paper_protocol]
    telling += departures(row, row.benchmark.paper_protocol)
    alike = siblings[siblings.settings == row.settings]
    for name in ("steps", "file", "code"):
        if alike[name].nunique() > 1:
            telling.append(f"{name}={row[name]}")
            alike = alike[alike[name] == row[name]]
    return f"{row.method} ({listed(telling)})" if telling else row.method


def name_rows(runs: pd.DataFrame, allow_edits: bool) -> pd.DataFrame:
    """Adds a `label`, a `title` for pages, and the `effort`: all the steps trained at the run's budget."""
    defaults = runs.groupby("file").defaults.agg(lambda known: max(known, key=len)).to_dict()
    filled = [settings(defaults[run.file] | LATER_FLAGS | run.args) for run in runs.itertuples()]
    runs = runs.assign(settings=filled, effort=runs.groupby("steps").steps.transform("sum"))
    runs["pool"] = runs.groupby(["method", "script", "steps", "settings"], sort=False).ngroup()
    runs["row"] = runs.groupby("pool" if allow_edits else ["pool", "code"]).ngroup()
    rows = runs.drop_duplicates("row").set_index("row")
    rows["settings"] = rows.settings if allow_edits else rows.args.map(settings)
    labels = rows.apply(label, axis=1, rows=rows)
    labels[labels.duplicated()] += " #" + labels.index.to_series().astype(str)  # 1 and "1" print alike
    marks = rows.apply(lambda row: ", scaled" if departures(row, row.benchmark.paper_scale) else "", axis=1)
    runs = runs.assign(label=runs.row.map(labels), title=runs.row.map(labels + marks))
    return runs.sort_values(["method", "steps", "label", "env", "seed"])


def counted(runs: pd.DataFrame, allow_edits: bool, notes: Notes) -> pd.DataFrame:
    """The newest run of each row, game and seed."""
    runs = name_rows(runs, allow_edits)
    key = ["label", "env", "seed"]
    for (name, env, seed), twins in runs[runs.duplicated(key, keep=False)].groupby(key):
        newest, *older = (f"{twin.path} (score {twin.score:g})" for twin in twins.itertuples())
        notes.add(f"Doubled: {name}, {env}, seed {seed}: the newest, {newest}, counts; not {listed(older)}")
    for (name, steps), row in runs.groupby(["label", "steps"]):
        grid = row if row.own_env.any() else runs[runs.steps == steps]  # users' environments form no grid
        gaps = pd.Series({env: set(grid.seed) - set(row.seed[row.env == env]) for env in grid.env.unique()})
        for seeds, envs in gaps[gaps.map(bool)].groupby(gaps.map(sorted).map(listed)):
            notes.add(f"Missing: {name} has no run with seed {seeds} on {listed(envs.index)}")
    for labels in filter(lambda labels: len(labels) > 1, runs.groupby("pool").label.unique()):
        notes.add(f"Edited: {listed(labels)} differ in their code alone; --allow-edits pools them")
    return runs.drop_duplicates(key)


def comparisons(scores: pd.DataFrame, by: str) -> list[tuple[pd.DataFrame, str]]:
    """Tables of rows by games, whose cells list the seeds' scores, each with its measure: "normalised" over
    every row's games and every pair's shared games, and "raw" for each game that cannot be normalised."""
    seeds = scores.groupby([by, "env"])[["normalised", "raw"]].agg(list).unstack()
    own = scores.dropna(subset="normalised").groupby(by).env.agg(frozenset)
    shared = sorted({tuple(sorted(x & y)) for x in own for y in own if x & y})
    tables = [(list(games), "normalised") for games in sorted(shared, key=len, reverse=True)]
    tables += [([env], "raw") for env in scores.env[scores.normalised.isna()].unique()]
    return [(seeds[measure][games].dropna(), measure) for games, measure in tables]
