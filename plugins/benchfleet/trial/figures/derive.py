"""A trial's measurement from its raw files. Each figure is set, or gets the reason why it is NULL."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean

from benchfleet.errors import BenchfleetError
from benchfleet.schema.corrections import corrections_after_deriving
from benchfleet.schema.measurement import GpuResult, Measurement, ThroughputMethod
from benchfleet.schema.metrics import MOST_OWN_METRICS
from benchfleet.schema.raw_format import GPU_SAMPLES
from benchfleet.schema.record import GpuRecord, Record
from benchfleet.trial.figures import findings
from benchfleet.trial.figures.early_losses import loss_curve, probed_record, set_learning
from benchfleet.trial.figures.energy import GpuEnergy
from benchfleet.trial.figures.job_report import NOT_REPORTED, RUNNING_TOTAL, JobReport
from benchfleet.trial.figures.probed_steps import ProbedSteps
from benchfleet.trial.figures.reported_rates import Throughput
from benchfleet.trial.figures.speedups import correct_precision, speedups_of
from benchfleet.trial.figures.steady_rates import NEEDS_PROBE, SteadyRates, best_rates, set_step_figures
from benchfleet.trial.figures.timeline import Rows, Span, Timeline, net_j, sum_if_all
from benchfleet.trial.sensors.rapl import DOMAINS

_JOULES_PER_KWH = 3.6e6
_LEAST_CPU_TIME_S = 1.0
_DIVERGED = "The job's last loss was not a finite number."


def derive(record: Record, rows: Rows, report: JobReport) -> Measurement:
    """Returns a trial's measurement. If a formula fails, it has no figures, and a finding that says so.

    It reads nothing but its arguments, so the host and a later `rebuild` get the same answer.
    """
    try:
        return derive_or_raise(record, rows, report)
    except (BenchfleetError, OSError):  # These come from reading the samples.
        raise
    except Exception as error:
        return findings.without_figures(record.described, error)


def derive_or_raise(record: Record, rows: Rows, report: JobReport) -> Measurement:
    """Returns what `derive` does, but raises a formula's error."""
    if report.error:
        raise report.error
    trial = record.described.model_copy(deep=True)
    if unseen_exit := findings.unseen_exit(record):
        trial.findings.append(unseen_exit)
        trial.explain_nulls("When the job ended is not known.")
        return trial

    rates, probed = report.rates.steady_rates(trial.gpu_count, report.phases), None
    if record.probe is not None:
        probed = ProbedSteps(report.ranks, record)
        rates = best_rates(record.probe, probed_rates := probed.steady_rates(), rates)
        trial.speedups = speedups_of(report.ranks, record.probe.get("apply", ()), trial.status != "succeeded")
        correct_precision(trial, rates, probed_rates.precision)
        trial.stopped_when_measured = probed.measured_at_s is not None
        record = _cut_short(record, rows, probed.measured_at_s) if probed.measured_at_s else record
    steady_spans_s = [(record.job_time_s(start), record.job_time_s(end)) for start, end in rates.spans_s]
    scores = report.scores
    target_span_s = record.job_time_s(scores.clock_started_s), record.job_time_s(scores.target_reached_s)
    unphased_s = report.unphased_span_s or (None, None)
    unphased_span_s = record.job_time_s(unphased_s[0]), record.job_time_s(unphased_s[1])
    timeline = Timeline(record, rows, report, [*steady_spans_s, target_span_s, unphased_span_s])

    trial.duration_s = record.duration_s
    _set_gpu_figures(trial, record, timeline)
    _set_gpu_settings(trial, record)
    _set_host_figures(trial, record, timeline)
    _set_reported_work(trial, report, timeline, unphased_span_s)
    _set_loss(trial, record, report, probed)
    _set_target(trial, report, timeline, target_span_s)
    steady_j = sum_if_all([timeline.gpu_j(*span_s) for span_s in steady_spans_s])
    steady_s = sum(end_s - start_s for start_s, end_s in steady_spans_s)
    set_step_figures(trial, rates, steady_j, steady_s, record.price_usd_per_hour)
    _set_throughput(trial, record, report, rates)

    uses_rates = trial.throughput_method not in ("probe", None)
    trial.findings += findings.findings_of_raw_files(record, timeline, report, uses_rates)
    if report.unphased_span_s and not rates.samples_per_s:
        trial.corrections = corrections_after_deriving(trial.corrections, {"unphased_rate"})
    if probed:
        probed.describe(trial)
    if trial.throughput is None and record.heard.better_parser:
        trial.findings.append(findings.make_finding("no_throughput", trial.unmeasured["throughput"]))
    if dropped := report.own_metrics.fill(trial):
        evidence = f"A trial keeps {MOST_OWN_METRICS} metrics. The first that was not kept is {dropped[0]}."
        trial.findings.append(findings.make_finding("too_many_metrics", evidence))
    trial.explain_nulls("Not measured.")
    return trial


def _cut_short(record: Record, rows: Rows, at_s: float) -> Record:
    """Returns the record up to the probe's last measured step, which profiling and counting FLOPs follow."""
    duration_s = record.job_time_s(at_s) or record.duration_s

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


def _set_gpu_figures(trial: Measurement, record: Record, timeline: Timeline) -> None:
    def put(metric: str, value: float | None, why_null: str = "The GPU doesn't report it.") -> None:
        trial.set_metric(metric, value, why_null if record.gpus else record.why_no_gpu)

    cards, energies, duration_s = record.gpus, timeline.per_gpu.values(), record.duration_s
    trial.gpus = [_gpu_row(card, record, timeline.per_gpu.get(card.uuid, GpuEnergy())) for card in cards]
    meters = [gpu for gpu in trial.gpus if gpu.uuid in timeline.per_gpu]
    no_energy = next((energy.why_null for energy in energies if energy.why_null), "")
    no_idle = "The GPU was not seen at rest before the job."
    energy_j = sum_if_all([gpu.energy_j for gpu in meters])
    idle_w = sum_if_all([gpu.idle_power_w for gpu in meters])
    if energy_j is not None:
        methods = {gpu.energy_method for gpu in meters}
        trial.gpu_energy_method = methods.pop() if len(methods) == 1 else "mixed"
    put("gpu_energy_j", energy_j, no_energy)
    put("gpu_power_mean_w", energy_j and energy_j / duration_s, no_energy)
    put("gpu_idle_power_w", idle_w, no_idle)
    put("gpu_energy_net_j", net_j(energy_j, idle_w, duration_s), no_energy or no_idle)
    integrated_j = sum_if_all([gpu.energy_integrated_j for gpu in meters])
    put("gpu_energy_integrated_j", integrated_j, "Power readings are missing, or have a long gap.")
    disagreement_pct = _highest(energy.disagreement_pct for energy in energies)
    put("energy_disagreement_pct", disagreement_pct, "It needs both a counter and power readings.")
    put("sample_gap_max_s", _highest(energy.longest_gap_s for energy in energies))
    put("gpu_temp_max_c", _highest(card.temp_max_c for card in cards))
    put("gpu_memory_max_bytes", _highest(card.memory_max_bytes for card in cards))
    put("gpu_throttled_s", _highest(card.throttled_s for card in cards))
    put("gpu_power_capped_s", _highest(card.power_capped_s for card in cards))
    utils_pct = [card.util_mean_pct for card in cards if card.util_mean_pct is not None]
    put("gpu_util_mean_pct", fmean(utils_pct) if cards and len(utils_pct) == len(cards) else None)
    temps_c = [(card.start_temp_c, card.baseline.temp_c) for card in cards if card.baseline]
    excess_c = _highest(start - idle for start, idle in temps_c if start is not None and idle is not None)
    put("start_temp_excess_c", excess_c, "No cooldown has learnt the GPU's idle temperature yet.")


def _gpu_row(card: GpuRecord, record: Record, energy: GpuEnergy) -> GpuResult:
    """Returns a card's row of `trial_gpus`. The fields that its record has too are copied by name."""
    link, best_link = card.link_under_load or (None, None), card.best_link or (None, None)
    return GpuResult(
        **{name: value for name, value in card if name in GpuResult.model_fields and name != "xids"},
        gpu_index=card.index,
        shared=record.is_shared(card),
        energy_j=energy.at_edges_j[-1] if energy.at_edges_j else None,
        energy_method=energy.method,
        energy_integrated_j=energy.integrated_j,
        idle_power_w=card.idle.power_w if card.idle else None,
        xid_count=len(card.xids) if card.xids or card.reports_xids else None,
        xids=",".join(map(str, sorted(set(card.xids)))) or None,
        pcie_generation=link[0],
        pcie_width=link[1],
        pcie_max_generation=best_link[0],
        pcie_max_width=best_link[1],
    )


def _set_gpu_settings(trial: Measurement, record: Record) -> None:
    # A GPU on another's sensor is also under that one's power limit.
    limits_w = [card.steady_setting("gpu_power_limit") for card in record.meters]
    clocks_mhz = {card.steady_setting("gpu_clocks") for card in record.gpus}
    if None not in limits_w:
        trial.gpu_power_limit_w = min(map(float, filter(None, limits_w)), default=None)
    if None not in clocks_mhz and clocks_mhz:
        trial.gpu_clocks_mhz = slowest_clocks(filter(None, clocks_mhz))


def slowest_clocks(clocks_mhz: Iterable[str]) -> str | None:
    """Returns the one of these `memory,graphics` settings with the lowest graphics clock."""
    return min(clocks_mhz, key=lambda mhz: int(mhz.split(",")[1]), default=None)


def _set_host_figures(trial: Measurement, record: Record, timeline: Timeline) -> None:
    put = trial.set_metric
    put("cooldown_s", record.rest_s, "No cooldown after an earlier job came before this trial.")
    for domain in DOMAINS:
        why = record.rapl_problems.get(domain, "RAPL's counter didn't move, or wasn't read to the end.")
        put(f"{domain}_energy_j", timeline.host_j(domain, 0.0, record.duration_s), why)
    total_s, other_pct = record.host_cpu_total_s or 0, None
    if record.job_cpu_s is not None and total_s >= _LEAST_CPU_TIME_S:
        other_pct = 100 * max((record.host_cpu_busy_s or 0) - record.job_cpu_s, 0) / total_s
    put("other_cpu_pct", other_pct, "The CPU time of the host or the job is unreadable or too short.")
    peak_bytes = record.job_memory[-1].peak_bytes if record.job_memory else None
    put("memory_peak_bytes", peak_bytes, "No reading of the job's memory was recorded.")
    put("memory_growth_bytes_per_step", None, NEEDS_PROBE)
    price, intensity, co2_g = record.price_usd_per_hour, record.grid_g_co2_per_kwh, None
    cost_usd = None if price is None else price * record.duration_s / 3600
    put("cost_usd", cost_usd, "The host's fleet entry has no price_usd_per_hour.")
    if intensity is not None and (trial.gpu_energy_j if record.gpus else trial.cpu_energy_j) is not None:
        measured_j = sum(filter(None, (trial.gpu_energy_j, trial.cpu_energy_j, trial.dram_energy_j)))
        co2_g = intensity * measured_j / _JOULES_PER_KWH
    put("co2_g", co2_g, "It needs grid_g_co2_per_kwh in the host's fleet entry, and an energy.")
    put("system_energy_j", None, "benchfleet has no meter at the power supply.")


def _set_loss(trial: Measurement, record: Record, report: JobReport, probed: ProbedSteps | None) -> None:
    """Sets the loss to the job's own, or else the probe's. Either can show that it diverged."""
    trial.learning_record = probed_record(report.ranks) or report.early_losses.record()
    trial.loss_curve = loss_curve(report.ranks)
    set_learning(trial, report.early_losses.count)
    losses = [loss for loss in (report.scores.loss, probed.last_loss if probed else None) if loss is not None]
    if report.scores.loss_diverged or not all(map(math.isfinite, losses)):
        trial.set_metric("loss", None, _DIVERGED)
        trial.findings.append(findings.make_finding(findings.LOSS_DIVERGED, _DIVERGED, record.may_diverge))
    else:
        trial.set_metric("loss", next(iter(losses), None), NOT_REPORTED)


def _set_reported_work(trial: Measurement, report: JobReport, timeline: Timeline, unphased_s: Span) -> None:
    scores, put = report.scores, trial.set_metric
    trial.phases = timeline.phases(trial.gpu_idle_power_w)
    trial.epochs = timeline.epochs(trial.phases)
    trial.framework_version, trial.converged = report.framework_version, scores.converged
    put("samples", report.samples, RUNNING_TOTAL if report.has_running_total else NOT_REPORTED)
    put("accuracy", scores.accuracy, NOT_REPORTED)
    work_j, samples = trial.gpu_energy_j, report.samples
    if report.marks and samples:
        work_phase = report.phases.work_phase
        work_j = sum_if_all([phase.gpu_energy_j for phase in trial.phases if phase.phase == work_phase])
        samples = sum(mark.timed_samples for mark in report.phases.work)
    elif report.unphased_span_s:
        work_j, samples = timeline.gpu_j(*unphased_s), report.unphased.timed
    # In a trial that the probe stopped, the job's own count of samples goes on past the last measured step.
    per_sample_j = work_j / samples if work_j and samples and not trial.stopped_when_measured else None
    why = _why_no_gpu(trial) or "It needs both an energy and a count of samples."
    put("gpu_energy_per_sample_j", per_sample_j, why)


def _set_target(trial: Measurement, report: JobReport, timeline: Timeline, span_s: Span) -> None:
    start_s, end_s = span_s
    is_timed = report.scores.target_reached_s is not None and not report.phases.why_unplaced
    is_reached = trial.converged and is_timed and end_s > start_s
    if trial.converged:
        why = "The job's report of reaching its target has no usable time."
    elif trial.converged is False:
        why = "The target was not reached."
    elif trial.target_accuracy is None:
        why = "The job has no target."
    else:
        why = "Accuracy on the training data doesn't show whether the target was reached."
    trial.set_metric("time_to_target_s", end_s - start_s if is_reached else None, why)
    why = _why_no_gpu(trial) or ("There is no GPU energy." if is_reached else why)
    trial.set_metric("gpu_energy_to_target_j", timeline.gpu_j(start_s, end_s) if is_reached else None, why)


def _set_throughput(trial: Measurement, record: Record, report: JobReport, rates: SteadyRates) -> None:
    """Sets the throughput by the first of these methods that gives one.

    First come the samples of a step, as stated or else as probed, at the probe's steps a second. Then comes
    the throughput that the job reported, and last its tokens a second.
    """
    reported = report.throughput(record.duration_s)
    if trial.stopped_when_measured and reported and reported.method == "samples_over_time":
        reported = None
    samples_per_s, tokens_per_s = rates.samples_per_s, trial.tokens_per_s
    tokens_method: ThroughputMethod = "probe" if trial.tokens_per_step else "reported_median"
    methods = (
        Throughput(samples_per_s, "probe", "samples/s") if samples_per_s else None,
        replace(reported, unit=reported.unit or record.throughput_unit or "samples/s") if reported else None,
        Throughput(tokens_per_s, tokens_method, "tokens/s") if tokens_per_s else None,
    )
    if best := next(filter(None, methods), None):
        trial.throughput, trial.throughput_method, trial.throughput_unit = best.value, best.method, best.unit
    elif parser := record.heard.better_parser:
        trial.set_metric("throughput", None, f"No throughput was read. The log is for `parser: {parser}`.")
    else:
        why = report.why_no_throughput if record.probe is None else rates.why_no("samples_per_step")
        trial.set_metric("throughput", None, why)
    outlier_ratio = reported.outlier_ratio if reported else None
    trial.set_metric("throughput_outlier_ratio", outlier_ratio, "It needs three throughputs.")


def _why_no_gpu(trial: Measurement) -> str | None:
    return None if trial.gpus else trial.unmeasured["gpu_energy_j"]


def _highest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
