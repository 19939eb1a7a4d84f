"""The two questions that a campaign asks of its experiment: what to run next, and what was found.

Each kind is imported when it is needed, because Airflow imports this module to parse a DAG.
"""

from collections.abc import Sequence
from typing import Literal

from benchfleet.campaign.experiments.readings import experiment_of, reading_of, why_hung
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.outcome import Answer, HostProgress, Reading
from benchfleet.suite.campaign import Campaign


def next_positions(campaign: Campaign, readings: Sequence[Reading]) -> list[int]:
    """Returns the positions of the next trials, or nothing once there is an answer or no budget.

    The same readings always give the same positions, so a resumed campaign repeats its choices.
    """
    if experiment_of(campaign).kind == "bisect":
        from benchfleet.campaign.experiments.bisect import bisection_of

        return bisection_of(campaign, readings).next_positions()
    if experiment_of(campaign).kind == "tune":
        from benchfleet.campaign.experiments.tune import Tuning

        return Tuning(campaign, readings).next_positions()
    from benchfleet.campaign.experiments import ab

    return ab.next_positions(campaign, readings)


def answer(campaign: Campaign, progress: HostProgress, validated: Sequence[Measurement]) -> Answer:
    """Returns what the experiment found. `validated` are the trials that it chose, in that order."""
    from benchfleet.campaign.experiments.ab import conclude
    from benchfleet.campaign.experiments.bisect import bisection_of
    from benchfleet.campaign.experiments.tune_answer import TuningAnswer

    experiment = experiment_of(campaign)
    readings = [
        reading_of(experiment, position, trial.model_dump(mode="json"))
        for position, trial in zip(progress.chosen, validated, strict=True)
    ]
    why_ended = f"the budget of {experiment.max_trials} trials is spent"
    if was_stopped := bool(progress.ended_early or next_positions(campaign, readings)):
        why_ended = f"it ended early ({(progress.ended_early or 'It was stopped').rstrip('.')})"
        if (ran_s := max((r.ran_s or 0 for r in readings), default=0)) and all(r.fault for r in readings):
            why_ended += (
                f" before any trial had finished; if {ran_s:.0f} s is a hang, give the job a timeout_s"
            )
    is_bisect = experiment.kind == "bisect"
    value = experiment.sides[-1].name
    if experiment.kind == "tune":
        conclusion, summary, rows = TuningAnswer(campaign, readings, validated).conclude(why_ended)
        value = rows[0]["changes"] if conclusion == "recommended" else value
    elif is_bisect:
        conclusion, summary, rows = bisection_of(campaign, readings).conclude(why_ended)
    else:
        conclusion, summary, rows = conclude(campaign, readings, validated, why_ended)
    return Answer(
        campaign_id=campaign.id,
        kind=experiment.kind,
        suite=campaign.suite.name,
        host=next(iter(campaign.hosts)),
        varied=experiment.varied,
        baseline=experiment.sides[0].name,
        value=value,
        outcome=conclusion,
        summary=summary,
        trials=sum(trial.status != "cancelled" for trial in validated),
        threshold_pct=None if is_bisect else experiment.threshold_pct,
        follows=experiment.follows,
        rows=rows,
        allows_changed=experiment.allows_changed,
        remedy=_remedy(campaign, readings, was_stopped) if conclusion == "undecided" else None,
    )


def _remedy(
    campaign: Campaign, readings: Sequence[Reading], was_stopped: bool
) -> Literal["resume", "more_trials"] | None:
    """Returns what may decide an undecided experiment, or None if the job or the input must change."""
    if any(reading.fault == "doesn't exist" or why_hung(reading, readings) for reading in readings[-2:]):
        return None
    if was_stopped:
        return "resume"
    experiment = experiment_of(campaign)
    larger = experiment.model_copy(update={"max_trials": experiment.max_trials + len(experiment.sides)})
    if next_positions(campaign.changed(experiment=larger), readings):
        return "more_trials"
    # It has given up. A host that failed or was disturbed may do better later.
    return "resume" if any(r.why_unusable and not r.job_failed for r in readings[-2:]) else None
