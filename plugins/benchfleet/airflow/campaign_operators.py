"""The operators that plan a campaign and dispatch its trials. Only the DAG factory uses them."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import TriggerDagRun
from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from benchfleet.airflow import names
from benchfleet.airflow.connections import backend_of, registry_login
from benchfleet.airflow.task_context import (
    campaign_url,
    lane_in_this_airflow,
    pull_campaign,
    pull_ref,
    run_type,
    settings_of,
    task_states,
    with_warehouse,
)
from benchfleet.campaign import finish, planning, pools
from benchfleet.campaign.dispatch import advance, awaited_trial, needed_trials
from benchfleet.campaign.finish import between_trials
from benchfleet.campaign.planning import without_missing_frameworks
from benchfleet.errors import BenchfleetError
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.measurement import Measurement, MeasurementRef
from benchfleet.schema.outcome import Answer, HostProgress
from benchfleet.schema.raw_format import DamagedFile, NewerFormat
from benchfleet.store.raw import Store
from benchfleet.suite.base import canonical_json, case_name, digest
from benchfleet.suite.campaign import Campaign, Trial
from benchfleet.suite.experiment import form_field
from benchfleet.suite.fleet import LOCAL

# MERGED trial_queue:
# A lane's trial DAG, as a campaign's tasks see it.

_STEPS_WITH_A_MEASUREMENT = [names.MEASURE, names.RESTORE, names.PROVISION, names.DROP_CACHES, names.COOLDOWN]
_BUSY = ["running", "deferred", "up_for_retry"]


def start_run(dag_id: str, run_id: str, config: dict[str, Any], note: str | None = None) -> None:
    # TriggerDagRunOperator sends the same message, but only once and as its task's last act.
    # The answer for a run that already exists is an error that isn't raised.
    task_runner.SUPERVISOR_COMMS.send(TriggerDagRun(dag_id=dag_id, run_id=run_id, conf=config, note=note))


class AirflowTrialQueue:
    def __init__(self, context: Context, store: Store) -> None:
        self._context, self._store = context, store

    def add(self, trial: Trial) -> None:
        ti = self._context["ti"]
        name = case_name(None, trial.case.job.name, canonical_json(trial.case.parameters))
        order = {
            "job": name,
            "dag_id": ti.dag_id,
            "run_id": ti.run_id,
            "map_index": ti.map_index,
            "position": trial.position,
            "rerun": trial.rerun,
        }
        start_run(
            names.trial_dag_id(trial.lane),
            names.trial_run_id(trial),
            order,
            f"{name}, trial {trial.repetition}",
        )

    def has_ended(self, trial: Trial) -> bool:
        return self._is_in(trial, list(names.ENDED))

    def is_running(self, trial: Trial) -> bool:
        return self._is_in(trial, ["running"])

    def ref(self, trial: Trial) -> MeasurementRef | None:
        dag_id, run_id = names.trial_dag_id(trial.lane), names.trial_run_id(trial)
        return pull_ref(self._context, _STEPS_WITH_A_MEASUREMENT, dag_id, run_id)

    def summary(self, trial: Trial) -> dict[str, Any] | None:
        if self.has_ended(trial) and (ref := self.ref(trial)):
            return ref.summary
        with suppress(FileNotFoundError, DamagedFile, NewerFormat):
            return self._store.read_measurement(trial.campaign.id, trial.id).model_dump(mode="json")
        return None

    def validated(self, trials: Sequence[Trial]) -> list[Measurement]:
        settings = settings_of(self._context)
        with finish.between_trials(settings):
            return finish.judge_finished_trials(Ingest(settings), trials, self.ref)

    def _is_in(self, trial: Trial, states: list[str]) -> bool:
        dag_id, run_id = names.trial_dag_id(trial.lane), names.trial_run_id(trial)
        return self._context["ti"].get_dr_count(dag_id=dag_id, run_ids=[run_id], states=states) > 0


class TrialEndTrigger(BaseTrigger):
    """Fires when a trial's run has ended, or when its host has run nothing for too long."""

    def __init__(self, dag_id: str, run_id: str, down_after_s: float, poll_s: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.arguments = {"dag_id": dag_id, "run_id": run_id, "down_after_s": down_after_s, "poll_s": poll_s}

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{type(self).__module__}.{type(self).__name__}", self.arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        yield TriggerEvent({"host_is_down": await self._wait(**self.arguments)})

    @staticmethod
    async def _wait(dag_id: Any, run_id: Any, down_after_s: Any, poll_s: Any) -> bool:
        count_runs = sync_to_async(task_runner.RuntimeTaskInstance.get_dr_count)
        count_tasks = sync_to_async(task_runner.RuntimeTaskInstance.get_ti_count)
        alive_s = time.monotonic()
        while not await count_runs(dag_id=dag_id, run_ids=[run_id], states=list(names.ENDED)):
            quiet_s = time.monotonic() - alive_s
            if quiet_s > down_after_s / 4 and await count_tasks(dag_id=dag_id, states=_BUSY):
                alive_s = time.monotonic()
            elif quiet_s > down_after_s:
                return True
            await asyncio.sleep(poll_s)
        return False


class WarmUpTrigger(BaseTrigger):
    """A triggerer's first query takes seconds of CPU, which must not fall within the first trial."""

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{type(self).__module__}.{type(self).__name__}", {}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        await sync_to_async(task_runner.RuntimeTaskInstance.get_dr_count)(dag_id=names.trial_dag_id(LOCAL))
        yield TriggerEvent({"host_is_down": False})


# MERGED campaign_operators:
# Planning a campaign, and dispatching its trials. Only the DAG factory uses these.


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
            with finish.between_trials(settings, waits_for_lane=names.trial_dag_id(self.lane)):
                trials = needed_trials(campaign, self.lane, known, known.loaded_up_to, min(known.waiting_for))
                ingest = Ingest(with_warehouse(settings))
                ingest.load(
                    finish.judge_finished_trials(ingest, list(trials), queue.ref, with_peers=True),
                    [finish.opening_outcome(campaign)],
                )
            known.loaded_up_to = min(known.waiting_for)
        except BenchfleetError as error:
            self.log.warning("The trials go on, and are loaded later: %s", error)
        known.loaded_at = datetime.now(UTC)


# MERGED following_up:
# What a run's last task does about experiments: telling their answers, and starting the next.

log = logging.getLogger(__name__)


class AutoConfirm:
    def __init__(self, context: Context, campaign: Campaign, tell: Callable[[str], None]) -> None:
        self._context, self._campaign, self._tell = context, campaign, tell
        self._run_ids: list[str] = []

    def of_night(self, warehouse_conn_id: str) -> None:
        if not self._campaign.suite.confirm:
            return
        from benchfleet.campaign.experiments.confirm import after_night
        from benchfleet.results.results import Results

        settings = with_warehouse(settings_of(self._context), warehouse_conn_id)
        with between_trials(settings):
            ingest = Ingest(settings)
            after_night(Results.of(ingest.warehouse, ingest.store), self._campaign, self._start, self._tell)

    def of_experiment(self, answer: Answer, may_go_on: bool) -> list[str]:
        """Returns why the run must fail. Only one that a person started does, as its command would."""
        from benchfleet.campaign.experiments.confirm import after_experiment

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
