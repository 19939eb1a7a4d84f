"""Logins, SSH hosts and clusters, from Airflow's Connections. Airflow is imported only when one is named."""

import json
import os
from typing import Any

from benchfleet.backends.base import Backend, HostUnavailable
from benchfleet.backends.choose import backend_for
from benchfleet.backends.pool.kubernetes_api import Cluster
from benchfleet.backends.remote.ssh import Address
from benchfleet.settings import Settings
from benchfleet.suite.fleet import Host
from benchfleet.trial.launch.docker import RegistryLogin


def backend_of(settings: Settings, name: str, entry: Host) -> Backend:
    """Returns a host's backend, which looks up any Connection that the host's entry names."""
    os.environ.setdefault("AIRFLOW_HOME", str(settings.home / "airflow"))  # Importing Airflow writes there.
    return backend_for(settings, name, entry, _ssh_address, _kubernetes_cluster)


def registry_login(connection_id: str) -> RegistryLogin:
    """Returns a Docker Connection's registry and login, which are empty if there is no such Connection."""
    from airflow.providers.docker.hooks.docker import DockerHook

    # Only the hook's Connection is taken. Its client would need an engine on this worker and log in there,
    # while it is the trial's host that must log in.
    if (connection := _connection(connection_id, DockerHook)) is None:
        return RegistryLogin()
    registry = f"{connection.host}:{connection.port}" if connection.port else connection.host
    return RegistryLogin(
        registry=registry or "", username=connection.login or "", password=connection.password or ""
    )


def _ssh_address(connection_id: str) -> Address:
    """Returns a Connection's host, with the extras that Airflow's SSH provider names."""
    connection = _connection(connection_id)
    if connection is None or not connection.host:
        raise HostUnavailable(
            f"Airflow has no Connection {connection_id!r} with a host; add one. Outside Airflow, give it as "
            f"AIRFLOW_CONN_{connection_id.upper()}."
        )
    extra, options, key_files = connection.extra_dejson, [], {}
    if connection.login:
        options += ["-l", connection.login]
    if connection.port:
        options += ["-p", str(connection.port)]
    if key_file := extra.get("key_file"):
        options += ["-i", key_file]
    if private_key := extra.get("private_key"):
        key_files["IdentityFile"] = private_key
    if host_key := extra.get("host_key"):
        typed = host_key if " " in host_key.strip() else f"ssh-rsa {host_key}"
        key_files |= {"UserKnownHostsFile": f"* {typed}", "GlobalKnownHostsFile": ""}
    return Address(connection.host, options, key_files)


def _kubernetes_cluster(connection_id: str) -> Cluster:
    """Returns a Connection's cluster, from the extras that Airflow's Kubernetes provider names."""
    if (connection := _connection(connection_id)) is None:
        raise HostUnavailable(f"Airflow has no Connection {connection_id!r}; add one.")
    extra = {name: value or None for name, value in connection.extra_dejson.items()}
    kubeconfig = extra.get("kube_config")
    return Cluster(
        kubeconfig=extra.get("kube_config_path"),
        kubeconfig_text=json.dumps(kubeconfig) if isinstance(kubeconfig, dict) else kubeconfig,
        context=extra.get("cluster_context"),
        namespace=extra.get("namespace"),
        is_own=str(extra.get("in_cluster")).lower() == "true",
    )


def _connection(connection_id: str, hook: Any = None) -> Any:
    from airflow.sdk import BaseHook
    from airflow.sdk.exceptions import AirflowNotFoundException

    try:
        return (hook or BaseHook).get_connection(connection_id)
    except AirflowNotFoundException:
        return None
