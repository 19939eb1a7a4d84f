"""What a host does about its reservation and its disk."""

import errno
from datetime import UTC, datetime

import pytest

from benchfleet.campaign.specs import spec_of
from benchfleet.settings import Settings
from benchfleet.suite.campaign import TrialConfig
from benchfleet.suite.fleet import Fleet
from benchfleet.trial import steps
from benchfleet.trial.host import state
from benchfleet.trial.node import Node
from benchfleet.trial.sensors.gpu import GpuSystem


def host_and_trial(folder, entry=None, **job):
    worker = Node(Settings(folder / "home", folder, folder), find_gpus=lambda _: GpuSystem())
    config = TrialConfig(suite="suite", job={"name": "job", "command": ["true"]} | job)
    trial = config.trial(
        folder / "dag.py", Fleet(hosts={"local": entry or {}}), "run", datetime.now(UTC), "manual"
    )
    return worker, spec_of(trial, worker.settings, datetime.now(UTC))


def test_a_release_that_fails_is_tried_again(tmp_path):
    booked = tmp_path / "booked"
    worker, trial = host_and_trial(
        tmp_path, {"reserve": ["mkdir", str(booked)], "release": ["rmdir", str(booked)]}
    )
    steps.provision(worker, trial)
    (booked / "in-the-way").touch()
    assert "not released" in steps.restore(worker, trial.id)[0]
    (booked / "in-the-way").unlink()
    assert (steps.restore(worker), booked.exists()) == ([], False)


def test_a_host_that_someone_else_reserved_is_skipped_and_not_released(tmp_path):
    (booked := tmp_path / "booked").mkdir()
    worker, trial = host_and_trial(
        tmp_path, {"reserve": ["mkdir", str(booked)], "release": ["rmdir", str(booked)]}
    )
    with pytest.raises(steps.TrialEnded, match="could not be reserved"):
        steps.provision(worker, trial)
    assert (worker.outbox.finished(trial.id).status, booked.exists()) == ("cancelled", True)


def test_a_hand_written_trial_that_lost_its_preparation_is_suspect(tmp_path):
    worker, trial = host_and_trial(tmp_path)
    measurement = steps.measure(worker, trial.model_copy(update={"earlier_steps": ["cooldown"]}))
    assert [(finding.code, finding.verdict) for finding in measurement.findings] == [
        ("not_prepared", "suspect")
    ]


def test_a_cancelled_trial_still_runs_its_after_commands(tmp_path):
    job = {"command": ["sh", "-c", "echo go; sleep 600"], "after": [["sh", "-c", "sleep 0.6; touch cleaned"]]}
    worker, trial = host_and_trial(tmp_path, **job)
    worker.echo = lambda _: setattr(worker, "stop_reason", "Cancelled.")
    assert steps.measure(worker, trial).status == "cancelled"
    assert (tmp_path / "cleaned").exists()


def test_a_disk_too_full_for_the_lease_fails_the_trial_with_that_reason(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(state, "write_atomically", full)
    measurement = steps.measure(*host_and_trial(tmp_path))
    assert (measurement.status, "No space left" in measurement.status_reason) == ("failed", True)
