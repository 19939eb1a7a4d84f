"""Campaigns on a real scheduler."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from itertools import pairwise

import psutil
import pytest

from benchfleet.airflow import names
from benchfleet.airflow.client import CampaignRun, reparse_dags, run_path
from benchfleet.errors import BadInput
from tests.scheduler.fixtures import SECRET
from tests.scheduler.project import wait_for

STEPS = [names.PROVISION, names.DROP_CACHES, names.COOLDOWN, names.MEASURE, names.RESTORE]
AWKWARD = "{{ 7*7 }} $(echo x); {size} 'é\" --flag"


def step_times(embedded, trial_id):
    path = f"{run_path(names.trial_dag_id('local'), trial_id)}/taskInstances"
    tasks = {task["task_id"]: task for task in embedded.api.get_all(path, "task_instances")}
    return [
        datetime.fromisoformat(tasks[step][edge]).timestamp()
        for step in STEPS
        for edge in ("start_date", "end_date")
    ]


def test_two_campaigns_share_a_host_one_trial_at_a_time(embedded):
    project = embedded.project
    nightly = embedded.trigger("long")
    wait_for(lambda: project.diary("long", "start"), "the first trial")
    manual = embedded.trigger("quick", repetitions=2)
    loaded_early = wait_for(lambda: embedded.rows("SELECT * FROM campaigns WHERE suite = 'long'"), "a load")
    assert loaded_early[0]["finished_at"] is None
    assert embedded.rows("SELECT * FROM trusted_results WHERE suite = 'long'")
    assert embedded.end_of(manual) == embedded.end_of(nightly) == "success"

    ids = (f"{nightly.campaign().id}-", f"{manual.campaign().id}-")
    diary = [
        entry
        for suite in ("long", "quick")
        for entry in project.diary(suite)
        if entry["trial"].startswith(ids)
    ]
    diary.sort(key=lambda entry: entry["at"])
    assert [entry["what"] for entry in diary] == ["start", "end"] * 8
    order = [entry["trial"] for entry in diary[::2]]
    assert order == [entry["trial"] for entry in diary[1::2]]
    assert [trial for trial in order if trial.startswith("long")] == [
        t.id for t in nightly.campaign().trials("local")
    ]
    assert order[-1].startswith("long"), "the manual campaign waited for the whole night"

    moments = []
    for start, end in zip(diary[::2], diary[1::2], strict=True):
        times = step_times(embedded, start["trial"])
        moments += [*times[:7], start["at"], end["at"], *times[7:]]
    assert all(earlier <= later for earlier, later in pairwise(moments))
    loaded = embedded.rows("SELECT trial_id FROM trusted_results WHERE throughput > 0")
    assert {row["trial_id"] for row in loaded} >= set(order)


@pytest.fixture(scope="module")
def form_run(embedded):
    embedded.api.request("PATCH", "dags/on_results", json={"is_paused": False})
    run = embedded.trigger("form", jobs=["crash", "ok"], text=AWKWARD, size=2, note=AWKWARD, seed=5)
    state = embedded.end_of(run)
    embedded.api.request("PATCH", "dags/on_results", json={"is_paused": True})
    return run, state


def test_a_run_triggered_with_config_reaches_the_warehouse(embedded, form_run):
    crash, ok = embedded.rows("SELECT * FROM results WHERE suite = 'form' ORDER BY job")
    assert (ok["status"], ok["verdict"], ok["note"], ok["seed"]) == ("succeeded", "trusted", AWKWARD, 5)
    assert json.loads(ok["parameters"]) == {"size": 2, "text": AWKWARD}
    assert [AWKWARD, "2"] in [entry["text"] for entry in embedded.project.diary("form", "start")]
    assert (crash["status"], crash["verdict"], crash["exit_code"]) == ("failed", "rejected", -6)


def test_a_broken_night_is_red_and_people_are_told(embedded, form_run):
    run, state = form_run
    assert state == "failed"
    assert (
        f"{run.campaign().id} failed. Only 1 of 2 trials" in (embedded.project.folder / "alerts").read_text()
    )


def test_a_crashed_trials_run_is_red(embedded, form_run):
    trials = embedded.rows("SELECT job, trial_id FROM results WHERE suite = 'form'")
    runs = {t["job"]: CampaignRun(embedded.api, names.trial_dag_id("local"), t["trial_id"]) for t in trials}
    assert {job: run.state() for job, run in runs.items()} == {"crash": "failed", "ok": "success"}


def test_loading_updates_the_asset(embedded, form_run):
    embedded.api.request("PATCH", "dags/on_results", json={"is_paused": False})
    loaded = embedded.project.folder / "loaded"
    wait_for(
        lambda: loaded.exists() and form_run[0].campaign().id in loaded.read_text(), "the DAG on results"
    )
    embedded.api.request("PATCH", "dags/on_results", json={"is_paused": True})


def test_xcom_has_the_summary_and_secrets_are_nowhere(embedded, form_run):
    [ok] = embedded.rows("SELECT * FROM results WHERE suite = 'form' AND job = 'ok'")
    ref = CampaignRun(embedded.api, names.trial_dag_id("local"), ok["trial_id"]).xcom(
        names.MEASURE, "measurement"
    )
    assert ref.keys() == {"summary", "uri", "sha256"}
    assert ref["summary"]["duration_s"] == ok["duration_s"]
    assert "phases" not in ref["summary"]
    files = {path: path.read_bytes() for path in embedded.settings.home.rglob("*") if path.is_file()}
    assert sum(b"token: ***" in content for content in files.values()) >= 4  # Two outputs, two task logs.
    assert [path for path, content in files.items() if SECRET.encode() in content] == []


def test_config_is_checked(embedded):
    with pytest.raises(BadInput, match="size"):
        embedded.trigger("form", size=3)
    run = embedded.trigger("form", sise=2)
    assert embedded.end_of(run) == "failed"
    assert "unknown variable 'sise'; did you mean 'size'?" in run.xcom(names.ANALYSE, names.ERROR_KEY)


def test_a_scheduled_run_reaches_the_warehouse_beside_a_broken_suite(embedded):
    path = embedded.project.write_suite("nightly", schedule="* * * * *")
    reparse_dags(embedded.api)
    dag = f"dags/{names.campaign_dag_id('nightly')}"
    [first, *_] = wait_for(
        lambda: (embedded.api.get(f"{dag}/dagRuns") or {}).get("dag_runs"), "a scheduled run"
    )
    path.write_text(path.read_text().replace("* * * * *", "0 0 29 2 *"))
    reparse_dags(embedded.api)
    assert embedded.end_of(CampaignRun(embedded.api, first["dag_id"], first["dag_run_id"])) == "success"
    query = "SELECT started_by FROM trusted_results JOIN campaigns c USING (campaign_id)"
    assert embedded.rows(f"{query} WHERE c.suite = 'nightly'")[0] == {"started_by": "scheduled"}
    assert (
        "unknown key 'repetitons'"
        in embedded.api.get(f"dags/{names.campaign_dag_id('broken')}")["description"]
    )
    assert embedded.api.get("importErrors")["import_errors"] == []


def test_two_requests_to_parse_at_once_both_succeed(embedded):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(reparse_dags, [embedded.api] * 4)) == [None] * 4


def test_the_hand_written_dag_loads_its_trials(embedded):
    started = embedded.api.request("POST", "dags/benchfleet_example/dagRuns", json={"logical_date": None})
    assert (
        embedded.end_of(CampaignRun(embedded.api, "benchfleet_example", started["dag_run_id"])) == "success"
    )
    trials = embedded.rows("SELECT * FROM trusted_results WHERE suite = 'example' ORDER BY started_at")
    assert [(t["repetition"], t["throughput_unit"]) for t in trials] == [(1, "MiB/s"), (2, "MiB/s")]
    assert len({trial["campaign_id"] for trial in trials}) == 1
    done = embedded.rows(f"SELECT action, done FROM preparation WHERE trial_id = '{trials[0]['trial_id']}'")
    assert {row["action"]: bool(row["done"]) for row in done} == {
        "drop_caches": False,
        "evict_data": False,
        "reset_swap": False,
        "cooldown": True,
    }


def test_the_embedded_airflow_listens_only_on_loopback(embedded):
    addresses = set()
    for process in embedded.airflow.services.processes():
        with suppress(psutil.AccessDenied):  # Airflow's workers show their sockets only to root.
            addresses |= {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    assert addresses == {"127.0.0.1"}
