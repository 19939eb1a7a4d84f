import math

import numpy as np
import pytest

from benchfleet.stats.sequential.bisection import search
from benchmarks.bisection import bisect, measuring, simulate


def found_in(steps_pct, noise_pct=0.3, broken=(), commits=32, seed=0):
    return bisect(measuring(np.random.default_rng(seed), steps_pct, noise_pct), broken, commits)[0]


def test_it_finds_a_small_step_where_plain_bisection_often_errs():
    ours, plain = (simulate(method, 1, 20, 1) for method in ("bisect", "plain, 1 a commit"))
    assert ours["right %"] >= 95 > plain["right %"]
    assert ours["mean trials"] <= 25


@pytest.mark.parametrize(("commit", "pct"), [(1, 5), (32, -5), (13, 900)])
def test_a_step_at_either_end_or_of_any_size_is_found_and_sized(commit, pct):
    found = found_in({commit: pct})
    [step] = found.steps
    assert (found.ending, step.first, step.last) == ("found", commit, commit)
    assert step.size == pytest.approx(math.log1p(pct / 100), abs=0.01)
    assert found.probabilities[commit] == max(found.probabilities) >= 0.97


def test_it_says_when_there_are_two_steps_or_none():
    two = found_in({7: 6, 25: 4})
    assert (two.ending, [step.last for step in two.steps]) == ("two_steps", [7, 25])
    assert found_in({}).ending == "no_step"


def test_commits_that_fail_are_skipped_and_share_the_blame_only_beside_the_step():
    assert [(step.first, step.last) for step in found_in({20: 5}, broken={16, 17, 24}).steps] == [(20, 20)]
    hidden = found_in({17: 5}, broken={16, 17})
    assert [(step.first, step.last) for step in hidden.steps] == [(16, 18)]
    assert hidden.probabilities[16:19] == pytest.approx([1 / 3] * 3, abs=0.02)
    assert found_in({20: 5}, broken={32}).ending == "end_fails"


def test_one_stray_as_large_as_the_step_does_not_frame_its_commit():
    values = {0: [0.0, 0.0], 2: [0.0, 0.0], 3: [0.22], 8: [0.22, 0.22]}
    assert search(9, values, {}).next_commit == 3
    values[3] += [0.0, 0.0]
    assert search(9, values, {}).next_commit > 3
