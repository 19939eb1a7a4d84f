import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from benchfleet.backends.base import HostUnavailable, StepLog
from benchfleet.backends.bundle import folder_manifest
from benchfleet.store.raw import StoreUnavailable


def test_a_named_worker_refuses_the_trials_of_local(worker_site):
    worker_site.settings = replace(worker_site.settings, host_name="h100")
    measured = worker_site.measure(worker_site.trial('touch "$1/ran"'))
    assert (measured.status, (worker_site.shared / "ran").exists()) == ("cancelled", False)
    assert "Airflow ran it on h100" in measured.status_reason


def test_a_full_disk_is_named_before_anything_starts(worker_site):
    (worker_site.host_home / "host").mkdir(parents=True)
    (worker_site.host_home / "host/reserve").symlink_to("/dev/full")
    with pytest.raises(HostUnavailable, match=r"No space left on device. Free some space in"):
        worker_site.trial("true").start("provision")


def test_the_host_side_alone_takes_the_jobs_env_from_its_own(worker_site, tmp_path):
    spec = worker_site.trial("""echo "{\\"samples\\": $COUNT}" """, env={"COUNT": "3"}).spec
    (tmp_path / "spec.json").write_text(spec.as_json())
    command = [sys.executable, "-m", "benchfleet.trial", "run", tmp_path / "spec.json"]
    env = os.environ | {
        "BENCHFLEET_HOME": str(worker_site.host_home),
        "BENCHFLEET_HOST_ROOT": str(worker_site.root),
    }
    assert "set COUNT" in subprocess.run(command, env=env, capture_output=True, text=True).stderr
    folder = subprocess.run(command, env=env | {"COUNT": "4"}, capture_output=True, text=True).stdout.strip()
    assert json.loads(Path(folder, "measurement.json").read_text())["samples"] == 4


def test_giving_up_never_replaces_a_measurement_that_cannot_be_read_just_now(worker_site, monkeypatch):
    measured = worker_site.measure(driver := worker_site.trial("true"))
    with monkeypatch.context() as outage:
        outage.setattr(driver.store, "read", Mock(side_effect=StoreUnavailable("down")))
        driver.record_no_measurement(HostUnavailable("gone"))
    assert driver.record_no_measurement(HostUnavailable("gone")) == driver.stored() == measured


def test_a_sensors_own_timeout_stops_the_cooldown(worker_site):
    from airflow.sdk.exceptions import AirflowSensorTimeout

    from benchfleet.airflow.operators import CooldownSensor, TrialConfig

    worker_site.measure(worker_site.trial("true"))  # A rest counts from the job before.
    driver = worker_site.trial("true", suite={"cooldown": {"fixed_s": 600}})
    config = TrialConfig(suite="test", job={"name": "job", "command": ["true"]})
    driver.start("cooldown")
    with pytest.raises(AirflowSensorTimeout):
        CooldownSensor(task_id="cooldown", trial=config, timeout=1).step._wait({}, driver, None)
    assert "timeout of 1 s" in driver.measurement(driver.wait("cooldown", StepLog())).status_reason


def test_suites_beside_a_suite_are_not_copied_but_other_yaml_is(worker_site, tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    for name, text in {
        "a.yaml": "name: a\njobs:\n",
        "b.yml": '{"jobs": []}',
        "model.yaml": "layers: 3",
    }.items():
        (folder / name).write_text(text)
    assert list(folder_manifest(folder, worker_site.settings)) == ["model.yaml"]


def test_a_job_inherits_the_users_variables_and_gets_ours_only_by_listing_them(worker_site, monkeypatch):
    names = ["AWS_SECRET_ACCESS_KEY", "BENCHFLEET_WAREHOUSE", "HF_TOKEN", "PGI", "PGPASSWORD", "TEAMS"]
    for name in names:
        monkeypatch.setenv(name, "sesame")
    (worker_site.suite_dir / "other.yaml").write_text('{"notify": {"env": "TEAMS"}, "env": {"PGI": "1"}}')

    def seen(**job):
        worker_site.measure(worker_site.trial('env | grep =sesame | cut -d= -f1 | sort > "$1/seen"', **job))
        return (worker_site.shared / "seen").read_text().split()

    assert seen() == ["HF_TOKEN", "PGI"]
    assert seen(secrets=names) == names
