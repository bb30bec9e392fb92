"""Draw tables of `value`, `low` and `high` as figures."""

import math
from textwrap import fill
from typing import Any

import pandas as pd
from matplotlib import color_sequences
from matplotlib.figure import Figure

PALETTE = color_sequences["tab10"] + color_sequences["tab20b"]
STYLE: Any = {"font.size": 9, "axes.titley": 1, "axes.spines.top": False, "axes.spines.right": False}
STYLE |= {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}  # $ is text


def grid(titles: Any, caption: str, height: float) -> tuple[Figure, dict[str, Any]]:
    """A panel for each title. Labels hang outside the figure, which is faster than a layout engine."""
    columns = len(titles) if len(titles) <= 4 else math.ceil(math.sqrt(len(titles)))
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(max(6, 2.8 * columns), height * rows))
    figure.subplots_adjust(0, 0, 1, 1, wspace=0.3, hspace=0.4)
    figure.supxlabel(caption, y=-0.5 / (height * rows), size="medium")
    return figure, {x: figure.add_subplot(rows, columns, i, title=x) for i, x in enumerate(titles, 1)}


def lines(curves: dict[Any, pd.DataFrame], caption: str, colours: dict[str, Any]) -> Figure:
    """The keys of `curves` are a panel, a row and a line style. Each is indexed by x."""
    figure, panels = grid(sorted({panel for panel, _, _ in curves}), caption, 2.4)
    legend: dict[str, Any] = {}
    for (panel, row, style), curve in curves.items():
        legend.setdefault(fill(row, 50), *panels[panel].plot(curve.value, style, color=colours[row]))
        if "low" in curve:
            panels[panel].fill_between(curve.index, curve.low, curve.high, color=colours[row], alpha=0.15)
        panels[panel].update_datalim([(0, 0)], updatex=False)  # or a trifling difference fills the panel
        panels[panel].locator_params("x", nbins=5, integer=curve.index.dtype == int)
    below = (0.5, -0.55 / figure.get_figheight())
    figure.legend(legend.values(), legend, loc="upper center", bbox_to_anchor=below, ncols=2, frameon=False)
    return figure


def intervals(estimates: pd.DataFrame, caption: str, colours: dict[str, Any]) -> Figure:
    """`estimates` is indexed by row and panel. A row with no colour is grey."""
    rows = estimates.index.unique(0)
    figure, panels = grid(estimates.index.unique(1), caption, 0.4 * len(rows))
    for (row, panel), (value, low, high) in estimates.iterrows():
        y, colour = rows.get_loc(row), colours.get(row, "dimgrey")
        panels[panel].hlines(y, low, high, color=colour, alpha=0.5, linewidth=9)
        panels[panel].plot(value, y, "o", color=colour)
        panels[panel].set(ylim=(len(rows) - 0.5, -0.5), yticks=[])
    figure.axes[0].set_yticks(range(len(rows)), [fill(row, 70) for row in rows])
    return figure
