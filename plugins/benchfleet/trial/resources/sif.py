"""Apptainer's images: a file that the host has, or one that is pulled from a registry."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from benchfleet.errors import BenchfleetError
from benchfleet.schema.raw_format import sha256_of
from benchfleet.suite.placeholders import fill_value
from benchfleet.suite.suite import Image
from benchfleet.trial.launch import apptainer
from benchfleet.trial.resources import image
from benchfleet.trial.resources.base import Cache, ReadyResource, ResourceContext, run
from benchfleet.trial.resources.image import is_on_loopback

_SCHEME = "docker://"


class SifImage(Image):
    engine: Literal["apptainer"] = "apptainer"
    """Keeps its pin apart from Docker's of the same name, which can be an id that only an engine knows."""
    is_file: bool


def of(resource: Image, symbols: Mapping[str, Any]) -> SifImage:
    """`symbols` leave the placeholders that only a host can fill. One at the start stands for a path."""
    text = str(fill_value(resource.image, symbols))
    is_file = "://" not in text and (text.endswith(".sif") or text.startswith(("/", ".", "~", "{")))
    return SifImage(**dict(resource), is_file=is_file)


def resolve(resource: SifImage, site: ResourceContext) -> str:
    name = resource.image.removeprefix(_SCHEME)
    if "://" in name:
        raise BenchfleetError(
            f"only {_SCHEME} images are pulled; pull {name} yourself, and give the .sif file"
        )
    return (
        name if image.is_fixed(name) else image.resolve_in_registry(name, resource.registry_connection, site)
    )


def pull(resource: SifImage, fixed: str, cache: Cache, site: ResourceContext) -> ReadyResource:
    program = apptainer.program(site.env)

    def make(folder: Path) -> None:
        # Layers are unpacked here, since /tmp is often too small for them.
        env = {**site.env, "APPTAINER_TMPDIR": str(folder)}
        if resource.registry_connection and site.registry_login:
            login = site.registry_login(resource.registry_connection)
            env |= dict(zip(("APPTAINER_DOCKER_USERNAME", "APPTAINER_DOCKER_PASSWORD"), login))
        flags = ["--disable-cache", *["--no-https"] * is_on_loopback(fixed)]
        run(
            [program, "--quiet", "pull", *flags, "image.sif", _SCHEME + fixed], replace(site, env=env), folder
        )

    folder, reused = cache.folder(fixed, make, lambda folder: (folder / "image.sif").exists())
    digest = fixed.partition("@")[2]
    return ReadyResource(
        str(folder / "image.sif"), f"{resource.image} as {fixed}", reused, image_digest=digest
    )


def find(resource: SifImage, cache: Cache, site: ResourceContext) -> ReadyResource:
    apptainer.program(site.env)
    file = (site.suite_dir / Path(resource.image).expanduser()).resolve()
    if not file.is_file():
        raise BenchfleetError(f"{file} is not a file; give a .sif image that this host has")
    state = file.stat()

    def make(folder: Path) -> None:
        (folder / "digest").write_text(f"sha256:{sha256_of(file)}")

    # Gigabytes are read again only if the file was touched.
    folder, reused = cache.folder([file, state.st_ino, state.st_size, state.st_ctime_ns], make)
    digest = (folder / "digest").read_text()
    return ReadyResource(str(file), f"{file} with {digest}", reused, image_digest=digest)
