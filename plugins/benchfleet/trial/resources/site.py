"""Where resources are made, and what came of making them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from benchfleet.schema.measurement import Action
from benchfleet.suite.fleet import Host
from benchfleet.trial.launch.container import DockerClients
from benchfleet.trial.launch.secrets import Secrets


@dataclass(frozen=True)
class Site:
    home: Path
    entry: Host
    campaign_id: str
    trial_id: str
    suite_dir: Path
    env: Mapping[str, str]
    """The whole environment of git, pip and build steps."""
    secrets: Secrets
    docker: DockerClients
    registry_login: Callable[[str], tuple[str, str]] | None = None
    """A Connection's user and password, for a private image where there is no Docker engine."""


@dataclass(frozen=True)
class ReadyResource:
    """One resource, ready."""

    value: str
    detail: str
    reused: bool
    image_digest: str | None = None
    commit: str | None = None
    packages: dict[str, str] | None = None


class Provided(BaseModel):
    values: dict[str, str] = {}
    """Each resource's placeholder."""
    image_id: str | None = None
    image_digest: str | None = None
    """`sha256:…` in its registry. An image that was built or loaded on the host has only an id."""
    commits: dict[str, str] = {}
    packages: dict[str, dict[str, str]] = {}
    actions: list[Action] = []
