"""Accepting a change as the new baseline, excluding trials, and annotating histories."""

from collections.abc import Sequence
from dataclasses import replace

from benchfleet.errors import BadInput
from benchfleet.results.causes import causes
from benchfleet.results.selection import Selection
from benchfleet.stats.history.changes import NIGHTS_AROUND, Change
from benchfleet.stats.history.marks import Marks
from benchfleet.stats.history.sick_hosts import SickHost
from benchfleet.store.decisions import MarkedChanges, decide, read_decisions, read_marks

# MERGED accepting:
# Accepting a change as the new baseline, and taking that back.

Answer = Change | SickHost


def accept(
    selection: Selection,
    change_ids: Sequence[str],
    note: str | None,
    least_pct: float = 1.0,
    all_cases: bool = False,
) -> list[Answer]:
    """All or none of them, each with the metrics that moved with it. `nightly.analyse` must follow."""
    # Nobody was shown the metrics that aren't watched, so those are accepted only by their own ids.
    watched: list[Answer] = [*selection.every_change((), least_pct), *selection.sick_hosts(accepted_too=True)]
    accepted, records = [], {}
    for answer in find_by_id(selection, change_ids, least_pct):
        together = _with_its_cause(answer, watched, all_cases)
        records[answer.change_id] = MarkedChanges.now((row.mark for row in together), note)
        accepted += together
    decide(selection.warehouse, selection.store, "accepted", records)
    return accepted


def unaccept(selection: Selection, change_ids: Sequence[str], least_pct: float = 1.0) -> list[Answer]:
    """Each with all that was accepted together with it."""
    current, records = (
        _current(selection, least_pct),
        read_decisions(selection.warehouse, "accepted", MarkedChanges),
    )
    names = set()
    for change_id, answer in zip(change_ids, _matching(selection, change_ids, current), strict=True):
        own = {name for name, record in records.items() if any(map(answer.identity.matches, record.marks))}
        if not own:
            raise BadInput(f"change {change_id} has not been accepted")
        names |= own
    decide(selection.warehouse, selection.store, "accepted", dict.fromkeys(names))
    taken_back = Marks(mark for name in names for mark in records[name].marks)
    return [answer for answer in current if answer.identity in taken_back]


def find_by_id(selection: Selection, change_ids: Sequence[str], least_pct: float = 1.0) -> list[Answer]:
    """An id from an earlier alert still works after more nights have moved the change."""
    return _matching(selection, change_ids, _current(selection, least_pct))


def _with_its_cause(answer: Answer, current: Sequence[Answer], all_cases: bool) -> list[Answer]:
    own = [row for row in current if all_cases or row.history_id == answer.history_id]
    changes = [
        replace(row, accepted=False) for row in own if isinstance(row, Change) and not row.is_correction
    ]
    found = causes(changes, [row for row in own if isinstance(row, SickHost)])
    together = (cause.rows for cause in found if any(row.change_id == answer.change_id for row in cause.rows))
    return list(
        {row.change_id: row for row in [answer, *(row for rows in together for row in rows)]}.values()
    )


def _current(selection: Selection, least_pct: float) -> list[Answer]:
    return [
        *selection.every_change(selection.every_metric, least_pct),
        *selection.sick_hosts(accepted_too=True),
    ]


def _matching(selection: Selection, change_ids: Sequence[str], current: Sequence[Answer]) -> list[Answer]:
    earlier = (
        *read_marks(selection.warehouse, "told_changes"),
        *read_marks(selection.warehouse, "told_sick_hosts"),
        *selection.accepted,
    )
    marks = {mark.change_id: mark for mark in (*earlier, *(answer.mark for answer in current))}
    answers = []
    for change_id in change_ids:
        mark = marks.get(change_id)
        matches = [answer for answer in current if mark and answer.identity.matches(mark)]
        if not (mark and matches):
            raise BadInput(
                f"no change has the id {change_id!r}; `benchfleet changes` lists them, "
                "and options given to it must be given here too"
            )
        answers.append(min(matches, key=lambda answer: answer.host != mark.host))
    return answers


# MERGED around:
# The trials on either side of a change.


def trials_around(selection: Selection, change_id: str) -> tuple[Change, tuple[str, str]]:
    """The ids of a trial from before it and of one from after, even if it was placed a few nights out."""
    [change] = find_by_id(selection, [change_id])
    if not isinstance(change, Change) or change.definition.is_share or change.host is None:
        raise BadInput(f"{change_id} is about a sick host or a share of trials, and not a step in a metric")
    trials = selection.histories
    is_own = (trials["history_id"] == change.history_id) & (trials["host"] == change.host)
    nights = trials[is_own & trials["usable"]].drop_duplicates("night", keep="last")
    is_after = nights["night_at"] >= change.first_at
    reach = max(NIGHTS_AROUND) + 1
    before = nights["trial_id"][~is_after].tail(min(reach, change.nights_before))
    after = nights["trial_id"][is_after].head(min(reach, change.nights_after))
    if before.empty or after.empty:
        raise BadInput(f"change {change_id} has no usable trial on one of its sides")
    return change, (before.iloc[0], after.iloc[-1])
