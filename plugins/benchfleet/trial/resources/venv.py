"""Virtual environments."""

from __future__ import annotations

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchfleet.errors import BenchfleetError
from benchfleet.suite.suite import Venv
from benchfleet.trial.resources.base import Cache, ReadyResource, ResourceContext
from benchfleet.trial.secrets import without_login

_OPTION = re.compile(r"(--[a-z-]+=|-[rcef](?=.))(.*)")
_LISTS = {"-r", "-c", "--requirement", "--constraint"}
_EXACT = re.compile(r"([A-Za-z0-9][\w.-]*)(?:\[.*\])?===?[\w.!+-]+(?:;.*)?")
_RESOLVE_TIMEOUT_S = 900
_OLDEST_PIP = (22, 2)
"""The first that can report what it would install. Python 3.7 comes with an older one."""
_COME_WITH_PYTHON = {"pip", "setuptools"}
_WRITTEN_BY_BUILDS = re.compile(r"^build(/|$)|(^|/)(\.git|__pycache__|[^/]*\.egg-info)(/|$)")


def resolve(resource: Venv, context: ResourceContext) -> dict[str, dict[str, str]]:
    """Returns pip's choice now: `versions` from an index, and `sources` of packages given by URL."""
    pins: dict[str, dict[str, str]] = {"versions": {}, "sources": {}}
    if not resource.venv:
        return pins
    # Only a host must have the resource's own Python.
    python = _find_python(resource, context) or sys.executable
    resolver, _ = Cache(context.home, ".pip").folder(
        _identity(python, context), lambda folder: _create(folder, python, context)
    )
    with tempfile.NamedTemporaryFile() as report:
        options = ["--dry-run", "--ignore-installed", "--report", report.name]
        context.run(*_pip_install(resolver), *options, *resource.venv, timeout_s=_RESOLVE_TIMEOUT_S)
        packages = json.loads(Path(report.name).read_bytes())["install"]
    for package in packages:
        name = _normalised(package["metadata"]["name"])
        if not package["is_direct"]:
            pins["versions"][name] = package["metadata"]["version"]
        elif source := _source(package["download_info"]):
            pins["sources"][name] = source
    return pins


def provide(resource: Venv, pins: dict[str, Any], cache: Cache, context: ResourceContext) -> ReadyResource:
    """Makes a virtual environment with the pinned packages. Without pins, the suite must fix them all."""
    if not (python := _find_python(resource, context)):
        raise BenchfleetError(f"this host has no {resource.python}; install it, or change `python`")
    stated = Requirements(context.suite_dir).read(resource.venv)
    versions = pins.get("versions", {})

    def install(folder: Path) -> None:
        _create(folder, python, context)
        constraints = folder / "constraints.txt"
        constraints.write_text("".join(f"{n}=={v}\n" for n, v in versions.items() if n not in stated.exact))
        if resource.venv:
            context.run(*_pip_install(folder), "--constraint", constraints, *resource.venv)
        _check_sources(folder, pins.get("sources", {}), resource)

    inputs = [
        _identity(python, context),
        [without_login(argument) for argument in resource.venv],
        [cache.digest_of(path, _is_source) for path in sorted(stated.paths)],
        context.campaign_id if "unresolved" in pins else pins,
    ]
    folder, reused = cache.folder(inputs, install, lambda folder: (folder / "bin/python").exists())
    packages = {name: version for name, version, _ in _installed(folder)}
    fixed = {*versions, *stated.exact, *_COME_WITH_PYTHON}
    if loose := [f"{n}=={v}" for n, v, origin in _installed(folder) if n not in fixed and not origin]:
        why = pins.get("unresolved", "the campaign's plan did not need them")
        raise BenchfleetError(f"hosts could differ in these packages; add them: {' '.join(loose)} ({why})")
    return ReadyResource(str(folder), f"{len(packages)} packages in {folder}", reused, packages=packages)


@dataclass
class Requirements:
    """What pip's arguments, and the requirements files that they name, ask for."""

    cwd: Path
    paths: set[Path] = field(default_factory=set)
    """Requirements files, wheels and source folders."""
    exact: set[str] = field(default_factory=set)
    """Packages given with `==`."""

    def read(self, arguments: Iterable[str], beside: Path | None = None) -> Requirements:
        """Adds the `==` pins and local paths among pip's arguments, and returns itself.

        `beside` is the folder of the requirements file that the arguments came from, if any.
        """
        option = None
        for word in arguments:
            if joined := _OPTION.fullmatch(word):
                option, word = joined[1].rstrip("="), joined[2]
            if exact := _EXACT.fullmatch(word.replace(" ", "")):
                self.exact.add(_normalised(exact[1]))
            elif option in _LISTS:
                self._read_file((beside or self.cwd) / word)
            elif location := re.sub(r"^.*file:(//)?|\[.*\]$", "", word):
                candidates = {self.cwd / location, (beside or self.cwd) / location}
                self.paths |= {path.resolve() for path in candidates if len(word) < 255 and path.exists()}
            option = word
        return self

    def _read_file(self, path: Path) -> None:
        if path.is_file() and path.resolve() not in self.paths:
            self.paths.add(path.resolve())
            text = re.sub(r"(^|\s)#.*", "", path.read_text(errors="replace"), flags=re.M)
            self.read(re.sub(r"[ \t]*(===?)[ \t]*", r"\1", text).split(), path.parent)


def _create(folder: Path, python: str, context: ResourceContext) -> None:
    """Makes an empty environment, whose pip can resolve and install alike, however old the Python is."""
    context.run(python, "-m", "venv", folder, cwd=folder)
    for name, version, _ in _installed(folder):
        if name == "pip" and tuple(map(int, re.findall(r"\d+", version))) < _OLDEST_PIP:
            context.run(*_pip_install(folder), "--upgrade", "pip", timeout_s=_RESOLVE_TIMEOUT_S)


def _normalised(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def _check_sources(folder: Path, pinned: dict[str, str], resource: Venv) -> None:
    for name, _, origin in _installed(folder):
        source = _source(origin) if origin else None
        stated = source == (origin or {}).get("vcs_info", {}).get("requested_revision") or any(
            str(source) in argument for argument in resource.venv
        )
        if source and source != pinned.get(name) and not stated:
            raise BenchfleetError(
                f"{name} is at {source}, but the campaign began with {pinned.get(name, 'no answer')}; "
                "give its commit or checksum, or install it from a `repository` resource"
            )


def _source(origin: dict[str, Any]) -> str | None:
    """Returns a package's commit or checksum, or None for local files, which are known by their contents."""
    if "vcs_info" in origin:
        return str(origin["vcs_info"]["commit_id"])
    checksum = origin.get("archive_info", {}).get("hash", "").partition("=")[2]
    return None if origin["url"].startswith("file:") else checksum or None


def _installed(folder: Path) -> list[tuple[str, str, dict[str, Any] | None]]:
    """Returns each package's name and version, and its origin if that is not an index."""
    packages = []
    for record in sorted(folder.glob("lib/*/site-packages/*.dist-info")):
        name, _, version = record.stem.rpartition("-")
        origin = json.loads(file.read_bytes()) if (file := record / "direct_url.json").exists() else None
        packages.append((_normalised(name), version, origin))
    return packages


def _identity(python: str, context: ResourceContext) -> str:
    return context.run(python, "-IS", "-c", "import sys; print(sys.base_prefix, sys.version)")


def _pip_install(folder: Path) -> list[str | Path]:
    # Without -I, pip would count what is on the worker's PYTHONPATH as installed.
    return [folder / "bin/python", "-I", "-m", "pip", "install"]


def _is_source(path: Path) -> bool:
    return not _WRITTEN_BY_BUILDS.search(str(path))


def _find_python(resource: Venv, context: ResourceContext) -> str | None:
    python = str(context.suite_dir / resource.python) if "/" in resource.python else resource.python
    return shutil.which(python, path=context.env.get("PATH"))
