import re

import pytest

from benchfleet.campaign.specs import spec_of
from benchfleet.errors import BadInput
from benchfleet.suite.experiment import as_form
from benchfleet.trial.resources import venv
from benchfleet.trial.resources.provide import pin_key
from tests.campaign.experiments.lab import CRASH, learnt
from tests.campaign.plans import NOW

JOB = {"name": "train", "command": ["python", "{code}/train.py"]}


@pytest.fixture
def commits(lab, repository):
    lab.write(resources={"code": {"repository": str(repository.folder)}}, jobs=[JOB])
    return [repository.commit(f"Change {number}") for number in range(9)]


def between(good="main~8", bad="main", **more):
    return as_form(resource="code", good=good, bad=bad, **more)


def by_commit(lab, commits, columns):
    lab.job = lambda trial: columns(commits.index(lab.commit_of(trial)))


def test_it_names_the_slow_commit_and_skips_one_that_crashes(lab, commits):
    by_commit(lab, commits, lambda n: CRASH if n == 4 else {"duration_s": 110 if n >= 6 else 100})
    answer = lab.run(between())
    assert (answer.outcome, answer.rows[0]["commit"]) == ("found", commits[6])
    assert "+10.0% (worse)" in answer.summary and "Change 6" in answer.summary
    assert f"don't run: {commits[4][:12]}" in answer.summary
    assert sum(row["trials"] for row in answer.rows) == answer.trials == len(lab.added)
    assert {trial.set_aside for trial in lab.added} == {"bisect"}
    assert {lab.commit_of(trial) for trial in lab.added[:4]} == {commits[0], commits[8]}


@pytest.mark.parametrize(
    ("columns", "outcome", "words"),
    [
        (lambda n: {}, "no_step", "no step"),
        (lambda n: {"duration_s": 100 + 10 * (n >= 2) + 10 * (n >= 7)}, "two_steps", "(Change 7)"),
        (lambda n: CRASH if n == 8 else {}, "undecided", "bad end has no usable trial (failed"),
        (lambda n: CRASH if n == 5 else {"duration_s": 100 + 10 * (n > 5)}, "found", "one of the 2 commits"),
        (lambda n: {"duration_s": None}, "undecided", "no duration_s"),
    ],
)
def test_it_says_what_else_it_finds(lab, commits, columns, outcome, words):
    by_commit(lab, commits, columns)
    answer = lab.run(between())
    assert answer.outcome == outcome and words in answer.summary
    assert answer.trials <= 20


def test_a_merge_counts_as_one_commit(lab, repository, commits):
    repository.git("checkout", "-b", "side", commits[7])
    repository.commit("On the side")
    repository.git("checkout", "main")
    repository.git("merge", "side", "-m", "Merge side")
    sides = lab.plan(between(good=commits[7][:9])).experiment.sides
    assert [side.title for side in sides] == ["Change 7", "Change 8", "Merge side"]


SHAPES = {
    "main merged into the branch": ("@branch b1 @main good @branch +main slow b2", "slow"),
    "the same, and main then takes it": (
        "@branch b1 b2 @main good m1 @branch +main slow @main +branch m2",
        "+branch",
    ),
    "main merged twice": ("@branch b1 @main good m1 @branch +main b2 @main m2 @branch +main b3 slow", "slow"),
    "slow on main, before the merge": ("@branch b1 b2 @main good m1 slow m2 @branch +main b3", "slow"),
    "slow on the branch, before the merge": ("@branch b1 slow b2 @main good @branch +main b3", "+main"),
    "slow in a merged branch": ("good @branch b1 slow b2 @main m1 +branch m2", "+branch"),
    "good in a merged branch": ("@branch b1 good b2 @main m1 m2 +branch m3 slow m4", "slow"),
    "three parents": ("@other o1 @branch b1 good b2 slow @main m1 +other,branch m2", "slow"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_merges_never_frame_an_innocent_commit(lab, repository, commits, shape):
    """`@` checks a branch out, `+` merges, `good` speeds the job up and `slow` slows it down."""
    script, culprit = SHAPES[shape]
    made = {}
    for word in script.split():
        if word[0] == "@":
            repository.git("checkout", *["-b"] * (not repository.git("branch", "--list", word[1:])), word[1:])
        elif word[0] == "+":
            repository.git("merge", "--no-ff", "-m", word, *word[1:].split(","))
        else:
            repository.commit(word)
        made[word] = repository.git("rev-parse", "HEAD")
        if word == "@other":
            repository.git("branch", "branch")

    def job(trial):
        subjects = repository.git("log", "--format=%s", lab.commit_of(trial)).split("\n")
        return {"duration_s": 100 * 0.8 ** ("good" in subjects) * 1.25 ** ("slow" in subjects)}

    lab.job = job
    answer = lab.run(between(made["good"], repository.git("rev-parse", "HEAD")))
    assert (answer.outcome, answer.rows[0]["commit"]) == ("found", made[culprit])
    inside = re.search(r"That is a merge.* from `git (.*)` to (\w+)", answer.summary)
    assert bool(inside) == (culprit != "slow")
    if inside:
        start = repository.git(*inside[1].split())
        assert made["slow"] in repository.git("rev-list", f"{start}..{inside[2]}")


@pytest.mark.parametrize(("slow", "drifts_at", "drift"), [(2, 4, 1.1), (3, 6, 1.1), (7, 5, 1 / 1.1)])
def test_a_host_that_drifts_as_far_as_the_step_frames_no_commit(lab, commits, slow, drifts_at, drift):
    by_commit(
        lab, commits, lambda n: {"duration_s": 1.1 ** (n >= slow) * drift ** (len(lab.added) > drifts_at)}
    )
    answer = lab.run(between())
    assert (answer.outcome, answer.rows[0]["commit"]) == ("found", commits[slow])


def test_it_resumes_among_the_same_commits_and_warms_each_up(lab, repository, commits):
    lab.write(resources={"code": {"repository": str(repository.folder)}}, jobs=[JOB], warmup_trials=1)
    slow = lambda trial: trial.set_aside == "warmup" or commits.index(lab.commit_of(trial)) >= 3  # noqa: E731
    lab.job = lambda trial: {"duration_s": 110 if slow(trial) else 100}
    stopped = lab.run(between(max_trials=10))
    assert (stopped.outcome, stopped.trials) == ("undecided", 10)
    repository.commit("Later")
    answer = lab.run({"resume": stopped.campaign_id} | as_form(max_trials=40))
    assert (answer.rows[0]["commit"], len(answer.rows)) == (commits[3], 9)
    assert (answer.outcome, answer.trials) == ("found", 10 + len(lab.added))


def test_a_move_to_a_slower_node_is_not_taken_for_a_step(lab, commits):
    def job(trial):
        has_moved, is_slow = len(lab.added) > 4, commits.index(lab.commit_of(trial)) >= 7
        return {"nodes": "slow" if has_moved else "fast", "duration_s": 100 * 1.1 ** (has_moved + is_slow)}

    lab.job = job
    answer = lab.run(between())
    assert (answer.outcome, answer.rows[0]["commit"]) == ("found", commits[7])


def test_what_is_built_from_the_repository_is_resolved_for_each_commit(lab, repository, commits, monkeypatch):
    monkeypatch.setattr(venv, "resolve", lambda resource, site: {"versions": {"torch": "2.0"}})
    venvs = {"own": {"venv": ["-r", "{code}/requirements.txt"]}, "tools": {"venv": ["torch"]}}
    resources = {"code": {"repository": str(repository.folder)}} | venvs
    lab.write(resources=resources, jobs=[JOB | {"needs": list(venvs)}])
    trial = lab.plan(between()).trial("local", 3)
    pins, case = spec_of(trial, lab.settings, NOW).pins, trial.case
    assert {name for name in resources if pin_key(case.suite.resources[name], case) in pins} == {
        "code",
        "tools",
    }


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (between(good="main", bad="main~2"), "not an ancestor"),
        (between(good="main"), "the same commit"),
        (between(good="v9"), "no 'v9'"),
        (between(good="--all"), "no '--all'"),
        (between() | as_form(resource="cod"), "no repository 'cod'"),
    ],
)
def test_bad_ends_are_refused(lab, commits, asked, message):
    with pytest.raises(BadInput, match=message):
        lab.plan(asked)


@pytest.mark.parametrize("probe", [True, False])
@pytest.mark.parametrize(
    ("columns", "outcome", "words"),
    [
        (lambda n: learnt(1.0004 ** (n >= 2) * 0.99 ** (n >= 6)), "found", "learning changes at"),
        (lambda n: CRASH if n == 4 else learnt(1.01 ** (n >= 6)), "found", "learning can't be judged"),
        (lambda n: learnt(1.0004 ** (n >= 6)), "no_step", "learns as the good one does"),
        (lambda n: CRASH if n == 8 else learnt(1), "undecided", "Can't tell whether the ends differ"),
        (lambda n: {}, "undecided", "gave no loss"),
    ],
)
def test_learning_is_bisected_by_its_verdicts_and_rounding_is_not_blamed(
    lab, repository, commits, probe, columns, outcome, words
):
    lab.write(resources={"code": {"repository": str(repository.folder)}}, jobs=[JOB | {"probe": probe}])
    by_commit(lab, commits, columns)
    answer = lab.run(between(metric="learning"))
    assert answer.outcome == outcome and words in answer.summary
    assert (answer.rows[0]["commit"] == commits[6]) == (outcome == "found")
    assert answer.trials <= 9 and {trial.round < 0 for trial in lab.added} == {probe}


IMAGES = [f"registry.example/train:24.{month:02}" for month in range(1, 13)]


@pytest.fixture
def by_image(lab):
    job = {"name": "train", "command": ["run", "{image}"], "matrix": {"n": [1, 2]}}
    lab.write(variables={"image": IMAGES[0], "unread": 1}, jobs=[job])
    return as_form(bisect_vary=f"image={', '.join(IMAGES)}", where=["n=2"])


def test_it_names_the_first_slow_value_in_full_and_skips_one_that_crashes(lab, by_image):
    def job(trial):
        number = IMAGES.index(trial.case.parameters["image"])
        return CRASH if number == 5 else {"duration_s": 110 if number >= 7 else 100}

    lab.job = job
    answer = lab.run(by_image)
    assert (answer.outcome, answer.baseline, answer.value) == ("found", IMAGES[0], IMAGES[-1])
    assert list(answer.rows[0]) == ["value", "probability", "trials"] and answer.rows[0]["value"] == IMAGES[7]
    assert f"to {IMAGES[-1]} for nightly/train (n=2) on" in answer.summary
    assert f"(worse) at {IMAGES[7]}, with" in answer.summary and f"don't run: {IMAGES[5]}." in answer.summary
    assert {(trial.set_aside, trial.case.parameters["n"]) for trial in lab.added} == {("bisect", 2)}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bisect_vary": "image=a"}, "2 to 500 different values"),
        ({"bisect_vary": "image=a,b,a"}, "different values"),
        ({"bisect_vary": "imag=a,b"}, "unknown variable 'imag'"),
        ({"bisect_vary": "unread=1,2,x"}, "unread"),
        ({"bisect_vary": "unread=1,2,3"}, "none of the jobs that run reads unread"),
        ({"where": []}, "2 cases use image"),
        ({"good": "main"}, "not both"),
        ({"vary": "image=a,b"}, "not for both"),
    ],
)
def test_bad_values_are_refused(lab, by_image, fields, message):
    with pytest.raises(BadInput, match=message):
        lab.plan(by_image | as_form(**fields))


def test_one_of_several_cases_must_be_chosen(lab, repository, commits):
    lab.write(
        resources={"code": {"repository": str(repository.folder)}}, jobs=[JOB | {"matrix": {"n": [1, 2]}}]
    )
    with pytest.raises(BadInput, match="2 cases use code"):
        lab.plan(between())
    assert [case.parameters for case in lab.plan(between(where=["n=2"])).cases] == [{"n": 2}]
