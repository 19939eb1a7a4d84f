from dataclasses import replace
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from benchfleet.errors import BadInput
from benchfleet.stats.history.changes import find_changes, not_yet_alerted
from benchfleet.stats.trials import LeftOut, count_left_out
from benchmarks.change_detection import alert_nights, benchfleet, rates_pct
from benchmarks.simulation import FIRST_NIGHT, as_results, fleet, noise, stepped, with_failures


@pytest.fixture
def generator():
    return np.random.default_rng(11)


@pytest.fixture
def slower(generator):
    return as_results(stepped(noise(generator, 1), 40, 10))


def nights_of(results):
    return (results["started_at"] - FIRST_NIGHT).dt.days


def test_a_step_has_its_night_size_and_direction(slower):
    time, throughput = find_changes(slower.assign(throughput=slower["duration_s"]))
    assert (time.first_at, time.scope, time.peers) == (FIRST_NIGHT + timedelta(days=40), "host", 0)
    assert time.change_pct == pytest.approx(10, abs=1)
    assert (time.worse, throughput.worse) == (True, False)


@pytest.mark.parametrize(("correlation", "placed_pct", "false_pct"), [(0.0, 94, 0.5), (0.5, 83, 1.5)])
def test_small_steps_are_placed_with_few_false_alerts(correlation, placed_pct, false_pct):
    rates = rates_pct(benchfleet, seed=11, count=400, correlation=correlation)
    assert rates["3% step placed"] >= placed_pct
    assert rates["unchanged, any alert"] <= false_pct
    assert rates["three 5% steps, all placed"] >= 90
    assert rates["5% undone after a week"] >= 85


def test_a_step_alerts_once_by_its_third_night_and_a_huge_one_on_its_first(generator):
    values = noise(generator, 10, nights=30)
    assert all(nights in ([20], [21], [22]) for nights in alert_nights(as_results(stepped(values, 20, 10))))
    assert alert_nights(as_results(stepped(values, 20, 100))) == [[20]] * 10


def test_a_step_that_barely_stands_out_is_listed_but_alerts_only_when_more_nights_confirm_it():
    results = as_results(stepped(1 + 0.01 * (-1) ** np.arange(90)[None, :, None], 15, 3))
    early, late = find_changes(results[nights_of(results) < 30]), find_changes(results)
    assert (len(early), not_yet_alerted(early, []), len(not_yet_alerted(late, []))) == (1, [], 1)


def test_unchanged_histories_that_are_analysed_every_night_stay_silent(generator):
    results = with_failures(as_results(noise(generator, 40, nights=40)), generator, 0.02)
    assert not any(alert_nights(results))


@pytest.mark.parametrize("trials", [1, 3])
@pytest.mark.parametrize("nights", [1, 2])
def test_the_latest_nights_far_outside_the_noise_are_a_provisional_change(generator, trials, nights):
    results = as_results(stepped(noise(generator, 1, nights=10 + nights, trials=trials), 10, 100))
    (change,) = find_changes(results)
    assert (change.provisional, change.worse, change.nights_after) == (True, True, nights)
    assert (change.first_at, change.change_pct) == (
        FIRST_NIGHT + timedelta(days=10),
        pytest.approx(100, abs=9),
    )


@pytest.mark.parametrize("last_night", [[1.25], [1.25, 1.25, 1], [3, 1, 1]])
def test_stray_trials_on_the_latest_night_are_no_provisional_change(last_night):
    values = np.ones((1, 30, len(last_night)))
    values[0, -1] = last_night
    assert find_changes(as_results(values)) == []


def test_a_spike_like_many_before_it_is_no_provisional_change_but_a_second_one_is():
    common, second = np.ones((2, 1, 40, 3))
    common[:, 4::5], second[:, [20, 39]] = 2, 2
    assert find_changes(as_results(common)) == []
    assert [change.provisional for change in find_changes(as_results(second))] == [True]


def test_a_provisional_change_of_the_fleet_alerts_once(generator):
    changes = find_changes(as_results(stepped(fleet(generator, 5), 89, 100), hosts=5))
    assert [(change.scope, change.provisional) for change in changes] == [("fleet", True)] * 5
    assert len(not_yet_alerted(changes, [])) == 1


def test_unstable_nights_have_no_level():
    values = np.ones((1, 20, 6))
    values[:, 14:] = [3, 3, 3, 3, 1, 1]
    assert find_changes(as_results(values)) == []


@pytest.mark.parametrize(
    ("failures", "rises"),
    [
        ([0] * 10 + [4] * 5, [(10, 0, 40, False)]),
        ([0] * 10 + [4], [(10, 0, 40, True)]),
        ([0] * 10 + [10, 0], []),
        ([0] * 5 + [10] * 5 + [0] * 5 + [10], [(15, 0, 100, True)]),
        ([0] * 10 + [3] * 10 + [10] * 3, [(10, 0, 30, False), (20, 30, 100, False)]),
        ([0] * 10 + [3] * 10 + [10] * 3 + [0] * 3, []),
        ([4] * 15, []),
        ([0] * 10 + [1], []),
    ],
)
def test_failures_that_rise_are_a_change_until_they_go(failures, rises):
    failed = np.arange(10) < np.array(failures)[:, None]
    results = as_results(np.ones((1, *failed.shape)))
    results["status"] = np.where(failed.ravel(), "out_of_memory", "succeeded")
    found = [
        ((row.first_at - FIRST_NIGHT).days, round(row.before), round(row.after), row.provisional)
        for row in find_changes(results)
        if row.metric == "failed_pct" and row.worse
    ]
    assert found == rises


def test_cancelled_trials_are_no_failures_but_missing_the_target_is_a_change():
    results = as_results(np.ones((1, 15, 3)))
    late = nights_of(results) >= 10
    assert find_changes(results.assign(status=np.where(late, "cancelled", "succeeded"))) == []
    assert [(row.metric, row.after) for row in find_changes(results.assign(converged=~late))] == [
        ("missed_target_pct", 100)
    ]


@pytest.mark.parametrize("trials", [1, 3])
@pytest.mark.parametrize("nights", [[0], [45], [88], [45, 46], [87, 88]])
def test_spikes_are_not_changes(generator, trials, nights):
    values = noise(generator, 1, trials=trials)
    values[:, nights] *= 3
    assert find_changes(as_results(values)) == []


def test_common_spikes_that_fall_in_a_row_are_not_a_change(generator):
    values = noise(generator, 1, trials=1)
    values[:, [*range(3, 90, 9), 43, 44, 45]] *= 2
    assert find_changes(as_results(values)) == []


def test_a_stray_among_two_trials_does_not_move_its_night(generator):
    assert sum(map(bool, benchfleet(noise(generator, 400, trials=2)))) <= 2


def test_values_without_noise():
    assert benchfleet(np.ones((1, 20, 1))) == [[]]
    assert benchfleet(stepped(np.ones((1, 20, 1)), 8, 5)) == [[8]]


@pytest.mark.parametrize("nights", range(7))
def test_short_histories_have_no_changes(generator, nights):
    assert find_changes(as_results(noise(generator, 2, nights=nights))) == []


def test_row_order_does_not_matter(generator):
    results = as_results(stepped(fleet(generator, 5), 40, 5), hosts=5)
    assert find_changes(results.sample(frac=1, random_state=1)) == find_changes(results) != []


def test_an_import_has_nights_even_across_midnight(slower):
    started_at = slower["started_at"] - timedelta(hours=2, minutes=5)
    (change,) = find_changes(slower.assign(campaign_id="file", host=None, started_at=started_at.astype(str)))
    assert (change.host, change.nights_before, change.nights_after) == (None, 40, 50)


@pytest.mark.parametrize(
    ("column", "value", "counts"),
    [
        ("verdict", "suspect", (0, 0, 30)),
        ("verdict", "rejected", (0, 30, 0)),
        ("status", "failed", (30, 0, 0)),
    ],
)
def test_untrusted_trials_are_left_out_and_counted(slower, column, value, counts):
    late = nights_of(slower) >= 80
    slower.loc[late, "duration_s"] *= 2
    slower[column] = np.where(late, value, None)
    assert [row.trials_left_out for row in find_changes(slower) if row.metric == "duration_s"] == [30]
    assert count_left_out(slower) == LeftOut(*counts)


def test_another_unit_is_not_a_change(slower):
    units = np.where(nights_of(slower) < 40, "images/s", "batches/s")
    assert (
        find_changes(slower.assign(throughput=slower["duration_s"], throughput_unit=units), ["throughput"])
        == []
    )


def test_it_names_what_changed_near_the_step(slower):
    nights = nights_of(slower)
    slower["driver_version"] = np.where(nights < 41, "550", "580")
    slower["commits"] = np.where(nights < 40, '{"a": "1", "b": "1"}', '{"a": "1", "b": "2"}')
    slower["gpu_power_limit_w"] = np.where(nights < 40, 700.0, 350.0)
    slower["kernel"] = np.where(nights < 70, "6.1", "6.8")
    slower["image_digest"] = np.where(nights < 40, None, "sha256:1")
    (change,) = find_changes(slower)
    assert list(map(str, change.environment_changes)) == [
        "commits.b: 1 -> 2",
        "gpu_power_limit_w: 700 -> 350",
        "driver_version: 550 -> 580",
    ]


def test_a_change_of_the_fleet_alerts_once(generator):
    changes = find_changes(as_results(stepped(fleet(generator, 10), 40, 5), hosts=10))
    assert [change.scope for change in changes] == ["fleet"] * 10
    (first,) = not_yet_alerted(changes, [])
    assert not_yet_alerted(changes, [first.mark]) == []


def test_one_of_two_hosts_is_not_the_fleet(generator):
    (change,) = find_changes(as_results(stepped(fleet(generator, 2), np.array([40, 90]), 8), hosts=2))
    assert (change.host, change.scope, change.peers, change.peers_moved) == ("host-0", "host", 1, 0)


def test_accepting_covers_a_shifted_night_and_no_other_change(generator):
    results = as_results(stepped(stepped(noise(generator, 1), 40, 10), 48, 10))
    mark = find_changes(results)[0].mark
    changes = find_changes(results, accepted=[replace(mark, first_at=mark.first_at + timedelta(days=2))])
    assert [change.accepted for change in changes] == [True, False]
    assert not_yet_alerted(changes, []) == changes[1:]
    for other in (replace(mark, change_pct=2), replace(mark, change_pct=-10), replace(mark, host="other")):
        assert not any(change.accepted for change in find_changes(results, accepted=[other]))


def test_bad_input(slower):
    with pytest.raises(BadInput, match="not a metric"):
        find_changes(slower, ["speed"])
    with pytest.raises(BadInput, match="started_at"):
        find_changes(slower.drop(columns="started_at"))
    assert find_changes(pd.DataFrame()) == []


def test_a_history_has_the_same_changes_alone_as_among_others_of_any_length(generator):
    values = stepped(stepped(noise(generator, 24, nights=40), 4, 12), 20, -8)
    values[generator.random(values.shape[:2]) < 0.15] *= 1.3
    results = as_results(values)
    lengths = np.array([1, 2, 3, 4, 5, 6, 7, 9, 12, 25, 40, 40] * 2)[results["job"].astype(int)]
    results = results[(nights_of(results) < lengths) & (generator.random(len(results)) < 0.7)]

    together = sorted(find_changes(results), key=lambda change: change.job)
    assert together == [change for _, own in results.groupby("job") for change in find_changes(own)]
    assert len({change.job for change in together}) > 3
