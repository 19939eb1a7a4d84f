"""What people decide: accepting a change as the new baseline, excluding trials, and annotating histories.

Each decision is followed by an analysis, so that the tables, the pages and Prometheus show it at once.
Each records who made it: `by`, or else this process's user.
"""

import getpass
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import sqlalchemy as sa

from benchfleet.errors import BadInput
from benchfleet.results.analysis import analyse
from benchfleet.results.causes import causes
from benchfleet.results.selection import Selection
from benchfleet.stats.history.changes import NIGHTS_AROUND, Change
from benchfleet.stats.history.marks import Marks
from benchfleet.stats.history.sick_hosts import SickHost
from benchfleet.store.decisions import MarkedChanges, decide, read_decisions, read_marks
from benchfleet.store.raw import Store
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.rows import Annotation, Exclusion
from benchfleet.suite.base import digest

MOST_CHARACTERS = 2000

Answer = Change | SickHost


def accept(
    selection: Selection,
    change_ids: Sequence[str],
    note: str | None,
    least_pct: float = 1.0,
    all_cases: bool = False,
    by: str | None = None,
) -> list[Answer]:
    """Accepts all or none of these changes, each with the metrics that moved with it, and returns them all.

    With `all_cases`, the other cases that have the same cause are accepted too.
    """
    note = note and _checked_text(note)
    # Nobody was shown the metrics that aren't watched, so those are accepted only by their own ids.
    watched = _current_answers(selection if all_cases else _of_their_jobs(selection, change_ids), least_pct)
    accepted, records = [], {}
    for answer in _find_among(selection, change_ids, watched, least_pct):
        together = _with_its_cause(answer, watched, all_cases)
        records[answer.change_id] = MarkedChanges.now((row.mark for row in together), note, by or _user())
        accepted += together
    decide(selection.warehouse, selection.store, "accepted", records)
    _analyse_suites(selection.warehouse, selection.store, (row.suite for row in accepted))
    return accepted


def unaccept(selection: Selection, change_ids: Sequence[str], least_pct: float = 1.0) -> list[Answer]:
    """Takes back these acceptances, each with all that was accepted with it, and returns them all."""
    watched = _current_answers(selection, least_pct)
    records = read_decisions(selection.warehouse, "accepted", MarkedChanges)
    # An acceptance outlives a change that later nights have explained away.
    answers = _find_among(selection, change_ids, watched, least_pct, may_be_gone=records)
    names = records.keys() & change_ids
    for answer in answers:
        if not (
            matching := [
                name for name, record in records.items() if any(map(answer.identity.matches, record.marks))
            ]
        ):
            raise BadInput(f"change {answer.change_id} has not been accepted")
        names.update(matching)
    decide(selection.warehouse, selection.store, "accepted", dict.fromkeys(names))
    marks = Marks(mark for name in names for mark in records[name].marks)
    taken_back = {row.change_id: row for row in (*watched, *answers) if row.identity in marks}
    _analyse_suites(selection.warehouse, selection.store, (row.suite for row in taken_back.values()))
    return list(taken_back.values())


def find_by_id(selection: Selection, change_ids: Sequence[str], least_pct: float = 1.0) -> list[Answer]:
    """Returns the change or sick host for each id. An id from an earlier alert works too."""
    watched = _current_answers(_of_their_jobs(selection, change_ids), least_pct)
    return _find_among(selection, change_ids, watched, least_pct)


def trials_around(selection: Selection, change_id: str) -> tuple[Change, tuple[str, str]]:
    """Returns a change, and the ids of a trial from before it and of one from after.

    They are a few nights away from it, in case it was placed a few nights out.
    """
    [change] = find_by_id(selection, [change_id])
    if not isinstance(change, Change) or change.definition.is_share or change.host is None:
        raise BadInput(f"{change_id} is about a sick host or a share of trials, and not a step in a metric")
    of_job = replace(selection.wanted, without_sample=False).narrowed(job=[change.job])
    trials = replace(selection, wanted=of_job).histories
    in_history = (trials["history_id"] == change.history_id) & (trials["host"] == change.host)
    nights = trials[in_history & trials["usable"]].drop_duplicates("night", keep="last")
    is_after = nights["night_at"] >= change.first_at
    reach = max(NIGHTS_AROUND) + 1
    before = nights["trial_id"][~is_after].tail(min(reach, change.nights_before))
    after = nights["trial_id"][is_after].head(min(reach, change.nights_after))
    if before.empty or after.empty:
        raise BadInput(f"change {change_id} has no usable trial on one of its sides")
    return change, (before.iloc[0], after.iloc[-1])


def exclude(
    warehouse: Warehouse,
    store: Store,
    field: str,
    ids: Sequence[str],
    note: str | None,
    by: str | None = None,
) -> int:
    """Keeps campaigns or trials out of every answer, and returns how many trials that concerns.

    `field` is `campaign_id` or `trial_id`. A `note` of None lets them count again.
    """
    trials = schema.trials.c
    query = sa.select(trials.trial_id, trials.campaign_id, trials.suite).where(trials[field].in_(ids))
    with warehouse.reading() as connection:
        rows = connection.execute(query).all()
    decided: dict[str, Exclusion | None] = {}
    standing = read_decisions(warehouse, "excluded", Exclusion)
    for excluded_id, campaign_id in {getattr(row, field): row.campaign_id for row in rows}.items():
        name = digest([field, excluded_id])
        if note is not None:
            keys = {"campaign_id": campaign_id, field: excluded_id, "recorded_by": by or _user()}
            decided[name] = Exclusion(**keys, note=_checked_text(note), recorded_at=datetime.now(UTC))
        elif name in standing:
            decided[name] = None
        else:
            raise BadInput(
                f"{excluded_id} was not excluded by that id; the table `exclusions` lists what was"
            )
    decide(warehouse, store, "excluded", decided)
    _analyse_suites(warehouse, store, (row.suite for row in rows))
    return len(rows)


def annotate(
    warehouse: Warehouse, store: Store, text: str, host: str | None, at: datetime, by: str | None = None
) -> Annotation:
    """Records and returns an event, which becomes a lead for the changes near it."""
    record = Annotation(
        annotation_id=digest([text, host, at], 12),
        text=_checked_text(text),
        host=host,
        at=at,
        recorded_by=by or _user(),
    )
    decide(warehouse, store, "annotations", {record.annotation_id: record})
    analyse(warehouse, store, None)
    return record


def unannotate(warehouse: Warehouse, store: Store, annotation_id: str) -> Annotation:
    """Removes an annotation, and returns it."""
    if (record := read_decisions(warehouse, "annotations", Annotation).get(annotation_id)) is None:
        raise BadInput(f"no annotation has the id {annotation_id!r}; the table `annotations` lists them")
    decide(warehouse, store, "annotations", {annotation_id: None})
    analyse(warehouse, store, None)
    return record


def _of_their_jobs(selection: Selection, change_ids: Sequence[str]) -> Selection:
    """Returns the selection narrowed to these ids' jobs, if the latest analysis stored them all."""
    tables = schema.changes.c, schema.sick_hosts.c
    query = sa.union(*(sa.select(c.change_id, c.job).where(c.change_id.in_(change_ids)) for c in tables))
    with selection.warehouse.reading() as connection:
        jobs = {row.change_id: row.job for row in connection.execute(query)}
    if jobs.keys() != set(change_ids) or "job" in selection.wanted.values:
        return selection
    return replace(selection, wanted=selection.wanted.narrowed(job=sorted({*jobs.values()})))


def _current_answers(selection: Selection, least_pct: float, metrics: Sequence[str] = ()) -> list[Answer]:
    """Returns the changes in these metrics or the watched ones, and the sick hosts, accepted or not."""
    # An id is a way of asking for the sample by name.
    with_sample = replace(selection, wanted=replace(selection.wanted, without_sample=False))
    answers: list[Answer] = []
    for part in with_sample.parts(metrics):
        answers += [*part.every_change(metrics, least_pct), *part.sick_hosts(accepted_too=True)]
    return answers


def _find_among(
    selection: Selection,
    change_ids: Sequence[str],
    watched: list[Answer],
    least_pct: float,
    may_be_gone: Collection[str] = (),
) -> list[Answer]:
    """Returns each id's answer. Looking through every metric is slow, so the watched ones are tried first."""
    told = (read_marks(selection.warehouse, kind) for kind in ("told_changes", "told_sick_hosts"))
    earlier = {mark.change_id: mark for marks in (*told, selection.accepted) for mark in marks}

    def answer_for(change_id: str, current: list[Answer]) -> Answer | None:
        if not (mark := next((a.mark for a in current if a.change_id == change_id), earlier.get(change_id))):
            return None
        matches = (answer for answer in current if answer.identity.matches(mark))
        return min(matches, key=lambda answer: answer.host != mark.host, default=None)

    answers = {change_id: answer_for(change_id, watched) for change_id in change_ids}
    if missing := [change_id for change_id, answer in answers.items() if answer is None]:
        in_any_metric = _current_answers(selection, least_pct, selection.every_metric)
        answers |= {change_id: answer_for(change_id, in_any_metric) for change_id in missing}
    for change_id, answer in answers.items():
        if answer is None and change_id not in may_be_gone:
            raise BadInput(
                f"no change has the id {change_id!r}; `benchfleet changes` lists them, "
                "and options given to it must be given here too"
            )
    return [answer for change_id in change_ids if (answer := answers[change_id])]


def _with_its_cause(answer: Answer, current: Sequence[Answer], all_cases: bool) -> list[Answer]:
    """Returns the answer, and those that the pages show under the same cause."""
    candidates = [row for row in current if all_cases or row.history_id == answer.history_id]
    changes = [
        replace(row, accepted=False, state=None)
        for row in candidates
        if isinstance(row, Change) and not row.is_correction
    ]
    together = {answer.change_id: answer}
    for cause in causes(changes, [row for row in candidates if isinstance(row, SickHost)]):
        if any(row.change_id == answer.change_id for row in cause.rows):
            together |= {row.change_id: row for row in cause.rows}
    return list(together.values())


def _analyse_suites(warehouse: Warehouse, store: Store, suites: Iterable[str | None]) -> None:
    for suite in set(suites):
        analyse(warehouse, store, None, suite)


def _user() -> str | None:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return None


def _checked_text(text: str) -> str:
    if not 0 < len(text.strip()) <= MOST_CHARACTERS:
        raise BadInput(f"the text has {len(text.strip()):,} characters; give from 1 to {MOST_CHARACTERS:,}")
    return text
