"""A stored trial's environment, as a side that can be built again."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from benchfleet.campaign.records import read_campaign
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.results.results import Results
from benchfleet.stats.trials import json_object, plain_value
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.case import Case
from benchfleet.suite.experiment import Side
from benchfleet.suite.resources import Repository
from benchfleet.suite.suite import Suite
from benchfleet.trial.resources.declared import pin_key, resources_of
from benchfleet.trial.resources.repository import is_commit

ELSEWHERE = "Look at the host, the data, and files in the suite's own folder"
"""What a rerun can't put back."""
# Unlike a commit, these come out of a build, so a rebuilt night is checked against them.
_BUILT = ("image_digest", "packages_sha256")


@dataclass(frozen=True)
class StoredTrial:
    trial: Mapping[str, Any]
    """A row of `results`."""
    campaign: Campaign | None
    """None if the store has none, as for imported trials."""

    @classmethod
    def of(cls, results: Results, suite: str, trial_id: str) -> Self:
        found = results.trials(trial_id=trial_id, suite=suite)
        if found.empty:
            raise BadInput(f"the warehouse has no trial {trial_id!r} of the suite {suite}")
        trial, campaign = {str(name): plain_value(value) for name, value in found.iloc[0].items()}, None
        with suppress(BadInput):
            campaign = read_campaign(results.store, trial["campaign_id"])
        return cls(trial, campaign)

    @property
    def started_at(self) -> datetime | None:
        return self.campaign.started_at if self.campaign else None

    @property
    def case(self) -> Case | None:
        """As the suite had it then."""
        cases = self.campaign.cases if self.campaign else ()
        return next((case for case in cases if case.id == self.trial["case_id"]), None)

    def variables(self, suite: Suite) -> dict[str, Any]:
        given = self.campaign.variables if self.campaign else json_object(self.trial["parameters"])
        return {name: value for name, value in given.items() if name in suite.all_variables()}

    def side(self, case: Case) -> Side:
        """For today's case. It pins only that case's resources, and can add nothing to the suite."""
        resources, pins = resources_of(case), {}
        if (earlier := self.case) and self.campaign:
            for name, resource in resources_of(earlier).items():
                with suppress(KeyError, BenchfleetError):
                    if type(resources[name]) is type(resource):
                        pins[name] = self.campaign.pins[pin_key(resource, earlier)]
        for name, commit in json_object(self.trial["commits"]).items():
            if isinstance(resources.get(name), Repository):
                if not is_commit(str(commit)):
                    raise BadInput(
                        f"{self.trial['campaign_id']} ran {name} at {commit}, which is not a commit"
                    )
                pins[name] = {"commit": commit}
        built = {name: self.trial[name] for name in _BUILT if self.trial[name]}
        return Side(name=self.trial["campaign_id"], pins=pins, environment=built)


def moved_repositories(good: Side, bad: Side) -> list[str]:
    return [name for name, pin in bad.pins.items() if "commit" in pin and good.pins.get(name, pin) != pin]
