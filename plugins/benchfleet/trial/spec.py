"""Everything that a host needs for one trial. It reads no suite or fleet file, and calls nothing back."""

from __future__ import annotations

import json
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from benchfleet.schema.corrections import corrections_of_new_trial, traits_of
from benchfleet.schema.measurement import FORMAT_VERSION, Finding, Measurement, SetAside, Status
from benchfleet.suite.base import canonical_json, digest
from benchfleet.suite.case import Case
from benchfleet.suite.fleet import Host
from benchfleet.suite.suite import Suite
from benchfleet.trial.launch.docker import RegistryLogin
from benchfleet.trial.mailbox import Step

# Below torchrun's default ports, Kubernetes's node ports and those that Linux gives to outgoing connections.
_MASTER_PORTS = range(20_000, 29_000, 2)
_DIGESTED = {"command", "before", "workdir", "data", "container", "parser", "probe", "sampling", "cooldown"}


class Confidential(BaseModel):
    """The secrets that travel beside a spec, through a pipe, and are only ever held in memory."""

    env: dict[str, str] = {}
    """The job's `env`, as its suite writes it."""
    variables: dict[str, str] = {}
    """The values that Airflow's environment has for the job's `secrets`."""
    registries: dict[str, RegistryLogin] = {}
    """By the id of their Connection."""
    unreadable: str | None = None
    """Why `env` is missing. A trial that has begun keeps what it was given first, so it isn't stopped."""


class NodeRequest(BaseModel):
    """The nodes and GPUs that a pool asks its scheduler for. Equal requests can share an allocation."""

    nodes: int = 1
    gpus: int | None = None
    """On each node. None is all that it has."""
    node: str | None = None
    """The name of the node, where only one will do."""


class Placement(BaseModel):
    """The nodes that a trial was given, as one of them is told."""

    nodes: list[str] = []
    """By rank."""
    rank: int = 0
    master_addr: str = "127.0.0.1"
    """Where the other nodes reach rank 0."""
    findings: list[Finding] = []
    """The findings that only Airflow's side can know of."""
    pod_image_id: str | None = None
    """Set in a pod, where the host side already runs in the job's container, with GPUs that are its alone."""


class TrialSpec(BaseModel):
    """One trial, complete: its case, its host's fleet entry, its pinned resources and its limits."""

    format_version: int = FORMAT_VERSION
    id: str
    campaign_id: str
    host: str
    repetition: int
    seed: int
    note: str | None = None
    set_aside: SetAside | None = None
    placement: Placement | None = None
    request: NodeRequest = NodeRequest()
    suite: Suite
    """With only this trial's job, and no values in its `env`."""
    parameters: dict[str, Any]
    pins: dict[str, Any] = {}
    entry: Host
    suite_dir: Path
    workloads: Path
    """Both on the host. A relative path is a copy, in benchfleet's folder there."""
    refused: str | None = None
    """Why the trial may not start, if it may not."""
    limit: tuple[datetime, str] | None = None
    """When it must end, and why."""
    lane: str | None = None
    """Trials of one lane never overlap. See `host.state.Lease`."""
    earlier_steps: list[Step] = []
    """The steps that were run before this one, and whose work must still hold."""
    can_be_resumed: bool = False
    """If that work was undone, such a trial is cancelled. Any other goes on, and is suspect."""
    probe_task: dict[str, int] = {}
    """The options that an experiment adds to the probe's."""
    rests_briefly: bool = False
    """Whether the GPUs need only not be hot, since nothing is judged against their idle state."""
    has_own_compiler_cache: bool = False
    """Whether its campaign's trials share a compiler's cache that started empty, as a new model finds it."""
    airflow_path: str | None = None
    defined_in: Path | None = Field(None, exclude=True)
    """The file that holds the job's `env`, which is therefore not copied to the host."""
    confidential: Confidential = Field(Confidential(), exclude=True, repr=False)
    """Never written with the spec."""

    @cached_property
    def case(self) -> Case:
        """The case that the trial is a repetition of."""
        return Case(self.suite, self.suite.jobs[0], self.parameters)

    @property
    def pod_image_id(self) -> str | None:
        """The image of the trial's pod, or None outside Kubernetes."""
        return self.placement.pod_image_id if self.placement else None

    @property
    def node_values(self) -> dict[str, Any]:
        """The placeholders that tell a job which node it is on, and where its nodes meet."""
        placement = self.placement or Placement()
        return {
            "node_rank": placement.rank,
            "node_count": len(placement.nodes) or 1,
            "master_addr": placement.master_addr,
            "master_port": master_port(self.id),
        }

    def pod_columns(self) -> dict[str, Any]:
        """Returns the columns to correct in a pod, whose name isn't its node's, nor its Python the job's."""
        if not (self.placement and self.pod_image_id):
            return {}
        return {
            "hostname": self.placement.nodes[self.placement.rank],
            "python_version": None,
            "image_digest": self.pod_image_id[self.pod_image_id.find("sha256:") :],
        }

    def as_json(self) -> str:
        """Returns the spec as JSON. pydantic's own refuses a command's bytes that are not UTF-8."""
        return json.dumps(self.model_dump(), default=str, indent=1)

    def unmeasured(self, status: Status, reason: str | None) -> Measurement:
        """Returns a measurement that identifies the trial and has no figures."""
        columns = self.model_dump(include={"campaign_id", "host", "repetition", "seed", "note", "set_aside"})
        nodes = self.placement.nodes if self.placement else []
        columns["nodes"] = ",".join(nodes) or self.request.node
        job = self.case.job
        probe_options = None if job.probe is False else () if job.probe is True else job.probe
        command = [*job.command, *map(str, self.case.values.values())]
        columns["corrections"] = corrections_of_new_trial(
            traits_of(job.parser.name, probe_options, command, self.entry.gives_a_share)
        )
        columns["job_digests"] = None if self.confidential.unreadable else canonical_json(self._job_digests())
        return self.case.unmeasured(status, reason, trial_id=self.id, **columns)

    def _job_digests(self) -> dict[str, str]:
        """Returns a digest of each part of the job that can be edited without starting another history.

        Defaults are left out, so that a new key is no edit. So are secrets' values, which could be guessed.
        """
        case, job = self.case, self.case.job
        parts = job.model_dump(include=_DIGESTED, exclude_defaults=True)
        for name, text in (job.env | self.confidential.env).items():
            parts[f"env.{name}"] = None if job.is_secret(name) else text
        for name, value in case.derived.items():
            parts[f"derived.{name}"] = value.model_dump() if isinstance(value, BaseModel) else value
        for name in case.resources:  # Commits and images have columns of their own.
            resource = self.suite.resources[name]
            parts[f"resources.{name}"] = resource.model_dump(
                exclude={"revision", "image"}, exclude_defaults=True
            )
        if wrapper := self.suite.wrappers.get(case.settings.wrapper):
            parts["wrapper"] = wrapper.model_dump(exclude_defaults=True)
        return {name: digest(part, 6) for name, part in parts.items()}

    def unmeasured_on_node(self, status: Status, reason: str | None) -> Measurement:
        """Returns `unmeasured` with this node's rank and its placement's findings."""
        measurement = self.unmeasured(status, reason)
        if placement := self.placement:
            measurement.findings += placement.findings
            if placement.nodes:
                measurement.node_rank, measurement.node_count = placement.rank, len(placement.nodes)
        return measurement


def master_port(trial_id: str) -> int:
    """Returns the port for a job's own rendezvous. The trial's nodes meet on the next one."""
    return _MASTER_PORTS[int(digest(trial_id), 16) % len(_MASTER_PORTS)]
