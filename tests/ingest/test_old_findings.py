"""What version 0.1.0's expectations found is converted once, and from then on told by a field."""

import gzip
import json
import shutil
import sqlite3
from contextlib import closing

import psycopg
import pytest

from benchfleet.quality.rules import forget_verdict, is_from_expectation
from benchfleet.results.migrate import migrate
from benchfleet.schema.measurement import Finding, Measurement
from benchfleet.schema.raw_format import expectation_column_in
from benchfleet.settings import Settings
from benchfleet.store.warehouse.connection import Warehouse
from tests.ingest.homes import Home, expect
from tests.release.frozen_files import RELEASES
from tests.store.warehouse.trials import trial

OLD_FINDING = {
    "code": "expectation_failed",
    "verdict": "rejected",
    "evidence": "duration_s is 1.2; expected max_value 0.5.",
    "remedy": "Change it.",
}
LOOKALIKE = OLD_FINDING | {"code": "job_error", "evidence": "ValueError: the rank is 3; expected 4."}


def add_old_findings(connection, trial_id):
    for position, finding in enumerate((OLD_FINDING, LOOKALIKE), 50):
        connection.execute(f"INSERT INTO trial_findings VALUES {(trial_id, position, *finding.values())}")


def validated_trials(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


@pytest.fixture(params=RELEASES, ids=str)
def release(request):
    return request.param


@pytest.fixture
def validated_file(release, tmp_path):
    """A nightly campaign's file of validated trials, in a copy of the release's home."""
    folder = shutil.copytree(release.folder / "home", tmp_path / "home")
    return min(folder.glob("raw/campaigns/nightly-2*/validated-*"))


@pytest.mark.parametrize("has_warehouse", [True, False])
def test_a_released_homes_rejection_stands_until_its_own_rule_is_corrected(
    validated_file, has_warehouse, tmp_path, monkeypatch, capsys
):
    home, trials = Home(tmp_path / "home", monkeypatch, capsys), validated_trials(validated_file)
    trial_id = trials[0]["trial_id"]
    validated_file.with_name("expectations.json").unlink(missing_ok=True)
    if has_warehouse:
        with closing(sqlite3.connect(tmp_path / "home/warehouse.db")) as connection, connection:
            add_old_findings(connection, trial_id)
    else:
        trials[0]["findings"] += [OLD_FINDING, LOOKALIKE]
        validated_file.write_bytes(gzip.compress("\n".join(map(json.dumps, trials)).encode()))
        home.lose_warehouse()
    query = f"SELECT code, expectation_column FROM trial_findings WHERE trial_id = '{trial_id}'"

    assert "1 trials keep findings" in home.rebuild()
    assert home.rows(query) == [("expectation_failed", "duration_s")]
    home.use(include=expect(tmp_path / "include", "duration_s", max_value=50))
    home.rebuild()
    assert home.rows(query) == []


@pytest.mark.heavy
def test_a_released_postgresql_warehouse_is_converted(release, postgres):
    url = postgres.new_database()
    with psycopg.connect(url.replace("+psycopg", "")) as connection:
        connection.execute(release.text("postgresql.sql"))
        connection.execute("SET search_path TO public")
        add_old_findings(connection, "nightly-earlier-1-local-1")
    migrate(Warehouse.of(Settings(release.folder, release.folder, warehouse_url=url)))
    with psycopg.connect(url.replace("+psycopg", "")) as connection:
        query = "SELECT code, expectation_column FROM trial_findings WHERE expectation_column IS NOT NULL"
        assert connection.execute(query).fetchall() == [("expectation_failed", "duration_s")]


@pytest.mark.parametrize(
    ("evidence", "column"),
    [
        ("metrics.val/top-1 is NULL; expected column values to not be null.", "metrics.val/top-1"),
        ("gpu_energy_j is 3 and cpu_energy_j is 4; expected or_equal True.", "gpu_energy_j"),
        ("gpu_energy_j and cpu_energy_j gave 2; expected or_equal True.", "gpu_energy_j"),
        ("loss gave 7.5; expected max_value 5.", "loss"),
        ("The batch gave 2; expected min_value 3.", "*"),
        ("GPU 0 is split into MIG slices, and its readings are of the whole card.", None),
        ("2 reports were not read whole. The first: 'x is 3; expected 4'", None),
    ],
)
def test_each_old_wording_gives_its_column(evidence, column):
    assert expectation_column_in(evidence) == column


def test_an_old_measure_folder_loses_only_what_validation_found():
    old = Measurement.model_validate(trial().model_dump() | {"findings": [OLD_FINDING, LOOKALIKE]})
    forget_verdict(old)
    assert [finding.code for finding in old.findings] == ["job_error"]


def test_a_new_finding_is_never_told_by_its_wording():
    new = Measurement.model_validate_json(trial(findings=[Finding(**OLD_FINDING)]).model_dump_json())
    forget_verdict(new)
    assert len(new.findings) == 1 and not is_from_expectation(new.findings[0])
