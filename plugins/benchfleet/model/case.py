"""A case: a job with one value for each of its matrix axes and variables."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pydantic import PositiveFloat, ValidationError

from benchfleet.model.base import Config, PositiveCount, Text, digest
from benchfleet.model.conditions import Sampling
from benchfleet.model.errors import BadInput, located, suggest
from benchfleet.model.job import GpuRequest, Job
from benchfleet.model.placeholders import Template, fill, fill_command, fill_value, names_in
from benchfleet.model.suite import Suite
from benchfleet.model.variables import BatchRule

HOST_PLACEHOLDERS = ("trial_dir", "suite_dir", "workloads", "python", "repetition", "gpu_count")
BUILT_IN_WRAPPERS = ("none", "strace", "bpftrace")
_LAUNCH_KEYS = {"command", "before", "after", "env", "workdir", "keep", "data", "container"}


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
    def derived(self) -> dict[str, Any]:
        derived: dict[str, Any] = {}
        for name, lookup in self.job.derived.items():
            with located(f"derived.{name}"):
                derived[name] = lookup.pick(self.parameters | derived)
        return derived

    @cached_property
    def settings(self) -> CaseSettings:
        values = self.parameters | self.derived
        fields: dict[str, Any] = {}
        for name in CaseSettings.model_fields.keys() - {"sampling"}:
            field = getattr(self.job, name)
            implied = "gpu_count" if name == "gpus" else name
            if field is None and implied in values:
                field = f"{{{implied}}}"
            if field is not None:
                fields[name] = fill_known(name, field, values)
        sampling = {key: fill_known("sampling", field, values) for key, field in self.suite.sampling.items()}
        try:
            return CaseSettings.model_validate(
                {name: field for name, field in fields.items() if field != ""} | {"sampling": sampling}
            )
        except ValidationError as error:
            problem = error.errors()[0]
            key = problem["loc"][0]
            given = f" is {fields[str(key)]!r}" if key in fields else ""
            raise BadInput(f"{key}{given}: {problem['msg'].removeprefix('Value error, ')}") from None

    @cached_property
    def values(self) -> dict[str, Any]:
        """What placeholders stand for, as far as that is known away from the host."""
        labels = self.settings.model_dump(exclude={"sampling", "gpus", "batch_size"}, exclude_none=True)
        if self.settings.batch_size is not None:
            labels["batch_size"] = self.settings.batch_size
        return labels | self.parameters | self.derived

    @property
    def preview_values(self) -> dict[str, Any]:
        """For showing a command: what only the host knows stays a placeholder."""
        known = {name: value for name, value in self.values.items() if not isinstance(value, BatchRule)}
        later = (*HOST_PLACEHOLDERS, *self.suite.resources, *self.values)
        return {name: f"{{{name}}}" for name in later} | known

    @cached_property
    def resources(self) -> list[str]:
        """The resources that this case needs, each after those that it needs itself."""
        found: dict[str, None] = {}

        def visit(name: str, path: tuple[str, ...]) -> None:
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

    def check(self) -> None:
        """Raises what would otherwise go wrong on the host."""
        wrappers = {*BUILT_IN_WRAPPERS, *self.suite.wrappers}
        if (wrapper := self.settings.wrapper) not in wrappers:
            raise BadInput(f"wrapper: unknown wrapper {wrapper!r}; {suggest(wrapper, wrappers)}")
        if wrapper != "none" and self.job.container:
            raise BadInput("wrapper: can't reach into a container; put the tracer in the job's command")
        values = dict.fromkeys((*HOST_PLACEHOLDERS, *self.suite.resources), "later") | self.values
        for name, value in values.items():
            if isinstance(value, BatchRule):
                if value is not self.settings.batch_size:
                    raise BadInput(f"derived.{name}: only batch_size can depend on the GPU's memory")
                values[name] = 1
        blocks = self._launch() | {f"derived.{name}": value for name, value in self.derived.items()}
        blocks |= {f"resources.{name}": self.suite.resources[name].model_dump() for name in self.resources}
        for key, block in blocks.items():
            for name in names_in(block):
                _require(key, name, values)
                if isinstance(self.parameters.get(name), list):
                    raise BadInput(f"{key}: {{{name}}} is a list variable; use it as a matrix axis")
        with located("command"):
            for command in (self.job.command, *self.job.before, *self.job.after):
                if not fill_command(command, values):
                    raise BadInput("is empty for this case; add a program")
        with located("env"):
            for text in (*self.job.env.values(), self.job.workdir):
                fill(text, values)
            for name, text in self.job.env.items():
                if self.job.is_secret(name) and self.parameters.keys() & set(names_in(text)):
                    raise BadInput(f"{name} is a secret, and variables are stored; set it on the worker")

    def _launch(self) -> dict[str, Any]:
        wrapper = self.suite.wrappers.get(self.settings.wrapper)
        return self.job.model_dump(include=_LAUNCH_KEYS) | {
            "parser.file": self.job.parser.file,
            "wrappers": wrapper and wrapper.model_dump(),
        }


def case_id(suite: str | None, job: str, parameters: Mapping[str, Any]) -> str:
    return digest([suite, job, dict(parameters)])


def fill_known(key: str, field: Any, values: Mapping[str, Any]) -> Any:
    for name in names_in(field) if isinstance(field, str) else ():
        _require(key, name, values)
        for inner in names_in(values[name]) if isinstance(values[name], Template) else ():
            _require(key, inner, values)
    return fill_value(field, values)


def _require(key: str, name: str, values: Mapping[str, Any]) -> None:
    if name not in values:
        raise BadInput(
            f"{key}: unknown placeholder {{{name}}}; {suggest(name, values)} "
            f"(for the text itself, write {{{{{name}}}}})"
        )
