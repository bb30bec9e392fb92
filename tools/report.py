"""Turn the result.json files below some folders into tables and figures, which docs/report.md describes."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import matplotlib
import pandas as pd
import tyro

from adat_rqdia.cli import require, tool
from adat_rqdia.files import replacing
from adat_rqdia.reports import figures, page, rows, runs, stats, text

SIGNATURE = "Written by tools/report.py as {0.name}; the next report replaces it."  # a renamed copy is safe


class Args(NamedTuple):
    folders: tyro.conf.Positional[tuple[Path, ...]]  # folders to search, at any depth, for result.json
    out: Path | None = None
    """folder for report.md and its figures; by default report/, or with --json no files"""
    preface: Path | None = None  # a Markdown file that opens the page, in place of its title
    all_published: bool = False  # also show the published scores of methods that have no runs here
    allow_edits: bool = False  # pool runs that differ in their code alone
    json: bool = False
    """print each row's mean, median, iqm and optimality_gap as [value, low, high], and its games"""
    step: int | None = None  # with --json: aggregate the evaluations at this step, and not each run's last
    train_levels: bool = False  # with --json: aggregate Procgen's training levels, and not its test levels


def aggregates(benchmarks: Sequence[pd.DataFrame], args: Args, notes: runs.Notes) -> dict[str, object]:
    found: dict[str, object] = {}
    for own in benchmarks:
        scores = runs.scores_of(own)
        due = scores.step == (scores.steps if args.step is None else args.step)
        due &= scores.levels == ("training" if args.train_levels else "test")
        for label in sorted(set(own.label) - set(scores.label[due])):
            notes.add(f"Left out, with no such evaluation: {label}")
        for label, row in scores[due].groupby("label"):
            for seeds, measure in (tables := rows.comparisons(row, "label")):
                name = f"{label} on {seeds.columns[0]}" if measure == "raw" and len(tables) > 1 else label
                name += f" on {own.benchmark.iloc[0].title}" if name in found else ""
                values = stats.aggregates(list(seeds.iloc[0]), measure == "raw").reindex(stats.METRICS)
                found[name] = values.T.replace({float("nan"): None}).to_dict("list") | {"games": list(seeds)}
    require(found, "no run has the evaluation that --step and --train-levels ask for")
    return found


def is_ours(path: Path) -> bool:
    return path.is_file() and SIGNATURE.format(path).encode(errors="replace") in path.read_bytes()[:512]


@matplotlib.rc_context(figures.STYLE)
def write(out: Path, blocks: Iterable[page.Block]) -> None:
    """Replace the last report once all of this one is written, and touch nothing else."""
    markdown = [f"<!-- {SIGNATURE.format(out / 'report.md')} -->"]
    drafts: dict[Path, Path] = {}
    with ExitStack() as stack:
        for block in blocks:
            if not isinstance(block, str):
                subject, kind, figure = block
                names = (f"{subject}_{n}_{kind}.png" if n > 1 else f"{subject}_{kind}.png" for n in count(1))
                png = next(out / name for name in names if out / name not in drafts)
                drafts[png] = stack.enter_context(replacing(png))
                figure.savefig(drafts[png], bbox_inches="tight", metadata={"Software": SIGNATURE.format(png)})
                block = f"![{kind}]({png.name})"
            markdown.append(block)
        drafts[out / "report.md"] = draft = stack.enter_context(replacing(out / "report.md"))
        draft.write_text("\n\n".join(markdown) + "\n", "utf-8", "backslashreplace")
        for path in filter(Path.exists, drafts):
            free = is_ours(path) or path.stat().st_size == 0
            require(free, f"{path} exists and was not written by this tool; move it, or choose another --out")
    for stale in filter(is_ours, set(out.glob("*.png")) - set(drafts)):
        stale.unlink()


@tool
def main(argv: list[str]) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    out = args.out or (None if args.json else Path("report"))
    require(args.json or (args.step is None and not args.train_levels), "--step, --train-levels: add --json")
    require(out or not (args.preface or args.all_published), "with --json, a page is written only with --out")
    require(not out or out.is_dir() or not out.exists(), f"--out {out} is not a folder")
    preface = args.preface.read_text("utf-8-sig", "replace") if args.preface else "# Results"
    require("\N{REPLACEMENT CHARACTER}" not in preface, f"{args.preface} is not UTF-8 text")
    notes = runs.Notes()
    benchmarks = [rows.counted(own, args.allow_edits, notes) for own in runs.load(args.folders, notes)]
    if args.json:
        print(json.dumps(aggregates(benchmarks, args, notes), indent=2))
    if out:
        opening = [preface.strip(), *(f"- {text.escape(note)}" for note in notes)]
        write(out, chain(opening, *(page.Section(own, args.all_published) for own in benchmarks)))
        print(f"Wrote {out / 'report.md'} and its figures", file=sys.stderr if args.json else sys.stdout)
