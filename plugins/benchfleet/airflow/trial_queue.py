"""A lane's trial DAG, as a campaign's tasks see it."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from airflow.sdk import Context
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import TriggerDagRun
from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from benchfleet.airflow import names
from benchfleet.airflow.task_context import pull_ref, settings_of
from benchfleet.campaign import settle
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.measurement import Measurement, MeasurementRef
from benchfleet.schema.raw_format import DamagedFile, NewerFormat
from benchfleet.store.raw import Store
from benchfleet.suite.base import canonical_json
from benchfleet.suite.campaign import Trial
from benchfleet.suite.fleet import LOCAL
from benchfleet.suite.names import case_name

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
        with settle.between_trials(settings):
            return settle.judge_finished_trials(Ingest(settings), trials, self.ref)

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
