"""The answers that the analysis stores must be those that the commands work out afresh."""

import signal
import threading
import time

import pytest

from benchfleet.results import decisions, reading, selection
from benchfleet.results.analysis import analyse
from benchfleet.results.filters import Filter
from benchfleet.results.results import Results
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.load import load
from benchfleet.store.warehouse.query import run_sql
from tests.store.warehouse.trials import history

STEP = [100] * 8 + [110] * 4
on_sqlite = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)


@pytest.fixture
def results(warehouse, settings, monkeypatch):
    monkeypatch.setattr(reading, "MOST_TRIALS_IN_A_PART", 30)
    load(warehouse, [*history(STEP), *history([100] * 12, "b"), *history([50] * 12, job="other")])
    return Results.of(warehouse, Store.of(settings))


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


def test_whatever_changes_an_old_trial_reaches_the_analysis(results):
    warehouse, store = results.warehouse, results.store
    assert analysed(results) == [("resnet", "duration_s", 8, 4)]

    load(warehouse, history([110], first_night=7))
    assert analysed(results) == [("resnet", "duration_s", 7, 5)]

    decisions.exclude(warehouse, store, "campaign_id", ["nightly-2"], "a power cut")
    assert analysed(results) == [("resnet", "duration_s", 6, 5)]
    decisions.exclude(warehouse, store, "campaign_id", ["nightly-2"], None)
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
@pytest.mark.parametrize("suite", [None, "", "none"])
def test_a_suite_without_a_name_is_analysed(results, suite):
    load(results.warehouse, history([100] * 5 + [120] * 5, first_night=90, job="own", suite=suite))
    assert ("own", "duration_s", 5, 5) in analysed(results)
    analyse(results.warehouse, results.store, None, "none")
    assert results.sql("SELECT job FROM changes WHERE job = 'own'")["job"].tolist() == ["own"]


@on_sqlite
def test_ctrl_c_does_not_wait_for_a_read(results, monkeypatch):
    release, ended = threading.Event(), threading.Event()

    def stuck(*_):
        time.sleep(0.1)  # Until the main thread waits.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release.wait(30)
        ended.set()

    monkeypatch.setattr(selection, "read_results", stuck)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            next(results.select(Filter()).parts())
        assert not ended.is_set()
    finally:
        signal.signal(signal.SIGINT, earlier)
        release.set()
