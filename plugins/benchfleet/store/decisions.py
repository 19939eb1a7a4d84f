"""What people decided and were told. The warehouse holds it, and each home's store gets a copy.

A decision has a kind and a name. Deciding it again, or undoing it, makes a later version, and the latest
version wins wherever two meet. So a stale store can't bring back what was undone.

In a store each version is a file, `answers/KIND/NAME.VERSION.json`, which is never edited or deleted.
A file whose name has no version is of version 0.
"""

import json
import logging
import re
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Literal, Self, TypeVar

import sqlalchemy as sa
from pydantic import AwareDatetime, BaseModel

from benchfleet.schema.measurement import FORMAT_VERSION
from benchfleet.schema.raw_format import DamagedFile, check_version
from benchfleet.stats.history.marks import Mark
from benchfleet.store.raw import Store, StoreUnavailable
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.load import insert, refresh_campaign
from benchfleet.store.warehouse.rows import Annotation, Exclusion

log = logging.getLogger(__name__)
Kind = Literal[
    "accepted", "told_changes", "told_sick_hosts", "withdrawn", "looked_into", "excluded", "annotations"
]
Model = TypeVar("Model", bound=BaseModel)


class MarkedChanges(BaseModel):
    """Changes that were accepted, told of, withdrawn or looked into."""

    recorded_at: AwareDatetime
    text: str | None
    """The user's note, or the message that was told."""
    marks: list[Mark]
    recorded_by: str | None = None
    """Who accepted them."""

    @classmethod
    def now(cls, marks: Iterable[Mark], text: str | None, by: str | None = None) -> Self:
        """Returns a record of these changes, dated now."""
        return cls(recorded_at=datetime.now(UTC), text=text, marks=list(marks), recorded_by=by)


_MODELS: dict[Kind, type[BaseModel]] = {
    "excluded": Exclusion,
    "annotations": Annotation,
    "accepted": MarkedChanges,
    "told_changes": MarkedChanges,
    "told_sick_hosts": MarkedChanges,
    "withdrawn": MarkedChanges,
    "looked_into": MarkedChanges,
}
_PUBLIC_TABLES: dict[Kind, sa.Table] = {"excluded": schema.exclusions, "annotations": schema.annotations}
_FILE_NAME = re.compile(r"(?P<name>.+?)(\.(?P<version>[0-9]{1,18}))?\.json")
_COLUMNS = schema.decisions.c


def decide(warehouse: Warehouse, store: Store, kind: Kind, decided: Mapping[str, BaseModel | None]) -> None:
    """Records all or none of these decisions, by name, and copies them to the store. None undoes one."""
    with warehouse.writing() as connection:
        versions, now_us = _versions(connection, kind), time.time_ns() // 1000
        # A time still orders versions after the warehouse is lost. This machine's clock may be behind.
        later = {name: (max(now_us, versions.get(name, 0) + 1), one) for name, one in decided.items()}
        _put(warehouse, connection, kind, later)
    synchronise(warehouse, store, [kind])


def read_decisions(warehouse: Warehouse, kind: Kind, model: type[Model]) -> dict[str, Model]:
    """Returns the decisions of a kind that have not been undone, by name."""
    with warehouse.reading() as connection:
        return _standing(connection, kind, model)


def read_marks(warehouse: Warehouse, kind: Kind) -> list[Mark]:
    """Returns the changes that the records of a kind are about."""
    return [
        mark for record in read_decisions(warehouse, kind, MarkedChanges).values() for mark in record.marks
    ]


def read_annotations(warehouse: Warehouse) -> list[Annotation]:
    """Returns the annotations that have not been undone, the oldest first."""
    return sorted(read_decisions(warehouse, "annotations", Annotation).values(), key=lambda note: note.at)


def synchronise(warehouse: Warehouse, store: Store, kinds: Iterable[Kind] = _MODELS) -> None:
    """Gives the warehouse and the store each the later versions that the other has."""
    try:
        for kind in kinds:
            files = _latest_files(store, kind)
            with warehouse.reading() as connection:
                rows = connection.execute(schema.decisions.select().where(_COLUMNS.kind == kind)).all()
            if _later_than(files, {row.name: row.version for row in rows}):
                with warehouse.writing() as connection:
                    take_from_store(warehouse, connection, store, [kind])
            for row in rows:
                if row.name not in files or files[row.name][0] < row.version:
                    content = {"format_version": FORMAT_VERSION}
                    content |= json.loads(row.content) if row.content else {"undone": True}
                    key = f"answers/{kind}/{row.name}.{row.version}.json"
                    store.write(key, json.dumps(content, indent=1).encode())
    except StoreUnavailable as error:
        # Every answer comes from the warehouse, and the next analysis tries again.
        log.warning("The store has no copy of the warehouse's latest decisions yet: %s", error)


def take_from_store(
    warehouse: Warehouse, connection: sa.Connection, store: Store, kinds: Iterable[Kind] = _MODELS
) -> None:
    """Loads the versions that the store has, and that are later than the warehouse's."""
    for kind in kinds:
        files = _later_than(_latest_files(store, kind), _versions(connection, kind))
        later = {name: (version, _read_file(store, key, kind)) for name, (version, key) in files.items()}
        _put(warehouse, connection, kind, later)


def _put(
    warehouse: Warehouse,
    connection: sa.Connection,
    kind: Kind,
    decided: Mapping[str, tuple[int, BaseModel | None]],
) -> None:
    """Stores each name's version and decision, and brings up to date the rows that follow from them."""
    if not decided:
        return
    replaced = schema.decisions.delete().where(
        _COLUMNS.kind == kind, _COLUMNS.name == sa.bindparam("replaced")
    )
    connection.execute(replaced, [{"replaced": name} for name in decided])
    rows = [
        {"kind": kind, "name": name, "version": version, "content": one and one.model_dump_json()}
        for name, (version, one) in decided.items()
    ]
    insert(connection, schema.decisions, rows)
    if (table := _PUBLIC_TABLES.get(kind)) is not None:
        excluded = sa.select(schema.exclusions.c.campaign_id)
        excluded_before = set(connection.scalars(excluded))
        connection.execute(table.delete())
        standing = _standing(connection, kind, _MODELS[kind]).values()
        insert(connection, table, [one.model_dump() for one in standing])
        for campaign_id in sorted({*excluded_before, *connection.scalars(excluded)}):
            refresh_campaign(connection, campaign_id, warehouse.unstable_pct, has_changed=False)


def _standing(connection: sa.Connection, kind: Kind, model: type[Model]) -> dict[str, Model]:
    query = sa.select(_COLUMNS.name, _COLUMNS.content).where(
        _COLUMNS.kind == kind, _COLUMNS.content.is_not(None)
    )
    rows = connection.execute(query.order_by(_COLUMNS.name))
    return {row.name: model.model_validate_json(row.content) for row in rows}


def _versions(connection: sa.Connection, kind: Kind) -> dict[str, int]:
    rows = connection.execute(sa.select(_COLUMNS.name, _COLUMNS.version).where(_COLUMNS.kind == kind))
    return {row.name: row.version for row in rows}


def _latest_files(store: Store, kind: Kind) -> dict[str, tuple[int, str]]:
    """Returns the version and the key of each name's latest file."""
    matches = filter(None, map(_FILE_NAME.fullmatch, store.children(f"answers/{kind}")))
    oldest_first = sorted((int(match["version"] or 0), match["name"], match[0]) for match in matches)
    return {name: (version, f"answers/{kind}/{file}") for version, name, file in oldest_first}


def _later_than(files: dict[str, tuple[int, str]], versions: dict[str, int]) -> dict[str, tuple[int, str]]:
    return {name: file for name, file in files.items() if file[0] > versions.get(name, -1)}


def _read_file(store: Store, key: str, kind: Kind) -> BaseModel | None:
    data = store.read(key)
    try:
        content = json.loads(data)
        check_version(content["format_version"], store.uri(key))
        return None if content.get("undone") else _MODELS[kind].model_validate(content)
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFile(f"{store.uri(key)} is damaged; restore it or delete it: {error}") from None
