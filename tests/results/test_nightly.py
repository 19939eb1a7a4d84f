import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from threading import Barrier, BrokenBarrierError

import pytest
from pytest import approx

from benchfleet.results import reading
from benchfleet.results.analysis import analyse
from benchfleet.results.filters import Filter
from benchfleet.schema.raw_format import DamagedFile, NewerFormat
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.load import load
from benchfleet.store.warehouse.query import run_sql
from tests.store.warehouse.trials import history, migrated, trial
from tests.web.nights import slowdown_and_sick_host

STEADY = [100] * 16
STEP = [100] * 10 + [110] * 6
on_sqlite = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)


@pytest.fixture
def store(settings):
    return Store.of(settings)


def test_a_change_and_a_sick_host_are_stored_and_told_once(warehouse, store):
    assert analyse(warehouse, store, pytest.fail) == []
    slower = history(STEP[:10], driver_version="550") + history(
        STEP[10:], first_night=10, driver_version="560"
    )
    never_ran = trial(16, 9, started_at=None, status="cancelled", verdict="rejected", duration_s=None)
    load(warehouse, [*slower, never_ran, *history(STEADY, "b"), *history(STEADY, "c")])
    told = []

    assert analyse(warehouse, store, told.append, "nightly") == told

    change, sick = told
    assert "nightly/resnet on a: duration_s +" in change and "(worse) from 2025-03-11" in change
    assert "driver_version: 550 -> 560" in change
    assert "a is slower since 2025-03-11" in sick
    load(warehouse, history([110], first_night=16))
    assert analyse(warehouse, store, pytest.fail, "nightly") == []
    query = "SELECT host, scope, change_pct, trials_left_out FROM changes"
    assert run_sql(warehouse, query)[1] == [("a", "host", approx(10, abs=0.3), 1)]
    assert run_sql(warehouse, "SELECT host, symptom, peers FROM sick_hosts")[1] == [("a", "slower", 2)]


@on_sqlite
def test_a_change_of_the_fleet_is_told_in_one_line(warehouse, store):
    load(warehouse, [row for host in "abc" for row in history(STEP, host)])
    (message,) = analyse(warehouse, store, None)
    _, line = message.splitlines()
    assert "on the fleet (3 of 3 hosts" in line


@on_sqlite
def test_a_provisional_change_is_told_at_once_withdrawn_and_silences_no_later_one(warehouse, store):
    load(warehouse, history([100] * 10))
    told = []
    for night, duration_s in enumerate([200, 200, 100, 100, 100, 200, 200, 200, 200], 10):
        load(warehouse, history([duration_s], first_night=night))
        told += [(night, message) for message in analyse(warehouse, store, lambda message: None, "nightly")]
    (first, alert), (second, withdrawal), (third, later) = told
    assert (first, second, third) == (10, 12, 15)
    assert "(worse, provisional) from 2025-03-11" in alert and "from 2025-03-16" in later
    assert "withdrawn" in withdrawal and alert[-14:] in withdrawal
    assert run_sql(warehouse, "SELECT provisional, nights_after FROM changes")[1] == [(False, 4)]


@on_sqlite
def test_throttling_and_failures_are_told(warehouse, store):
    load(warehouse, history([100] * 10) + history([100] * 10, job="bert"))
    load(warehouse, history([130] * 2, first_night=10, verdict="suspect", gpu_throttled_s=40))
    load(warehouse, history([1] * 2, first_night=10, job="bert", status="out_of_memory", verdict="rejected"))
    failures, throttling = analyse(warehouse, store, lambda message: None)
    assert "nightly/bert on a: failed_pct +100.0 points" in failures
    assert "a is throttling since 2025-03-11" in throttling
    assert analyse(warehouse, store, pytest.fail) == []


@on_sqlite
def test_a_change_is_not_told_until_telling_has_worked(warehouse, store):
    def broken(message):
        raise ConnectionError

    load(warehouse, history(STEP))
    untold = analyse(warehouse, store, None)
    with pytest.raises(ConnectionError):
        analyse(warehouse, store, broken)
    told = []
    analyse(warehouse, store, told.append)
    assert told == untold != []


def test_two_campaigns_that_finish_at_once_tell_a_change_once(warehouse, store):
    load(warehouse, history(STEP))
    told, both_telling = [], Barrier(2)

    def tell(message):
        told.append(message)
        load(warehouse, [trial(job="loading goes on")])
        with suppress(BrokenBarrierError):
            both_telling.wait(0.4)

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda suite: analyse(warehouse, store, tell, suite), ["nightly", None]))
    assert len(told) == 1


@on_sqlite
def test_what_was_told_survives_a_rebuild(settings, warehouse, store, tmp_path):
    rebuilt = migrated(replace(settings, home=tmp_path / "rebuilt"))
    for each in (warehouse, rebuilt):
        load(each, history(STEP))
    assert analyse(warehouse, store, lambda message: None)
    assert analyse(rebuilt, store, pytest.fail) == []
    assert run_sql(rebuilt, "SELECT COUNT(*) FROM changes")[1] == [(1,)]


@on_sqlite
def test_analysing_one_suite_keeps_the_answers_of_the_others(warehouse, store):
    load(warehouse, history(STEP) + history(STEP, suite="weekly") + history(STEP, suite=None))
    analyse(warehouse, store, None)
    load(warehouse, history(STEADY))
    assert analyse(warehouse, store, None, "nightly") == analyse(warehouse, store, None, "none") == []
    assert sorted(run_sql(warehouse, "SELECT suite FROM changes")[1], key=str) == [("weekly",), (None,)]


@on_sqlite
def test_cases_that_moved_together_share_a_line_and_a_far_larger_move_has_its_own(warehouse, store):
    later_s = [105, 106, 107, 108, 109, 190]
    load(warehouse, [row for s in later_s for row in history([100] * 6 + [s] * 6, job=f"job{s}")])
    _, largest, others = analyse(warehouse, store, None)[0].splitlines()
    assert "job190" in largest and "In all" not in largest
    assert "job107" in others and re.search(r"In all, 5 cases moved, by up to \+[89]\.\d%", others)


@on_sqlite
def test_a_long_message_counts_what_it_leaves_out_and_starts_with_the_worst(warehouse, store):
    suites = {f"suite{n}": 110 + 5 * n for n in range(23)}
    load(warehouse, [row for name, s in suites.items() for row in history([100] * 6 + [s] * 6, suite=name)])
    lines = analyse(warehouse, store, None)[0].splitlines()
    assert "suite22" in lines[1]
    assert lines[21:] == ["- and 3 more: see `benchfleet changes`"]


@on_sqlite
@pytest.mark.parametrize(
    ("content", "error"), [(json.dumps({"format_version": 99}), NewerFormat), ("{", DamagedFile)]
)
def test_a_record_that_cannot_be_read_is_named(warehouse, store, content, error):
    store.write("answers/accepted/abc.json", content.encode())
    with pytest.raises(error, match=r"abc\.json"):
        analyse(warehouse, store, None)


def test_a_large_warehouse_gives_the_same_answers_in_parts(warehouse, store, monkeypatch):
    renamed = history(STEP[:10], job="old") + history(STEP[10:], first_night=10, job="a-new", was=["old"])
    load(warehouse, [*slowdown_and_sick_host(["b", "c"]), *renamed])

    def answers():
        messages = analyse(warehouse, store, None, "nightly")
        tables = (f"SELECT * FROM {table} ORDER BY change_id" for table in ("changes", "sick_hosts"))
        return messages, *(run_sql(warehouse, query)[1] for query in tables)

    at_once = answers()
    monkeypatch.setattr(reading, "MOST_TRIALS_IN_A_PART", 1)
    assert reading.jobs_in_parts(warehouse, Filter()) == [["a-new", "old"], ["b"], ["c"]]
    assert answers() == at_once and all(at_once)
