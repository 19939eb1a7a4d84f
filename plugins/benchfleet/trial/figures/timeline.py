"""A trial's time and energy: in all, by phase and by epoch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from benchfleet.schema.measurement import Epoch, Phase
from benchfleet.schema.raw_format import GPU_SAMPLES, HOST_SAMPLES
from benchfleet.schema.record import Record
from benchfleet.trial.figures.energy import GpuEnergy, gpu_energy
from benchfleet.trial.figures.gpu_readings import pairwise
from benchfleet.trial.figures.job_report import JobReport
from benchfleet.trial.figures.phases import Mark
from benchfleet.trial.sensors.rapl import DOMAINS, Domain

_ROUNDING_S = 0.01


class Rows(Protocol):
    def __call__(self, name: str, column: str, gpu_index: int | None = None) -> Iterable[tuple[float, float]]:
        """The readings in one column of a file of samples, each after its time since the job's start."""


@dataclass
class Timeline:
    """Energy at each edge. Times count from the job's start."""

    edges_s: list[float]
    per_gpu: list[GpuEnergy]
    rapl_j: dict[Domain, list[float] | None]

    @classmethod
    def read(cls, record: Record, rows: Rows, edges_s: Iterable[float]) -> Timeline:
        edges = sorted(set(edges_s))
        per_gpu = [
            gpu_energy(
                rows(GPU_SAMPLES, "counter_j", gpu.index),
                rows(GPU_SAMPLES, "power_w", gpu.index),
                edges,
                gpu.counter_tick_s,
                record.power_interval_s,
            )
            for gpu in record.meters
        ]
        rapl_j = {
            domain: None
            if domain in record.rapl_problems or record.sampler_failed
            else _interpolate(rows(HOST_SAMPLES, f"{domain}_energy_j"), edges)
            for domain in DOMAINS
        }
        # A virtual machine can show a counter that never moves.
        return cls(edges, per_gpu, {d: at if at and at[-1] > at[0] else None for d, at in rapl_j.items()})

    def __post_init__(self) -> None:
        self._positions = {edge_s: position for position, edge_s in enumerate(self.edges_s)}

    def gpu_j(self, start_s: float, end_s: float) -> float | None:
        return sum_if_all([self._between(gpu.at_edges_j, start_s, end_s) for gpu in self.per_gpu])

    def gpu_error_j(self, start_s: float, end_s: float) -> float | None:
        """The cards' bounds are added, because their errors can all have the same sign."""
        errors_j = []
        for gpu in self.per_gpu:
            energy_j = self._between(gpu.at_edges_j, start_s, end_s)
            if energy_j is None or gpu.bounds is None:
                return None
            errors_j.append(gpu.bounds.error_j(start_s, end_s, energy_j))
        return sum_if_all(errors_j)

    def host_j(self, domain: Domain, start_s: float, end_s: float) -> float | None:
        return self._between(self.rapl_j[domain], start_s, end_s)

    def _between(self, at_edges_j: list[float] | None, start_s: float, end_s: float) -> float | None:
        if at_edges_j is None:
            return None
        return at_edges_j[self._positions[end_s]] - at_edges_j[self._positions[start_s]]


def placed_marks(progress: JobReport, started_s: float, duration_s: float) -> list[tuple[Mark, float]]:
    """Each phase and its start. They cover the whole job, from a `setup` at its start."""
    if progress.phases.why_unplaced or not progress.marks:
        return []
    marks = [(mark, within(mark.at_s, started_s, duration_s)) for mark in progress.marks]
    return (
        [(marks[0][0], 0.0), *marks[1:]]
        if marks[0][0].phase == "setup"
        else [(Mark("setup", None, 0), 0.0), *marks]
    )


def within(at_s: float | None, started_s: float, duration_s: float) -> float:
    """A job's last lines can arrive a moment after its exit."""
    return 0.0 if at_s is None else min(max(at_s - started_s, 0.0), duration_s)


def phases_of(marks: Sequence[tuple[Mark, float]], timeline: Timeline, idle_w: float | None) -> list[Phase]:
    spans = pairwise([*(start_s for _, start_s in marks), timeline.edges_s[-1]])
    return [
        Phase(
            phase=mark.phase,
            epoch=mark.epoch,
            start_s=start_s,
            duration_s=end_s - start_s,
            samples=mark.samples,
            gpu_energy_j=(gpu_j := timeline.gpu_j(start_s, end_s)),
            gpu_energy_net_j=net_j(gpu_j, idle_w, end_s - start_s),
            cpu_energy_j=timeline.host_j("cpu", start_s, end_s),
            dram_energy_j=timeline.host_j("dram", start_s, end_s),
            gpu_energy_error_j=timeline.gpu_error_j(start_s, end_s),
        )
        for (mark, _), (start_s, end_s) in zip(marks, spans)
    ]


def epochs_of(phases: Iterable[Phase], progress: JobReport) -> list[Epoch]:
    work: dict[int, list[Phase]] = {epoch: [] for epoch in progress.scores.by_epoch}
    work_phase = progress.phases.work_phase
    for phase in phases:
        if phase.epoch is not None and phase.phase == work_phase:
            work.setdefault(phase.epoch, []).append(phase)
    # An epoch that was first named with all its samples had run before its phase began.
    unseen = {mark.epoch for mark in progress.phases.work if mark.samples and not mark.timed_samples}
    timed = {epoch: [] if epoch in unseen else phases for epoch, phases in work.items()}
    return [
        Epoch(
            epoch=epoch,
            duration_s=sum_if_all([phase.duration_s for phase in timed[epoch]]),
            samples=sum_if_all([phase.samples for phase in work[epoch] if phase.samples is not None]),
            gpu_energy_j=sum_if_all([phase.gpu_energy_j for phase in timed[epoch]]),
            **progress.scores.by_epoch.get(epoch, {}),
        )
        for epoch in sorted(work)
    ]


def net_j(gross_j: float | None, idle_w: float | None, seconds: float) -> float | None:
    return None if gross_j is None or idle_w is None else gross_j - idle_w * seconds


def sum_if_all(parts: Sequence[float | None]) -> float | None:
    """A sum that lacks one of its parts would be a plausible wrong number."""
    return None if not parts or None in parts else sum(filter(None, parts))


def _interpolate(readings: Iterable[tuple[float, ...]], times_s: Sequence[float]) -> list[float] | None:
    values: list[float] = []
    for (left_s, left), (right_s, right) in pairwise(readings):
        if not values and left_s > times_s[0] + _ROUNDING_S:
            return None
        while len(values) < len(times_s) and (at_s := times_s[len(values)]) <= right_s:
            share = max(at_s - left_s, 0) / (right_s - left_s) if right_s > left_s else 1
            values.append(left + share * (right - left))
    # The last reading is taken at the job's exit, and its time is rounded.
    if len(values) == len(times_s) - 1 and values and times_s[-1] - right_s < _ROUNDING_S:
        values.append(right)
    return values if len(values) == len(times_s) else None
