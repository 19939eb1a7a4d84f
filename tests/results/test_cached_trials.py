"""The nightly analysis reads from a local copy. Its answers must be those of the commands, which don't."""

import shutil
import signal
import threading
import time
from dataclasses import replace

import pytest

from benchfleet.results import cached_trials, remarks, selection
from benchfleet.results.analysis import analyse
from benchfleet.results.filters import Filter
from benchfleet.results.reading import read_ahead
from benchfleet.results.results import Results
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.load import derive_again, load
from benchfleet.store.warehouse.query import run_sql
from tests.store.warehouse.trials import history, migrated

STEP = [100] * 8 + [110] * 4
on_sqlite = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)


@pytest.fixture
def results(warehouse, settings, monkeypatch):
    monkeypatch.setattr(cached_trials, "TRIALS_IN_A_FILE", 30)
    load(warehouse, [*history(STEP), *history([100] * 12, "b"), *history([50] * 12, job="other")])
    return Results.of(warehouse, Store.of(settings))


@pytest.fixture
def trials_read(monkeypatch):
    counts, read = [], selection.read_results

    def counting(*arguments):
        if count := len(trials := read(*arguments)):
            counts.append(count)
        return trials

    monkeypatch.setattr(selection, "read_results", counting)
    return counts


def analysed(results):
    """Each change's job, metric, and nights on either side."""
    analyse(results.warehouse, results.store, None)
    columns, stored = run_sql(results.warehouse, "SELECT * FROM changes ORDER BY first_at, job, metric")
    stored = [dict(zip(columns, row, strict=True)) for row in stored]
    afresh = results.select(Filter())
    figures = ("change_id", "before", "after", "trials_left_out")
    assert [[row[name] for name in figures] for row in stored] == [
        [getattr(change, name) for name in figures] for change in afresh.changes()
    ]
    sick = run_sql(results.warehouse, "SELECT change_id, after FROM sick_hosts")[1]
    assert sorted(map(tuple, sick)) == sorted((row.change_id, row.after) for row in afresh.sick_hosts())
    return [(row["job"], row["metric"], row["nights_before"], row["nights_after"]) for row in stored]


def test_a_night_reads_only_its_own_trials_and_rewrites_only_the_last_files(results, trials_read):
    analyse(results.warehouse, results.store, None)
    files = {path: path.read_bytes() for path in results.warehouse.cache.iterdir()}
    analyse(results.warehouse, results.store, None)
    load(results.warehouse, history([110], first_night=90))
    analyse(results.warehouse, results.store, None)

    assert trials_read == [108, 3]
    assert [path.read_bytes() == then for path, then in files.items()].count(False) == 1 < len(files)
    assert analysed(results) == [("resnet", "duration_s", 8, 5)]


def test_whatever_changes_an_old_trial_reaches_the_analysis(results):
    warehouse, store = results.warehouse, results.store
    assert analysed(results) == [("resnet", "duration_s", 8, 4)]

    load(warehouse, history([110], first_night=7))
    assert analysed(results) == [("resnet", "duration_s", 7, 5)]

    remarks.exclude(warehouse, store, "campaign_id", ["nightly-2"], "a power cut")
    assert analysed(results) == [("resnet", "duration_s", 6, 5)]
    remarks.exclude(warehouse, store, "campaign_id", ["nightly-2"], None)
    assert analysed(results) == [("resnet", "duration_s", 7, 5)]

    load(warehouse, history([60] * 3, first_night=12, job="renamed", was=["other"]))
    assert analysed(results)[1:] == [("renamed", "duration_s", 12, 3)]


@on_sqlite
def test_a_metric_that_is_declared_later_is_read_for_earlier_nights_too(results):
    earlier = history([100] * 8, job="own", metrics={"p99": 5.0})
    load(results.warehouse, earlier)
    assert len(analysed(results)) == 1

    declared = {"metrics": {"p99": 7.0}, "declared_metrics": {"p99": {"better": "lower", "unit": "ms"}}}
    load(results.warehouse, history([100] * 3, first_night=8, job="own", **declared))
    assert ("own", "p99", 8, 3) in analysed(results)


@on_sqlite
def test_a_new_metric_that_nobody_declared_costs_only_its_own_trials(results, trials_read):
    analyse(results.warehouse, results.store, None)
    load(results.warehouse, history([100], first_night=90, job="own", metrics={"p99": 5.0}))
    analyse(results.warehouse, results.store, None)
    assert trials_read == [108, 3]


@on_sqlite
@pytest.mark.parametrize("suite", [None, "", "none"])
def test_a_suite_without_a_name_is_analysed(results, suite):
    load(results.warehouse, history([100] * 5 + [120] * 5, first_night=90, job="own", suite=suite))
    assert ("own", "duration_s", 5, 5) in analysed(results)


def test_ctrl_c_does_not_wait_for_a_read():
    release, ended = threading.Event(), threading.Event()

    def stuck(_):
        time.sleep(0.1)  # Until the main thread waits.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release.wait(30)
        ended.set()

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            next(read_ahead([[]], stuck))
        assert not ended.is_set()
    finally:
        signal.signal(signal.SIGINT, earlier)
        release.set()


@on_sqlite
def test_another_warehouse_with_the_same_names_is_not_answered_from_this_ones_copy(results, settings):
    analysed(results)
    other = migrated(replace(settings, warehouse_url=f"sqlite:///{settings.home}/other.db"))
    load(other, history([100] * 12))
    assert other.cache == results.warehouse.cache
    assert analysed(Results.of(other, results.store)) == []


@on_sqlite
@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda whole: whole[:-9], lambda whole: whole[:-900] + b"\x40" * 800 + whole[-100:]],
    ids=["empty", "cut", "overwritten"],
)
def test_a_damaged_file_is_made_again(results, trials_read, damage):
    analyse(results.warehouse, results.store, None)
    for path in results.warehouse.cache.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        analyse(results.warehouse, results.store, None)
    assert trials_read == [108, 108]
    assert analysed(results) == [("resnet", "duration_s", 8, 4)]


@on_sqlite
def test_a_folder_that_cannot_be_written_is_named_and_stops_nothing(results, caplog):
    analysed(results)
    shutil.rmtree(results.warehouse.cache)
    results.warehouse.cache.touch()
    assert analysed(results) == [("resnet", "duration_s", 8, 4)]
    assert str(results.warehouse.cache) in caplog.text


def test_trials_that_were_loaded_before_jobs_had_versions_are_analysed(results):
    with results.warehouse.writing() as connection:
        connection.exec_driver_sql("DELETE FROM job_versions")
        derive_again(connection, results.warehouse.unstable_pct)  # As every migration does.
    assert analysed(results) == [("resnet", "duration_s", 8, 4)]
