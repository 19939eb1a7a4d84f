"""What a run's last task does about experiments: telling their answers, and starting the next."""

import logging
from collections.abc import Callable
from typing import Any

from airflow.sdk import Context

from benchfleet.airflow import names
from benchfleet.airflow.task_context import settings_of, with_warehouse
from benchfleet.airflow.trial_queue import start_run
from benchfleet.campaign.settle import between_trials
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.answer import Answer
from benchfleet.suite.base import digest
from benchfleet.suite.campaign import Campaign

log = logging.getLogger(__name__)


class AutoConfirm:
    def __init__(self, context: Context, campaign: Campaign, tell: Callable[[str], None]) -> None:
        self._context, self._campaign, self._tell = context, campaign, tell
        self._run_ids: list[str] = []

    def of_night(self, warehouse_conn_id: str) -> None:
        if not self._campaign.suite.confirm:
            return
        from benchfleet.campaign.experiments.follow_ups import after_night
        from benchfleet.results.results import Results

        settings = with_warehouse(settings_of(self._context), warehouse_conn_id)
        with between_trials(settings):
            ingest = Ingest(settings)
            after_night(Results.of(ingest.warehouse, ingest.store), self._campaign, self._start, self._tell)

    def of_experiment(self, answer: Answer, may_go_on: bool) -> list[str]:
        """Returns why the run must fail. Only one that a person started does, as its command would."""
        from benchfleet.campaign.experiments.follow_ups import after_experiment

        self._context["ti"].xcom_push(names.ANSWER_KEY, answer.model_dump(mode="json"))
        if may_go_on:
            after_experiment(self._campaign, answer, self._start)
        if answer.follows:
            self._tell(f"{answer.summary} [{answer.campaign_id}]")
            return []
        log.info("%s", answer.summary)
        return [] if answer.is_success else [answer.summary]

    def _start(self, config: dict[str, Any]) -> None:
        ti = self._context["ti"]
        self._run_ids.append(run_id := f"follow_up__{digest(config)}")
        start_run(ti.dag_id, run_id, config)
        ti.xcom_push(names.FOLLOW_UPS_KEY, self._run_ids)
