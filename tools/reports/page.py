"""Compose the report: a Markdown page and the figures that it shows."""

import html
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from reports import figures
from reports.benchmarks import Published
from reports.comparisons import Comparison, comparisons
from reports.runs import Row, assignments, by_benchmark, listed
from reports.stats import METRICS, Estimate

Block = str | tuple[str, Figure]  # Markdown, or a figure and its file's name
NOTHING = "–"
FEW_SEEDS = (
    "A game has fewer than 5 seeds. That can show whether an agent learns, and whether it is near a published score. "
    "It cannot rank methods whose scores are close: with so few scores to resample, intervals come out too narrow."
)


def compose(rows: Sequence[Row], notes: Sequence[str], every_published: bool) -> Iterator[Block]:
    if notes:
        yield "## Runs to check"
        yield bullets(notes)
    for benchmark, own in by_benchmark(rows).items():
        colours = figures.colours_of(own)
        yield f"## {benchmark.title}"
        yield runs_table(own)
        yield f"{benchmark.key}_curves.png", figures.learning_curves(own, colours)
        for comparison in comparisons(own):
            yield from section(comparison, comparison.published(every_published), colours)
    yield "## Commands"
    yield "Each row is one command, run for each of its games (`ENV`) and seeds (`SEED`)."
    for row in rows:
        yield f"{escape(row.title)}:"
        yield "\n".join(f"    {line}" for line in command(row).splitlines())


def section(comparison: Comparison, published: Sequence[Published], colours: figures.Colours) -> Iterator[Block]:
    benchmark, slug = comparison.benchmark, comparison.slug
    yield f"### {comparison.title}"
    if notes := list(comparison.notes()):
        yield bullets(notes)
    yield "Return: mean ± SD (number of seeds)." + " Numbered columns are published scores." * bool(published)
    yield returns_table(comparison, published)
    if published:
        cited = zip(citations(comparison, published), published, strict=True)
        lines = [[title, entry.source, entry.measures] for title, entry in cited]
        yield table(["Published", "Source", "What it measures"], lines, text_columns=3)
    if comparison.normalisable:
        low, high = benchmark.ends
        yield f"{benchmark.normalised}: 0 is {low} and 1 is {high} ({benchmark.ranges_source})."
        yield normalised_table(comparison, published)
    if not comparison.games:
        return
    seeds = [len(game) for row in comparison.rows for game in comparison.scores(row)]
    if sum(seeds) == len(comparison.rows):
        return  # with one run a row, every statistic would repeat the table above
    suffix = ", with 95% stratified bootstrap intervals" * comparison.has_intervals
    yield f"Aggregates over {escape(listed(comparison.games))}{suffix}."
    yield aggregates_table(comparison, published)
    if published:
        yield "Published scores are means per game: they give a mean and a median, if they cover all of these games."
    if min(seeds) < 5:
        yield FEW_SEEDS
    yield f"{slug}_aggregates.png", figures.aggregates(comparison, published, colours)
    yield f"{slug}_profiles.png", figures.profiles(comparison, colours)
    if len(comparison.rows) > 1 and min(seeds) > 1:  # with one seed, a lucky run would look certain to win
        yield table(
            ["X", "Y", "Probability that a run of X beats a run of Y"],
            [[x.title, y.title, interval(chance)] for x, y, chance in comparison.improvements],
            text_columns=2,
        )
        yield f"{slug}_improvement.png", figures.improvement(comparison, colours)
        yield f"{slug}_ranks.png", figures.ranks(comparison, colours)


def runs_table(rows: Sequence[Row]) -> str:
    lines = []
    for row in rows:
        seeds = [seed for runs in row.runs.values() for seed in runs]
        size = f"scaled: {assignments(row.scaled)}" if row.scaled else "the paper's"
        counts = [f"{row.config.steps:,}", str(len(row.runs)), str(len(seeds))]
        lines.append([row.label, size, listed(sorted(set(seeds))), *counts])
    return table(["Row", "Size", "Seeds", rows[0].benchmark.unit.capitalize(), "Games", "Runs"], lines, text_columns=3)


def returns_table(comparison: Comparison, published: Sequence[Published]) -> str:
    lines = []
    for env in comparison.envs:
        line = [env]
        for row in comparison.rows:
            returns = comparison.returns[row.label].get(env, np.empty(0))
            sd = returns.std(ddof=1) if len(returns) > 1 else None
            line.append(f"{spread(returns.mean(), sd)} ({len(returns)})" if len(returns) else NOTHING)
        line += [spread(entry.mean.get(env), entry.sd.get(env)) for entry in published]
        lines.append(line + [spread(end, None) for end in comparison.benchmark.range(env) or (None, None)])
    return table(["Game", *headers(comparison, published), *comparison.benchmark.ends], lines)


def normalised_table(comparison: Comparison, published: Sequence[Published]) -> str:
    columns: list[dict[str, Any]] = [comparison.returns[row.label] for row in comparison.rows]
    columns += [entry.mean for entry in published]
    normalise = comparison.benchmark.normalise
    lines = [
        [env, *(f"{normalise(env, np.mean(column[env])):.3f}" if env in column else NOTHING for column in columns)]
        for env in comparison.normalisable
    ]
    return table(["Game", *headers(comparison, published)], lines)


def aggregates_table(comparison: Comparison, published: Sequence[Published]) -> str:
    entries = [(comparison.steps(row), comparison.aggregates[row.label]) for row in comparison.rows]
    entries += [(entry.step, comparison.published_aggregates(entry)) for entry in published]
    lines = [
        [title, f"{steps:,}", *(interval(values[metric]) if metric in values else NOTHING for metric in METRICS)]
        for title, (steps, values) in zip(headers(comparison, published), entries, strict=True)
    ]
    return table(["Method", "Steps", *METRICS.values()], lines)


def command(row: Row) -> str:
    words = ["python", f"{row.config.script}.py", "--env", "ENV", "--seed", "SEED"]
    for name, value in row.config.settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    return shlex.join(words)


def headers(comparison: Comparison, published: Sequence[Published]) -> list[str]:
    return [row.title for row in comparison.rows] + citations(comparison, published)


def citations(comparison: Comparison, published: Sequence[Published]) -> list[str]:
    return [f"{comparison.published_title(entry)} [{n}]" for n, entry in enumerate(published, 1)]


def spread(mean: float | None, sd: float | None) -> str:
    if mean is None:
        return NOTHING
    return f"{mean:,.1f}" if sd is None else f"{mean:,.1f} ± {sd:,.1f}"


def interval(estimate: Estimate) -> str:
    value, low, high = estimate
    return f"{value:.3f}" if low is None else f"{value:.3f} ({low:.3f}, {high:.3f})"


def table(header: Sequence[str], lines: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---" if i < text_columns else "--:" for i in range(len(header))]
    cells = [map(escape, header), rule, *(map(escape, line) for line in lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {escape(item)}" for item in items)


def escape(text: str) -> str:
    """Keep text from being read as Markdown or HTML. An underscore inside a word, and a bare [1], are text already."""
    text = html.escape(" ".join(text.splitlines()), quote=False)
    return re.sub(r"[\\`*|$~]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
