"""The statistics of Agarwal et al. 2021. Scores are a list of seeds for each game, and games weigh alike."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

Scores = Sequence[Sequence[float]]
METRICS = {"mean": "Mean", "median": "Median", "iqm": "IQM", "optimality_gap": "Optimality gap"}


def estimate(statistic: Callable[[list], np.ndarray], scores: Scores, resamples: int) -> pd.DataFrame:
    """`statistic` takes each seed's share of each resample, [resamples, seeds] for each game, so it sorts
    and compares the scores only once. A game with one seed leaves no 95% interval."""

    def shares(draws: np.ndarray) -> np.ndarray:
        cells = draws.astype(int) + draws.shape[1] * np.arange(len(draws))[:, None]
        return np.bincount(cells.ravel(), minlength=cells.size).reshape(cells.shape) / draws.shape[1]

    seeds = [np.arange(len(game)) for game in scores]
    found = pd.DataFrame({"value": statistic([shares(game[None]) for game in seeds])[:, 0]})
    if min(map(len, scores)) > 1:
        options = {"n_resamples": resamples, "batch": 250, "method": "percentile", "rng": 0}
        result = bootstrap(seeds, lambda *draws, axis: statistic(list(map(shares, draws))), **options)
        found["low"], found["high"] = result.confidence_interval
    return found.reindex(columns=["value", "low", "high"]).round(12)


def aggregates(scores: Scores, raw: bool = False) -> pd.DataFrame:
    """The METRICS. `raw` returns are of one game: the median is over its seeds, and there is no optimum."""
    runs = np.concatenate(scores)
    order = runs.argsort()
    cut = len(runs) // 4 / len(runs)  # as scipy.stats.trim_mean

    def statistic(games: list[np.ndarray]) -> np.ndarray:
        means = [share @ game for share, game in zip(games, scores, strict=True)]
        weights = np.hstack(games) / len(games)
        below = weights[:, order].cumsum(1)
        iqm = np.diff(below.clip(cut, 1 - cut), prepend=cut) @ runs[order] / (1 - 2 * cut)
        middle = [runs[order][(below > half).argmax(1)] for half in (0.499999, 0.500001)] if raw else means
        return np.stack([weights @ runs, np.median(middle, 0), iqm, weights @ np.maximum(1 - runs, 0)])

    return estimate(statistic, scores, 10_000).set_axis(list(METRICS)).head(3 if raw else 4)


def performance_profile(scores: Scores) -> pd.DataFrame:
    """The fraction of runs above each score. Up to 201 runs, every step of it is there."""
    runs = np.concatenate(scores)
    steps = np.unique(np.quantile(runs, np.linspace(0, 1, 201), method="nearest"))
    thresholds = np.sort([*np.nextafter(steps, -np.inf), *steps])
    above = np.less.outer(thresholds, runs) / len(scores)
    return estimate(lambda games: above @ np.hstack(games).T, scores, 2_000).set_axis(thresholds)


def improvement(x: Scores, y: Scores) -> pd.DataFrame:
    """The chance that a run of x beats a run of y on a random game. A tie counts as half."""
    wins = [(1 + np.sign(np.subtract.outer(a, b))) / 2 for a, b in zip(x, y, strict=True)]

    def statistic(games: list[np.ndarray]) -> np.ndarray:
        chances = [(games[i] @ win * games[len(x) + i]).sum(1) for i, win in enumerate(wins)]
        return np.mean(chances, axis=0, keepdims=True)

    return estimate(statistic, [*x, *y], 2_000).set_axis(["Probability of improvement"])


def ranks(game: pd.Series, draws: int = 50_000) -> pd.DataFrame:
    """By rank and row: the chance of that rank when one run of each row is drawn. Ties fall at random."""
    rng = np.random.default_rng(0)
    places = game.explode().astype(float).rank(method="dense")
    drawn = pd.DataFrame({row: rng.choice(places[[row]], draws) + rng.random(draws) for row in game.index})
    return drawn.rank(axis=1, ascending=False).astype(int).apply(pd.Series.value_counts).fillna(0) / draws
