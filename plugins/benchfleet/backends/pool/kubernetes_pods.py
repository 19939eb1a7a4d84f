"""The pods that an allocation asks Kubernetes for: their containers, resources and choice of nodes."""

import re
import shlex
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from benchfleet.backends.pool import copy_python, holder
from benchfleet.errors import BadInput
from benchfleet.suite.fleet import Host
from benchfleet.suite.job import Container
from benchfleet.suite.placeholders import fill, fill_command
from benchfleet.suite.suite import Image
from benchfleet.trial.resources.image import is_fixed
from benchfleet.trial.resources.provide import fill_resource, image_name, pin_key, resources_of
from benchfleet.trial.spec import NodeRequest, TrialSpec

CONTAINER = "job"
ALLOCATION_LABEL = "benchfleet/allocation"
_VOLUME = "/benchfleet"
_PYTHON = f"{_VOLUME}/python"
# GKE mounts the GPUs' driver in the second folder, and tells no loader. The holder adds LD_LIBRARY_PATH.
_LOADER = [f"{_PYTHON}/loader", "--library-path", f"{_PYTHON}/libraries:/usr/local/nvidia/lib64"]
INTERPRETER = [*_LOADER, f"{_PYTHON}/bin/python3", "-I", "-S", "-Xutf8"]
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# A pod is Guaranteed only if each container requests its limits. A whole CPU would be pinned.
_INIT_RESOURCES = dict.fromkeys(("requests", "limits"), {"cpu": "500m", "memory": "256Mi"})  # noqa: RUF024
# What a node calls allocatable includes what its daemon sets have, and we may not list those.
_LEFT_ON_A_NODE, _SHARE_OF_THE_REST = {"cpu": 1, "memory": 2 * 2**30}, 0.8
_REQUESTS_ON_UNKNOWN_NODES = {"cpu": 1, "memory": 2 * 2**30}
"""For each GPU. The smallest nodes that have one can spare it."""
GKE_SHARING_LABEL = "cloud.google.com/gke-gpu-sharing-strategy"
SHARING_STRATEGIES = ["time-slicing", "time-sharing", "mps"]
KUEUE = "kueue.x-k8s.io"


def new_pod_spec(entry: Host, request: NodeRequest, spec: TrialSpec | None) -> dict[str, Any]:
    """Returns the spec of the pod for one node of a trial, or without a trial for `doctor`."""
    pool = entry.kubernetes
    assert pool is not None
    container = _container(spec, pool.image) if spec else Container(image=pool.image or pool.init_image)
    gpus = pool.gpus_per_node if request.gpus is None else request.gpus
    # The job's own limit is part of its case, so the pool's doesn't replace it.
    memory = {"memory": _bytes(container.memory)} if container.memory else {}
    volumes, mounts = _volumes(container)
    env = {
        "BENCHFLEET_HOME": f"{_VOLUME}/home",
        holder.INTERPRETER_VARIABLE: shlex.join(INTERPRETER),
        "_BENCHFLEET_PYTHON": entry.python or "python3",
    } | ({} if gpus else {"NVIDIA_VISIBLE_DEVICES": "void"})  # A CUDA image asks for every GPU of its node.
    # Pods start one by one, so the first may wait for as long as the last is queued.
    patience_s = (entry.release_after_s, entry.queue_timeout_s if request.nodes > 1 else 0)
    # A node would run its old copy of a tag that has moved. An image under localhost/ is in no registry.
    can_move = not (is_fixed(container.image) or container.image.startswith("localhost/"))
    job = {
        "name": CONTAINER,
        "image": container.image,
        "imagePullPolicy": "Always" if can_move else "IfNotPresent",
        "command": [*INTERPRETER, "-c", _source(holder), "$(_BENCHFLEET_POD)", *map(str, patience_s)],
        "env": [
            {"name": "_BENCHFLEET_POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            *({"name": name, "value": value} for name, value in env.items()),
        ],
        "resources": {"limits": {pool.gpu_resource: str(gpus)} if gpus else {}},
        "volumeMounts": mounts,
        "securityContext": _user(container.user),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    init = {
        "name": "benchfleet",
        "image": pool.init_image,
        "command": ["python3", "-I", "-c", _source(copy_python), _PYTHON],
        "resources": _INIT_RESOURCES,
        "volumeMounts": mounts[:1],
        "securityContext": pool.container.get("securityContext", {}),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    ours = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "nodeSelector": pool.node_selector,
        "hostIPC": container.ipc == "host",
        "hostNetwork": container.network == "host",
        "runtimeClassName": container.runtime,
        "initContainers": [init],
        "containers": [
            merged(merged(job, pool.container), {"resources": {"requests": memory, "limits": memory}})
        ],
        "volumes": volumes,
    }
    pod: dict[str, Any] = merged(ours, pool.pod)
    named = {"key": "metadata.name", "operator": "In", "values": [request.node]}
    return on_nodes_that_meet(pod, {"matchFields": [named]}) if request.node else pod


def kueue_group(name: str, size: int) -> dict[str, Any]:
    """Returns the metadata with which Kueue admits all of an allocation's pods, or none."""
    # Kueue holds the quota of a retriable group while it waits for pods to replace those that have ended.
    notes = {f"{KUEUE}/pod-group-total-count": str(size), f"{KUEUE}/retriable-in-group": "false"}
    return {"labels": {f"{KUEUE}/pod-group-name": name}, "annotations": notes}


def fair_share(nodes: Sequence[Any], resource: str, gpus: int) -> dict[str, str]:
    """Returns requests for CPU and memory in proportion to a pod's GPUs, which fit each of these nodes."""

    def share(name: str) -> float:
        if not (gpus and nodes):
            return _REQUESTS_ON_UNKNOWN_NODES[name] * max(gpus, 1)
        spare = ((allocatable(it, name) - _LEFT_ON_A_NODE[name]) / allocatable(it, resource) for it in nodes)
        return max(min(spare), 0) * gpus * _SHARE_OF_THE_REST

    return {"cpu": f"{round(1000 * share('cpu'))}m", "memory": f"{int(share('memory') / 2**20)}Mi"}


def sign_of_sharing(labels: Mapping[str, str], resource: str) -> str | None:
    """Returns the label or resource name by which NVIDIA's plugin or GKE says that GPUs are shared."""
    for label, value in labels.items():
        is_strategy = label in (f"{resource}.sharing-strategy", GKE_SHARING_LABEL)
        is_product = label == f"{resource}.product"
        if (is_strategy and value in SHARING_STRATEGIES) or (is_product and value.endswith("-SHARED")):
            return f"{label}={value}"
    return resource if resource.endswith(".shared") else None


def allocatable(node: Any, resource: str) -> float:
    """Returns how much of a resource a node offers to pods."""
    from kubernetes.utils import parse_quantity

    return float(parse_quantity(node["status"].get("allocatable", {}).get(resource, 0)))


def requests_and_limits(part: Any) -> list[Any]:
    """Returns the requests and the limits of a container, or of a whole pod."""
    return [part.get("resources", {}).get(kind) or {} for kind in ("requests", "limits")]


def gpu_count(pod: Any, resource: str) -> int:
    """Returns how many GPUs the containers of a pod ask for together."""
    return sum(int(it.get("resources", {}).get("limits", {}).get(resource, 0)) for it in pod["containers"])


def on_separate_nodes(pod: dict[str, Any], allocation_id: str) -> dict[str, Any]:
    """Returns the pod with the anti-affinity that gives each pod of an allocation a node of its own."""
    selector = {"matchLabels": {ALLOCATION_LABEL: allocation_id}}
    term = {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}
    return dict(merged(pod, {"affinity": {"podAntiAffinity": {_REQUIRED: [term]}}}))


def on_nodes_that_meet(pod: dict[str, Any], rules: dict[str, Any]) -> dict[str, Any]:
    """Adds rules to a pod's node affinity, and returns the pod."""
    affinity = pod.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    required = affinity.setdefault(_REQUIRED, {"nodeSelectorTerms": [{}]})
    for term in required["nodeSelectorTerms"]:  # A node need meet only one of them.
        term |= merged(term, rules)
    return pod


def _container(spec: TrialSpec, default_image: str | None) -> Container:
    case = spec.case
    if case.job.container is None:
        if default_image is None:
            raise BadInput(f"A pod needs an image: give the job a `container`, or {spec.host} an `image`.")
        return Container(image=default_image)
    declared = resources_of(case)[str(image_name(case))]
    if not isinstance(declared, Image):
        raise BadInput(
            "container.image: Kubernetes can't build an image; push it to a registry, and name it."
        )
    pinned = spec.pins.get(pin_key(declared, case), {}).get("image", "")
    image = pinned if "@" in pinned else getattr(fill_resource(declared, case.values), "image")  # noqa: B009
    asked = case.job.container.model_dump(include={"user", "shm_size", "memory", "ipc", "network", "runtime"})
    try:
        options = {name: fill(text, case.values) for name, text in asked.items() if text}
        return Container(image=image, mounts=fill_command(case.job.container.mounts, case.values), **options)
    except KeyError as error:
        raise BadInput(
            f"container: {{{error.args[0]}}} is already inside the pod; use it in the command, and mount "
            "only folders of the node."
        ) from None


def _volumes(container: Container) -> tuple[list[Any], list[Any]]:
    """Returns a pod's volumes, and the job's mounts of them. The first is the host side's own."""
    shared_memory = {"medium": "Memory", "sizeLimit": container.shm_size and _bytes(container.shm_size)}
    volumes = [{"name": "benchfleet", "emptyDir": {}}, {"name": "benchfleet-shm", "emptyDir": shared_memory}]
    mounts: list[Any] = [{"name": "benchfleet", "mountPath": _VOLUME}]
    mounts.append({"name": "benchfleet-shm", "mountPath": "/dev/shm"})
    for number, text in enumerate(container.mounts):
        if not (parts := re.fullmatch(r"(/[^:]*):(/[^:]*)(?::([^:]*))?", text)):
            raise BadInput(
                f"container.mounts: on Kubernetes, {text!r} must be /FOLDER/OF/THE/NODE:/CONTAINER. The "
                "suite's folder is already in the pod, as {suite_dir}."
            )
        volumes.append({"name": f"mount-{number}", "hostPath": {"path": parts[1]}})
        is_read_only = "ro" in (parts[3] or "").split(",")
        mounts.append({"name": f"mount-{number}", "mountPath": parts[2], "readOnly": is_read_only})
    return volumes, mounts


def _user(user: str | None) -> dict[str, int]:
    numbers = user.split(":") if user else []
    if not all(map(str.isdecimal, numbers)):
        raise BadInput(f"container.user: Kubernetes needs UID or UID:GID as numbers, not {user!r}.")
    return dict(zip(("runAsUser", "runAsGroup"), map(int, numbers), strict=False))


def _bytes(size: str) -> str:
    """Returns one of Docker's sizes in bytes. Its `512m` is mebibytes, and Kubernetes' is thousandths."""
    from docker.errors import DockerException
    from docker.utils import parse_bytes

    try:
        return str(parse_bytes(size))
    except DockerException:
        raise BadInput(f"container: {size!r} is not a size; write it as 512m or 16g.") from None


def _source(module: Any) -> str:
    return Path(module.__file__).read_text(encoding="utf-8")


def merged(ours: Any, theirs: Any) -> Any:
    """Returns both as one: mappings are merged, lists are joined, and otherwise theirs wins."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {name: merged(ours.get(name), value) for name, value in theirs.items()}
    return ours + theirs if isinstance(ours, list) and isinstance(theirs, list) else deepcopy(theirs)
