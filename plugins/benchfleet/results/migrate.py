"""Opening the warehouse, and bringing its schema and its stored answers up to date."""

from pathlib import Path

import sqlalchemy as sa

from benchfleet.errors import BadInput
from benchfleet.schema.measurement import Result
from benchfleet.settings import Settings
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.connection import VERSION_TABLE, Warehouse

_WAREHOUSE_FOLDER = Path(__file__).parents[1] / "store/warehouse"


def open_warehouse(settings: Settings) -> Warehouse:
    """Returns the warehouse that the settings name, once its schema is known to be this version's.

    A SQLite file is migrated as needed. Others' programs depend on a shared warehouse, so it is not.
    """
    warehouse = Warehouse.of(settings)
    with warehouse.reading() as connection:
        revision = _known_revision(connection, warehouse)
    if revision != _revisions()[-1]:
        if warehouse.is_shared:
            state = "is empty" if revision is None else f"has the older schema {revision}"
            raise BadInput(f"the warehouse at {warehouse.name} {state}; run `benchfleet migrate`")
        migrate(warehouse, Store.of(settings))
    return warehouse


def migrate(warehouse: Warehouse, store: Store | None = None) -> str:
    """Brings a new or older warehouse to the latest schema, with the store's decisions, and returns that."""
    from alembic import command
    from alembic.config import Config

    from benchfleet.store.decisions import take_from_store
    from benchfleet.store.warehouse.load import derive_again

    with warehouse.writing() as connection:
        if (revision := _known_revision(connection, warehouse)) == _revisions()[-1]:
            return _revisions()[-1]
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(_WAREHOUSE_FOLDER / "migrations").replace("%", "%%"))
        command.upgrade(config, "head")
        _define_views(connection, warehouse)
        if store:  # In the same transaction, so that no gate is ever asked without them.
            take_from_store(warehouse, connection, store)
        derive_again(connection, warehouse.unstable_pct)
    if store and revision:  # The stored changes are an older version's answers.
        from benchfleet.results.analysis import analyse

        analyse(warehouse, store, None)
    return _revisions()[-1]


def _revisions() -> list[str]:
    return sorted(
        path.name.partition("_")[0] for path in (_WAREHOUSE_FOLDER / "migrations/versions").glob("[0-9]*.py")
    )


def _known_revision(connection: sa.Connection, warehouse: Warehouse) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    revision: str | None = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
    if revision is not None and revision not in _revisions():
        raise BadInput(
            f"the warehouse at {warehouse.name} has the newer schema {revision}; upgrade benchfleet"
        )
    return revision


def _define_views(connection: sa.Connection, warehouse: Warehouse) -> None:
    columns = ", ".join(f'"{name}"' for name in Result.model_fields)
    views = {
        "results": f"SELECT {columns} FROM trials",
        "trusted_results": "SELECT * FROM results WHERE verdict = 'trusted' AND set_aside IS NULL",
    } | {
        path.stem: path.read_text(encoding="utf-8")
        for path in sorted((_WAREHOUSE_FOLDER / "views").glob("*.sql"))
    }
    for name, query in views.items():
        if not warehouse.is_shared:
            connection.exec_driver_sql(f"DROP VIEW IF EXISTS {name}")
        # Replacing, not dropping, keeps the views and grants that users built on these.
        create = "CREATE OR REPLACE VIEW" if warehouse.is_shared else "CREATE VIEW"
        connection.exec_driver_sql(f"{create} {name} AS\n{query}", execution_options={"no_parameters": True})
