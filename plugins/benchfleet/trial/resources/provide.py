"""Making a host ready for a case."""

import logging
from collections.abc import Mapping
from typing import Any

from benchfleet.schema.measurement import Action
from benchfleet.suite.case import Case
from benchfleet.suite.resources import (
    BuildSteps,
    Download,
    Image,
    ImageBuild,
    Repository,
    Resource,
    Venv,
)
from benchfleet.trial.resources import files, image, image_build, repository, sif, venv
from benchfleet.trial.resources.cache import Cache
from benchfleet.trial.resources.credentials import redact
from benchfleet.trial.resources.declared import (
    fill_resource,
    image_name,
    named_by,
    pin_key,
    reporting,
    resources_of,
)
from benchfleet.trial.resources.pins import pin_for, required
from benchfleet.trial.resources.site import Provided, ReadyResource, Site

__all__ = ["Provided", "Site", "provide"]
log = logging.getLogger(__name__)


def provide(case: Case, values: Mapping[str, Any], pins: Mapping[str, Any], site: Site) -> Provided:
    provided = Provided()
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


def _make(resource: Resource, pinned: dict[str, Any], cache: Cache, site: Site) -> ReadyResource:
    if isinstance(resource, sif.SifImage):
        if resource.is_file:
            return sif.find(resource, cache, site)
        return sif.pull(resource, required(pinned, "image"), cache, site)
    if isinstance(resource, Image):
        return image.provide(resource.image, required(pinned, "image"), resource.registry_connection, site)
    if isinstance(resource, ImageBuild):
        return image_build.provide(resource, pinned, cache, site)
    if isinstance(resource, Venv):
        return venv.provide(resource, pinned, cache, site)
    if isinstance(resource, Repository):
        return repository.provide(resource, required(pinned, "commit"), cache, site)
    if isinstance(resource, Download):
        return files.download(resource, cache)
    if isinstance(resource, BuildSteps):
        return files.build(resource, cache, site)
    return files.mount(resource, site)
