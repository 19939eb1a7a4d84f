"""Excluding trials, and annotating histories."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from benchfleet.clock import in_utc
from benchfleet.errors import BadInput
from benchfleet.schema.remarks import Annotation, Exclusion
from benchfleet.stats.history.changes import Change
from benchfleet.store.decisions import decide, read_decisions
from benchfleet.store.raw import Store
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.suite.base import digest

MOST_CHARACTERS = 2000
# A change can be placed two nights out, and shows first in the night after its cause.
_LEAD_BEFORE, _LEAD_AFTER = timedelta(days=3), timedelta(days=2)


def exclude(
    warehouse: Warehouse, store: Store, field: str, ids: Sequence[str], note: str | None
) -> list[Any]:
    """`field` is `campaign_id` or `trial_id`, and a `note` of None undoes it. Returns the trials' rows."""
    trials = schema.trials
    query = sa.select(trials.c.trial_id, trials.c.campaign_id, trials.c.suite).where(trials.c[field].in_(ids))
    with warehouse.reading() as connection:
        rows = connection.execute(query).all()
    campaign_ids = {getattr(row, field): row.campaign_id for row in rows}
    decided: dict[str, Exclusion | None] = {}
    standing = read_decisions(warehouse, "excluded", Exclusion)
    for one, campaign_id in campaign_ids.items():
        name = digest([field, one])
        if note is not None:
            ids_of_it = {"campaign_id": campaign_id, field: one}
            decided[name] = Exclusion(**ids_of_it, note=_checked(note), recorded_at=datetime.now(UTC))
        elif name in standing:
            decided[name] = None
        else:
            raise BadInput(f"{one} was not excluded by that id; the table `exclusions` lists what was")
    decide(warehouse, store, "excluded", decided)
    return list(rows)


def annotate(warehouse: Warehouse, store: Store, text: str, host: str | None, at: datetime) -> Annotation:
    record = Annotation(annotation_id=digest([text, host, at], 12), text=_checked(text), host=host, at=at)
    decide(warehouse, store, "annotations", {record.annotation_id: record})
    return record


def unannotate(warehouse: Warehouse, store: Store, annotation_id: str) -> Annotation:
    if (record := read_decisions(warehouse, "annotations", Annotation).get(annotation_id)) is None:
        raise BadInput(f"no annotation has the id {annotation_id!r}; the table `annotations` lists them")
    decide(warehouse, store, "annotations", {annotation_id: None})
    return record


def read_annotations(warehouse: Warehouse) -> list[Annotation]:
    """The oldest first."""
    with warehouse.reading() as connection:
        rows = connection.execute(schema.annotations.select().order_by(schema.annotations.c.at))
        return [Annotation(**row._asdict() | {"at": in_utc(row.at)}) for row in rows]


def with_leads(changes: Iterable[Change], annotations: Sequence[Annotation]) -> list[Change]:
    def leads(change: Change) -> Iterable[str]:
        for note in annotations:
            if note.host in (None, change.host) and -_LEAD_AFTER <= change.first_at - note.at <= _LEAD_BEFORE:
                yield f"noted on {note.at:%Y-%m-%d}: {note.text}"

    return [replace(row, environment_changes=(*leads(row), *row.environment_changes)) for row in changes]


def _checked(text: str) -> str:
    if not 0 < len(text.strip()) <= MOST_CHARACTERS:
        raise BadInput(f"the text has {len(text.strip()):,} characters; give from 1 to {MOST_CHARACTERS:,}")
    return text
