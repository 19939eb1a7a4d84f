"""A home to ingest into, with the commands that do it, and one real trial."""

import shutil
from dataclasses import replace

import pytest

from benchfleet.backends.driver import seal_folder
from benchfleet.cli.warehouse import rebuild
from benchfleet.importers.base import ImportOptions
from benchfleet.importers.run import import_path
from benchfleet.ingest.pipeline import Ingest
from benchfleet.results.migrate import open_warehouse
from benchfleet.settings import SHIPPED, Settings
from benchfleet.store.raw import trial_key
from benchfleet.store.warehouse.query import run_sql
from benchfleet.trial.figures import derive
from tests.trial.conftest import Machine

NO_PROJECT = SHIPPED / "include"
TRAINING = """
say phase=warmup; sleep 0.2
for epoch in 1 2; do
    say phase=train epoch=$epoch; sleep 0.5; say samples=700 loss=0.5 accuracy=0.$((epoch * 4))
done
echo '{"samples": '
"""


class Home:
    def __init__(self, folder, monkeypatch, capsys):
        self._monkeypatch, self._capsys = monkeypatch, capsys
        self.settings = Settings(folder, NO_PROJECT)
        monkeypatch.setattr(Settings, "from_env", lambda: self.settings)

    @property
    def ingest(self):
        return Ingest(self.settings)

    def use(self, **settings):
        self.settings = replace(self.settings, **settings)

    def take(self, source, path, **options):
        return import_path(source, path, ImportOptions(**options), self.ingest)

    def rebuild(self, **options):
        """Returns what the command says."""
        self._capsys.readouterr()
        rebuild(**options)
        return self._capsys.readouterr().err

    def lose_warehouse(self):
        (self.settings.home / "warehouse.db").unlink()

    def rows(self, query):
        return run_sql(self.ingest.warehouse, query)[1]


@pytest.fixture(scope="session")
def migrated_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("migrated")
    open_warehouse(Settings(folder, folder))
    return folder


@pytest.fixture
def home(migrated_home, tmp_path, monkeypatch, capsys):
    return Home(shutil.copytree(migrated_home, tmp_path / "home"), monkeypatch, capsys)


@pytest.fixture(scope="session")
def real_trial(tmp_path_factory):
    """Its measurement and its folder, as the host side left them. The samples are still spools."""
    machine = Machine(tmp_path_factory.mktemp("machine"))
    users = [machine.add_gpu(power_w=power_w).users for power_w in (100.0, 250.0)]
    script = "".join(f"echo $$ > {path}\n" for path in users) + TRAINING
    entry = {"price_usd_per_hour": 2, "grid_g_co2_per_kwh": 300}
    measurement = machine.measure(script, gpus=2, target_accuracy=0.7, entry=entry)
    return measurement, machine.settings.home / "host/outbox" / measurement.trial_id


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def collect(home, real_trial):
    """As a campaign does. Returns the store, the trial's key in it and its measurement there."""
    folder = shutil.copytree(real_trial[1], home.settings.home / "fetched")
    store, measurement = home.ingest.store, seal_folder(folder)
    key = trial_key(measurement.campaign_id, measurement.trial_id)
    for name in measurement.files:
        store.upload(folder / name, f"{key}/{name}")
    store.write_measurement(measurement)
    return store, key, store.read_measurement(measurement.campaign_id, measurement.trial_id)


def correct_a_formula(monkeypatch):
    monkeypatch.setattr(derive, "_JOULES_PER_KWH", derive._JOULES_PER_KWH / 2)


def expect(include, column="duration_s", max_value=5):
    """A project as `init` makes it, with one more expectation."""
    shutil.copytree(NO_PROJECT / "expectations", include / "expectations", dirs_exist_ok=True)
    (include / "expectations/mine.yaml").write_text(
        "name: mine\nexpectations:\n- type: expect_column_values_to_be_between\n"
        f"  kwargs: {{column: {column}, max_value: {max_value}}}\n"
    )
    return include
