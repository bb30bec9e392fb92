"""Remake the tables and figures of docs/results/report.md from the runs in results/, leaving out trials/."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from scipy.stats import bootstrap

RESULTS = Path(__file__).resolve().parent
sys.path.insert(0, str(RESULTS.parent / "tools"))

from adat_rqdia.reports import figures, rows, runs, stats  # noqa: E402
from adat_rqdia.reports.benchmarks import ATARI, DMC, PROCGEN  # noqa: E402
from adat_rqdia.reports.text import interval, listed, number, spread, table  # noqa: E402

PAGE = RESULTS.parent / "docs/results/report.md"
ATARI_SOURCES = {"DER": "DER, 20-step", "DER+rQdia": "DER+rQdia, mean return", "ADAT+": "ADAT+"}
ATARI_SOURCES |= {"ADAT": "ADAT", "CURL": "CURL, best evaluation"}
DMC_SOURCES = {"DrQ": "DrQ, curves", "DrQ+rQdia": "DrQ+rQdia, control steps"}
AVERAGES: dict[str, Callable] = {"Mean": np.mean, "Median": np.median}
Curves = dict[tuple[str, str, str], pd.DataFrame]


def published(benchmark: Any, label: str | None, env: str, levels: str = "test") -> pd.Series:
    """One source's means on one game, by step."""
    tables = [x for x in benchmark.published if (x.label, x.levels) == (label, levels) and env in x.mean]
    return pd.Series({x.step: x.mean[env] for x in tables}, dtype=float)


def over_seeds(scores: pd.Series) -> str:
    return spread(scores.mean(), scores.std())


def curves_of(scores: pd.DataFrame) -> Curves:
    curves = {}
    for (env, agent, levels), own in scores.groupby(["env", "agent", "levels"]):
        mean, sd = own.groupby("step").raw.mean(), own.groupby("step").raw.std()
        style = ".-" if levels == "test" else ".--"
        curves[env, agent, style] = pd.DataFrame({"value": mean, "low": mean - sd, "high": mean + sd})
    return curves


def agents(own: pd.DataFrame) -> pd.DataFrame:
    """Scores, each with its method, and the flags in which it differs from the paper or its game's others."""
    names = {}
    for run in own.itertuples():
        differing = run.settings - frozenset.intersection(*own.settings[own.env == run.env])
        paper = run.benchmark.paper_scale | run.benchmark.paper_protocol
        flags = {f"{name}={value}" for name, value in differing} | set(rows.departures(run, paper))
        shown = sorted(flag for flag in flags if not flag.startswith(("aux=", "total_timesteps=")))
        names[run.Index] = f"{run.method} ({listed(shown)})" if shown else run.method
    agent = pd.Series(names)
    alike = own.row.groupby([own.env, agent]).transform("nunique") > 1
    agent[alike] += ", " + own.code + ", " + own.steps.map("{:,} steps".format)
    scores = runs.scores_of(own)
    return scores.assign(agent=scores.run.map(agent), code=scores.run.map(own.code))


def lead(scores: list[float], baseline: list[float], average: Callable) -> str:
    """The difference of two averages over games. Its 95% interval resamples the games, for both alike."""

    def difference(x: Any, y: Any, axis: int = -1) -> Any:
        return average(x, axis) - average(y, axis)

    found = bootstrap((scores, baseline), difference, paired=True, method="percentile", rng=0)
    return interval(difference(scores, baseline), *found.confidence_interval)


def atari(own: pd.DataFrame) -> tuple[pd.DataFrame, Curves]:
    scores = runs.scores_of(own).rename(columns={"title": "agent"})
    last, curves = scores[scores.step == scores.steps], curves_of(scores)
    games = sorted(set(last.env))
    shared = sorted(set.intersection(*(set(row.env) for _, row in last.groupby("agent"))))
    cells = {"Random": {env: number(ATARI.ranges[env][0]) for env in games}}
    for method in sorted(set(last.method), key=list(ATARI_SOURCES).index):
        theirs = {env: published(ATARI, ATARI_SOURCES[method], env) for env in games}
        curves |= {(env, method, "*"): theirs[env].to_frame("value") for env in games}
        normalised = {}
        for agent, row in last[last.method == method].groupby("agent"):
            cells[agent] = {env: f"{over_seeds(x.raw)} ({len(x)})" for env, x in row.groupby("env")}
            normalised[agent] = [list(row.normalised[row.env == env]) for env in shared]
        column = f"{method}, published"
        cells[column] = {env: number(theirs[env].item()) for env in games}
        normalised[column] = [[ATARI.normalise(env, theirs[env].item())] for env in shared]
        for name, values in normalised.items():
            for metric, estimate in stats.aggregates(values).head(2).iterrows():
                cells[name][f"Human-normalised {metric}, {len(shared)} games"] = number(estimate.value)
    means = last.groupby(["env", "agent"]).normalised.mean().unstack().loc[shared]
    for agent in means.drop(columns="DER"):
        for metric, average in AVERAGES.items():
            cells[agent][f"{metric}, less DER's"] = lead(list(means[agent]), list(means["DER"]), average)
    return pd.DataFrame(cells).reset_index(names="Game"), curves


def last_lines(scores: pd.DataFrame) -> list[tuple[dict[str, Any], pd.DataFrame]]:
    """The first cells of each line of a table, and the last evaluations that the line stands for."""
    groups = scores[scores.step == scores.steps].groupby(["env", "steps", "agent", "code"])
    return [
        ({"Game": env, "Agent": agent, "Code": code, "Steps": f"{steps:,}", "Seeds": row.run.nunique()}, row)
        for (env, steps, agent, code), row in groups
    ]


def procgen(own: pd.DataFrame) -> tuple[pd.DataFrame, Curves]:
    scores = agents(own)
    openai = pd.read_csv(RESULTS / "openai_ppo.csv", index_col=["game", "levels", "step"]).sort_index()[
        "mean"
    ]
    curves, lines = curves_of(scores), []
    for cells, row in last_lines(scores):
        env, steps, method = row[["env", "steps", "method"]].iloc[0]
        cells["Training / test"] = " / ".join(
            over_seeds(row.raw[row.levels == x]) for x in ("training", "test")
        )
        if env in openai:
            train, test = openai[env, "train"], openai[env, "test"]
            step = min(train.index, key=lambda step: abs(step - steps))
            cells["OpenAI's PPO"] = f"{train[step]:.2f} / {test[step]:.2f} at {step:,}"
            curves[env, "OpenAI's PPO", "-"] = test.loc[:step].to_frame("value")
            curves[env, "OpenAI's PPO", "--"] = train.loc[:step].to_frame("value")
        paper = [score for x in ("training", "test") for score in published(PROCGEN, method, env, x)]
        lines.append(cells | {"ADAT's paper, at 40M": " / ".join(map(str, paper)) or None})
    return pd.DataFrame(lines), curves


def dmc(own: pd.DataFrame) -> tuple[pd.DataFrame, Curves]:
    scores = agents(own)
    curves, lines = curves_of(scores), []
    for cells, row in last_lines(scores):
        env, steps, method = row[["env", "steps", "method"]].iloc[0]
        theirs = published(DMC, DMC_SOURCES.get(method), env).loc[:steps]
        curves[env, f"{method}, published", "*:"] = theirs.to_frame("value")
        cited = number(theirs[steps]) if steps in theirs else None
        lines.append(cells | {"Return": over_seeds(row.raw), "Published": cited})
    return pd.DataFrame(lines), curves


SECTIONS = {
    "atari": (atari, "Return by agent steps: mean and SD over seeds. A star is the published score"),
    "procgen": (procgen, "Return by agent steps: test levels solid, training levels dashed"),
    "dmc": (dmc, "Return by control steps: mean and SD over seeds"),
}


def sections(folder: Path = RESULTS) -> dict[str, tuple[str, Curves]]:
    """Each benchmark's table and curves. Atari alone pools versions of the code."""
    found = {}
    for own in runs.load(sorted(folder.glob("*__*")), runs.Notes()):
        key = own.benchmark.iloc[0].key
        own = own.assign(args=[args | {"eval_frequency": None} for args in own.args])  # it splits no row here
        own = rows.name_rows(own, allow_edits=key == "atari").drop_duplicates(["label", "env", "seed"])
        cells, curves = SECTIONS[key][0](own)
        found[key] = table(cells), curves
    return found


@matplotlib.rc_context(figures.STYLE)
def main() -> None:
    page = PAGE.read_text("utf-8")
    for key, (cells, curves) in sections().items():
        before, after = re.split(rf"(?<=<!-- {key} table -->\n\n)(?:\|.*\n)+", page)
        page = f"{before}{cells}\n{after}"
        colours = dict(zip(dict.fromkeys(agent for _, agent, _ in curves), figures.PALETTE, strict=False))
        figure = figures.lines(curves, SECTIONS[key][1], colours | {"OpenAI's PPO": "black"})
        figure.savefig(PAGE.with_name(f"{key}.png"), bbox_inches="tight")
    PAGE.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
