"""Cases: a job with one value for each matrix axis and variable, and how a matrix expands into them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, PositiveFloat, ValidationError

from benchfleet.errors import BadInput, located, suggest
from benchfleet.schema.measurement import Declaration, Measurement, Status
from benchfleet.schema.metrics import METRICS
from benchfleet.schema.speedups import APPLY_PARAMETER
from benchfleet.suite.base import Config, PositiveCount, Text, canonical_json, digest
from benchfleet.suite.job import Cooldown, GpuRequest, Job, Probe, Sampling, speedups_in
from benchfleet.suite.placeholders import (
    BUILT_IN_PLACEHOLDERS,
    as_text,
    denotes,
    fill,
    fill_command,
    fill_field,
    names_in,
    require_placeholder,
    sole_name,
)
from benchfleet.suite.suite import BUILT_IN_WRAPPERS, ImageBuild, Suite
from benchfleet.suite.variables import BatchRule, names_read, resolve_derived

_LAUNCH_KEYS = {"command", "before", "after", "env", "workdir", "keep", "data", "container"}
_SIZE_FIELDS = ("gpus", "batch_size", "global_batch_size")
_Block = TypeVar("_Block", bound=Config)


class CaseSettings(Config):
    """A job's fields with one case's values filled in."""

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
_DEFAULT_SOURCES = {
    name: name for name in CaseSettings.model_fields if name not in ("sampling", "nodes", "probe")
} | {"gpus": "gpu_count"}


@dataclass(frozen=True)
class Case:
    """A job with one value for each of its matrix axes and variables."""

    suite: Suite
    job: Job
    parameters: dict[str, Any]
    """What the user asked for: matrix values, the variables that this job reads, and its speed-ups."""

    def applying(self, speedups: Iterable[str]) -> Case:
        """Returns the case that also has these speed-ups, which is this one if there are none."""
        try:
            names = ",".join(speedups_in([self.parameters.get(APPLY_PARAMETER), *speedups]))
        except ValueError as error:
            raise BadInput(f"probe.apply: {error}") from None
        return replace(self, parameters=self.parameters | {APPLY_PARAMETER: names}) if names else self

    @cached_property
    def id(self) -> str:
        """A hash of the suite's name, the job's name and the parameters. It names the case's history."""
        return case_id(self.suite.name, self.job.name, self.parameters)

    @cached_property
    def timeout_variables(self) -> list[str]:
        """The parameters that decide only how long the job may take."""
        return sorted(_names_only_in_timeout(self.suite, self.job) & self.parameters.keys())

    @cached_property
    def size_variables(self) -> list[str]:
        """The parameters that decide how many GPUs and nodes the job has."""
        return sorted({"gpu_count", *names_in([self.job.gpus, self.job.nodes])} & self.parameters.keys())

    @cached_property
    def derived(self) -> dict[str, Any]:
        """The job's derived values for this case, by name."""
        derived: dict[str, Any] = {}
        for name in self.job.derived_order:
            with located(f"derived.{name}"):
                derived[name] = resolve_derived(self.job.derived[name], self.parameters | derived)
        return derived

    @cached_property
    def settings(self) -> CaseSettings:
        """The job's labels, GPUs, timeout, sampling and probe options for this case."""
        values = self.parameters | self.derived
        fields: dict[str, Any] = {}
        for name, source in _DEFAULT_SOURCES.items():
            field = getattr(self.job, name)
            default = fill_field(name, f"{{{source}}}", values) if source in values else None
            field = default if field is None else fill_field(name, field, values)
            if name == "gpus" and isinstance(field, list) and default is not None:
                field = _first_gpus(field, default)
            elif name in _SIZE_FIELDS and default is not None and not denotes(field, default):
                raise BadInput(f"{name}: differs from {{{source}}}, which the command would get; remove one")
            if field not in (None, ""):
                fields[name] = field
        sampling = self.suite.sampling | self.job.sampling
        fields["sampling"] = {key: fill_field("sampling", field, values) for key, field in sampling.items()}
        if self.job.probe is not False or APPLY_PARAMETER in values:
            options = {} if isinstance(self.job.probe, bool) else self.job.probe
            fields["probe"] = {key: fill_field("probe", field, values) for key, field in options.items()}
            speedups = (fill_field("probe", field, values) for field in self.job.speedups)
            fields["probe"]["apply"] = [values.get(APPLY_PARAMETER), *speedups]
        return _validate_filled(CaseSettings, fields | {"nodes": fill_field("nodes", self.job.nodes, values)})

    @property
    def has_learning_runs(self) -> bool:
        """Whether an experiment can judge its learning in short runs of their own, which the probe stops."""
        return self.settings.probe is not None and self.settings.mode != "inference"

    @cached_property
    def values(self) -> dict[str, Any]:
        """The values of the suite's own placeholders: labels, parameters and derived values."""
        labels = {name: getattr(self.settings, name) for name in _DEFAULT_SOURCES if name != "gpus"}
        given = {name: label for name, label in labels.items() if label is not None}
        return given | self.parameters | self.derived

    @property
    def preview_values(self) -> dict[str, Any]:
        """The values of all placeholders, where each that only a host knows stands for itself."""
        values = {name: value for name, value in self.values.items() if not isinstance(value, BatchRule)}
        on_host = (*BUILT_IN_PLACEHOLDERS, *self.suite.resources, *self.values)
        return {name: f"{{{name}}}" for name in on_host} | values

    @cached_property
    def resources(self) -> list[str]:
        """The names of the resources that this case needs, each after those that it needs itself."""
        ordered: dict[str, None] = {}

        def visit(name: str, path: tuple[str, ...]) -> None:
            if name in ordered:
                return
            if name in path:
                raise BadInput(f"{' needs '.join((*path, name))}; break the circle")
            resource, value = self.suite.resources.get(name), self.derived.get(name)
            needs = [*resource.needs, *names_in(resource.model_dump())] if resource else names_in(value)
            for needed in needs:
                visit(needed, (*path, name))
            if resource:
                ordered[name] = None

        for name in (*self.job.needs, *names_in(self._launch_fields())):
            visit(name, ())
        return list(ordered)

    @property
    def shape(self) -> tuple[Any, ...]:
        """A key that a job's cases share if they have the same placeholders, and so need one check."""
        return self.settings.wrapper, str(self.derived), *self.values

    def unmeasured(self, status: Status, reason: str | None, **trial: Any) -> Measurement:
        """Returns a measurement of this case with no figures. `trial` has the columns that name the trial."""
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
        """Raises if the case names an unknown wrapper or placeholder, or uses one where it can't work."""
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
        values = self._dummy_values()
        # An unknown name in a secret is refused here too, since the error further down would quote it.
        from_the_host = values.keys() - self.values.keys()
        for name, text in self.job.env.items():
            if self.job.is_secret(name) and set(names_in(text)) - from_the_host:
                raise BadInput(
                    f"env.{name}: a secret can't take a value that is stored; set it on the worker"
                )
        blocks = self._launch_fields() | {f"derived.{name}": value for name, value in self.derived.items()}
        blocks |= {f"resources.{name}": self.suite.resources[name].model_dump() for name in self.resources}
        for key, block in blocks.items():
            for name in names_in(block):
                require_placeholder(key, name, values)
                if isinstance(self.parameters.get(name), list):
                    raise BadInput(f"{key}: {{{name}}} is a list variable; use it as a matrix axis")
        for key in ("env", "workdir", "keep", "data"):
            with located(key):
                for name in names_in(blocks[key]):
                    fill(f"{{{name}}}", values)

    def check_values(self) -> None:
        """Raises if the case's values would fail on the host, or be recorded wrongly."""
        job, settings, values = self.job, self.settings, self._dummy_values()
        gpu_count = len(settings.gpus) if isinstance(settings.gpus, list) else settings.gpus
        if (settings.global_batch_size or 0) % (shares := (gpu_count or 1) * settings.nodes):
            among = f"{shares} {'GPUs' if gpu_count else 'nodes'}"
            raise BadInput(f"global_batch_size: doesn't divide among {among}; give a multiple")
        # What goes before the command can be a shell, whose script the command then is.
        wrapper = self.suite.wrappers.get(settings.wrapper)
        entrypoint = job.container and job.container.entrypoint
        prefix = wrapper.command if wrapper else entrypoint or []
        commands = {"command": [job.command, [*prefix, *job.command]] if prefix else [job.command]}
        for key, listed in (commands | {"before": job.before, "after": job.after}).items():
            for command in listed:
                with located(key):
                    if not fill_command(command, values):
                        raise BadInput("is empty for this case; add a program")

    def _dummy_values(self) -> dict[str, Any]:
        """Returns `values`, with a harmless stand-in for each that only a host knows."""
        values = dict.fromkeys((*BUILT_IN_PLACEHOLDERS, *self.suite.resources), "later") | self.values
        return values | {"batch_size": 1} if isinstance(values.get("batch_size"), BatchRule) else values

    def _launch_fields(self) -> dict[str, Any]:
        """Returns the fields whose placeholders the host fills in."""
        wrapper, rule = self.suite.wrappers.get(self.settings.wrapper), self.settings.batch_size
        return self.job.model_dump(include=_LAUNCH_KEYS) | {
            "parser.file": self.job.parser.file,
            "wrappers": wrapper and wrapper.model_dump(),
            "batch_size": isinstance(rule, BatchRule) and rule.model_dump(),
        }


def case_id(suite: str | None, job: str, parameters: Mapping[str, Any]) -> str:
    """Returns the id of a job's case. Stored histories depend on it, so it must never change."""
    return digest([suite, job, dict(parameters)])


def count_combinations(suite: Suite, job: Job, given: Mapping[str, Any]) -> int:
    """Returns the size of a job's matrix before `exclude` and `only`, with the `given` variables."""
    return math.prod(len(axis) for axis in _axes(job, _variables(suite, job, given)).values())


def expand(suite: Suite, job: Job, given: Mapping[str, Any]) -> Iterator[Case]:
    """Yields a job's cases, with the `given` variables in place of their defaults."""
    variables = _variables(suite, job, given)
    axes = _axes(job, variables)
    matches = {f"exclude[{number}]": match for number, match in enumerate(job.exclude)}
    matches["only"] = job.only or {}
    for key, match in matches.items():
        for name in match.keys() - axes.keys() - variables.keys():
            raise BadInput(f"{key}: unknown key {name!r}; {suggest(name, [*axes, *variables])}")
    identifying = sorted(axes.keys() | (variables.keys() & _names_read_by(suite, job)))
    suite = _with_job_conditions(suite, job, variables)
    # A speed-up that a placeholder names is among the parameters already, as that variable's value.
    speedups = [text for text in job.speedups if not any(names_in(text))]
    for combination in product(*axes.values()):
        values = variables | dict(zip(axes, combination))
        if _matches(job.only or {}, values) and not any(_matches(match, values) for match in job.exclude):
            yield Case(suite, job, {name: values[name] for name in identifying}).applying(speedups)


def names_used(suite: Suite, job: Job) -> set[str]:
    """Returns every name whose value can change a job's cases, or which of them run."""
    matched = (name for match in (*job.exclude, job.only or {}) for name in match)
    return {*_names_read_by(suite, job), *names_in(job.matrix), *matched}


def counterparts(baseline: Sequence[Case], other: Sequence[Case], variable: str) -> dict[str, Case]:
    """Returns, by the id of each baseline case, the other case that differs from it only by `variable`."""

    def pairing_key(case: Case) -> str:
        axes: Mapping[str, Any] = case.job.matrix
        kept = (name for name in case.parameters if variable not in (name, *names_in(axes.get(name))))
        return repr([case.job.name, *((name, case.parameters[name]) for name in kept)])

    others = {pairing_key(case): case for case in other}
    if len(others) < len(other) or sorted(others) != sorted(map(pairing_key, baseline)):
        raise BadInput(
            f"vary: the values of {variable} give different cases, which can't be paired; choose jobs"
        )
    return {case.id: others[pairing_key(case)] for case in baseline}


def _with_job_conditions(suite: Suite, job: Job, variables: Mapping[str, Any]) -> Suite:
    overrides = {key: fill_field("cooldown", field, variables) for key, field in job.cooldown.items()}
    with located("cooldown"):
        cooldown = _validate_filled(Cooldown, dict(suite.cooldown) | overrides)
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
        items = fill_field(f"matrix.{name}", axis, variables)
        items = items if isinstance(items, list) else [items]
        if not items:
            raise BadInput(f"matrix.{name}: {axis} is empty; choose at least one value")
        axes[name] = list({as_text(item): item for item in items}.values())
        # A variable's list may be typed in a form, where a value that is given twice is still one choice.
        if len(axes[name]) < len(items) and isinstance(axis, list):
            raise BadInput(f"matrix.{name}: a value is listed twice; remove one")
    return axes


def _matches(match: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    return all(
        any(denotes(one, values[name]) for one in (listed if isinstance(listed, list) else [listed]))
        for name, listed in match.items()
    )


def _names_read_by(suite: Suite, job: Job) -> set[str]:
    """Returns the names that a job reads. Any other variable must not start another history for it."""
    read = {*job.needs, *job.variables.keys() - set(names_in(job.matrix))}
    read.update(name for field, name in _DEFAULT_SOURCES.items() if getattr(job, field) is None)
    read.update(*map(names_read, job.derived.values()))
    fields = job.model_dump(exclude={"matrix", "variables", "name", "was", "exclude", "only", "sampling"})
    wrappers = [wrapper.model_dump() for wrapper in suite.wrappers.values()]
    read.update(names_in([fields, suite.sampling | job.sampling, wrappers]))
    for _ in suite.resources:
        for resource in (suite.resources[name] for name in read & suite.resources.keys()):
            read.update(resource.needs, names_in(resource.model_dump()))
    return read


def _names_only_in_timeout(suite: Suite, job: Job) -> set[str]:
    """Returns the names that decide how long the job may take, and nothing about what it does."""
    timeout = _with_their_inputs(job, ["timeout_s"] if job.timeout_s is None else names_in(job.timeout_s))
    derived = {name: value for name, value in job.derived.items() if name not in timeout}
    rest = job.model_copy(update={"timeout_s": 1.0, "variables": {}, "derived": derived})
    others = _with_their_inputs(job, _names_read_by(suite, rest))
    # A command that is given {timeout_s} may train for that long.
    return set() if "timeout_s" in others else timeout - others - job.matrix.keys()


def _with_their_inputs(job: Job, names: Iterable[str]) -> set[str]:
    """Returns the names, and all that the derived values among them read."""
    closure = set(names)
    for _ in job.derived:
        closure.update(*(names_read(job.derived[name]) for name in closure & job.derived.keys()))
    return closure


def _validate_filled(block_type: type[_Block], fields: dict[str, Any]) -> _Block:
    """Returns a block from fields whose placeholders were just filled in. An error quotes the value."""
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
