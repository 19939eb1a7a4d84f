"""After each fault no finished trial is lost or doubled, nothing is left running, the hosts' settings are
back, and the next trial runs. One module, because its tests share one fleet, in any order."""

import json
from dataclasses import replace
from operator import itemgetter

import pytest

from benchfleet.airflow import names
from benchfleet.airflow.client import CampaignRun
from tests.fakes.host_tree import governors_of
from tests.fleet.harness import HOSTS
from tests.scheduler.project import rows, wait_for


def statuses(trials):
    return [trial["status"] for trial in trials]


def test_containers_run_side_by_side_and_absent_hosts_hold_nobody_up(fleet, docker_engine, registry):
    for host in "ab":
        fleet.entries[host]["docker_url"] = docker_engine.url
    fleet.write_fleet()
    digest = registry.push("boxed:latest")
    login = {"host": registry.address, "login": registry.username, "password": registry.password}
    fleet.api.request("POST", "connections", json=login | {"connection_id": "private", "conn_type": "docker"})
    resources = {"image": {"image": f"{registry.address}/boxed:latest", "registry_connection": "private"}}
    gate = fleet.project.folder / "gate"
    gate.mkdir()
    # Neither job can end before the other has started.
    script = """touch /gate/$BENCHFLEET_TRIAL_ID; until [ $(ls /gate | wc -l) = 2 ]; do sleep 0.2; done
                sleep 2; echo '{"throughput": 42}'; echo kept > "$1/note" """
    container = {"image": "{image}", "init": True, "mounts": [f"{gate}:/gate"], "network": "none"}
    job = {"name": "boxed", "command": ["sh", "-c", script, "sh", "{trial_dir}"], "container": container}
    run = fleet.start(
        "boxed",
        job | {"gpus": 0, "keep": ["note"], "timeout_s": 200},
        hosts=["gpu", "down", "drained"],
        resources=resources,
    )

    assert fleet.end_of(run) == "success"
    a, b, down, drained = fleet.trials("boxed")
    for trial in (a, b):
        assert (trial["verdict"], trial["throughput"]) == ("trusted", 42), trial["status_reason"]
        assert trial["image_digest"] == digest
        assert fleet.bucket().cat(f"{trial['raw_uri']}/files/note") == b"kept\n"
        done = rows(
            fleet.settings, f"SELECT action FROM preparation WHERE done AND trial_id = '{trial['trial_id']}'"
        )
        assert {"cpu_governor", "drop_caches"} <= {row["action"] for row in done}
    assert down["status_reason"].startswith("The host is down")
    assert drained["status_reason"] == "The host is drained: new fans"
    assert docker_engine.client.containers(all=True) == []
    fleet.assert_hosts_are_clean("boxed")


@pytest.mark.slow  # Three minutes. tests/trial/ has each of these faults without Airflow.
def test_jobs_that_crash_hang_ignore_sigterm_leave_a_daemon_or_fill_the_disk(fleet):
    job = fleet.project.job
    full = 'ln -s /dev/full "$BENCHFLEET_HOME/host/outbox/$BENCHFLEET_TRIAL_ID/host_samples.csv"'
    first = [job("bad", "crash"), job("bad", "hang", timeout_s=1), job("bad", "daemon")]
    second = [
        job("worse", "deaf", timeout_s=2),
        job("worse", "full", before=[["sh", "-c", full]]),
        job("worse"),
    ]
    runs = [fleet.start("bad", *first, hosts=["a"]), fleet.start("worse", *second, hosts=["b"])]

    assert [fleet.end_of(run) for run in runs] == ["success", "success"]
    trials = {trial["job"]: trial for suite in ("bad", "worse") for trial in fleet.trials(suite)}
    assert {name: trial["status"] for name, trial in trials.items()} == {
        "crash": "failed",
        "hang": "timed_out",
        "daemon": "succeeded",
        "deaf": "timed_out",
        "full": "failed",
        "ok": "succeeded",
    }
    assert "No space left" in trials["full"]["status_reason"]
    assert fleet.project.diary("bad", "daemon")
    fleet.assert_hosts_are_clean("bad")
    fleet.assert_hosts_are_clean("worse")


def test_a_cleared_task_a_run_marked_failed_and_a_scheduler_restart(fleet):
    run = fleet.start("marked", fleet.project.job("marked", "gated"), repetitions=2)
    on_a, on_b = sorted(entry["trial"] for entry in fleet.started("marked", 2))
    assert governors_of(fleet.roots["a"]) == ["performance", "performance"]

    clear = {"dry_run": False, "only_failed": False, "dag_run_id": on_a, "task_ids": [names.MEASURE]}
    fleet.api.request("POST", f"dags/{names.trial_dag_id('a')}/clearTaskInstances", json=clear)
    fleet.api.request("PATCH", fleet.trial_path("b", on_b), json={"state": "failed"})
    fleet.started("marked", 3)  # The other host's next trial. The cleared task attaches to its job.
    task = f"{fleet.trial_path('a', on_a)}/taskInstances/{names.MEASURE}"
    wait_for(
        lambda: itemgetter("state", "try_number")(fleet.api.get(task)) == ("running", 2), "its second try"
    )
    assert len(fleet.project.survivors("marked")) == 2
    fleet.celery.kill("scheduler")
    fleet.project.open_gate("marked")
    fleet.celery.start("scheduler")

    assert fleet.end_of(run) == "success"
    assert statuses(fleet.trials("marked")) == ["succeeded", "succeeded", "cancelled", "succeeded"]
    assert fleet.findings("marked") == {"cancelled"}
    assert [len(fleet.project.diary("marked", what)) for what in ("start", "end")] == [4, 3]
    fleet.assert_hosts_are_clean("marked")


def test_a_job_outlives_its_killed_worker(fleet):
    run = fleet.start("killed", fleet.project.job("killed", "gated"), hosts=["a"])
    [job] = fleet.started("killed", 1)
    fleet.celery.kill("a")
    assert fleet.project.survivors("killed") == [job["pid"]]
    fleet.project.open_gate("killed")
    fleet.celery.start("a")

    assert fleet.end_of(run) == "success"
    assert [(trial["verdict"], trial["samples"]) for trial in fleet.trials("killed")] == [("trusted", 100)]
    assert len(fleet.project.diary("killed", "start")) == 1
    fleet.assert_hosts_are_clean("killed")


@pytest.mark.parametrize(
    "services", [["api-server"], ["api-server", "scheduler", "triggerer"]], ids=["api", "all"]
)
def test_jobs_outlive_an_outage_of_airflow_that_ends_their_tasks(fleet, services):
    suite = f"away-{len(services)}"
    run = fleet.start(suite, fleet.project.job(suite, "gated"))
    jobs = fleet.started(suite, 2)
    ended_before = {host: fleet.tasks_given_up(host) for host in HOSTS}
    try:
        for service in services:
            fleet.celery.kill(service)
        wait_for(
            lambda: all(fleet.tasks_given_up(host) > ended_before[host] for host in HOSTS),
            "each worker to end its task",
        )
    finally:
        fleet.celery.start(*services)
    assert set(fleet.project.survivors(suite)) == {job["pid"] for job in jobs}
    fleet.project.open_gate(suite)

    assert fleet.end_of(run) == "success"
    assert [(trial["verdict"], trial["samples"]) for trial in fleet.trials(suite)] == [("trusted", 100)] * 2
    assert len(fleet.project.diary(suite, "start")) == 2
    fleet.assert_hosts_are_clean(suite)


def test_the_store_and_the_warehouse_down_and_a_truncated_raw_file(fleet):
    run = fleet.start("outage", fleet.project.job("outage", "gated"), repetitions=2, hosts=["a"])
    [first] = fleet.started("outage", 1)
    fleet.s3.stop()
    fleet.warehouse.stop()
    try:
        fleet.project.open_gate("outage")
        second = fleet.started("outage", 2)[1]
        assert (fleet.celery.home("a") / "host/outbox" / first["trial"] / "measurement.json").exists()
        wait_for(lambda: fleet.task(run, names.VALIDATE)["state"] == "up_for_retry", "validation to wait")
        fleet.celery.stop("control")
        fleet.s3.start()
        restore = ["env", f"BENCHFLEET_HOME={fleet.celery.home('a')}", "benchfleet", "restore"]
        assert fleet.celery.run(*restore).returncode == 0
        damaged = f"{fleet.store_url}/campaigns/{run.campaign().id}/trials/{second['trial']}/measurement.json"
        fleet.bucket().pipe(damaged, fleet.bucket().cat(damaged)[:500])
        fleet.celery.start("control")
        wait_for(lambda: fleet.task(run, names.LOAD)["state"] == "up_for_retry", "loading to wait")
    finally:
        fleet.s3.start()
        fleet.warehouse.start()
        fleet.celery.start("control")

    assert fleet.end_of(run) == "success"
    assert [(t["verdict"], t["duration_s"] > 1) for t in fleet.trials("outage")] == [
        ("trusted", True),
        ("suspect", True),
    ]
    assert fleet.findings("outage") == {"raw_file_damaged"}
    fleet.assert_hosts_are_clean("outage")


@pytest.mark.slow  # tests/browser/ cancels and resumes without Celery.
def test_a_cancelled_campaign_resumes_without_repeating_finished_trials(fleet):
    gate_from_the_second = {"by": "n", "values": {1: "ok", 2: "gated"}}
    job = fleet.project.job("resumed", "{behaviour}", name="job", matrix={"n": [1, 2]})
    run = fleet.start(
        "resumed", job | {"derived": {"behaviour": gate_from_the_second}}, hosts=["b"], seed=0, repetitions=2
    )
    fleet.started("resumed", 2)
    run.cancel()
    fleet.end_of(run)
    assert sorted(statuses(fleet.trials("resumed"))) == ["cancelled"] * 3 + ["succeeded"]
    assert fleet.project.survivors("resumed") == []

    fleet.project.open_gate("resumed")
    assert fleet.end_of(CampaignRun.trigger(fleet.api, "resumed", {"resume": run.campaign().id})) == "success"
    assert statuses(fleet.trials("resumed")) == ["succeeded"] * 4
    assert len(fleet.project.diary("resumed", "end")) == 4
    fleet.assert_hosts_are_clean("resumed")


def test_one_command_rebuilds_the_warehouse_from_the_raw_files(fleet):
    damaged = "SELECT trial_id FROM findings WHERE code = 'raw_file_damaged'"
    query = f"SELECT * FROM results WHERE trial_id NOT IN ({damaged}) ORDER BY trial_id"
    if not rows(fleet.settings, query):
        fleet.end_of(fleet.start("any", hosts=["a"]))
    empty = replace(fleet.settings, warehouse_url=fleet.warehouse.new_database())
    for command in ("migrate", "rebuild"):
        done = fleet.celery.run("env", f"BENCHFLEET_WAREHOUSE={empty.warehouse_url}", "benchfleet", command)
    assert rows(empty, query) == rows(fleet.settings, query), done.stderr
    campaigns = "SELECT * FROM campaigns WHERE suite <> 'outage' ORDER BY 1"
    assert rows(empty, campaigns) == rows(fleet.settings, campaigns)


@pytest.fixture
def stalled(fleet):
    dag = f"dags/{names.trial_dag_id('b')}"
    fleet.celery.stop("triggerer")
    fleet.api.request("PATCH", dag, json={"is_paused": True})
    yield
    fleet.api.request("PATCH", dag, json={"is_paused": False})
    fleet.celery.start("triggerer")


def test_doctor_names_what_would_stall_the_fleet(fleet, stalled):
    env = [f"BENCHFLEET_AIRFLOW_URL={fleet.api.url}", f"BENCHFLEET_AIRFLOW_TOKEN={fleet.api.token}"]
    wait_for(
        lambda: fleet.api.get("monitor/health")["triggerer"]["status"] != "healthy", "the triggerer's end"
    )
    done = fleet.celery.run(
        "env", *env, "AIRFLOW__CORE__PARALLELISM=2", "benchfleet", "doctor", "--format", "json"
    )
    checks = {check["check"]: check for check in json.loads(done.stdout)}
    stalling = ["triggerer", "paused DAGs", "parallelism", "queue benchfleet.down"]
    assert [name for name in stalling if checks[name]["ok"] or not checks[name]["fix"]] == []
    assert all(checks[name]["ok"] for name in ("scheduler", "queue benchfleet.a", "warehouse", "store"))
    assert done.returncode == 1
