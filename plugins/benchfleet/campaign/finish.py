"""Ending a campaign: a measurement for each of its trials, and its outcome."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime

from benchfleet.campaign.dispatch import needed_trials
from benchfleet.campaign.experiments.deciding import answer
from benchfleet.campaign.storage import gather_measurement, write_campaign, write_outcome
from benchfleet.clock import Clock
from benchfleet.errors import BenchfleetError
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.measurement import Measurement, MeasurementRef
from benchfleet.schema.outcome import HostProgress, Outcome, Stop
from benchfleet.settings import Settings
from benchfleet.stats.nights import is_usable
from benchfleet.store.raw import Store
from benchfleet.suite.campaign import Campaign, Trial
from benchfleet.trial.figures.findings import LOSS_DIVERGED
from benchfleet.trial.host.state import HostLock

Refs = Callable[[Trial], MeasurementRef | None]
CANCELLED = "The campaign was stopped before this trial's turn."
NO_MEASUREMENT = "The trial's tasks ended without a measurement. Their logs in Airflow say why."


@contextmanager
def between_trials(settings: Settings, waits_for_lane: str = "") -> Iterator[None]:
    """Holds this machine's lock, so that validating and loading don't disturb a trial that runs on it.

    Raises if the machine is kept by a lane whose name doesn't end in `waits_for_lane`.
    """
    lock = HostLock(settings.home / "host", Clock())

    def check() -> None:
        if (lease := lock.lease()) and not (lease.lane or "").endswith(waits_for_lane):
            raise BenchfleetError(f"this machine is measuring {lease.trial_id}")

    with lock.held(check=check):
        yield


def gather_all(
    store: Store, campaign: Campaign, progress: Mapping[str, HostProgress], refs: Refs
) -> list[Measurement]:
    """Returns a measurement for every planned trial. One that never ran gets a stand-in that says why."""
    write_campaign(store, campaign)
    measurements = []
    for lane in campaign.lanes:
        of_lane = progress.get(lane, HostProgress())
        for trial in needed_trials(campaign, lane, of_lane):
            ended = trial.position < of_lane.next_position and trial.position not in of_lane.waiting_for
            why_not_run = NO_MEASUREMENT if ended else of_lane.ended_early or CANCELLED
            measurements.append(gather_measurement(store, trial, refs(trial), why_not_run))
    return measurements


def judge_finished_trials(
    ingest: Ingest, trials: Sequence[Trial], refs: Refs, with_peers: bool = False
) -> list[Measurement]:
    """Returns these ended trials of a running campaign, with their verdicts.

    `with_peers` adds the loaded trials whose verdicts depend on these, or that these depend on.
    """
    measurements = [gather_measurement(ingest.store, trial, refs(trial), NO_MEASUREMENT) for trial in trials]
    if trials:
        measurements += ingest.earliest_peers(measurements) if with_peers else []
        ingest.derive(batch := Batch.of_campaign(trials[0].campaign.id, measurements))
        ingest.validate(batch)
    return measurements


def opening_outcome(campaign: Campaign) -> Outcome:
    """Returns the outcome of a campaign that has not finished: only what its plan says."""
    return Outcome(
        campaign_id=campaign.id,
        suite=campaign.suite.name,
        started_at=campaign.started_at,
        started_by=campaign.trigger,
        seed=campaign.seed,
        note=campaign.note,
        planned_trials=campaign.trial_count,
        experiment=campaign.experiment.kind if campaign.experiment else None,
    )


def closing_outcome(
    store: Store,
    campaign: Campaign,
    progress: Mapping[str, HostProgress],
    validated: Sequence[Measurement],
    now: datetime,
) -> Outcome:
    """Stores and returns how the campaign ended: its counts, any failure, and an experiment's answer."""
    outcome = opening_outcome(campaign)
    outcome.finished_at, outcome.planned_trials = now, len(validated)
    outcome.stops = [
        _reviewed(stop, validated) for of_lane in progress.values() for stop in of_lane.stops.values()
    ]
    outcome.usable_trials = count_usable(validated)
    outcome.cancelled = any(of_lane.cancelled for of_lane in progress.values())
    if campaign.experiment:  # Its answer says what came of the trials that failed.
        [lane] = campaign.lanes
        outcome.answer = answer(campaign, progress.get(lane, HostProgress()), validated)
        write_outcome(store, outcome)
        return outcome
    # Whoever drained a host knows that it won't run.
    drained = {name for name, entry in campaign.hosts.items() if entry.drained}
    expected = [trial for trial in validated if trial.host not in drained]
    if cancelled := Counter(trial.status_reason for trial in expected if trial.status == "cancelled"):
        outcome.unfinished = " ".join(f"{count} cancelled: {why}" for why, count in cancelled.most_common(3))
    if outcome.cancelled:  # That is no failure, so only the trials that ran are judged.
        validated = expected = [trial for trial in expected if trial.status != "cancelled"]
    # A suspect trial is left out of the means, but its job ran, so it doesn't fail the campaign.
    rejected = [trial for trial in validated if trial.verdict == "rejected"]
    has_too_few = 100 * (len(validated) - len(rejected)) < campaign.suite.min_usable_pct * len(expected)
    if has_too_few or not (expected or outcome.cancelled):
        causes = Counter(
            next(f"{f.code} ({f.evidence})" for f in trial.findings if f.verdict == "rejected")
            for trial in rejected
        )
        outcome.problem = (
            f"Only {outcome.usable_trials} of {len(validated)} trials are usable. {len(rejected)} were "
            f"rejected, and the suite needs {campaign.suite.min_usable_pct:g}% that are not. "
        ) + "; ".join(f"{count} × {cause}" for cause, count in causes.most_common(3))
    elif campaign.suite.min_usable_pct and (jobs := _diverged_jobs(validated)):
        outcome.problem = f"The loss diverged in every trial of a case of {', '.join(jobs)}."
    write_outcome(store, outcome)
    return outcome


def _diverged_jobs(validated: Sequence[Measurement]) -> list[str]:
    """Returns the jobs with a case that diverged whenever it ran to its end on some host."""
    diverged: set[tuple[str, str, str | None]] = set()
    others = diverged.copy()
    for trial in (trial for trial in validated if trial.status == "succeeded"):
        is_diverged = any((f.code, f.verdict) == (LOSS_DIVERGED, "rejected") for f in trial.findings)
        (diverged if is_diverged else others).add((trial.job, trial.case_id, trial.host))
    return sorted({job for job, _, _ in diverged - others})


def count_usable(validated: Iterable[Measurement]) -> int:
    """Returns a campaign's `usable_trials`: those that succeeded and are trusted."""
    return sum(is_usable(trial.status, trial.verdict) for trial in validated)


def _reviewed(stop: Stop, validated: Sequence[Measurement]) -> Stop:
    """Returns the stop, with a caveat if trials that it counted were later found not to be trusted."""
    counted = (t for t in validated if (t.case_id, t.host, t.set_aside) == (stop.case_id, stop.host, None))
    untrusted = sum(t.verdict != "trusted" and (t.repetition or 0) <= stop.repetitions for t in counted)
    caveat = f" {untrusted} of its trials are not trusted, so the trusted ones may be less precise."
    return stop.model_copy(update={"reason": stop.reason + caveat}) if untrusted else stop
