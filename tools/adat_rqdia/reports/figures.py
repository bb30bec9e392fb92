"""Draw the report's figures."""

import math
import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import color_sequences
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from adat_rqdia.reports import stats
from adat_rqdia.reports.benchmarks import Published
from adat_rqdia.reports.comparisons import Comparison, Evaluation, Improvement
from adat_rqdia.reports.rows import Row, listed

# Labels hold users' text, in which $ is not mathematics.
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
Colours = dict[str, Any]  # by row label


def colours_of(rows: Sequence[Row]) -> Colours:
    """The rows with most training choose first, so that a trial changes no other row's colour."""
    labels = [row.label for row in sorted(rows, key=lambda row: -row.steps * len(row.runs))]
    return dict(zip(labels, cycle(color_sequences["tab10"] + color_sequences["tab20b"])))


def learning_curves(evaluation: Evaluation, colours: Colours) -> Figure:
    benchmark = evaluation.benchmark
    figure, panels = _grid(evaluation.envs, f"{benchmark.title}: evaluation return, mean and SD over seeds")
    for env, axes in zip(evaluation.envs, panels, strict=True):
        for row in evaluation.rows:
            runs = [run for run in row.runs if run.env == env]
            _curve(axes, [run.curve for run in runs], evaluation.step, colours[row.label], "-")
            _curve(axes, [run.train_curve for run in runs], evaluation.step, colours[row.label], "--")
        axes.set_xlim(0, 1.04 * evaluation.step)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supxlabel(benchmark.unit.capitalize() + "; test levels solid, training levels dashed" * benchmark.has_levels)
    figure.supylabel("Return")
    _legend(figure, evaluation.rows, colours)
    return figure


def _curve(axes: Axes, curves: Sequence[dict[int, float]], last: int, colour: Any, style: str) -> None:
    """Draw the steps up to `last` that every seed has."""
    steps = [step for step in sorted(set().union(*curves)) if step <= last and all(step in curve for curve in curves)]
    if not steps:
        return
    returns = np.array([[curve[step] for step in steps] for curve in curves])
    mean = returns.mean(0)
    axes.plot(steps, mean, color=colour, linestyle=style, marker="o" if len(steps) <= 5 else "", markersize=4)
    if len(curves) > 1:
        sd = returns.std(0, ddof=1)
        if len(steps) > 1:
            axes.fill_between(steps, mean - sd, mean + sd, color=colour, alpha=0.15, linewidth=0)
        else:
            axes.vlines(steps, mean - sd, mean + sd, color=colour, alpha=0.5)


def aggregates(comparison: Comparison, published: Sequence[Published], colours: Colours) -> Figure:
    lines = [(row.title, comparison.aggregates[row.label], colours[row.label]) for row in comparison.rows]
    for entry in published:
        if values := comparison.published_aggregates(entry):
            lines.append((f"Published: {comparison.evaluation.published_title(entry)}", values, "dimgrey"))
    figure, panels = _intervals_figure(comparison, [title for title, _, _ in lines], len(stats.METRICS), 11)
    for (metric, name), axes in zip(stats.METRICS.items(), panels, strict=True):
        axes.set_title(name)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        for y, (_, values, colour) in enumerate(lines):
            if metric in values:
                _interval(axes, y, values[metric], colour)
        left, right = axes.get_xlim()
        if right - left < 0.1:  # a trifling difference should not fill the panel
            axes.set_xlim((left + right - 0.1) / 2, (left + right + 0.1) / 2)
    figure.supxlabel(
        comparison.evaluation.benchmark.normalised + "; bars are 95% intervals" * bool(comparison.repeated)
    )
    return figure


def improvement(comparison: Comparison, pairs: Sequence[Improvement], colours: Colours) -> Figure:
    if len(comparison.repeated) > 6:
        return _improvement_matrix(comparison, pairs)
    figure, (axes,) = _intervals_figure(comparison, [f"{x.title}  >  {y.title}" for x, y, _ in pairs], 1, 8)
    for y, (winner, _, chance) in enumerate(pairs):
        _interval(axes, y, chance, colours[winner.label])
    axes.axvline(0.5, color="black", linewidth=0.8, linestyle=":")
    axes.set(xlim=(-0.02, 1.02), xlabel="Probability of improvement; bars are 95% intervals")
    return figure


def _improvement_matrix(comparison: Comparison, pairs: Sequence[Improvement]) -> Figure:
    """For more pairs than can have a line each."""
    rows = comparison.repeated
    chances = np.full((len(rows), len(rows)), np.nan)
    for x, y, chance in pairs:
        i, j = rows.index(x), rows.index(y)
        chances[i, j], chances[j, i] = chance.value, 1 - chance.value
    figure = _figure(_heading(comparison), 4 + 0.45 * len(rows), 1.2 + 0.45 * len(rows))
    axes = figure.add_subplot(xlabel="Probability that the line's method beats the column's")
    axes.imshow(chances, cmap="RdBu", vmin=-0.3, vmax=1.3, aspect="auto")  # pale enough to write on
    for i, j in np.argwhere(~np.isnan(chances)):
        axes.text(j, i, f"{chances[i, j]:.2f}", ha="center", va="center")
    axes.set_xticks(range(len(rows)), [f"#{n}" for n in range(1, len(rows) + 1)])
    axes.set_yticks(range(len(rows)), [_wrap(f"{row.title}  #{n}") for n, row in enumerate(rows, 1)])
    return figure


def profiles(comparison: Comparison, colours: Colours) -> Figure:
    """On the right, the axis is stretched so that the runs of all rows lie evenly along it."""
    runs = np.concatenate([game for games in comparison.scores.values() for game in games])
    right = max(1.0, 1.05 * float(np.quantile(runs, 0.95)))
    # A profile steps at each score: up to 201 runs it is exact.
    scores = np.unique(np.quantile(runs, np.linspace(0, 1, 201), method="nearest"))
    thresholds = np.array([min(0, scores[0]) - 0.02, *scores, max(right, scores[-1] + 0.02)])
    figure = _figure(_heading(comparison) + "; bands are 95% intervals" * bool(comparison.repeated), 9, 3.6)
    linear, stretched = figure.subplots(1, 2, sharey=True)
    for row in comparison.rows:
        value, low, high = np.array(stats.performance_profile(comparison.scores[row.label], thresholds), dtype=float).T
        for axes, x in ((linear, thresholds), (stretched, np.arange(len(thresholds)))):
            axes.step(x, value, where="post", color=colours[row.label])
            axes.fill_between(x, low, high, step="post", color=colours[row.label], alpha=0.15, linewidth=0)
    name = comparison.evaluation.benchmark.normalised
    left = min(0, float(np.quantile(runs, 0.05))) - 0.02
    linear.set(xlim=(left, right), ylim=(-0.02, 1.02), xlabel=f"{name}, τ", ylabel="Fraction of runs above τ")
    ticks = range(1, len(scores) + 1, math.ceil(len(scores) / 7))
    stretched.set_xticks(ticks, [f"{thresholds[tick]:.3f}" for tick in ticks])
    stretched.set_xlabel("τ, spaced by the runs' quantiles")
    _legend(figure, comparison.rows, colours)
    return figure


def ranks(comparison: Comparison, colours: Colours) -> Figure:
    rows = comparison.repeated
    chances = stats.rank_distribution([comparison.scores[row.label] for row in rows])
    titles = comparison.games
    if len(titles) > 1:
        titles, chances = ["All games", *titles], np.concatenate([chances.mean(0, keepdims=True), chances])
    figure, panels = _grid(titles, _heading(comparison))
    places = np.arange(1, len(rows) + 1)
    for axes, game in zip(panels, chances, strict=True):
        for row, chance, top in zip(rows, game, game.cumsum(0), strict=True):
            axes.bar(places, chance, bottom=top - chance, color=colours[row.label])
        axes.set(xticks=places[:: math.ceil(len(rows) / 10)], ylim=(0, 1))
    figure.supxlabel("Rank (1 is the best)")
    figure.supylabel("Probability")
    _legend(figure, rows, colours)
    return figure


def _heading(comparison: Comparison) -> str:
    return f"{comparison.evaluation.title}: {listed(comparison.games)}"


def _figure(heading: str, width: float, height: float) -> Figure:
    lines = textwrap.wrap(heading, int(11 * width))
    figure = Figure(figsize=(width, height + 0.18 * (len(lines) - 1)), layout="constrained")
    figure.suptitle("\n".join(lines))
    return figure


def _wrap(label: str) -> str:
    return textwrap.fill(label, 55)


def _grid(titles: Sequence[str], heading: str) -> tuple[Figure, list[Axes]]:
    columns = len(titles) if len(titles) <= 3 else math.ceil(math.sqrt(len(titles)))
    lines = math.ceil(len(titles) / columns)
    figure = _figure(heading, max(6, 2.5 * columns + 0.4), max(3.6, 1.9 * lines + 0.7))
    return figure, [figure.add_subplot(lines, columns, i + 1, title=title) for i, title in enumerate(titles)]


def _legend(figure: Figure, rows: Sequence[Row], colours: Colours) -> None:
    """Hang the legend below the figure, in as many columns as fit."""
    handles = [Patch(color=colours[row.label], label=_wrap(row.title)) for row in rows]
    longest = max(len(line) for row in rows for line in _wrap(row.title).split("\n"))
    columns = max(1, int(figure.get_figwidth() / (0.07 * longest + 0.7)))
    figure.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=columns, frameon=False)


def _intervals_figure(comparison: Comparison, labels: list[str], columns: int, width: int) -> tuple[Figure, list[Axes]]:
    """Panels side by side, with a line for each label."""
    labels = [_wrap(label) for label in labels]
    line_height = 0.14 + 0.15 * max(label.count("\n") + 1 for label in labels)
    figure = _figure(_heading(comparison), width, 1.2 + line_height * len(labels))
    panels = list(figure.subplots(1, columns, sharey=True, squeeze=False)[0])
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].set_ylim(len(labels) - 0.5, -0.5)
    for axes in panels:
        axes.grid(alpha=0.25)
        axes.use_sticky_edges = False
        axes.margins(x=0.1)
    return figure, panels


def _interval(axes: Axes, y: int, estimate: stats.Estimate, colour: Any) -> None:
    if estimate.low is not None and estimate.high is not None:
        axes.barh(y, estimate.high - estimate.low, left=estimate.low, height=0.6, color=colour, alpha=0.5)
    axes.plot(estimate.value, y, "o", color=colour, markersize=5)
