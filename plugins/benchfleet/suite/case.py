"""Cases: a job with one value for each matrix axis and variable, and how a matrix expands into them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, PositiveFloat, ValidationError

from benchfleet.errors import BadInput, located, suggest
from benchfleet.schema.measurement import Declaration, Measurement, Status
from benchfleet.schema.metrics import METRICS
from benchfleet.suite.base import Config, PositiveCount, Text, canonical_json, digest
from benchfleet.suite.job import Cooldown, GpuRequest, Job, Probe, Sampling
from benchfleet.suite.placeholders import (
    as_text,
    denotes,
    fill,
    fill_command,
    fill_known,
    names_in,
    require,
    sole_name,
)
from benchfleet.suite.suite import BUILT_IN_WRAPPERS, HOST_PLACEHOLDERS, NODE_PLACEHOLDERS, ImageBuild, Suite
from benchfleet.suite.variables import BatchRule, names_read, pick

# Which of a suite's names a job reads.


def names_read_by(suite: Suite, job: Job, implied: Mapping[str, str]) -> set[str]:
    """A variable that a job doesn't read must not start another history for it.

    `implied` has the name that each of a job's fields reads when it is not set.
    """
    read = {*job.needs, *job.variables.keys() - set(names_in(job.matrix))}
    read.update(name for field, name in implied.items() if getattr(job, field) is None)
    read.update(*map(names_read, job.derived.values()))
    own = job.model_dump(exclude={"matrix", "variables", "name", "was", "exclude", "only", "sampling"})
    wrappers = [wrapper.model_dump() for wrapper in suite.wrappers.values()]
    read.update(names_in([own, suite.sampling | job.sampling, wrappers]))
    for _ in suite.resources:
        for resource in (suite.resources[name] for name in read & suite.resources.keys()):
            read.update(resource.needs, names_in(resource.model_dump()))
    return read


def names_only_in_timeout(suite: Suite, job: Job, implied: Mapping[str, str]) -> set[str]:
    """Those that decide how long the job may take, and nothing about what it does."""
    timeout = _with_their_inputs(job, ["timeout_s"] if job.timeout_s is None else names_in(job.timeout_s))
    derived = {name: value for name, value in job.derived.items() if name not in timeout}
    rest = job.model_copy(update={"timeout_s": 1.0, "variables": {}, "derived": derived})
    others = _with_their_inputs(job, names_read_by(suite, rest, implied))
    # A command that is given {timeout_s} may train for that long.
    return set() if "timeout_s" in others else timeout - others - job.matrix.keys()


def _with_their_inputs(job: Job, names: Iterable[str]) -> set[str]:
    found = set(names)
    for _ in job.derived:
        found.update(*(names_read(job.derived[name]) for name in found & job.derived.keys()))
    return found


# A case: a job with one value for each of its matrix axes and variables.

_LAUNCH_KEYS = {"command", "before", "after", "env", "workdir", "keep", "data", "container"}
Block = TypeVar("Block", bound=Config)


class CaseSettings(Config):
    """The job's fields that are known once a case's values are."""

    model: Text | None = None
    framework: Text | None = None
    mode: Literal["train", "inference"] | None = None
    precision: Text | None = None
    batch_size: PositiveCount | BatchRule | None = None
    global_batch_size: PositiveCount | None = None
    wrapper: Text = "none"
    target_accuracy: float | None = None
    gpus: GpuRequest = None
    timeout_s: PositiveFloat | None = None
    sampling: Sampling = Sampling()
    probe: Probe | None = None
    nodes: PositiveCount = 1


# Each of these fields of a job defaults to the case's value of this name.
IMPLIED = {name: name for name in CaseSettings.model_fields if name not in ("sampling", "nodes", "probe")}
IMPLIED["gpus"] = "gpu_count"


@dataclass(frozen=True)
class Case:
    suite: Suite
    job: Job
    parameters: dict[str, Any]
    """What the user asked for: matrix values, and the variables that this job reads."""

    @cached_property
    def id(self) -> str:
        return case_id(self.suite.name, self.job.name, self.parameters)

    @cached_property
    def timeout_variables(self) -> list[str]:
        return sorted(names_only_in_timeout(self.suite, self.job, IMPLIED) & self.parameters.keys())

    @cached_property
    def size_variables(self) -> list[str]:
        return sorted({IMPLIED["gpus"], *names_in([self.job.gpus, self.job.nodes])} & self.parameters.keys())

    @cached_property
    def derived(self) -> dict[str, Any]:
        derived: dict[str, Any] = {}
        for name in self.job.derived_order:
            with located(f"derived.{name}"):
                derived[name] = pick(self.job.derived[name], self.parameters | derived)
        return derived

    @cached_property
    def settings(self) -> CaseSettings:
        values = self.parameters | self.derived
        fields: dict[str, Any] = {}
        for name, implied in IMPLIED.items():
            field = getattr(self.job, name)
            own = fill_known(name, f"{{{implied}}}", values) if implied in values else None
            field = own if field is None else fill_known(name, field, values)
            if name == "gpus" and isinstance(field, list) and own is not None:
                field = _first_gpus(field, own)
            elif name in ("gpus", "batch_size", "global_batch_size") and not (
                own is None or denotes(field, own)
            ):
                raise BadInput(f"{name}: differs from {{{implied}}}, which the command would get; remove one")
            if field not in (None, ""):
                fields[name] = field
        sampling = self.suite.sampling | self.job.sampling
        fields["sampling"] = {key: fill_known("sampling", field, values) for key, field in sampling.items()}
        if self.job.probe is not False:
            options = {} if self.job.probe is True else self.job.probe
            fields["probe"] = {key: fill_known("probe", field, values) for key, field in options.items()}
        return validated(CaseSettings, fields | {"nodes": fill_known("nodes", self.job.nodes, values)})

    @cached_property
    def values(self) -> dict[str, Any]:
        """What placeholders stand for, as far as that is known away from the host."""
        labels = {name: getattr(self.settings, name) for name in IMPLIED if name != "gpus"}
        return (
            {name: label for name, label in labels.items() if label is not None}
            | self.parameters
            | self.derived
        )

    @property
    def preview_values(self) -> dict[str, Any]:
        """For showing a command: what only the host knows stays a placeholder."""
        known = {name: value for name, value in self.values.items() if not isinstance(value, BatchRule)}
        later = (*HOST_PLACEHOLDERS, *NODE_PLACEHOLDERS, *self.suite.resources, *self.values)
        return {name: f"{{{name}}}" for name in later} | known

    @cached_property
    def resources(self) -> list[str]:
        """The resources that this case needs, each after those that it needs itself."""
        found: dict[str, None] = {}

        def visit(name: str, path: tuple[str, ...]) -> None:
            if name in found:
                return
            if name in path:
                raise BadInput(f"{' needs '.join((*path, name))}; break the circle")
            resource, value = self.suite.resources.get(name), self.derived.get(name)
            needs = [*resource.needs, *names_in(resource.model_dump())] if resource else names_in(value)
            for needed in needs:
                visit(needed, (*path, name))
            if resource:
                found[name] = None

        for name in (*self.job.needs, *names_in(self._launch())):
            visit(name, ())
        return list(found)

    @property
    def shape(self) -> tuple[Any, ...]:
        """Cases of one job and shape name the same things, so `check_names` need see only one."""
        return self.settings.wrapper, str(self.derived), *self.values

    def unmeasured(self, status: Status, reason: str | None, **trial: Any) -> Measurement:
        """A measurement of this case with nothing measured yet. `trial` has the columns that name it."""
        settings = self.settings
        derived = {name: value for name, value in self.derived.items() if not isinstance(value, BaseModel)}
        return Measurement(
            **trial,
            case_id=self.id,
            suite=self.suite.name,
            job=self.job.name,
            parameters=canonical_json(self.parameters),
            derived=canonical_json(derived),
            tuning=canonical_json(self.suite.tuning.model_dump(exclude_none=True)),
            timeout_variables=canonical_json(self.timeout_variables),
            metrics={name: None for name in self.suite.metrics if name not in METRICS},
            declared_metrics={name: Declaration(**vars(how)) for name, how in self.suite.metrics.items()},
            size_variables=canonical_json(self.size_variables),
            was=self.job.was,
            node_count=settings.nodes,
            status=status,
            status_reason=reason,
            converged=None if settings.target_accuracy is None else False,
            batch_size=settings.batch_size if isinstance(settings.batch_size, int) else None,
            **settings.model_dump(
                include={"model", "framework", "mode", "precision", "wrapper", "target_accuracy"}
            ),
        )

    def check_names(self) -> None:
        wrappers = {*BUILT_IN_WRAPPERS, *self.suite.wrappers}
        if (wrapper := self.settings.wrapper) not in wrappers:
            raise BadInput(f"wrapper: unknown wrapper {wrapper!r}; {suggest(wrapper, wrappers)}")
        if wrapper != "none" and self.job.container:
            raise BadInput("wrapper: can't reach into a container; put the tracer in the job's command")
        for name in self.resources if self.job.container and self.job.container.engine == "apptainer" else ():
            if isinstance(self.suite.resources[name], ImageBuild):
                raise BadInput(
                    f"resources.{name}: only Docker builds a Dockerfile; push the image to a registry, "
                    "or make a .sif file with `steps`"
                )
        for name, value in self.derived.items():
            if isinstance(value, BatchRule) and name != "batch_size":
                raise BadInput(f"derived.{name}: only batch_size can depend on the GPU's memory; rename it")
        values = self._stand_ins()
        for name, text in self.job.env.items():
            if self.job.is_secret(name) and set(names_in(text)) - {*HOST_PLACEHOLDERS, *self.suite.resources}:
                raise BadInput(
                    f"env.{name}: a secret can't take a value that is stored; set it on the worker"
                )
        blocks = self._launch() | {f"derived.{name}": value for name, value in self.derived.items()}
        blocks |= {f"resources.{name}": self.suite.resources[name].model_dump() for name in self.resources}
        for key, block in blocks.items():
            for name in names_in(block):
                require(key, name, values)
                if isinstance(self.parameters.get(name), list):
                    raise BadInput(f"{key}: {{{name}}} is a list variable; use it as a matrix axis")
        for key in ("env", "workdir", "keep", "data"):
            with located(key):
                for name in names_in(blocks[key]):
                    fill(f"{{{name}}}", values)

    def check_values(self) -> None:
        """Raises what would otherwise go wrong on the host, or be recorded wrongly."""
        job, settings, values = self.job, self.settings, self._stand_ins()
        gpu_count = len(settings.gpus) if isinstance(settings.gpus, list) else settings.gpus
        if (settings.global_batch_size or 0) % (shares := (gpu_count or 1) * settings.nodes):
            among = f"{shares} {'GPUs' if gpu_count else 'nodes'}"
            raise BadInput(f"global_batch_size: doesn't divide among {among}; give a multiple")
        # What goes before the command can be a shell, whose script the command then is.
        wrapper, entrypoint = (
            self.suite.wrappers.get(settings.wrapper),
            job.container and job.container.entrypoint,
        )
        prefix = wrapper.command if wrapper else entrypoint or []
        commands = {"command": [job.command, [*prefix, *job.command]] if prefix else [job.command]}
        for key, listed in (commands | {"before": job.before, "after": job.after}).items():
            for command in listed:
                with located(key):
                    if not fill_command(command, values):
                        raise BadInput("is empty for this case; add a program")

    def _stand_ins(self) -> dict[str, Any]:
        later = (*HOST_PLACEHOLDERS, *NODE_PLACEHOLDERS, *self.suite.resources)
        values = dict.fromkeys(later, "later") | self.values
        return values | {"batch_size": 1} if isinstance(values.get("batch_size"), BatchRule) else values

    def _launch(self) -> dict[str, Any]:
        wrapper, rule = self.suite.wrappers.get(self.settings.wrapper), self.settings.batch_size
        return self.job.model_dump(include=_LAUNCH_KEYS) | {
            "parser.file": self.job.parser.file,
            "wrappers": wrapper and wrapper.model_dump(),
            "batch_size": isinstance(rule, BatchRule) and rule.model_dump(),
        }


def case_id(suite: str | None, job: str, parameters: Mapping[str, Any]) -> str:
    return digest([suite, job, dict(parameters)])


def validated(block_type: type[Block], fields: dict[str, Any]) -> Block:
    """For fields whose placeholders have just been filled in."""
    try:
        return block_type.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        key, value = "", fields
        for part in problem["loc"]:
            if isinstance(value, dict) and part in value:
                key, value = f"{key}.{part}", value[str(part)]
        given = f"{key[1:]}: " if isinstance(value, dict) else f"{key[1:]} is {value!r}: "
        raise BadInput(f"{given if key else ''}{problem['msg'].removeprefix('Value error, ')}") from None


def _first_gpus(indexes: list[Any], gpu_count: Any) -> Any:
    if indexes and not (type(gpu_count) is int and 0 <= gpu_count <= len(indexes)):
        raise BadInput(f"gpus: names {len(indexes)}, and gpu_count is {gpu_count}; name at least as many")
    return indexes[:gpu_count] if indexes else gpu_count


# Expanding a job's matrix into cases.


def count_combinations(suite: Suite, job: Job, given: Mapping[str, Any]) -> int:
    return math.prod(len(axis) for axis in _axes(job, _variables(suite, job, given)).values())


def expand(suite: Suite, job: Job, given: Mapping[str, Any]) -> Iterator[Case]:
    variables = _variables(suite, job, given)
    axes = _axes(job, variables)
    matches = {f"exclude[{number}]": match for number, match in enumerate(job.exclude)} | {
        "only": job.only or {}
    }
    for key, match in matches.items():
        for name in match.keys() - axes.keys() - variables.keys():
            raise BadInput(f"{key}: unknown key {name!r}; {suggest(name, [*axes, *variables])}")
    identifying = sorted(axes.keys() | (variables.keys() & names_read_by(suite, job, IMPLIED)))
    suite = _with_own_conditions(suite, job, variables)
    for combination in product(*axes.values()):
        values = variables | dict(zip(axes, combination))
        if _matches(job.only or {}, values) and not any(_matches(match, values) for match in job.exclude):
            yield Case(suite, job, {name: values[name] for name in identifying})


def names_used(suite: Suite, job: Job) -> set[str]:
    """All that can change a job's cases, or which of them run."""
    matched = (name for match in (*job.exclude, job.only or {}) for name in match)
    return {*names_read_by(suite, job, IMPLIED), *names_in(job.matrix), *matched}


def _with_own_conditions(suite: Suite, job: Job, variables: Mapping[str, Any]) -> Suite:
    own = {key: fill_known("cooldown", field, variables) for key, field in job.cooldown.items()}
    with located("cooldown"):
        cooldown = validated(Cooldown, dict(suite.cooldown) | own)
    return suite.model_copy(update={"cooldown": cooldown, "tuning": job.tuning or suite.tuning})


def _variables(suite: Suite, job: Job, given: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, variable in (suite.variables | job.variables).items():
        with located(name):
            values[name] = variable.parse(given.get(name, variable.default))
    return values


def _axes(job: Job, variables: Mapping[str, Any]) -> dict[str, list[Any]]:
    axes = {}
    # By name: PostgreSQL reorders a stored campaign's keys, and a trial's position must keep its case.
    for name, axis in sorted(job.matrix.items()):
        if name in variables and sole_name(axis) != name:
            raise BadInput(f"matrix.{name}: a variable has the same name; rename one")
        items = fill_known(f"matrix.{name}", axis, variables)
        items = items if isinstance(items, list) else [items]
        if not items:
            raise BadInput(f"matrix.{name}: {axis} is empty; choose at least one value")
        if len(set(map(as_text, items))) < len(items):
            raise BadInput(f"matrix.{name}: a value is listed twice; remove one")
        axes[name] = items
    return axes


def _matches(match: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    return all(
        any(denotes(one, values[name]) for one in (listed if isinstance(listed, list) else [listed]))
        for name, listed in match.items()
    )


def counterparts(baseline: Sequence[Case], other: Sequence[Case], variable: str) -> dict[str, Case]:
    """By the id of each of the baseline's cases, the one that differs from it only by the variable."""

    def rest(case: Case) -> str:
        axes: Mapping[str, Any] = case.job.matrix
        kept = (name for name in case.parameters if variable not in (name, *names_in(axes.get(name))))
        return repr([case.job.name, *((name, case.parameters[name]) for name in kept)])

    others = {rest(case): case for case in other}
    if len(others) < len(other) or sorted(others) != sorted(map(rest, baseline)):
        raise BadInput(
            f"vary: the values of {variable} give different cases, which can't be paired; choose jobs"
        )
    return {case.id: others[rest(case)] for case in baseline}
