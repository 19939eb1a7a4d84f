"""The pod for one node of an allocation: the user's image, with a Python brought in beside the job."""

import shlex
from copy import deepcopy
from pathlib import Path
from typing import Any

from benchfleet.backends.pool import holder
from benchfleet.backends.pool.kubernetes import carry
from benchfleet.errors import BadInput
from benchfleet.suite.fleet import Host
from benchfleet.suite.job import Container
from benchfleet.suite.placeholders import fill, fill_command
from benchfleet.suite.resources import Image
from benchfleet.trial.resources.declared import fill_resource, image_name, pin_key, resources_of
from benchfleet.trial.spec import NodeRequest, TrialSpec

CONTAINER = "job"
ALLOCATION_LABEL = "benchfleet/allocation"
_VOLUME = "/benchfleet"
_PYTHON = f"{_VOLUME}/python"
INTERPRETER = [
    f"{_PYTHON}/loader",
    "--library-path",
    f"{_PYTHON}/libraries",
    f"{_PYTHON}/bin/python3",
    "-I",
    "-S",
    "-Xutf8",
]
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_INIT_RESOURCES = {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}}


def pod_spec(entry: Host, request: NodeRequest, spec: TrialSpec | None) -> dict[str, Any]:
    """Without a trial, for `doctor`."""
    pool = entry.kubernetes
    assert pool is not None
    container = _container(spec, pool.image) if spec else Container(image=pool.image or pool.init_image)
    gpus = pool.gpus_per_node if request.gpus is None else request.gpus
    limits = {pool.gpu_resource: gpus and str(gpus), "memory": container.memory and _bytes(container.memory)}
    own = {"name": "benchfleet", "mountPath": _VOLUME}
    env = {
        "BENCHFLEET_HOME": f"{_VOLUME}/home",
        holder.INTERPRETER_VARIABLE: shlex.join(INTERPRETER),
        "_BENCHFLEET_PYTHON": entry.python or "python3",
    } | ({} if gpus else {"NVIDIA_VISIBLE_DEVICES": "void"})  # A CUDA image asks for every GPU of its node.
    # Pods start one by one, so the first may wait for as long as the last is queued.
    patience_s = (entry.release_after_s, entry.queue_timeout_s if request.nodes > 1 else 0)
    job = {
        "name": CONTAINER,
        "image": container.image,
        "command": [*INTERPRETER, "-c", _source(holder), "$(_BENCHFLEET_POD)", *map(str, patience_s)],
        "env": [
            {"name": "_BENCHFLEET_POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            *({"name": name, "value": value} for name, value in env.items()),
        ],
        "resources": {"limits": {name: limit for name, limit in limits.items() if limit}},
        "volumeMounts": [own, {"name": "benchfleet-shm", "mountPath": "/dev/shm"}],
        "securityContext": _user(container.user),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    init = {
        "name": "benchfleet",
        "image": pool.init_image,
        "command": ["python3", "-I", "-c", _source(carry), _PYTHON],
        "resources": _INIT_RESOURCES,
        "volumeMounts": [own],
        "securityContext": pool.container.get("securityContext", {}),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    shared_memory = {"medium": "Memory", "sizeLimit": container.shm_size and _bytes(container.shm_size)}
    volumes = [{"name": "benchfleet", "emptyDir": {}}, {"name": "benchfleet-shm", "emptyDir": shared_memory}]
    for number, (source, target, *mode) in enumerate(map(_mount, container.mounts)):
        volumes.append({"name": f"mount-{number}", "hostPath": {"path": source}})
        job = _merged(
            job,
            {"volumeMounts": [{"name": f"mount-{number}", "mountPath": target, "readOnly": mode == ["ro"]}]},
        )
    ours = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "nodeSelector": pool.node_selector,
        "hostIPC": container.ipc == "host",
        "hostNetwork": container.network == "host",
        "runtimeClassName": container.runtime,
        "initContainers": [init],
        "containers": [_merged(job, pool.container)],
        "volumes": volumes,
    }
    return _on_node(_merged(ours, pool.pod), request.node)


def apart(pod: dict[str, Any], allocation_id: str) -> dict[str, Any]:
    """Each pod of an allocation gets a node of its own."""
    term = {
        "labelSelector": {"matchLabels": {ALLOCATION_LABEL: allocation_id}},
        "topologyKey": "kubernetes.io/hostname",
    }
    return dict(_merged(pod, {"affinity": {"podAntiAffinity": {_REQUIRED: [term]}}}))


def _on_node(pod: dict[str, Any], node: str | None) -> dict[str, Any]:
    if node is None:
        return pod
    affinity = pod.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    required = affinity.setdefault(_REQUIRED, {"nodeSelectorTerms": [{}]})
    for term in required["nodeSelectorTerms"]:  # A node need meet only one of them.
        term["matchFields"] = [{"key": "metadata.name", "operator": "In", "values": [node]}]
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


def _mount(text: str) -> list[str]:
    parts = text.split(":")
    if len(parts) not in (2, 3) or not (parts[0].startswith("/") and parts[1].startswith("/")):
        raise BadInput(
            f"container.mounts: on Kubernetes, {text!r} must be /FOLDER/OF/THE/NODE:/CONTAINER. The suite's "
            "folder is already in the pod, as {suite_dir}."
        )
    return parts


def _user(user: str | None) -> dict[str, int]:
    numbers = user.split(":") if user else []
    if not all(map(str.isdecimal, numbers)):
        raise BadInput(f"container.user: Kubernetes needs UID or UID:GID as numbers, not {user!r}.")
    return dict(zip(("runAsUser", "runAsGroup"), map(int, numbers), strict=False))


def _bytes(size: str) -> str:
    """Docker's `512m` is mebibytes, and Kubernetes' is thousandths of a byte."""
    from docker.errors import DockerException
    from docker.utils import parse_bytes

    try:
        return str(parse_bytes(size))
    except DockerException:
        raise BadInput(f"container: {size!r} is not a size; write it as 512m or 16g.") from None


def _source(module: Any) -> str:
    return Path(module.__file__).read_text(encoding="utf-8")


def _merged(ours: Any, theirs: Any) -> Any:
    """Mappings are merged, lists are joined, and otherwise theirs wins."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {name: _merged(ours.get(name), value) for name, value in theirs.items()}
    return ours + theirs if isinstance(ours, list) and isinstance(theirs, list) else deepcopy(theirs)
