"""Trials to load, and warehouses to load them into."""

import json
import random
from datetime import UTC, datetime, timedelta

import pytest

from benchfleet.results.migrate import migrate
from benchfleet.schema.measurement import Measurement
from benchfleet.settings import Settings
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.suite.case import case_id

FIRST_NIGHT = datetime(2025, 3, 1, 2, tzinfo=UTC)
DATABASES = ["sqlite", "postgresql"]


def trial(night=0, repetition=1, host="a", job="resnet", suite="nightly", parameters=None, **fields):
    case = case_id(suite, job, parameters or {})
    defaults = {
        "trial_id": f"{case}-{night}-{host}-{repetition}",
        "campaign_id": f"{suite}-{night}",
        "started_at": FIRST_NIGHT + timedelta(days=night, minutes=repetition),
        "framework": (parameters or {}).get("framework"),
        "status": "succeeded",
        "verdict": "trusted",
        "duration_s": 100.0,
    }
    names = {"case_id": case, "suite": suite, "job": job, "host": host, "repetition": repetition}
    return Measurement(parameters=json.dumps(parameters or {}, sort_keys=True), **names, **defaults | fields)


def history(durations_s, host="a", first_night=0, repetitions=3, **fields):
    """One night for each duration, with 0.2% of noise."""
    noise = random.Random(f"{host} {first_night} {fields}")
    return [
        trial(night, repetition, host, duration_s=duration_s * noise.gauss(1, 0.002), **fields)
        for night, duration_s in enumerate(durations_s, first_night)
        for repetition in range(1, repetitions + 1)
    ]


def new_settings(request, folder):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    return Settings(home=folder, include=folder, warehouse_url=url)


def migrated(settings):
    warehouse = Warehouse.of(settings)
    migrate(warehouse)
    return warehouse


@pytest.fixture(params=DATABASES)
def settings(request, tmp_path):
    return new_settings(request, tmp_path)


@pytest.fixture
def warehouse(settings):
    return migrated(settings)
