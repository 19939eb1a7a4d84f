"""Findings about what a job printed, for measured and imported trials alike."""

from __future__ import annotations

from collections.abc import Iterator

from benchfleet.schema.record import ParseStats
from benchfleet.trial.figures.progress import RUNNING_TOTAL, JobReport
from benchfleet.trial.figures.reported_rates import RATE_KEYS

# Leaving out this share of the throughputs moves the median by at most one percentile.
_HARMLESS_LOST_SHARE = 0.02


def findings_of_report(
    progress: JobReport, heard: ParseStats, duration_s: float | None
) -> Iterator[tuple[str, str]]:
    """Each finding's code and evidence."""
    scores, throughput = progress.scores, progress.throughput(duration_s)
    if count := heard.unreadable_lines:
        yield (
            "unreadable_report",
            f"{count:,} reports were not read whole. The first: {heard.first_unreadable}",
        )
    if line := next(
        (lost.first for key, lost in heard.lost.items() if _biases(key, lost.count, progress)), None
    ):
        yield (
            "work_unreadable",
            f"A figure rests on the reports that could be read. This one couldn't: {line}",
        )
    if progress.fault:
        yield "wrong_results", progress.fault
    if evidence := progress.restart:
        yield "job_restarted", evidence
    if evidence := progress.shared_counting:
        yield "several_ranks", evidence
    if progress.has_running_total:
        yield "running_total", RUNNING_TOTAL
    if throughput and throughput.caveat:
        yield "not_training_alone", throughput.caveat
    if progress.unfinished_ramp:
        yield "batch_ramping", progress.unfinished_ramp
    if scores.converged and progress.resumed_at_epoch:
        yield "target_doubtful", f"The job began at epoch {progress.resumed_at_epoch}, as if it had resumed."
    if scores.may_have_reached_on_training_data:
        yield (
            "target_doubtful",
            "The accuracy that met the target was printed in training, not in evaluation.",
        )
    if scores.reached_against_validation:
        yield "target_doubtful", "Validation missed the target. What met it may be on the training data."
    if scores.is_training_accuracy:
        yield "training_accuracy", "The job reported no accuracy that is known to be on held-out data."
    if scores.loss_diverged:
        yield "loss_diverged", "The job's last loss was not a finite number."


def _biases(key: str, lost_count: int, progress: JobReport) -> bool:
    """Whether the trial has a figure that the lost values of this key could have changed."""
    counted, scores = progress.counted_throughputs.count, progress.scores
    has_work = bool(progress.marks or progress.samples or counted)
    has_score = scores.accuracy is not None or scores.converged is not None
    if key == "throughput":
        return counted > 0 and not progress.has_final and lost_count > _HARMLESS_LOST_SHARE * counted
    if key in ("accuracy", "clock", "converged"):
        return has_score
    if key in RATE_KEYS:
        return key == "tokens" and progress.rates.counts_tokens
    if key in ("loss", "epoch", "step", "framework_version", "monotonic_s", "time", "metrics"):
        return False
    return has_work or (key == "unknown" and has_score)
