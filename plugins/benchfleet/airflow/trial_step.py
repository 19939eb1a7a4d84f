"""Running one step of a trial from an Airflow task: finding the trial, starting the step, and waiting."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, NoReturn
from urllib.parse import quote

from airflow.sdk import Context
from airflow.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowSensorTimeout,
    AirflowSkipException,
    AirflowTaskTimeout,
    TaskDeferred,
)

from benchfleet.airflow import names
from benchfleet.airflow.connections import backend_of, registry_login
from benchfleet.airflow.task_context import (
    airflow_url,
    campaign_url,
    configured_trial,
    lane_in_this_airflow,
    pull_campaign,
    settings_of,
)
from benchfleet.airflow.triggers import (
    CAMPAIGN_WAS_CANCELLED,
    CANCEL_POLL_S,
    TASK_WAS_MARKED,
    StepEndTrigger,
    error_of,
    is_cancelled,
    was_marked,
)
from benchfleet.backends.base import HOST_UNAVAILABLE, HostUnavailable, StepLog
from benchfleet.backends.driver import TrialDriver
from benchfleet.backends.pool.backend import Pool
from benchfleet.campaign.pools import earlier_interruptions, refuse_after_unavailable
from benchfleet.campaign.specs import spec_of
from benchfleet.errors import BenchfleetError
from benchfleet.results.links import page_url
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import reference
from benchfleet.store.raw import Store
from benchfleet.suite.base import case_name
from benchfleet.suite.campaign import Trial, TrialConfig
from benchfleet.trial.mailbox import STEPS, Step, StepResult
from benchfleet.trial.spec import Placement

log = logging.getLogger(__name__)
# Deferring costs seconds, which is more than most steps before a job take.
_DEFER_AFTER_S = 10
# A host that has never answered is more likely misnamed than briefly away.
_FIRST_CONTACT_PATIENCE_S = 10


class TrialStep:
    """What an operator does for its step. Without `config`, the trial is the one that its run points at.

    `timeout_s` is a sensor's timeout.
    """

    def __init__(self, name: Step, config: TrialConfig | None, timeout_s: float | None = None) -> None:
        self.name, self.config, self._timeout_s = name, config, timeout_s
        self._is_killed = False

    def kill(self) -> None:
        """Asks `execute` to stop waiting."""
        # Airflow calls on_kill from a signal handler and then lets the task go on, so the task ends itself.
        self._is_killed = True

    def execute(self, context: Context, event: dict[str, Any] | None) -> None:
        """Starts the step or attaches to it, and waits. `event` is the trigger's, after a deferral."""
        trial, settings, ti = self._trial(context), settings_of(context), context["ti"]
        spec = spec_of(
            trial,
            settings,
            datetime.now(UTC),
            registry_login,
            # Runs of a hand-written DAG can overlap; those of a host's trial DAG can't.
            lane=lane_in_this_airflow(trial.id if self.config else ti.dag_id),
            earlier_steps=self._earlier_steps(context),
            can_be_resumed=self.config is None,
            airflow_path=f"dags/{ti.dag_id}/runs/{quote(ti.run_id, safe='')}/tasks/{ti.task_id}",
        )
        driver = TrialDriver(lambda: backend_of(settings, trial.host, trial.entry), Store.of(settings), spec)
        try:
            if self.name == "restore":
                self._restore(context, driver, event)
            else:
                self._step(context, driver, event, trial)
        except BenchfleetError as error:
            _publish(context, stand_in := driver.record_no_measurement(error))
            raise self._failure(stand_in, str(error)) from None
        except AirflowTaskTimeout as error:
            driver.cancel(str(error))
            raise AirflowFailException(str(error)) from None

    def _step(
        self, context: Context, driver: TrialDriver, event: dict[str, Any] | None, trial: Trial
    ) -> None:
        """Runs any step but the restore. If the trial already has a measurement, it only publishes that."""
        measurement = driver.stored()
        if measurement is None or measurement.status == "cancelled":
            if event is None:
                if is_cancelled(self._cancellable_config(context)):
                    raise AirflowSkipException(CAMPAIGN_WAS_CANCELLED)
                if self.name == "provision" and trial.entry.is_pool and not self.config:
                    refuse_after_unavailable(trial, driver.store)
                if measurement and trial.entry.is_pool:
                    driver.spec.placement = Placement(findings=list(earlier_interruptions(measurement)))
                is_first = (trial.position, self.name) == (0, "provision")
                driver.start(self.name, _FIRST_CONTACT_PATIENCE_S if is_first else None)
            result = self._wait(context, driver, event)
            if not result.ends_trial:
                if self.name == "provision":  # The host is this trial's, and nothing is measured yet.
                    driver.collect_earlier(result)
                return
            if (measurement := driver.measurement(result)) is None:
                raise HostUnavailable(
                    f"{driver.spec.host} could not save the measurement. Check that its disk has room."
                )
        _publish(context, measurement)
        if (self.name, measurement.status) != ("measure", "succeeded"):
            self._end(measurement)

    def _end(self, measurement: Measurement) -> NoReturn:
        """Ends the task of a trial that has ended early: as skipped if it was cancelled, else as failed."""
        detail = measurement.status_reason or "The trial has already been measured."
        reason = f"{measurement.status}: {detail}"
        if measurement.status in ("cancelled", "succeeded"):
            raise AirflowSkipException(reason) from None
        raise self._failure(measurement, reason) from None

    def _failure(self, trial: Measurement, reason: str) -> AirflowFailException:
        """Returns an error that is not retried, since repeating a trial until it passes hides failures."""
        url = campaign_url(trial.campaign_id, trial=trial.trial_id)
        if self.config:  # A hand-written DAG's campaign has no page.
            url = page_url(airflow_url(), "trial", id=trial.trial_id)
        name = case_name(trial.suite, trial.job, trial.parameters)
        message = f"{name} on {trial.host}: {' '.join(reason.split())} Output: {url}"
        log.error("%s", message)  # Airflow's own line has it only at the end of a traceback.
        return AirflowFailException(message)

    def _restore(self, context: Context, driver: TrialDriver, event: dict[str, Any] | None) -> None:
        stored = driver.stored()
        was_unavailable = stored and any(finding.code == HOST_UNAVAILABLE for finding in stored.findings)
        if event is None:
            driver.start("restore", _FIRST_CONTACT_PATIENCE_S if was_unavailable else None)
        result = self._wait(context, driver, event)
        if measurement := driver.measurement(result):
            _publish(context, measurement)
        # A campaign that is still going on gives its nodes back itself.
        if isinstance(driver.backend, Pool) and (self.config or is_cancelled(context["dag_run"].conf)):
            driver.backend.allocations.give_back(driver.spec.campaign_id, driver.spec.lane)
        if result.problems:
            raise AirflowFailException(" ".join(result.problems))

    def _wait(self, context: Context, driver: TrialDriver, event: dict[str, Any] | None) -> StepResult:
        """Returns the step's result. A long wait for a remote host is deferred to the triggerer."""
        spec, step_log = driver.spec, StepLog(_echo, (event or {}).get("log_offset", 0))
        if event and "unavailable" in event:
            raise error_of(event)
        if event and not (deferred := StepResult(**event["ending"])).is_lost:
            return deferred
        # The triggerer can reach a remote host, but not a worker's disk.
        in_task_s = 0 if self.name == "measure" and not event else _DEFER_AFTER_S
        defer_at_s = time.monotonic() + (in_task_s if spec.entry.is_remote else float("inf"))
        timeout_at_s = time.monotonic() + (self._timeout_s or float("inf"))
        until_s, result = min(defer_at_s, timeout_at_s), None
        if time.monotonic() < until_s:
            with self._watching_for_cancellation(context, driver):
                result = driver.wait(
                    self.name, step_log, lambda: self._is_killed or time.monotonic() > until_s
                )
        if result:
            return result
        if self._is_killed:
            if was_marked(context["ti"]):
                driver.cancel(TASK_WAS_MARKED)
            raise AirflowException(
                "The task was stopped. Unless it was marked, its step goes on for the next try."
            )
        left_s = timeout_at_s - time.monotonic()
        if left_s <= 0:
            driver.cancel(reason := f"The sensor's timeout of {self._timeout_s:g} s ran out.")
            raise AirflowSensorTimeout(reason)
        timeout = timedelta(seconds=left_s) if self._timeout_s else None
        entry = spec.entry.model_dump(mode="json", exclude={"hours", "reserve", "release"})
        trigger = StepEndTrigger(
            spec.host, entry, spec.id, self.name, step_log.offset, self._cancellable_config(context)
        )
        raise TaskDeferred(trigger=trigger, method_name="execute", timeout=timeout)

    @contextmanager
    def _watching_for_cancellation(self, context: Context, driver: TrialDriver) -> Iterator[None]:
        """Cancels the trial if its campaign is cancelled. A thread asks, as the API server can be slow."""
        done, run_config = threading.Event(), self._cancellable_config(context)

        def watch() -> None:
            while run_config and not done.wait(CANCEL_POLL_S):
                with suppress(Exception):  # A job doesn't need Airflow to finish.
                    if is_cancelled(run_config):
                        driver.cancel(CAMPAIGN_WAS_CANCELLED)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def _earlier_steps(self, context: Context) -> list[Step]:
        """Returns the steps before the job that the DAG runs for this trial upstream of this task."""
        upstream = (getattr(task, "step", None) for task in context["task"].get_flat_relatives(upstream=True))
        steps = {step.name for step in upstream if isinstance(step, TrialStep) and step.config == self.config}
        return [name for name in STEPS[:3] if name in steps]

    def _cancellable_config(self, context: Context) -> dict[str, Any] | None:
        """Returns the config of the trial's run, or None if cancelling a campaign doesn't end this step."""
        return None if self.config or self.name == "restore" else dict(context["dag_run"].conf or {})

    def _trial(self, context: Context) -> Trial:
        # A run's config only points at a planned trial, so that triggering this DAG can't run a command.
        pointer = context["dag_run"].conf or {}
        try:
            if self.config:
                return configured_trial(self.config, context)
            campaign = "position" in pointer and pull_campaign(context, pointer["dag_id"], pointer["run_id"])
        except BenchfleetError as error:
            raise AirflowFailException(str(error)) from None
        if not campaign:
            raise AirflowFailException(
                "this DAG runs the trials that campaigns queue; trigger a suite's DAG, or pass `trial=`"
            )
        lane = context["ti"].dag_id.removeprefix(names.TRIAL_DAG_PREFIX)
        return replace(campaign.trial(lane, pointer["position"]), rerun=int(pointer["rerun"]))


def _publish(context: Context, measurement: Measurement) -> None:
    context["ti"].xcom_push(names.MEASUREMENT_KEY, reference(measurement).model_dump(mode="json"))


def _echo(text: str) -> None:
    # Airflow logs only whole lines, and a progress bar ends none. Its latest drawing becomes one.
    text += "\n" if "\r" in text.rpartition("\n")[2] else ""
    text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    with suppress(OSError, ValueError):  # The task's supervisor may be gone.
        sys.stdout.write(text)
        sys.stdout.flush()
