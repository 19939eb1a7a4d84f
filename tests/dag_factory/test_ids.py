"""Two homes that schedule one suite for the same second must not end each other's jobs."""

import json
from datetime import timedelta
from types import SimpleNamespace

import pytest

from benchfleet.airflow.task_context import configured_trial
from benchfleet.campaign import planning
from benchfleet.settings import Settings
from benchfleet.suite.campaign import TrialConfig
from tests.campaign.plans import NOW

JOB = {"name": "train", "command": ["true"]}
RUN_ID = f"scheduled__{NOW.isoformat()}"


def test_a_suite_has_other_ids_in_another_airflow_and_the_same_in_a_retry(tmp_path):
    (path := tmp_path / "nightly.yaml").write_text(json.dumps({"name": "nightly", "jobs": [JOB]}))

    def trial_id(home, started_at=NOW):
        settings, key = Settings(tmp_path / home, tmp_path), f"benchfleet.nightly/{RUN_ID}"
        return planning.plan(settings, path, {}, key, started_at, "scheduled").trial("local", 0).id

    assert trial_id("mine") == trial_id("mine") != trial_id("yours")
    # Two containers can have homes of the same path.
    assert trial_id("mine") != trial_id("mine", NOW + timedelta(milliseconds=3))


@pytest.mark.parametrize(
    ("executor", "count"),
    [
        ("LocalExecutor", 2),
        ("benchfleet.airflow.embedded_executor.EmbeddedExecutor", 2),
        ("CeleryExecutor", 1),
    ],
)
def test_a_hand_written_trial_has_its_homes_id_unless_its_tasks_run_in_several(
    tmp_path, monkeypatch, executor, count
):
    run = SimpleNamespace(dag_id="mine", run_id=RUN_ID, run_after=NOW, run_type="scheduled")
    context = {"dag_run": run, "dag": SimpleNamespace(fileloc=tmp_path / "dags/mine.py")}
    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", executor)
    ids = set()
    for home in ("mine", "yours", "mine"):
        monkeypatch.setenv("BENCHFLEET_HOME", str(tmp_path / home))
        ids.add(configured_trial(TrialConfig(suite="nightly", job=JOB), context).id)
    assert len(ids) == count
