"""From a slow night to its commit, on a real scheduler and a real repository."""

import json
import random

import pytest

from benchfleet.airflow.client import reparse_dags
from benchfleet.results.migrate import open_warehouse
from benchfleet.store.warehouse.load import load
from tests.campaign.experiments.lab import Repository
from tests.store.warehouse.trials import trial


def reporting(throughput):
    return f"print({json.dumps({'throughput': throughput, 'throughput_unit': 'images/s'})!r})"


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
    assert embedded.rows('SELECT "commit" FROM bisect_results WHERE probability > 0.97') == [{"commit": slow}]
    assert len(embedded.rows("SELECT * FROM trusted_results WHERE suite = 'watched'")) == 9
