"""The metric `learning` from night to night."""

import random

import numpy as np
import pytest

from benchfleet.results.analysis import analyse
from benchfleet.results.decisions import accept
from benchfleet.results.filters import Filter
from benchfleet.results.results import Results
from benchfleet.results.why import TrialEvidence, explain, sides_of_change
from benchfleet.schema.corrections import corrections_of_new_trial, traits_of
from benchfleet.settings import Settings
from benchfleet.store.warehouse.load import load
from benchmarks.learning_history import JOBS, alerting_jobs
from tests.campaign.experiments.lab import learnt
from tests.results.judging import gate
from tests.store.warehouse.trials import history, trial
from tests.trial.probe.logs import log_of
from tests.trial.replay import replay
from tests.web.site import Site

PROBED, REPORTED = "in probed steps 1-10", "in reported steps 1-10"


class Nights(Site):
    """A job that runs once a night."""

    def __init__(self, settings):
        super().__init__(settings)
        self.results, self.count = Results.of(self.warehouse, self.store), 0

    def run(self, losses, steps=REPORTED, duration_s=100, repetitions=1, **fields):
        """Returns the alerts."""
        for loss in losses:
            fields |= {"learning": loss, "learning_steps": None if loss is None else steps}
            load(self.results.warehouse, history([duration_s], "a", self.count, repetitions, **fields))
            self.count += 1
        return analyse(self.results.warehouse, self.store, lambda _: None)

    def states(self):
        return self.results.sql("SELECT metric, COALESCE(state, '') FROM changes").to_numpy().tolist()


@pytest.fixture
def nights(tmp_path):
    return Nights(Settings(tmp_path, tmp_path))


@pytest.mark.parametrize(("before", "after"), [(4, 4.012), (4, 3.988), (-4, -4.012)])
def test_a_small_move_either_way_alerts_at_once_and_fails_gates_until_accepted(nights, before, after):
    assert nights.run([before] * 8) == [] and gate(nights.results).passes()
    [alert] = nights.run([after])
    assert "learning" in alert and f"{before} to {after}" in alert
    assert nights.states() == [["learning", "open"]] and not gate(nights.results, threshold_pct=20).passes()
    assert nights.run([after] * 5) == []
    [change] = nights.results.select(Filter()).changes()
    assert (change.provisional, change.state, change.unit) == (False, "open", REPORTED)
    accept(nights.results.select(Filter()), [change.change_id], "A new schedule")
    assert nights.states() == [["learning", "accepted"]] and gate(nights.results).passes()
    assert nights.run([2 * after - before]) and ["learning", "open"] in nights.states()


def test_a_fix_undoes_it(nights):
    nights.run([4] * 8 + [4.04] * 4 + [4] * 4)
    assert nights.states() == [["learning", "undone"], ["learning", ""]] and gate(nights.results).passes()


def test_rounding_is_no_change_however_exactly_the_job_repeats(nights):
    assert nights.run([4] * 30 + [4.002] * 10) == [] and nights.states() == []
    assert gate(nights.results, ["learning"], threshold_pct=0.01).failures == []


def test_it_leads_the_gain_in_speed_that_came_with_it_and_shows_on_the_pages(nights):
    nights.run([4] * 8, repetitions=3)
    [alert] = nights.run([4.04], duration_s=80, repetitions=3)
    assert alert.index("learning +1.0% (higher") < alert.index("duration_s -")
    assert "Learning +1.0%" in nights.html("") and "benchfleet accept" in nights.html("")
    [case_id] = set(nights.results.trials()["case_id"])
    assert f"Learning ({REPORTED})" in nights.html("history", case=case_id)


@pytest.mark.parametrize(
    ("before", "steps", "probe"),
    [(4, "in reported steps 1-5", None), (4, PROBED, []), (None, REPORTED, None)],
    ids=["fewer steps", "the probe", "an upgrade"],
)
def test_other_losses_start_another_history_and_no_gate_waits_for_it(nights, before, steps, probe):
    nights.run([before] * 8, corrections=corrections_of_new_trial(traits_of("jsonl", None)))
    fields = {"corrections": corrections_of_new_trial(traits_of("jsonl", probe))}
    for count in (1, 3, 4):
        assert nights.run([4.5] * count, steps, **fields) == [] == nights.states()
        assert gate(nights.results).passes()
    assert nights.run([4.52], steps, **fields)


def test_a_job_without_a_seed_holds_up_only_a_gate_that_names_learning(nights):
    noise = random.Random(0)
    assert nights.run([noise.gauss(4, 0.2) for _ in range(12)] + [6]) == []
    assert gate(nights.results).passes() and gate(nights.results, ["learning"]).unjudged


@pytest.mark.parametrize("job", JOBS)
def test_noise_raises_no_alert(job):
    values = JOBS[job](np.random.default_rng(0), (40, 20, 1))
    assert not any(alerting_jobs(values[:, :nights]) for nights in (6, 9, 20))


@pytest.mark.parametrize(
    ("reports", "learning", "steps"),
    [
        ([{"step": n, "loss": n} for n in range(30)], 4.5, "in reported steps 0-9"),
        ([{"step": n, "loss": n} for n in range(1, 6)], 3, "in reported steps 1-5"),
        ([{"step": n, "loss": n} for n in range(50, 900, 50)], 100, "in reported steps 50, 100, 150"),
        ([{"loss": n} for n in range(30)], 4.5, "in the first 10 of 30 reports"),
        ([{"loss": 2}], None, None),
        ([{"step": 1, "loss": float("nan")}, {"step": 2, "loss": 3}], None, None),
        ([], None, None),
    ],
)
def test_it_is_the_mean_of_the_early_losses_and_says_of_which(reports, learning, steps):
    measured = replay(seconds=2, lines=[(n / 100, report) for n, report in enumerate(reports)])
    assert (measured.learning, measured.learning_steps) == (learning, steps)
    assert ("learning" in measured.unmeasured) == (learning is None)


def test_the_probes_losses_come_before_the_reported_ones():
    log = log_of([0.1] * 20, each=lambda number: {"loss": number})
    measured = replay(seconds=5, lines=[(1, {"step": 1, "loss": 9})], probe={}, probe_lines=log)
    assert (measured.learning, measured.learning_steps) == (5.5, PROBED)


def stored(nights, factors_by_night):
    trials = [
        trial(night, repetition, **learnt(factor))
        for night, factors in enumerate(factors_by_night)
        for repetition, factor in enumerate(factors, 1)
    ]
    for each in trials:
        nights.store.write_measurement(each)
    nights.load(trials)
    return trials


@pytest.mark.parametrize(
    ("baseline", "other", "kinds"),
    [((1, 1), 1.01, ["learning"]), ((1, 1), 1.0004, []), ((1, 1.004), 1.01, []), ((1,), 1.01, [])],
    ids=["differs", "rounding", "no seed", "no repeat"],
)
def test_why_has_a_row_of_learning_only_where_it_differs(nights, baseline, other, kinds):
    first, *_, last = stored(nights, [baseline, [other]])
    answer = explain(*(TrialEvidence.in_warehouse(nights.results, one.trial_id) for one in (first, last)))
    assert [row[0] for row in answer.rows] == kinds
    assert ("Their learning differs. Nothing else" in answer.summary) == bool(kinds)


def test_why_of_a_change_takes_the_noise_of_a_lone_trial_from_the_nights_before(nights):
    stored(nights, [[1]] * 7 + [[1.01]])
    [change_id] = nights.results.changes()["change_id"]
    [(kind, reason, before, after, _)] = explain(*sides_of_change(nights.results, change_id, Filter())).rows
    assert (kind, after / before) == ("learning", pytest.approx(1.01)) and reason.startswith("from step 1,")
