import os
import sys
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import pytest

from benchfleet.errors import BenchfleetError
from benchfleet.suite.campaign import Campaign, CampaignRequest
from benchfleet.suite.fleet import Fleet, Host
from benchfleet.suite.suite import Suite
from benchfleet.trial.resources.base import ResourceContext
from benchfleet.trial.resources.provide import pin_resources, provide
from benchfleet.trial.secrets import Secrets


def no_engine(url, connection_id):
    raise BenchfleetError("this machine has no Docker engine")


class Lab:
    """A control worker and hosts, each with its own home."""

    def __init__(self, folder):
        self.folder, self._nights = folder, count()
        (suite_dir := folder / "suite").mkdir()
        self.values = {"suite_dir": str(suite_dir), "workloads": str(suite_dir), "python": sys.executable}
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "PIP_NO_INDEX": "1",
            "PIP_CONFIG_FILE": os.devnull,
            "GIT_ALLOW_PROTOCOL": "file:http",
        }
        self.site = ResourceContext(
            folder, Host(), "", "trial", suite_dir, env, Secrets(["hunter2-token"]), no_engine
        )

    def write(self, name, text):
        (path := self.site.suite_dir / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def plan(self, resources, hosts=("a", "b"), site=None, **job):
        job = {"name": "job", "command": ["true"], "needs": list(resources)} | job
        suite = Suite(name="suite", hosts=list(hosts), resources=resources, jobs=[job])
        fleet, night = Fleet(hosts=dict.fromkeys("ab", Host())), str(next(self._nights))
        campaign = Campaign.plan(
            suite, Path("suite.yaml"), fleet, CampaignRequest(), night, datetime.now(UTC), "test"
        )
        campaign.pins = pin_resources(campaign, self.values, self._at("control", campaign, site))
        return Campaign.model_validate_json(campaign.model_dump_json())

    def provide(self, campaign, host="a", case=0):
        case = campaign.cases[case]
        return provide(case, case.values | self.values, campaign.pins, self._at(host, campaign))

    def _at(self, host, campaign, site=None):
        return replace(site or self.site, home=self.folder / host, campaign_id=campaign.id)


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)
