"""The statistics of Agarwal et al. 2021, "Deep reinforcement learning at the edge of the statistical precipice".

A method's scores are one array a game, with one entry a seed. Games may have different numbers of seeds, and
every game weighs the same. Intervals are 95% percentile intervals of a bootstrap that resamples the seeds of each game.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import bootstrap

Scores = Sequence[np.ndarray]
METRICS = {"mean": "Mean", "median": "Median", "iqm": "IQM", "optimality_gap": "Optimality gap"}


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None


def aggregates(scores: Scores, resamples: int = 10_000) -> dict[str, Estimate]:
    """Mean and median of the games' means; interquartile mean and mean shortfall from 1 of the runs."""

    def statistic(games: Scores) -> np.ndarray:
        means = [game.mean(-1) for game in games]
        gap = np.mean([np.maximum(1 - game, 0).mean(-1) for game in games], axis=0)
        return np.stack([np.mean(means, axis=0), np.median(means, axis=0), _interquartile_mean(games), gap])

    return dict(zip(METRICS, _estimate(statistic, scores, resamples), strict=True))


def _interquartile_mean(games: Scores) -> np.ndarray:
    """With as many seeds in every game, this is `scipy.stats.trim_mean(runs, 0.25)`."""
    runs = np.concatenate(games, axis=-1)
    weights = np.concatenate([np.full(game.shape[-1], 1 / game.shape[-1] / len(games)) for game in games])
    cut = len(weights) // 4 / len(weights)
    order = runs.argsort(-1)
    kept = np.diff(weights[order].cumsum(-1).clip(cut, 1 - cut), prepend=cut)  # each run's weight between the cuts
    return (np.take_along_axis(runs, order, -1) * kept).sum(-1) / kept.sum(-1)


def performance_profile(scores: Scores, thresholds: np.ndarray, resamples: int = 2_000) -> list[Estimate]:
    """The fraction of runs that score above each threshold."""

    def statistic(games: Scores) -> np.ndarray:
        return np.mean([np.less.outer(thresholds, game).mean(-1) for game in games], axis=0)

    return _estimate(statistic, scores, resamples)


def probability_of_improvement(x: Scores, y: Scores, resamples: int = 2_000) -> Estimate:
    """The chance that a run of x beats a run of y on a random game. A tie counts as half."""

    def statistic(games: Scores) -> np.ndarray:
        pairs = zip(games[: len(x)], games[len(x) :], strict=True)
        margins = [np.sign(a[..., :, None] - b[..., None, :]).mean((-2, -1)) for a, b in pairs]
        return (1 + np.mean(margins, axis=0)[None]) / 2

    return _estimate(statistic, [*x, *y], resamples)[0]


def rank_distribution(methods: Sequence[Scores], draws: int = 200_000) -> np.ndarray:
    """[game, method, rank]: the chance of each rank, 0 the best, when one run of each method is drawn."""
    rng = np.random.default_rng(0)
    chances = []
    for game in zip(*methods, strict=True):
        drawn = np.stack([rng.choice(runs, draws) for runs in game], axis=1)
        by_rank = np.lexsort((rng.random(drawn.shape), -drawn))  # [draw, rank]; ties fall at random
        chances.append(np.stack([np.bincount(holder, minlength=len(methods)) for holder in by_rank.T], axis=1) / draws)
    return np.stack(chances)


def _estimate(statistic: Callable[[Scores], np.ndarray], scores: Scores, resamples: int) -> list[Estimate]:
    """`statistic` maps arrays [..., seeds] to [K, ...]. A game with one seed has no known spread, so no interval."""
    values = statistic(scores)
    if min(map(len, scores)) < 2:
        return [Estimate(float(value)) for value in values]
    low, high = bootstrap(
        scores,
        lambda *games, axis: statistic(games),  # SciPy puts the seeds on the last axis
        n_resamples=resamples,
        batch=250,
        vectorized=True,
        paired=False,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return [Estimate(*map(float, estimate)) for estimate in zip(values, low, high, strict=True)]
