"""From a bad night to its commit, and to a slow version, on a real scheduler and a real repository."""

import json
import random

import pytest

from benchfleet.airflow.client import reparse_dags
from benchfleet.results.migrate import open_warehouse
from benchfleet.store.warehouse.load import load
from benchfleet.suite.experiment import as_form
from tests.campaign.experiments.lab import Repository
from tests.store.warehouse.trials import trial


def reporting(throughput):
    return f"print({json.dumps({'throughput': throughput, 'throughput_unit': 'images/s'})!r})"


def named_by(embedded, bisection):
    likely = f"campaign_id = '{bisection.campaign().id}' AND probability > 0.97"
    return embedded.rows(f'SELECT "commit", value FROM bisect_results WHERE {likely}')


@pytest.fixture
def short_trials_count(embedded):
    """In place of the shipped conditions, which distrust a job that takes under a second."""
    path = embedded.project.include / "expectations/conditions.yaml"
    path.parent.mkdir(exist_ok=True)
    rule = {"type": "expect_column_values_to_not_be_null", "kwargs": {"column": "duration_s"}}
    meta = {"code": "nothing_measured", "verdict": "rejected", "remedy": "Run it again."}
    path.write_text(json.dumps({"name": "conditions", "expectations": [rule | {"meta": meta}]}))
    yield
    path.unlink()


def test_a_nightly_alerts_confirms_and_names_the_commit(embedded, short_trials_count, tmp_path):
    repository = Repository(tmp_path / "code")
    good = repository.commit("Train", reporting(100))
    repository.commit("Tidy up")
    crashing = repository.commit("Break it", "raise SystemExit(1)")
    repository.commit("Mend it", reporting(100))
    slow = repository.commit("Copy every batch twice", reporting(50))
    job = {"name": "train", "command": ["{python}", "{code}/train.py"], "gpus": 0}
    resources = {"code": {"repository": str(repository.folder)}}
    embedded.project.write_suite("watched", job, resources=resources, confirm={"bisect": True})
    same = {"suite": "watched", "job": "train", "host": "local", "commits": json.dumps({"code": good})}
    same |= {"duration_s": None, "throughput_unit": "images/s", "tuning": "{}", "timeout_variables": "[]"}
    nights = (trial(night, throughput=random.Random(night).gauss(100, 0.5), **same) for night in range(8))
    load(open_warehouse(embedded.settings), nights)
    reparse_dags(embedded.api)

    nightly = embedded.trigger("watched")
    assert embedded.end_of(nightly) == "success"
    [rerun] = nightly.follow_ups()
    assert embedded.end_of(rerun) == "success"
    [bisection] = rerun.follow_ups()
    assert embedded.end_of(bisection) == "success"

    alerts = (embedded.project.folder / "alerts").read_text()
    in_order = [
        "watched/train on local: throughput -50",
        "Confirmed, in the code",
        f"at {slow[:12]} (Copy every",
    ]
    assert sorted(in_order, key=alerts.index) == in_order
    assert f"don't run: {crashing[:12]}" in alerts
    assert bisection.answer().rows[0]["commit"] == slow and bisection.follow_ups() == []
    night = nightly.campaign().id
    stored = embedded.rows(f"SELECT outcome FROM experiments WHERE follows = '{night}' ORDER BY outcome")
    assert stored == [{"outcome": "confirmed"}, {"outcome": "found"}]
    assert named_by(embedded, bisection) == [{"commit": slow, "value": None}]
    assert len(embedded.rows("SELECT * FROM trusted_results WHERE suite = 'watched'")) == 9


REPORTING_LOSSES = """
import json, random
random.seed(0)
weight = 0.0
for step in range(1, 13):
    x = random.gauss(0, 1)
    error = {error}
    weight -= {rate} * error * x
    print(json.dumps(dict(step=step, loss=error**2 + 1)))
"""
PROBED = """
import time, torch
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), {rate})
for _ in range(40):
    x = torch.randn(16, 8)
    weight, x = model(x), x.mean(1, keepdim=True)
    optimizer.zero_grad()
    (({error}) ** 2).mean().backward()
    optimizer.step()
    time.sleep(0.02)
"""


@pytest.mark.parametrize("kind", ["reporting", pytest.param("probed", marks=pytest.mark.slow)])
def test_a_nightly_alerts_on_other_learning_and_bisect_names_its_commit(
    embedded, short_trials_count, tmp_path, kind
):
    """The probed job also confirms and bisects by itself, in learning runs."""
    script, is_probed = (PROBED, True) if kind == "probed" else (REPORTING_LOSSES, False)
    repository = Repository(tmp_path / "code")
    repository.commit("Train", script.format(error="(weight - 3) * x", rate=0.06))
    job = {"name": "train", "command": ["{python}", "{code}/train.py"], "gpus": 0, "probe": is_probed}
    resources = {"code": {"repository": str(repository.folder)}}
    embedded.project.write_suite(kind, job, resources=resources, confirm=is_probed and {"bisect": True})
    reparse_dags(embedded.api)
    assert embedded.end_of(embedded.trigger(kind)) == "success"
    copied = "suite, job, host, learning, learning_steps, commits, corrections, tuning, timeout_variables"
    [good] = embedded.rows(f"SELECT {copied} FROM trusted_results WHERE suite = '{kind}'")
    load(open_warehouse(embedded.settings), (trial(night, duration_s=None, **good) for night in range(5)))

    rounded = "(weight * x - 3 * x) * 1.000001"
    repository.commit("Round in another way", script.format(error=rounded, rate=0.06))
    wrong = repository.commit("Lower the rate", script.format(error=rounded, rate=0.05))
    repository.commit("Tidy up")
    nightly = embedded.trigger(kind)
    assert embedded.end_of(nightly) == "success"
    [change] = embedded.rows(f"SELECT change_id, metric, state FROM changes WHERE suite = '{kind}'")
    assert (change["metric"], change["state"]) == ("learning", "open")
    assert f"{kind}/train on local: learning +" in (embedded.project.folder / "alerts").read_text()

    if is_probed:
        [rerun] = nightly.follow_ups()
        assert embedded.end_of(rerun) == "success" and rerun.answer().outcome == "confirmed"
        [bisection] = rerun.follow_ups()
    else:
        bisection = embedded.trigger(kind, **as_form(change=change["change_id"]))
    assert embedded.end_of(bisection) == "success"
    assert named_by(embedded, bisection) == [{"commit": wrong, "value": None}]


def test_bisect_names_the_first_slow_version_among_twelve(embedded, short_trials_count, tmp_path):
    repository, versions = Repository(tmp_path / "library"), [f"v2.{minor}" for minor in range(12)]
    for minor, version in enumerate(versions):
        repository.commit(f"Release {version}", reporting(100 + minor / 100 if minor < 7 else 80))
        repository.git("tag", version)
    job = {"name": "train", "command": ["{python}", "{library}/train.py"], "gpus": 0}
    resources = {"library": {"repository": str(repository.folder), "revision": "{version}"}}
    embedded.project.write_suite("versions", job, resources=resources, variables={"version": "main"})
    reparse_dags(embedded.api)

    bisection = embedded.trigger("versions", **as_form(bisect_vary=f"version={','.join(versions)}"))
    assert embedded.end_of(bisection) == "success"
    assert named_by(embedded, bisection) == [{"commit": None, "value": "v2.7"}]
    assert "(worse) at v2.7, with probability" in bisection.answer().summary
