"""Turn the result.json files below some folders into the papers' tables and figures.

    python tools/report.py runs                   # writes report/report.md and its figures
    python tools/report.py runs --json            # prints the aggregates alone

docs/report.md describes the outputs, the statistics and the sources.
"""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from reports.comparisons import Comparison, comparisons
from reports.figures import png
from reports.page import compose
from reports.runs import Row, by_benchmark, listed, read_rows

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
    json: bool = False
    """print {row: {"mean": [value, low, high], "median": ..., "iqm": ..., "optimality_gap": ...}}"""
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
    if out is not None:
        check_free(out, [PAGE])
    try:
        preface = args.preface.read_text(encoding="utf-8-sig").strip() if args.preface else "# Results"
    except UnicodeDecodeError as error:
        raise ReportError(f"{args.preface} is not UTF-8 text") from error

    notes: list[str] = []
    rows = read_rows(args.folders, notes)
    warn(notes)
    if not rows:
        raise ReportError(f"no finished run (a sound result.json) below {listed(args.folders)}")
    groups = list(by_benchmark(rows).values())
    text = aggregates_json(groups, args.step, args.train_levels) if args.json else ""
    if out is not None:
        if not args.json:
            warn(f"{table.title}: {note}" for own in groups for table in comparisons(own) for note in table.notes())
        files = render(rows, notes, preface, args.all_published)
        write(out, files)
        print(f"Wrote {out / PAGE} and its figures", file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(text)


def aggregates_json(groups: Sequence[Sequence[Row]], step: int | None, train: bool) -> str:
    aggregates = {}
    for rows in groups:
        comparison = Comparison(rows, step, train)
        if absent := [row.label for row in rows if row not in comparison.rows]:
            where = " on training levels" * train + ("" if step is None else f" at step {step:,}")
            warn([f"Left out, with no evaluation{where}: {listed(absent)}"])
        if comparison.rows:
            warn(f"{comparison.title}: {note}" for note in comparison.notes())
            aggregates.update(comparison.aggregates)
    if not aggregates:
        raise ReportError("nothing to aggregate, for the reasons above; without --json, the page has the raw scores")
    return json.dumps(aggregates, indent=2)


def render(rows: Sequence[Row], notes: Sequence[str], preface: str, all_published: bool) -> dict[str, bytes]:
    """The report's files by name."""
    files, page = {}, [f"<!-- {signature(PAGE)} -->", preface]
    for block in compose(rows, notes, all_published):
        if isinstance(block, str):
            page.append(block)
        else:
            name, figure = block
            files[name] = png(figure, signature(name))
            page.append(f"![{Path(name).stem.replace('_', ' ')}]({name})")
    files[PAGE] = ("\n\n".join(page) + "\n").encode(errors="backslashreplace")
    return files


def signature(name: str) -> str:
    """Marks a file as the report's to replace. It holds the name, so a renamed copy belongs to the user."""
    return f"Written by tools/report.py as {name}; the next report replaces it."


def is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return signature(path.name).encode(errors="replace") in file.read(512)


def check_free(out: Path, names: Iterable[str]) -> None:
    if out.exists() and not out.is_dir():
        raise ReportError(f"--out {out} is not a folder")
    for path in (out / name for name in names):
        if path.exists() and not is_ours(path):
            raise ReportError(f"{path} exists and was not written by this tool; move it, or choose another --out")


def write(out: Path, files: dict[str, bytes]) -> None:
    """Replace an earlier report, with the figures of it that no longer apply, and touch nothing else."""
    check_free(out, files)
    out.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (out / name).write_bytes(content)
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
