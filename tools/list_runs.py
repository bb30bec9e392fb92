"""Print each finished run below some folders as a line of Markdown: its code, its evaluations and ADAT's loss.

python tools/list_runs.py runs
python tools/list_runs.py runs --keep-losses   # so that the same can be printed without TensorBoard's logs
"""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from adat_rqdia.errors import RunError, one_line_errors, require
from adat_rqdia.reports.page import NOTHING, escape, table
from adat_rqdia.reports.rows import Row, group, listed
from adat_rqdia.reports.runs import Run, find_runs

LOSSES = "adat_losses.csv"
TAGS = ("losses/adat_off_diagonal", "losses/adat_base_rate_entropy")
LEGEND = (
    "Each evaluation is a mean return ± its standard error over episodes. ADAT's loss is over pairs of different "
    "samples, and has learnt about actions only if it is below the entropy of their base rate. Both are means over "
    "the last tenth of the run."
)


@dataclass
class Args:
    folders: tyro.conf.Positional[tuple[Path, ...]]
    """folders to search, at any depth, for result.json"""
    keep_losses: bool = False
    """copy ADAT's loss from each run's TensorBoard logs to adat_losses.csv in its folder"""


def adat_losses(folder: Path, keep: bool) -> np.ndarray:
    """Lines of step, loss and entropy: from the logs, or else as they were kept. None for a run without ADAT."""
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    if set(TAGS) <= set(events.Tags()["tensors"]):
        loss, entropy = ({e.step: make_ndarray(e.tensor_proto).item() for e in events.Tensors(tag)} for tag in TAGS)
        lines = np.array([(step, loss[step], entropy[step]) for step in loss if step in entropy])
        if keep:
            np.savetxt(folder / LOSSES, lines, ["%d", "%.6f", "%.6f"], ",", header="step,loss,entropy", comments="")
        return lines
    if not (folder / LOSSES).exists():
        return np.empty((0, 3))
    try:
        return np.loadtxt(folder / LOSSES, delimiter=",", skiprows=1, usecols=(0, 1, 2), ndmin=2, quotechar='"')
    except ValueError as error:
        raise RunError(f"{folder / LOSSES} is damaged: {error}") from error


def mean_and_error(returns: Sequence[float]) -> str:
    error = f" ± {np.std(returns, ddof=1) / np.sqrt(len(returns)):,.1f}" if len(returns) > 1 else ""
    return f"{np.mean(returns):,.1f}{error}"


def lines(run: Run, steps: Sequence[int], keep: bool) -> Iterator[list[str]]:
    """One line, or in Procgen one for the test levels and one for the training levels."""
    result, losses = json.loads(run.path.read_bytes()), adat_losses(run.path.parent, keep)
    late = losses[losses[:, 0] > 0.9 * run.steps, 1:]
    adat = "{:.3f} / {:.3f}".format(*late.mean(0)) if len(late) else NOTHING
    levels = {"returns": ", test", "train_returns": ", training"} if run.train_curve else {"returns": ""}
    for key, suffix in levels.items():
        scores = {each["step"]: mean_and_error(each[key]) for each in result["evaluations"]}
        about = [run.env + suffix, str(run.seed), run.code, result.get("device", NOTHING)]
        yield [*about, *(scores.get(step, NOTHING) for step in steps), adat]


def section(row: Row, keep: bool) -> str:
    steps = sorted({step for run in row.runs for step in run.curve})
    header = ["Game", "Seed", "Code", "Device", *(f"{step:,}" for step in steps), "ADAT's loss / entropy"]
    body = [line for run in sorted(row.runs, key=lambda run: run.env) for line in lines(run, steps, keep)]
    width = len(header) - all(line[-1] == NOTHING for line in body)
    title = escape(f"{row.benchmark.title}: {row.title}")
    return f"## {title}\n\n" + table(header[:width], [line[:width] for line in body], text_columns=4)


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args, notes = tyro.cli(Args, args=argv, description=__doc__), list[str]()
    require(args.folders, "name at least one folder of runs, as in: python tools/list_runs.py runs")
    for folder in args.folders:
        require(folder.is_dir(), f"{folder} is not a folder")
    groups = group(list(find_runs(args.folders, notes)), allow_edits=True, notes=notes)
    sys.stderr.writelines(note + "\n" for note in notes if not note.startswith("Missing"))
    require(groups, f"no finished run (a sound result.json) below {listed(args.folders)}")
    print("# Each run", LEGEND, *(section(row, args.keep_losses) for rows in groups for row in rows), sep="\n\n")


if __name__ == "__main__":
    main()
