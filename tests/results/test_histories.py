"""What joins and what splits a history, and that those of the first release go on."""

import json
import shutil
from datetime import timedelta

import pytest
import sqlalchemy as sa

from benchfleet.results import migrate as migrations
from benchfleet.results.analysis import analyse
from benchfleet.results.decisions import accept
from benchfleet.results.filters import Filter
from benchfleet.results.results import Results
from benchfleet.schema.measurement import Action
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.connection import Warehouse
from benchfleet.store.warehouse.load import load
from benchfleet.store.warehouse.query import run_sql
from tests.store.warehouse.trials import FIRST_NIGHT, migrated
from tests.suite.planning import plan

on_sqlite = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)
LIMITED = {"timeout_s": "{limit}"}
TUNING = {"gpu_power_limit_w": 300, "gpu_clocks_mhz": {"memory": 9, "graphics": 8}, "turbo": False}
SET = {"gpu_power_limit": "Set to 300, from 700.", "gpu_clocks": "Already 9,8.", "turbo": "Set to 0, from 1."}
NO_GPU = SET | dict.fromkeys(["gpu_power_limit", "gpu_clocks"], "The job has no GPU to set.")


def nights(first, durations_s, limit=60, tuning=None, **fields):
    (case,) = plan(LIMITED, variables={"limit": limit}, tuning=tuning or {}).cases
    return [
        case.unmeasured(
            "succeeded", None, trial_id=f"{night}-{n}", campaign_id=f"s-{night:02}", host="a"
        ).model_copy(
            update={"started_at": FIRST_NIGHT + timedelta(night, n), "duration_s": duration_s + n / 10}
            | {"verdict": "trusted", **fields}
        )
        for night, duration_s in enumerate(durations_s, first)
        for n in range(3)
    ]


def released(first, durations_s, details, limit=60, **fields):
    """As the first release stored them: only the host's preparation tells of their tuning."""
    steps = [Action(action=name, done=True, detail=detail) for name, detail in details.items()]
    return [
        trial.model_copy(update={"tuning": None, "timeout_variables": None, "preparation": steps})
        for trial in nights(first, durations_s, limit, **fields)
    ]


def sizes(warehouse):
    """The nights in each history, oldest first."""
    by_trials, by_summaries = (
        [
            count
            for (count,) in run_sql(warehouse, f"{query} GROUP BY history_id ORDER BY MIN(campaign_id)")[1]
        ]
        for query in ("SELECT COUNT(*) / 3 FROM results", "SELECT COUNT(*) FROM case_summary")
    )
    assert by_trials == by_summaries
    return by_trials


@pytest.mark.parametrize(
    ("job", "names"),
    [
        (LIMITED, ["limit"]),
        ({}, ["timeout_s"]),
        ({"timeout_s": "{own}", "variables": {"own": 5, "other": 1}}, ["own"]),
        ({"timeout_s": "{long}", "derived": {"long": {"by": "limit", "values": {"60": 600}}}}, ["limit"]),
        (LIMITED | {"command": ["run", "{limit}"]}, []),
        (LIMITED | {"command": ["run", "{timeout_s}"]}, []),
        (LIMITED | {"command": ["run", "{long}"], "derived": {"long": "{limit}0"}}, []),
        ({"timeout_s": "{axis}", "matrix": {"axis": [1]}}, []),
    ],
)
def test_a_timeout_variable_is_one_that_sets_nothing_else(job, names):
    (case,) = plan(job, variables={"limit": 60, "timeout_s": 5}).cases
    assert (
        json.loads(case.unmeasured("failed", None, trial_id="t", campaign_id="c").timeout_variables) == names
    )


@on_sqlite
def test_a_history_goes_on_under_another_timeout_or_limit_but_not_under_other_tuning(warehouse, settings):
    load(warehouse, nights(0, [100] * 8, gpu_power_limit_w=700))
    load(warehouse, nights(8, [120] * 4, limit=90, gpu_power_limit_w=400))
    load(warehouse, nights(12, [150] * 4, limit=90, tuning=TUNING, gpu_power_limit_w=300))
    assert sizes(warehouse) == [12, 4]
    assert run_sql(warehouse, "SELECT COUNT(DISTINCT case_id) FROM results")[1] == [(2,)]
    changes = Results.of(warehouse, Store.of(settings)).changes()
    assert list(changes["environment_changes"]) == ["gpu_power_limit_w: 700 -> 400"]


@on_sqlite
@pytest.mark.parametrize(
    ("details", "tuning", "expected"),
    [
        ({}, {}, [6]),
        (SET, TUNING, [6]),
        (NO_GPU, TUNING, [6]),
        ({}, TUNING, [4, 2]),
        (SET, {}, [4, 2]),
        (SET, TUNING | {"gpu_power_limit_w": 250}, [4, 2]),
    ],
)
@pytest.mark.parametrize("old_first", [True, False])
def test_released_trials_join_new_ones_of_the_same_tuning(warehouse, details, tuning, expected, old_first):
    never_ran = released(2, [0], {}, duration_s=None, started_at=None, status="cancelled", verdict="rejected")
    old = released(0, [100] * 2, details, limit=30) + never_ran + released(3, [100], details)
    new = nights(4, [100] * 2, limit=90, tuning=tuning)
    for trials in (old, new) if old_first else (new, old):
        load(warehouse, trials)
    assert sizes(warehouse) == expected
    assert load(warehouse, old + new) == 0


def as_first_release(settings, trials, tmp_path, monkeypatch):
    """A warehouse with the first schema."""
    warehouse, first = (
        Warehouse.of(settings),
        shutil.copytree(migrations._WAREHOUSE_FOLDER, tmp_path / "first"),
    )
    for path in (first / "migrations/versions").glob("*.py"):
        if not path.name.startswith("0001"):
            path.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "_WAREHOUSE_FOLDER", first)
        patch.setattr(migrations, "_define_views", lambda *_: None)
        migrations.migrate(warehouse)
    steps = [
        {"trial_id": trial.trial_id, "position": n, **vars(step)}
        for trial in trials
        for n, step in enumerate(trial.preparation)
    ]
    with warehouse.writing() as connection:
        for name, rows in (("trials", list(map(vars, trials))), ("preparation", steps)):
            table = sa.Table(name, sa.MetaData(), autoload_with=connection)
            connection.execute(table.insert(), [{c.name: row.get(c.name) for c in table.c} for row in rows])


def test_a_released_warehouse_goes_on_with_what_was_accepted_and_told(settings, tmp_path, monkeypatch):
    as_first_release(settings, released(0, [100] * 8 + [120] * 8 + [150] * 4, SET), tmp_path, monkeypatch)
    warehouse, store = migrated(settings), Store.of(settings)
    results = Results.of(warehouse, store)
    accepted_id, told_id = results.changes()["change_id"]
    analyse(warehouse, store, lambda message: None)
    accept(results.select(Filter()), [accepted_id], None)
    for path in list((settings.home / "raw/answers").rglob("*.json")):
        record = json.loads(path.read_text())
        for mark in record["marks"]:
            del mark["tuning"], mark["provisional"]
        path.unlink()
        path.with_name(f"{path.name.partition('.')[0]}.json").write_text(
            json.dumps(record | {"format_version": 1})
        )
    with warehouse.writing() as connection:  # The release kept them only in the store.
        connection.exec_driver_sql("DELETE FROM decisions")

    load(warehouse, nights(20, [150] * 2, limit=90, tuning=TUNING))

    assert sizes(warehouse) == [22]
    assert analyse(warehouse, store, pytest.fail) == []
    assert results.changes()[["change_id", "accepted", "nights_after"]].to_numpy().tolist() == [
        [accepted_id, True, 8],
        [told_id, False, 6],
    ]
