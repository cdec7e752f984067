"""The searches for a threshold, on thresholds that are known."""

import math
from itertools import repeat

import pytest

from fleetfit.planning.bisect import fewest_passing, first_true, highest_passing_load
from fleetfit.simulation.simulator import Trial


@pytest.mark.parametrize("from_top", [False, True])
def test_first_true_finds_every_threshold(from_top):
    for threshold in range(1, 43):
        expected = max(threshold, 3) if threshold <= 40 else None
        assert first_true(threshold.__le__, 3, 40, from_top=from_top) == expected


def test_a_lucky_pass_below_a_close_miss_is_found():
    shares = {1: 9.0, 2: 5.0, 3: 0.99, 4: 1.05}

    def trial_at(count):
        share = shares.get(count, 0.5)
        return Trial("pass" if share <= 1 else "fail", share)

    assert fewest_passing(trial_at, 1, 20, from_top=True) == 3


def search(threshold, low, high, **options):
    """Return the ends of a search to within 2%, and the loads that it tried."""
    tried = []

    def passes(load):
        tried.append(load)
        return load <= threshold

    ends = highest_passing_load(passes, low, high, lambda low, high: high <= 1.02 * low, steps=repeat(2), **options)
    return ends, tried


@pytest.mark.parametrize("geometric", [False, True])
@pytest.mark.parametrize("threshold", [0.03, 0.9, 7, 1234.5])
def test_the_highest_load_is_bracketed_from_any_guess(threshold, geometric):
    (low, high), tried = search(threshold, 0, math.inf, guess=5, geometric=geometric)
    assert low <= threshold < high <= 1.02 * low
    assert (tried[0], len(set(tried))) == (5, len(tried))


def test_whole_loads_end_one_apart():
    assert search(7.5, 1, math.inf, whole=True) == ((7, 8), [2, 4, 8, 6, 7])


def test_no_load_is_tried_beyond_the_bounds_or_the_trials_allowed():
    assert search(100, 1, math.inf, between=(0, 5)) == ((5, math.inf), [2, 4, 5])
    assert search(0, 0, 8, between=(3, 9), geometric=True) == ((0, 3), [4, 3])
    assert search(0, 0, 8, max_trials=2) == ((0, 2), [4, 2])
