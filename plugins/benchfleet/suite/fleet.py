"""The fleet: which hosts there are, and what benchfleet may do on each."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import Self

from benchfleet.errors import BadInput, located, suggest
from benchfleet.suite.base import (
    Arguments,
    Command,
    Config,
    Count,
    Name,
    PositiveCount,
    Text,
    TimeOfDay,
    Timezone,
    next_occurrence,
    text_as,
)

LOCAL = "local"
_MAX_PARALLEL = 256
_TIMEOUT_KEYS = {"down_after_s", "restore_after_s"}
_KEYS_OF_A_SET = {"nodes", "members", "labels", "queue", "hours", "drained", *_TIMEOUT_KEYS}
Permission = Literal[
    "drop_caches",
    "reset_swap",
    "cpu_governor",
    "turbo",
    "gpu_persistence",
    "gpu_clocks",
    "gpu_power_limit",
    "mount",
    "root_wrappers",
]


def lane_names(host: str, count: int) -> list[str]:
    """Returns the names of a host's lanes: `HOST`, `HOST.2`, `HOST.3` and so on."""
    return [host, *(f"{host}.{number}" for number in range(2, count + 1))]


class Hours(Config):
    """The part of each day in which a host may run trials."""

    start: TimeOfDay
    """When the hours begin, such as `"22:00"`."""
    end: TimeOfDay
    """When the hours end, which may be on the next day."""
    timezone: Timezone = "UTC"
    """The zone of both times."""

    def open_until(self, now: datetime) -> datetime | None:
        """Returns when the current hours end, or None outside them."""
        closes = next_occurrence(self.end, now, self.timezone)
        return closes if closes <= next_occurrence(self.start, now, self.timezone) else None


class Ssh(Config):
    """How to reach a host with OpenSSH."""

    target: Annotated[Text, Field(pattern=r"^[^\s-]\S*$")] | None = None
    """What follows `ssh` on a command line: `USER@HOST`, or a name from `~/.ssh/config`."""
    connection: Text | None = None
    """In place of a target, an Airflow Connection's host, port and login, and its extras `key_file`,
    `private_key` and `host_key`."""
    options: Arguments = []
    """More arguments for `ssh`."""

    @model_validator(mode="after")
    def _names_one_machine(self) -> Self:
        if (self.target is None) == (self.connection is None):
            raise ValueError("give either `target` or `connection`")
        return self


class Slurm(Config):
    """What a pool asks of Slurm."""

    partition: Text | None = None
    """As `sbatch --partition`."""
    account: Text | None = None
    """As `sbatch --account`."""
    options: Arguments = []
    """More arguments for `sbatch`, such as `--time=8:00:00`. They replace benchfleet's, except the number of
    nodes and tasks, the name and `--no-requeue`."""
    exclusive: bool = True
    """Ask for whole nodes. Otherwise a job gets the share of a node's CPUs and memory that its GPUs have."""


class Kubernetes(Config):
    """A pool's cluster, and the pods that it asks for."""

    namespace: Text | None = None
    """By default that of the kubeconfig's context, or of the pod that Airflow runs in."""
    node_selector: dict[Text, Text] = {}
    """Labels that the nodes must have."""
    connection: Text | None = None
    """In place of a kubeconfig, an Airflow Connection with the extras `kube_config`, `kube_config_path`,
    `cluster_context`, `in_cluster` and `namespace`."""
    kubeconfig: Text | None = None
    """A file other than kubectl's default."""
    context: Text | None = None
    """A context in that file."""
    image: Text | None = None
    """The image for jobs that have no `container`."""
    init_image: Text = "python:3.12-slim"
    """Any image with glibc and Python 3.9 or later. Its Python is copied into the job's container."""
    gpu_resource: Text = "nvidia.com/gpu"
    """The name under which pods ask for GPUs."""
    gpus_per_node: Count = 1
    """For jobs that don't say how many GPUs they need."""
    labels: dict[Text, Text] = {}
    """For the pods, such as the name of a Kueue queue."""
    annotations: dict[Text, Text] = {}
    """For the pods, such as the RDMA networks that they join."""
    pod: dict[str, Any] = {}
    """More of the pod's `spec`, such as `tolerations` and `volumes`."""
    container: dict[str, Any] = {}
    """More of the job's container, such as `resources` and `volumeMounts`."""


class Host(Config):
    """An entry of the fleet: one machine, a set of SSH hosts, or a pool of a scheduler's nodes."""

    ssh: Annotated[Ssh | None, BeforeValidator(text_as("target"))] = None
    """Reaches the host by SSH, so that it needs no Airflow worker. With `slurm`, the login node."""
    slurm: Slurm | None = None
    """Makes the entry a pool of Slurm's nodes."""
    kubernetes: Kubernetes | None = None
    """Makes the entry a pool of Kubernetes's nodes."""
    nodes: list[Name] = []
    """Makes this a set of the fleet's SSH hosts. A job with `nodes: N` runs on the first N."""
    members: SkipJsonSchema[dict[str, Host]] = {}
    """The entries that `nodes` names. The fleet fills them in."""
    address: Annotated[Text, Field(pattern=r"^[\w.:][\w.:-]*$")] | None = None
    """What the other hosts of a set dial to reach this one. By default, the host name that ssh uses."""
    max_parallel: Annotated[PositiveCount, Field(le=_MAX_PARALLEL)] = 1
    """How many allocations a pool may hold at once."""
    queue_timeout_s: PositiveFloat = 14_400
    """How long a pool's request may wait in its scheduler's queue."""
    release_after_s: PositiveFloat = 600
    """A pool's allocation ends itself when it has had nothing to do for this long."""
    reruns: Annotated[Count, Field(le=10)] = 2
    """How often a trial is run again after its pool's scheduler has taken its nodes away."""
    python: Text | None = None
    """On a remote host, what runs benchfleet's host side and what `{python}` stands for."""
    labels: list[Text] = []
    """Names by which a suite can choose several hosts."""
    hostname: Text | None = None
    """What the machine calls itself, where that is not the entry's name."""
    queue: Text | None = None
    """The Airflow queue of the host's worker: `benchfleet.NAME` unless given."""
    allow: list[Permission] = []
    """What benchfleet may change on the host. By default nothing."""
    gpus: list[Count | str] | None = None
    """The only GPUs that jobs may use, by index or UUID."""
    hours: Hours | None = None
    """Outside these hours no trial starts, and a running one is cancelled."""
    drained: Text | None = None
    """Why the host is out of use. Its trials are recorded as not run."""
    reserve: Command | None = None
    """A command that runs before each trial, to book a shared host."""
    release: Command | None = None
    """A command that runs after each trial, to free a shared host."""
    down_after_s: PositiveFloat = 180
    """The host counts as down when it can't be reached for this long, or none of its tasks runs."""
    restore_after_s: PositiveFloat = 600
    """The host puts itself back when a trial's next step has not come for this long."""
    docker_url: str | None = None
    """The Docker engine's address. By default `DOCKER_HOST`, or Docker's own socket."""
    price_usd_per_hour: NonNegativeFloat | None = None
    """Gives each trial its `cost_usd`."""
    grid_g_co2_per_kwh: NonNegativeFloat | None = None
    """Gives each trial its `co2_g`."""

    @property
    def is_remote(self) -> bool:
        """Whether its jobs run on other machines than the Airflow worker that has its tasks."""
        return self.ssh is not None or self.is_pool or bool(self.nodes)

    @property
    def is_pool(self) -> bool:
        """Whether a scheduler chooses its machines."""
        return self.slurm is not None or self.kubernetes is not None

    @property
    def gives_a_share(self) -> bool:
        """Whether its jobs ask a scheduler for a share of a node's CPUs and memory."""
        return self.kubernetes is not None or (self.slurm is not None and not self.slurm.exclusive)

    def for_job(self, node_count: int) -> Self:
        """Returns this entry as a job of so many nodes uses it: of a set, only the first hosts."""
        if not (nodes := self.nodes[:node_count]):
            return self
        return self.model_copy(update={"nodes": nodes, "members": {n: self.members[n] for n in nodes}})

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        if self.nodes and (keys := self.model_dump(exclude_defaults=True).keys() - _KEYS_OF_A_SET):
            raise ValueError(f"`{min(keys)}` doesn't go with `nodes`; give it to the hosts of the set")
        if len(set(self.nodes)) < len(self.nodes):
            raise ValueError("nodes: names a host twice; name each once")
        if self.members and not self.nodes:
            raise ValueError("members: is not a key of a host; list a set's hosts as `nodes`")
        if self.python and not self.is_remote:
            raise ValueError("`python` needs `ssh`; on a host with a worker, {python} is the worker's own")
        if self.kubernetes and (self.slurm or self.ssh):
            raise ValueError("`kubernetes` goes with neither `slurm` nor `ssh`; make two entries")
        if self.max_parallel > 1 and not self.is_pool:
            raise ValueError("`max_parallel` needs `slurm` or `kubernetes`; a host runs one trial at a time")
        return self


class Fleet(Config):
    """The contents of `fleet.yaml`."""

    hosts: dict[Name, Host] = {}
    """The hosts by name. `local`, the machine of Airflow's default queue, needs no entry."""

    @model_validator(mode="after")
    def _check_entries(self) -> Self:
        if self.all_hosts()[LOCAL].is_remote:
            raise ValueError(
                f"hosts.{LOCAL}: is the machine that Airflow runs on; give the SSH host another name"
            )
        for name, entry in self.hosts.items():
            for taken in filter(self.hosts.__contains__, lane_names(name, entry.max_parallel)[1:]):
                raise ValueError(f"hosts.{taken}: is also the name of a DAG of the pool {name}; rename one")
        return self

    @model_validator(mode="after")
    def _sets_have_their_hosts(self) -> Self:
        for name, entry in self.hosts.items():
            if entry.nodes:
                with located(f"hosts.{name}.nodes"):
                    self.hosts[name] = self._with_members(entry)
        return self

    def _with_members(self, entry: Host) -> Host:
        """Returns a set with its hosts' entries. It is drained if one of them is, and keeps their hours."""
        members = {}
        for name in entry.nodes:
            if name != LOCAL and name not in self.hosts:
                raise BadInput(f"{name!r} is no host in fleet.yaml; {suggest(name, self.hosts)}")
            if name == LOCAL or self.hosts[name].ssh is None or self.hosts[name].is_pool:
                raise BadInput(f"{name} is not an SSH host; a set is made of entries with `ssh` alone")
            members[name] = self.hosts[name].model_copy(update=entry.model_dump(include=_TIMEOUT_KEYS))
        drained = next((f"{name}: {host.drained}" for name, host in members.items() if host.drained), None)
        hours = [host.hours for host in members.values() if host.hours]
        if not entry.hours and any(other != hours[0] for other in hours):
            raise BadInput("their `hours` differ; give the set its own")
        shared = {"drained": entry.drained or drained, "hours": entry.hours or next(iter(hours), None)}
        without_hours = {name: host.model_copy(update={"hours": None}) for name, host in members.items()}
        return entry.model_copy(update={"members": without_hours, **shared})

    def all_hosts(self) -> dict[str, Host]:
        """Returns every entry by name, `local` included."""
        return {LOCAL: Host()} | self.hosts

    def select(self, names_or_labels: Iterable[str]) -> dict[str, Host]:
        """Returns the entries that have any of these names or labels."""
        hosts = self.all_hosts()
        selected: dict[str, Host] = {}
        for word in names_or_labels:
            matching = {name: host for name, host in hosts.items() if word in (name, *host.labels)}
            if not matching:
                choices = {*hosts, *(label for host in hosts.values() for label in host.labels)}
                raise BadInput(f"hosts: {word!r} is no host or label in fleet.yaml; {suggest(word, choices)}")
            selected |= matching
        return selected

    def queue(self, name: str) -> str | None:
        """Returns the Airflow queue of a host's tasks, or None for the default queue."""
        entry = self.hosts.get(name) or self.all_hosts()[name]
        return entry.queue or (None if name == LOCAL or entry.is_remote else f"benchfleet.{name}")
