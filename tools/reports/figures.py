"""Draw the report's figures as PNG files."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from reports import stats
from reports.benchmarks import Published
from reports.comparisons import Comparison
from reports.runs import Row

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
    if len(rows) <= 10:
        return {row.label: matplotlib.colormaps["tab10"](i) for i, row in enumerate(rows)}
    return {row.label: matplotlib.colormaps["turbo"](i / (len(rows) - 1)) for i, row in enumerate(rows)}


def png(figure: Figure, comment: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=120, bbox_inches="tight", metadata={"Software": comment})
    return file.getvalue()


@matplotlib.rc_context(STYLE)
def learning_curves(rows: Sequence[Row], colours: Colours) -> Figure:
    benchmark = rows[0].benchmark
    envs = sorted({env for row in rows for env in row.runs})
    figure, panels = _grid(envs, f"{benchmark.title}: evaluation return, mean and SD over seeds")
    handles = [Line2D([], [], color=colours[row.label], label=_wrap(row.title)) for row in rows]
    for env, axes in zip(envs, panels, strict=True):
        for row in rows:
            runs = row.runs.get(env, {}).values()
            _curve(axes, [run.curve for run in runs], colours[row.label], "-")
            _curve(axes, [run.train_curve for run in runs], colours[row.label], "--")
        axes.set_xlim(0, 1.04 * max(row.config.steps for row in rows))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if any(run.train_curve for row in rows for runs in row.runs.values() for run in runs.values()):
        handles.append(Line2D([], [], color="black", label="test levels"))
        handles.append(Line2D([], [], color="black", linestyle="--", label="training levels"))
    figure.supxlabel(benchmark.unit.capitalize())
    figure.supylabel("Return")
    _legend(figure, handles)
    return figure


def _curve(axes: Axes, curves: Sequence[dict[int, float]], colour: Any, style: str) -> None:
    """Draw the steps that every seed has."""
    steps = sorted(set.intersection(*map(set, curves))) if curves else []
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


@matplotlib.rc_context(STYLE)
def aggregates(comparison: Comparison, published: Sequence[Published], colours: Colours) -> Figure:
    lines = [(row.title, comparison.aggregates[row.label], colours[row.label]) for row in comparison.rows]
    for entry in published:
        if values := comparison.published_aggregates(entry):
            lines.append((f"Published: {comparison.published_title(entry)}", values, "dimgrey"))
    figure, panels = _intervals_figure([title for title, _, _ in lines], len(stats.METRICS), 11)
    for (metric, name), axes in zip(stats.METRICS.items(), panels, strict=True):
        axes.set_title(name)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        for y, (_, values, colour) in enumerate(lines):
            if metric in values:
                _interval(axes, y, values[metric], colour)
        left, right = axes.get_xlim()
        if right - left < 0.1:  # a trifling difference should not fill the panel
            axes.set_xlim((left + right - 0.1) / 2, (left + right + 0.1) / 2)
    figure.suptitle(_heading(comparison))
    figure.supxlabel(comparison.benchmark.normalised + "; bars are 95% intervals" * comparison.has_intervals)
    return figure


@matplotlib.rc_context(STYLE)
def improvement(comparison: Comparison, colours: Colours) -> Figure:
    if len(comparison.rows) > 6:
        return _improvement_matrix(comparison)
    pairs = comparison.improvements
    figure, (axes,) = _intervals_figure([f"{x.title}  >  {y.title}" for x, y, _ in pairs], 1, 8)
    for y, (winner, _, chance) in enumerate(pairs):
        _interval(axes, y, chance, colours[winner.label])
    axes.axvline(0.5, color="black", linewidth=0.8, linestyle=":")
    axes.set(xlim=(-0.02, 1.02), xlabel="Probability of improvement; bars are 95% intervals")
    figure.suptitle(_heading(comparison))
    return figure


def _improvement_matrix(comparison: Comparison) -> Figure:
    """For more pairs than can have a line each."""
    rows = comparison.rows
    chances = np.full((len(rows), len(rows)), np.nan)
    for x, y, chance in comparison.improvements:
        i, j = rows.index(x), rows.index(y)
        chances[i, j], chances[j, i] = chance.value, 1 - chance.value
    figure = Figure(figsize=(4 + 0.45 * len(rows), 1.2 + 0.45 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xlabel="Probability that the line's method beats the column's")
    axes.imshow(chances, cmap="RdBu", vmin=-0.3, vmax=1.3, aspect="auto")  # pale enough to write on
    for i, j in np.argwhere(~np.isnan(chances)):
        axes.text(j, i, f"{chances[i, j]:.2f}", ha="center", va="center")
    axes.set_xticks(range(len(rows)), [f"#{n}" for n in range(1, len(rows) + 1)])
    axes.set_yticks(range(len(rows)), [_wrap(f"{row.title}  #{n}") for n, row in enumerate(rows, 1)])
    figure.suptitle(_heading(comparison))
    return figure


@matplotlib.rc_context(STYLE)
def profiles(comparison: Comparison, colours: Colours) -> Figure:
    """On the right, the axis is stretched so that the runs of all rows lie evenly along it."""
    runs = np.concatenate([game for row in comparison.rows for game in comparison.scores(row)])
    right = max(1.0, 1.05 * float(np.quantile(runs, 0.95)))
    # A profile steps at each score: up to 201 runs it is exact.
    scores = np.unique(np.quantile(runs, np.linspace(0, 1, 201), method="nearest"))
    thresholds = np.array([min(0, scores[0]) - 0.02, *scores, max(right, scores[-1] + 0.02)])
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    linear, stretched = figure.subplots(1, 2, sharey=True)
    for row in comparison.rows:
        value, low, high = np.array(stats.performance_profile(comparison.scores(row), thresholds), dtype=float).T
        for axes, x in ((linear, thresholds), (stretched, np.arange(len(thresholds)))):
            axes.step(x, value, where="post", color=colours[row.label])
            axes.fill_between(x, low, high, step="post", color=colours[row.label], alpha=0.15, linewidth=0)
    name = comparison.benchmark.normalised
    left = min(0, float(np.quantile(runs, 0.05))) - 0.02
    linear.set(xlim=(left, right), ylim=(-0.02, 1.02), xlabel=f"{name}, τ", ylabel="Fraction of runs above τ")
    ticks = range(1, len(scores) + 1, math.ceil(len(scores) / 7))
    stretched.set_xticks(ticks, [f"{thresholds[tick]:.3f}" for tick in ticks])
    stretched.set_xlabel("τ, spaced by the runs' quantiles")
    figure.suptitle(_heading(comparison) + "; bands are 95% intervals" * comparison.has_intervals)
    _legend(figure, [Line2D([], [], color=colours[row.label], label=_wrap(row.title)) for row in comparison.rows])
    return figure


@matplotlib.rc_context(STYLE)
def ranks(comparison: Comparison, colours: Colours) -> Figure:
    rows = comparison.rows
    chances = stats.rank_distribution([comparison.scores(row) for row in rows])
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
    _legend(figure, [Patch(color=colours[row.label], label=_wrap(row.title)) for row in rows])
    return figure


def _heading(comparison: Comparison) -> str:
    games = comparison.games
    return f"{comparison.title}: {games[0] if len(games) == 1 else f'{len(games)} games'}"


def _wrap(label: str) -> str:
    return textwrap.fill(label, 55)


def _grid(titles: Sequence[str], heading: str) -> tuple[Figure, list[Axes]]:
    columns = len(titles) if len(titles) <= 3 else math.ceil(math.sqrt(len(titles)))
    lines = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(max(6, 2.5 * columns + 0.4), max(3.6, 1.9 * lines + 0.7)), layout="constrained")
    figure.suptitle(heading)
    return figure, [figure.add_subplot(lines, columns, i + 1, title=title) for i, title in enumerate(titles)]


def _legend(figure: Figure, handles: Sequence[Any]) -> None:
    """Hang the legend below the figure, in as many columns as fit."""
    longest = max(len(line) for handle in handles for line in handle.get_label().split("\n"))
    columns = max(1, int(figure.get_figwidth() / (0.07 * longest + 0.7)))
    figure.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=columns, frameon=False)


def _intervals_figure(labels: Sequence[str], columns: int, width: float) -> tuple[Figure, list[Axes]]:
    """Panels side by side, with a line for each label."""
    labels = [_wrap(label) for label in labels]
    line_height = 0.14 + 0.15 * max(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(width, 1.2 + line_height * len(labels)), layout="constrained")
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
