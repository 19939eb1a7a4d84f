"""The decisions that stand: what each is about, who made it, and why."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal, NamedTuple

import sqlalchemy as sa

from benchfleet.results.messages import machine_name
from benchfleet.results.views.view import View
from benchfleet.stats.history.marks import Mark
from benchfleet.store.decisions import MarkedChanges, read_annotations, read_decisions
from benchfleet.store.warehouse.rows import Exclusion
from benchfleet.store.warehouse.schema import case_statistics, trials
from benchfleet.suite.base import case_name

Subject = Literal["change", "campaign", "trial", "annotation"]


class Decision(NamedTuple):
    """An accepted change, an excluded campaign or trial, or an annotation."""

    subject: Subject
    id: str
    """Of its subject."""
    what: str
    suites: frozenset[str]
    """All that it bears on, hidden ones too. The empty name stands for none, and for an annotation."""
    note: str | None
    by: str | None
    at: datetime
    """When it was made, or for an annotation when its event happened."""
    marks: tuple[Mark, ...] = ()
    """The changes that were accepted together."""


def standing_decisions(view: View) -> list[Decision]:
    """Returns the decisions that bear on what the reader may see, the newest first."""
    annotations = (
        Decision(
            "annotation",
            n.annotation_id,
            f"Host {n.host}" if n.host else "Every host",
            frozenset([""]),
            n.text,
            n.recorded_by,
            n.at,
        )
        for n in read_annotations(view.results.warehouse)
    )
    return sorted([*acceptances(view), *_exclusions(view), *annotations], key=lambda d: d.at, reverse=True)


def acceptances(view: View) -> Iterator[Decision]:
    """Yields the acceptances of any change that the reader may see."""
    records = read_decisions(view.results.warehouse, "accepted", MarkedChanges)
    case_ids = {mark.case_id for record in records.values() for mark in record.marks}
    query = sa.select(*case_statistics.c["case_id", "suite", "job", "parameters"]).distinct()
    with view.results.warehouse.reading() as connection:
        rows = connection.execute(query.where(case_statistics.c.case_id.in_(case_ids)))
        cases = {row.case_id: row for row in rows}
    hidden = view.everything.hidden_suites
    for change_id, record in records.items():
        suites = {
            m.case_id: (cases[m.case_id].suite or "") if m.case_id in cases else "" for m in record.marks
        }
        if not (marks := [mark for mark in record.marks if suites[mark.case_id] not in hidden]):
            continue
        lead = next((mark for mark in marks if mark.change_id == change_id), marks[0])
        what = case_name(*cases[lead.case_id][1:]) if lead.case_id in cases else f"Case {lead.case_id}"
        if others := len({mark.case_id for mark in marks}) - 1:
            what += f" and {others:,} more"
        if lead.scope == "fleet" or lead.host:
            what += (
                f" on {'the fleet' if lead.scope == 'fleet' else machine_name(lead.host or '', lead.node)}"
            )
        what += f", from {lead.first_at:%Y-%m-%d}"
        made = record.text, record.recorded_by, record.recorded_at
        yield Decision("change", change_id, what, frozenset(suites.values()), *made, tuple(marks))


def _exclusions(view: View) -> Iterator[Decision]:
    for one in read_decisions(view.results.warehouse, "excluded", Exclusion).values():
        subject: Subject = "trial" if one.trial_id else "campaign"
        excluded_id = one.trial_id or one.campaign_id
        if (suites := suites_of(view, subject, excluded_id)) - view.everything.hidden_suites:
            what = f"{subject.capitalize()} {excluded_id}"
            yield Decision(subject, excluded_id, what, suites, one.note, one.recorded_by, one.recorded_at)


def suites_of(view: View, subject: Subject, its_id: str) -> frozenset[str]:
    """Returns the suites of a trial or of a campaign's trials, hidden ones too. Imports may mix suites."""
    query = sa.select(trials.c.suite).where(trials.c[f"{subject}_id"] == its_id).distinct()
    with view.results.warehouse.reading() as connection:
        return frozenset(suite or "" for suite in connection.scalars(query))
