"""Docker images, pulled or built. A fixed name is `REPOSITORY@DIGEST`, or the id of a purely local image."""

from __future__ import annotations

import hashlib
import re
import tempfile
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchfleet.errors import BenchfleetError
from benchfleet.suite.suite import ImageBuild
from benchfleet.trial.launch.docker import asking_docker
from benchfleet.trial.resources.base import LAST_LINES, Cache, ReadyResource, ResourceContext

_TIMEOUT_S = 30
_LOGIN_FIX = "check its name, and the login in `registry_connection`"
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_BUILT = "benchfleet-build:"
_ARGUMENTS = re.compile(r"^[ \t]*ARG[ \t]+(.*)", re.I | re.M)
_FROM = re.compile(r"^[ \t]*FROM[ \t]+(?:--\S+[ \t]+)*(\S+)(?:[ \t]+AS[ \t]+(\S+))?", re.I | re.M)
_COPY_FROM = re.compile(r"^[ \t]*COPY[ \t]+(?:--\S+[ \t]+)*?--from=(\S+)", re.I | re.M)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::([-+])([^}]*))?\})")
_CONTINUATION = re.compile(r"\\[ \t]*\n(?:[ \t]*(?:#.*)?\n)*")


def is_fixed(image: str) -> bool:
    """Returns whether an image's name has a digest or is an id, so that it can't move."""
    return re.fullmatch(r"(.+@)?sha256:[0-9a-f]{64}", image) is not None


def is_on_loopback(image: str) -> bool:
    """Returns whether an image's registry is on this machine. Only then is it plain HTTP, as for Docker."""
    return re.match(r"(localhost|127\.0\.0\.1)(:\d+)?/", image) is not None


def resolve(image: str, connection_id: str | None, context: ResourceContext) -> str:
    """Returns the fixed name that an image's tag stands for now."""
    from docker.utils import parse_repository_tag

    if is_fixed(image):
        return image
    repository, _ = parse_repository_tag(image)
    try:
        client = context.engine()
    except BenchfleetError:
        return resolve_in_registry(image, context.login(connection_id))
    with asking_docker(f"look up {image}", _LOGIN_FIX):
        local = _inspect(client, image)
        if local and not local["RepoDigests"]:
            return str(local["Id"])
        if connection_id:
            client = context.engine(connection_id)
        if local and _is_in_no_registry(local, repository, client, has_login=bool(connection_id)):
            return str(local["Id"])
        return f"{repository}@{client.inspect_distribution(image)['Descriptor']['digest']}"


def resolve_in_registry(image: str, login: tuple[str, str] | None) -> str:
    """Returns an image's fixed name by asking its registry, for a machine with no Docker engine."""
    import requests
    from docker.auth import INDEX_NAME, resolve_repository_name
    from docker.utils import parse_repository_tag

    repository, tag = parse_repository_tag(image)
    registry, path = resolve_repository_name(repository)
    if registry == INDEX_NAME:
        registry, path = f"registry-1.{INDEX_NAME}", path if "/" in path else f"library/{path}"
    scheme = "http" if is_on_loopback(image) else "https"
    url = f"{scheme}://{registry}/v2/{path}/manifests/{tag or 'latest'}"

    def get(address: str, headers: dict[str, str] | None = None, **options: Any) -> requests.Response:
        headers = {"Accept": ", ".join(_MANIFEST_TYPES), **(headers or {})}
        return requests.get(address, headers=headers, timeout=_TIMEOUT_S, **options)

    try:
        response = get(url)
        challenge = response.headers.get("WWW-Authenticate", "")
        if challenge.lower().startswith("bearer"):
            fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
            (grant := get(fields.pop("realm"), params=fields, auth=login)).raise_for_status()
            token = grant.json().get("token") or grant.json()["access_token"]
            response = get(url, {"Authorization": f"Bearer {token}"})
        elif challenge:
            response = get(url, auth=login)
        response.raise_for_status()
    except requests.RequestException as error:
        raise BenchfleetError(f"asking the registry for {image} failed: {error}") from None
    return f"{repository}@sha256:{hashlib.sha256(response.content).hexdigest()}"


def pull(image: str, fixed: str, connection_id: str | None, context: ResourceContext) -> ReadyResource:
    """Pulls an image by its fixed name, unless the engine has it."""
    digest = fixed.partition("@")[2] or None
    client = context.engine()
    with asking_docker(f"pull {fixed}", _LOGIN_FIX):
        if not (reused := bool(_inspect(client, fixed))):
            if not digest:
                raise BenchfleetError(
                    f"this host lacks {image} with the id {fixed}; load it, or push it to a registry"
                )
            for progress in context.engine(connection_id).pull(fixed, stream=True, decode=True):
                if "error" in progress:
                    raise BenchfleetError(f"Docker could not pull {fixed}: {progress['error']}")
        image_id = client.inspect_image(fixed)["Id"]
    return ReadyResource(image_id, f"{image} as {fixed}", reused, image_digest=digest)


def _is_in_no_registry(local: Any, repository: str, client: Any, has_login: bool) -> bool:
    """Returns whether an image exists only here. Docker's containerd store gives even that a RepoDigest."""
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


def _inspect(client: Any, image: str) -> Any:
    """Returns the engine's description of an image, or None if it doesn't have it."""
    from docker.errors import NotFound

    try:
        return client.inspect_image(image)
    except NotFound:
        return None


def resolve_bases(resource: ImageBuild, context: ResourceContext) -> dict[str, str]:
    """Returns the fixed name of each moving image that the Dockerfile builds on."""
    bases: dict[str, str] = {}

    def note(name: str) -> str:
        if not is_fixed(name) and name not in bases:
            bases[name] = resolve(name, resource.registry_connection, context)
        return name

    with_bases(_dockerfile(resource, context), resource.build_args, note)
    return bases


def build(
    resource: ImageBuild, pins: Mapping[str, str], cache: Cache, context: ResourceContext
) -> ReadyResource:
    """Builds an image on its pinned bases, unless the engine has one from the same inputs."""
    from docker.errors import DockerException

    folder = context.suite_dir / resource.build
    bases: list[str] = []

    def pull_base(name: str) -> str:
        if not is_fixed(name) and name not in pins:
            why = pins.get("unresolved", "the Dockerfile changed after the campaign began")
            raise BenchfleetError(f"hosts could differ in {name}; give its digest ({why})")
        base = pull(name, pins.get(name, name), resource.registry_connection, context)
        bases.append(base.detail)
        return base.value

    dockerfile = with_bases(_dockerfile(resource, context), resource.build_args, pull_base)
    files = folder if cache.holds(folder) else cache.digest_of_files(folder, _build_context(folder))
    inputs = [dockerfile, resource.build_args, files]
    tag, client = _BUILT + cache.key(inputs), context.engine()

    def make(_: Path) -> None:
        if not reused:
            _run_build(resource, dockerfile, tag, context)

    def discard(key: str) -> None:
        with suppress(DockerException):  # It is gone already, or a container has it.
            if _BUILT + key != tag:
                client.remove_image(_BUILT + key)

    with asking_docker(f"build {folder}", "check the Dockerfile"):
        reused = bool(_inspect(client, tag))
        # The folder is empty. It gives the image the life of any other resource's version.
        cache.folder(inputs, make, lambda _: reused, discard)
        image_id = client.inspect_image(tag)["Id"]
    return ReadyResource(image_id, f"{image_id} from {folder}, on {', '.join(bases) or 'scratch'}", reused)


def with_bases(dockerfile: str, build_args: Mapping[str, str], replace: Callable[[str], str]) -> str:
    """Returns the Dockerfile with the name of each outside image passed through `replace`."""
    text = _CONTINUATION.sub("", re.sub(r"(?m)^[ \t]*#.*\n", "", dockerfile))
    stages = list(_FROM.finditer(text))
    stage_names = {"scratch", *(stage[2].lower() for stage in stages if stage[2])}
    arguments: dict[str, str] = {}
    for line in _ARGUMENTS.findall(text[: stages[0].start()] if stages else ""):
        for name, _, default in (word.partition("=") for word in line.split()):
            arguments[name] = build_args.get(name, _expand(default, arguments))

    def replaced(match: re.Match[str]) -> str:
        image = _expand(match[1], arguments)
        # In `FROM python AS python`, the first is still an image.
        earlier = {"scratch", *(s[2].lower() for s in stages if s[2] and s.start() < match.start())}
        if not image or image.isdigit() or image.lower() in (earlier if match.re is _FROM else stage_names):
            return match[0]
        start, end = (position - match.start() for position in match.span(1))
        return match[0][:start] + replace(image) + match[0][end:]

    return _COPY_FROM.sub(replaced, _FROM.sub(replaced, text))


def _expand(word: str, arguments: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        given = arguments.get(match[1] or match[2], "")
        if match[3] == "+":
            return match[4] if given else ""
        return given or match[4] or ""

    return _VARIABLE.sub(value, re.sub("[\"']", "", word))


def _run_build(resource: ImageBuild, dockerfile: str, tag: str, context: ResourceContext) -> None:
    last_output: deque[str] = deque(maxlen=LAST_LINES)
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(dockerfile)
        file.flush()
        for progress in context.engine().build(
            path=str(context.suite_dir / resource.build),
            dockerfile=file.name,
            tag=tag,
            buildargs=dict(resource.build_args),
            nocache=resource.fresh,
            rm=True,
            forcerm=True,
            decode=True,
        ):
            last_output.extend(filter(str.strip, progress.get("stream", "").splitlines()))
            if "error" in progress:
                raise BenchfleetError("\n".join([f"the build failed: {progress['error']}", *last_output]))


def _dockerfile(resource: ImageBuild, context: ResourceContext) -> str:
    return (context.suite_dir / resource.build / resource.dockerfile).read_text(errors="replace")


def _build_context(folder: Path) -> list[Path]:
    from docker.utils import exclude_paths

    ignore = folder / ".dockerignore"
    lines = map(str.strip, ignore.read_text().splitlines()) if ignore.exists() else ()
    patterns = [line for line in lines if line and not line.startswith("#")]
    return [folder / name for name in exclude_paths(str(folder), patterns)]
