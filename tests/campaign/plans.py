from datetime import UTC, datetime
from pathlib import Path

from benchfleet.suite.campaign import Campaign, CampaignRequest
from benchfleet.suite.fleet import Fleet
from benchfleet.suite.suite import Suite

NOW = datetime(2026, 3, 2, 2, 0, tzinfo=UTC)


def planned_campaign(fleet=None, **keys):
    job = {"name": "job", "command": ["true", "{n}"], "matrix": {"n": [1, 2]}}
    suite = Suite.model_validate({"name": "suite", "jobs": [job]} | keys)
    return Campaign.plan(
        suite, Path("suite.yaml"), Fleet(hosts=fleet or {}), CampaignRequest(), "run", NOW, "manual"
    )


def measured(trial, duration_s=10.0):
    measurement = trial.unmeasured("succeeded", None)
    measurement.duration_s, measurement.started_at = duration_s, NOW
    measurement.explain_nulls("Not measured.")
    return measurement
