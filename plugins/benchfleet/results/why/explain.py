"""The causes of a difference, ranked, and what couldn't be looked at."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher

from benchfleet.errors import BadInput
from benchfleet.results.around import trials_around
from benchfleet.results.filters import Filter
from benchfleet.results.results import Results
from benchfleet.results.why.side import TrialEvidence
from benchfleet.results.why.steps import LEAST_ON_GPU, LEAST_ON_HOST, Cause, kernel_leads, step_causes

COLUMNS = ("kind", "name", "before", "after", "share_pct")
Row = tuple[str, str, object, object, float | None]


@dataclass(frozen=True)
class Explanation:
    summary: str
    rows: list[Row]
    """Causes with their shares of the difference, the largest first. Then leads, which have no share."""
    missing: list[str]


def sides_of_change(results: Results, change_id: str, among: Filter) -> tuple[TrialEvidence, TrialEvidence]:
    _, (before, after) = trials_around(results.select(among), change_id)
    return TrialEvidence.in_warehouse(results, before), TrialEvidence.in_warehouse(results, after)


def explain(a: TrialEvidence, b: TrialEvidence) -> Explanation:
    step_s = (a.step_s, b.step_s) if a.step_s and b.step_s else None
    causes = list(step_causes(a, b, step_s)) if step_s else []
    if step_s and (a.trial.stopped_when_measured or b.trial.stopped_when_measured or not b.trial.steps):
        what, (before_s, after_s) = "A steady step", step_s
    elif a.trial.duration_s and b.trial.duration_s:
        what, before_s, after_s = "The job", a.trial.duration_s, b.trial.duration_s
        causes = [cause._replace(cost_s=(cause.cost_s or 0) * (b.trial.steps or 0)) for cause in causes]
        causes += _parts_of_the_run(a, b, min(before_s, after_s))
    else:
        raise BadInput("one of the trials has no duration and no step time; choose trials that ran")
    difference_s = after_s - before_s
    shares_pct = [100 * (cause.cost_s or 0) / difference_s if difference_s else 0 for cause in causes]
    ranked = sorted(zip(causes, shares_pct, strict=True), key=lambda pair: -round(pair[1], 6))
    summary = (
        f"{what} took {before_s:.4g} s, and then {after_s:.4g} s ({100 * difference_s / before_s:+.1f}%)."
    )
    leads = list(_leads(a, b, besides={cause.name for cause in causes}))
    if abs(difference_s) < LEAST_ON_GPU * min(before_s, after_s) or max(shares_pct, default=0) <= 0:
        is_blind = abs(difference_s) >= LEAST_ON_GPU * min(before_s, after_s) and not step_s
        summary += " Too little was timed to say why." if is_blind else " Nothing stands out."
        ranked, leads = [], list(_leads(a, b, besides=set()))
    elif a.profile and b.profile and step_s:
        leads += kernel_leads(a.profile, b.profile, min(step_s))
    rows: list[Row] = [(*cause[:4], round(share_pct, 1)) for cause, share_pct in ranked]
    return Explanation(summary, rows + [(*lead[:4], None) for lead in leads], list(_missing(a, b)))


def _parts_of_the_run(a: TrialEvidence, b: TrialEvidence, duration_s: float) -> Iterator[Cause]:
    before, after = _parts_s(a, b), _parts_s(b, a)
    for kind, name in dict.fromkeys((*before, *after)):
        before_s, after_s = before.get((kind, name), 0), after.get((kind, name), 0)
        if abs(after_s - before_s) >= LEAST_ON_HOST * duration_s:
            yield Cause(kind, name, before_s, after_s, after_s - before_s)
    if a.step_s and a.trial.steps and b.trial.steps and a.trial.steps != b.trial.steps:
        yield Cause("work", "steps", a.trial.steps, b.trial.steps, (b.trial.steps - a.trial.steps) * a.step_s)


def _parts_s(side: TrialEvidence, other: TrialEvidence) -> dict[tuple[str, str], float]:
    trial, parts_s = side.trial, dict[tuple[str, str], float]()
    if trial.first_step_s and trial.steps and side.step_s and other.trial.first_step_s and other.step_s:
        rest_s = (trial.duration_s or 0) - trial.first_step_s - (trial.steps - 1) * side.step_s
        parts_s["startup", "until the first step"] = trial.first_step_s
        parts_s["phase", "warm-up, evaluation, pauses and exit"] = rest_s
    elif trial.phases and other.trial.phases:
        for phase in trial.phases:
            key = ("startup" if phase.phase in ("setup", "warmup") else "phase", phase.phase)
            parts_s[key] = parts_s.get(key, 0) + phase.duration_s
    return parts_s


def _leads(a: TrialEvidence, b: TrialEvidence, besides: set[str]) -> Iterator[Cause]:
    if a.trial.gpu_throttled_s or b.trial.gpu_throttled_s:
        yield Cause("clocks", "gpu_throttled_s", a.trial.gpu_throttled_s, b.trial.gpu_throttled_s)
    for name in ("samples_per_step", "tokens_per_step", "flops_per_step"):
        first, second = getattr(a.trial, name), getattr(b.trial, name)
        if first and second and abs(second / first - 1) >= LEAST_ON_GPU:
            yield Cause("work", name, first, second)
    doubts = [", ".join(sorted(side.doubts)) or None for side in (a, b)]
    if doubts[0] != doubts[1]:
        yield Cause("environment", "findings", doubts[0], doubts[1])
    if a.command and b.command and a.command != b.command:
        yield Cause("environment", "command", _words_beyond(a, b), _words_beyond(b, a))
    before, after = a.surroundings, b.surroundings
    for name in dict.fromkeys((*before, *after)):
        is_recorded = (a.rank is None) == (b.rank is None) or (name in before and name in after)
        if is_recorded and name not in besides and before.get(name) != after.get(name):
            yield Cause("environment", name, before.get(name), after.get(name))


def _words_beyond(side: TrialEvidence, other: TrialEvidence) -> str | None:
    runs = SequenceMatcher(None, side.command, other.command).get_opcodes()
    return " ".join(word for how, i, j, _, _ in runs if how != "equal" for word in side.command[i:j]) or None


def _missing(a: TrialEvidence, b: TrialEvidence) -> Iterator[str]:
    for side in (a, b):
        trial = side.trial
        if trial.status not in ("succeeded", None):
            yield f"{trial.trial_id} ended as {trial.status}, so its times are of only a part of its job."
        if side.why_no_files:
            yield side.why_no_files
        elif not side.steady:
            yield (
                f"{trial.trial_id} has no timed steps, so data and operators can't be told apart. "
                "Give its job `probe: {stop_after_steps: 30}`, or use `measure --stop-after-steps 30`."
            )
        elif not side.profile and not trial.stopped_when_measured:
            yield (
                f"{trial.trial_id} has no profile, so operators can't be told from idle time. "
                "One is taken when `stop_after_steps` or `stop_within_pct` ends the job."
            )
        elif not side.profile:
            why = side.rank and side.rank.unknown.get("profile")
            yield f"{trial.trial_id} has no profile. {why or 'Its trace is gone, or was too large to keep.'}"
