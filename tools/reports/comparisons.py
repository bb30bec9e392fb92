"""Choose what is compared with what: the rows, games and published scores of each table."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations

import numpy as np

from reports import stats
from reports.benchmarks import PROCGEN, Benchmark, Published
from reports.runs import Row, listed


class Comparison:
    """One benchmark's rows at one step (None: each row's last), on training levels or not."""

    def __init__(self, rows: Sequence[Row], step: int | None = None, train: bool = False) -> None:
        self.benchmark: Benchmark = rows[0].benchmark
        self.step, self.train = step, train
        self.returns: dict[str, dict[str, np.ndarray]] = {}  # by row label, then by game; an entry a seed
        for row in rows:
            at = row.config.steps if step is None else step
            for env, runs in row.runs.items():
                curves = [run.train_curve if train else run.curve for _, run in sorted(runs.items())]
                if returns := [curve[at] for curve in curves if at in curve]:
                    self.returns.setdefault(row.label, {})[env] = np.array(returns)
        self.rows = [row for row in rows if row.label in self.returns]
        self.envs = sorted({env for games in self.returns.values() for env in games})
        self.normalisable = [env for env in self.envs if self.benchmark.range(env)]
        self.games = [env for env in self.normalisable if all(env in games for games in self.returns.values())]

    @property
    def title(self) -> str:
        levels = f", {'training' if self.train else 'test'} levels" if self.benchmark is PROCGEN else ""
        steps = {self.steps(row) for row in self.rows}
        at = f"{steps.pop():,} {self.benchmark.unit}" if len(steps) == 1 else "each row's last step"
        return f"{self.benchmark.title}{levels}, at {at}"

    @property
    def slug(self) -> str:
        levels = ("_train" if self.train else "_test") if self.benchmark is PROCGEN else ""
        return self.benchmark.key + levels + ("" if self.step is None else f"_{self.step}")

    def steps(self, row: Row) -> int:
        return row.config.steps if self.step is None else self.step

    def scores(self, row: Row) -> stats.Scores:
        """A row's normalised scores on the games that every row has."""
        return [self.benchmark.normalise(env, self.returns[row.label][env]) for env in self.games]

    @cached_property
    def aggregates(self) -> dict[str, dict[str, stats.Estimate]]:
        return {row.label: stats.aggregates(self.scores(row)) for row in self.rows if self.games}

    @cached_property
    def improvements(self) -> list[tuple[Row, Row, stats.Estimate]]:
        """Each pair of rows, with the likelier winner first."""
        pairs = []
        for x, y in combinations(self.rows if self.games else [], 2):
            chance = stats.probability_of_improvement(self.scores(x), self.scores(y))
            if chance.value >= 0.5:
                pairs.append((x, y, chance))
            else:
                ends = (1 - end for end in (chance.high, chance.low) if end is not None)
                pairs.append((y, x, stats.Estimate(1 - chance.value, *ends)))
        return sorted(pairs, key=lambda pair: self.rows.index(pair[0]))

    @property
    def has_intervals(self) -> bool:
        return any(values["mean"].low is not None for values in self.aggregates.values())

    def published(self, every_method: bool) -> list[Published]:
        methods = {row.config.method for row in self.rows}
        return [
            entry
            for entry in self.benchmark.published
            if (every_method or entry.method in methods)
            and entry.train == self.train
            and self.step in (None, entry.step)
            and not entry.mean.keys().isdisjoint(self.envs)
        ]

    def published_title(self, entry: Published) -> str:
        same_step = all(self.steps(row) == entry.step for row in self.rows)
        return entry.label if same_step else f"{entry.label}, at {entry.step:,} steps"

    def published_aggregates(self, entry: Published) -> dict[str, stats.Estimate]:
        """Mean and median over the same games as the rows. The other two would need the source's single runs."""
        if not self.games or not entry.mean.keys() >= set(self.games):
            return {}
        values = stats.aggregates([np.array([self.benchmark.normalise(env, entry.mean[env])]) for env in self.games])
        return {metric: values[metric] for metric in ("mean", "median")}

    def notes(self) -> Iterator[str]:
        """What a reader of the aggregates has to know."""
        if raw := [env for env in self.envs if env not in self.normalisable]:
            yield f"Left out of the aggregates, with no normalising constants: {listed(raw)}"
        if partial := [env for env in self.normalisable if env not in self.games]:
            short = [row.label for row in self.rows if not self.returns[row.label].keys() >= set(partial)]
            yield f"Left out of the aggregates, as not every row has them: {listed(partial)} (see {listed(short)})"
        if not self.games:
            yield "No aggregates: no game has both normalising constants and a run in every row"
        if len({self.steps(row) for row in self.rows}) > 1:
            yield "Budgets differ: " + "; ".join(f"{row.label} ran {self.steps(row):,} steps" for row in self.rows)
        for row in self.rows:
            if single := [env for env in self.games if len(self.returns[row.label][env]) == 1]:
                yield f"No interval for {row.label}: it has one seed on {listed(single)}"


def comparisons(rows: Sequence[Row]) -> list[Comparison]:
    """The tables of one benchmark's rows."""
    benchmark = rows[0].benchmark
    if benchmark.report_steps:
        steps = {*benchmark.report_steps, *(row.config.steps for row in rows)}
        candidates = [Comparison(rows, step) for step in sorted(steps)]
    else:
        candidates = [Comparison(rows), Comparison(rows, train=True)]
    return [comparison for comparison in candidates if comparison.rows]
