"""Numbers, lists and tables as Markdown."""

import html
import math
import re
from collections.abc import Iterable

import pandas as pd


def number(value: float) -> str:
    """At least three significant digits and one decimal."""
    value = round(value, 12) + 0.0  # no digits of rounding error, and no sign on a zero
    decimals = max(1, 2 - math.floor(math.log10(abs(value)))) if value else 1
    return f"{value:,.{decimals}f}"


def spread(mean: float, deviation: float) -> str:
    return number(mean) if pd.isna(deviation) else f"{number(mean)} ± {number(deviation)}"


def interval(value: float, low: float, high: float) -> str:
    return number(value) if pd.isna(low) else f"{number(value)} ({number(low)}, {number(high)})"


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def escape(text: object) -> str:
    """Keep text from being read as Markdown or HTML. An underscore inside a word is text already."""
    line = html.escape(" ".join(str(text).splitlines()), quote=False)
    return re.sub(r"[\\`*|$~]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def table(cells: pd.DataFrame) -> str:
    body = [["–" if pd.isna(cell) else escape(cell) for cell in line] for line in cells.to_numpy()]
    lines = [list(map(escape, cells)), ["---"] * cells.shape[1], *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
