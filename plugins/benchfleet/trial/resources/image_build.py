"""Images to build."""

import tempfile
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from benchfleet.errors import BenchfleetError
from benchfleet.suite.suite import ImageBuild
from benchfleet.trial.resources import image
from benchfleet.trial.resources.base import LAST_LINES, Cache, ReadyResource, Site
from benchfleet.trial.resources.image import with_bases


def resolve(resource: ImageBuild, site: Site) -> dict[str, str]:
    """The fixed name of each moving image that the Dockerfile builds on."""
    bases: dict[str, str] = {}

    def note(name: str) -> str:
        if not image.is_fixed(name) and name not in bases:
            bases[name] = image.resolve(name, resource.registry_connection, site)
        return name

    with_bases(_dockerfile(resource, site), resource.build_args, note)
    return bases


def provide(resource: ImageBuild, pins: Mapping[str, str], cache: Cache, site: Site) -> ReadyResource:
    folder = site.suite_dir / resource.build
    bases: list[str] = []

    def pull(name: str) -> str:
        if not image.is_fixed(name) and name not in pins:
            why = pins.get("unresolved", "the Dockerfile changed after the campaign began")
            raise BenchfleetError(f"hosts could differ in {name}; give its digest ({why})")
        base = image.provide(name, pins.get(name, name), resource.registry_connection, site)
        bases.append(base.detail)
        return base.value

    dockerfile = with_bases(_dockerfile(resource, site), resource.build_args, pull)
    context = folder if cache.holds(folder) else cache.contents(folder, _context(folder))
    tag = f"benchfleet-build:{cache.key([dockerfile, resource.build_args, context])}"
    client = site.docker(site.entry.docker_url, None)
    with image.asking_docker(f"build {folder}", "check the Dockerfile"):
        if not (reused := bool(image.inspect(client, tag))):
            _build(resource, dockerfile, tag, site)
        image_id = client.inspect_image(tag)["Id"]
    return ReadyResource(image_id, f"{image_id} from {folder}, on {', '.join(bases) or 'scratch'}", reused)


def _build(resource: ImageBuild, dockerfile: str, tag: str, site: Site) -> None:
    last_output: deque[str] = deque(maxlen=LAST_LINES)
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(dockerfile)
        file.flush()
        for progress in site.docker(site.entry.docker_url, None).build(
            path=str(site.suite_dir / resource.build),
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


def _dockerfile(resource: ImageBuild, site: Site) -> str:
    return (site.suite_dir / resource.build / resource.dockerfile).read_text(errors="replace")


def _context(folder: Path) -> list[Path]:
    from docker.utils import exclude_paths

    ignore = folder / ".dockerignore"
    lines = map(str.strip, ignore.read_text().splitlines()) if ignore.exists() else ()
    patterns = [line for line in lines if line and not line.startswith("#")]
    return [folder / name for name in exclude_paths(str(folder), patterns)]
