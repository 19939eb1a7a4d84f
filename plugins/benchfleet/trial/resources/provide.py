"""Pinning a campaign's resources once, and providing a case's resources on its host.

A pin is what a moving reference, such as a branch or a tag, stood for when the campaign began. Every host
uses the same pins, so that they all run the same code.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.schema.measurement import Action
from benchfleet.suite.base import digest
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.case import Case
from benchfleet.suite.fleet import LOCAL
from benchfleet.suite.placeholders import (
    BUILT_IN_PLACEHOLDERS,
    fill,
    fill_command,
    fill_value,
    names_in,
    sole_name,
)
from benchfleet.suite.suite import BuildSteps, Download, Image, ImageBuild, Repository, Resource, Venv
from benchfleet.trial.resources import files, image, repository, sif, venv
from benchfleet.trial.resources.base import Cache, ProvidedResources, ReadyResource, ResourceContext
from benchfleet.trial.secrets import redact, without_login

log = logging.getLogger(__name__)
_CONTAINER_IMAGE = "container.image"
"""The name under which a container's image is pulled when no resource declares it."""
_ANY_IMAGE_ID = f"sha256:{'0' * 64}"


def resources_of(case: Case) -> dict[str, Resource]:
    """Returns the resources that a case needs, in the order to make them, with its container's image."""
    resources = {name: case.suite.resources[name] for name in case.resources}
    if case.job.container and image_name(case) == _CONTAINER_IMAGE:
        resources[_CONTAINER_IMAGE] = Image(image=case.job.container.image)
    if case.job.container and case.job.container.engine == "apptainer":
        resources |= {
            name: sif.from_image(each, case.preview_values)
            for name, each in resources.items()
            if isinstance(each, Image)
        }
    return resources


def image_name(case: Case) -> str | None:
    """Returns the name of the resource that a case's container runs, or None without a container."""
    if not case.job.container:
        return None
    name = sole_name(fill_value(case.job.container.image, case.preview_values)) or ""
    return name if isinstance(case.suite.resources.get(name), (Image, ImageBuild)) else _CONTAINER_IMAGE


def fill_resource(resource: Resource, values: Mapping[str, Any]) -> Resource:
    """Returns the resource with its placeholders filled in."""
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


def pin_key(resource: Resource, case: Case) -> str:
    """Returns the key of a resource's pin, which is the same for every machine and case that asks alike."""
    keys = {name: pin_key(case.suite.resources[name], case) for name in _inputs_of(resource, case)}
    built_in = {name: name for name in BUILT_IN_PLACEHOLDERS if name not in case.values}
    symbols = case.preview_values | built_in | keys
    asked = fill_resource(resource, symbols).model_dump_json(exclude={"needs", "fresh"})
    return digest(without_login(asked))


def pin_resources(campaign: Campaign, values: Mapping[str, Any], context: ResourceContext) -> dict[str, Any]:
    """Returns the pins of all a campaign's resources, by `pin_key`.

    What can't be resolved here is left to the host if there is only one, or else is marked `unresolved`.
    """
    pins: dict[str, Any] = {}
    one_host = len(campaign.hosts) == 1
    for case in campaign.cases:
        for name, resource in resources_of(case).items():
            try:
                key = pin_key(resource, case)
            except BenchfleetError:
                continue  # The case's own trials fail with the same error.
            if not _can_move(resource) or key in pins:
                continue
            if isinstance(resource, Venv) and one_host and LOCAL not in campaign.hosts:
                continue  # That host knows best what its own Python can install.
            if isinstance(resource, Image) and all(entry.kubernetes for entry in campaign.hosts.values()):
                continue  # A cluster's registry and its logins are seldom this machine's.
            filled: Resource = resource
            try:
                filled = _with_inputs(resource, case, {**values, **case.values}, pins, context)
                pins[key] = _resolve(filled, context)
            except Exception as error:  # Whatever it is, it must not stop the other jobs.
                pins[key] = {"unresolved": redact(str(error), context.secrets, filled)}
                log.warning("Resource %s was not resolved: %s", name, pins[key]["unresolved"])
    return {key: pinned for key, pinned in pins.items() if not (one_host and "unresolved" in pinned)}


def replace_pins(pins: Mapping[str, Any], case: Case, by_name: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the pins with some replaced. What is made from those, such as a venv, is left to the host."""
    resources = resources_of(case)

    def depends(resource: Resource) -> bool:
        return any(name in by_name or depends(resources[name]) for name in _inputs_of(resource, case))

    stale = {pin_key(resource, case) for resource in resources.values() if depends(resource)}
    kept = {key: pinned for key, pinned in pins.items() if key not in stale}
    return kept | {pin_key(resources[name], case): pinned for name, pinned in by_name.items()}


def provide(
    case: Case, values: Mapping[str, Any], pins: Mapping[str, Any], context: ResourceContext
) -> ProvidedResources:
    """Makes or finds each of a case's resources on this host."""
    provided = ProvidedResources()
    for name, declared in resources_of(case).items():
        with naming_errors(name, declared, context):
            resource = fill_resource(declared, {**values, **provided.values})
        with naming_errors(name, resource, context):
            log.info("Providing %s", name)
            salt = [provided.values[need] for need in resource.needs]
            if resource.fresh:
                salt.append(context.campaign_id)
            if context.entry.kubernetes and isinstance(resource, Image):
                ready = ReadyResource(resource.image, f"{resource.image} is the pod's own", reused=True)
            else:
                inputs = [provided.values[need] for need in _inputs_of(declared, case)]
                pinned = _pin_for(pin_key(declared, case), resource, pins, context, inputs)
                cache = Cache(context.home, name, salt or None, user=f"{context.campaign_id} {case.id}")
                ready = _make(resource, pinned, cache, context)
        if name in case.suite.resources:
            provided.values[name] = ready.value
        if name == image_name(case):
            provided.image_id, provided.image_digest = ready.value, ready.image_digest
        if ready.commit:
            provided.commits[name] = ready.commit
        if ready.packages is not None:
            provided.packages[name] = ready.packages
        detail = redact(f"{'reused' if ready.reused else 'made'}: {ready.detail}", context.secrets)
        provided.actions.append(Action(action=f"provide {name}", done=True, detail=detail))
    return provided


def _inputs_of(resource: Resource, case: Case) -> list[str]:
    """Returns the resources in a resource's placeholders, also by way of derived values."""
    names = list(names_in(resource.model_dump()))
    for name in names:
        names += [inner for inner in names_in(case.derived.get(name)) if inner not in names]
    return [name for name in names if name in case.suite.resources]


@contextmanager
def naming_errors(name: str, resource: Resource, context: ResourceContext) -> Iterator[None]:
    """Adds the resource's name to any error, and takes credentials out of it."""
    try:
        yield
    except (BenchfleetError, OSError) as error:
        kind = BadInput if isinstance(error, BadInput) else BenchfleetError
        raise kind(redact(f"resource {name}: {error}", context.secrets, resource)) from None


def _pin_for(
    key: str, resource: Resource, pins: Mapping[str, Any], context: ResourceContext, inputs: list[str]
) -> dict[str, Any]:
    """Returns the campaign's pin, or else the first that this host resolved in it from the same `inputs`."""
    if key in pins or not _can_move(resource):
        return dict(pins.get(key, {}))

    def save(folder: Path) -> None:
        (folder / "pin.json").write_text(json.dumps(_resolve(resource, context)))

    folder, _ = Cache(context.home, ".pins").folder([context.campaign_id, key, *inputs], save)
    return dict(json.loads((folder / "pin.json").read_text()))


def _required(pinned: Mapping[str, Any], field: str) -> str:
    if field not in pinned:
        raise BenchfleetError(
            f"hosts could differ, as the campaign's plan found no {field}: {pinned['unresolved']}\n"
            "Let the control worker reach it, or give a commit or a digest"
        )
    return str(pinned[field])


def _can_move(resource: Resource) -> bool:
    """Returns whether a resource needs a pin. A .sif file doesn't: it is recorded by its checksum."""
    is_file = isinstance(resource, sif.SifImage) and resource.is_file
    return isinstance(resource, (Image, ImageBuild, Repository, Venv)) and not is_file


def _resolve(resource: Resource, context: ResourceContext) -> dict[str, Any]:
    if isinstance(resource, Repository):
        return {"commit": repository.resolve(resource, context)}
    if isinstance(resource, sif.SifImage):
        return {"image": sif.resolve(resource, context)}
    if isinstance(resource, Image):
        return {"image": image.resolve(resource.image, resource.registry_connection, context)}
    if isinstance(resource, ImageBuild):
        return image.resolve_bases(resource, context)
    if isinstance(resource, Venv):
        return venv.resolve(resource, context)
    return {}


def _with_inputs(
    resource: Resource, case: Case, values: dict[str, Any], pins: Mapping[str, Any], context: ResourceContext
) -> Resource:
    """Returns the resource filled in, after fetching what its requirements or Dockerfile may lie in."""
    for name in _inputs_of(resource, case):
        declared = case.suite.resources[name]
        if isinstance(declared, (Image, ImageBuild)):
            values[name] = _ANY_IMAGE_ID
            continue
        needed = _with_inputs(declared, case, values, pins, context)
        if isinstance(needed, Repository):
            commit = _required(pins[pin_key(declared, case)], "commit")
            values[name] = repository.provide(needed, commit, Cache(context.home, f".{name}"), context).value
        elif isinstance(needed, Download):
            values[name] = files.download(needed, Cache(context.home, name)).value
        else:
            raise BenchfleetError(f"it depends on {name}, which only a host can make")
    return fill_resource(resource, values)


def _make(
    resource: Resource, pinned: dict[str, Any], cache: Cache, context: ResourceContext
) -> ReadyResource:
    if isinstance(resource, sif.SifImage):
        if resource.is_file:
            return sif.find(resource, cache, context)
        return sif.pull(resource, _required(pinned, "image"), cache, context)
    if isinstance(resource, Image):
        return image.pull(resource.image, _required(pinned, "image"), resource.registry_connection, context)
    if isinstance(resource, ImageBuild):
        return image.build(resource, pinned, cache, context)
    if isinstance(resource, Venv):
        return venv.provide(resource, pinned, cache, context)
    if isinstance(resource, Repository):
        return repository.provide(resource, _required(pinned, "commit"), cache, context)
    if isinstance(resource, Download):
        return files.download(resource, cache)
    if isinstance(resource, BuildSteps):
        return files.build(resource, cache, context)
    return files.mount(resource, context)
