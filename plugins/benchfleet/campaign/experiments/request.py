"""Planning an experiment's campaign from what the command line or the trigger form asks for."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from benchfleet.campaign.experiments.readings import directed_metric, experiment_of
from benchfleet.errors import BadInput, located, suggest
from benchfleet.schema.metrics import PER_STEP_METRICS
from benchfleet.schema.outcome import ExperimentKind
from benchfleet.schema.speedups import SPEEDUPS
from benchfleet.settings import Settings
from benchfleet.suite.base import next_occurrence
from benchfleet.suite.campaign import Campaign, CampaignRequest
from benchfleet.suite.case import Case, counterparts, names_used
from benchfleet.suite.experiment import (
    DEFAULT_MAX_TRIALS,
    DEFAULT_TUNE_BUDGET_S,
    FIELD_PREFIX,
    LEARNING_ROUNDS,
    NUDGED_ROUNDS,
    Experiment,
    ExperimentRequest,
    Side,
    TunePlan,
)
from benchfleet.suite.files import validate_block
from benchfleet.suite.placeholders import denotes
from benchfleet.suite.suite import Repository, Suite
from benchfleet.trial.resources.base import ResourceContext
from benchfleet.trial.resources.provide import fill_resource, naming_errors, resources_of
from benchfleet.trial.resources.repository import check_revision, commits_between

Planner = Callable[[Suite, CampaignRequest], Campaign]
# Each value's images and packages are resolved before the first trial.
_MOST_VALUES = 500
_TUNING_STOP = {"stop_within_pct": 2.0, "stop_after_s": 8.0}
_TUNING_METRICS = PER_STEP_METRICS | {
    "speed": None,
    "energy": "gpu_energy_per_step_j",
    "cost": "cost_per_step_usd",
    "duration_s": None,
}
"""What `tune` judges in place of each name. The totals of a stopped trial are mostly its start-up."""


def request_in(form: Mapping[str, Any]) -> ExperimentRequest | None:
    """Returns the experiment that a run's config asks for, or None if it leaves those fields empty."""
    stripped = {name: value.strip() if isinstance(value, str) else value for name, value in form.items()}
    fields = {
        name.removeprefix(FIELD_PREFIX).replace("-", "_"): value
        for name, value in stripped.items()
        if name.startswith(FIELD_PREFIX) and value not in ("", []) and value is not False
    }
    return validate_block(fields, ExperimentRequest) if fields else None


def plan_experiment(
    settings: Settings, suite: Suite, request: CampaignRequest, asked: ExperimentRequest, plan: Planner
) -> Campaign:
    """Returns the campaign of an A/B, a night's rerun, a bisection or a tuning, on one host.

    `plan` plans an ordinary campaign. A bisection of commits has only its two ends until `with_commits`.
    """
    budget_s = asked.time_budget_s or suite.time_budget_s
    suite = suite.model_copy(update={"each_node": False, "repetitions": 1, "time_budget_s": budget_s})
    request = request.model_copy(update={"repetitions": None})
    has_commits = asked.resource or asked.good or asked.bad or asked.change or asked.between
    if asked.tune or asked.tune_vary or asked.total_steps or asked.total_tokens or asked.price_usd_per_hour:
        if has_commits or asked.vary or asked.bisect_vary:
            raise BadInput("ask for a tuning alone, without an A/B or a bisection")
        return _plan_tuning(suite, request, asked, plan)
    if asked.vary and (has_commits or asked.bisect_vary):
        raise BadInput("ask for an A/B or for a bisection, not for both")
    if asked.bisect_vary and has_commits:
        raise BadInput("bisect a variable's values or a repository's commits, not both")
    if asked.vary or asked.bisect_vary:
        return _plan_values(suite, request, asked, plan)
    if asked.change or asked.between:
        return _plan_between_nights(settings, suite, request, asked, plan)
    if not (asked.resource and asked.good and asked.bad):
        raise BadInput("an experiment needs `vary`, or `resource` with `good` and `bad`, or `change`")
    campaign = plan(suite, request)
    case = _case_to_bisect(_matching_cases(campaign.cases, asked.where), suite, asked.resource)
    ends = [Side(name=asked.good), Side(name=asked.bad)]
    return _as_experiment(campaign, asked, "bisect", asked.resource, ends, [case])


def with_commits(campaign: Campaign, values: dict[str, Any], context: ResourceContext) -> Campaign:
    """Returns a bisection of commits with a side for each between its ends, and any other campaign as it is.

    It refuses an A/B or a bisection of a revision that doesn't exist. `values` are those of the placeholders
    that depend on the machine.
    """
    if (experiment := campaign.experiment) is None or experiment.kind == "confirm":
        return campaign
    if experiment.kind != "bisect" or experiment.side_noun == "value":
        _check_revisions(campaign.cases, values, context)
        return campaign
    case, name, (good, bad) = campaign.cases[0], experiment.varied, experiment.sides
    resource = fill_resource(case.suite.resources[name], case.values | values)
    assert isinstance(resource, Repository)
    with naming_errors(name, resource, context):
        commits = commits_between(resource, good.name, bad.name, context)
    sides = [
        Side(name=commit, title=subject, merged=merged, pins={name: {"commit": commit}})
        for commit, subject, merged in commits
    ]
    return campaign.changed(experiment=experiment.model_copy(update={"sides": sides}))


def with_budget(campaign: Campaign, asked: ExperimentRequest) -> Campaign:
    """Returns an experiment that is being resumed, with the budgets and `allow_changed` now asked for.

    Its tests stay valid however long they go on, so the budget may grow.
    """
    experiment = experiment_of(campaign)
    most = max(asked.max_trials or 0, experiment.max_trials)
    allows_changed = experiment.allows_changed or bool(asked.allow_changed)
    return campaign.changed(
        experiment=experiment.model_copy(update={"max_trials": most, "allows_changed": allows_changed}),
        suite=campaign.suite.model_copy(
            update={"time_budget_s": asked.time_budget_s or campaign.suite.time_budget_s}
        ),
    )


def _check_revisions(cases: Sequence[Case], values: dict[str, Any], context: ResourceContext) -> None:
    """Raises BadInput if a case's repository answers this machine, and doesn't have the case's revision."""
    repositories: dict[str, tuple[str, Repository]] = {}
    for case in cases:
        for name, declared in resources_of(case).items():
            with suppress(BadInput):  # Only the host has the values of some placeholders.
                if isinstance(resource := fill_resource(declared, case.values | values), Repository):
                    repositories[resource.model_dump_json()] = name, resource
    for name, resource in repositories.values():
        with naming_errors(name, resource, context):
            check_revision(resource, context)


def varied_values(text: str) -> tuple[str, list[str]]:
    """Returns the name and the values in `NAME=V1,V2,…`."""
    name, _, listed = map(str.strip, text.partition("="))
    return name, [value.strip() for value in listed.split(",")]


def _plan_values(suite: Suite, request: CampaignRequest, asked: ExperimentRequest, plan: Planner) -> Campaign:
    """Plans an A/B or a bisection whose sides are values of one variable."""
    name, values = varied_values(asked.vary or asked.bisect_vary or "")
    if asked.vary and len(values) != 2:
        raise BadInput(f"vary: write {asked.vary!r} as NAME=A,B, with exactly two values")
    if asked.bisect_vary and not 2 <= len(set(values)) == len(values) <= _MOST_VALUES:
        raise BadInput(f"vary: write NAME=V1,V2,… with 2 to {_MOST_VALUES} different values, in their order")
    first, *others = (
        plan(suite, request.model_copy(update={"variables": request.variables | {name: value}}))
        for value in values
    )
    for other in others:
        counterparts(first.cases, other.cases, name)  # Refuses cases that can't be paired.
    readers = {job.name for job in first.suite.jobs if name in names_used(suite, job)}
    if not (
        cases := [case for case in _matching_cases(first.cases, asked.where) if case.job.name in readers]
    ):
        raise BadInput(f"vary: none of the jobs that run reads {name}, so the sides would be the same")
    sides = [Side(name=value, variables={name: value}) for value in values]
    if asked.vary:
        return _as_experiment(first, asked, "ab", name, sides, cases)
    return _as_experiment(first, asked, "bisect", name, sides, [_only_case(cases, name)])


def _plan_tuning(suite: Suite, request: CampaignRequest, asked: ExperimentRequest, plan: Planner) -> Campaign:
    """Plans the tuning of one case, whose job is probed, and is stopped once it has been measured."""
    if asked.total_steps and asked.total_tokens:
        raise BadInput("give the whole run's steps or its tokens, not both")
    varied = [varied_values(text) for text in asked.tune_vary]
    request = request.model_copy(
        update={"variables": request.variables | {n: texts[0] for n, texts in varied}}
    )
    budget_s = suite.time_budget_s or DEFAULT_TUNE_BUDGET_S["suite"]
    cases = _matching_cases(plan(suite, request).cases, asked.where)
    if len(cases) > 1:
        raise BadInput(f"there are {len(cases)} cases, and tune takes one; choose it with --job and --where")
    [case] = cases
    options = {} if isinstance(case.job.probe, bool) else case.job.probe
    changed: dict[str, Any] = {}
    if case.settings.timeout_s is None:  # A setting that hangs must not take the whole budget.
        changed["timeout_s"] = max(budget_s / 3, 60.0)
    if not any(name.startswith("stop_") for name in options):
        changed["probe"] = options | _TUNING_STOP
    job = case.job.model_copy(update=changed)
    suite = suite.model_copy(update={"jobs": [job], "warmup_trials": 0, "time_budget_s": budget_s})
    campaign = plan(suite, request.model_copy(update={"jobs": None}))
    metric = _TUNING_METRICS.get(asked.metric or "", asked.metric)
    asked = asked.model_copy(update={"metric": metric, "fail_above_pct": 5})
    tune = TunePlan(
        values=_tuning_values(case, varied),
        **asked.model_dump(include={"total_steps", "total_tokens", "price_usd_per_hour"}),
    )
    campaign = _as_experiment(
        campaign, asked, "tune", job.name, [tune.side(0)], [replace(case, job=job)], tune=tune
    )
    [host] = campaign.hosts.values()
    for combination in campaign.cases:
        combination.check_values()
    if (metric or "").startswith("cost_") and not (tune.price_usd_per_hour or host.price_usd_per_hour):
        raise BadInput("metric: a cost needs a price; give --price-usd-per-hour")
    return campaign


def _tuning_values(case: Case, varied: Sequence[tuple[str, list[str]]]) -> list[tuple[str, list[Any]]]:
    """Returns each varied variable with its typed values, or raises BadInput if it can't be tuned."""
    variables, typed = case.suite.variables | case.job.variables, {}
    for name, texts in varied:
        if name not in case.parameters or name not in variables:
            raise BadInput(f"vary: the job doesn't read {name}, so its values would all be the same")
        if isinstance(variables[name].default, list):
            raise BadInput(f"vary: {name} is a list; tune takes variables that have one value")
        if name in typed or name in SPEEDUPS:
            raise BadInput(f"vary: {name} is {'given twice' if name in typed else 'a speed-up; rename it'}")
        with located(f"vary: {name}"):
            typed[name] = [variables[name].parse(text) for text in texts]
        if not 2 <= len(set(map(str, typed[name]))) == len(texts):
            raise BadInput(f"vary: write {name}=V1,V2,… with two or more different values, today's first")
    if (count := math.prod(map(len, typed.values()))) > _MOST_VALUES:
        raise BadInput(f"vary: the values make {count:,} combinations, and the limit is {_MOST_VALUES}")
    return list(typed.items())


def _plan_between_nights(
    settings: Settings, suite: Suite, request: CampaignRequest, asked: ExperimentRequest, plan: Planner
) -> Campaign:
    """Plans a rerun or a bisection between two stored trials, which say the case and its host."""
    from benchfleet.campaign.experiments.confirm import StoredTrial, moved_repositories
    from benchfleet.results.decisions import trials_around
    from benchfleet.results.filters import Filter
    from benchfleet.results.migrate import open_warehouse
    from benchfleet.results.results import Results
    from benchfleet.store.raw import Store

    results, trial_ids = Results.of(open_warehouse(settings), Store.of(settings)), asked.between
    if trial_ids is None:
        change, trial_ids = trials_around(results.select(Filter({"suite": [suite.name]})), asked.change or "")
        asked = asked.model_copy(update={"metric": asked.metric or change.metric})
    before, after = (StoredTrial.of(results, suite.name, trial_id) for trial_id in trial_ids)
    as_stored = {
        "jobs": [after.trial["job"]],
        "hosts": [after.trial["host"]],
        "variables": after.variables(suite),
    }
    campaign = plan(suite, request.model_copy(update=as_stored))
    if not (cases := [case for case in campaign.cases if case.id == after.trial["case_id"]]):
        raise BadInput(f"the suite no longer has the case of the trial {after.trial['trial_id']}")
    good, bad = before.side(cases[0]), after.side(cases[0])
    experiment_fields: dict[str, Any] = {"between": trial_ids}
    if asked.between:
        experiment_fields["follows"] = bad.name
        if suite.stop_at and after.started_at:  # The hosts are wanted back when the night ends.
            night_ends_at = next_occurrence(suite.stop_at, after.started_at, suite.timezone)
            campaign.deadline = min(night_ends_at, campaign.deadline or night_ends_at)
        if not asked.resource:
            return _as_experiment(
                campaign, asked, "confirm", "environment", [good, bad], cases, **experiment_fields
            )
    moved = [name for name in moved_repositories(good, bad) if asked.resource in (None, name)]
    when = f"between {good.name} and {bad.name}"
    if not moved:
        raise BadInput(f"there is nothing to bisect: no commit of {asked.resource or 'the job'} came {when}")
    if len(moved) > 1:
        raise BadInput(f"{' and '.join(moved)} each moved {when}; choose one as the resource")
    ends = [Side(name=side.pins[moved[0]]["commit"]) for side in (good, bad)]
    return _as_experiment(
        campaign, asked, "bisect", moved[0], ends, cases, pins=bad.pins, **experiment_fields
    )


def _case_to_bisect(cases: Sequence[Case], suite: Suite, name: str) -> Case:
    repositories = [name for name, resource in suite.resources.items() if isinstance(resource, Repository)]
    if name not in repositories:
        raise BadInput(f"resource: the suite has no repository {name!r}; {suggest(name, repositories)}")
    if not (users := [case for case in cases if name in case.resources]):
        raise BadInput(f"resource: none of the jobs that run uses {name}")
    return _only_case(users, name)


def _only_case(users: Sequence[Case], name: str) -> Case:
    if len(users) > 1:
        raise BadInput(
            f"{len(users)} cases use {name}, and a bisection runs one; choose it with --job and --where"
        )
    return users[0]


def _matching_cases(cases: Sequence[Case], where: Sequence[str]) -> list[Case]:
    for name, _, text in (map(str.strip, condition.partition("=")) for condition in where):
        cases = [case for case in cases if name in case.parameters and denotes(text, case.parameters[name])]
        if not cases:
            raise BadInput(f"where: no case is left with {name}={text}; `benchfleet plan` lists them")
    return list(cases)


def _as_experiment(
    campaign: Campaign,
    asked: ExperimentRequest,
    kind: ExperimentKind,
    varied: str,
    sides: list[Side],
    cases: Sequence[Case],
    **experiment_fields: Any,
) -> Campaign:
    if asked.metric:
        directed_metric(campaign.suite, asked.metric)
    judges_learning = kind not in ("bisect", "confirm") or asked.metric == "learning"
    has_learning_runs = any(case.has_learning_runs for case in cases)
    given = {"threshold_pct": asked.fail_above_pct, "confidence_pct": asked.confidence_pct}
    experiment = Experiment(
        kind=kind,
        varied=varied,
        sides=sides,
        case_ids=[case.id for case in cases],
        metric=asked.metric,
        max_trials=asked.max_trials or DEFAULT_MAX_TRIALS[kind],
        learning_rounds=len(LEARNING_ROUNDS + NUDGED_ROUNDS) if judges_learning and has_learning_runs else 0,
        allows_changed=bool(asked.allow_changed),
        **{name: value for name, value in given.items() if value is not None},
        **experiment_fields,
    )
    host = min(campaign.hosts, key=lambda name: campaign.why_closed(name, campaign.started_at) is not None)
    return campaign.changed(experiment=experiment, hosts={host: campaign.hosts[host]})
