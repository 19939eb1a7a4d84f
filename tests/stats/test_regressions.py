"""The one rule for whether a regression is open, and the gates that read it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from benchfleet.stats.history.changes import find_changes, find_suspects, not_yet_alerted
from benchfleet.stats.history.gate import judge_changes, judge_hosts
from benchfleet.stats.history.histories import Histories
from benchfleet.stats.history.sick_hosts import find_sick_hosts
from benchfleet.stats.trials import prepare_trials
from benchmarks.simulation import as_results, noise, stepped


def nights(*hosts, metric="duration_s"):
    """Each host has a list of nightly levels around 100, of three trials with slight noise."""
    levels = np.array(hosts, float)[:, :, None] / 100
    values = levels * np.random.default_rng(0).normal(1, 0.002, (*levels.shape[:2], 3))
    return as_results(values, len(hosts)).rename(columns={"duration_s": metric})


def lasting(*levels):
    return np.repeat(levels, 8).tolist()


def states(changes):
    return [(row.state, row.standing_pct and round(row.standing_pct)) for row in changes]


def failing(results, metrics=(), accepted=(), threshold_pct=5):
    _, verdicts = judge_changes(results, metrics, accepted, threshold_pct=threshold_pct)
    return [round(change.standing_pct) for verdict in verdicts for change in verdict.regressions]


NO_REGRESSION = (None, None)
HISTORIES = {
    "partly fixed": (lasting(100, 130, 114.4), [("open", 14), NO_REGRESSION], [14]),
    "mostly fixed": (lasting(100, 130, 103), [("open", 3), NO_REGRESSION], []),
    "fixed": (lasting(100, 120, 100.4), [("undone", 0), NO_REGRESSION], []),
    "more than fixed": (lasting(100, 120, 90), [("undone", -10), NO_REGRESSION], []),
    "fixed in two steps": (lasting(100, 120, 110, 100), [("undone", 0), NO_REGRESSION, NO_REGRESSION], []),
    "back again": (lasting(100, 120, 100, 120), [("undone", 20), NO_REGRESSION, ("open", 20)], [20]),
    "one good night": ([*lasting(100, 120), 100], [("open", 20), NO_REGRESSION], [20]),
    "small steps": (lasting(100, 103, 106), [("open", 6), ("open", 3)], [6]),
    "the second is fixed": (lasting(100, 110, 130, 110), [("open", 10), ("undone", 0), NO_REGRESSION], [10]),
    "still getting worse": ([*lasting(100, 100), 108, 130], [("open", 30)], [30]),
}


@pytest.mark.parametrize(("levels", "expected", "failures"), HISTORIES.values(), ids=HISTORIES)
def test_a_regression_is_open_until_a_lasting_level_is_back(levels, expected, failures):
    assert states(find_changes(nights(levels))) == expected
    assert failing(nights(levels)) == failures


def test_a_fall_in_throughput_stands_below_its_baseline():
    results = nights(lasting(100, 70, 80), metric="throughput")
    assert states(find_changes(results)) == [("open", -20), NO_REGRESSION]
    assert (failing(results), failing(results, threshold_pct=21)) == ([-20], [])


def test_a_return_within_ordinary_noise_undoes_a_regression():
    values = stepped(stepped(noise(np.random.default_rng(5), 200), 30, 20), 60, 100 / 1.2 - 100)
    changes = find_changes(as_results(values))
    assert [row.state for row in changes if row.change_pct > 10].count("undone") >= 198


def test_an_undone_regression_does_not_alert():
    fresh = not_yet_alerted(find_changes(nights(lasting(100, 120, 100))), [])
    assert [row.worse for row in fresh] == [False]


def test_an_acceptance_covers_the_earlier_regressions_and_no_later_one():
    results = nights(lasting(100, 110, 121, 125))
    accepted = [find_changes(results)[1].mark]
    changes = find_changes(results, accepted=accepted)
    assert states(changes) == [("accepted", 25), ("accepted", 14), ("open", 3)]
    assert not_yet_alerted(changes, []) == changes[2:]
    assert failing(results, accepted=accepted) == []


@pytest.mark.parametrize(
    ("later", "state"),
    [([112] * 6, "accepted"), ([120] * 9, "open"), ([120] * 9 + [110] * 6, "accepted")],
)
def test_an_accepted_regression_that_outgrows_its_accepted_level_is_open_again(later, state):
    [first_night] = find_changes(nights([100] * 20 + [110]))
    change = find_changes(nights([100] * 20 + [110, *later]), accepted=[first_night.mark])[0]
    assert (change.accepted, change.state, change.stands_past(5)) == (True, state, state == "open")
    assert change.baseline == approx(100 if later[0] == 112 else 110, abs=0.5)


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        (lasting(100, 80), [("open", -20)]),
        (lasting(100, 120, 80), [("open", -20), NO_REGRESSION]),
        (lasting(100, 120, 130, 100), [("undone", 0), NO_REGRESSION, NO_REGRESSION]),
        (lasting(100, 120, 100, 70), [("undone", -30), NO_REGRESSION, ("open", -30)]),
    ],
)
def test_a_metric_with_no_direction_is_open_while_it_is_away(levels, expected):
    assert states(find_changes(nights(levels, metric="samples"), ["samples"])) == expected


def test_a_rise_in_failures_is_open_past_any_threshold_until_it_is_accepted():
    results = nights([100] * 20)
    results["status"] = np.where((results.index >= 36) & (results.index % 3 > 0), "failed", "succeeded")
    [rise] = find_changes(results)
    assert (rise.state, failing(results, threshold_pct=500)) == ("open", [67])
    assert states(find_changes(results, accepted=[rise.mark])) == [("accepted", 67)]


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from([80, 100, 103, 107, 130]), st.integers(1, 9)), min_size=1, max_size=5),
    st.sampled_from([2, 5, 20]),
    st.integers(0, 5),
)
def test_the_gate_fails_exactly_on_the_open_changes_past_its_threshold(segments, threshold_pct, to_accept):
    results = nights([100] * 8 + [level for level, count in segments for _ in range(count)])
    accepted = [change.mark for change in find_changes(results)[to_accept:][:1]]
    changes, [verdict] = judge_changes(results, (), accepted, threshold_pct=threshold_pct)
    assert changes == find_changes(results, (), accepted)
    assert verdict.regressions == [
        change for change in changes if change.state == "open" and change.standing_pct > threshold_pct
    ]
    if segments[-1][0] > 100 + threshold_pct + 1 and not accepted:
        assert verdict.regressions or verdict.unjudged


def stopped(*hosts):
    """The probe stopped these trials, which have no throughput. Their length and energy tell nothing."""
    results = nights(*hosts, metric="step_time_p50_s")
    lengths_s = np.random.default_rng(1).uniform(10, 90, len(results))
    return results.assign(
        stopped_when_measured=True,
        duration_s=lengths_s,
        gpu_energy_j=300 * lengths_s,
        gpu_energy_per_step_j=3 * results["step_time_p50_s"],
        gpu_temp_max_c=60,
    )


def test_a_host_whose_stopped_trials_slow_is_sick():
    sick, verdicts = judge_hosts(stopped(lasting(100, 130), lasting(100, 100), lasting(104, 104)))
    assert [(row.host, row.symptom, row.metric, round(row.change_pct)) for row in sick] == [
        ("host-0", "hungrier", "gpu_energy_per_step_j", 30),
        ("host-0", "slower", "step_time_p50_s", 30),
    ]
    assert [verdict.unjudged for verdict in verdicts] == [None] * 3


def test_a_host_whose_stopped_trials_have_just_slowed_does_not_pass():
    sick, (slowed, healthy) = judge_hosts(stopped([100] * 15 + [130], [100] * 16))
    assert (sick, healthy.unjudged) == ([], None)
    assert "has just got worse" in slowed.unjudged


def test_a_total_that_was_named_for_stopped_trials_is_unjudged_for_the_true_reason():
    _, [verdict] = judge_changes(stopped([100] * 8), ["duration_s"], threshold_pct=5)
    assert "stopped when measured" in verdict.unjudged and "step_time_p50_s" in verdict.unjudged


def test_a_job_that_runs_to_its_end_is_not_judged_per_step_for_being_read_beside_a_stopped_one():
    whole = nights(lasting(100, 130), metric="step_time_p50_s").assign(duration_s=9, job="1", case_id="1")
    changes = find_changes(pd.concat([stopped(lasting(100, 120)), whole]))
    assert {(row.job, row.metric) for row in changes} == {
        ("0", "step_time_p50_s"),
        ("0", "gpu_energy_per_step_j"),
    }


def test_new_cards_have_no_past_that_could_show_sickness():
    results = nights(*[[100] * 12] * 3)
    results["gpu_uuids"] = np.where((results.index >= 27) & (results.index < 36), "new", results["host"])
    unjudged = {verdict.host: verdict.unjudged for verdict in judge_hosts(results)[1] if verdict.unjudged}
    assert unjudged == {"host-0": "fewer than 6 nights have a usable duration_s"}


def test_shared_histories_give_the_answers_of_separate_ones():
    results = nights(lasting(100, 130), lasting(100, 100)).assign(gpu_uuids=lambda rows: rows["host"])
    results.loc[:1, ["status", "gpu_uuids"]] = "failed", None
    histories = Histories(results)
    assert find_changes(histories) == find_changes(results) != []
    assert find_sick_hosts(histories) == find_sick_hosts(results) != []


@pytest.mark.parametrize(("latest", "expected"), [([100], []), ([97], []), ([104], [False]), ([130], [True])])
def test_a_worse_night_is_rerun_against_the_last_good_one(latest, expected):
    trials = prepare_trials(nights([100] * 10 + latest))
    suspects = find_suspects(trials, "night-10", ["duration_s"], 2)
    assert [(one.is_plain, one.good_row, one.bad_row) for one in suspects] == [(p, 29, 32) for p in expected]
