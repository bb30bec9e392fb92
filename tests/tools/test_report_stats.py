"""The report's statistics, against calculations that share no code with them."""

import itertools
import statistics

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu, trim_mean

from adat_rqdia.reports import stats

QUICK = settings(max_examples=15, deadline=None, derandomize=True, database=None)
SCORE = st.integers(-4, 12).map(lambda n: n / 4)  # coarse, so that ties occur
GAME = st.lists(SCORE, min_size=1, max_size=5).map(np.array)


def plain_aggregates(games) -> list[float]:
    """The definitions for equal numbers of seeds."""
    means = [statistics.fmean(game) for game in games]
    runs = [run for game in games for run in game]
    gap = 1 - statistics.fmean(min(run, 1) for run in runs)
    return [statistics.fmean(means), statistics.median(means), trim_mean(runs, 0.25), gap]


def values(games) -> list[float]:
    return list(stats.aggregates(games).value)


@QUICK
@given(
    st.integers(1, 5).flatmap(
        lambda n: st.lists(st.lists(SCORE, min_size=n, max_size=n), min_size=1, max_size=6)
    )
)
def test_aggregates_equal_their_definitions(games) -> None:
    assert values([np.array(game) for game in games]) == pytest.approx(plain_aggregates(games))


def test_a_game_with_more_seeds_weighs_no_more() -> None:
    few, many = np.array([0.1, 0.7]), np.array([0.2, 0.3, 0.5, 0.9, 1.4, 3.0])
    assert values([few, many]) == pytest.approx(plain_aggregates([np.repeat(few, 3), many]))
    assert stats.performance_profile([few, many]).value[0.7] == pytest.approx((0 + 3 / 6) / 2)


@QUICK
@given(GAME)
def test_raw_returns_have_the_median_of_their_seeds(game) -> None:
    assert stats.aggregates([game], raw=True).value["median"] == statistics.median(game)


def test_intervals_are_the_percentiles_of_every_possible_resample() -> None:
    games = [np.array([0.0, 0.3, 1.6]), np.array([0.5, 0.6, 2.0]), np.array([0.1, 0.8, 0.9])]
    resamples = np.array(list(itertools.product(*(itertools.product(game, repeat=3) for game in games))))
    means, runs = resamples.mean(2), np.sort(resamples.reshape(-1, 9))
    exact = [means.mean(1), np.median(means, 1), runs[:, 2:7].mean(1), 1 - runs.clip(max=1).mean(1)]
    for estimate, distribution in zip(stats.aggregates(games).itertuples(), exact, strict=True):
        for end, level in ((estimate.low, 0.025), (estimate.high, 0.975)):
            below, above = np.quantile(distribution, [level - 0.006, level + 0.006])
            assert below - 1e-9 <= end <= above + 1e-9


def test_seeds_are_resampled_within_each_game() -> None:
    """With runs and games swapped, the first interval opens and the second vanishes."""
    square = np.array([[0.0] * 4, [0.2] * 4, [0.6] * 4, [1.0] * 4])  # [game, seed]
    assert list(stats.aggregates(list(square)).loc["mean"]) == [0.45, 0.45, 0.45]
    _, low, high = stats.aggregates(list(square.T)).loc["mean"]
    # Games are resampled independently, so the standard error is that of 16 runs, not of 4.
    assert high - low == pytest.approx(2 * 1.96 * square.std() / 4, rel=0.1)


def test_a_game_with_one_seed_gives_no_interval() -> None:
    games = [np.array([0.2]), np.array([0.4, 0.8])]
    assert stats.aggregates(games).loc["mean"].dropna().to_dict() == {"value": 0.4}
    assert stats.improvement(games, games).iloc[0].dropna().to_dict() == {"value": 0.5}


def test_profile_counts_runs_strictly_above() -> None:
    games = [np.array([0.0, 1.0]), np.array([1.0, 2.0])]
    profile = stats.performance_profile(games)
    assert profile.loc[[0.0, 1.0, 2.0]].to_numpy().tolist() == [[0.75, 0.5, 1], [0.25, 0, 0.5], [0, 0, 0]]
    assert list(profile.value) == [1, 0.75, 0.75, 0.25, 0.25, 0]  # each step has its upper corner too


@QUICK
@given(st.lists(st.tuples(GAME, GAME), min_size=1, max_size=4))
def test_improvement_is_mann_whitneys_u(games) -> None:
    x, y = zip(*games, strict=True)
    expected = np.mean([mannwhitneyu(a, b, method="exact").statistic / (len(a) * len(b)) for a, b in games])
    assert stats.improvement(x, y).value.item() == pytest.approx(expected)


@QUICK
@given(st.lists(GAME, min_size=2, max_size=3))
def test_ranks_equal_an_enumeration_of_draws_and_tie_breaks(methods) -> None:
    counts = np.zeros((len(methods), len(methods)))
    for drawn in itertools.product(*methods):
        for order in itertools.permutations(range(len(methods))):
            for rank, method in enumerate(sorted(order, key=drawn.__getitem__, reverse=True)):
                counts[method, rank] += 1
    chances = stats.ranks(pd.Series([list(runs) for runs in methods])).sort_index().T.to_numpy()
    assert chances == pytest.approx(counts / counts.sum(0), abs=0.015)
