"""What a trial's row says of its nodes: how they ended, what they are, and what was found on each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Optional

from benchfleet.schema.finding import Finding
from benchfleet.schema.measurement import Action, Measurement, NodeResult
from benchfleet.schema.metrics import METRICS
from benchfleet.trial.figures.incidents import make_finding
from benchfleet.trial.peers.group import is_caused_by_peer

ByNode = Mapping[str, Optional[Measurement]]
"""By name, in the order of ranks."""
_NO_FOLDER = "Its folder was not found."
_LISTED = ("gpu_name", "cpu_name", "driver_version", "cuda_version", "kernel", "python_version")
_OF_THE_FIRST_NODE = ("started_at", "hostname", "cpu_count", "memory_bytes", "environment")


def named(nodes: Sequence[str]) -> str:
    return f"Node{'s' * (len(nodes) > 1)} {', '.join(nodes)}"


def describe(result: Measurement, own: ByNode, shares: ByNode) -> None:
    """`own` has what each node measured alone, and `shares` the figures of it that were added up."""
    found = {name: part for name, part in own.items() if part}
    result.node_rank = None
    result.node_results = [_row(name, rank, own[name], shares[name]) for rank, name in enumerate(own)]
    result.gpus = [
        gpu.model_copy(update={"node": name})
        for name, part in found.items()
        for gpu in (shares[name] or part).gpus
    ]
    if len(own) == 1:
        return
    _ending(result, found)
    _hardware(result, list(found.values()), is_whole=len(found) == len(own))
    result.findings = [*_with_nodes(found, "findings", "evidence"), *_doubts(own)]
    result.preparation = _with_nodes(found, "preparation", "detail")


def _row(name: str, rank: int, part: Measurement | None, share: Measurement | None) -> NodeResult:
    if part is None:
        return NodeResult(node=name, rank=rank, status_reason=_NO_FOLDER)
    columns = set(NodeResult.model_fields)
    figures = (share or part).model_dump(include=columns & METRICS.keys())
    return NodeResult(node=name, rank=rank, **part.model_dump(include=columns) | figures)


def _ending(result: Measurement, found: Mapping[str, Measurement]) -> None:
    ended = {name: part for name, part in found.items() if part.status != "succeeded"}
    if not ended:
        return
    name = min(ended, key=lambda name: is_caused_by_peer(ended[name].status_reason))
    first = ended[name]
    result.status, result.exit_code, result.status_reason = first.status, first.exit_code, first.status_reason
    is_everywhere = len(found) > 1 and all(p.status_reason == first.status_reason for p in found.values())
    if is_caused_by_peer(first.status_reason):  # The node that is to blame left no folder.
        result.status = "cancelled"
    elif not is_everywhere:
        result.status_reason = f"{named([name])}: {first.status_reason}"


def _hardware(result: Measurement, parts: Sequence[Measurement], is_whole: bool) -> None:
    def known(name: str) -> list[Any]:
        return [value for part in parts if (value := getattr(part, name)) is not None]

    def on_every_node(name: str) -> list[Any]:
        return known(name) if is_whole and len(known(name)) == len(parts) else []

    for name in _OF_THE_FIRST_NODE:
        setattr(result, name, next(filter(None, known(name)), getattr(result, name)))
    for name in _LISTED:
        setattr(
            result, name, ", ".join(sorted({v for text in known(name) for v in text.split(", ")})) or None
        )
    result.framework_version = result.framework_version or next(iter(known("framework_version")), None)
    result.gpu_count = sum(counts) if (counts := on_every_node("gpu_count")) else None
    result.gpu_uuids = ",".join(on_every_node("gpu_uuids")) or None
    result.gpu_power_limit_w = min(on_every_node("gpu_power_limit_w"), default=None)
    clocks_mhz = on_every_node("gpu_clocks_mhz")
    result.gpu_clocks_mhz = min(clocks_mhz, key=lambda mhz: int(mhz.split(",")[1]), default=None)


def _with_nodes(found: Mapping[str, Measurement], field: str, text: str) -> list[Any]:
    """What several nodes say alike is said once."""
    details: dict[str, Finding | Action] = {}
    nodes: dict[str, dict[str, None]] = defaultdict(dict)
    for name, part in found.items():
        for detail in getattr(part, field):
            details[repr(detail)], nodes[repr(detail)][name] = detail, None
    return [
        detail.model_copy(update={text: f"{named(list(nodes[key]))}: {getattr(detail, text)}"})
        for key, detail in details.items()
    ]


def _doubts(own: ByNode) -> Iterator[Finding]:
    if missing := [name for name, part in own.items() if part is None]:
        yield make_finding("node_missing", f"{named(missing)}: {_NO_FOLDER}")
    counts = {name: part.samples for name, part in own.items() if part and part.samples is not None}
    reporting = [name for name, part in own.items() if part and (part.throughput or part.samples)]
    if len(set(counts.values())) > 1:
        yield make_finding("nodes_disagree", f"{named(list(counts))} reported different counts of samples.")
    elif len(reporting) > 1:
        yield make_finding("several_nodes", f"{named(reporting)} all reported work. It counts once.")
