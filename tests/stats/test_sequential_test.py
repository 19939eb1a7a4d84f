import math

import numpy as np
import pytest

from benchfleet.stats.sequential.sequential_test import FEWEST_PAIRS, estimate, side_of
from benchmarks.ab import sequential, simulate


def test_it_passes_no_change_and_fails_a_slowdown_in_few_trials():
    unchanged, slower = (simulate(sequential, 1, 400, 1, change_pct) for change_pct in (0, 5))
    assert unchanged["passed"] >= 98 and unchanged["median trials"] <= 18
    assert slower["worse"] >= 99 and slower["median trials"] <= 12


@pytest.mark.parametrize("noise_pct", [1, 4])
def test_looking_after_every_pair_errs_at_most_one_time_in_twenty(noise_pct):
    assert simulate(sequential, 2, 400, noise_pct, 2)["worse"] <= 5
    assert simulate(sequential, 3, 200, noise_pct, 2.5)["passed"] <= 5


def test_the_plainest_difference_takes_the_fewest_pairs_and_more_among_many_cases():
    assert side_of([1.0] * (FEWEST_PAIRS - 1), 0.02) is None
    assert side_of([1.0] * FEWEST_PAIRS, 0.02) == "above"
    assert side_of([1.0] * FEWEST_PAIRS, 0.02, tests=10) is None
    assert side_of([-1.0] * FEWEST_PAIRS, 0.02, tests=10) == "below"


def test_one_wild_pair_decides_nothing_and_hardly_moves_the_estimate():
    differences = [0.001, -0.002, 50.0, 0.0, 0.002]
    assert side_of(differences, 0.02) is None
    assert estimate(differences).middle == 0.001
    assert side_of(differences + [0.0] * 8, 0.02) == "below"


def test_the_bounds_hold_the_truth_and_agree_with_the_test():
    generator, held = np.random.default_rng(4), 0
    for _ in range(100):
        differences = generator.normal(0.03, 0.014, 10).tolist()
        found = estimate(differences)
        held += found.low < 0.03 < found.high
        assert (side_of(differences, math.log(1.02)) == "above") == (found.low > math.log(1.02))
    assert held >= 90
    assert estimate([0.1, 0.1]).low is None
