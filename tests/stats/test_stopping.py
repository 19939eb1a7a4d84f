import subprocess
import sys

import pytest
from scipy import stats

from benchfleet.errors import BadInput
from benchfleet.stats.sequential.stopping import decide, student_t
from benchmarks.stopping import coverage_pct


@pytest.mark.parametrize(
    ("values", "stop", "reason"),
    [
        ([], False, "below_minimum"),
        ([100, 100], False, "below_minimum"),
        ([100, 100.1, 99.9], True, "precise"),
        ([100, 110, 90], False, "not_yet_precise"),
        ([100, 110, 90, 100, 105], True, "reached_maximum"),
    ],
)
def test_it_says_why(values, stop, reason):
    decision = decide(values, minimum=2, maximum=5, target_pct=2)
    assert (decision.stop, decision.reason) == (stop, reason)


def test_the_minimum_holds_however_precise():
    assert not decide([100] * 4, minimum=5, maximum=10, target_pct=2).stop


def test_a_case_that_keeps_failing_ends():
    decision = decide([], minimum=3, maximum=5, target_pct=2, attempts=5)
    assert (decision.stop, decision.reason, decision.mean) == (True, "reached_maximum", None)


def test_a_fixed_count_gets_the_plain_interval():
    values = [100, 104, 97, 101]
    decision = decide(values, minimum=4, maximum=4, target_pct=2)
    assert (decision.low, decision.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 9, 30, 501])
def test_t_matches_scipy(freedom):
    assert student_t(0.975, freedom) == pytest.approx(stats.t.ppf(0.9875, freedom))


def test_intervals_hold_the_truth_where_stopping_early_hurts_most():
    assert 93.5 <= coverage_pct(seed=11, cases=2000, noise_pct=3, maximum=10) <= 96.5


@pytest.mark.parametrize(
    "arguments", [([1], 0, 5, 2), ([1], 6, 5, 2), ([1], 3, 5, 0), ([float("nan")], 3, 5, 2)]
)
def test_bad_input(arguments):
    with pytest.raises(BadInput):
        decide(*arguments)


@pytest.mark.parametrize(
    ("values", "precision_pct"),
    [([0, 0, 0], 0), ([-1, 0, 1], None), ([-99, -100, -101], pytest.approx(3.58, abs=0.01))],
)
def test_values_of_zero_or_less_are_precise_against_the_size_of_their_mean(values, precision_pct):
    decision = decide(values, minimum=3, maximum=9, target_pct=5)
    assert (decision.precision_pct, decision.stop) == (precision_pct, precision_pct is not None)


def test_the_rules_that_run_between_trials_import_no_numpy():
    code = "import sys; import benchfleet.stats.nights, benchfleet.stats.sequential.stopping; "
    code += "print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
