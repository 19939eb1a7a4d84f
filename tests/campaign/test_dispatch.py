from datetime import timedelta

import pytest

from benchfleet.campaign.dispatch import QUEUED_AT_ONCE, advance, needed_trials
from benchfleet.schema.outcome import HostProgress
from tests.campaign.plans import NOW, measured, planned_campaign


class ListQueue:
    def __init__(self, duration_of=lambda trial: 10.0):
        self.added, self.summaries, self._duration_of = [], {}, duration_of

    def add(self, trial):
        self.added.append(trial)

    def has_ended(self, trial):
        return self.summaries.get(trial.id, {}).get("status") == "succeeded"

    def summary(self, trial):
        return self.summaries.get(trial.id)

    def finish(self, trial):
        self.summaries[trial.id] = measured(trial, self._duration_of(trial)).model_dump(mode="json")


def run_through(campaign, queue, host="local", each_takes=timedelta()):
    progress, now = HostProgress(), NOW
    advance(campaign, host, progress, queue, now)
    while progress.waiting_for:
        assert len(progress.waiting_for) <= QUEUED_AT_ONCE
        queue.finish(campaign.trial(host, progress.waiting_for[0]))
        progress = HostProgress.model_validate_json(progress.model_dump_json())
        advance(campaign, host, progress, queue, now := now + each_takes)
    return progress


def test_every_trial_is_queued_once_in_its_order():
    campaign, queue = planned_campaign(), ListQueue()
    assert run_through(campaign, queue).ended_early is None
    assert [trial.id for trial in queue.added] == [trial.id for trial in campaign.trials("local")]


@pytest.mark.parametrize(
    "limit", [{"time_budget_s": 5 * 3600}, {"stop_at": "08:00", "timezone": "Europe/Paris"}]
)
def test_nothing_is_queued_once_the_night_is_over(limit):
    queue = ListQueue()
    progress = run_through(planned_campaign(repetitions=10, **limit), queue, each_takes=timedelta(hours=2))
    assert (len(queue.added), progress.ended_early) == (4, "The campaign's time ran out.")


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"drained": "fans"}, "drained: fans"),
        ({"hours": {"start": "20:00", "end": "01:00"}}, "20:00 to 01:00"),
    ],
)
def test_a_closed_host_gets_no_trial(entry, reason):
    queue = ListQueue()
    assert reason in run_through(planned_campaign({"h": entry}, hosts=["h"]), queue, "h").ended_early
    assert queue.added == []


def test_a_steady_case_stops_early_and_a_noisy_one_runs_to_the_maximum():
    campaign = planned_campaign(repetitions={"min": 3, "max": 12, "precision_pct": 2})
    queue = ListQueue(
        lambda trial: 10 + trial.repetition % 2 * (0.01 if trial.case.parameters["n"] == 1 else 5)
    )
    progress = run_through(campaign, queue)
    steady, noisy = (progress.stops[case.id] for case in campaign.cases)
    assert (steady.repetitions, steady.reason.split(":")[0]) == (3, "precise")
    assert (noisy.repetitions, noisy.reason.split(":")[0]) == (12, "reached_maximum")
    assert len(queue.added) in (15, 16)  # One more can be queued already.
    assert [trial.id for trial in needed_trials(campaign, "local", progress)] == [
        trial.id for trial in queue.added
    ]


def test_a_resumed_campaign_queues_only_what_did_not_finish():
    campaign, queue = planned_campaign().model_copy(update={"resumption": "again"}), ListQueue()
    trials = list(campaign.trials("local"))
    for trial in (trials[0], trials[3]):
        queue.finish(trial)
    queue.summaries[trials[1].id] = {"status": "cancelled"}
    run_through(campaign, queue)
    assert [trial.position for trial in queue.added] == [1, 2, 4, 5]


@pytest.mark.parametrize("name", ["reward", "loss"])
def test_a_case_stops_once_its_own_metric_is_precise(name):
    class Rewarding(ListQueue):
        def finish(self, trial):
            super().finish(trial)
            is_steady = trial.case.parameters["n"] == 1
            self.summaries[trial.id]["metrics"][name] = -50 if is_steady else trial.repetition % 2

    rule = {"max": 8, "precision_pct": 1, "metric": name}
    progress = run_through(planned_campaign(repetitions=rule, metrics={name: {}}), Rewarding())
    assert sorted(stop.repetitions for stop in progress.stops.values()) == [3, 8]
