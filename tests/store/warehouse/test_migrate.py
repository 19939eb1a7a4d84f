import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from benchfleet.errors import BadInput
from benchfleet.results import migrate as migrations
from benchfleet.results.analysis import analyse
from benchfleet.results.migrate import VERSION_TABLE, migrate, open_warehouse
from benchfleet.store.raw import Store
from benchfleet.store.warehouse import schema
from benchfleet.store.warehouse.connection import Warehouse, WarehouseUnavailable
from benchfleet.store.warehouse.load import load
from benchfleet.store.warehouse.query import run_sql
from tests.store.warehouse.trials import history, trial

NEXT_MIGRATION = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "9000", "{latest}"


def upgrade():
    op.add_column("case_statistics", sa.Column("added", sa.Text))
"""


def test_the_migrations_build_the_schema(warehouse):
    with warehouse.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []


@pytest.mark.parametrize("settings", ["postgresql"], indirect=True)
def test_a_shared_warehouse_is_refused_until_it_is_migrated(settings):
    with pytest.raises(BadInput, match="is empty; run `benchfleet migrate`"):
        open_warehouse(settings)
    migrate(Warehouse.of(settings))
    plain_url = settings.warehouse_url.replace("+psycopg", "")
    assert (
        run_sql(open_warehouse(replace(settings, warehouse_url=plain_url)), "SELECT * FROM results")[1] == []
    )


@pytest.mark.parametrize("settings", ["postgresql"], indirect=True)
def test_an_error_does_not_show_the_password(settings, postgres):
    with pytest.raises(WarehouseUnavailable, match="does not exist") as raised:
        open_warehouse(replace(settings, warehouse_url=f"{settings.warehouse_url}_missing"))
    assert postgres.password not in str(raised.value)


@pytest.mark.parametrize("settings", ["sqlite"], indirect=True)
def test_a_new_file_can_be_opened_by_two_at_once_and_a_bad_url_by_none(settings):
    with ThreadPoolExecutor() as pool:
        opened = list(pool.map(open_warehouse, [settings, settings]))
    assert [run_sql(warehouse, "SELECT * FROM results")[1] for warehouse in opened] == [[], []]
    for url in ("warehouse.db", "sqlite://", "sqlite:///:memory:", "mysql:///results"):
        with pytest.raises(BadInput, match="BENCHFLEET_WAREHOUSE"):
            open_warehouse(replace(settings, warehouse_url=url))


def test_a_newer_schema_is_refused(settings, warehouse):
    with warehouse.writing() as connection:
        connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '9000'")
    for use in (lambda: open_warehouse(settings), lambda: migrate(warehouse)):
        with pytest.raises(BadInput, match="newer schema 9000; upgrade benchfleet"):
            use()


def test_a_users_views_and_rows_survive_a_migration(settings, warehouse, tmp_path, monkeypatch):
    load(warehouse, [trial()])
    with warehouse.writing() as connection:
        connection.exec_driver_sql(
            "CREATE VIEW mine AS SELECT r.job, trials FROM results r JOIN case_summary USING (case_id)"
        )
    later = shutil.copytree(migrations._WAREHOUSE_FOLDER, tmp_path / "later")
    (later / "migrations/versions/9000_next.py").write_text(NEXT_MIGRATION.format(latest=migrate(warehouse)))
    monkeypatch.setattr(migrations, "_WAREHOUSE_FOLDER", later)

    if warehouse.is_shared:
        with pytest.raises(BadInput, match="has the older schema"):
            open_warehouse(settings)
        assert migrate(warehouse) == "9000"

    assert run_sql(open_warehouse(settings), "SELECT added FROM case_summary")[1] == [(None,)]
    assert run_sql(warehouse, "SELECT * FROM mine")[1] == [("resnet", 1)]


def test_the_changes_that_an_older_version_stored_get_their_true_states(
    settings, warehouse, tmp_path, monkeypatch
):
    load(
        warehouse,
        history([100] * 6 + [130] * 6 + [114] * 6) + history([100] * 6 + [130] * 6 + [100] * 6, "b"),
    )
    analyse(warehouse, store := Store.of(settings), None)
    with warehouse.writing() as connection:
        for statement in (
            "ALTER TABLE changes DROP COLUMN state",
            "ALTER TABLE changes DROP COLUMN standing_pct",
            "CREATE TABLE job_versions (job TEXT)",
            f"UPDATE {VERSION_TABLE} SET version_num = '0007'",
        ):
            connection.exec_driver_sql(statement)
    # The warehouse already has what the later migrations add.
    later = shutil.ignore_patterns("0009_*", "00[1-9]*")
    up_to_states = shutil.copytree(migrations._WAREHOUSE_FOLDER, tmp_path / "earlier", ignore=later)
    monkeypatch.setattr(migrations, "_WAREHOUSE_FOLDER", up_to_states)
    migrate(warehouse, store)
    states = run_sql(warehouse, "SELECT host, state FROM changes WHERE worse ORDER BY host")[1]
    assert states == [("a", "open"), ("b", "undone")]
