"""One measurement from those of a trial's nodes.

Every node measures the same stretch of time, counted from the common start, so no two clocks are compared.
Each node's readings are divided at the phases of the node that reported the work, and then added up.
Where each rank reports its own work, the nodes' events are first merged into one report.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Optional

from benchfleet.errors import BenchfleetError
from benchfleet.schema.event import WorkOf
from benchfleet.schema.measurement import Action, Epoch, Finding, Measurement, NodeResult, Phase
from benchfleet.schema.metrics import METRICS
from benchfleet.schema.record import Record
from benchfleet.trial.figures.derive import derive_or_raise, slowest_clocks
from benchfleet.trial.figures.findings import make_finding, without_figures
from benchfleet.trial.figures.job_report import JobReport, combine_own_metrics, merge_reports
from benchfleet.trial.figures.timeline import Rows, sum_if_all
from benchfleet.trial.peers import is_caused_by_peer

_ByNode = Mapping[str, Optional[Measurement]]
"""By name, in the order of ranks."""
_NO_FOLDER = "Its folder was not found."
_JOINED = ("gpu_name", "cpu_name", "driver_version", "cuda_version", "kernel", "python_version")
_OF_THE_FIRST_NODE = ("started_at", "hostname", "cpu_count", "memory_bytes", "environment")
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
_ACROSS_NODES = ("slow_rank", "mislabelled")
_SAME_TIME_S = 1e-6


@dataclass(frozen=True)
class NodeFigures:
    """One node's measurement, and the raw files that it came from."""

    measured: Measurement
    """Derived from this node's files alone."""
    raw: tuple[Record, Rows] | None = None
    report: JobReport | None = None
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
    present = [part for part in by_name.values() if part]
    reporter = _first_with(present, "throughput", "samples", "phases", "duration_s")
    work_findings = list(_work_findings(by_name, reporter))
    files = [(part.raw[0], part.report) for part in present if part.raw and part.report]
    if len(files) == len(by_name) > 1 and _work_of(reporter) == "rank":
        merged = merge_reports(files)
        merged.ranks = files[0][1].ranks
        reporter = present[0] = replace(present[0], report=merged)
        by_name = dict(zip(by_name, present))
    shares = _shares(by_name, reporter)
    reporters_share = next(shares[name] for name, part in by_name.items() if part is reporter)
    trial = (reporters_share or reporter.measured).model_copy(deep=True)
    across_nodes = [
        finding for finding in trial.findings if finding.code in _ACROSS_NODES and len(by_name) > 1
    ]
    if len(by_name) > 1:
        _add_up(trial, shares)
        scorer = _first_with([reporter, *present], "time_to_target_s", "converged", "accuracy", "loss")
        if scorer is not reporter:
            _take_scores(trial, scorer.measured, _shares(by_name, scorer))
        combine_own_metrics(trial, [part.measured for part in present])
        trial.explain_nulls("Not measured.")
    _describe_nodes(trial, {name: part.measured if part else None for name, part in by_name.items()}, shares)
    trial.findings += [*work_findings, *across_nodes]
    return trial


def _first_with(parts: Sequence[NodeFigures], *fields: str) -> NodeFigures:
    return next((part for name in fields for part in parts if getattr(part.measured, name)), parts[0])


def _shares(parts: Mapping[str, NodeFigures | None], reporter: NodeFigures) -> dict[str, Measurement | None]:
    """Returns each node's figures as if it had printed the reporter's lines, or None where it has none.

    Rates are those of the whole job, so that the nodes' energies per step or token add up.
    """
    present = [reporter, *(part for part in parts.values() if part and part is not reporter)]
    report = copy(reporter.report or JobReport())
    report.ranks = [rank for part in present if part.report for rank in part.report.ranks]
    all_gpus = {
        "gpu_count": sum_if_all([part.measured.gpu_count if part else None for part in parts.values()]),
        "gpu_name": ", ".join(sorted({part.measured.gpu_name or "" for part in present})) or None,
    }

    def share(part: NodeFigures | None) -> Measurement | None:
        if part is None or part.raw is None or reporter.raw is None:
            return None
        if part is reporter and part.report is None:
            return part.measured
        (record, rows), timing = part.raw, reporter.raw[0].model_dump(include={"started_s", "duration_s"})
        if not math.isclose(record.duration_s, timing["duration_s"], rel_tol=0, abs_tol=_SAME_TIME_S):
            return None  # The nodes lost each other before the job's end.
        described = record.described.model_copy(update=all_gpus)
        return derive_or_raise(record.model_copy(update=timing | {"described": described}), rows, report)

    return {name: share(part) for name, part in parts.items()}


def _add_up(trial: Measurement, shares: _ByNode) -> None:
    for name in _SUMMED:
        _set_total(trial, name, sum_if_all(_column(shares, name)), shares)
    whole = [share for share in shares.values() if share] if all(shares.values()) else []
    for name, pick in (*((name, max) for name in _HIGHEST), ("cooldown_s", min)):
        values = [value for share in whole if (value := getattr(share, name)) is not None]
        _set_total(trial, name, pick(values, default=None), shares)
    utils_pct = [gpu.util_mean_pct for share in whole for gpu in share.gpus]
    total_pct = sum_if_all(utils_pct)
    _set_total(trial, "gpu_util_mean_pct", total_pct and total_pct / len(utils_pct), shares)
    methods = {share.gpu_energy_method for share in whole} if trial.gpu_energy_j is not None else {None}
    trial.gpu_energy_method = methods.pop() if len(methods) == 1 else "mixed"
    _add_up_rows(trial.phases, [share.phases if share else [] for share in shares.values()])
    _add_up_rows(trial.epochs, [share.epochs if share else [] for share in shares.values()])


def _add_up_rows(rows: Sequence[Phase | Epoch], by_node: Sequence[Sequence[Phase | Epoch]]) -> None:
    """Sums the rows' energies over the nodes. Error bounds too, as errors can all have one sign."""
    for position, row in enumerate(rows):
        for name in (name for name in vars(row) if name.endswith("_j")):
            parts_j = [getattr(node[position], name) if len(node) == len(rows) else None for node in by_node]
            setattr(row, name, sum_if_all(parts_j))


def _take_scores(trial: Measurement, scorer: Measurement, shares: _ByNode) -> None:
    """Takes the scores from another node, for a job that prints them apart from its speed."""
    for name in (*_OF_THE_TARGET, "accuracy", "loss"):
        if name in _OF_THE_TARGET or getattr(scorer, name) is not None:
            setattr(trial, name, getattr(scorer, name))
            trial.unmeasured[name] = scorer.unmeasured.get(name, "")
    if trial.learning_record is None:
        trial.learning_record, trial.learning_steps = scorer.learning_record, scorer.learning_steps
        trial.set_metric("learning", scorer.learning, scorer.unmeasured.get("learning", ""))
    _set_total(trial, "gpu_energy_to_target_j", sum_if_all(_column(shares, "gpu_energy_to_target_j")), shares)


def _column(shares: _ByNode, name: str) -> list[Any]:
    return [share and getattr(share, name) for share in shares.values()]


def _set_total(trial: Measurement, name: str, value: float | None, shares: _ByNode) -> None:
    """Sets a metric of all nodes. If it is NULL, the reason names the nodes that lack it."""
    setattr(trial, name, value)
    if value is not None or not any(shares.values()):
        return
    if absent := [node for node, share in shares.items() if share is None]:
        trial.unmeasured[name] = f"{_named(absent)} left no readings of the whole job."
        return
    reasons = {node: share.unmeasured.get(name) for node, share in shares.items() if share}
    why = next(filter(None, reasons.values()), "Not measured.")
    lacking = [node for node, reason in reasons.items() if reason == why]
    trial.unmeasured[name] = f"{_named(lacking)}: {why}" if 0 < len(lacking) < len(shares) else why


def _describe_nodes(trial: Measurement, alone: _ByNode, shares: _ByNode) -> None:
    """Sets the nodes' rows, status, hardware and findings. `alone` has each node's own measurement."""
    present = {name: part for name, part in alone.items() if part}
    trial.node_rank = None
    trial.node_results = [_node_row(name, rank, alone[name], shares[name]) for rank, name in enumerate(alone)]
    trial.gpus = [
        gpu.model_copy(update={"node": name})
        for name, part in present.items()
        for gpu in (shares[name] or part).gpus
    ]
    if len(alone) == 1:
        return
    _set_status(trial, present)
    _set_hardware(trial, list(present.values()), is_whole=len(present) == len(alone))
    trial.findings = _merge_by_node(present, "findings", "evidence")
    if missing := [name for name in alone if name not in present]:
        trial.findings.append(make_finding("node_missing", f"{_named(missing)}: {_NO_FOLDER}"))
    trial.preparation = _merge_by_node(present, "preparation", "detail")


def _node_row(name: str, rank: int, part: Measurement | None, share: Measurement | None) -> NodeResult:
    if part is None:
        return NodeResult(node=name, rank=rank, status_reason=_NO_FOLDER)
    columns = set(NodeResult.model_fields)
    figures = (share or part).model_dump(include=columns & METRICS.keys())
    return NodeResult(node=name, rank=rank, **part.model_dump(include=columns) | figures)


def _set_status(trial: Measurement, by_node: Mapping[str, Measurement]) -> None:
    ended = {name: part for name, part in by_node.items() if part.status != "succeeded"}
    if not ended:
        return
    name = min(ended, key=lambda name: is_caused_by_peer(ended[name].status_reason))
    first = ended[name]
    trial.status, trial.exit_code, trial.status_reason = first.status, first.exit_code, first.status_reason
    is_everywhere = len(by_node) > 1 and all(p.status_reason == first.status_reason for p in by_node.values())
    if is_caused_by_peer(first.status_reason):  # The node that is to blame left no folder.
        trial.status = "cancelled"
    elif not is_everywhere:
        trial.status_reason = f"{_named([name])}: {first.status_reason}"


def _set_hardware(trial: Measurement, parts: Sequence[Measurement], is_whole: bool) -> None:
    def given(name: str) -> list[Any]:
        return [value for part in parts if (value := getattr(part, name)) is not None]

    def on_every_node(name: str) -> list[Any]:
        return given(name) if is_whole and len(given(name)) == len(parts) else []

    for name in _OF_THE_FIRST_NODE:
        setattr(trial, name, next(filter(None, given(name)), getattr(trial, name)))
    for name in _JOINED:
        setattr(trial, name, ", ".join(sorted({v for text in given(name) for v in text.split(", ")})) or None)
    trial.framework_version = trial.framework_version or next(iter(given("framework_version")), None)
    trial.gpu_count = sum(counts) if (counts := on_every_node("gpu_count")) else None
    trial.gpu_uuids = ",".join(on_every_node("gpu_uuids")) or None
    trial.gpu_power_limit_w = min(on_every_node("gpu_power_limit_w"), default=None)
    trial.gpu_clocks_mhz = slowest_clocks(on_every_node("gpu_clocks_mhz"))


def _merge_by_node(by_node: Mapping[str, Measurement], field: str, text: str) -> list[Any]:
    """Returns the nodes' findings or actions, each once, with its nodes' names before its text."""
    details: dict[str, Finding | Action] = {}
    nodes: dict[str, dict[str, None]] = defaultdict(dict)
    for name, part in by_node.items():
        for detail in getattr(part, field):
            details[repr(detail)], nodes[repr(detail)][name] = detail, None
    return [
        detail.model_copy(update={text: f"{_named(list(nodes[key]))}: {getattr(detail, text)}"})
        for key, detail in details.items()
    ]


def _work_of(part: NodeFigures) -> WorkOf | None:
    return part.report.reporters.work_of if part.report else None


def _work_findings(parts: Mapping[str, NodeFigures | None], reporter: NodeFigures) -> Iterator[Finding]:
    """Yields a finding if what the nodes reported may not give the whole job's work, counted once."""
    alone = {name: part.measured for name, part in parts.items() if part}
    counts = {name: part.samples for name, part in alone.items() if part.samples is not None}
    reporting = [name for name, part in alone.items() if part.throughput or part.samples]
    if (work_of := _work_of(reporter)) == "rank":
        own = [name for name in reporting if (part := parts[name]) and part.raw and _work_of(part) == "rank"]
        if reporting and len(parts) > 1 and (silent := [name for name in parts if name not in own]):
            yield make_finding("several_nodes", f"{_named(silent)} left no report of its own work to add.")
    elif len(set(counts.values())) > 1:
        yield make_finding("nodes_disagree", f"{_named(list(counts))} reported different counts of samples.")
    elif len(reporting) > 1 and not work_of:
        is_known_format = reporter.raw is not None and not reporter.raw[0].heard.is_free_form
        evidence = f"{_named(reporting)} all reported work. It counts once."
        yield make_finding("several_nodes", evidence, only_informs=is_known_format)


def _named(nodes: Sequence[str]) -> str:
    return f"Node{'s' * (len(nodes) > 1)} {', '.join(nodes)}"
