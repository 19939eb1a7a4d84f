"""A trial's time and energy: in all, by phase and by epoch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from benchfleet.schema.measurement import Epoch, Phase
from benchfleet.schema.raw_format import GPU_SAMPLES, HOST_SAMPLES
from benchfleet.schema.record import Record
from benchfleet.trial.figures.energy import GpuEnergy, gpu_energy
from benchfleet.trial.figures.gpu_readings import pairwise
from benchfleet.trial.figures.job_report import JobReport
from benchfleet.trial.figures.phases import Mark
from benchfleet.trial.sensors.rapl import DOMAINS, Domain

Span = tuple[float, float]
"""A start and an end, in seconds."""
_ROUNDING_S = 0.01


class Rows(Protocol):
    """A reader of a trial's samples, from the host's spools or from the store's Parquet files."""

    def __call__(self, name: str, column: str, gpu_index: int | None = None) -> Iterable[tuple[float, float]]:
        """Returns one column of a file of samples, as pairs of seconds into the job and a value."""


class Timeline:
    """The energy at each edge: the job's start and exit, its phases' starts, and the ends of `spans_s`.

    Times count from the job's start, and energy can be asked for only between edges.
    """

    def __init__(self, record: Record, rows: Rows, report: JobReport, spans_s: Iterable[Span]) -> None:
        self._report, self._duration_s = report, record.duration_s
        self._starts = _phase_starts(record, report)
        starts_s = (start_s for _, start_s in self._starts)
        edges_s = sorted({0.0, record.duration_s, *starts_s, *(at_s for span in spans_s for at_s in span)})
        self._positions = {edge_s: position for position, edge_s in enumerate(edges_s)}
        self.per_gpu: dict[str, GpuEnergy] = {}
        """By the UUID of each card that reads a power sensor."""
        for card in record.meters:
            counter, power = (rows(GPU_SAMPLES, column, card.index) for column in ("counter_j", "power_w"))
            tick_s, interval_s = card.counter_tick_s, record.power_interval_s
            self.per_gpu[card.uuid] = gpu_energy(counter, power, edges_s, tick_s, interval_s)
        self._rapl_j: dict[Domain, list[float]] = {}
        for domain in DOMAINS:
            if domain not in record.rapl_problems and not record.sampler_failed:
                totals_j = _interpolate(rows(HOST_SAMPLES, f"{domain}_energy_j"), edges_s)
                if totals_j and totals_j[-1] > totals_j[0]:  # A virtual machine's counter may never move.
                    self._rapl_j[domain] = totals_j

    def gpu_j(self, start_s: float, end_s: float) -> float | None:
        """Returns the energy of all the job's GPUs between two edges."""
        return sum_if_all([self._between(gpu.at_edges_j, start_s, end_s) for gpu in self.per_gpu.values()])

    def host_j(self, domain: Domain, start_s: float, end_s: float) -> float | None:
        """Returns the CPUs' or the DRAM's energy between two edges."""
        return self._between(self._rapl_j.get(domain), start_s, end_s)

    def phases(self, idle_w: float | None) -> list[Phase]:
        """Returns the rows of `phases`, which cover the whole job."""
        spans_s = pairwise([*(start_s for _, start_s in self._starts), self._duration_s])
        return [
            Phase(
                phase=mark.phase,
                epoch=mark.epoch,
                start_s=start_s,
                duration_s=end_s - start_s,
                samples=mark.samples,
                gpu_energy_j=(gpu_j := self.gpu_j(start_s, end_s)),
                gpu_energy_net_j=net_j(gpu_j, idle_w, end_s - start_s),
                cpu_energy_j=self.host_j("cpu", start_s, end_s),
                dram_energy_j=self.host_j("dram", start_s, end_s),
                gpu_energy_error_j=self._gpu_error_j(start_s, end_s),
            )
            for (mark, _), (start_s, end_s) in zip(self._starts, spans_s)
        ]

    def epochs(self, phases: Iterable[Phase]) -> list[Epoch]:
        """Returns the rows of `epochs`: each epoch's phases of work added up, with its scores."""
        scores, work_phase = self._report.scores.by_epoch, self._report.phases.work_phase
        work: dict[int, list[Phase]] = {epoch: [] for epoch in scores}
        for phase in phases:
            if phase.epoch is not None and phase.phase == work_phase:
                work.setdefault(phase.epoch, []).append(phase)
        # An epoch that was first named with all its samples had run before its phase began.
        untimed = {mark.epoch for mark in self._report.phases.work if mark.samples and not mark.timed_samples}
        timed = {epoch: [] if epoch in untimed else phases for epoch, phases in work.items()}
        return [
            Epoch(
                epoch=epoch,
                duration_s=sum_if_all([phase.duration_s for phase in timed[epoch]]),
                samples=sum_if_all([phase.samples for phase in work[epoch] if phase.samples is not None]),
                gpu_energy_j=sum_if_all([phase.gpu_energy_j for phase in timed[epoch]]),
                **scores.get(epoch, {}),
            )
            for epoch in sorted(work)
        ]

    def _gpu_error_j(self, start_s: float, end_s: float) -> float | None:
        """Returns the sum of the cards' error bounds, since their errors can all have the same sign."""
        errors_j = []
        for gpu in self.per_gpu.values():
            energy_j = self._between(gpu.at_edges_j, start_s, end_s)
            if energy_j is None or gpu.bounds is None:
                return None
            errors_j.append(gpu.bounds.error_j(start_s, end_s, energy_j))
        return sum_if_all(errors_j)

    def _between(self, at_edges_j: list[float] | None, start_s: float, end_s: float) -> float | None:
        if at_edges_j is None:
            return None
        return at_edges_j[self._positions[end_s]] - at_edges_j[self._positions[start_s]]


def net_j(gross_j: float | None, idle_w: float | None, seconds: float) -> float | None:
    """Returns an energy less the idle draw over the same time."""
    return None if gross_j is None or idle_w is None else gross_j - idle_w * seconds


def sum_if_all(parts: Sequence[float | None]) -> float | None:
    """Returns the sum, or None if a part is missing: the rest would be a plausible wrong number."""
    return None if not parts or None in parts else sum(filter(None, parts))


def _phase_starts(record: Record, report: JobReport) -> list[tuple[Mark, float]]:
    """Returns each phase with its start. The first is a `setup` at the job's start."""
    if report.phases.why_unplaced or not (marks := report.marks):
        return []
    setup, *later = marks if marks[0].phase == "setup" else [Mark("setup", None, 0), *marks]
    return [(setup, 0.0), *((mark, record.job_time_s(mark.at_s)) for mark in later)]


def _interpolate(readings: Iterable[tuple[float, ...]], times_s: Sequence[float]) -> list[float] | None:
    """Returns the readings' linear interpolation at these times, or None if they don't span them."""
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
