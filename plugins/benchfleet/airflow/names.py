"""What benchfleet's DAGs, tasks and XComs are called. Importing this doesn't import Airflow."""

from collections.abc import Callable, Iterator
from typing import Any

from benchfleet.schema.outcome import HostProgress
from benchfleet.suite.campaign import Campaign, Trial

WAREHOUSE_CONNECTION = "benchfleet_warehouse"
RESULTS_ASSET = "benchfleet://results"
TRIAL_DAG_PREFIX = "benchfleet_host."
CAMPAIGN_DAG_PREFIX = "benchfleet."
ONLY_SUITE_VARIABLE = "_BENCHFLEET_ONLY_SUITE"
"""Set by `benchfleet run` for an Airflow of its own, which needs no other suite."""

PLAN, DISPATCH, VALIDATE, LOAD, ANALYSE = "plan", "dispatch", "validate", "load", "analyse"
NOT_CANCELLED = "not_cancelled"
"""A task that only waits for the dispatches, so it is skipped if and only if someone marks the run."""
PROVISION, DROP_CACHES, COOLDOWN = "provision", "drop_caches", "cooldown"
MEASURE, RESTORE, OUTCOME = "measure", "restore", "outcome"
CAMPAIGN_KEY, PROGRESS_KEY, MEASUREMENT_KEY, ERROR_KEY = "campaign", "progress", "measurement", "error"
ANSWER_KEY, FOLLOW_UPS_KEY = "answer", "follow_ups"
ENDED = ("success", "failed")
"""A DAG run's last states."""
BUSY = ("running", "deferred", "up_for_retry")
"""The states of a task that has started and not ended."""


def campaign_dag_id(suite: str) -> str:
    """Returns the id of the DAG whose runs are a suite's campaigns."""
    return CAMPAIGN_DAG_PREFIX + suite


def trial_dag_id(lane: str) -> str:
    """Returns the id of the DAG whose runs are a lane's trials."""
    return TRIAL_DAG_PREFIX + lane


def trial_run_id(trial: Trial) -> str:
    """Returns the id of a trial's run. Running it again, or in a resumed campaign, gives another."""
    parts = (trial.id, trial.rerun and f"rerun-{trial.rerun}", trial.campaign.resumption)
    return ".".join(part for part in parts if part)


def run_ids(campaign: Campaign) -> list[str]:
    """Returns the ids of the runs that began and resumed a campaign, in their order."""
    return [key.partition("/")[2] for key in campaign.runs]


def earlier_run_ids(campaign: Campaign, run_id: str) -> list[str]:
    """Returns the ids of the campaign's runs before this one, which is its last."""
    return [other for other in run_ids(campaign) if other != run_id]


def already_running(campaign_id: str, run_id: str) -> str:
    """Returns the reason why a campaign that has a live run is not resumed."""
    return f"{campaign_id} is already running, in the run {run_id}, so there is nothing to resume."


def progress_by_lane(
    campaign: Campaign, xcom: Callable[[str, str, int], Any]
) -> Iterator[tuple[str, HostProgress]]:
    """Yields each lane with its dispatch's progress. `xcom` takes a task's id, a key and a map index."""
    for index, lane in enumerate(campaign.lanes):
        yield lane, HostProgress.model_validate(xcom(DISPATCH, PROGRESS_KEY, index) or {})
