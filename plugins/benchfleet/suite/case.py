"""A case: a job with one value for each of its matrix axes and variables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, PositiveFloat, ValidationError

from benchfleet.errors import BadInput, located, suggest
from benchfleet.schema.measurement import Declaration, Measurement
from benchfleet.schema.metrics import METRICS
from benchfleet.schema.result import Status
from benchfleet.suite.base import Config, PositiveCount, Text, canonical_json, digest
from benchfleet.suite.conditions import Probe, Sampling
from benchfleet.suite.inputs import names_only_in_timeout
from benchfleet.suite.job import GpuRequest, Job
from benchfleet.suite.placeholders import denotes, fill, fill_command, fill_known, names_in, require
from benchfleet.suite.resources import ImageBuild
from benchfleet.suite.suite import BUILT_IN_WRAPPERS, HOST_PLACEHOLDERS, NODE_PLACEHOLDERS, Suite
from benchfleet.suite.variables import BatchRule, pick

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
