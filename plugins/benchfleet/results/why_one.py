"""`benchfleet why` for one trial: where its step goes."""

from benchfleet.results.results import Results
from benchfleet.results.why import Explanation, Row, TrialEvidence, doubts, missing_evidence
from benchfleet.store.warehouse.schema import trials
from benchfleet.trial.figures.step_parts import step_parts, why_profile_misleads
from benchfleet.trial.probe.inside.steady import steady_state


def is_trial(results: Results, name: str) -> bool:
    """Returns whether the warehouse has a trial with this id."""
    with results.warehouse.reading() as connection:
        return connection.execute(trials.select().where(trials.c.trial_id == name)).first() is not None


def explain_step(side: TrialEvidence) -> Explanation:
    """Returns the parts of a trial's step. A row has its time as `before`, and what to try as `after`."""
    parts, missing = side.trial.step_parts, [*doubts(side), *missing_evidence(side)]
    if side.rank and side.steady:
        steady = steady_state(side.rank.timed)
        if side.profile or not parts:  # Its host may have stored none, or left a large trace unread.
            parts = step_parts(side.rank, steady, side.trial.speedups)
        if why := why_profile_misleads(side.rank, steady):
            missing.append(f"{why} So operators can't be told from idle time.")
    rows: list[Row] = [(part.kind, part.name, part.time_s, part.advice, part.share_pct) for part in parts]
    summary = f"A steady step took {side.step_s:.4g} s." if side.step_s else "No steady step was timed."
    return Explanation(summary, rows, missing)
