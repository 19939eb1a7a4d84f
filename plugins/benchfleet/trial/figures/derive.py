"""A trial's measurement from its raw files. Each figure is set, or gets the reason why not."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import fmean

from benchfleet.errors import BenchfleetError
from benchfleet.schema.measurement import GpuResult, Measurement
from benchfleet.schema.metrics import MOST_OWN_METRICS
from benchfleet.schema.raw_format import GPU_SAMPLES
from benchfleet.schema.record import GpuRecord, Record
from benchfleet.trial.figures.energy import GpuEnergy
from benchfleet.trial.figures.findings import (
    findings_of_raw_files,
    make_finding,
    unseen_exit,
    without_figures,
)
from benchfleet.trial.figures.job_report import RUNNING_TOTAL, JobReport
from benchfleet.trial.figures.probed_steps import ProbedSteps
from benchfleet.trial.figures.steady_rates import NEEDS_PROBE, SteadyRates, fill_pace, pace_by_best_method
from benchfleet.trial.figures.timeline import (
    Rows,
    Timeline,
    epochs_of,
    net_j,
    phases_of,
    placed_marks,
    sum_if_all,
    within,
)
from benchfleet.trial.sensors.rapl import DOMAINS

# MERGED cut_short:
# A trial that the probe stopped ends at its last measured step. Profiling and counting come after that.


def until(at_s: float, record: Record, rows: Rows) -> Record:
    duration_s = within(at_s, record.started_s, record.duration_s) or record.duration_s

    def shortened(card: GpuRecord) -> GpuRecord:
        def read(column: str) -> list[float]:
            return [value for t_s, value in rows(GPU_SAMPLES, column, card.index) if 0 <= t_s <= duration_s]

        utils_pct, clocks_mhz = read("util_pct"), read("clock_mhz")
        figures = {
            "temp_max_c": max(read("temp_c"), default=None),
            "memory_max_bytes": max(read("memory_bytes"), default=None),
            "util_mean_pct": fmean(utils_pct) if utils_pct else None,
            "clock_mean_mhz": fmean(clocks_mhz) if clocks_mhz else None,
        }
        return card.model_copy(update=figures)

    gpus = list(map(shortened, record.gpus))
    job_memory = [reading for reading in record.job_memory if reading.t_s <= duration_s]
    return record.model_copy(update={"duration_s": duration_s, "gpus": gpus, "job_memory": job_memory})


# MERGED derive:
# A trial's measurement from its raw files. Each figure is set, or gets the reason why not.

_JOULES_PER_KWH = 3.6e6
_LEAST_CPU_TIME_S = 1.0


def derive(record: Record, rows: Rows, progress: JobReport) -> Measurement:
    """Returns a trial's measurement. If a formula fails, it has no figures, and a finding that says so.

    It reads nothing but its arguments, so the host and a later `rebuild` get the same answer.
    """
    try:
        return derive_or_raise(record, rows, progress)
    except (BenchfleetError, OSError):  # These come from reading the samples.
        raise
    except Exception as error:
        return without_figures(record.described, error)


def derive_or_raise(record: Record, rows: Rows, progress: JobReport) -> Measurement:
    """Returns what `derive` does, but raises a formula's error."""
    if progress.error:
        raise progress.error
    if unseen := unseen_exit(record):
        measurement = record.described.model_copy(deep=True)
        measurement.findings.append(unseen)
        measurement.explain_nulls("When the job ended is not known.")
        return measurement
    pace, probed = progress.rates.pace(record.described.gpu_count, progress.phases), None
    if record.probe is not None:
        probed = ProbedSteps(progress.ranks, record)
        pace = pace_by_best_method(record.probe, probed.pace(), pace)
        record = until(probed.measured_at_s, record, rows) if probed.measured_at_s else record
    figures = _Figures(record, rows, progress, pace, is_stopped=bool(probed and probed.measured_at_s))
    measurement = figures.filled()
    measurement.findings += findings_of_raw_files(record, figures.timeline, progress)
    if probed:
        probed.describe(measurement)
    if measurement.throughput is None and (parser := record.heard.better_parser):
        measurement.unmeasured["throughput"] = why = (
            f"No throughput was read. The log is for `parser: {parser}`."
        )
        measurement.findings.append(make_finding("no_throughput", why))
    if dropped := progress.own_metrics.fill(measurement):
        evidence = f"A trial keeps {MOST_OWN_METRICS} metrics. The first that was not kept is {dropped[0]}."
        measurement.findings.append(make_finding("too_many_metrics", evidence))
    measurement.explain_nulls("Not measured.")
    return measurement


class _Figures:
    def __init__(
        self, record: Record, rows: Rows, progress: JobReport, pace: SteadyRates, is_stopped: bool
    ) -> None:
        self._result, self._record, self._progress = record.described.model_copy(deep=True), record, progress
        self._no_gpu = None if record.gpus else record.why_no_gpu
        self._marks = placed_marks(progress, record.started_s, record.duration_s)
        self._to_target_s = [
            within(at_s, record.started_s, record.duration_s)
            for at_s in (progress.scores.clock_started_s, progress.scores.target_reached_s)
        ]
        self._pace, self._is_stopped = pace, is_stopped
        self._steady_s = [
            (
                within(start_s, record.started_s, record.duration_s),
                within(end_s, record.started_s, record.duration_s),
            )
            for start_s, end_s in self._pace.spans_s
        ]
        edges_s = [0.0, record.duration_s, *self._to_target_s, *(start_s for _, start_s in self._marks)]
        edges_s += [edge_s for span_s in self._steady_s for edge_s in span_s]
        self.timeline = Timeline.read(record, rows, edges_s)

    def filled(self) -> Measurement:
        self._result.duration_s = self._record.duration_s
        no_rest = "No cooldown after an earlier job came before this trial."
        self._set("cooldown_s", self._record.rest_s, no_rest)
        self._gpus()
        self._gpu_settings()
        self._host()
        self._work()
        self._throughput()
        self._target()
        steady_j = sum_if_all([self.timeline.gpu_j(*span_s) for span_s in self._steady_s])
        steady_s = sum(end_s - start_s for start_s, end_s in self._steady_s)
        fill_pace(self._result, self._pace, steady_j, steady_s, self._record.price_usd_per_hour)
        return self._result

    def _set(self, metric: str, value: float | None, why_null: str) -> None:
        setattr(self._result, metric, value)
        if value is None:
            self._result.unmeasured[metric] = why_null

    def _set_gpu(
        self, metric: str, value: float | None, why_null: str = "The GPU doesn't report it."
    ) -> None:
        self._set(metric, value, self._no_gpu or why_null)

    def _gpus(self) -> None:
        result, cards, energies = self._result, self._record.gpus, self.timeline.per_gpu
        by_uuid = {card.uuid: energy for card, energy in zip(self._record.meters, energies)}
        result.gpus = [
            GpuResult(
                uuid=card.uuid,
                gpu_index=card.index,
                name=card.name,
                shared=self._record.is_shared(card),
                energy_j=energy.at_edges_j[-1] if energy.at_edges_j else None,
                energy_method=energy.method,
                energy_integrated_j=energy.integrated_j,
                idle_power_w=card.idle.power_w if card.idle else None,
                start_temp_c=card.start_temp_c,
                temp_max_c=card.temp_max_c,
                util_mean_pct=card.util_mean_pct,
                clock_mean_mhz=card.clock_mean_mhz,
                memory_max_bytes=card.memory_max_bytes,
                corrected_ecc_errors=card.corrected_ecc_errors,
                uncorrected_ecc_errors=card.uncorrected_ecc_errors,
                xid_count=len(card.xids) if card.xids or card.reports_xids else None,
                xids=",".join(map(str, sorted(set(card.xids)))) or None,
                remapped_rows=card.remapped_rows,
                remap_pending=card.remap_pending,
                remap_failed=card.remap_failed,
                pcie_generation=card.link_under_load[0] if card.link_under_load else None,
                pcie_width=card.link_under_load[1] if card.link_under_load else None,
                pcie_max_generation=card.best_link[0] if card.best_link else None,
                pcie_max_width=card.best_link[1] if card.best_link else None,
            )
            for card, energy in ((card, by_uuid.get(card.uuid, GpuEnergy())) for card in cards)
        ]
        gpus, duration_s = result.gpus, self._record.duration_s
        meters = [gpu for gpu in gpus if gpu.uuid in by_uuid]
        no_energy = next((energy.why_null for energy in energies if energy.why_null), "")
        no_idle = "The GPU was not seen at rest before the job."
        energy_j = sum_if_all([gpu.energy_j for gpu in meters])
        idle_w = sum_if_all([gpu.idle_power_w for gpu in meters])
        if energy_j is not None:
            result.gpu_energy_method = (
                "mixed" if len({g.energy_method for g in meters}) > 1 else meters[0].energy_method
            )
        self._set_gpu("gpu_energy_j", energy_j, no_energy)
        self._set_gpu("gpu_power_mean_w", energy_j and energy_j / duration_s, no_energy)
        self._set_gpu("gpu_idle_power_w", idle_w, no_idle)
        self._set_gpu("gpu_energy_net_j", net_j(energy_j, idle_w, duration_s), no_energy or no_idle)
        integrated_j = sum_if_all([gpu.energy_integrated_j for gpu in meters])
        self._set_gpu(
            "gpu_energy_integrated_j", integrated_j, "Power readings are missing, or have a long gap."
        )
        disagreement_pct = _highest(energy.disagreement_pct for energy in energies)
        self._set_gpu(
            "energy_disagreement_pct", disagreement_pct, "It needs both a counter and power readings."
        )
        self._set_gpu("sample_gap_max_s", _highest(energy.longest_gap_s for energy in energies))
        self._set_gpu("gpu_temp_max_c", _highest(gpu.temp_max_c for gpu in gpus))
        self._set_gpu("gpu_memory_max_bytes", _highest(gpu.memory_max_bytes for gpu in gpus))
        self._set_gpu("gpu_throttled_s", _highest(card.throttled_s for card in cards))
        self._set_gpu("gpu_power_capped_s", _highest(card.power_capped_s for card in cards))
        utils_pct = [gpu.util_mean_pct for gpu in gpus if gpu.util_mean_pct is not None]
        self._set_gpu("gpu_util_mean_pct", fmean(utils_pct) if gpus and len(utils_pct) == len(gpus) else None)
        temps_c = [(card.start_temp_c, card.baseline.temp_c) for card in cards if card.baseline]
        excess_c = _highest(now - rest for now, rest in temps_c if now is not None and rest is not None)
        self._set_gpu(
            "start_temp_excess_c", excess_c, "No cooldown has learnt the GPU's idle temperature yet."
        )

    def _gpu_settings(self) -> None:
        # A GPU on another's sensor is also under that one's power limit.
        limits_w = [card.steady_setting("gpu_power_limit") for card in self._record.meters]
        clocks_mhz = {card.steady_setting("gpu_clocks") for card in self._record.gpus}
        if None not in limits_w:
            self._result.gpu_power_limit_w = min(map(float, filter(None, limits_w)), default=None)
        if None not in clocks_mhz and clocks_mhz:
            self._result.gpu_clocks_mhz = min(
                filter(None, clocks_mhz), key=lambda mhz: int(mhz.split(",")[1])
            )

    def _host(self) -> None:
        result, record = self._result, self._record
        for domain in DOMAINS:
            why = record.rapl_problems.get(domain, "RAPL's counter didn't move, or wasn't read to the end.")
            self._set(f"{domain}_energy_j", self.timeline.host_j(domain, 0.0, record.duration_s), why)
        total_s, other_pct = record.host_cpu_total_s or 0, None
        if record.job_cpu_s is not None and total_s >= _LEAST_CPU_TIME_S:
            other_pct = 100 * max((record.host_cpu_busy_s or 0) - record.job_cpu_s, 0) / total_s
        self._set(
            "other_cpu_pct", other_pct, "The CPU time of the host or the job is unreadable or too short."
        )
        peak_bytes = record.job_memory[-1].peak_bytes if record.job_memory else None
        self._set("memory_peak_bytes", peak_bytes, "No reading of the job's memory was recorded.")
        self._set("memory_growth_bytes_per_step", None, NEEDS_PROBE)
        price, intensity = record.price_usd_per_hour, record.grid_g_co2_per_kwh
        cost_usd = None if price is None else price * record.duration_s / 3600
        self._set("cost_usd", cost_usd, "The host's fleet entry has no price_usd_per_hour.")
        main_j = result.gpu_energy_j if record.gpus else result.cpu_energy_j
        if intensity is None or main_j is None:
            self._set("co2_g", None, "It needs grid_g_co2_per_kwh in the host's fleet entry, and an energy.")
        else:
            measured_j = sum(filter(None, (result.gpu_energy_j, result.cpu_energy_j, result.dram_energy_j)))
            result.co2_g = intensity * measured_j / _JOULES_PER_KWH
        self._set("system_energy_j", None, "benchfleet has no meter at the power supply.")

    def _work(self) -> None:
        result, progress = self._result, self._progress
        silent = "The job didn't report it."
        result.phases = phases_of(self._marks, self.timeline, result.gpu_idle_power_w)
        result.epochs = epochs_of(result.phases, progress)
        result.framework_version, result.converged = progress.framework_version, progress.scores.converged
        self._set("samples", progress.samples, RUNNING_TOTAL if progress.has_running_total else silent)
        self._set("accuracy", progress.scores.accuracy, silent)
        self._set(
            "loss",
            progress.scores.loss,
            "The last loss was not a number." if progress.scores.loss_diverged else silent,
        )
        work_j, samples = result.gpu_energy_j, progress.samples
        if progress.marks and samples:
            work_phase = progress.phases.work_phase
            work_j = sum_if_all([phase.gpu_energy_j for phase in result.phases if phase.phase == work_phase])
            samples = sum(mark.timed_samples for mark in progress.phases.work)
        # The job's own count of samples goes on past the last measured step.
        per_sample_j = work_j / samples if work_j and samples and not self._is_stopped else None
        self._set_gpu(
            "gpu_energy_per_sample_j", per_sample_j, "It needs both an energy and a count of samples."
        )

    def _throughput(self) -> None:
        """Sets it by the first method that has one: the probe's samples, the job's own figure, or tokens."""
        result, pace, record = self._result, self._pace, self._record
        reported = self._progress.throughput(record.duration_s)
        if self._is_stopped and reported and reported.method == "samples_over_time":
            reported = None
        methods = [
            (pace.samples_per_s, "probe", "samples/s"),
            *(
                [(reported.value, reported.method, reported.unit or record.throughput_unit)]
                if reported
                else []
            ),
            (
                pace.figures.get("tokens_per_s"),
                "probe" if pace.figures.get("tokens_per_step") else "reported_median",
                "tokens/s",
            ),
        ]
        value, method, unit = next(
            (method for method in methods if method[0] is not None), (None, None, None)
        )
        why_null = (
            self._progress.why_no_throughput if record.probe is None else pace.why_no("samples_per_step")
        )
        self._set("throughput", value, why_null)
        self._set(
            "throughput_outlier_ratio",
            reported.outlier_ratio if reported else None,
            "It needs three throughputs.",
        )
        if value is not None:
            result.throughput_method, result.throughput_unit = method, unit or "samples/s"  # type: ignore[assignment]

    def _target(self) -> None:
        scores, (start_s, end_s) = self._progress.scores, self._to_target_s
        is_timed = scores.target_reached_s is not None and not self._progress.phases.why_unplaced
        reached = scores.converged and is_timed and end_s > start_s
        why = {
            None: "The job has no target."
            if self._result.target_accuracy is None
            else "Accuracy on the training data doesn't show whether the target was reached.",
            False: "The target was not reached.",
            True: "The job's report of reaching its target has no usable time.",
        }[scores.converged]
        self._set("time_to_target_s", end_s - start_s if reached else None, why)
        to_target_j = self.timeline.gpu_j(start_s, end_s) if reached else None
        self._set_gpu("gpu_energy_to_target_j", to_target_j, "There is no GPU energy." if reached else why)


def _highest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
