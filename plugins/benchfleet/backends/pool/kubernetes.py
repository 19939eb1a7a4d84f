"""Kubernetes as a pool's scheduler. `include/kubernetes/rbac.yaml` has the rights that it needs.

An allocation is one pod on each node. A pod runs the job's image, with a Python brought in for the host side.
"""

import os
import re
import select
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from typing import IO, Any, NamedTuple

from benchfleet.backends.base import HostUnavailable, HostUnreachable, Interruption, JobFailure
from benchfleet.backends.pool.allocations import Allocation, Claim, Machine, Scheduler, short_key
from benchfleet.backends.pool.kubernetes_api import Api, ApiRefused, Cluster
from benchfleet.backends.pool.kubernetes_pods import (
    ALLOCATION_LABEL,
    CONTAINER,
    GKE_SHARING_LABEL,
    INTERPRETER,
    KUEUE,
    SHARING_STRATEGIES,
    allocatable,
    fair_share,
    gpu_count,
    kueue_group,
    merged,
    new_pod_spec,
    on_nodes_that_meet,
    on_separate_nodes,
    requests_and_limits,
    sign_of_sharing,
)
from benchfleet.backends.remote.backend import Channel, Pipe
from benchfleet.schema.measurement import Finding
from benchfleet.suite.fleet import Host
from benchfleet.trial.spec import NodeRequest, TrialSpec

_CAUSES: dict[str, Interruption] = {
    "PreemptionByScheduler": "preempted",
    "Preempting": "preempted",
    "EvictionByEvictionAPI": "evicted",
    "TerminationByKubelet": "evicted",
    "Evicted": "evicted",
    "DeletionByTaintManager": "node_failed",
    "DeletionByPodGC": "node_failed",
    "NodeLost": "node_failed",
    "DeadlineExceeded": "time_limit",
}
# The kubelet tries for ever to start a container, also where that can't help.
_NO_SUCH_IMAGE = re.compile(
    "InvalidImageName|ErrImageNeverPull"
    "|(ErrImagePull|ImagePullBackOff).*(?i:not found|manifest unknown|access denied|unauthorized|forbidden)"
)
_BAD_CONFIG = re.compile("CreateContainerConfigError(?!.*timed out)")
_PULL_PATIENCE_S = 1800
"""From a pod's start on its node, so it includes the pull that failed, which can be of tens of gigabytes."""
_EVICTED_FOR_OWN_MEMORY = re.compile(
    rf"Container {CONTAINER} was using \S+, request is \S+, has larger consumption of memory"
)
_STDIN, _STDOUT, _STDERR, _STATUS = range(4)
_PROTOCOL = "v5.channel.k8s.io"
"""The first that can close standard input, from Kubernetes 1.30."""
_CLAIM, _SIZE, _IMAGE_OF = "benchfleet/claim", "benchfleet/size", "benchfleet/image-of"
_GRACE_S = 10


class KubernetesScheduler(Scheduler):
    """Kubernetes, asked for pods through its API. A pod's `exec` reaches them."""

    def __init__(self, name: str, entry: Host, cluster: Cluster) -> None:
        assert entry.kubernetes is not None
        self._entry, self._pool, self._api = entry, entry.kubernetes, Api(name, cluster)
        self.identity = self._api.url(self._api.pods, {})

    def allocations(self) -> list[Allocation]:
        pods_by_allocation = defaultdict(list)
        for pod in self._pods(ALLOCATION_LABEL):
            pods_by_allocation[pod["metadata"]["labels"][ALLOCATION_LABEL]].append(pod)
        return [
            _allocation_of(name, claim, int(notes[_SIZE]), pods)
            for name, pods in pods_by_allocation.items()
            if (claim := Claim.parse((notes := pods[0]["metadata"].get("annotations", {})).get(_CLAIM, "")))
        ]

    def order(self, request: NodeRequest, spec: TrialSpec | None) -> dict[str, Any]:
        notes = {_SIZE: str(request.nodes), _IMAGE_OF: "job" if spec and spec.case.job.container else "pool"}
        metadata = {"labels": self._pool.labels, "annotations": self._pool.annotations | notes}
        pod = new_pod_spec(self._entry, request, spec)
        return {"size": request.nodes, "node": request.node, "metadata": metadata, "pod": pod}

    def submit(self, order: Any, claim: Claim, spec: TrialSpec | None) -> None:
        name = f"benchfleet-{short_key([claim.lane, claim.trial])}"
        marks = {"labels": {ALLOCATION_LABEL: name}, "annotations": {_CLAIM: str(claim)}}
        metadata = merged(order["metadata"], marks)
        if order["size"] > 1 and f"{KUEUE}/queue-name" in metadata["labels"]:
            metadata = merged(metadata, kueue_group(name, order["size"]))
        pod_spec = on_separate_nodes(self._fitted_to_nodes(order), name)
        for rank in range(order["size"]):
            pod = {"metadata": metadata | {"name": f"{name}-{rank}"}, "spec": pod_spec}
            try:
                with _ignoring_status(409):  # Another task was quicker.
                    self._api.request("POST", self._api.pods, pod, fieldValidation="Strict")
            except ApiRefused as error:
                self._delete(name)
                if re.search(r"\b(cpu|memory)\b", str(error)):
                    remedy = "Set `resources` in the pool's `container` to what the namespace allows."
                    raise ApiRefused(f"{error}. {remedy}", error.status) from None
                raise

    def reclaim(self, allocation: Allocation, claim: Claim) -> None:
        """Writes another trial's claim on the first pod, which speaks for all."""
        change = {"metadata": {"annotations": {_CLAIM: str(claim)}}}
        with _ignoring_status(404):  # The trial's first step then finds that its nodes have gone.
            self._api.request("PATCH", f"{self._api.pods}/{allocation.id}-0", change)

    def release(self, allocation: Allocation) -> None:
        self._delete(allocation.id, 0 if allocation.cause == "node_failed" else _GRACE_S)

    def channel(self, allocation: Allocation, machine: Machine) -> Channel:
        return _PodChannel(self._api, machine.handle)

    def nodes(self) -> list[str]:
        return [node["metadata"]["name"] for node in self._nodes() if self._can_use(node)]

    def findings(self, allocation: Allocation, since: datetime) -> list[Finding]:
        findings = list(self._shared_gpus(allocation))
        if len(images := {str(machine.image_id) for machine in allocation.machines_in_use}) > 1:
            evidence = f"The nodes ran different images under one name: {', '.join(sorted(images))}."
            remedy = "Name the image by its digest."
            findings += [Finding(code="images_differ", verdict="suspect", evidence=evidence, remedy=remedy)]
        return findings

    def _shared_gpus(self, allocation: Allocation) -> Iterator[Finding]:
        """Yields a finding for each node that also lends the trial's cards to other pods."""
        pods = self._pods(f"{ALLOCATION_LABEL}={allocation.id}")
        has_gpus = any(gpu_count(pod["spec"], self._pool.gpu_resource) for pod in pods)
        for machine in allocation.machines_in_use if has_gpus else ():
            labels = self._pool.node_selector
            with _ignoring_status(403):  # The pod has then kept off such nodes, unless the pool names them.
                for node in self._nodes(machine.node):
                    labels = node["metadata"]["labels"]
            if sign := sign_of_sharing(labels, self._pool.gpu_resource):
                evidence = f"{machine.node} lends each GPU to several pods at once ({sign})."
                remedy = "Give the pool nodes that share no GPU by time-slicing or MPS."
                yield Finding(code="gpu_shared", verdict="suspect", evidence=evidence, remedy=remedy)

    def _fitted_to_nodes(self, order: Any) -> Any:
        """Returns the order's pod with a fair share of a node, and off shared GPUs if it has a choice."""
        pod, resource = deepcopy(order["pod"]), self._pool.gpu_resource
        job, gpus, nodes = pod["containers"][0], gpu_count(pod, resource), list[Any]()
        keeps_off = bool(gpus) and not sign_of_sharing(self._pool.node_selector, resource)
        with _ignoring_status(403):
            nodes = [it for it in self._nodes(order["node"]) if allocatable(it, resource) >= gpus]
            nodes = list(filter(self._can_use, nodes))
            unshared = [it for it in nodes if not sign_of_sharing(it["metadata"]["labels"], resource)]
            keeps_off = keeps_off and order["size"] <= len(unshared) < len(nodes)
            nodes = unshared if keeps_off else nodes
        if keeps_off:
            labels = (f"{resource}.sharing-strategy", GKE_SHARING_LABEL)
            rules = [{"key": label, "operator": "NotIn", "values": SHARING_STRATEGIES} for label in labels]
            pod = on_nodes_that_meet(pod, {"matchExpressions": rules})
        stated = {name for part in (job, pod) for amounts in requests_and_limits(part) for name in amounts}
        share = {name: text for name, text in fair_share(nodes, resource, gpus).items() if name not in stated}
        job["resources"] = merged(job["resources"], {"requests": share})
        return pod

    def _nodes(self, name: str | None = None) -> list[Any]:
        """Returns the nodes that have the pool's labels, or only the named one. That needs a ClusterRole."""
        labels = ",".join(f"{label}={value}" for label, value in self._pool.node_selector.items())
        query = {"fieldSelector": f"metadata.name={name}"} if name else {"labelSelector": labels}
        return list(self._api.request("GET", "/api/v1/nodes", **query)["items"])

    def _can_use(self, node: Any) -> bool:
        pool = self._pool
        if pool.gpus_per_node and not allocatable(node, pool.gpu_resource):
            return False
        tolerated = {pool.gpu_resource, *(each.get("key") for each in pool.pod.get("tolerations", []))}
        # A node that is cordoned or not ready has a taint that says so.
        taints = [taint for taint in node["spec"].get("taints", []) if taint["effect"] != "PreferNoSchedule"]
        return None in tolerated or all(taint["key"] in tolerated for taint in taints)

    def _pods(self, selector: str) -> list[Any]:
        """Returns the pods that have these labels, by rank."""
        pods = self._api.request("GET", self._api.pods, labelSelector=selector)["items"]
        return sorted(pods, key=lambda pod: (len(name := pod["metadata"]["name"]), name))

    def _delete(self, name: str, grace_s: int = _GRACE_S) -> None:
        """Deletes an allocation's pods, and returns when they have gone and their GPUs are free."""
        deadline_s, asked = time.monotonic() + grace_s + 5, set()
        while pods := self._pods(f"{ALLOCATION_LABEL}={name}"):
            # A pod whose node is dead never reports that it has stopped.
            grace_s = grace_s if time.monotonic() < deadline_s else 0
            if time.monotonic() > deadline_s + _GRACE_S:
                raise HostUnreachable(f"{self._api.name}: the pods of {name} are deleted, but have not gone.")
            for pod in (pod["metadata"]["name"] for pod in pods):
                if (pod, grace_s) not in asked:
                    asked.add((pod, grace_s))
                    with _ignoring_status(404):
                        self._api.request("DELETE", f"{self._api.pods}/{pod}", gracePeriodSeconds=grace_s)
            time.sleep(0.3)


@contextmanager
def _ignoring_status(status: int) -> Iterator[None]:
    try:
        yield
    except ApiRefused as error:
        if error.status != status:
            raise


class _PodEnd(NamedTuple):
    reason: str
    cause: Interruption | JobFailure | None


def _allocation_of(name: str, claim: Claim, size: int, pods: Sequence[Any]) -> Allocation:
    """Returns the allocation of these pods, which are by rank, and may be fewer than `size`."""
    submitted_at = min(_seconds(pod["metadata"]["creationTimestamp"]) for pod in pods)
    machines = list(map(_machine, pods))
    if ends := {pod["metadata"]["name"]: end for pod in pods if (end := _end_of(pod))}:
        # A pod that merely followed the others tells least.
        pod_name, (reason, cause) = min(ends.items(), key=lambda item: item[1].cause == "allocation_ended")
        return Allocation(name, claim, "ended", submitted_at, f"The pod {pod_name} {reason}", cause, machines)
    if waiting := next((pod for pod in pods if not _is_running(pod)), None):
        return Allocation(name, claim, "waiting", submitted_at, _why_waiting(waiting))
    if len(pods) < size:
        reason = f"A pod of {name} was deleted."
        return Allocation(name, claim, "ended", submitted_at, reason, "evicted", machines)
    limit_s = pods[0]["spec"].get("activeDeadlineSeconds")
    ends_at = limit_s and limit_s + min(_seconds(pod["status"]["startTime"]) for pod in pods)
    return Allocation(name, claim, "running", submitted_at, "", None, machines, limit_s, ends_at)


def _end_of(pod: Any) -> _PodEnd | None:
    status, node = pod["status"], pod["spec"].get("nodeName")
    conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
    disruption = conditions.get("DisruptionTarget", {})
    for detail in (disruption if disruption.get("status") == "True" else {}, status):
        if cause := _CAUSES.get(detail.get("reason", "")):
            is_own_fault = _EVICTED_FOR_OWN_MEMORY.search(message := _message_of(detail))
            return _PodEnd(f"on {node} was ended: {message}", "out_of_memory" if is_own_fault else cause)
    # A kubelet changes these two together. The controller that finds a node lost changes only the first.
    if [conditions.get(name, {}).get("status") for name in ("Ready", "ContainersReady")] == ["False", "True"]:
        return _PodEnd(f"is on {node}, which has stopped answering.", "node_failed")
    if "deletionTimestamp" in pod["metadata"]:
        return _PodEnd("was deleted.", "evicted")
    for container in _containers(pod):
        state = container["state"]
        if "waiting" in state and (end := _failure_to_start(pod, container)):
            return end
        if (ended := state.get("terminated", {})).get("exitCode"):
            # Under cgroup v2 the kernel kills the whole container, and the host side with the job.
            if (container["name"], ended.get("reason")) == (CONTAINER, "OOMKilled"):
                return _PodEnd(f"on {node} ran out of memory, and was killed.", "out_of_memory")
            could_not_start = container in status.get("initContainerStatuses", []) or ended["exitCode"] < 129
            return _PodEnd(
                f"has failed: {_message_of(ended)}", None if could_not_start else "allocation_ended"
            )
    if status.get("phase") in ("Succeeded", "Failed"):
        return _PodEnd(
            f"has ended: {_message_of(status) or 'it was idle for release_after_s.'}", "allocation_ended"
        )
    return None


def _failure_to_start(pod: Any, container: Any) -> _PodEnd | None:
    """Returns the end of a pod whose container waits in vain, or None while the kubelet may yet start it."""
    message = _message_of(container["state"]["waiting"])
    if _NO_SUCH_IMAGE.match(message):  # The lane's other jobs may have other images.
        is_the_jobs = (container["name"], pod["metadata"]["annotations"].get(_IMAGE_OF)) == (
            CONTAINER,
            "job",
        )
        return _PodEnd(f"can't start: {message}", "failed" if is_the_jobs else None)
    is_pulling = message.startswith(("ErrImagePull", "ImagePullBackOff"))
    is_overdue = is_pulling and time.time() - _seconds(pod["status"]["startTime"]) > _PULL_PATIENCE_S
    return _PodEnd(f"can't start: {message}", None) if is_overdue or _BAD_CONFIG.match(message) else None


def _is_running(pod: Any) -> bool:
    containers = pod["status"].get("containerStatuses", [])
    return bool(containers) and all("running" in container["state"] for container in containers)


def _why_waiting(pod: Any) -> str:
    conditions = pod["status"].get("conditions", [])
    details = [it for it in conditions if (it["type"], it["status"]) == ("PodScheduled", "False")]
    details += [it["state"]["waiting"] for it in _containers(pod) if "waiting" in it["state"]]
    reason = _message_of(details[0]) if details else "Pending"
    if "affinity/selector" in reason and GKE_SHARING_LABEL in str(pod["spec"].get("affinity")):
        reason += (
            " It keeps off nodes that share their GPUs, unless node_selector has the label that says so."
        )
    return reason


def _machine(pod: Any) -> Machine:
    job: Any = next((it for it in _containers(pod) if it["name"] == CONTAINER), {})
    node, address = pod["spec"].get("nodeName", ""), pod["status"].get("podIP", "")
    return Machine(node, address, pod["metadata"]["name"], job.get("imageID"))


def _containers(pod: Any) -> list[Any]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def _message_of(detail: Any) -> str:
    return ": ".join(filter(None, (detail.get("reason"), " ".join(detail.get("message", "").split())[-500:])))


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


@dataclass(frozen=True)
class _PodChannel:
    """The channel to a pod's Python, whose `exec` websocket is made to look like ordinary pipes."""

    api: Api
    pod: str

    @contextmanager
    def __call__(self, arguments: Sequence[str]) -> Iterator[Pipe]:
        (sent, stdin), (stdout, received) = os.pipe(), os.pipe()
        is_ended, messages = threading.Event(), list[str]()

        def pump() -> None:
            with (
                os.fdopen(sent, "rb", 0) as source,
                suppress(BrokenPipeError),
                os.fdopen(received, "wb") as sink,
            ):
                try:
                    self._pump(arguments, source, sink, is_ended, messages)
                except Exception as error:  # The websocket's library has errors of many kinds.
                    messages.append(str(error))

        def explain() -> HostUnavailable:
            text = " ".join("".join(messages).split())
            error = HostUnavailable if text.startswith("Handshake status 40") else HostUnreachable
            return error(
                f"{self.api.name}: the pod {self.pod} can't be reached: {text[-400:] or 'no answer'}"
            )

        threading.Thread(target=pump, daemon=True).start()
        with suppress(BrokenPipeError), os.fdopen(stdin, "wb") as to_pod, os.fdopen(stdout, "rb") as from_pod:
            try:
                yield Pipe(to_pod, from_pod, is_ended.set, explain)
            finally:
                is_ended.set()

    def _pump(
        self,
        arguments: Sequence[str],
        source: IO[bytes],
        sink: IO[bytes],
        is_ended: threading.Event,
        messages: list[str],
    ) -> None:
        """Copies all the streams in one thread, because a TLS connection can't be used from two."""
        from kubernetes.stream.ws_client import WSClient

        query = {"container": CONTAINER, "command": [*INTERPRETER, *arguments]}
        query |= dict.fromkeys(("stdin", "stdout", "stderr"), "true")
        url = self.api.url(f"{self.api.pods}/{self.pod}/exec", query)
        headers = self.api.headers() | {"sec-websocket-protocol": _PROTOCOL}
        pod = WSClient(self.api.configuration, "ws" + url.removeprefix("http"), headers, False, binary=True)
        waiting = select.poll()
        for stream in (source, pod.sock.sock):
            waiting.register(stream, select.POLLIN)
        try:
            while pod.is_open() and not is_ended.is_set():
                # What TLS has already decrypted doesn't show on the socket.
                is_pending = getattr(pod.sock.sock, "pending", int)()
                if source.fileno() in dict(waiting.poll(0 if is_pending else 1000)):
                    if chunk := source.read(2**16):
                        pod.write_channel(_STDIN, chunk)
                    else:
                        pod.close_channel(_STDIN)
                        waiting.unregister(source)
                messages += (
                    pod.read_channel(number).decode(errors="replace") for number in (_STDERR, _STATUS)
                )
                while output := pod.read_channel(_STDOUT):
                    sink.write(output)
                    sink.flush()
                messages[:] = filter(None, messages)
        finally:
            pod.sock.shutdown()
