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
from benchfleet.trial.resources.base import Cache, ReadyResource, ResourceContext

_SCHEME = "docker://"


class SifImage(Image):
    """An image resource of a job that runs under Apptainer."""

    engine: Literal["apptainer"] = "apptainer"
    """Keeps its pin apart from Docker's of the same name, which can be an id that only an engine knows."""
    is_file: bool


def from_image(resource: Image, symbols: Mapping[str, Any]) -> SifImage:
    """Returns an image as Apptainer's. A placeholder at its start that `symbols` leave stands for a path."""
    text = str(fill_value(resource.image, symbols))
    is_file = "://" not in text and (text.endswith(".sif") or text.startswith(("/", ".", "~", "{")))
    return SifImage(**dict(resource), is_file=is_file)


def resolve(resource: SifImage, context: ResourceContext) -> str:
    """Returns the fixed name that the image's tag has in its registry now."""
    name = resource.image.removeprefix(_SCHEME)
    if "://" in name:
        raise BenchfleetError(
            f"only {_SCHEME} images are pulled; pull {name} yourself, and give the .sif file"
        )
    if image.is_fixed(name):
        return name
    return image.resolve_in_registry(name, context.login(resource.registry_connection))


def pull(resource: SifImage, fixed: str, cache: Cache, context: ResourceContext) -> ReadyResource:
    """Pulls an image from its registry into a .sif file in the cache."""
    program = apptainer.find_program(context.env)
    prefix = apptainer.variable_prefix(program)

    def make(folder: Path) -> None:
        # Layers are unpacked here, since /tmp is often too small for them.
        env = {**context.env, f"{prefix}_TMPDIR": str(folder)}
        if login := context.login(resource.registry_connection):
            env |= dict(zip((f"{prefix}_DOCKER_USERNAME", f"{prefix}_DOCKER_PASSWORD"), login))
        flags = ["--disable-cache", *["--no-https"] * image.is_on_loopback(fixed)]
        replace(context, env=env).run(
            program, "--quiet", "pull", *flags, "image.sif", _SCHEME + fixed, cwd=folder
        )

    folder, reused = cache.folder(fixed, make, lambda folder: (folder / "image.sif").exists())
    file, digest = folder / "image.sif", fixed.partition("@")[2]
    return ReadyResource(str(file), f"{resource.image} as {fixed}", reused, image_digest=digest)


def find(resource: SifImage, cache: Cache, context: ResourceContext) -> ReadyResource:
    """Returns a .sif file that the host already has, with its checksum."""
    apptainer.find_program(context.env)
    file = (context.suite_dir / Path(resource.image).expanduser()).resolve()
    if not file.is_file():
        raise BenchfleetError(f"{file} is not a file; give a .sif image that this host has")
    state = file.stat()

    def make(folder: Path) -> None:
        (folder / "digest").write_text(f"sha256:{sha256_of(file)}")

    # Gigabytes are read again only if the file was touched.
    folder, reused = cache.folder([file, state.st_ino, state.st_size, state.st_ctime_ns], make)
    digest = (folder / "digest").read_text()
    return ReadyResource(str(file), f"{file} with {digest}", reused, image_digest=digest)
