"""Compose the report: Markdown, and the figures that it shows."""

import shlex
from collections.abc import Iterator
from itertools import combinations, cycle
from typing import Any

import pandas as pd

from adat_rqdia.reports import figures, stats
from adat_rqdia.reports.rows import NOT_SETTINGS, comparisons, departures
from adat_rqdia.reports.runs import scores_of
from adat_rqdia.reports.text import escape, interval, listed, number, spread, table

Block = str | tuple[str, str, figures.Figure]  # Markdown, or a figure after its file's subject and kind


class Section:
    """The part of the page about one benchmark's runs."""

    def __init__(self, runs: pd.DataFrame, all_published: bool) -> None:
        self.runs, self.benchmark, self.all_published = runs, runs.benchmark.iloc[0], all_published
        self.by_effort = runs.sort_values("effort", ascending=False, kind="stable")
        self.colours = dict(zip(self.by_effort.title.unique(), cycle(figures.PALETTE)))

    def __iter__(self) -> Iterator[Block]:
        benchmark, scores, budgets = self.benchmark, scores_of(self.runs), list(self.by_effort.steps.unique())
        yield f"## {benchmark.title}"
        yield table(self.runs.groupby("label")[list(self.runs)].apply(describe).reset_index(names="Row"))
        for step in dict.fromkeys(budgets + benchmark.report_steps):
            for levels, now in scores[scores.step == step].groupby("levels"):
                which = f", {levels} levels" if benchmark.has_levels else ""
                yield f"### {benchmark.title}{which}, at {step:,} {benchmark.unit}"
                if levels == "test" and step in budgets:
                    so_far = scores[scores.run.isin(now.run) & (scores.step <= step)]
                    yield benchmark.key, "curves", self.curves(so_far)
                cited = self.published(now, levels, step)
                yield from self.returns(now, cited)
                subject = benchmark.key + ("_test" if levels == "test" else "_train") * benchmark.has_levels
                subject += f"_{step}" if benchmark.report_steps else ""
                for seeds, measure in comparisons(now, "title"):
                    yield from self.statistics(subject, seeds, measure == "raw", cited)
        yield "### Commands, for each game (`ENV`) and seed (`SEED`)"
        for run in self.runs.drop_duplicates(["label", "file"]).itertuples():
            yield f"{escape(run.title)}:\n\n    " + "\n    ".join(command(run).splitlines())

    def curves(self, scores: pd.DataFrame) -> figures.Figure:
        style = scores.levels.map({"test": ".-", "training": ".--"})
        points = scores.groupby(["env", "title", style, "step"]).raw.agg(value="mean", sd="std")
        points = points.assign(low=points.value - points.sd, high=points.value + points.sd)
        curves = {key: curve.droplevel([0, 1, 2]) for key, curve in points.groupby(level=[0, 1, 2])}
        caption = f"Return by {self.benchmark.unit}: mean and SD over seeds"
        caption += "; training levels dashed" if self.benchmark.has_levels else ""
        return figures.lines(curves, caption, self.colours)

    def published(self, scores: pd.DataFrame, levels: str, step: int) -> dict[str, Any]:
        found = [x for x in self.benchmark.published if x.levels == levels and scores.env.isin(x.mean).any()]
        found = [x for x in found if self.all_published or x.method in set(scores.method)]
        found = [x for x in found if x.step == step or not self.benchmark.report_steps]
        return {f"Published: {x.label}" + ("" if x.step == step else f", at {x.step:,}"): x for x in found}

    def returns(self, scores: pd.DataFrame, cited: dict[str, Any]) -> Iterator[str]:
        seeds = scores.groupby(["env", "title"])
        cells = seeds.raw.agg(lambda x: f"{spread(x.mean(), x.std())} ({len(x)})").unstack()
        normalised = seeds.normalised.mean().unstack().dropna(how="all")
        for title, entry in cited.items():
            cells[title] = {env: spread(mean, entry.sd.get(env)) for env, mean in entry.mean.items()}
            normalised[title] = {env: self.benchmark.normalise(env, mean) for env, mean in entry.mean.items()}
        yield "Return: mean ± SD (number of seeds).\n\n" + table(cells.reset_index(names="Game"))
        yield from (f"- {escape(f'{title}. {x.source}. {x.measures}.')}" for title, x in cited.items())
        if len(normalised):
            yield f"{self.benchmark.normalised}: {self.benchmark.ranges_source}."
            yield table(normalised.map(number, na_action="ignore").reset_index(names="Game"))

    def statistics(self, subject: str, seeds: pd.DataFrame, raw: bool, cited: dict) -> Iterator[Block]:
        repeated = seeds[seeds.map(len).min(axis=1) > 1]  # a lone lucky run would look certain to win
        if seeds.shape[1] == 1 and repeated.empty:
            return
        measure = "Return" if raw else self.benchmark.normalised
        found = {row: stats.aggregates(list(games), raw) for row, games in seeds.iterrows()}
        for title, entry in cited.items():
            if set(seeds) <= set(entry.mean):  # a mean for each game gives a mean and a median alone
                means = [[self.benchmark.normalise(env, entry.mean[env])] for env in seeds]
                found[title] = stats.aggregates(means).head(2)
        yield f"{measure} over {escape(listed(seeds))}. 95% intervals: none with 1 seed, too narrow below 5."
        yield from self.estimates(subject, "aggregates", found, measure)
        profiles = {(measure, x, "-"): stats.performance_profile(list(seeds.loc[x])) for x in seeds.index}
        caption = "Fraction of runs above each score, with 95% intervals"
        yield subject, "profiles", figures.lines(profiles, caption, self.colours)
        if len(repeated) > 1:
            pairs = combinations(sorted(repeated.index, key=lambda row: -found[row].value["mean"]), 2)
            chances = {f"{x} over {y}": stats.improvement(seeds.loc[x], seeds.loc[y]) for x, y in pairs}
            yield from self.estimates(subject, "improvement", chances, "Chance that one run beats the other")
            games = {env: stats.ranks(repeated[env]).sort_index() for env in repeated}
            games |= {"All games": sum(games.values()) / len(games)} if len(games) > 1 else {}
            ranks = {(env, row, ".-"): x[row].to_frame("value") for env, x in games.items() for row in x}
            yield subject, "ranks", figures.lines(ranks, "Chance of each rank; 1 is best", self.colours)

    def estimates(self, subject: str, kind: str, found: dict, caption: str) -> Iterator[Block]:
        cells = {row: {name: interval(*x) for name, x in each.iterrows()} for row, each in found.items()}
        yield table(pd.DataFrame(cells).rename(stats.METRICS).T.reset_index(names="Method"))
        yield subject, kind, figures.intervals(pd.concat(found).rename(stats.METRICS), caption, self.colours)


def describe(row: pd.DataFrame) -> pd.Series:
    run = row.iloc[0]
    papers = {"scaled": run.benchmark.paper_scale, "other protocol": run.benchmark.paper_protocol}
    marks = [f"{mark}: {listed(x)}" for mark, paper in papers.items() if (x := departures(run, paper))]
    cells = {"Size and protocol": None if run.own_env else "; ".join(marks) or "the paper's"}
    cells["Code"] = listed((row.file + " " + row.code).unique())
    return pd.Series(cells | {"Steps": f"{run.steps:,}", "Seeds": listed(sorted(set(row.seed)))})


def command(run: Any) -> str:
    words = ["python", run.file, "--env", "ENV", "--seed", "SEED"]
    for name in (name for name in run.args if name not in NOT_SETTINGS):
        flag, value = name.replace("_", "-"), run.args[name]
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    return shlex.join(words)
