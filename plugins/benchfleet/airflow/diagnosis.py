"""`benchfleet doctor`'s checks of the user's Airflow for what would stall a fleet. They only read."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchfleet.airflow import names
from benchfleet.airflow.client import AirflowApi
from benchfleet.suite.fleet import LOCAL, Fleet
from benchfleet.trial.host.diagnosis import Check

_SLOTS_BESIDE_THE_HOSTS = 2
"""One for a dispatch, and one for a validation that waits for its turn."""
_WORKER_PATIENCE_S = 5


def diagnose_api(api: AirflowApi, fleet: Fleet) -> Iterator[Check]:
    """Yields checks of Airflow's services, benchfleet's DAGs and the default pool."""
    health = api.get("monitor/health")
    for part in ("scheduler", "triggerer", "dag_processor"):
        name, is_up = part.replace("_", "-"), (health.get(part) or {}).get("status") == "healthy"
        yield _check(name, is_up, "Running." if is_up else "Not running.", f"airflow {name}")
    dags = {dag["dag_id"]: dag for dag in api.get_all("dags", "dags", dag_id_pattern="benchfleet")}
    ours = (names.CAMPAIGN_DAG_PREFIX, names.TRIAL_DAG_PREFIX)
    paused = [dag_id for dag_id, dag in dags.items() if dag["is_paused"] and dag_id.startswith(ours)]
    unpause = " && ".join(f"airflow dags unpause {dag_id}" for dag_id in paused)
    yield _check("paused DAGs", not paused, ", ".join(paused) or "None.", unpause)
    missing = [dag_id for host in fleet.all_hosts() if (dag_id := names.trial_dag_id(host)) not in dags]
    detail = f"Airflow lacks {', '.join(missing)}." if missing else "One for each host."
    yield _check("trial DAGs", not missing, detail, "Give Airflow this project's dags/ and include/.")
    if (pool := api.get("pools/default_pool")) and pool["slots"] >= 0:
        yield _slots("default_pool", pool["slots"], fleet, "airflow pools set default_pool {} default")


def is_configured_here() -> bool:
    """Returns whether this machine has Airflow settings for `diagnose_executor` to read."""
    home = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser()
    return "AIRFLOW__CORE__EXECUTOR" in os.environ or (home / "airflow.cfg").exists()


def diagnose_executor(fleet: Fleet) -> Iterator[Check]:
    """Yields checks of the executor and its queues, from settings that the REST API doesn't show."""
    from airflow.configuration import conf

    yield _slots("parallelism", conf.getint("core", "parallelism"), fleet, "AIRFLOW__CORE__PARALLELISM={}")
    executor = conf.get("core", "executor")
    if "Celery" in executor:
        yield from _queues(fleet, conf.get("operators", "default_queue"), _slots_by_queue())
    elif others := sorted(
        name for name, entry in fleet.hosts.items() if name != LOCAL and not entry.is_remote
    ):
        detail = f"{executor} has no queues, so the trials of {', '.join(others)} would come to this machine."
        yield Check(
            "executor", False, detail, "Give them `ssh`, or set AIRFLOW__CORE__EXECUTOR=CeleryExecutor"
        )


def _queues(fleet: Fleet, default_queue: str, slots_by_queue: Mapping[str, int]) -> Iterator[Check]:
    for name, entry in fleet.all_hosts().items():
        if entry.drained or (entry.is_remote and not entry.queue):
            continue
        queue = fleet.queue(name) or default_queue
        slots = slots_by_queue.get(queue, 0)
        # A step that waits for the host must not keep the step that would free it from running.
        detail = f"{slots} task slots; a host needs 3." if slots else "No worker listens on it."
        fix = f"BENCHFLEET_HOST={name} airflow celery worker --queues {queue} --concurrency 3"
        yield _check(f"queue {queue}", slots >= 3, detail, fix)


def _slots_by_queue() -> dict[str, int]:
    from airflow.providers.celery.executors.celery_executor import app

    workers = app.control.inspect(timeout=_WORKER_PATIENCE_S)
    stats, slots = workers.stats() or {}, dict[str, int]()
    for worker, queues in (workers.active_queues() or {}).items():
        for queue in queues:
            concurrency = stats.get(worker, {}).get("pool", {}).get("max-concurrency", 0)
            slots[queue["name"]] = slots.get(queue["name"], 0) + concurrency
    return slots


def _slots(name: str, slots: int, fleet: Fleet, fix: str) -> Check:
    needed = sum(not entry.is_remote for entry in fleet.all_hosts().values()) + _SLOTS_BESIDE_THE_HOSTS
    return _check(name, slots >= needed, f"{slots} task slots; the fleet needs {needed}.", fix.format(needed))


def _check(name: str, ok: bool, detail: str, fix: str) -> Check:
    return Check(name, ok, detail, None if ok else fix)
