"""What an operator needs from the task that it runs in."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow.sdk import BaseHook, Context, conf
from airflow.sdk.exceptions import AirflowNotFoundException

from benchfleet.airflow import names
from benchfleet.results.links import page_url
from benchfleet.schema.measurement import MeasurementRef
from benchfleet.schema.raw_format import check_version
from benchfleet.settings import Settings
from benchfleet.suite.campaign import Campaign, Trial, TrialConfig
from benchfleet.suite.files import read_fleet

_ON_ONE_MACHINE = ("LocalExecutor", "EmbeddedExecutor")


def settings_beside(dag_file: str | Path) -> Settings:
    """Returns the settings of a DAG file's project, whose `include/` is beside its `dags/` or inside it."""
    nearby = (folder / "include" for folder in Path(dag_file).absolute().parents[:3])
    return Settings.from_env(next((folder for folder in nearby if folder.is_dir()), None))


def settings_of(context: Context) -> Settings:
    """Returns the settings of the running task's project."""
    return settings_beside(context["dag"].fileloc)


def with_warehouse(settings: Settings, connection_id: str = names.WAREHOUSE_CONNECTION) -> Settings:
    """Returns the settings with the warehouse of an Airflow Connection.

    The default Connection is optional, and BENCHFLEET_WAREHOUSE comes before it.
    """
    from sqlalchemy import URL

    is_default = connection_id == names.WAREHOUSE_CONNECTION
    if is_default and settings.warehouse_url:
        return settings
    try:
        connection = BaseHook.get_connection(connection_id)
    except AirflowNotFoundException:
        if is_default:
            return settings
        raise
    if connection.conn_type == "sqlite":
        return replace(settings, warehouse_url=f"sqlite:///{connection.host or '/' + str(connection.schema)}")
    ssl = {key: str(value) for key, value in connection.extra_dejson.items() if key.startswith("ssl")}
    parts = (connection.login, connection.password, connection.host, connection.port, connection.schema)
    url = URL.create(str(connection.conn_type), *parts, query=ssl)
    return replace(settings, warehouse_url=url.render_as_string(hide_password=False))


def pull_campaign(context: Context, dag_id: str | None = None, run_id: str | None = None) -> Campaign | None:
    """Returns the campaign that a run planned, if it has. By default that is this task's run."""
    stored = pull(context, names.PLAN, names.CAMPAIGN_KEY, dag_id=dag_id, run_id=run_id)
    if stored is None:
        return None
    check_version(stored["format_version"], f"Campaign {stored['id']}")
    return Campaign.model_validate(stored)


def pull_ref(
    context: Context, task_ids: list[str], dag_id: str | None = None, run_id: str | None = None
) -> MeasurementRef | None:
    """Returns the reference to a measurement from the first of these tasks that has one."""
    pulled = (
        pull(context, task_id, names.MEASUREMENT_KEY, dag_id=dag_id, run_id=run_id) for task_id in task_ids
    )
    return next((MeasurementRef.model_validate(ref) for ref in pulled if ref), None)


def pull(context: Context, task_id: str, key: str = "return_value", map_index: int = -1, **run: Any) -> Any:
    """Returns one XCom value, or None."""
    return context["ti"].xcom_pull(task_ids=task_id, key=key, map_indexes=map_index, **run)


def task_states(context: Context, task_ids: list[str]) -> list[str | None]:
    """Returns the states of these tasks' instances in this run. None is one that waits for its turn."""
    ti = context["ti"]
    by_run = ti.get_task_states(dag_id=ti.dag_id, task_ids=task_ids, run_ids=[ti.run_id])
    return list(by_run.get(ti.run_id, {}).values())


def configured_trial(config: TrialConfig, context: Context) -> Trial:
    """Returns the trial that a hand-written DAG describes, in the campaign of this run."""
    run, dag_file = context["dag_run"], Path(context["dag"].fileloc)
    settings, key = settings_of(context), f"{run.dag_id}/{run.run_id}"
    # Each task works out the id for itself, so the home can be part of it only where they all have the same.
    executors = conf.get("core", "executor").split(",")
    home = settings.home if all(name.strip().endswith(_ON_ONE_MACHINE) for name in executors) else None
    return config.trial(dag_file, read_fleet(settings.include), key, run.run_after, run_type(context), home)


def airflow_url() -> str:
    """Returns Airflow's own address, or "" if it hasn't been told it."""
    return str(conf.get("api", "base_url", fallback=""))


def campaign_url(campaign_id: str, **query: str) -> str:
    """Returns the address of a campaign's page."""
    return page_url(airflow_url(), "campaign", id=campaign_id, **query)


def lane_in_this_airflow(name: str) -> str:
    """Returns a lane's name as hosts know it. Another Airflow may use them with DAGs of the same names."""
    return f"{airflow_url()}/{name}"


def run_type(context: Context) -> str:
    """Returns how this run was started, such as `manual` or `scheduled`."""
    kind = context["dag_run"].run_type
    return str(getattr(kind, "value", kind))
