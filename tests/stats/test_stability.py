import random

import pytest

from benchfleet.stats.nights import is_unstable


@pytest.mark.parametrize(
    "durations_s",
    [
        [410, 405, 398, 120, 31, 30, 30, 31, 30, 30],
        [100, 130, 101, 131, 99, 129],
        [100, 100, 130, 130],
        [100, 103, 106, 109, 112, 115, 118, 121, 124, 127],
        [130, 115, 100],
        [100, 104, 108, 112, 900, 120, 124, 128],
    ],
)
def test_drift_and_groups_are_unstable(durations_s):
    assert is_unstable(durations_s)


@pytest.mark.parametrize(
    "durations_s",
    [[], [100], [100, 300], [100] * 5, [100] * 5 + [112] * 5, [100, 102, 104, 106, 108, 110]],
)
def test_small_moves_and_too_few_trials_are_stable(durations_s):
    assert not is_unstable(durations_s)


@pytest.mark.parametrize("count", [3, 4, 5, 10])
@pytest.mark.parametrize("spike_s", [10, 130, 1000])
def test_a_lone_spike_anywhere_is_stable(count, spike_s):
    for position in range(count):
        durations_s = [100 + index % 3 for index in range(count)]
        durations_s[position] = spike_s
        assert not is_unstable(durations_s)


def test_wide_noise_is_one_group():
    generator = random.Random(0)
    assert not is_unstable([generator.gauss(100, 8) for _ in range(200)])


def test_the_threshold_is_a_setting():
    assert is_unstable([100] * 5 + [112] * 5, threshold_pct=10)
