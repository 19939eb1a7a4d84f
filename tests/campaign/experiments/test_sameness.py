"""What `ab` makes of a side that does other work or learns something else."""

import random

import pytest
from markdown_it import MarkdownIt

from benchfleet.campaign.experiments.ab import COMPARISON_ROWS
from benchfleet.campaign.specs import spec_of
from benchfleet.results.messages import ab_comment
from benchfleet.schema.learning import LearningRecord
from benchfleet.schema.measurement import Finding
from benchfleet.suite.experiment import as_form
from tests.campaign.experiments.lab import CRASH, FULL_DISK
from tests.campaign.plans import NOW

JOB = {"name": "train", "command": ["{python}", "{code}/train.py", "{batch}"], "probe": True}
REVISIONS, BATCHES = as_form(vary="rev=old,main") | {"seed": 1}, as_form(vary="batch=8,16") | {"seed": 1}
ALLOWED = as_form(allow_changed=True)


@pytest.fixture
def lab(lab, repository):
    repository.commit("One")
    repository.git("tag", "old")
    repository.commit("Two")
    resources = {"code": {"repository": str(repository.folder), "revision": "{rev}"}}
    lab.with_job = lambda **keys: lab.write(
        variables={"rev": "main", "batch": 8}, resources=resources, jobs=[JOB | keys]
    )
    lab.with_job()
    return lab


def training(seconds=100.0, loss_factor=1.0, loss_noise=0.0, **of_b):
    """Returns a job whose side B takes this long, has its losses multiplied, and gives these columns."""

    def job(trial):
        is_b, chance = trial.side is trial.campaign.experiment.sides[1], random.Random(trial.position)
        factor = (loss_factor if is_b else 1) * (1.0001 if trial.round in (-2, -4) else 1)
        losses = [factor * chance.gauss(1, loss_noise) * 5.4321 * 0.9**step for step in range(10)]
        columns = {
            "duration_s": (seconds if is_b else 100) * chance.gauss(1, 0.002),
            "samples_per_step": 8.0,
            "tokens_per_step": chance.uniform(950, 1050),
            "flops_per_step": 1e12 if trial.round == 0 else None,
            "learning_record": LearningRecord(source="probe", losses=losses, steps=list(range(1, 11))),
        }
        return columns | of_b if is_b else columns

    return job


@pytest.mark.parametrize(
    ("job", "config", "outcome", "learning", "is_success", "trials"),
    [
        (training(90), REVISIONS, "passed", "identical", True, 12),
        (training(90, 1.001), REVISIONS, "passed", "within noise", True, 12),
        (training(90, 1.05), REVISIONS, "changed", "differs", False, 7),
        (training(90, 1.05), REVISIONS | ALLOWED, "changed", "differs", True, 13),
        (training(110, 1.05), REVISIONS, "worse", "differs", False, 13),
        (training(110, 1.05), REVISIONS | ALLOWED, "worse", "differs", False, 13),
        (training(90, 1.05), BATCHES, "passed", "differs", True, 13),
        (training(90, samples_per_step=4.0), REVISIONS, "changed", "identical", False, 12),
        (training(90, samples_per_step=4.0), BATCHES, "passed", "identical", True, 12),
        (training(90, samples_per_step=None), REVISIONS, "passed", "identical", True, 12),
        (training(90, learning_record=None), REVISIONS, "passed", "unjudged", True, 12),
        (training(90, loss_noise=0.1), REVISIONS, "passed", "unjudged", True, 13),
    ],
)
def test_the_three_answers_make_one_outcome(lab, job, config, outcome, learning, is_success, trials):
    lab.job = job
    answer = lab.run(config)
    assert (answer.outcome, answer.rows[0]["learning"]) == (outcome, learning)
    assert (answer.is_success, answer.trials) == (is_success, trials)
    assert f"Learning: {learning}: " in answer.summary


def test_work_differs_only_beyond_the_baselines_own_spread(lab):
    lab.job = training(90, tokens_per_step=1060.0)
    assert lab.run(REVISIONS).rows[0]["work_difference"] is None
    lab.job = training(90, tokens_per_step=500.0, flops_per_step=5e11)
    difference = lab.run(REVISIONS).rows[0]["work_difference"]
    assert "500 tokens a step for" in difference and "5e+11 FLOPs a step for 1e+12 (-50.0%)" in difference


def test_leave_to_change_is_no_leave_to_be_slower(lab):
    lab.job = training(101.9, 1.05)
    answer = lab.run(REVISIONS | ALLOWED | as_form(max_trials=10))
    assert (answer.outcome, answer.is_success, answer.remedy) == ("undecided", False, "more_trials")


def test_a_changed_side_that_is_then_allowed_is_timed_in_full(lab):
    lab.job = training(90, 1.05)
    first = lab.run(REVISIONS)
    assert first.rows[0]["reason"].endswith("(2 pairs), and it was timed no further")
    answer = lab.run({"resume": first.campaign_id} | ALLOWED)
    assert (answer.outcome, answer.is_success, answer.rows[0]["trials"], len(lab.added)) == (
        "changed",
        True,
        5,
        6,
    )


@pytest.mark.parametrize("config", [REVISIONS | ALLOWED, BATCHES])
@pytest.mark.parametrize("rounds", [{-1, 0}, {3}])
def test_a_side_that_diverges_where_the_baseline_does_not_always_fails(lab, config, rounds):
    """Even once, and even if the job may diverge, which makes the finding only inform."""
    lab.job = training(90)
    diverged = Finding(code="loss_diverged", verdict="trusted", evidence="", remedy="")
    experiment = lambda: lab.campaign.experiment  # noqa: E731

    def judge(measurement):
        place = experiment().place(int(measurement.trial_id.rpartition("-")[2]) - 1)
        return [diverged] if place.side == 1 and place.round in rounds else []

    lab.judge = judge
    answer = lab.run(config)
    assert answer.outcome == "crashes" and "diverges, and" in answer.summary


@pytest.mark.parametrize(
    ("sides", "rounds", "outcome"),
    [({"main"}, range(9), "changed"), ({"main"}, [0], "passed"), ({"old", "main"}, range(9), "passed")],
)
def test_a_loss_that_blows_up_after_the_learning_runs_differs_if_only_bs_usually_does(
    lab, sides, rounds, outcome
):
    def job(trial):
        blows_up = trial.side.name in sides and trial.round in rounds
        return training(90)(trial) | {"loss_curve": {1: 7, 8: 11, 16: 100 if blows_up else 12}}

    lab.job = job
    answer = lab.run(REVISIONS)
    assert answer.outcome == outcome
    assert ("differs: from step 16 its loss is about 100" in answer.summary) == (outcome == "changed")


def test_a_learning_run_that_fails_leaves_speed_to_decide_and_says_so(lab):
    timed = training(90)
    lab.job = lambda trial: CRASH if trial.round < 0 else timed(trial)
    answer = lab.run(REVISIONS)
    assert (
        answer.outcome == "passed"
        and "Learning: unjudged: the baseline's learning run crashes" in answer.summary
    )


@pytest.mark.parametrize("lost_round", [-1, -2])
def test_a_learning_run_that_its_host_failed_is_made_again(lab, lost_round):
    timed = training(90, 1.05)
    lab.job = lambda trial: FULL_DISK if trial.round == lost_round else timed(trial)
    assert lab.run(REVISIONS).outcome == "changed"


def test_the_steps_before_a_learning_run_crashed_do_not_show_that_it_learns_the_same(lab):
    timed = training(90)
    lab.job = lambda trial: timed(trial) | (CRASH if (trial.round, trial.side.name) == (-1, "main") else {})
    assert "Learning: unjudged: its learning run crashes" in lab.run(REVISIONS).summary


@pytest.mark.parametrize(("loss_factor", "outcome"), [(1.001, "passed"), (1.05, "changed")])
def test_a_job_with_no_probe_is_judged_on_its_timed_trials(lab, loss_factor, outcome):
    lab.with_job(probe=False)
    lab.job = training(90, loss_factor, loss_noise=0.0005)
    answer = lab.run(REVISIONS)
    assert (answer.outcome, answer.trials) == (outcome, 10)


def test_each_side_is_profiled_once_and_only_the_repeat_is_nudged(lab):
    lab.job = training(110, 1.05)
    lab.run(REVISIONS)
    tasks = [(trial.round, spec_of(trial, lab.settings, NOW).probe_task) for trial in lab.added]
    assert [number for number, task in tasks if task.get("inspects", True)] == [0, 0]
    assert [(number, task["nudges"]) for number, task in tasks if "learning_seed" in task] == [
        (-1, 0),
        (-1, 0),
        (-2, 1),
    ]
    assert {trial.set_aside for trial in lab.added if trial.round < 0} == {"warmup"}


@pytest.mark.parametrize(
    ("keys", "metric", "is_brief"),
    [({}, None, True), ({}, "gpu_energy_net_j", False), ({"cooldown": {"min_s": 5}}, None, False)],
)
def test_trials_rest_in_full_only_for_energy_or_if_the_suite_asks(lab, keys, metric, is_brief):
    lab.with_job(**keys)
    trial = lab.plan(REVISIONS | as_form(metric=metric)).trial("local", 8)
    assert spec_of(trial, lab.settings, NOW).rests_briefly == is_brief


def test_the_comment_has_all_three_answers(lab):
    lab.job = training(90, 1.05, samples_per_step=4.0)
    answer = lab.run(REVISIONS)
    html = MarkdownIt("gfm-like", {"linkify": False}).render(
        ab_comment(answer, COMPARISON_ROWS.validate_python(answer.rows))
    )
    assert "Failed: it changes the training" in html and "<strong>changed</strong>" in html
    assert "<strong>differs</strong>: <code>4 samples a step for 8 (-50.0%)</code>" in html
    assert "<strong>differs</strong>: <code>from step 1, the loss at step 1 is 5.7037 for 5.4321" in html
