"""Turn the result.json files below some folders into the papers' tables and figures.

    python tools/report.py runs                   # writes report/report.md and its figures
    python tools/report.py runs --json            # prints the aggregates alone

docs/report.md describes the outputs, the statistics and the sources.
"""

import io
import json
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib
import tyro

from adat_rqdia.reports import stats
from adat_rqdia.reports.comparisons import Evaluation
from adat_rqdia.reports.figures import STYLE
from adat_rqdia.reports.page import Block, compose
from adat_rqdia.reports.rows import Row, budgets, group, listed
from adat_rqdia.reports.runs import find_runs

PAGE = "report.md"


@dataclass
class Args:
    folders: tyro.conf.Positional[tuple[Path, ...]]
    """folders to search, at any depth, for result.json"""
    out: Path | None = None
    """folder for report.md and its figures; by default report/, or with --json no files"""
    preface: Path | None = None
    """a Markdown file that opens the page, in place of its title"""
    all_published: bool = False
    """also show the published scores of methods that have no runs here"""
    allow_edits: bool = False
    """pool runs that differ in their code alone"""
    json: bool = False
    """print {row: {"mean": [value, low, high], "median": ..., "iqm": ..., "optimality_gap": ..., "games": [...]}}"""
    step: int | None = None
    """with --json: aggregate the evaluations at this step, and not each run's last"""
    train_levels: bool = False
    """with --json: aggregate Procgen's training levels, and not its test levels"""


class ReportError(Exception):
    """A fault in the input, to be shown without a traceback."""


def report(args: Args) -> None:
    if not args.folders:
        raise ReportError("name at least one folder of runs, as in: python tools/report.py runs")
    for folder in args.folders:
        if not folder.is_dir():
            raise ReportError(f"{folder} is not a folder")
    if not args.json and (args.step is not None or args.train_levels):
        raise ReportError("--step and --train-levels choose what --json prints; add --json")
    out = args.out or (None if args.json else Path("report"))
    if out is None and (args.preface or args.all_published):
        raise ReportError("--preface and --all-published change the page, which --json writes only with --out")
    if out is not None and out.exists() and not out.is_dir():
        raise ReportError(f"--out {out} is not a folder")
    try:
        preface = args.preface.read_text(encoding="utf-8-sig").strip() if args.preface else "# Results"
    except UnicodeDecodeError as error:
        raise ReportError(f"{args.preface} is not UTF-8 text") from error

    notes: list[str] = []
    groups = group(list(find_runs(args.folders, notes)), args.allow_edits, notes)
    warn(notes)
    if not groups:
        raise ReportError(f"no finished run (a sound result.json) below {listed(args.folders)}")
    text = aggregates_json(groups, args.step, args.train_levels) if args.json else ""
    if out is not None:
        warned = len(notes)
        write(out, render(preface, compose(groups, notes, args.all_published)))
        warn([] if args.json else notes[warned:])
        print(f"Wrote {out / PAGE} and its figures", file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(text, flush=True)


def aggregates_json(groups: Sequence[Sequence[Row]], step: int | None, train: bool) -> str:
    aggregates: dict[str, dict[str, object]] = {}
    for rows in groups:
        if step is None and len(budgets(rows)) > 1:
            warn(["Budgets differ: " + "; ".join(f"{row.label} ran {row.steps:,} steps" for row in rows)])
        for at in budgets(rows) if step is None else [step]:
            due = [row for row in rows if step is not None or row.steps == at]
            evaluation = Evaluation(due, at, train)
            if absent := [row.label for row in due if row not in evaluation.rows]:
                warn([f"Left out, with no evaluation{' on training levels' * train} at step {at:,}: {listed(absent)}"])
            warn(f"{evaluation.title}: {note}" for note in evaluation.notes())
            for row in evaluation.rows:
                if games := evaluation.games(row):
                    name = row.label + f" on {row.benchmark.title}" * (row.label in aggregates)
                    aggregates[name] = {**stats.aggregates(evaluation.scores(row, games)), "games": games}
    if not aggregates:
        raise ReportError("nothing to aggregate, for the reasons above; without --json, the page has the raw scores")
    return json.dumps(aggregates, indent=2)


@matplotlib.rc_context(STYLE)
def render(preface: str, blocks: Iterable[Block]) -> dict[str, bytes]:
    """The report's files by name, the page last."""
    files, page = {}, [f"<!-- {signature(PAGE)} -->", preface]
    drawn: Counter[tuple[str, str]] = Counter()
    for block in blocks:
        if not isinstance(block, str):
            subject, kind, figure = block
            drawn[subject, kind] += 1
            name = subject + f"_{drawn[subject, kind]}" * (drawn[subject, kind] > 1) + f"_{kind}.png"
            png = io.BytesIO()
            figure.savefig(png, format="png", dpi=120, bbox_inches="tight", metadata={"Software": signature(name)})
            files[name] = png.getvalue()
            block = f"![{Path(name).stem.replace('_', ' ')}]({name})"
        page.append(block)
    return files | {PAGE: ("\n\n".join(page) + "\n").encode(errors="backslashreplace")}


def signature(name: str) -> str:
    """Marks a file as the report's to replace. It holds the name, so a renamed copy belongs to the user."""
    return f"Written by tools/report.py as {name}; the next report replaces it."


def is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return signature(path.name).encode(errors="replace") in file.read(512)


def write(out: Path, files: dict[str, bytes]) -> None:
    """Replace an earlier report, with the figures of it that no longer apply, and touch nothing else."""
    for path in (out / name for name in files):
        empty = path.is_file() and path.stat().st_size == 0  # as a full disk or a crash may leave it
        if path.exists() and not empty and not is_ours(path):
            raise ReportError(f"{path} exists and was not written by this tool; move it, or choose another --out")
    try:
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".report-", dir=out) as draft:  # a full disk leaves the last report whole
            for name, content in files.items():
                Path(draft, name).write_bytes(content)
            for name in files:
                Path(draft, name).replace(out / name)
    except OSError as error:
        raise ReportError(f"cannot write to {out}: {error.strerror}") from error
    for path in out.glob("*.png"):
        if path.name not in files and is_ours(path):
            path.unlink()


def warn(notes: Iterable[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> None:
    try:
        report(tyro.cli(Args, args=argv, description=__doc__))
    except (ReportError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
