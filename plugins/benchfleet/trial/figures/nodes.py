"""One measurement from those of a trial's nodes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Optional

from benchfleet.errors import BenchfleetError
from benchfleet.schema.measurement import Action, Epoch, Finding, Measurement, NodeResult, Phase
from benchfleet.schema.metrics import METRICS
from benchfleet.schema.record import Record
from benchfleet.trial.figures.derive import derive_or_raise
from benchfleet.trial.figures.findings import make_finding, without_figures
from benchfleet.trial.figures.job_report import JobReport, combine_own_metrics
from benchfleet.trial.figures.timeline import Rows, sum_if_all
from benchfleet.trial.peers import is_caused_by_peer

# MERGED node_details:
# What a trial's row says of its nodes: how they ended, what they are, and what was found on each.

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


# MERGED combine:
# One measurement from those of a trial's nodes.
#
# Every node measures the same stretch of time, counted from the common start, so no two clocks are compared.
# Each node's readings are divided at the phases of the node that reported them, and then added up.

_SUMMED = [name for name, metric in METRICS.items() if metric.unit in ("J", "W", "USD", "g")]
_HIGHEST = (
    "gpu_temp_max_c",
    "gpu_memory_max_bytes",
    "start_temp_excess_c",
    "gpu_throttled_s",
    "gpu_power_capped_s",
    "sample_gap_max_s",
    "energy_disagreement_pct",
    "other_cpu_pct",
    "memory_peak_bytes",
    "memory_growth_bytes_per_step",
)
_OF_THE_TARGET = ("converged", "time_to_target_s")
_SAME_TIME_S = 1e-6


@dataclass(frozen=True)
class NodeFigures:
    """What one node left."""

    measured: Measurement
    """From its own files alone."""
    raw: tuple[Record, Rows] | None = None
    progress: JobReport | None = None
    """None where its events are cut."""


def combine_nodes(parts: Sequence[NodeFigures | None]) -> Measurement:
    """Returns the trial's measurement. `parts` are by rank, with None for a node whose folder is missing.

    As with `derive`, an error in a formula gives a measurement with no figures.
    """
    first = next(part.measured for part in parts if part)
    by_name = dict(zip((first.nodes or "").split(","), parts))
    try:
        return _combined(by_name)
    except (BenchfleetError, OSError):  # These come from reading the samples.
        raise
    except Exception as error:
        # The rows tell a later `rebuild` how many nodes' files to read.
        nodes = [NodeResult(node=name, rank=rank) for rank, name in enumerate(by_name)]
        return without_figures(first.model_copy(update={"node_rank": None, "node_results": nodes}), error)


def _combined(by_name: Mapping[str, NodeFigures | None]) -> Measurement:
    found = [part for part in by_name.values() if part]
    reporter = _first_with(found, "throughput", "samples", "phases", "duration_s")
    shares = _shares(by_name, reporter)
    own_share = next(shares[name] for name, part in by_name.items() if part is reporter)
    result = (own_share or reporter.measured).model_copy(deep=True)
    across_nodes = [
        finding for finding in result.findings if finding.code == "slow_rank" and len(by_name) > 1
    ]
    if len(by_name) > 1:
        _add_up(result, shares)
        scorer = _first_with([reporter, *found], "time_to_target_s", "converged", "accuracy", "loss")
        if scorer is not reporter:
            _take_scores(result, scorer.measured, _shares(by_name, scorer))
        combine_own_metrics(result, [part.measured for part in found])
        result.explain_nulls("Not measured.")
    describe(result, {name: part.measured if part else None for name, part in by_name.items()}, shares)
    result.findings += across_nodes
    return result


def _first_with(parts: Sequence[NodeFigures], *fields: str) -> NodeFigures:
    return next((part for name in fields for part in parts if getattr(part.measured, name)), parts[0])


def _shares(parts: Mapping[str, NodeFigures | None], reporter: NodeFigures) -> dict[str, Measurement | None]:
    """Each node's figures, as if the reporter's lines had been its own. None where it has none.

    Rates are those of the whole job, so that the nodes' energies per step or token add up.
    """
    found = [reporter, *(part for part in parts.values() if part and part is not reporter)]
    progress = copy(reporter.progress or JobReport())
    progress.ranks = [rank for part in found if part.progress for rank in part.progress.ranks]
    all_gpus = {
        "gpu_count": sum_if_all([part.measured.gpu_count if part else None for part in parts.values()]),
        "gpu_name": ", ".join(sorted({part.measured.gpu_name or "" for part in found})) or None,
    }

    def share(part: NodeFigures | None) -> Measurement | None:
        if part is None or part.raw is None or reporter.raw is None:
            return None
        if part is reporter and part.progress is None:
            return part.measured
        (record, rows), timing = part.raw, reporter.raw[0].model_dump(include={"started_s", "duration_s"})
        if not math.isclose(record.duration_s, timing["duration_s"], rel_tol=0, abs_tol=_SAME_TIME_S):
            return None  # The nodes lost each other before the job's end.
        described = record.described.model_copy(update=all_gpus)
        return derive_or_raise(record.model_copy(update=timing | {"described": described}), rows, progress)

    return {name: share(part) for name, part in parts.items()}


def _add_up(result: Measurement, shares: ByNode) -> None:
    for name in _SUMMED:
        _set(result, name, sum_if_all(_column(shares, name)), shares)
    whole = [share for share in shares.values() if share] if all(shares.values()) else []
    for name, pick in (*((name, max) for name in _HIGHEST), ("cooldown_s", min)):
        known = [value for share in whole if (value := getattr(share, name)) is not None]
        _set(result, name, pick(known, default=None), shares)
    utils_pct = [gpu.util_mean_pct for share in whole for gpu in share.gpus]
    total_pct = sum_if_all(utils_pct)
    _set(result, "gpu_util_mean_pct", total_pct and total_pct / len(utils_pct), shares)
    methods = {share.gpu_energy_method for share in whole} if result.gpu_energy_j is not None else {None}
    result.gpu_energy_method = methods.pop() if len(methods) == 1 else "mixed"
    _add_up_rows(result.phases, [share.phases if share else [] for share in shares.values()])
    _add_up_rows(result.epochs, [share.epochs if share else [] for share in shares.values()])


def _add_up_rows(rows: Sequence[Phase | Epoch], by_node: Sequence[Sequence[Phase | Epoch]]) -> None:
    """Error bounds are added too, because the nodes' errors can all have the same sign."""
    for position, row in enumerate(rows):
        for name in (name for name in vars(row) if name.endswith("_j")):
            parts_j = [getattr(own[position], name) if len(own) == len(rows) else None for own in by_node]
            setattr(row, name, sum_if_all(parts_j))


def _take_scores(result: Measurement, scorer: Measurement, shares: ByNode) -> None:
    """For a job that prints its speed on one node, and its scores on another."""
    for name in (*_OF_THE_TARGET, "accuracy", "loss"):
        if name in _OF_THE_TARGET or getattr(scorer, name) is not None:
            setattr(result, name, getattr(scorer, name))
            result.unmeasured[name] = scorer.unmeasured.get(name, "")
    _set(result, "gpu_energy_to_target_j", sum_if_all(_column(shares, "gpu_energy_to_target_j")), shares)


def _column(shares: ByNode, name: str) -> list[Any]:
    return [share and getattr(share, name) for share in shares.values()]


def _set(result: Measurement, name: str, value: float | None, shares: ByNode) -> None:
    setattr(result, name, value)
    if value is not None or not any(shares.values()):
        return
    if absent := [node for node, share in shares.items() if share is None]:
        result.unmeasured[name] = f"{named(absent)} left no readings of the whole job."
        return
    reasons = {node: share.unmeasured.get(name) for node, share in shares.items() if share}
    why = next(filter(None, reasons.values()), "Not measured.")
    lacking = [node for node, reason in reasons.items() if reason == why]
    result.unmeasured[name] = f"{named(lacking)}: {why}" if 0 < len(lacking) < len(shares) else why
