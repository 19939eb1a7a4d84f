"""A campaign: one run of a suite, from which its lanes, its trials and their order follow."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel
from typing_extensions import Self

from benchfleet.errors import BadInput, located, suggest
from benchfleet.schema.measurement import FORMAT_VERSION, Measurement, SetAside, Status
from benchfleet.schema.speedups import SPEEDUPS
from benchfleet.suite.base import (
    Config,
    Count,
    Identifier,
    Name,
    Placeholder,
    PositiveCount,
    Text,
    digest,
    next_occurrence,
)
from benchfleet.suite.case import Case, count_combinations, counterparts, expand
from benchfleet.suite.experiment import Experiment, GridCell, Side
from benchfleet.suite.fleet import LOCAL, Fleet, Host, lane_names
from benchfleet.suite.job import Conditions, Job, UntilPrecise, Wrapper
from benchfleet.suite.placeholders import names_in
from benchfleet.suite.suite import Resource, Suite, refuse_logins

_MAX_TRIALS = 100_000
_WARMUP = 0
"""The repetition number of warm-up trials and learning runs. The others count from 1."""


@dataclass(frozen=True)
class Lane:
    """One queue of a campaign's trials, which run in its order and never overlap.

    A host has one lane. A pool has up to `max_parallel`, and each holds an allocation of its own. A lane runs
    rounds, and a round has each of the lane's cases once.
    """

    name: str
    host: str
    repetitions: range
    cases: range
    """Indexes into the campaign's cases."""
    nodes: Sequence[str | None]
    warmups: int

    def __len__(self) -> int:
        return len(self.nodes) * (self.warmups + len(self.repetitions)) * len(self.cases)

    def round(self, number: int) -> tuple[int, str | None]:
        """Returns the repetition of the lane's nth round, and the node of a pool that it must run on."""
        node, place = divmod(number, self.warmups + len(self.repetitions))
        return _WARMUP if place < self.warmups else self.repetitions[place - self.warmups], self.nodes[node]


def _split_into_lanes(
    host: str, max_lanes: int, cases: int, repetitions: int, warmups: int, nodes: Sequence[str] = ()
) -> list[Lane]:
    """Returns a host's lanes, which share out its nodes, or else its repetitions, or else its cases.

    Rounds stay whole where there are several, so that the sides of a comparison share a node.
    """
    every_round, every_case = range(1, repetitions + 1), range(cases)
    count = min(max_lanes, len(nodes) or (repetitions if repetitions > 1 else cases))

    def lane(index: int, name: str) -> Lane:
        share = slice(index, None, count)
        if nodes:
            return Lane(name, host, every_round, every_case, nodes[share], warmups)
        if repetitions > 1:
            return Lane(name, host, every_round[share], every_case, [None], warmups)
        return Lane(name, host, every_round, every_case[share], [None], warmups)

    return [lane(index, name) for index, name in enumerate(lane_names(host, count))]


class CampaignRequest(Config):
    """What the trigger form or the command line changes of a suite."""

    jobs: list[Text] | None = None
    hosts: list[Text] | None = None
    repetitions: PositiveCount | None = None
    seed: Count | None = None
    note: Text | None = None
    variables: dict[str, Any] = {}


class Campaign(BaseModel):
    """One run of a suite, with all that is needed to work out its trials and their order."""

    format_version: int = FORMAT_VERSION
    id: str
    started_at: datetime
    trigger: str
    suite: Suite
    """The suite with only the chosen jobs, and the repetitions that were asked for."""
    suite_file: Path
    """Relative to `include/` where it lies there, since hosts can have that folder elsewhere."""
    hosts: Annotated[dict[str, Host], AfterValidator(lambda hosts: dict(sorted(hosts.items())))]
    """Sorted by name, since tasks find a host by its index and PostgreSQL reorders stored keys."""
    variables: dict[str, Any]
    seed: int
    note: str | None = None
    deadline: datetime | None = None
    resumption: str | None = None
    """Tells the runs of a resumed campaign from the earlier ones."""
    pins: dict[str, Any] = {}
    """What moving references, such as a branch or an image's tag, stood for when the campaign began."""
    env_digests: dict[str, str] = {}
    """For each job whose environment's values were left out, a check that the suite's file still has them."""
    nodes: dict[str, list[str]] = {}
    """For `each_node`: the nodes that each pool had in service when the campaign began."""
    experiment: Experiment | None = None
    runs: list[str] = []
    """The Airflow runs that began and resumed it, each as DAG_ID/RUN_ID."""

    @classmethod
    def plan(
        cls,
        suite: Suite,
        suite_file: Path,
        fleet: Fleet,
        request: CampaignRequest,
        key: str,
        now: datetime,
        trigger: str,
        home: Path | None = None,
    ) -> Self:
        """Returns a new, checked campaign.

        `key` tells it from others of the same suite and second. Two Airflows give their scheduled runs the
        same key, so the `home` and the fraction of the second count too: a host knows a job only by its id.
        """
        declared = suite.all_variables()
        refuse_logins(request.variables, "")
        for name in request.variables.keys() - declared.keys():
            raise BadInput(f"unknown variable {name!r}; {suggest(name, declared)}")
        for name in set(request.jobs or ()) - {job.name for job in suite.jobs}:
            raise BadInput(f"jobs: unknown job {name!r}; {suggest(name, (job.name for job in suite.jobs))}")
        chosen = {
            "jobs": [job for job in suite.jobs if not request.jobs or job.name in request.jobs],
            "repetitions": request.repetitions or suite.repetitions,
        }
        seeds = (request.seed, suite.seed, int(digest([suite.name, key, now], 7), 16))
        campaign = cls(
            id=f"{suite.name}-{now:%Y%m%dT%H%M%S}-{digest([key, now, str(home)], 4)}",
            started_at=now,
            trigger=trigger,
            suite=suite.model_copy(update=chosen),
            suite_file=suite_file,
            hosts=fleet.select(request.hosts or suite.hosts),
            variables=request.variables,
            seed=next(seed for seed in seeds if seed is not None) % 2**31,
            note=request.note or None,
            deadline=deadline_of(suite, now),
            runs=[key],
        )
        campaign._check()
        return campaign

    @cached_property
    def cases(self) -> list[Case]:
        """The distinct cases that the campaign runs. Those of `tune` are here without their speed-ups."""
        if self.experiment and self.experiment.tune:
            sides = range(0, self.experiment.side_count, 1 << len(SPEEDUPS))
            return [self.case_at(GridCell(0, 0, side)) for side in sides]
        if self.experiment:
            return list({case.id: case for sides in self.sides_of_cases for case in sides}.values())
        return self._expanded({})

    @cached_property
    def sides_of_cases(self) -> list[list[Case]]:
        """For each case of an experiment, the case that each side runs."""
        if not (experiment := self.experiment):
            return []
        baseline = self._expanded(experiment.sides[0].variables)
        chosen = [case for case in baseline if case.id in experiment.case_ids]
        if not any(side.variables for side in experiment.sides):
            return [[case] * len(experiment.sides) for case in chosen]
        others = [
            counterparts(baseline, self._expanded(side.variables), experiment.varied)
            for side in experiment.sides[1:]
        ]
        return [[case, *(of_side[case.id] for of_side in others)] for case in chosen]

    def case_at(self, cell: GridCell) -> Case:
        """Returns the case of a cell of an experiment's grid."""
        cases = self.sides_of_cases[cell.case]
        if not (self.experiment and self.experiment.tune):
            return cases[cell.side]
        side = self.experiment.side(cell.side)
        return replace(cases[0], parameters=cases[0].parameters | side.variables).applying(side.speedups)

    def _expanded(self, variables: Mapping[str, Any]) -> list[Case]:
        cases: list[Case] = []
        for job in self.suite.jobs:
            with located(f"jobs[{job.name}]"):
                cases += expand(self.suite, job, {**self.variables, **variables})
        return cases

    @property
    def max_repetitions(self) -> int:
        """The most trials of one case on one host, without warm-ups."""
        repetitions = self.suite.repetitions
        return repetitions.max if isinstance(repetitions, UntilPrecise) else repetitions

    @cached_property
    def lanes(self) -> dict[str, Lane]:
        """The lanes of all hosts, by name. A host's first lane has the host's name."""
        if experiment := self.experiment:
            untimed_rounds = experiment.learning_rounds + self.suite.warmup_trials
            grid = experiment.width, experiment.max_trials, untimed_rounds
            return {lane.name: lane for host in self.hosts for lane in _split_into_lanes(host, 1, *grid)}
        is_sequential = isinstance(self.suite.repetitions, UntilPrecise)  # Each trial decides on the next.
        sizes = len(self.cases), self.max_repetitions, self.suite.warmup_trials
        return {
            lane.name: lane
            for host, entry in self.hosts.items()
            for lane in _split_into_lanes(
                host, 1 if is_sequential else entry.max_parallel, *sizes, self.nodes.get(host, ())
            )
        }

    @property
    def trial_count(self) -> int:
        """The number of planned trials. A stopping rule or an experiment can run fewer."""
        if self.experiment:
            learning_runs = 3 if self.experiment.learning_rounds else 0  # Each side's, and a nudged one.
            return (self.experiment.max_trials + learning_runs) * len(self.experiment.case_ids)
        return sum(map(len, self.lanes.values()))

    def trials(self, lane_name: str, start: int = 0, stop: int | None = None) -> Iterator[Trial]:
        """Yields a lane's trials from position `start` to before `stop`.

        Each round has every case once, in a random order of its own, so that drift favours none.
        """
        lane, order = self.lanes[lane_name], list[Case]()
        for position in range(start, len(lane) if stop is None else stop):
            number, place = divmod(position, len(lane.cases))
            repetition, node = lane.round(number)
            if self.experiment:  # It chooses its own order.
                case = self.case_at(self.experiment.place(position))
            else:
                if not order or place == 0:
                    shuffler = random.Random(f"{self.seed}/{node or lane.host}/{repetition - 1}")
                    order = shuffler.sample([self.cases[index] for index in lane.cases], len(lane.cases))
                case = order[place]
            trial_id = f"{self.id}-{lane.name}-{position + 1}"
            yield Trial(trial_id, self, lane.name, position, case, repetition, node)

    def trial(self, lane_name: str, position: int) -> Trial:
        """Returns the trial at one position of a lane."""
        return next(self.trials(lane_name, position, position + 1))

    def trial_named(self, trial_id: str) -> Trial | None:
        """Returns the planned trial with this id, if there is one."""
        lane, _, number = trial_id.removeprefix(f"{self.id}-").rpartition("-")
        is_planned = lane in self.lanes and number.isdecimal() and 0 < int(number) <= len(self.lanes[lane])
        return self.trial(lane, int(number) - 1) if is_planned else None

    def changed(self, **fields: Any) -> Self:
        """Returns a copy with other fields. Unlike `model_copy`, it forgets the cached cases and lanes."""
        return self.model_validate({name: getattr(self, name) for name in type(self).model_fields} | fields)

    def on_nodes(self, nodes: Mapping[str, Sequence[str]]) -> Self:
        """Returns a copy that runs its trials on each of these nodes, which are given by pool."""
        campaign = self.changed(nodes=nodes)
        if (count := campaign.trial_count) > _MAX_TRIALS:
            raise BadInput(f"each_node: makes {count:,} trials, and the limit is {_MAX_TRIALS:,}")
        return campaign

    def limits(self, host: str, now: datetime) -> list[tuple[datetime, str]]:
        """Returns the times at which trials on a host must end, each with its reason."""
        limits = [(self.deadline, "The campaign's time ran out.")] if self.deadline else []
        if hours := self.hosts[host].hours:
            reason = f"The host's hours are {hours.start:%H:%M} to {hours.end:%H:%M}, {hours.timezone}."
            limits.append((hours.open_until(now) or now, reason))
        return limits

    def why_closed(self, host: str, now: datetime) -> str | None:
        """Returns why no trial may start on a host now, or None if one may."""
        if drained := self.hosts[host].drained:
            return f"The host is drained: {drained}"
        return next((reason for end, reason in self.limits(host, now) if end <= now), None)

    def without_env_values(self) -> Self:
        """Returns the copy that is stored and passed by XCom. Tasks read `env` from the suite's file."""
        self.suite.refuse_credentials()
        stored = self.model_dump()
        refuse_logins(stored["hosts"], "fleet.yaml: hosts")
        for job in stored["suite"]["jobs"]:
            job["env"] = without_values(job["env"])
        digests = self.env_digests or {job.name: env_digest(job) for job in self.suite.jobs}
        return self.model_validate(stored | {"env_digests": digests})

    def _check(self) -> None:
        combinations = 0
        for job in self.suite.jobs:
            with located(f"jobs[{job.name}]"):
                combinations += count_combinations(self.suite, job, self.variables)
        rounds = self.max_repetitions + self.suite.warmup_trials
        if (count := combinations * rounds * len(self.hosts)) > _MAX_TRIALS:
            raise BadInput(
                f"matrix × repetitions × hosts makes {count:,} trials before exclusions, and the limit is "
                f"{_MAX_TRIALS:,}; lower one of them, or split the suite"
            )
        if not self.cases:
            raise BadInput("`exclude` and `only` leave no case to run; choose other jobs or values")
        if self.suite.each_node and any(entry.is_pool for entry in self.hosts.values()):
            if isinstance(self.suite.repetitions, UntilPrecise):
                raise BadInput("each_node: needs a fixed number of `repetitions`; give one")
            if spanning := next((case for case in self.cases if case.settings.nodes > 1), None):
                raise BadInput(
                    f"each_node: the job {spanning.job.name} spans nodes; move it to another suite"
                )
        self._check_node_counts()
        for name, cases in groupby(self.cases, lambda case: case.job.name):
            shapes = set()
            with located(f"jobs[{name}]"):
                for case in cases:
                    if (shape := case.shape) not in shapes:
                        shapes.add(shape)
                        case.check_names()
                    case.check_values()

    def _check_node_counts(self) -> None:
        widest = max(self.cases, key=lambda case: case.settings.nodes)
        for name, entry in self.hosts.items():
            if not entry.is_pool and widest.settings.nodes > (len(entry.nodes) or 1):
                has = f"a set of {len(entry.nodes)}" if entry.nodes else "one machine"
                raise BadInput(
                    f"jobs[{widest.job.name}]: nodes: is {widest.settings.nodes}, and {name} is {has}; "
                    "run it on a pool, or on a set whose `nodes` names enough SSH hosts"
                )


def without_values(env: Mapping[str, str]) -> dict[str, str]:
    """Returns `env` with only its placeholders, which say what variables and resources the case uses."""
    return {name: "".join(f"{{{each}}}" for each in names_in(text)) for name, text in env.items()}


def env_digest(job: Job) -> str:
    """Returns a hash of a job's `env`, without its secrets' values, to tell whether it was edited."""
    return digest({name: None if job.is_secret(name) else text for name, text in job.env.items()}, 8)


def deadline_of(suite: Suite, start: datetime) -> datetime | None:
    """Returns when a campaign that starts at `start` must end, by `stop_at` or `time_budget_s`."""
    ends = [next_occurrence(suite.stop_at, start, suite.timezone)] if suite.stop_at else []
    if suite.time_budget_s:
        ends.append(start + timedelta(seconds=suite.time_budget_s))
    return min(ends, default=None)


@dataclass(frozen=True)
class Trial:
    """One planned repetition of one case, at its position in a lane."""

    id: str
    campaign: Campaign
    lane: str
    position: int
    case: Case
    repetition: int
    node: str | None = None
    """The one node of its pool that it must run on."""
    rerun: int = 0
    """How often its pool's scheduler has taken its nodes away."""

    @property
    def host(self) -> str:
        """The name of its entry in the fleet."""
        return self.campaign.lanes[self.lane].host

    @property
    def set_aside(self) -> SetAside | None:
        """Why it joins no history, if it is a warm-up or part of an experiment."""
        if self.repetition == _WARMUP:
            return "warmup"
        experiment = self.campaign.experiment
        return None if experiment is None else "bisect" if experiment.kind == "bisect" else "ab"

    @property
    def round(self) -> int | None:
        """Its round of an experiment, which is negative for a learning run."""
        experiment = self.campaign.experiment
        return experiment.place(self.position).round if experiment else None

    @property
    def side(self) -> Side | None:
        """The side of an experiment that it runs."""
        experiment = self.campaign.experiment
        return experiment.side(experiment.place(self.position).side) if experiment else None

    @property
    def entry(self) -> Host:
        """Its entry in the fleet. Of a set, that has only the hosts that the job takes."""
        entry, experiment = self.campaign.hosts[self.host], self.campaign.experiment
        if price := experiment and experiment.tune and experiment.tune.price_usd_per_hour:
            entry = entry.model_copy(update={"price_usd_per_hour": price})
        return entry.for_job(self.case.settings.nodes)

    def unmeasured(self, status: Status, reason: str | None) -> Measurement:
        """Returns this trial's measurement with no figures."""
        campaign = self.campaign
        names: dict[str, Any] = {"trial_id": self.id, "campaign_id": campaign.id, "host": self.host}
        names |= {"repetition": self.repetition, "set_aside": self.set_aside, "nodes": self.node}
        return self.case.unmeasured(status, reason, **names, seed=campaign.seed, note=campaign.note)


class TrialConfig(Conditions):
    """One trial, as a hand-written DAG or `benchfleet measure` describes it."""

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

    def trial(
        self, defined_in: Path, fleet: Fleet, key: str, now: datetime, trigger: str, home: Path | None = None
    ) -> Trial:
        """Returns the planned trial. Those with the same suite, key, time and home are of one campaign."""
        shared = {name: value for name, value in self if name in Suite.model_fields and name != "variables"}
        suite = Suite(name=self.suite, hosts=[self.host], jobs=[self.job], repetitions=1, **shared)
        campaign = Campaign.plan(
            suite, defined_in, fleet, CampaignRequest(variables=self.variables), key, now, trigger, home
        )
        if len(campaign.cases) > 1 or list(campaign.hosts) != [self.host]:
            raise BadInput("a TrialConfig is one case on one host; make one for each, or write a suite")
        trial = campaign.trial(self.host, 0)
        trial_id = f"{campaign.id}-{self.host}-{trial.case.id[:8]}-{self.repetition}"
        return replace(trial, id=trial_id, repetition=self.repetition)
