"""Which figures a trial is judged on, and what a night's trials add up to."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

from benchfleet.schema.metrics import METRICS, SPEED_AND_ENERGY
from benchfleet.stats.trials import (
    prepare_trials,
    stand_ins,
    summarise_nights,
    why_not_judged,
    with_default_metrics,
    with_nights,
)
from benchmarks.simulation import as_results

SPLIT = [3, 3, 3, 1, 1, 1]


def one_night(values, **columns):
    return as_results(np.array(values, float)[None, None, :] / 100).assign(**columns)


def summary(results, name="duration_s"):
    return summarise_nights(with_nights(results, 20), [METRICS[name]]).iloc[0]


def test_a_stopped_trial_loses_its_totals_and_keeps_the_reason():
    flags = pd.array([True, False, None], "boolean")
    results = one_night([9, 9, 9], stopped_when_measured=flags, cost_usd=2.0, step_time_p50_s=0.1)
    trials = prepare_trials(results)
    assert trials[["duration_s", "cost_usd"]].isna().sum(axis=1).tolist() == [2, 0, 0]
    assert trials["step_time_p50_s"].tolist() == [0.1] * 3
    assert [why_not_judged("cost_usd", flag) for flag in trials["stopped_when_measured"]] == [
        "was stopped when measured, so it has no totals; compare cost_per_step_usd",
        None,
        None,
    ]
    assert why_not_judged("throughput", True) is None
    assert results["duration_s"].notna().all()


@pytest.mark.parametrize(
    ("stopped", "durations_s", "step_times_s", "unstable"),
    [
        (True, [1] * 6, SPLIT, True),
        (True, SPLIT, [1] * 6, False),
        ([True, False] * 3, [1] * 6, SPLIT, True),
        (False, [1] * 6, SPLIT, False),
        (False, SPLIT, [1] * 6, True),
    ],
)
def test_stability_is_of_the_time_that_is_judged(stopped, durations_s, step_times_s, unstable):
    results = one_night(durations_s, stopped_when_measured=stopped, step_time_p50_s=step_times_s)
    assert summary(results)["unstable"] == unstable


def test_only_histories_with_stopped_trials_or_a_declaration_are_judged_per_step():
    results = as_results(np.ones((3, 2, 1))).assign(step_time_p50_s=0.1)
    results["stopped_when_measured"] = (results["job"] == "0") & (results["campaign_id"] == "night-1")
    results["step_time_p50_s:watched"] = results["job"] == "2"
    trials, names = with_default_metrics(prepare_trials(results), SPEED_AND_ENERGY)
    assert names == [*SPEED_AND_ENERGY, "step_time_p50_s"]
    assert trials.groupby("job")["step_time_p50_s"].count().tolist() == [2, 0, 2]
    assert stand_ins(trials[trials["job"] != "0"], SPEED_AND_ENERGY) == []


def test_a_night_is_summed_up_from_its_usable_trials():
    values = [100, 104, 97, 102]
    night = summary(one_night([900, *values, 900], verdict=["suspect", *["trusted"] * 4, "rejected"]))
    counts = night[["row", "trials", "usable", "trusted", "suspect", "rejected", "duration_s trials"]]
    assert counts.tolist() == [1, 6, 4, 4, 1, 1, 4]
    figures = night[["duration_s", *(f"duration_s {name}" for name in ("median", "min", "max", "stdev"))]]
    assert figures.tolist() == approx([100.75, 101, 97, 104, np.std(values, ddof=1)])
    interval = stats.ttest_1samp(values, 0).confidence_interval()
    assert night["duration_s margin"] == approx((interval.high - interval.low) / 2)


def test_what_too_few_trials_cannot_give_is_missing():
    one, none = summary(one_night([5])), summary(one_night([5], verdict="suspect"))
    assert (one["duration_s"], none["duration_s trials"], none["unstable"]) == (5, 0, False)
    assert one[["duration_s stdev", "duration_s margin"]].isna().all()
    assert none.filter(regex="duration_s(?! trials)").isna().all()
    assert summarise_nights(with_nights(one_night([5])[:0], 20), [METRICS["duration_s"]]).empty


def test_an_unstable_node_is_left_out_of_the_mean_but_not_of_the_range():
    night = summary(one_night([*SPLIT, 2, 2], nodes=["a"] * 6 + ["b"] * 2))
    assert night[["unstable", "duration_s", "duration_s trials", "duration_s max"]].tolist() == [
        False,
        2,
        2,
        3,
    ]


def test_a_night_of_mixed_units_has_no_figures():
    results = one_night([1, 1, 1], throughput=[None, 5, 7], throughput_unit=["c/s", "a/s", "b/s"])
    mixed, alike = summary(results, "throughput"), summary(results[:2], "throughput")
    assert mixed["throughput mixed"] and mixed[["throughput", "throughput max"]].isna().all()
    assert alike[["throughput", "throughput_unit", "throughput mixed"]].tolist() == [5, "a/s", False]


@pytest.mark.filterwarnings("error")
def test_many_metrics_of_a_job_s_own_are_prepared_without_a_warning():
    own_metrics = pd.DataFrame(1.0, range(3), [f"metrics.m{number}" for number in range(150)])
    trials = prepare_trials(pd.concat([one_night([1, 1, 1]), own_metrics], axis=1))
    assert trials.assign(side="a").filter(like="metrics.").shape == (3, 150)


@pytest.mark.parametrize(("source", "expected"), [("csv", [0, 0, 1, 1, 2, 2]), ("benchfleet", [0] * 6)])
def test_only_an_imported_campaign_has_several_nights(source, expected):
    starts = [
        "2026-01-01 01:00",
        "2026-01-01 23:00",
        "2026-01-02 22:00",
        "2026-01-03 03:00",
        "2026-01-04 00:00",
    ]
    trials = with_nights(one_night([1] * 6, started_at=[*starts, None], source=source), 20)
    assert trials["night"].tolist() == trials["night_of_campaign"].tolist() == expected
