"""Requests to a cluster's API server, as plain JSON: the client's typed models take seconds to import."""

import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlencode

from benchfleet.backends.base import HostUnavailable, HostUnreachable

_TIMEOUT_S = 30
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class Cluster:
    """Where to find a cluster. With nothing set, it is the default kubeconfig's, or else Airflow's own."""

    kubeconfig: str | None = None
    kubeconfig_text: str | None = field(default=None, repr=False)
    context: str | None = None
    namespace: str | None = None
    is_own: bool = False


class ApiRefused(HostUnavailable):
    """The API server answered with an HTTP status from 400 to 499."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Api:
    """A client of one cluster's API server. `name` is the pool's, for errors."""

    def __init__(self, name: str, cluster: Cluster) -> None:
        try:
            from kubernetes.client import Configuration
        except ImportError:
            raise HostUnavailable(
                f"{name} needs Kubernetes' client; install benchfleet's extra `kubernetes`."
            ) from None
        self.name, self.configuration = name, Configuration()
        try:
            namespace = _load(cluster, self.configuration)
        except Exception as error:  # The client has errors of many kinds for a file that makes no sense.
            raise HostUnavailable(f"{name}: its kubeconfig can't be used: {error}") from None
        self.configuration.retries = 0
        self.pods = f"/api/v1/namespaces/{cluster.namespace or namespace or 'default'}/pods"

    def request(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        """Sends a request, and returns its JSON answer. An error that may pass is HostUnreachable."""
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            response = self._client.call_api(
                method, self.url(path, query), self.headers() | {"Content-Type": kind}, body, None, _TIMEOUT_S
            )
            content = response.read()
        except (HTTPError, ApiException) as error:
            raise HostUnreachable(f"{self.name}: Kubernetes can't be reached: {error}") from None
        if response.status == 429 or response.status >= 500:
            raise HostUnreachable(f"{self.name}: Kubernetes answered {response.status}: {content[:300]!r}")
        if response.status >= 400:
            is_json = content.startswith(b"{")
            message = json.loads(content)["message"] if is_json else content[:300].decode(errors="replace")
            raise ApiRefused(f"{self.name}: Kubernetes said: {message}", response.status)
        return json.loads(content)

    def url(self, path: str, query: dict[str, Any]) -> str:
        """Returns the whole URL of a path and its query."""
        return f"{self.configuration.host}{path}?{urlencode(query, doseq=True)}"

    def headers(self) -> dict[str, str]:
        """Returns the headers that log a request in."""
        logins: Any = self.configuration.auth_settings()
        return {login["key"]: login["value"] for login in logins.values()}

    @cached_property
    def _client(self) -> Any:
        from kubernetes.client import ApiClient

        return ApiClient(self.configuration)


def _load(cluster: Cluster, configuration: Any) -> str | None:
    """Fills the client's configuration in, and returns the namespace that the kubeconfig or the pod names."""
    import yaml
    from kubernetes import config
    from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

    is_named = cluster.kubeconfig or cluster.kubeconfig_text or cluster.context
    path = cluster.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    if cluster.is_own or (not is_named and "KUBECONFIG" not in os.environ and _OWN_NAMESPACE.exists()):
        config.load_incluster_config(configuration)
        return _OWN_NAMESPACE.read_text(encoding="ascii")
    text = cluster.kubeconfig_text
    document = yaml.safe_load(text) if text else KubeConfigMerger(path).config
    if document is None:
        raise FileNotFoundError(f"there is no {path}; name one as `kubeconfig` in the pool's entry")
    loader = KubeConfigLoader(document, cluster.context, config_base_path=None)
    loader.load_and_set(configuration)
    return cast(str | None, loader.current_context["context"].get("namespace"))
