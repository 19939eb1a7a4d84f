"""The metric `learning` from night to night."""

import random

import numpy as np
import pytest

from benchfleet.results.analysis import analyse
from benchfleet.results.decisions import accept
from benchfleet.results.filters import Filter
from benchfleet.results.results import Results
from benchfleet.schema.corrections import corrections_of_new_trial, traits_of
from benchfleet.settings import Settings
from benchfleet.store.warehouse.load import load
from benchmarks.learning_history import JOBS, alerting_jobs
from tests.results.judging import gate
from tests.store.warehouse.trials import history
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
