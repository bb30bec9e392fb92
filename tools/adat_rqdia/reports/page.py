"""Compose the report: a Markdown page and the figures that it shows."""

import html
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from adat_rqdia.reports import figures
from adat_rqdia.reports.benchmarks import Published
from adat_rqdia.reports.comparisons import Comparison, Evaluation
from adat_rqdia.reports.rows import Row, assignments, budgets, listed
from adat_rqdia.reports.runs import Run
from adat_rqdia.reports.stats import METRICS, Estimate

Block = str | tuple[str, str, Figure]  # Markdown, or a figure after its subject and its kind, which name its file
NOTHING = "–"
FEW_SEEDS = (
    "A game has fewer than 5 seeds. That can show whether an agent learns, and whether it is near a published score. "
    "It cannot rank methods whose scores are close: with so few scores to resample, intervals come out too narrow."
)


def compose(groups: Sequence[Sequence[Row]], notes: list[str], every_published: bool) -> Iterator[Block]:
    """The page, for the rows of each benchmark. The notes on each table are added to `notes`."""
    if notes:
        yield "## Runs to check"
        yield bullets(notes)
    for rows in groups:
        benchmark, colours = rows[0].benchmark, figures.colours_of(rows)
        yield f"## {benchmark.title}"
        yield runs_table(rows)
        for step in dict.fromkeys([*budgets(rows), *benchmark.report_steps]):
            for evaluation in (Evaluation(rows, step), Evaluation(rows, step, train=True)):
                if evaluation.rows:
                    notes += [f"{evaluation.title}: {note}" for note in evaluation.notes()]
                    yield from section(evaluation, evaluation.published(every_published), colours)
    yield "## Commands"
    yield "Each row is one command, run for each of its games (`ENV`) and seeds (`SEED`)."
    for row in (row for rows in groups for row in rows):
        yield escape(f"{row.benchmark.title}, {row.title}:")
        by_file = {run.file: command(run) for run in sorted(row.runs, key=lambda run: len(run.settings))}
        yield "\n".join(f"    {line}" for text in by_file.values() for line in text.splitlines())


def section(evaluation: Evaluation, published: Sequence[Published], colours: figures.Colours) -> Iterator[Block]:
    benchmark = evaluation.benchmark
    citations = [f"{evaluation.published_title(entry)} [{n}]" for n, entry in enumerate(published, 1)]
    headers = [row.title for row in evaluation.rows] + citations
    yield f"### {evaluation.title}"
    if not evaluation.train and evaluation.step in budgets(evaluation.rows):
        yield benchmark.key, "curves", figures.learning_curves(evaluation, colours)
    if notes := list(evaluation.notes()):
        yield bullets(notes)
    yield "Return: mean ± SD (number of seeds)." + " Numbered columns are published scores." * bool(published)
    yield table(["Game", *headers, *benchmark.ends], [returns(evaluation, published, env) for env in evaluation.envs])
    if published:
        lines = [[title, entry.source, entry.measures] for title, entry in zip(citations, published, strict=True)]
        yield table(["Published", "Source", "What it measures"], lines, text_columns=3)
    if evaluation.normalisable:
        low, high = benchmark.ends
        yield f"{benchmark.normalised}: 0 is {low} and 1 is {high} ({benchmark.ranges_source})."
        yield table(["Game", *headers], [normalised(evaluation, published, env) for env in evaluation.normalisable])
    for comparison in evaluation.comparisons():
        if len(comparison.games) > 1 or comparison.repeated:  # else every statistic would repeat the table above
            yield from statistics(comparison, published, citations, colours)


def statistics(
    comparison: Comparison, published: Sequence[Published], citations: Sequence[str], colours: figures.Colours
) -> Iterator[Block]:
    evaluation, benchmark = comparison.evaluation, comparison.evaluation.benchmark
    subject = benchmark.key + ("_train" if evaluation.train else "_test") * benchmark.has_levels
    subject += f"_{evaluation.step}" * bool(benchmark.report_steps)
    suffix = ", with 95% stratified bootstrap intervals" * bool(comparison.repeated)
    yield f"Aggregates over {escape(listed(comparison.games))}{suffix}."
    lines = [aggregates(row.title, evaluation.step, comparison.aggregates[row.label]) for row in comparison.rows]
    for title, entry in zip(citations, published, strict=True):
        lines.append(aggregates(title, entry.step, comparison.published_aggregates(entry)))
    yield table(["Method", "Steps", *METRICS.values()], lines)
    if published:
        yield "Published scores are means per game: they give a mean and a median, if they cover all of these games."
    if any(len(game) < 5 for games in comparison.scores.values() for game in games):
        yield FEW_SEEDS
    yield subject, "aggregates", figures.aggregates(comparison, published, colours)
    yield subject, "profiles", figures.profiles(comparison, colours)
    if pairs := comparison.improvements():
        lines = [[x.title, y.title, interval(chance)] for x, y, chance in pairs]
        yield table(["X", "Y", "Probability that a run of X beats a run of Y"], lines, text_columns=2)
        yield subject, "improvement", figures.improvement(comparison, pairs, colours)
        yield subject, "ranks", figures.ranks(comparison, colours)


def runs_table(rows: Sequence[Row]) -> str:
    benchmark, lines = rows[0].benchmark, []
    papers = {"scaled": benchmark.paper_scale, "other protocol": benchmark.paper_protocol}
    for row in rows:
        kinds = [f"{kind}: {assignments(found)}" for kind, paper in papers.items() if (found := row.departures(paper))]
        size = "; ".join(kinds) or ("the paper's" if benchmark.paper_scale else NOTHING)
        versions = Counter(f"{run.file}, {run.code}" for run in row.runs)
        code = "; ".join(version + f" ({n} of the runs)" * (len(versions) > 1) for version, n in versions.items())
        counts = [f"{n:,}" for n in (row.steps, len({run.env for run in row.runs}), len(row.runs))]
        lines.append([row.label, size, code, listed(sorted({run.seed for run in row.runs})), *counts])
    header = ["Row", "Size and protocol", "Code", "Seeds", benchmark.unit.capitalize(), "Games", "Runs"]
    return table(header, lines, text_columns=4)


def returns(evaluation: Evaluation, published: Sequence[Published], env: str) -> list[str]:
    line = [env]
    for row in evaluation.rows:
        seeds = np.array(evaluation.returns[row.label].get(env, []))
        sd = seeds.std(ddof=1) if len(seeds) > 1 else None
        line.append(f"{spread(seeds.mean(), sd)} ({len(seeds)})" if len(seeds) else NOTHING)
    line += [spread(entry.mean.get(env), entry.sd.get(env)) for entry in published]
    ends = [spread(end, None) for end in evaluation.benchmark.range(env)]
    return line + (ends or [NOTHING] * len(evaluation.benchmark.ends))


def normalised(evaluation: Evaluation, published: Sequence[Published], env: str) -> list[str]:
    columns: list[dict[str, Any]] = [*evaluation.returns.values(), *(entry.mean for entry in published)]
    normalise = evaluation.benchmark.normalise
    return [env, *(f"{normalise(env, np.mean(column[env])):.3f}" if env in column else NOTHING for column in columns)]


def aggregates(title: str, step: int, values: dict[str, Estimate]) -> list[str]:
    return [title, f"{step:,}", *(interval(values[metric]) if metric in values else NOTHING for metric in METRICS)]


def command(run: Run) -> str:
    words = ["python", run.file, "--env", "ENV", "--seed", "SEED"]
    for name, value in run.settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    return shlex.join(words)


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
