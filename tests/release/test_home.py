"""Each release's home: a measured campaign with a history, an import, an accepted change, an unsent trial."""

import json
import subprocess
import sys
from datetime import UTC, datetime
from unittest.mock import ANY

import psycopg
import pytest

from benchfleet.settings import Settings
from tests.release.frozen_files import assert_same_rows
from tests.release.surface import benchfleet, columns, printed
from tests.web.site import Site

# Sentences may be reworded.
PROSE = {"evidence", "remedy", "reason", "status_reason", "also_differs", "environment_changes"}
# A new metric is unmeasured in old trials, and a new expectation may inform about them.
MAY_GROW = {"unmeasured", "findings"}
STEP_QUESTION = ("changes", "--suite", "nightly", "--metric", "throughput")


def as_in_sqlite(name, value):
    if isinstance(value, str) and (name == "at" or name.endswith("_at")):
        return f"{datetime.fromisoformat(value).astimezone(UTC):%Y-%m-%d %H:%M:%S.%f}"
    return value


def as_derived_again(row):
    """The probe's rates have been corrected, which moves those of such even steps only a little."""
    if not (row.get("trial_id") or row.get("campaign_id") or "").startswith("probed-2"):
        return row
    if "framework_version" in row:  # The probe logged it, and the release left the column NULL.
        row = row | {"framework_version": ANY}
    return {
        n: pytest.approx(value, rel=0.05) if isinstance(value, float) else value for n, value in row.items()
    }


def with_only_trusted_trials_usable(campaign, release):
    """The releases counted suspect trials too, which no mean uses."""
    of_campaign = (
        row for row in release["views"]["results"] if row["campaign_id"] == campaign["campaign_id"]
    )
    suspect = sum(row["verdict"] == "suspect" for row in of_campaign)
    return campaign | {"usable_trials": campaign["usable_trials"] - suspect} if suspect else campaign


def assert_released_views(release, ignored=(), on_postgresql=False, rebuilt=False):
    for view, then in release["views"].items():
        then = list(map(as_derived_again, then)) if rebuilt else then
        if view == "campaigns":
            then = [with_only_trusted_trials_usable(row, release) for row in then]
        today = printed("sql", f"SELECT * FROM {view}")
        if on_postgresql:
            today = [{name: as_in_sqlite(name, value) for name, value in row.items()} for row in today]
        assert_same_rows(today, then, ignored, more_rows=view in MAY_GROW)
    # A metric that came later is NULL in old trials, and so needs a reason.
    query = "SELECT count(*) AS n FROM unmeasured WHERE metric = 'compile_s'"
    assert printed("sql", query) == printed(
        "sql", "SELECT count(*) AS n FROM results WHERE compile_s IS NULL"
    )
    for view, then in release["columns"].items():
        assert columns(view)[: len(then)] == then, view


def assert_released_answers(release):
    for question, then in release["answers"].items():
        assert_same_rows(printed(*question.split()), then, PROSE)


def test_it_opens_with_the_same_rows_and_answers(release, home):
    assert_released_views(release)
    assert_released_answers(release)


def test_the_released_example_queries_give_the_same_rows(release, home, project):
    for name, then in release["queries"].items():
        today = printed("sql", "-", stdin=(project / "include/sql" / name).read_text())
        assert_same_rows(today, then, more_rows=name == "night_unmeasured.sql")


@pytest.mark.parametrize("warehouse", ["empty", pytest.param("released", marks=pytest.mark.heavy)])
def test_it_rebuilds_to_the_same_figures_with_the_change_still_accepted(release, home, warehouse):
    if warehouse == "empty":
        (home / "warehouse.db").unlink()
    benchfleet("rebuild")
    assert_released_views(release, PROSE | {"raw_uri"}, rebuilt=True)
    assert_released_answers(release)
    assert printed("sql", "SELECT metric FROM changes WHERE accepted") == [{"metric": "throughput"}]


def test_its_postgresql_warehouse_migrates_under_a_users_view(release, home, postgres, monkeypatch):
    monkeypatch.setenv("BENCHFLEET_WAREHOUSE", url := postgres.new_database())
    with psycopg.connect(url.replace("+psycopg", "")) as connection:
        connection.execute(release.text("postgresql.sql"))
        connection.execute("CREATE VIEW public.mine AS SELECT * FROM public.results")
        connection.execute("CREATE VIEW public.my_cases AS SELECT * FROM public.case_summary")
    benchfleet("migrate")
    assert_released_views(release, on_postgresql=True)
    assert_released_answers(release)
    for own, view in (("mine", "results"), ("my_cases", "case_summary")):
        assert printed("sql", f"SELECT count(*) AS n FROM {own}") == [{"n": len(release["views"][view])}]


def test_its_decisions_outlast_a_teammate_who_migrates_it_first(release, home, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHFLEET_WAREHOUSE", f"sqlite:///{home / 'warehouse.db'}")
    with monkeypatch.context() as teammate:
        teammate.setenv("BENCHFLEET_HOME", str(tmp_path / "teammate"))
        benchfleet("exclude", "--campaign", "nightly-earlier-1", "--note", "A mistake")
        benchfleet("exclude", "--campaign", "nightly-earlier-1", "--undo")
        assert_same_rows(printed("sql", "SELECT * FROM exclusions"), release["views"].get("exclusions", []))
    benchfleet("migrate")
    monkeypatch.setenv("BENCHFLEET_HOME", str(tmp_path / "teammate"))
    assert_released_answers(release)
    names = "SELECT kind, name FROM decisions WHERE content IS NOT NULL"
    files = (release.folder / "home/raw/answers").glob("*/*")
    assert_same_rows(printed("sql", names), [{"kind": file.parent.name, "name": file.stem} for file in files])


def test_importing_the_same_file_again_adds_no_trial(release, home):
    benchfleet("import", "csv", release.folder / "history.csv")
    assert_same_rows(printed("sql", "SELECT * FROM results"), release["views"]["results"], {"raw_uri"})


def test_a_mistake_in_the_fleet_does_not_stop_a_restore(home, project):
    (project / "include/fleet.yaml").write_text("hosts: [")
    benchfleet("restore")
    assert not list((home / "host/outbox").iterdir())


@pytest.mark.heavy
def test_its_unsent_trial_reaches_the_warehouse(home):
    [folder] = (home / "host/outbox").iterdir()
    unsent = json.loads((folder / "measurement.json").read_text())
    benchfleet("restore")
    benchfleet("rebuild")
    figures = {name: unsent[name] for name in ("trial_id", "case_id", "status", "duration_s", "throughput")}
    today = printed("sql", "SELECT * FROM trusted_results WHERE suite = 'unsent'")
    assert_same_rows(today, [figures])
    assert not folder.exists()


def test_its_pages_tables_and_raw_files_are_served(release, home):
    site = Site(Settings.from_env())
    pages = release["pages"]
    assert set(pages["routes"]) - {route.path for route in site.client.app.routes} == set()
    for page, tables in pages["tables"].items():
        assert site.client.get(f"/{page}").status_code == 200, page
        for table in tables:
            response = site.client.get(f"/{page}{'&' if '?' in page else '?'}csv={table}")
            assert response.headers["content-type"].startswith("text/csv"), (page, table)
    trial = next(row for row in release["views"]["results"] if row["job"] == "gpu")
    for file in (home / f"raw/campaigns/{trial['campaign_id']}/trials/{trial['trial_id']}").iterdir():
        response = site.client.get("/raw", params={"id": trial["trial_id"], "name": file.name})
        assert response.content == file.read_bytes(), file.name
    assert site.figures("trial", id=trial["trial_id"]), "the timeline is drawn from the released samples"


@pytest.mark.heavy
def test_the_same_suite_continues_the_same_cases_and_history(release, home):
    [before] = printed(*STEP_QUESTION)
    command = [sys.executable, "-m", "benchfleet", "run", "nightly", "--job", "cpu", "--repetitions", "1"]
    subprocess.run([*command, "--note", "upgraded"], check=True, timeout=900)

    same = "case_id, parameters, derived, host, batch_size, throughput, samples, converged, verdict"
    query = f"SELECT {same} FROM results WHERE job = 'cpu' AND repetition = 1 AND note = 'upgraded'"
    first_round = [
        {name: row[name] for name in same.split(", ")}
        for row in release["views"]["results"]
        if (row["job"], row["repetition"]) == ("cpu", 1)
        and row["note"] == "released"
        and "earlier" not in row["campaign_id"]
    ]
    assert len(first_round) == 2
    assert_same_rows(printed("sql", query), first_round)
    [after] = printed(*STEP_QUESTION)
    assert (after["change_id"], after["accepted"]) == (before["change_id"], True)
    assert (after["nights_before"], after["nights_after"]) == (5, 5)
    assert (before["nights_before"], before["nights_after"]) == (5, 4)
