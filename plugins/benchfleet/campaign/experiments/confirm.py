"""What a suite with `confirm` starts by itself: a rerun after a worse night, and a bisection after that."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from benchfleet.campaign.experiments.readings import experiment_of
from benchfleet.campaign.storage import read_campaign
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.results.filters import Filter
from benchfleet.results.messages import listed
from benchfleet.results.results import Results
from benchfleet.schema.outcome import Answer
from benchfleet.stats.history.changes import find_suspects
from benchfleet.stats.trials import json_object, plain_value
from benchfleet.store.decisions import MarkedChanges, decide, read_decisions
from benchfleet.suite.base import case_name, digest
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.case import Case
from benchfleet.suite.experiment import Side, as_form
from benchfleet.suite.suite import Repository, Suite
from benchfleet.trial.resources.provide import pin_key, resources_of
from benchfleet.trial.resources.repository import is_commit

ELSEWHERE = "Look at the host, the data, and files in the suite's own folder"
"""The advice for a slowdown that is not in the code. A rerun can't put these back."""
# Unlike a commit, these come out of a build, so a rebuilt night is checked against them.
_BUILT = ("image_digest", "packages_sha256")
Start = Callable[[dict[str, Any]], None]
"""Starts a run of the suite with this config. The same config twice starts one."""


@dataclass(frozen=True)
class StoredTrial:
    """A trial of an earlier night, whose commits, images and packages can be put back for a rerun."""

    trial: Mapping[str, Any]
    """A row of `results`."""
    campaign: Campaign | None
    """None if the store has none, as for imported trials."""

    @classmethod
    def of(cls, results: Results, suite: str, trial_id: str) -> Self:
        """Reads the trial and its campaign. Raises BadInput if the suite has no such trial."""
        matching = results.trials(trial_id=trial_id, suite=suite)
        if matching.empty:
            raise BadInput(f"the warehouse has no trial {trial_id!r} of the suite {suite}")
        trial, campaign = {str(name): plain_value(value) for name, value in matching.iloc[0].items()}, None
        with suppress(BadInput):
            campaign = read_campaign(results.store, trial["campaign_id"])
        return cls(trial, campaign)

    @property
    def started_at(self) -> datetime | None:
        """When its campaign started, if that is known."""
        return self.campaign.started_at if self.campaign else None

    @property
    def case(self) -> Case | None:
        """Its case as the suite had it then, if that is known."""
        cases = self.campaign.cases if self.campaign else ()
        return next((case for case in cases if case.id == self.trial["case_id"]), None)

    def variables(self, suite: Suite) -> dict[str, Any]:
        """Returns the values that it gave to the variables that the suite still has."""
        given = self.campaign.variables if self.campaign else json_object(self.trial["parameters"])
        return {name: value for name, value in given.items() if name in suite.all_variables()}

    def side(self, case: Case) -> Side:
        """Returns its environment as a side of an experiment on today's case.

        The side pins only that case's resources, and can add nothing to the suite.
        """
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
    """Returns the names of the repositories that are at another commit on the two sides."""
    return [name for name, pin in bad.pins.items() if "commit" in pin and good.pins.get(name, pin) != pin]


def after_night(results: Results, campaign: Campaign, start: Start, tell: Callable[[str], None]) -> None:
    """Starts a rerun for each case that looks worse tonight, or tells people why there can be none.

    A step is looked into once, on one host, however many show it and for however many nights.
    """
    if not (confirm := campaign.suite.confirm):
        return
    selection = results.select(Filter({"suite": [campaign.suite.name]}))
    # A metric that no trial has reported yet has no history to look at.
    trials, metrics = selection.histories_with([m for m in confirm.metrics if m in selection.every_metric])
    cases = {case.id: case for case in campaign.cases}
    seen = set(read_decisions(results.warehouse, "looked_into", MarkedChanges))
    reruns, remarks = 0, {}
    for suspect in find_suspects(trials, campaign.id, metrics, confirm.above_pct):
        good, bad = (trials.iloc[row] for row in (suspect.good_row, suspect.bad_row))
        # A rerun of speed says nothing of learning, so one step may need both.
        key = digest([bad["history_id"], good["campaign_id"], *["learning"] * (suspect.metric == "learning")])
        if key in seen or bad["case_id"] not in cases:
            continue
        between = [good["trial_id"], bad["trial_id"]]
        why_not = _why_no_rerun(
            cases[bad["case_id"]], *(StoredTrial.of(results, campaign.suite.name, t) for t in between)
        )
        name = case_name(bad["suite"], bad["job"], bad["parameters"])
        what = f"{name} on {bad['host']}, {suspect.metric} {suspect.change_pct:+.1f}%"
        if why_not is None and reruns < confirm.max_cases:
            # Halfway, so that the rerun is as far from its threshold whether the code is at fault or not.
            threshold_pct = round(abs(suspect.change_pct) / 2, 2)
            start(
                as_form(
                    between=between,
                    metric=suspect.metric,
                    fail_above_pct=min(threshold_pct, 50),
                    max_trials=confirm.max_trials,
                )
            )
            decide(results.warehouse, results.store, "looked_into", {key: MarkedChanges.now([], what)})
            reruns += 1
            seen.add(key)
        elif why_not and suspect.is_plain:
            remarks[key] = f"{what}: {why_not}."
            seen.add(key)
    if remarks:
        tell(listed("Worse, and not rerun", list(remarks.values()), "see `benchfleet changes`"))
        records = {key: MarkedChanges.now([], remark) for key, remark in remarks.items()}
        decide(results.warehouse, results.store, "looked_into", records)


def after_experiment(campaign: Campaign, answer: Answer, start: Start) -> None:
    """Starts a bisection of each repository that moved, if a rerun has confirmed a worse night."""
    experiment, confirm = experiment_of(campaign), campaign.suite.confirm
    if answer.outcome == "confirmed" and confirm and confirm.bisect:
        for name in moved_repositories(*experiment.sides):
            between = list(experiment.between or ())
            start(
                as_form(
                    between=between, resource=name, metric=experiment.metric, max_trials=confirm.max_trials
                )
            )


def _why_no_rerun(case: Case, before: StoredTrial, after: StoredTrial) -> str | None:
    """Returns why a rerun would tell nothing, or None if it is worth running.

    A rerun has today's job on both sides, and can only put back commits, images and packages.
    """
    envs = [night.campaign and night.campaign.env_digests.get(case.job.name) for night in (before, after)]
    if (earlier := before.case) and (_definition(earlier) != _definition(case) or envs[0] != envs[1]):
        return f"the suite's job has changed since {before.trial['campaign_id']}, which can't be rebuilt"
    try:
        good, bad = before.side(case), after.side(case)
    except BadInput as error:
        return str(error)
    shared = good.pins.keys() & bad.pins.keys()
    if any(good.pins[name] != bad.pins[name] for name in shared):
        return None
    if changed := [name for name, was in good.environment.items() if bad.environment.get(name) != was]:
        return f"{' and '.join(changed)} changed, and what {good.name} had can't be rebuilt"
    if not shared and not good.environment:
        return "the job has no repository, image or virtual environment to rebuild"
    return f"not in the code, as {good.name} had the same commits, images and packages. {ELSEWHERE}"


def _definition(case: Case) -> Any:
    """Returns what defines a case's job, without the revisions and images that pins stand in for."""
    resources = {
        name: case.suite.resources[name].model_dump(exclude={"revision", "image"}) for name in case.resources
    }
    return case.job.model_dump(include={"command", "before", "workdir", "derived"}), resources
