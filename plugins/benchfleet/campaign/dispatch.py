"""Queueing one lane's trials. Only a few are queued ahead, so that the rest of the plan can still change."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, Protocol

from benchfleet.backends.base import HOST_UNAVAILABLE, INTERRUPTIONS
from benchfleet.campaign.experiments.deciding import next_positions
from benchfleet.campaign.experiments.readings import experiment_of, reading_of
from benchfleet.schema.measurement import Finding, Measurement, verdict_of
from benchfleet.schema.metrics import PER_STEP_METRICS, value_in_summary
from benchfleet.schema.outcome import HostProgress, Stop
from benchfleet.stats.nights import is_usable
from benchfleet.stats.sequential.stopping import decide
from benchfleet.suite.campaign import Campaign, Trial
from benchfleet.suite.job import UntilPrecise

QUEUED_AT_ONCE = 2


class TrialQueue(Protocol):
    """Where a lane's trials wait and run. In Airflow, that is its trial DAG."""

    def add(self, trial: Trial) -> None:
        """Queues a trial, unless it is already there."""

    def has_ended(self, trial: Trial) -> bool:
        """Returns whether a queued trial has ended, well or badly."""

    def summary(self, trial: Trial) -> dict[str, Any] | None:
        """Returns the summary of a trial's measurement, if it has one, even from an earlier run."""

    def validated(self, trials: Sequence[Trial]) -> list[Measurement]:
        """Returns ended trials' measurements with the expectations' findings. It takes seconds."""


def advance(campaign: Campaign, lane: str, progress: HostProgress, queue: TrialQueue, now: datetime) -> None:
    """Notes the trials that have ended, and queues the next. The lane is done when none is waited for."""
    host = campaign.lanes[lane].host
    while True:
        while (trial := awaited_trial(campaign, lane, progress)) and queue.has_ended(trial):
            progress.waiting_for.pop(0)
            evidence = _evidence_by_code(trial, queue)
            if evidence.keys() & INTERRUPTIONS and trial.rerun < trial.entry.reruns:
                progress.reruns[trial.position] = trial.rerun + 1
                queue.add(replace(trial, rerun=trial.rerun + 1))
                progress.waiting_for.append(trial.position)
                continue
            _record_result(trial, progress, queue)
            # The lane's other trials would each wait for the host, and fail the same way.
            if trial.node is None:
                progress.ended_early = progress.ended_early or evidence.get(HOST_UNAVAILABLE)
        if progress.next_position < len(campaign.lanes[lane]):
            progress.ended_early = progress.ended_early or campaign.why_closed(host, now)
        queue_next = _queue_experiments_next if campaign.experiment else _queue_next_in_order
        if progress.ended_early or not queue_next(campaign, lane, progress, queue):
            return


def awaited_trial(campaign: Campaign, lane: str, progress: HostProgress) -> Trial | None:
    """Returns the queued trial that ends next, or None if none is queued."""
    return next(queued_trials(campaign, lane, progress), None)


def queued_trials(campaign: Campaign, lane: str, progress: HostProgress) -> Iterator[Trial]:
    """Yields the trials that a lane's dispatch waits for, in their order."""
    for position in progress.waiting_for:
        yield replace(campaign.trial(lane, position), rerun=progress.reruns.get(position, 0))


def needed_trials(
    campaign: Campaign, lane: str, progress: HostProgress, start: int = 0, stop: int | None = None
) -> Iterator[Trial]:
    """Yields a lane's trials but those that a stopping rule spared, or those that an experiment chose."""
    chosen = (at for at in progress.chosen if start <= at and (stop is None or at < stop))
    trials = (campaign.trial(lane, at) for at in chosen)
    for trial in trials if campaign.experiment else campaign.trials(lane, start, stop):
        if trial.repetition <= progress.last_repetition.get(trial.case.id, trial.repetition):
            yield replace(trial, rerun=progress.reruns.get(trial.position, 0))


def _queue_next_in_order(campaign: Campaign, lane: str, progress: HostProgress, queue: TrialQueue) -> bool:
    """Fills the queue with the next planned trials, and returns whether it added any."""
    added = False
    for trial in needed_trials(campaign, lane, progress, progress.next_position):
        if len(progress.waiting_for) >= QUEUED_AT_ONCE:
            return added
        added |= _queue_unless_measured(trial, progress, queue)
    progress.next_position = len(campaign.lanes[lane])
    return added


def _queue_experiments_next(campaign: Campaign, lane: str, progress: HostProgress, queue: TrialQueue) -> bool:
    """Queues the trials that an experiment chooses from all before, and returns whether it added any.

    Resuming an experiment replays its choices.
    """
    added = False
    while not progress.waiting_for:
        if positions := next_positions(campaign, progress.readings):
            for position in positions:
                added |= _queue_unless_measured(campaign.trial(lane, position), progress, queue)
        elif progress.validated < len(progress.readings):
            # It may only seem to have an answer: the expectations can still take trials away.
            judged = queue.validated(list(needed_trials(campaign, lane, progress)))
            progress.readings = [
                reading_of(experiment_of(campaign), position, trial.model_dump(mode="json"))
                for position, trial in zip(progress.chosen, judged, strict=True)
            ]
            progress.validated = len(judged)
        else:
            break
    return added


def _queue_unless_measured(trial: Trial, progress: HostProgress, queue: TrialQueue) -> bool:
    """Queues a trial and returns True, unless an earlier run of the campaign has measured it."""
    progress.next_position = max(progress.next_position, trial.position + 1)
    earlier = queue.summary(trial) if trial.campaign.resumption else None
    if earlier and earlier["status"] != "cancelled":
        _record_result(trial, progress, queue)
        return False
    queue.add(trial)
    progress.waiting_for.append(trial.position)
    return True


def _evidence_by_code(trial: Trial, queue: TrialQueue) -> dict[str, str]:
    findings = (queue.summary(trial) or {}).get("findings", []) if trial.entry.is_remote else []
    return {finding["code"]: finding["evidence"] for finding in findings}


def _record_result(trial: Trial, progress: HostProgress, queue: TrialQueue) -> None:
    """Notes an ended trial's figures for its experiment or stopping rule, and applies that rule."""
    if experiment := trial.campaign.experiment:
        progress.readings.append(reading_of(experiment, trial.position, queue.summary(trial)))
    rule, case_id = trial.campaign.suite.repetitions, trial.case.id
    if not isinstance(rule, UntilPrecise) or case_id in progress.stops or trial.set_aside:
        return
    summary = queue.summary(trial) or {}
    # Only the host's findings are known yet. The outcome says so if the expectations then disagree.
    verdict = verdict_of(Finding(**finding) for finding in summary.get("findings", []))
    is_clean = is_usable(summary.get("status", "cancelled"), verdict)
    values = progress.values.setdefault(case_id, [])
    metric = rule.metric
    if summary.get("stopped_when_measured"):
        metric = PER_STEP_METRICS.get(metric, metric)
    values.append(value_in_summary(summary, metric) if is_clean else None)
    usable = [value for value in values if value is not None]
    decision = decide(usable, rule.min, rule.max, rule.precision_pct, attempts=len(values))
    if decision.stop:
        reached = "unknown" if decision.precision_pct is None else f"±{decision.precision_pct:.2g}%"
        reason = f"{decision.reason}: {metric} is {reached}, and the target is ±{rule.precision_pct:g}%."
        progress.stops[case_id] = Stop(
            case_id=case_id, host=trial.host, repetitions=len(values), reason=reason
        )
        queued = (trial.campaign.trial(trial.lane, position) for position in progress.waiting_for)
        progress.last_repetition[case_id] = max(
            t.repetition for t in (trial, *queued) if t.case.id == case_id
        )
        del progress.values[case_id]
