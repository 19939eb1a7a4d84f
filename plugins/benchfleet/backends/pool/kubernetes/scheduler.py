"""Asking Kubernetes for pods. `include/kubernetes/rbac.yaml` has the rights that this needs."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from benchfleet.backends.base import HostUnreachable
from benchfleet.backends.pool.kubernetes.api import Api, ApiRefused, Cluster
from benchfleet.backends.pool.kubernetes.channel import PodChannel
from benchfleet.backends.pool.kubernetes.pods import ALLOCATION_LABEL, apart, pod_spec
from benchfleet.backends.pool.kubernetes.status import allocation_of
from benchfleet.backends.pool.scheduler import Allocation, Claim, Machine, key
from benchfleet.schema.finding import Finding
from benchfleet.suite.fleet import Host
from benchfleet.trial.spec import NodeRequest, TrialSpec

_CLAIM, _SIZE = "benchfleet/claim", "benchfleet/size"
_GRACE_S = 10


class KubernetesScheduler:
    def __init__(self, name: str, entry: Host, cluster: Cluster) -> None:
        assert entry.kubernetes is not None
        self._entry, self._pool, self._api = entry, entry.kubernetes, Api(name, cluster)
        self.identity = self._api.url(self._api.pods, {})

    def allocations(self) -> list[Allocation]:
        pods_by_allocation = defaultdict(list)
        for pod in self._pods(ALLOCATION_LABEL):
            pods_by_allocation[pod["metadata"]["labels"][ALLOCATION_LABEL]].append(pod)
        return [
            allocation_of(name, claim, int(notes[_SIZE]), pods)
            for name, pods in pods_by_allocation.items()
            if (claim := Claim.parse((notes := pods[0]["metadata"].get("annotations", {})).get(_CLAIM, "")))
        ]

    def order(self, request: NodeRequest, spec: TrialSpec | None) -> dict[str, Any]:
        return {"size": request.nodes, "pod": pod_spec(self._entry, request, spec)}

    def submit(self, order: Any, claim: Claim, spec: TrialSpec | None) -> None:
        name = f"benchfleet-{key([claim.lane, claim.trial])}"
        metadata = {
            "labels": self._pool.labels | {ALLOCATION_LABEL: name},
            "annotations": {_CLAIM: str(claim), _SIZE: str(order["size"])},
        }
        for rank in range(order["size"]):
            pod = {"metadata": metadata | {"name": f"{name}-{rank}"}, "spec": apart(order["pod"], name)}
            try:
                with _unless(409):  # Another task was quicker.
                    self._api.request("POST", self._api.pods, pod, fieldValidation="Strict")
            except ApiRefused:
                self._delete(name)
                raise

    def reclaim(self, allocation: Allocation, claim: Claim) -> None:
        """The first pod speaks for all."""
        path, change = (
            f"{self._api.pods}/{allocation.id}-0",
            {"metadata": {"annotations": {_CLAIM: str(claim)}}},
        )
        with _unless(404):  # The trial's first step then finds that its nodes have gone.
            self._api.request("PATCH", path, change)

    def release(self, allocation: Allocation) -> None:
        self._delete(allocation.id, 0 if allocation.cause == "node_failed" else _GRACE_S)

    def channel(self, allocation: Allocation, machine: Machine) -> PodChannel:
        return PodChannel(self._api, machine.handle)

    def nodes(self) -> list[str]:
        selector = ",".join(f"{label}={value}" for label, value in self._pool.node_selector.items())
        tolerated = {
            self._pool.gpu_resource,
            *(each.get("key") for each in self._pool.pod.get("tolerations", [])),
        }
        return [
            node["metadata"]["name"]
            for node in self._api.request("GET", "/api/v1/nodes", labelSelector=selector)["items"]
            # A node that is cordoned or not ready has a taint that says so.
            if all(
                taint["effect"] == "PreferNoSchedule" or taint["key"] in tolerated or None in tolerated
                for taint in node["spec"].get("taints", [])
            )
            and (
                not self._pool.gpus_per_node
                or node["status"]["allocatable"].get(self._pool.gpu_resource, "0") != "0"
            )
        ]

    def findings(self, allocation: Allocation, since: datetime) -> list[Finding]:
        images = {machine.image_id for machine in allocation.machines[: allocation.claim.node_count]}
        evidence = f"The nodes ran different images under one name: {', '.join(sorted(map(str, images)))}."
        remedy = "Name the image by its digest."
        return [Finding(code="images_differ", verdict="suspect", evidence=evidence, remedy=remedy)] * (
            len(images) > 1
        )

    def _pods(self, selector: str) -> list[Any]:
        """By rank."""
        pods = self._api.request("GET", self._api.pods, labelSelector=selector)["items"]
        return sorted(pods, key=lambda pod: (len(name := pod["metadata"]["name"]), name))

    def _delete(self, name: str, grace_s: int = _GRACE_S) -> None:
        """Returns when the pods have gone, so that their names and GPUs are free."""
        deadline_s, asked = time.monotonic() + grace_s + 5, set()
        while pods := self._pods(f"{ALLOCATION_LABEL}={name}"):
            # A pod whose node is dead never reports that it has stopped.
            grace_s = grace_s if time.monotonic() < deadline_s else 0
            if time.monotonic() > deadline_s + _GRACE_S:
                raise HostUnreachable(f"{self._api.name}: the pods of {name} are deleted, but have not gone.")
            for pod in (pod["metadata"]["name"] for pod in pods):
                if (pod, grace_s) not in asked:
                    asked.add((pod, grace_s))
                    with _unless(404):
                        self._api.request("DELETE", f"{self._api.pods}/{pod}", gracePeriodSeconds=grace_s)
            time.sleep(0.3)


@contextmanager
def _unless(status: int) -> Iterator[None]:
    try:
        yield
    except ApiRefused as error:
        if error.status != status:
            raise
