"""Trials of load.py through the steps that the operators call, with tuning off."""

import tempfile
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from uuid import uuid4

from benchfleet.campaign.specs import spec_of
from benchfleet.settings import SHIPPED, Settings
from benchfleet.suite.campaign import TrialConfig
from benchfleet.suite.fleet import Fleet
from benchfleet.trial import steps
from benchfleet.trial.node import Node

LOAD = str(Path(__file__).with_name("load.py"))


@contextmanager
def fresh_worker():
    with tempfile.TemporaryDirectory() as home:
        yield Node(Settings(Path(home), SHIPPED / "include"))


def run_trial(worker, *arguments, cooldown=None):
    job = {"name": "load", "command": ["{python}", LOAD, *arguments], "gpus": 1}
    config = TrialConfig(suite="benchmark", job=job, cooldown=cooldown or {})
    trial = config.trial(Path(LOAD), Fleet(), uuid4().hex, datetime.now(UTC), "manual")
    spec = spec_of(trial, worker.settings, datetime.now(UTC))
    steps.cooldown(worker, spec)
    measurement = steps.measure(worker, spec)
    assert measurement.status == "succeeded", measurement.status_reason
    return measurement
