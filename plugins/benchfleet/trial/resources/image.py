"""Images to pull. A fixed name is `REPOSITORY@DIGEST`, or the id of an image that no registry has."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchfleet.errors import BenchfleetError
from benchfleet.trial.resources.registry import digest_in_registry
from benchfleet.trial.resources.site import ReadyResource, Site


def is_fixed(image: str) -> bool:
    return re.fullmatch(r"(.+@)?sha256:[0-9a-f]{64}", image) is not None


def resolve(image: str, connection_id: str | None, site: Site) -> str:
    from docker.utils import parse_repository_tag

    if is_fixed(image):
        return image
    repository, _ = parse_repository_tag(image)
    try:
        client = site.docker(site.entry.docker_url, None)
    except BenchfleetError:
        return resolve_in_registry(image, connection_id, site)
    with asking_docker(f"look up {image}", "check its name, and the login in `registry_connection`"):
        local = inspect(client, image)
        if local and not local["RepoDigests"]:
            return str(local["Id"])
        if connection_id:
            client = site.docker(site.entry.docker_url, connection_id)
        if local and _is_in_no_registry(local, repository, client, has_login=bool(connection_id)):
            return str(local["Id"])
        return f"{repository}@{client.inspect_distribution(image)['Descriptor']['digest']}"


def resolve_in_registry(image: str, connection_id: str | None, site: Site) -> str:
    from docker.utils import parse_repository_tag

    login = site.registry_login(connection_id) if connection_id and site.registry_login else None
    return f"{parse_repository_tag(image)[0]}@{digest_in_registry(image, login)}"


def _is_in_no_registry(local: Any, repository: str, client: Any, has_login: bool) -> bool:
    """Docker's containerd store gives every image a RepoDigest, which is its id, even one built here."""
    from docker.errors import APIError, NotFound

    is_containerd = any(name.endswith(f"@{local['Id']}") for name in local["RepoDigests"])
    if not is_containerd or (local.get("Identity") or {}).get("Pull"):
        return False
    try:
        client.inspect_distribution(f"{repository}@{local['Id']}")
    except APIError as error:
        # Docker Hub refuses a name that it has never heard of just as it refuses a wrong login.
        if has_login and not isinstance(error, NotFound) and "manifest unknown" not in str(error):
            raise
        return True
    return False


def provide(image: str, fixed: str, connection_id: str | None, site: Site) -> ReadyResource:
    digest = fixed.partition("@")[2] or None
    client = site.docker(site.entry.docker_url, None)
    with asking_docker(f"pull {fixed}", "check its name, and the login in `registry_connection`"):
        if not (reused := bool(inspect(client, fixed))):
            if not digest:
                raise BenchfleetError(
                    f"this host lacks {image} with the id {fixed}; load it, or push it to a registry"
                )
            puller = site.docker(site.entry.docker_url, connection_id)
            for progress in puller.pull(fixed, stream=True, decode=True):
                if "error" in progress:
                    raise BenchfleetError(f"Docker could not pull {fixed}: {progress['error']}")
        return ReadyResource(
            client.inspect_image(fixed)["Id"], f"{image} as {fixed}", reused, image_digest=digest
        )


def inspect(client: Any, image: str) -> Any:
    """None if the engine doesn't have it."""
    from docker.errors import NotFound

    try:
        return client.inspect_image(image)
    except NotFound:
        return None


@contextmanager
def asking_docker(step: str, fix: str) -> Iterator[None]:
    from docker.errors import DockerException
    from urllib3.exceptions import HTTPError

    try:
        yield
    except (DockerException, HTTPError, OSError) as error:
        cause = getattr(error, "explanation", None) or error
        raise BenchfleetError(f"Docker could not {step}: {cause}; {fix}") from None
