"""An edited job, from its trial's record to the leads of a change."""

import json

import numpy as np
import pytest

from benchfleet.stats.history.changes import find_changes
from benchmarks.simulation import as_results, noise, stepped


@pytest.fixture
def digests(machine):
    def of(**job):
        return machine.trial("", **{"command": ["train"]} | job).unmeasured("failed", None).job_digests

    return of


def leads(before, after):
    results = as_results(stepped(noise(np.random.default_rng(3), 1, nights=20), 10, 20))
    [change] = find_changes(results.assign(job_digests=[before] * 30 + [after] * 30))
    return [lead.field for lead in change.environment_changes]


@pytest.mark.parametrize(
    ("before", "after", "fields"),
    [
        ({}, {"command": ["train", "--slow"]}, ["command"]),
        ({"env": {"A": "1", "B": "1"}}, {"env": {"A": "2", "B": "1"}}, ["env.A"]),
        ({"env": {"A": "1"}}, {"env": {"B": "1"}}, ["env.A", "env.B"]),
        ({}, {"probe": True}, ["probe"]),
        ({"probe": {"stop_after_steps": 9}}, {"probe": {"stop_after_steps": 90}}, ["probe"]),
        ({"derived": {"size": 1}}, {"derived": {"size": 2}}, ["derived.size"]),
        ({}, {"timeout_s": 9, "probe": False}, []),
        ({"env": {"HF_TOKEN": "first"}}, {"env": {"HF_TOKEN": "second"}}, []),
    ],
)
def test_an_edit_is_a_lead(digests, before, after, fields):
    assert sorted(leads(digests(**before), digests(**after))) == fields


def test_the_first_trials_with_digests_are_no_edit(digests):
    assert leads(None, digests(env={"A": "1"})) == []


def test_a_measured_trial_has_digests_and_no_value(machine):
    trial = machine.measure("true", env={"MODE": "a-plain-value"})
    assert set(json.loads(trial.job_digests)) == {"command", "env.MODE"}
    assert "a-plain-value" not in trial.model_dump_json()
