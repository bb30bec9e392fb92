"""Choose what is compared with what: the rows, games and published scores of each table."""

from collections.abc import Iterator, Sequence
from itertools import combinations, combinations_with_replacement

import numpy as np

from adat_rqdia.reports import stats
from adat_rqdia.reports.benchmarks import Published
from adat_rqdia.reports.rows import Row, listed

Improvement = tuple[Row, Row, stats.Estimate]  # the chance that a run of the first row beats one of the second


class Evaluation:
    """The returns at one step, on training levels or not, of those rows of a benchmark that were evaluated then."""

    def __init__(self, rows: Sequence[Row], step: int, train: bool = False) -> None:
        self.benchmark, self.step, self.train = rows[0].benchmark, step, train
        self.returns: dict[str, dict[str, list[float]]] = {}  # by row label, then by game; an entry a seed
        for row in rows:
            for run in row.runs:
                if step in (curve := run.train_curve if train else run.curve):
                    self.returns.setdefault(row.label, {}).setdefault(run.env, []).append(curve[step])
        self.rows = [row for row in rows if row.label in self.returns]
        self.envs = sorted({env for games in self.returns.values() for env in games})
        self.normalisable = [env for env in self.envs if self.benchmark.range(env)]
        levels = f", {'training' if train else 'test'} levels" * self.benchmark.has_levels
        self.title = f"{self.benchmark.title}{levels}, at {step:,} {self.benchmark.unit}"

    def games(self, *rows: Row) -> list[str]:
        """The games that all of these rows have, and that can be normalised."""
        return [env for env in self.normalisable if all(env in self.returns[row.label] for row in rows)]

    def scores(self, row: Row, games: Sequence[str]) -> stats.Scores:
        return [self.benchmark.normalise(env, np.array(self.returns[row.label][env])) for env in games]

    def comparisons(self) -> list["Comparison"]:
        """One for each row's own games and each pair's shared games, so that a new row narrows none. Largest first."""
        shared = sorted({tuple(self.games(*pair)) for pair in combinations_with_replacement(self.rows, 2)})
        found = [Comparison(self, games) for games in shared if games]
        return sorted(found, key=lambda comparison: (-len(comparison.games), -len(comparison.rows)))

    def published(self, every_method: bool) -> list[Published]:
        return [
            entry
            for entry in self.benchmark.published
            if (every_method or any(row.method == entry.method for row in self.rows))
            and entry.train == self.train
            and (entry.step == self.step or not self.benchmark.report_steps)
            and not entry.mean.keys().isdisjoint(self.envs)
        ]

    def published_title(self, entry: Published) -> str:
        return entry.label if entry.step == self.step else f"{entry.label}, at {entry.step:,} steps"

    def notes(self) -> Iterator[str]:
        """What a reader of the aggregates has to know."""
        if raw := [env for env in self.envs if env not in self.normalisable]:
            yield f"Left out of the aggregates, with no normalising constants: {listed(raw)}"
        if len({tuple(games) for row in self.rows if (games := self.games(row))}) > 1:
            yield "The rows' games differ: compare two aggregates only if they are over the same games"
        for row in self.rows:
            if single := [env for env in self.games(row) if len(self.returns[row.label][env]) == 1]:
                yield f"No interval for {row.label}: it has one seed on {listed(single)}"


class Comparison:
    """The rows that have all of some games, on those games."""

    def __init__(self, evaluation: Evaluation, games: Sequence[str]) -> None:
        self.evaluation, self.games = evaluation, games
        self.rows = [row for row in evaluation.rows if set(games) <= set(evaluation.games(row))]
        self.scores = {row.label: evaluation.scores(row, games) for row in self.rows}
        # With one seed on a game, a row has no interval, and a lucky run would look certain to win.
        self.repeated = [row for row in self.rows if min(map(len, self.scores[row.label])) > 1]
        self.aggregates = {label: stats.aggregates(scores) for label, scores in self.scores.items()}

    def improvements(self) -> list[Improvement]:
        """Each pair of rows, with the likelier winner first."""
        pairs = []
        for x, y in combinations(self.repeated, 2):
            chance = stats.probability_of_improvement(self.scores[x.label], self.scores[y.label])
            if chance.value < 0.5:
                x, y, chance = y, x, stats.probability_of_improvement(self.scores[y.label], self.scores[x.label])
            pairs.append((x, y, chance))
        return sorted(pairs, key=lambda pair: self.rows.index(pair[0]))

    def published_aggregates(self, entry: Published) -> dict[str, stats.Estimate]:
        """Mean and median over the same games as the rows. The other two would need the source's single runs."""
        if not entry.mean.keys() >= set(self.games):
            return {}
        scores = [self.evaluation.benchmark.normalise(env, entry.mean[env]) for env in self.games]
        return {"mean": stats.Estimate(np.mean(scores)), "median": stats.Estimate(np.median(scores))}
