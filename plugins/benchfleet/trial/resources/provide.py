"""Pinning a campaign's resources once, and providing a case's resources on its host."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.schema.measurement import Action
from benchfleet.suite.base import digest
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.case import Case
from benchfleet.suite.fleet import LOCAL
from benchfleet.suite.placeholders import fill, fill_command, fill_value, names_in, sole_name
from benchfleet.suite.suite import (
    HOST_PLACEHOLDERS,
    NODE_PLACEHOLDERS,
    BuildSteps,
    Download,
    Image,
    ImageBuild,
    Repository,
    Resource,
    Venv,
)
from benchfleet.trial.resources import files, image, repository, sif, venv
from benchfleet.trial.resources.base import Cache, ProvidedResources, ReadyResource, ResourceContext
from benchfleet.trial.secrets import redact, without_login

log = logging.getLogger(__name__)
CONTAINER_IMAGE = "container.image"
"""The name under which a container's image is pulled when no resource declares it."""
_ANY_IMAGE_ID = f"sha256:{'0' * 64}"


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
def reporting(name: str, resource: Resource, site: ResourceContext) -> Iterator[None]:
    """Errors name the resource and hold no credentials."""
    try:
        yield
    except (BenchfleetError, OSError) as error:
        raise BenchfleetError(redact(f"resource {name}: {error}", site.secrets, resource)) from None


def _symbols(case: Case) -> dict[str, Any]:
    later = (*HOST_PLACEHOLDERS, *NODE_PLACEHOLDERS, *case.suite.resources)
    return {name: f"{{{name}}}" for name in later} | case.values


def pin_resources(campaign: Campaign, values: Mapping[str, Any], site: ResourceContext) -> dict[str, Any]:
    """What can't be resolved here is left to the host if there is only one, or else marked `unresolved`."""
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
            ready: Resource = resource
            try:
                ready = _with_inputs(resource, case, {**case.values, **values}, pins, site)
                pins[key] = _resolve(ready, site)
            except Exception as error:  # Whatever it is, it must not stop the other jobs.
                pins[key] = {"unresolved": redact(str(error), site.secrets, ready)}
                log.warning("Resource %s was not resolved: %s", name, pins[key]["unresolved"])
    return {key: found for key, found in pins.items() if not (one_host and "unresolved" in found)}


def replace_pins(pins: Mapping[str, Any], case: Case, by_name: Mapping[str, Any]) -> dict[str, Any]:
    """With other answers for some resources. What is made from those, such as a venv, is left to the host."""
    resources = resources_of(case)

    def depends(resource: Resource) -> bool:
        return any(name in by_name or depends(resources[name]) for name in named_by(resource, case))

    stale = {pin_key(resource, case) for resource in resources.values() if depends(resource)}
    kept = {key: pinned for key, pinned in pins.items() if key not in stale}
    return kept | {pin_key(resources[name], case): pinned for name, pinned in by_name.items()}


def pin_for(
    key: str, resource: Resource, pins: Mapping[str, Any], site: ResourceContext, inputs: Sequence[str] = ()
) -> dict[str, Any]:
    """The campaign's answer, or else the first that this host gets in it from the same `inputs`."""
    if key in pins or not _can_move(resource):
        return dict(pins.get(key, {}))
    folder, _ = Cache(site.home, ".pins").folder(
        [site.campaign_id, key, *inputs], lambda folder: _save(_resolve(resource, site), folder / "pin.json")
    )
    return dict(json.loads((folder / "pin.json").read_text()))


def required(pinned: Mapping[str, Any], field: str) -> str:
    if field not in pinned:
        raise BenchfleetError(
            f"hosts could differ, as the campaign's plan found no {field}: {pinned['unresolved']}\n"
            "Let the control worker reach it, or give a commit or a digest"
        )
    return str(pinned[field])


def _can_move(resource: Resource) -> bool:
    """An image's file is each host's own, and is recorded by its checksum."""
    is_file = isinstance(resource, sif.SifImage) and resource.is_file
    return isinstance(resource, (Image, ImageBuild, Repository, Venv)) and not is_file


def _save(pinned: Mapping[str, Any], file: Path) -> None:
    file.write_text(json.dumps(pinned))


def _resolve(resource: Resource, site: ResourceContext) -> dict[str, Any]:
    if isinstance(resource, Repository):
        return {"commit": repository.resolve(resource, site)}
    if isinstance(resource, sif.SifImage):
        return {"image": sif.resolve(resource, site)}
    if isinstance(resource, Image):
        return {"image": image.resolve(resource.image, resource.registry_connection, site)}
    if isinstance(resource, ImageBuild):
        return image.resolve_bases(resource, site)
    if isinstance(resource, Venv):
        return venv.resolve(resource, site)
    return {}


def _with_inputs(
    resource: Resource, case: Case, values: dict[str, Any], pins: Mapping[str, Any], site: ResourceContext
) -> Resource:
    """Fetches what a requirements file or a Dockerfile may lie in. Nothing is built or mounted here."""
    for name in named_by(resource, case):
        declared = case.suite.resources[name]
        if isinstance(declared, (Image, ImageBuild)):
            values[name] = _ANY_IMAGE_ID
            continue
        needed = _with_inputs(declared, case, values, pins, site)
        if isinstance(needed, Repository):
            commit = required(pins[pin_key(declared, case)], "commit")
            values[name] = repository.provide(needed, commit, Cache(site.home, f".{name}"), site).value
        elif isinstance(needed, Download):
            values[name] = files.download(needed, Cache(site.home, name)).value
        else:
            raise BenchfleetError(f"it depends on {name}, which only a host can make")
    return fill_resource(resource, values)


def provide(
    case: Case, values: Mapping[str, Any], pins: Mapping[str, Any], site: ResourceContext
) -> ProvidedResources:
    provided = ProvidedResources()
    for name, declared in resources_of(case).items():
        with reporting(name, declared, site):
            resource = fill_resource(declared, {**values, **provided.values})
        with reporting(name, resource, site):
            log.info("Providing %s", name)
            salt = [*(provided.values[need] for need in resource.needs), *[site.campaign_id] * resource.fresh]
            if site.entry.kubernetes and isinstance(resource, Image):
                made = ReadyResource(resource.image, f"{resource.image} is the pod's own", reused=True)
            else:
                inputs = [provided.values[need] for need in named_by(declared, case)]
                pinned = pin_for(pin_key(declared, case), resource, pins, site, inputs)
                made = _make(resource, pinned, Cache(site.home, name, salt or None), site)
        if name in case.suite.resources:
            provided.values[name] = made.value
        if name == image_name(case):
            provided.image_id, provided.image_digest = made.value, made.image_digest
        if made.commit:
            provided.commits[name] = made.commit
        if made.packages is not None:
            provided.packages[name] = made.packages
        detail = redact(f"{'reused' if made.reused else 'made'}: {made.detail}", site.secrets)
        provided.actions.append(Action(action=f"provide {name}", done=True, detail=detail))
    return provided


def _make(resource: Resource, pinned: dict[str, Any], cache: Cache, site: ResourceContext) -> ReadyResource:
    if isinstance(resource, sif.SifImage):
        if resource.is_file:
            return sif.find(resource, cache, site)
        return sif.pull(resource, required(pinned, "image"), cache, site)
    if isinstance(resource, Image):
        return image.pull(resource.image, required(pinned, "image"), resource.registry_connection, site)
    if isinstance(resource, ImageBuild):
        return image.build(resource, pinned, cache, site)
    if isinstance(resource, Venv):
        return venv.provide(resource, pinned, cache, site)
    if isinstance(resource, Repository):
        return repository.provide(resource, required(pinned, "commit"), cache, site)
    if isinstance(resource, Download):
        return files.download(resource, cache)
    if isinstance(resource, BuildSteps):
        return files.build(resource, cache, site)
    return files.mount(resource, site)


Site = ResourceContext
