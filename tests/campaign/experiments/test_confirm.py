import json
import random
from datetime import timedelta

import pytest

from benchfleet.campaign.experiments.confirm import after_experiment, after_night
from benchfleet.errors import BadInput
from benchfleet.results.results import Results
from benchfleet.store.warehouse.load import load
from benchfleet.suite.experiment import as_form
from benchfleet.trial.resources import image
from tests.campaign.experiments.lab import FULL_DISK, learnt
from tests.campaign.plans import NOW
from tests.store.warehouse.trials import migrated

JOB = {"name": "train", "command": ["python", "{code}/train.py"]}


class Nightly:
    def __init__(self, lab, repository):
        self.lab, self.repository, self.nights = lab, repository, 0
        self.results = Results.of(migrated(lab.settings), lab.store)
        self.commits, self.started, self.told = [repository.commit("First")], [], []
        self.write()
        self.run(*[100] * 8)

    def write(self, job=JOB, resources=None, **keys):
        resources = {"code": {"repository": str(self.repository.folder)}} | (resources or {})
        self.lab.write(**{"resources": resources, "jobs": [job], "confirm": {"bisect": True}} | keys)

    def push(self, count):
        self.commits += [self.repository.commit(f"Change {len(self.commits) + n}") for n in range(count)]

    def run(self, *durations_s, **columns):
        """One night for each. Only the last is looked into."""
        for duration_s in durations_s:
            self.nights += 1
            campaign = self.lab.plan({}, at := NOW + timedelta(days=self.nights - 100))
            noise = random.Random(self.nights)
            shared = {
                "verdict": "trusted",
                "started_at": at,
                "commits": json.dumps({"code": self.commits[-1]}),
            }
            trials = [
                trial.unmeasured("succeeded", None).model_copy(
                    update=shared | columns | {"duration_s": duration_s * noise.gauss(1, 0.004)}
                )
                for lane in campaign.lanes
                for trial in campaign.trials(lane)
            ]
            load(self.results.warehouse, trials)
        after_night(self.results, campaign, self.started.append, self.told.append)

    def slow_from(self, number):
        def job(trial):
            return {"duration_s": 103.5 if self.commits.index(self.lab.commit_of(trial)) >= number else 100}

        self.lab.job = job

    def follow_up(self):
        answer = self.lab.run(self.started.pop(0))
        after_experiment(self.lab.campaign, answer, self.started.append)
        return answer


@pytest.fixture
def nightly(lab, repository):
    return Nightly(lab, repository)


def test_a_step_too_small_to_alert_is_confirmed_and_bisected_on_its_first_night(nightly):
    nightly.push(6)
    nightly.run(103.5)
    assert nightly.results.changes().empty
    nightly.repository.commit("Pushed after the night began")
    nightly.slow_from(4)
    confirmed = nightly.follow_up()
    assert (confirmed.outcome, confirmed.follows) == ("confirmed", confirmed.value)
    assert f"code {nightly.commits[0][:12]} -> {nightly.commits[6][:12]}" in confirmed.summary
    assert nightly.follow_up().rows[0]["commit"] == nightly.commits[4]
    nightly.run(103.5)
    assert nightly.started == nightly.told == []


@pytest.mark.parametrize(("factor", "outcome"), [(0.99, "confirmed"), (1, "not_in_code")])
def test_a_night_of_other_learning_is_rerun_apart_from_its_speed(nightly, factor, outcome):
    """With a factor of 1, the night only drew other random numbers, which a learning run doesn't."""
    nightly.write(JOB | {"probe": True})
    nightly.run(*[100] * 6, **learnt(1))
    nightly.push(5)
    nightly.run(103.5, **learnt(0.997))
    assert [config["experiment-metric"] for config in nightly.started] == ["duration_s", "learning"]
    del nightly.started[0]
    lab = nightly.lab
    lab.job = lambda trial: learnt(factor ** (nightly.commits.index(lab.commit_of(trial)) >= 3))
    assert nightly.follow_up().outcome == outcome
    if outcome == "confirmed":
        assert nightly.follow_up().rows[0]["commit"] == nightly.commits[3]
    nightly.run(103.5, **learnt(0.997))
    assert nightly.started == []


def test_a_slow_host_with_new_commits_is_not_in_the_code(nightly):
    nightly.push(2)
    nightly.run(103.5)
    nightly.slow_from(99)
    assert nightly.follow_up().outcome == "not_in_code"
    assert nightly.started == []


def test_a_full_disk_during_the_rerun_costs_only_those_pairs(nightly):
    nightly.push(2)
    nightly.run(103.5)
    nightly.slow_from(1)
    healthy = nightly.lab.job
    nightly.lab.job = lambda trial: FULL_DISK if trial.position in (1, 3) else healthy(trial)
    answer = nightly.follow_up()
    assert (answer.outcome, answer.rows[0]["trials_left_out"]) == ("confirmed", 4)


def test_a_step_that_stands_out_only_on_its_second_night_is_set_against_the_night_before_both(nightly):
    nightly.push(1)
    nightly.run(101.8)
    assert nightly.started == []
    nightly.run(103)
    nightly.slow_from(1)
    assert nightly.follow_up().outcome == "confirmed"


@pytest.mark.parametrize(("duration_s", "keys"), [(100, {}), (90, {}), (120, {"confirm": False})])
def test_nothing_starts_unless_the_night_is_worse_and_the_suite_asks(nightly, duration_s, keys):
    nightly.write(**keys)
    nightly.push(1)
    nightly.run(duration_s)
    assert nightly.started == nightly.told == []


def test_with_the_same_code_it_says_so_once_and_runs_nothing(nightly):
    nightly.run(120)
    nightly.run(120)
    [message] = nightly.told
    assert "not in the code" in message and nightly.started == []


def test_the_code_is_not_cleared_of_what_cannot_be_rebuilt(nightly):
    nightly.write(JOB | {"command": [*JOB["command"], "--slowly"]})
    nightly.run(120)
    [message] = nightly.told
    assert "job has changed" in message and nightly.started == []


def test_the_last_good_image_is_put_back_and_checked(nightly, monkeypatch):
    lab = nightly.lab
    nightly.write(JOB | {"needs": ["base"]}, {"base": {"image": "torch:latest"}})
    for digest, duration_s in (("old", 100), ("new", 110)):
        monkeypatch.setattr(image, "resolve", lambda *_, digest=digest: f"torch@{digest}")
        nightly.run(duration_s, image_digest=digest)
    lab.job = lambda trial: {"image_digest": "another"}
    answer = nightly.follow_up()
    assert [side.pins["base"]["image"] for side in lab.campaign.experiment.sides] == [
        "torch@old",
        "torch@new",
    ]
    assert answer.outcome == "undecided" and "could not be rebuilt: image_digest" in answer.summary


def test_a_fleet_is_rerun_on_one_host_for_at_most_so_many_cases_and_until_the_night_ends(nightly):
    (nightly.lab.settings.include / "fleet.yaml").write_text("hosts: {a: {}, b: {}}")
    keys = {"hosts": ["a", "b"], "confirm": {"max_cases": 2}, "stop_at": "08:00"}
    nightly.write(JOB | {"matrix": {"n": [1, 2, 3]}}, **keys)
    nightly.run(*[100] * 6)
    nightly.started.clear()
    nightly.push(1)
    nightly.run(110)
    assert (
        len({nightly.lab.plan(config).cases[0].id for config in nightly.started}) == len(nightly.started) == 2
    )
    answer = nightly.follow_up()
    assert (answer.outcome, answer.trials) == ("undecided", 0) and "time ran out" in answer.summary


def test_a_change_is_bisected_by_its_id(nightly):
    nightly.push(5)
    nightly.run(*[103.5] * 6)
    nightly.slow_from(2)
    [change_id] = nightly.results.changes()["change_id"]
    answer = nightly.lab.run(as_form(change=change_id))
    assert (answer.outcome, answer.rows[0]["commit"], answer.follows) == ("found", nightly.commits[2], None)
    with pytest.raises(BadInput, match="no change has the id"):
        nightly.lab.plan(as_form(change="0" * 12))
    with pytest.raises(BadInput, match="'x'"):
        nightly.lab.plan(as_form(between=["x", "y"]))
