"""The public operators: the five steps of a trial, then validating, loading and analysing."""

import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import groupby
from typing import Any, ClassVar

from airflow.sdk import Asset, BaseNotifier, BaseOperator, BaseSensorOperator, Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException, TaskDeferralTimeout

from benchfleet.airflow import names
from benchfleet.airflow.campaign_operators import EndedTrialQueue, how_to_resume
from benchfleet.airflow.connections import backend_of
from benchfleet.airflow.notify import collecting_alert_failures, notify
from benchfleet.airflow.task_context import (
    airflow_url,
    configured_trial,
    pull,
    pull_campaign,
    pull_ref,
    settings_of,
    task_states,
    with_warehouse,
)
from benchfleet.airflow.trial_step import TrialStep
from benchfleet.airflow.triggers import count_active, start_run, was_run_marked
from benchfleet.campaign import finish, pools
from benchfleet.campaign.dispatch import advance, queued_trials
from benchfleet.campaign.storage import Validated, gather_measurement, prune, read_validated, write_validated
from benchfleet.errors import BadInput
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.pipeline import Ingest
from benchfleet.results.links import page_url
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.outcome import Answer, HostProgress
from benchfleet.store.raw import Store
from benchfleet.suite.base import digest
from benchfleet.suite.campaign import Campaign, Trial, TrialConfig
from benchfleet.suite.job import Job
from benchfleet.trial.mailbox import Step

__all__ = [
    "RESULTS",
    "AnalyseOperator",
    "CooldownSensor",
    "DropCachesOperator",
    "Job",
    "LoadOperator",
    "MeasuredTrainOperator",
    "ProvisionHostOperator",
    "RestoreHostOperator",
    "TrialConfig",
    "ValidateOperator",
]

RESULTS = Asset(names.RESULTS_ASSET)
"""Updated by each load, for DAGs that run on new results."""

_LAST_TRIAL_PATIENCE_S = 60
# About an hour in all, for a warehouse or a store that is down.
_OUTAGE_RETRIES = {"retries": 9, "retry_delay": timedelta(seconds=8), "retry_exponential_backoff": 2}
# A step outlives its task. A retry attaches to it, and never runs a job again. These span about 15 minutes.
_STEP_RETRIES = {
    "retries": 10,
    "retry_delay": timedelta(seconds=3),
    "retry_exponential_backoff": 2,
    "max_retry_delay": timedelta(minutes=2),
}
_Gathered = tuple[Campaign, dict[str, HostProgress], list[Measurement]]


class _StepOperator(BaseOperator):
    """Starts one step on the trial's host, and waits. Without `trial`, it is one that a campaign queued."""

    ui_color = "#d9ecf2"
    step_name: ClassVar[Step]

    def __init__(self, *, trial: TrialConfig | None = None, **kwargs: Any) -> None:
        super().__init__(**{**_STEP_RETRIES, **kwargs})
        self.step = TrialStep(self.step_name, trial)

    def execute(self, context: Context, event: Any = None) -> None:
        self.step.execute(context, event)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except TaskDeferralTimeout as error:  # A retry would start `execution_timeout` afresh.
            raise AirflowFailException(str(error)) from None

    def on_kill(self) -> None:
        self.step.kill()


class ProvisionHostOperator(_StepOperator):
    """Takes the host, waits until nobody else has the GPUs, makes the job's resources and tunes the host."""

    step_name = "provision"


class DropCachesOperator(_StepOperator):
    """Drops the page cache and resets swap where the fleet allows it, or else evicts the job's own data."""

    step_name = "drop_caches"


class CooldownSensor(BaseSensorOperator):
    """Waits until the job's GPUs are back at rest. Running out of time is a finding, not a failure."""

    def __init__(self, *, trial: TrialConfig | None = None, **kwargs: Any) -> None:
        super().__init__(**{**_STEP_RETRIES, **kwargs})
        if self.reschedule:
            raise BadInput("CooldownSensor keeps the host while it waits; leave mode at 'poke'")
        self.step = TrialStep("cooldown", trial, self.timeout)
        self._event: Any = None

    def execute(self, context: Context, event: Any = None) -> None:
        """Runs the sensor. `event` is the trigger's, after a deferral."""
        self._event = event
        super().execute(context)

    def poke(self, context: Context) -> bool:
        """Waits for the whole cooldown, since the host itself reads its cards ten times a second."""
        self.step.execute(context, self._event)
        return True

    def on_kill(self) -> None:
        """Stops waiting."""
        self.step.kill()


class MeasuredTrainOperator(_StepOperator):
    """Runs the job and measures it. XCom's `measurement` has the summary, URI and checksum."""

    ui_color = "#7fc4d8"
    step_name = "measure"


class RestoreHostOperator(_StepOperator):
    """Ends what the trial left running, puts the host's settings back and frees it. Use it as a teardown."""

    step_name = "restore"


class ValidateOperator(BaseOperator):
    """Gives every trial upstream of it a verdict, those that failed or never ran too."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"trigger_rule": "all_done", **_OUTAGE_RETRIES, **kwargs})

    def execute(self, context: Context) -> dict[str, Any]:
        """Writes the validated trials to the store, and returns where they are."""
        settings = settings_of(context)
        store = Store.of(settings)
        gathered = list(self._from_operators(context, store)) or [self._from_campaign(context, store)]
        with finish.between_trials(settings):
            ingest = Ingest(settings)
            for campaign, _, trials in gathered:
                ingest.derive(batch := Batch.of_campaign(campaign.id, trials))
                ingest.validate(batch)
            measurements = [trial for _, _, trials in gathered for trial in trials]
            outcomes = [finish.closing_outcome(store, *each, datetime.now(UTC)) for each in gathered]
            return write_validated(store, measurements, outcomes).model_dump(mode="json")

    def _from_operators(self, context: Context, store: Store) -> Iterable[_Gathered]:
        """Yields the trials of a hand-written DAG, by campaign."""
        steps: dict[str, tuple[Trial, list[str]]] = {}
        for task in self.get_flat_relatives(upstream=True):
            if isinstance(step := getattr(task, "step", None), TrialStep) and step.config:
                trial = configured_trial(step.config, context)
                steps.setdefault(trial.id, (trial, []))[1].append(task.task_id)
        for _, same in groupby((steps[key] for key in sorted(steps)), key=lambda each: each[0].campaign.id):
            trials = list(same)
            measurements = [
                gather_measurement(store, t, pull_ref(context, ids), finish.NO_MEASUREMENT)
                for t, ids in trials
            ]
            yield trials[0][0].campaign, {}, measurements

    def _from_campaign(self, context: Context, store: Store) -> _Gathered:
        """Returns the trials of the campaign that this run planned."""
        if (campaign := pull_campaign(context)) is None:
            # Failed, not skipped, so that clearing the failed tasks runs it again together with the plan.
            if names.DISPATCH in self.upstream_task_ids:
                raise AirflowFailException("The campaign was not planned.")
            raise AirflowSkipException("No trial is upstream of this task.")
        if count_active(self.dag_id, names.earlier_run_ids(campaign, context["run_id"])):
            raise AirflowSkipException("This run queued nothing, and the one before it is still loading.")
        queue, is_cancelled = EndedTrialQueue(context, store), was_run_marked(self.dag_id, context["run_id"])
        progress = dict(names.progress_by_lane(campaign, partial(pull, context)))
        for lane, lane_progress in progress.items():
            # Its dispatch ended before its first turn, or Airflow deleted its progress to try it again.
            if lane_progress.loaded_at is None:
                advance(campaign, lane, lane_progress, queue, datetime.now(UTC))
            lane_progress.cancelled = is_cancelled
        # After a cancellation, a job takes a few seconds to stop and save what it measured.
        awaited = [
            trial
            for lane, lane_progress in progress.items()
            if not lane_progress.ended_early
            for trial in queued_trials(campaign, lane, lane_progress)
        ]
        deadline_s = time.monotonic() + _LAST_TRIAL_PATIENCE_S
        while any(map(queue.is_running, awaited)) and time.monotonic() < deadline_s:
            time.sleep(1)
        pools.give_back(campaign, campaign.hosts, partial(backend_of, settings_of(context)))

        def ref(trial: Trial) -> Any:
            was_queued = trial.position < progress[trial.lane].next_position
            return queue.ref(trial) if was_queued else None

        return campaign, progress, finish.gather_all(store, campaign, progress, ref)


class LoadOperator(BaseOperator):
    """Loads what the ValidateOperator upstream of it validated, and updates the results Asset."""

    def __init__(self, *, warehouse_conn_id: str = names.WAREHOUSE_CONNECTION, **kwargs: Any) -> None:
        super().__init__(**{"outlets": [RESULTS], **_OUTAGE_RETRIES, **kwargs})
        self.warehouse_conn_id = warehouse_conn_id

    def execute(self, context: Context) -> int:
        """Returns how many trials were new or changed."""
        if not (batches := _validated(self, context)):
            # After a failure it fails too, so that clearing the failed tasks runs it again.
            has_failed = "failed" in task_states(context, list(self.upstream_task_ids))
            raise (AirflowFailException if has_failed else AirflowSkipException)("Nothing was validated.")
        settings = with_warehouse(settings_of(context), self.warehouse_conn_id)
        store = Store.of(settings)
        try:
            with finish.between_trials(settings):
                changed = sum(Ingest(settings).load(read_validated(store, b), b.outcomes) for b in batches)
        except BadInput as error:
            raise AirflowFailException(f"{error}; then clear this task") from None
        campaign_ids = [outcome.campaign_id for batch in batches for outcome in batch.outcomes]
        if RESULTS in self.outlets:
            context["outlet_events"][RESULTS].extra = {"campaign_ids": list(campaign_ids)}
        return changed


class AnalyseOperator(BaseOperator):
    """Looks for changes and sick hosts, tells people, and fails if the campaign did.

    Notifiers get the text as `{{ benchfleet_message }}`.
    """

    def __init__(
        self,
        *,
        notifiers: Sequence[BaseNotifier] = (),
        warehouse_conn_id: str = names.WAREHOUSE_CONNECTION,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"trigger_rule": "all_done", **kwargs})
        self.notifiers, self.warehouse_conn_id = notifiers, warehouse_conn_id

    def execute(self, context: Context) -> None:
        """Tells of a failed campaign, analyses, and follows up. A failed alert stops none of these."""
        outcomes = [outcome for batch in _validated(self, context) for outcome in batch.outcomes]
        loaders = [task for task in self.get_flat_relatives(upstream=True) if isinstance(task, LoadOperator)]
        is_loaded = bool(outcomes) and all(pull(context, task.task_id) is not None for task in loaders)
        problems = [
            f"{outcome.campaign_id} failed. {outcome.problem}" for outcome in outcomes if outcome.problem
        ]
        campaign, is_cancelled = pull_campaign(context), was_run_marked(self.dag_id, context["run_id"])
        this_run = f"{self.dag_id}, run {context['run_id']},"
        is_cut_short = is_cancelled or (campaign is not None and self._has_failed_dispatch(context))
        if is_cut_short:
            what = "was cancelled" if is_cancelled else "stopped, since one of its dispatches failed"
            problems.append(
                f"{campaign.id} {what}. {how_to_resume(campaign.id)}" if campaign else f"{this_run} {what}."
            )
        if not is_loaded and (outcomes or not is_cancelled):
            why = pull(context, names.PLAN, names.ERROR_KEY) or "Its results are not in the warehouse."
            problems.append(f"{this_run} didn't finish. {why}")
        unfinished = [
            f"{o.campaign_id} didn't finish. {o.unfinished}"
            for o in outcomes
            if o.unfinished and not (o.problem or is_cancelled)
        ]
        alert_failures: set[str] = set()
        # Whoever started an experiment is waiting for it, and a pull request's is cancelled at each push.
        is_watched = campaign and campaign.experiment and not campaign.experiment.follows
        if (problems or unfinished) and not is_watched:
            with collecting_alert_failures(alert_failures):
                self._tell(context, "\n".join(problems + unfinished))
        nights = {outcome.suite for outcome in outcomes if not outcome.experiment}
        for suite in sorted(nights) if is_loaded else ():
            with collecting_alert_failures(alert_failures):
                self._analyse(context, suite)
        if outcomes and campaign:
            with collecting_alert_failures(alert_failures):
                if answer := outcomes[0].answer:
                    problems += self._report_answer(context, campaign, answer, may_go_on=not problems)
                elif is_loaded and campaign.suite.confirm and not is_cut_short:
                    self._confirm(context, campaign)
        problems += sorted(alert_failures)
        if problems:
            context["ti"].xcom_push(names.ERROR_KEY, "\n".join(problems))
            raise AirflowFailException("\n".join(problems))

    def _has_failed_dispatch(self, context: Context) -> bool:
        return any(state != "success" for state in task_states(context, [names.DISPATCH]))

    def _analyse(self, context: Context, suite: str) -> None:
        settings = with_warehouse(settings_of(context), self.warehouse_conn_id)
        store = Store.of(settings)
        with finish.between_trials(settings):
            Ingest(settings).analyse(partial(self._tell, context), suite, airflow_url())
            if settings.keep_bulky_days:
                prune(store, settings.keep_bulky_days, datetime.now(UTC))

    def _confirm(self, context: Context, campaign: Campaign) -> None:
        """Starts the reruns that the suite's `confirm` asks for after a night that looks worse."""
        from benchfleet.campaign.experiments.confirm import after_night
        from benchfleet.results.results import Results

        settings = with_warehouse(settings_of(context), self.warehouse_conn_id)
        with finish.between_trials(settings):
            ingest = Ingest(settings)
            results = Results.of(ingest.warehouse, ingest.store)
            after_night(
                results, campaign, partial(_start_follow_up, context, []), partial(self._tell, context)
            )

    def _report_answer(
        self, context: Context, campaign: Campaign, answer: Answer, may_go_on: bool
    ) -> list[str]:
        """Returns why an experiment's run must fail. Only one that a person started can."""
        from benchfleet.campaign.experiments.confirm import after_experiment

        context["ti"].xcom_push(names.ANSWER_KEY, answer.model_dump(mode="json"))
        if may_go_on:
            after_experiment(campaign, answer, partial(_start_follow_up, context, []))
        if answer.follows:
            self._tell(context, f"{answer.summary} [{answer.campaign_id}]")
            return []
        self.log.info("%s", answer.summary)
        return [] if answer.is_success else [answer.summary]

    def _tell(self, context: Context, message: str) -> None:
        self.log.warning("%s", message)
        run = {"dag": self.dag_id, "run": context["run_id"]}
        is_campaign = self.dag_id.startswith(names.CAMPAIGN_DAG_PREFIX)
        url = page_url(airflow_url(), "campaign", **run) if is_campaign else page_url(airflow_url(), "")
        notify(self.notifiers, context, f"{message}\n{url}")


def _validated(task: BaseOperator, context: Context) -> list[Validated]:
    upstream = task.get_flat_relatives(upstream=True)
    pulled = (pull(context, other.task_id) for other in upstream if isinstance(other, ValidateOperator))
    return [Validated.model_validate(batch) for batch in pulled if batch]


def _start_follow_up(context: Context, started: list[str], config: dict[str, Any]) -> None:
    """Starts another run of this DAG, and lists it in XCom with those `started` before."""
    started.append(run_id := f"follow_up__{digest(config)}")
    start_run(context["ti"].dag_id, run_id, config)
    context["ti"].xcom_push(names.FOLLOW_UPS_KEY, started)
