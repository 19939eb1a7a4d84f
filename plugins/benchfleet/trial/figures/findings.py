"""The findings that are facts about a trial. Those that are a matter of degree come from expectations."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from traceback import extract_tb

from benchfleet.schema.measurement import Finding, Measurement, Verdict
from benchfleet.schema.metrics import METRICS
from benchfleet.schema.record import GpuRecord, ParseStats, Record
from benchfleet.trial.figures.job_report import RUNNING_TOTAL, JobReport
from benchfleet.trial.figures.reported_rates import RATE_KEYS
from benchfleet.trial.figures.timeline import Timeline

_HARMLESS_PAUSE_SHARE = 0.01
# A busy host can hold the supervisor up for a moment. That is harmless unless the job is short.
_BRIEF_PAUSE_S = 2.0
_HARMLESS_BRIEF_PAUSE_SHARE = 0.1

_SAY_WHOSE_WORK = (
    "Report from one rank for all, or state `work_of: rank` or `job` and print each line's `rank`."
)

FORMULA_FAILED = "formula_failed"
LOSS_DIVERGED = "loss_diverged"
FINDING_KINDS: dict[str, tuple[Verdict, str]] = {
    "stranger_on_gpu": ("suspect", "Reserve the host, or give the job GPUs that nobody else uses."),
    "gpu_processes_unknown": ("suspect", "Give a containerised worker the host's PIDs (`pid: host`)."),
    "gpu_unused": ("rejected", "Check that the framework and the driver match. A CPU job needs `gpus: 0`."),
    "gpu_idle": ("suspect", "Set `gpus` to the number that the job really uses."),
    "gpu_shared": ("suspect", "Give the job the whole board: turn MIG off, or ask for all of its GPUs."),
    "gpu_setting_changed": ("suspect", "Find what else on the host sets power limits or clocks."),
    "gpu_error": ("suspect", "Look the error up in the vendor's manual, and drain the host if it returns."),
    "gpu_unreadable": ("suspect", "Repair the GPU driver, or set `gpus: 0` for a CPU job."),
    "energy_counter_fault": (
        "suspect",
        "The energy is integrated power. Check whether the driver was reloaded.",
    ),
    "rapl_wrap_lost": ("trusted", "Check that max_energy_range_uj is readable, and what resets RAPL."),
    "sampler_failed": ("rejected", "Check the host's free disk, and the task's log."),
    "host_not_tuned": ("suspect", "Allow it in the host's fleet entry, and run `benchfleet doctor` there."),
    "starved": ("suspect", "Ask for more CPUs or memory: in Slurm's `options`, or the container's limits."),
    "tuning_lost": ("suspect", "Allow gpu_persistence, and find what else on the host changes settings."),
    "suspended": ("suspect", "Don't suspend a measurement, its job or its machine."),
    "exit_unseen": ("rejected", "Don't suspend a measurement. Run it again."),
    "background_ended": ("trusted", "Start what the job needs from its own command, or as a service."),
    "not_prepared": ("suspect", "Raise the host's restore_after_s, and clear a trial's whole run."),
    "phases_unplaced": ("suspect", "Add `monotonic_s` or `time` to the job's lines, and flush them."),
    "unreadable_report": ("trusted", "Correct what the job prints, or choose another parser."),
    "work_unreadable": ("suspect", "Correct what the job prints, or the parser's pattern."),
    "job_restarted": ("suspect", "Run one attempt of one model in a job, and start it with an empty log."),
    "several_ranks": ("suspect", _SAY_WHOSE_WORK),
    "running_total": ("suspect", "Report as `samples` only those since the report before."),
    "not_training_alone": (
        "suspect",
        "Report a `train` phase, show a progress bar for longer, or use the probe.",
    ),
    "batch_ramping": ("suspect", "Train at the full batch for longer, or turn the ramp off."),
    "no_throughput": ("trusted", "Give the job that parser, or `probe: true` for PyTorch, JAX or Keras."),
    "wrong_results": ("rejected", "Check the GPUs, their links and the library's version."),
    "target_doubtful": (
        "suspect",
        "Train from the start, and report held-out `accuracy` on the target's scale.",
    ),
    "training_accuracy": ("trusted", "Give the job validation data, with accuracy among its metrics."),
    LOSS_DIVERGED: (
        "rejected",
        "Check the learning rate and the last change, or set the job's `may_diverge`.",
    ),
    "mislabelled": ("suspect", "Make the job do as its label says, or correct the label."),
    "too_many_metrics": ("trusted", "Print fewer, or declare those that matter in the suite's `metrics`."),
    "steps_unseen": ("trusted", "Check the job's `mode`, and let its Python keep its PYTHONPATH."),
    "steps_paused": ("trusted", "Use longer epochs, or fewer checkpoints, if the whole run's speed matters."),
    "pauses_counted": ("trusted", "Evaluate or save less often, if the speed of training alone matters."),
    "steps_drifted": ("trusted", "Look at the steps on the trial's page. Rates are the mean of them all."),
    "several_models": ("trusted", "Give each model a job of its own."),
    "recompiling": ("trusted", "Keep shapes the same, or compile for dynamic ones."),
    "memory_leak": ("trusted", "Look for what each step keeps, such as a list of tensors or their graphs."),
    "exit_forced": ("trusted", "Check what the job was writing, and stop its threads in a `finally` block."),
    "steps_imprecise": ("trusted", "Raise stop_within_pct, or let the job take more steps."),
    "slow_rank": ("trusted", "Look at that rank's GPU, its loader, and its share of the work."),
    "inspection_failed": ("trusted", "State flops_per_step. The step times stand."),
    "output_cut": ("trusted", "Raise output_limit_mb, or free some disk."),
    "files_not_kept": ("trusted", "Check the job's `keep`, or raise keep_limit_mb."),
    "node_missing": ("suspect", "Check that node's disk, and whether someone else collects from it."),
    "several_nodes": ("suspect", _SAY_WHOSE_WORK),
    "nodes_disagree": ("suspect", _SAY_WHOSE_WORK),
    "after_failed": ("trusted", "Read hooks.log. The next trial may meet what this one left."),
    FORMULA_FAILED: ("rejected", "Report it. With a version that corrects it, `rebuild` or import again."),
}
"""Each code's verdict and remedy."""
# Leaving out this share of the throughputs moves the median by at most one percentile.
_HARMLESS_LOST_SHARE = 0.02


def make_finding(code: str, evidence: str, only_informs: bool = False) -> Finding:
    """Returns a finding with the remedy of its code in FINDING_KINDS, and its verdict or else `trusted`."""
    verdict, remedy = FINDING_KINDS[code]
    return Finding(
        code=code, verdict="trusted" if only_informs else verdict, evidence=evidence, remedy=remedy
    )


def without_figures(trial: Measurement, error: Exception) -> Measurement:
    """Returns the trial with NULL figures, and a finding that blames this error on benchfleet's formulas."""
    blank = trial.model_copy(update=dict.fromkeys([*METRICS, "converged"]), deep=True)
    blank.phases, blank.epochs, blank.gpus = [], [], []
    blank.metrics, blank.unmeasured = dict.fromkeys(trial.metrics), {}
    blank.findings.append(make_finding(FORMULA_FAILED, _formula_evidence(error)))
    blank.explain_nulls("A formula of benchfleet's own failed.")
    return blank


def unseen_exit(record: Record) -> Finding | None:
    """Returns a finding if the job's exit was noticed too late. Every figure depends on that time."""
    if record.exit_late_s <= _HARMLESS_PAUSE_SHARE * record.duration_s:
        return None
    span = f"{max(record.duration_s - record.exit_late_s, 0):.1f} to {record.duration_s:.1f} s"
    return make_finding("exit_unseen", f"The job ended while benchfleet was suspended, after {span}.")


def findings_of_raw_files(
    record: Record, timeline: Timeline, report: JobReport, uses_rates: bool
) -> Iterator[Finding]:
    """Yields the findings that follow from the raw files. The record already has the host's own."""
    for card in record.gpus:
        for code, evidence in (*_process_findings(card, record), *_hardware_findings(card, record)):
            yield make_finding(code, f"GPU {card.index} {evidence}")
    for card in record.meters:
        if fault := timeline.per_gpu[card.uuid].counter_fault:
            yield make_finding("energy_counter_fault", f"GPU {card.index} has a fault: {fault}")
    brief_pause_s = min(_BRIEF_PAUSE_S, _HARMLESS_BRIEF_PAUSE_SHARE * record.duration_s)
    if record.paused_s > max(brief_pause_s, _HARMLESS_PAUSE_SHARE * record.duration_s):
        yield make_finding("suspended", f"For {record.paused_s:.1f} s, no sensor and no output was read.")
    if record.job_was_stopped:
        yield make_finding(
            "suspended", "A signal stopped the job for a while, and that time counts as its own."
        )
    if why := report.phases.why_unplaced:
        yield make_finding("phases_unplaced", why)
    for doubt in findings_of_report(report, record.heard, record.duration_s, uses_rates):
        yield make_finding(*doubt)


def findings_of_report(
    report: JobReport, heard: ParseStats, duration_s: float | None, uses_rates: bool = True
) -> Iterator[tuple[str, str]]:
    """Yields the code and evidence of each finding about what a measured or imported job printed.

    Without `uses_rates`, the trial's throughput is the probe's, so the job's own can't distort it.
    """
    scores, throughput = report.scores, report.throughput(duration_s)
    if report.error:
        yield FORMULA_FAILED, _formula_evidence(report.error)
    if count := heard.unreadable_lines:
        evidence = f"{count:,} reports were not read whole. The first: {heard.first_unreadable}"
        yield "unreadable_report", evidence
    if lines := [lost.first for key, lost in heard.lost.items() if _may_be_biased(key, lost.count, report)]:
        evidence = f"A figure rests on the reports that could be read. This one couldn't: {lines[0]}"
        yield "work_unreadable", evidence
    if report.fault:
        yield "wrong_results", report.fault
    if report.restart:
        yield "job_restarted", report.restart
    if doubt := report.reporters.doubt(report.restart is not None, heard.is_free_form, uses_rates):
        yield "several_ranks", doubt
    if report.has_running_total:
        yield "running_total", RUNNING_TOTAL
    if uses_rates and throughput and throughput.caveat:
        yield "not_training_alone", throughput.caveat
    if report.unfinished_ramp:
        yield "batch_ramping", report.unfinished_ramp
    if scores.converged and report.resumed_at_epoch:
        yield "target_doubtful", f"The job began at epoch {report.resumed_at_epoch}, as if it had resumed."
    if scores.may_have_reached_on_training_data:
        evidence = "The accuracy that met the target was printed in training, not in evaluation."
        yield "target_doubtful", evidence
    if scores.reached_against_validation:
        yield "target_doubtful", "Validation missed the target. What met it may be on the training data."
    if scores.converged and scores.has_other_scale:
        yield (
            "target_doubtful",
            f"The target is below 1, but the accuracy of {scores.accuracy:g} is no fraction.",
        )
    if scores.is_training_accuracy:
        yield "training_accuracy", "The job reported no accuracy that is known to be on held-out data."


def _process_findings(card: GpuRecord, record: Record) -> Iterator[tuple[str, str]]:
    strangers, unknown = card.pids.get("stranger"), card.pids.get("unknown")
    if strangers:
        yield "stranger_on_gpu", f"also ran process {_listed(strangers)}, which is not the job's."
    # In a pod, a card that was idle when the job started can only have worked for the job.
    if not (record.is_in_a_pod and card.began_unused):
        yield from (("gpu_processes_unknown", evidence) for evidence in _unexplained_use(card))
    was_opened = bool(card.pids.get("job") or unknown or card.unaccounted)
    unseen = card.util_max_pct is None and card.lists_processes and not was_opened
    if record.described.exit_code == 0 and (card.util_max_pct == 0 or unseen):
        code = "gpu_unused" if record.asked_for_gpus and not was_opened else "gpu_idle"
        yield code, "was never seen to work" + ("." if was_opened else ", and had no process of the job.")


def _unexplained_use(card: GpuRecord) -> Iterator[str]:
    if unknown := card.pids.get("unknown"):
        yield f"ran process {_listed(unknown)}, which this worker can't see."
    if not card.lists_processes and not card.lost:
        yield "doesn't list its processes."
    elif card.unaccounted:
        yield card.unaccounted
    elif card.util_max_pct and not any(card.pids.values()):
        yield "was seen to work, and never listed a process."


def _hardware_findings(card: GpuRecord, record: Record) -> Iterator[tuple[str, str]]:
    if card.has_mig_slices:
        yield "gpu_shared", "is split into MIG slices, and its readings are of the whole card."
    elif record.is_shared(card):
        yield "gpu_shared", "shares its board, and the board's one power sensor, with a GPU outside the job."
    for name, before in card.start_settings.items():
        if (after := card.end_settings.get(name, before)) != before:
            yield "gpu_setting_changed", f"began with {name} at {before}, and ended with {after}."
    if card.uncorrected_ecc_errors:
        yield "gpu_error", f"had {card.uncorrected_ecc_errors:.0f} uncorrected ECC errors."
    if card.xids:
        yield "gpu_error", f"reported Xid {_listed(sorted(set(card.xids)))}."


def _may_be_biased(key: str, lost_count: int, report: JobReport) -> bool:
    """Whether the trial has a figure that the lost values of this key could have changed."""
    counted, scores = report.counted_throughputs.count, report.scores
    has_work = bool(report.marks or report.samples or counted)
    has_score = scores.accuracy is not None or scores.converged is not None
    if key == "throughput":
        return counted > 0 and not report.has_final and lost_count > _HARMLESS_LOST_SHARE * counted
    if key in ("accuracy", "clock", "converged"):
        return has_score
    if key in RATE_KEYS:
        return key == "tokens" and report.rates.counts_tokens
    if key in ("loss", "epoch", "step", "framework_version", "monotonic_s", "time", "metrics"):
        return False
    return has_work or (key == "unknown" and has_score)


def _formula_evidence(error: Exception) -> str:
    frame = extract_tb(error.__traceback__)[-1]
    place = f"{Path(frame.filename).name}, line {frame.lineno}"
    return f"A formula of benchfleet's own failed in {place}: {type(error).__name__}: {str(error)[:200]}"


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers[:10]))
