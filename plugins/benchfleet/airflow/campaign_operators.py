"""Planning a campaign, and dispatching its trials. Only the DAG factory uses these."""

from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException

from benchfleet.airflow import names
from benchfleet.airflow.connections import backend_of, registry_login
from benchfleet.airflow.task_context import (
    campaign_url,
    lane_in_this_airflow,
    pull_campaign,
    run_type,
    settings_of,
    task_states,
    with_warehouse,
)
from benchfleet.airflow.trial_queue import AirflowTrialQueue, TrialEndTrigger, WarmUpTrigger
from benchfleet.campaign import planning, pools, settle
from benchfleet.campaign.dispatch import advance, awaited_trial, needed_trials
from benchfleet.campaign.frameworks import without_missing_frameworks
from benchfleet.errors import BenchfleetError
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.outcome import HostProgress
from benchfleet.store.raw import Store
from benchfleet.suite.campaign import Campaign
from benchfleet.suite.experiment import form_field


def _refuse_after_validation(context: Context) -> None:
    """Clearing only a cancelled campaign's failed tasks clears its dispatches, but not what loads them."""
    if task_states(context, [names.VALIDATE]) not in ([None], ["restarting"]):
        campaign = pull_campaign(context)
        assert campaign is not None
        raise AirflowFailException(
            f"This run has already collected its results, so it would not load further trials. "
            f"{how_to_resume(campaign.id)}"
        )


def how_to_resume(campaign_id: str) -> str:
    return f"To run what is left, press Resume on its page, or put {campaign_id} in the form's Resume field."


class PlanOperator(BaseOperator):
    """Pushes the campaign, and returns its lanes."""

    def __init__(self, *, suite_file: Path, error: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.suite_file, self.error = suite_file, error

    def execute(self, context: Context) -> list[str]:
        settings, run = settings_of(context), context["dag_run"]
        key, now = f"{run.dag_id}/{run.run_id}", run.start_date or run.run_after
        try:
            if self.error:
                raise BenchfleetError(self.error)
            config = run.conf or {}
            if config.get(form_field("change")) or config.get(form_field("between")):
                settings = with_warehouse(settings)  # They name stored trials.
            campaign = planning.plan(settings, self.suite_file, config, key, now, run_type(context))
            campaign, left_out = without_missing_frameworks(campaign)
            for reason in left_out:
                self.log.warning("Left out: %s", reason)
            campaign = pools.with_nodes(campaign, partial(backend_of, settings))
            campaign = planning.begin(settings, campaign, registry_login)
        except BenchfleetError as error:
            context["ti"].xcom_push(names.ERROR_KEY, str(error))
            raise AirflowFailException(str(error)) from None
        context["ti"].xcom_push(names.CAMPAIGN_KEY, campaign.model_dump(mode="json"))
        self.log.info("Campaign %s has %d trials; seed %d", campaign.id, campaign.trial_count, campaign.seed)
        self.log.info("Follow it at %s", campaign_url(campaign.id))
        return list(campaign.lanes)


class DispatchOperator(BaseOperator):
    """Keeps one lane's trial DAG fed. It holds no task slot while it waits."""

    def __init__(self, *, lane: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.lane = lane

    def execute(self, context: Context, event: Any = None, progress: Any = None) -> None:
        if event is None:
            _refuse_after_validation(context)
            self.defer(trigger=WarmUpTrigger(), method_name="execute")  # type: ignore[no-untyped-call]
        campaign = pull_campaign(context)
        assert campaign is not None
        known = HostProgress.model_validate(progress or {})
        known.loaded_at = known.loaded_at or datetime.now(UTC)
        queue = AirflowTrialQueue(context, Store.of(settings_of(context)))
        entry = campaign.hosts[campaign.lanes[self.lane].host]
        if event["host_is_down"]:
            known.ended_early = (
                f"The host is down: none of its tasks ran for {entry.down_after_s:g} s. "
                "`benchfleet doctor` looks for a missing worker and a paused DAG."
            )
        else:
            advance(campaign, self.lane, known, queue, datetime.now(UTC))
        context["ti"].xcom_push(names.PROGRESS_KEY, known.model_dump(mode="json"))
        if (trial := awaited_trial(campaign, self.lane, known)) is None or event["host_is_down"]:
            if known.ended_early:
                self.log.warning("The remaining trials on %s are not run. %s", self.lane, known.ended_early)
            lane = lane_in_this_airflow(names.trial_dag_id(self.lane))
            pools.give_back(
                campaign, [campaign.lanes[self.lane].host], partial(backend_of, settings_of(context)), lane
            )
            return
        self._load_if_due(context, campaign, known, queue)
        trigger = TrialEndTrigger(
            names.trial_dag_id(self.lane),
            names.trial_run_id(trial),
            entry.down_after_s,
            poll_s=max(1, len(campaign.lanes) / 20),
        )
        self.defer(trigger=trigger, method_name="execute", kwargs={"progress": known.model_dump(mode="json")})

    def _load_if_due(
        self, context: Context, campaign: Campaign, known: HostProgress, queue: AirflowTrialQueue
    ) -> None:
        assert known.loaded_at is not None
        is_due = datetime.now(UTC) >= known.loaded_at + timedelta(seconds=campaign.suite.load_every_s)
        if not is_due or known.loaded_up_to >= min(known.waiting_for):
            return
        settings = settings_of(context)
        try:
            # Waiting out another host's trial would leave this one with nothing queued.
            with settle.between_trials(settings, waits_for_lane=names.trial_dag_id(self.lane)):
                trials = needed_trials(campaign, self.lane, known, known.loaded_up_to, min(known.waiting_for))
                ingest = Ingest(with_warehouse(settings))
                ingest.load(
                    settle.judge_finished_trials(ingest, list(trials), queue.ref, with_peers=True),
                    [settle.opening_outcome(campaign)],
                )
            known.loaded_up_to = min(known.waiting_for)
        except BenchfleetError as error:
            self.log.warning("The trials go on, and are loaded later: %s", error)
        known.loaded_at = datetime.now(UTC)
