"""One trial, as a hand-written DAG or `benchfleet measure` describes it."""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from benchfleet.errors import BadInput
from benchfleet.suite.base import Identifier, Name, Placeholder, PositiveCount, Text
from benchfleet.suite.campaign import Campaign, CampaignRequest, Trial
from benchfleet.suite.conditions import Conditions
from benchfleet.suite.fleet import LOCAL, Fleet
from benchfleet.suite.job import Job, Wrapper
from benchfleet.suite.resources import Resource
from benchfleet.suite.suite import Suite


class TrialConfig(Conditions):
    suite: Name
    """The `suite` of its result."""
    job: Job
    variables: dict[str, Any] = {}
    """Values for the job's variables."""
    host: Name = LOCAL
    repetition: PositiveCount = 1
    sampling: dict[str, float | Placeholder] = {}
    resources: dict[Identifier, Resource] = {}
    wrappers: dict[Text, Wrapper] = {}

    def trial(self, defined_in: Path, fleet: Fleet, key: str, now: datetime, trigger: str) -> Trial:
        """Trials with the same suite, key and time are of one campaign."""
        shared = {name: value for name, value in self if name in Suite.model_fields and name != "variables"}
        suite = Suite(name=self.suite, hosts=[self.host], jobs=[self.job], repetitions=1, **shared)
        campaign = Campaign.plan(
            suite, defined_in, fleet, CampaignRequest(variables=self.variables), key, now, trigger
        )
        if len(campaign.cases) > 1 or list(campaign.hosts) != [self.host]:
            raise BadInput("a TrialConfig is one case on one host; make one for each, or write a suite")
        trial = campaign.trial(self.host, 0)
        trial_id = f"{campaign.id}-{self.host}-{trial.case.id[:8]}-{self.repetition}"
        return replace(trial, id=trial_id, repetition=self.repetition)
