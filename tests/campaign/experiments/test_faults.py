"""Whose doing a failed trial is, and what experiments make of that."""

import json
import sys

import pytest

from benchfleet.campaign.experiments.ab import COMPARISON_ROWS
from benchfleet.campaign.experiments.readings import reading_of
from benchfleet.results.messages import ab_comment
from benchfleet.schema.measurement import Finding
from benchfleet.suite.experiment import Experiment, as_form
from tests.campaign.experiments.lab import CRASH, FULL_DISK
from tests.servers.process import free_port
from tests.trial.conftest import machine  # noqa: F401

VARY = as_form(vary="flag=old,new")
BETWEEN = as_form(resource="code", good="main~8", bad="main")
HOST = "meets a fault of its host"


def fault_of(measurement):
    experiment = Experiment(kind="ab", varied="flag", sides=[], max_trials=10)
    return reading_of(experiment, 0, measurement.model_dump(mode="json")).fault


def needing(**resource):
    return {"suite": {"resources": {"code": resource}}, "needs": ["code"]}


@pytest.mark.parametrize(
    ("script", "options", "fault"),
    [
        ("exit 1", {}, "crashes"),
        ("sleep 60", {"timeout_s": 0.1}, "hangs"),
        ("echo 'CUDA out of memory. Tried to allocate 2 GiB'; exit 1", {}, "runs out of memory"),
        ("", {"command": ["/no/such/program"]}, "doesn't start"),
        ("", {"before": [["false"]]}, "doesn't start"),
        ("", needing(steps=[["false"]]), "doesn't build"),
        ("", needing(steps=[[sys.executable, "-c", "open('/dev/full', 'wb', 0).write(b'x')"]]), HOST),
        ("LC_ALL=C cat $0 >/dev/full", {}, HOST),
        ("", {"suite": {"requires": {"free_disk_gb": 1e9}}}, HOST),
        ("", needing(repository="{suite_dir}/code", revision="mian"), "doesn't exist"),
        ("", needing(repository="{suite_dir}/code", revision="1" * 40), "doesn't exist"),
        ("", needing(repository="http://127.0.0.1:PORT/code.git"), "can't be fetched"),
        ("", needing(url="http://127.0.0.1:PORT/data", sha256="1" * 64), "can't be fetched"),
    ],
)
def test_a_real_trials_failure_is_told_by_its_kind(machine, repository, script, options, fault):  # noqa: F811
    repository.commit("Train")
    options = json.loads(json.dumps(options).replace("PORT", str(free_port())))
    assert fault_of(machine.measure(script, **options)) == fault


@pytest.fixture
def run_ab(lab):
    """Runs an A/B in which side B's nth trial has the columns that `of_new` gives for n, from 1."""

    def run(of_new, config=VARY):
        lab.job = lambda trial: of_new(trial.repetition) if trial.side.name == "new" else {}
        return lab.run(config)

    lab.write(variables={"flag": "old"}, jobs=[{"name": "train", "command": ["train", "{flag}"]}])
    return run


def test_a_disk_that_is_full_for_a_moment_costs_only_those_pairs(run_ab):
    answer = run_ab(lambda n: FULL_DISK if n <= 3 else {})
    assert (answer.outcome, answer.trials, answer.rows[0]["trials_left_out"]) == ("passed", 16, 6)


@pytest.mark.parametrize("from_pair", [1, 3])
def test_a_disk_that_stays_full_blames_nobody_and_resuming_goes_on(run_ab, from_pair):
    answer = run_ab(lambda n: FULL_DISK if n >= from_pair else {})
    assert (answer.outcome, answer.remedy, answer.trials) == ("undecided", "resume", 8 + 2 * from_pair)
    assert f"{HOST} (failed: [Errno 28]" in answer.summary
    assert run_ab(lambda n: {}, {"resume": answer.campaign_id}).outcome == "passed"


def test_one_crash_convicts_nobody_but_is_told_and_gets_time_to_show_again(run_ab):
    answer = run_ab(lambda n: CRASH if n == 1 else {})
    assert (answer.outcome, answer.trials) == ("passed", 32)
    assert "in one trial it crashes" in answer.summary
    assert run_ab(lambda n: CRASH if n in (1, 12) else {}).outcome == "crashes"


@pytest.mark.parametrize(
    ("columns", "outcome", "words"),
    [
        ({"status": "timed_out"}, "crashes", "flag=new hangs, and"),
        ({"status": "cancelled", "duration_s": 3600}, "crashes", "it hangs (it was stopped after 3600 s"),
        ({"status": "out_of_memory"}, "crashes", "flag=new runs out of memory, and"),
        (FULL_DISK | {"status_reason": "resource env: `make` exited with 2"}, "crashes", "new doesn't build"),
        (
            FULL_DISK | {"status_reason": "resource code: it has no 'new'; give a branch, a tag or a commit"},
            "undecided",
            "it doesn't exist (failed: resource code",
        ),
    ],
)
def test_a_side_that_never_runs_is_called_what_it_is_and_gets_no_more_trials(run_ab, columns, outcome, words):
    answer = run_ab(lambda n: columns)
    assert (answer.outcome, answer.remedy, words in answer.summary) == (outcome, None, True)
    assert answer.trials <= 4


def test_a_side_that_diverges_fails(lab, run_ab):
    diverged = Finding(code="loss_diverged", verdict="rejected", evidence="The loss is NaN.", remedy="")
    lab.judge = lambda measurement: measurement.findings
    answer = run_ab(lambda n: {"findings": [diverged]})
    assert (answer.outcome, "flag=new diverges" in answer.summary) == ("crashes", True)
    assert "Failed: it diverges\n" in ab_comment(answer, COMPARISON_ROWS.validate_python(answer.rows))


def test_a_repository_that_only_the_host_can_reach_is_left_to_it(lab):
    resources = {"code": {"repository": f"http://127.0.0.1:{free_port()}/code.git", "revision": "{flag}"}}
    lab.write(variables={"flag": "old"}, resources=resources, jobs=[{"name": "j", "command": ["{code}/run"]}])
    assert list(lab.plan(as_form(vary=f"flag=old,{'1' * 40}")).pins.values()) == [{"commit": "1" * 40}]


@pytest.fixture
def run_bisect(lab, repository):
    """Bisects nine commits, of which number 4 slows the job. `fails` is given the commit's number."""
    commits = [repository.commit(f"Change {number}") for number in range(9)]
    resources = {"code": {"repository": str(repository.folder)}}
    lab.write(resources=resources, jobs=[{"name": "train", "command": ["{code}/run"]}])

    def run(fails, config=BETWEEN):
        def job(trial):
            number = commits.index(lab.commit_of(trial))
            return FULL_DISK if fails(number) else {"duration_s": 110 if number >= 4 else 100}

        lab.job = job
        return lab.run(config)

    return run


@pytest.mark.parametrize("first", [1, 2, 5])
def test_a_hosts_bad_moment_skips_no_commit(lab, run_bisect, first):
    answer = run_bisect(lambda _: first <= len(lab.added) < first + 4)
    assert answer.summary.endswith("(Change 4), with probability 99.9%.")


def test_a_bisection_gives_up_on_a_broken_host_and_goes_on_when_resumed(lab, run_bisect):
    answer = run_bisect(lambda _: len(lab.added) > 4)
    assert (answer.outcome, answer.remedy, answer.trials) == ("undecided", "resume", 10)
    assert "No space left" in answer.summary and "Skipped" not in answer.summary
    assert "(Change 4), with" in run_bisect(lambda _: False, {"resume": answer.campaign_id}).summary


def test_commits_that_alone_bring_a_fault_are_skipped(run_bisect):
    answer = run_bisect(lambda number: number in (3, 4))
    assert (answer.outcome, "one of the 3 commits" in answer.summary) == ("found", True)
