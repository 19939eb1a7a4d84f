"""The operators that plan a campaign and dispatch its trials. Only the DAG factory uses them."""

import time
from collections.abc import Sequence
from contextlib import suppress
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
    pull_ref,
    run_type,
    settings_of,
    task_states,
    with_warehouse,
)
from benchfleet.airflow.triggers import (
    CAMPAIGN_WAS_CANCELLED,
    EarlierRunsTrigger,
    TrialEndTrigger,
    is_live,
    start_run,
    was_run_marked,
)
from benchfleet.campaign import finish, planning, pools
from benchfleet.campaign.dispatch import TrialQueue, advance, awaited_trial, needed_trials
from benchfleet.errors import BenchfleetError
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.measurement import Measurement, MeasurementRef
from benchfleet.schema.outcome import HostProgress
from benchfleet.schema.raw_format import DamagedFile, NewerFormat
from benchfleet.store.raw import Store
from benchfleet.suite.base import canonical_json, case_name
from benchfleet.suite.campaign import Campaign, Trial
from benchfleet.suite.experiment import form_field

_STEPS_WITH_A_MEASUREMENT = [names.MEASURE, names.RESTORE, names.PROVISION, names.DROP_CACHES, names.COOLDOWN]
_TURN_ATTEMPTS, _TURN_PAUSE_S = 6, 10


class AirflowTrialQueue(TrialQueue):
    """A lane's queue of trials, as runs of its trial DAG."""

    def __init__(self, context: Context, store: Store) -> None:
        self._context, self._store = context, store

    def add(self, trial: Trial) -> None:
        ti = self._context["ti"]
        name = case_name(None, trial.case.job.name, canonical_json(trial.case.parameters))
        config = {
            "job": name,
            "dag_id": ti.dag_id,
            "run_id": ti.run_id,
            "map_index": ti.map_index,
            "position": trial.position,
            "rerun": trial.rerun,
        }
        start_run(*_run_of(trial), config, f"{name}, trial {trial.repetition}")

    def has_ended(self, trial: Trial) -> bool:
        return self._is_in(trial, list(names.ENDED))

    def is_running(self, trial: Trial) -> bool:
        """Returns whether the trial's run has started and not ended."""
        return self._is_in(trial, ["running"])

    def ref(self, trial: Trial) -> MeasurementRef | None:
        """Returns the reference to its measurement that the trial's run put in XCom, if any."""
        return pull_ref(self._context, _STEPS_WITH_A_MEASUREMENT, *_run_of(trial))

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
        dag_id, run_id = _run_of(trial)
        return self._context["ti"].get_dr_count(dag_id=dag_id, run_ids=[run_id], states=states) > 0


class EndedTrialQueue(AirflowTrialQueue):
    """The queue of a dispatch that has ended, which takes no more trials."""

    def add(self, trial: Trial) -> None:
        """Does nothing."""


class PlanOperator(BaseOperator):
    """Plans a campaign from a suite's file and the run's config. With `error`, it fails with that."""

    def __init__(self, *, suite_file: Path, error: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.suite_file, self.error = suite_file, error

    def execute(self, context: Context) -> list[str]:
        """Puts the campaign in XCom, and returns its lanes' names."""
        settings, run = settings_of(context), context["dag_run"]
        key, now = f"{run.dag_id}/{run.run_id}", run.start_date or run.run_after
        try:
            if self.error:
                raise BenchfleetError(self.error)
            config = run.conf or {}
            if config.get(form_field("change")) or config.get(form_field("between")):
                settings = with_warehouse(settings)  # They name stored trials.
            campaign = planning.plan(settings, self.suite_file, config, key, now, run_type(context))
            for run_id in names.earlier_run_ids(campaign, run.run_id):
                if is_live(run.dag_id, run_id):
                    raise BenchfleetError(names.already_running(campaign.id, run_id))
            campaign, left_out = planning.without_missing_frameworks(campaign)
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
    """Queues one lane's trials, a few at a time. It holds no task slot while it waits."""

    def __init__(self, *, lane: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.lane = lane

    def execute(self, context: Context, event: Any = None, progress: Any = None) -> None:
        """Queues the next trials, and defers until one ends. `progress` is what the last turn left."""
        if event is None:
            _refuse_after_validation(context)
        # Airflow's retries are counted over all turns, so they are kept for tasks that were killed.
        for attempts_left in reversed(range(_TURN_ATTEMPTS)):
            try:
                self._take_turn(context, event, HostProgress.model_validate(progress or {}))
                break
            except AirflowFailException:
                raise
            except Exception as error:
                if not attempts_left:
                    raise AirflowFailException(str(error)) from error
                self.log.exception("Trying again in %d s", _TURN_PAUSE_S)
                time.sleep(_TURN_PAUSE_S)

    def _take_turn(self, context: Context, event: Any, progress: HostProgress) -> None:
        campaign, settings, ti = pull_campaign(context), settings_of(context), context["ti"]
        assert campaign is not None
        if event is None:
            if earlier := names.earlier_run_ids(campaign, ti.run_id):
                self.log.info("The trials start once the campaign's earlier runs have loaded theirs.")
            self.defer(trigger=EarlierRunsTrigger(ti.dag_id, ti.run_id, earlier), method_name="execute")
        if was_run_marked(ti.dag_id, ti.run_id):
            raise AirflowFailException(CAMPAIGN_WAS_CANCELLED)
        progress.loaded_at = progress.loaded_at or datetime.now(UTC)
        queue = AirflowTrialQueue(context, Store.of(settings))
        host, dag_id = campaign.lanes[self.lane].host, names.trial_dag_id(self.lane)
        down_after_s = campaign.hosts[host].down_after_s
        if event["host_is_down"]:
            progress.ended_early = (
                f"The host is down: none of its tasks ran for {down_after_s:g} s. "
                "`benchfleet doctor` looks for a missing worker and a paused DAG."
            )
        else:
            advance(campaign, self.lane, progress, queue, datetime.now(UTC))
        ti.xcom_push(names.PROGRESS_KEY, progress.model_dump(mode="json"))
        if (trial := awaited_trial(campaign, self.lane, progress)) is None or event["host_is_down"]:
            if reason := progress.ended_early:
                self.log.warning("The remaining trials on %s are not run. %s", self.lane, reason)
            pools.give_back(campaign, [host], partial(backend_of, settings), lane_in_this_airflow(dag_id))
            return
        self._load_if_due(context, campaign, progress, queue)
        poll_s = max(1, len(campaign.lanes) / 20)
        self.defer(
            trigger=TrialEndTrigger(
                dag_id, names.trial_run_id(trial), down_after_s, poll_s, [ti.dag_id, ti.run_id]
            ),
            method_name="execute",
            kwargs={"progress": progress.model_dump(mode="json")},
        )

    def _load_if_due(
        self, context: Context, campaign: Campaign, progress: HostProgress, queue: AirflowTrialQueue
    ) -> None:
        assert progress.loaded_at is not None
        is_due = datetime.now(UTC) >= progress.loaded_at + timedelta(seconds=campaign.suite.load_every_s)
        if not is_due or progress.loaded_up_to >= min(progress.waiting_for):
            return
        settings = settings_of(context)
        try:
            # Waiting out another host's trial would leave this one with nothing queued.
            with finish.between_trials(settings, waits_for_lane=names.trial_dag_id(self.lane)):
                trials = needed_trials(
                    campaign, self.lane, progress, progress.loaded_up_to, min(progress.waiting_for)
                )
                ingest = Ingest(with_warehouse(settings))
                ingest.load(
                    finish.judge_finished_trials(ingest, list(trials), queue.ref, with_peers=True),
                    [finish.opening_outcome(campaign)],
                )
            progress.loaded_up_to = min(progress.waiting_for)
        except BenchfleetError as error:
            self.log.warning("The trials go on, and are loaded later: %s", error)
        progress.loaded_at = datetime.now(UTC)


def how_to_resume(campaign_id: str) -> str:
    """Returns the sentence that tells a user how to resume a campaign."""
    return f"To run what is left, press Resume on its page, or put {campaign_id} in the form's Resume field."


def _refuse_after_validation(context: Context) -> None:
    """Fails a dispatch that was cleared after its run had loaded, since nothing would load its trials."""
    if task_states(context, [names.VALIDATE]) not in ([None], ["restarting"]):
        campaign = pull_campaign(context)
        assert campaign is not None
        raise AirflowFailException(
            f"This run has already collected its results, so it would not load further trials. "
            f"{how_to_resume(campaign.id)}"
        )


def _run_of(trial: Trial) -> tuple[str, str]:
    return names.trial_dag_id(trial.lane), names.trial_run_id(trial)
