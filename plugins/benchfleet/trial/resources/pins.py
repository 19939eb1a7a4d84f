"""Resolving moving references once, so that every host of a campaign gets the same answer."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchfleet.errors import BenchfleetError
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.case import Case
from benchfleet.suite.fleet import LOCAL
from benchfleet.suite.resources import Download, Image, ImageBuild, Repository, Resource, Venv
from benchfleet.trial.resources import files, image, image_build, repository, sif, venv
from benchfleet.trial.resources.cache import Cache
from benchfleet.trial.resources.credentials import redact
from benchfleet.trial.resources.declared import fill_resource, named_by, pin_key, resources_of
from benchfleet.trial.resources.site import Site

log = logging.getLogger(__name__)
_ANY_IMAGE_ID = f"sha256:{'0' * 64}"


def pin_resources(campaign: Campaign, values: Mapping[str, Any], site: Site) -> dict[str, Any]:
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
    key: str, resource: Resource, pins: Mapping[str, Any], site: Site, inputs: Sequence[str] = ()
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


def _resolve(resource: Resource, site: Site) -> dict[str, Any]:
    if isinstance(resource, Repository):
        return {"commit": repository.resolve(resource, site)}
    if isinstance(resource, sif.SifImage):
        return {"image": sif.resolve(resource, site)}
    if isinstance(resource, Image):
        return {"image": image.resolve(resource.image, resource.registry_connection, site)}
    if isinstance(resource, ImageBuild):
        return image_build.resolve(resource, site)
    if isinstance(resource, Venv):
        return venv.resolve(resource, site)
    return {}


def _with_inputs(
    resource: Resource, case: Case, values: dict[str, Any], pins: Mapping[str, Any], site: Site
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
