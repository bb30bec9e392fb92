"""Print each finished run below some folders as a line of Markdown: its code, evaluations and ADAT's loss."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import tyro
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from adat_rqdia.cli import RunError, tool
from adat_rqdia.reports import rows, runs, text

TAGS = {"loss": "losses/adat_off_diagonal", "entropy": "losses/adat_base_rate_entropy"}


class Args(NamedTuple):
    folders: tyro.conf.Positional[tuple[Path, ...]]  # folders to search, at any depth, for result.json
    keep_losses: bool = False
    """copy ADAT's loss from each run's TensorBoard logs to adat_losses.csv in its folder"""


def adat_losses(run: Any, keep: bool) -> str | None:
    """The means over the run's last tenth: from its logs, or else from what was kept of them."""
    kept = run.path.with_name("adat_losses.csv")
    events = EventAccumulator(str(kept.parent), size_guidance={"tensors": 0}).Reload()
    losses = pd.DataFrame()
    if logged := set(TAGS.values()) <= set(events.Tags()["tensors"]):
        for name, tag in TAGS.items():
            losses[name] = {e.step: make_ndarray(e.tensor_proto).item() for e in events.Tensors(tag)}
    elif kept.exists():
        try:
            losses = pd.read_csv(kept, usecols=["step", *TAGS], index_col=0, dtype=float, na_filter=False)
        except ValueError as error:
            raise RunError(f"{kept} is damaged: {error}") from error
    means = losses[losses.index > 0.9 * run.steps].mean().dropna()
    if keep and logged and len(means):
        means.to_frame(run.steps).T.to_csv(kept, index_label="step", float_format="%.6g")
    return " / ".join(map(text.number, means)) or None


def lines(run: Any, keep: bool) -> Iterator[dict[str, Any]]:
    """One line, or in Procgen one for the test levels and one for the training levels."""
    losses = {"ADAT's loss / entropy": adat_losses(run, keep)}
    for levels in sorted({levels for levels, _ in run.returns}):
        game = f"{run.env}, {levels}" if run.benchmark.has_levels else run.env
        episodes = {step: pd.Series(each) for (which, step), each in run.returns.items() if which == levels}
        scores = {f"{step:,}": text.spread(each.mean(), each.sem()) for step, each in episodes.items()}
        yield {"Game": game, "Seed": run.seed, "Code": run.code, "Device": run.device} | scores | losses


@tool
def main(argv: list[str]) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    benchmarks = runs.load(args.folders, runs.Notes())
    print("# Each run\n\nAn evaluation is a mean return ± its standard error over episodes.")
    for own in benchmarks:
        for title, row in rows.name_rows(own, allow_edits=True).groupby("title"):
            cells = pd.DataFrame(line for run in row.itertuples() for line in lines(run, args.keep_losses))
            print(f"\n## {own.benchmark.iloc[0].title}: {text.escape(title)}\n")
            print(text.table(cells.dropna(axis=1, how="all")))
