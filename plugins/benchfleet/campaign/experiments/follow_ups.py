"""What a suite with `confirm` starts by itself: a rerun after a worse night, and a bisection after that."""

from collections.abc import Callable
from typing import Any

from benchfleet.campaign.experiments.nights import ELSEWHERE, StoredTrial, moved_repositories
from benchfleet.campaign.experiments.readings import experiment_of
from benchfleet.errors import BadInput
from benchfleet.results.filters import Filter
from benchfleet.results.messages import listed
from benchfleet.results.results import Results
from benchfleet.schema.answer import Answer
from benchfleet.stats.suspects import find_suspects
from benchfleet.store.decisions import MarkedChanges, decide, read_decisions
from benchfleet.suite.base import digest
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.case import Case
from benchfleet.suite.experiment import as_form
from benchfleet.suite.names import case_name

Start = Callable[[dict[str, Any]], None]
"""Starts a run of the suite with this config. The same config twice starts one."""


def after_night(results: Results, campaign: Campaign, start: Start, tell: Callable[[str], None]) -> None:
    """A step is looked into once, on one host, however many show it and for however many nights."""
    if not (confirm := campaign.suite.confirm):
        return
    selection = results.select(Filter({"suite": [campaign.suite.name]}))
    # One that no trial has reported yet has no history to look at.
    trials, metrics = selection.histories_with([m for m in confirm.metrics if m in selection.every_metric])
    cases = {case.id: case for case in campaign.cases}
    seen = set(read_decisions(results.warehouse, "looked_into", MarkedChanges))
    reruns, remarks = 0, {}
    for suspect in find_suspects(trials, campaign.id, metrics, confirm.above_pct):
        good, bad = (trials.iloc[row] for row in (suspect.good_row, suspect.bad_row))
        key = digest([bad["history_id"], good["campaign_id"]])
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
    """A rerun has today's job on both sides, and can only put back commits, images and packages."""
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
    """Without the revisions and the images' names, which pins stand in for."""
    resources = {
        name: case.suite.resources[name].model_dump(exclude={"revision", "image"}) for name in case.resources
    }
    return case.job.model_dump(include={"command", "before", "workdir", "derived"}), resources
