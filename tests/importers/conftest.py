import shutil

import pytest

from benchfleet.importers.base import ImportOptions
from benchfleet.importers.run import import_path
from benchfleet.ingest.pipeline import Ingest
from benchfleet.results.migrate import open_warehouse
from benchfleet.settings import SHIPPED, Settings
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.query import run_sql


class Home:
    """A store and a warehouse of their own."""

    def __init__(self, folder):
        self.settings = Settings(home=folder, include=SHIPPED / "include")
        self.store, self.warehouse = Store.of(self.settings), open_warehouse(self.settings)

    def take(self, source, path, **options):
        ingest = Ingest(self.settings)
        ingest.warehouse = self.warehouse
        return import_path(source, path, ImportOptions(**options), ingest)

    def rows(self, query="SELECT * FROM results ORDER BY started_at, repetition, trial_id"):
        columns, rows = run_sql(self.warehouse, query)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def reason(self, metric):
        return self.rows(f"SELECT DISTINCT reason FROM unmeasured WHERE metric = '{metric}'")[0]["reason"]

    def findings(self):
        return [row["code"] for row in self.rows("SELECT code FROM findings ORDER BY code")]


@pytest.fixture(scope="session")
def new_home(tmp_path_factory):
    migrated = tmp_path_factory.mktemp("migrated")
    Home(migrated)
    return lambda: Home(shutil.copytree(migrated, tmp_path_factory.mktemp("home"), dirs_exist_ok=True))


@pytest.fixture
def home(new_home):
    return new_home()


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        return path

    return write
