"""The backend for a host's entry in the fleet."""

from collections.abc import Callable
from dataclasses import replace

from benchfleet.backends.base import Backend, env_for_jobs
from benchfleet.backends.gang import Gang, Member
from benchfleet.backends.pool.backend import Pool
from benchfleet.backends.pool.kubernetes import KubernetesScheduler
from benchfleet.backends.pool.kubernetes_api import Cluster
from benchfleet.backends.pool.slurm import SlurmScheduler
from benchfleet.backends.remote.backend import RemoteBackend
from benchfleet.backends.remote.ssh import Address, Shell, ssh_channel
from benchfleet.backends.worker import WorkerBackend
from benchfleet.settings import Settings
from benchfleet.suite.fleet import Host

_Addresses = Callable[[str], Address]
"""From the id of an Airflow Connection to the machine that it names."""
_Clusters = Callable[[str], Cluster]


def backend_for(
    settings: Settings, name: str, entry: Host, address_of: _Addresses, cluster_of: _Clusters
) -> Backend:
    """Returns the backend for a fleet entry. The two functions look up Airflow's Connections."""
    if entry.slurm:
        scheduler = SlurmScheduler(name, entry, _address(entry, address_of), env_for_jobs(settings))
        return Pool(settings, name, entry, scheduler)
    if pool := entry.kubernetes:
        cluster = cluster_of(pool.connection) if pool.connection else Cluster()
        overrides = pool.model_dump(include={"kubeconfig", "context", "namespace"}, exclude_none=True)
        return Pool(settings, name, entry, KubernetesScheduler(name, entry, replace(cluster, **overrides)))
    if entry.nodes:
        return Gang([_member(settings, node, entry.members[node], address_of) for node in entry.nodes])
    if address := _address(entry, address_of):
        return _over_ssh(settings, name, entry, address)
    return WorkerBackend(settings, name, entry)


def _over_ssh(settings: Settings, name: str, entry: Host, address: Address) -> Backend:
    return RemoteBackend(settings, name, entry, ssh_channel(Shell(name, address), entry.python or "python3"))


def _member(settings: Settings, name: str, entry: Host, address_of: _Addresses) -> Member:
    address = _address(entry, address_of)
    assert address is not None
    backend = _over_ssh(settings, name, entry, address)
    return Member(name, entry.address or address.host_name(), backend, entry)


def _address(entry: Host, address_of: _Addresses) -> Address | None:
    if (ssh := entry.ssh) is None:
        return None
    named = address_of(ssh.connection) if ssh.connection else Address(str(ssh.target))
    return replace(named, options=[*ssh.options, *named.options])
