"""A case's resources as its suite declares them, and with their placeholders filled in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.suite.base import digest
from benchfleet.suite.case import Case
from benchfleet.suite.placeholders import fill, fill_command, fill_value, names_in, sole_name
from benchfleet.suite.resources import BuildSteps, Image, ImageBuild, Resource, Venv
from benchfleet.suite.suite import HOST_PLACEHOLDERS, NODE_PLACEHOLDERS
from benchfleet.trial.resources import sif
from benchfleet.trial.resources.credentials import redact, without_login
from benchfleet.trial.resources.site import Site

CONTAINER_IMAGE = "container.image"
"""The name under which a container's image is pulled when no resource declares it."""


def resources_of(case: Case) -> dict[str, Resource]:
    resources = {name: case.suite.resources[name] for name in case.resources}
    if case.job.container and image_name(case) == CONTAINER_IMAGE:
        resources[CONTAINER_IMAGE] = Image(image=case.job.container.image)
    if case.job.container and case.job.container.engine == "apptainer":
        resources |= {
            name: sif.of(each, _symbols(case)) for name, each in resources.items() if isinstance(each, Image)
        }
    return resources


def image_name(case: Case) -> str | None:
    """Which of the case's resources its container runs."""
    if not case.job.container:
        return None
    name = sole_name(fill_value(case.job.container.image, _symbols(case))) or ""
    return name if isinstance(case.suite.resources.get(name), (Image, ImageBuild)) else CONTAINER_IMAGE


def fill_resource(resource: Resource, values: Mapping[str, Any]) -> Resource:
    try:
        changes: dict[str, Any] = {n: fill(text, values) for n, text in resource if isinstance(text, str)}
        if isinstance(resource, Venv):
            changes["venv"] = fill_command(resource.venv, values)
        if isinstance(resource, BuildSteps):
            changes["steps"] = [fill_command(step, values) for step in resource.steps]
        if isinstance(resource, ImageBuild):
            changes["build_args"] = {n: fill(text, values) for n, text in resource.build_args.items()}
    except KeyError as error:
        raise BadInput(f"{{{error.args[0]}}} is not known when resources are made; remove it") from None
    return resource.model_copy(update=changes)


def named_by(resource: Resource, case: Case) -> list[str]:
    """The resources in its placeholders, even by way of derived values."""
    names = list(names_in(resource.model_dump()))
    for name in names:
        names += [inner for inner in names_in(case.derived.get(name)) if inner not in names]
    return [name for name in names if name in case.suite.resources]


def pin_key(resource: Resource, case: Case) -> str:
    """The same on every machine, and for every case that asks for the same thing."""
    keys = {name: pin_key(case.suite.resources[name], case) for name in named_by(resource, case)}
    symbols = _symbols(case) | {name: name for name in HOST_PLACEHOLDERS} | keys
    asked = fill_resource(resource, symbols).model_dump_json(exclude={"needs", "fresh"})
    return digest(without_login(asked))


@contextmanager
def reporting(name: str, resource: Resource, site: Site) -> Iterator[None]:
    """Errors name the resource and hold no credentials."""
    try:
        yield
    except (BenchfleetError, OSError) as error:
        raise BenchfleetError(redact(f"resource {name}: {error}", site.secrets, resource)) from None


def _symbols(case: Case) -> dict[str, Any]:
    later = (*HOST_PLACEHOLDERS, *NODE_PLACEHOLDERS, *case.suite.resources)
    return {name: f"{{{name}}}" for name in later} | case.values
