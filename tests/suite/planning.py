from datetime import UTC, datetime
from pathlib import Path

from benchfleet.suite.campaign import Campaign, CampaignRequest
from benchfleet.suite.files import validate_block
from benchfleet.suite.fleet import Fleet
from benchfleet.suite.placeholders import fill_command
from benchfleet.suite.suite import Suite

NOW = datetime(2025, 3, 1, 22, 0, tzinfo=UTC)


def plan(job=None, given=None, fleet=None, request=None, key="key", **suite):
    suite = {"name": "suite", "jobs": [{"name": "job", "command": ["run"]} | (job or {})]} | suite
    request = CampaignRequest(variables=given or {}, **request or {})
    return Campaign.plan(
        validate_block(suite, Suite), Path("s.yaml"), Fleet(hosts=fleet or {}), request, key, NOW, "test"
    )


def commands(campaign):
    return [fill_command(case.job.command, case.preview_values) for case in campaign.cases]
