"""Waiting in the triggerer, and asking Airflow about other runs.

This has every use of the Task SDK's private `execution_time` package.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import asdict, dataclass
from itertools import count
from threading import Event
from typing import Any

from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import TriggerDagRun
from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance
from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from benchfleet.airflow import names
from benchfleet.airflow.connections import backend_of
from benchfleet.backends.base import (
    INTERRUPTIONS,
    JOB_FAILURES,
    Backend,
    HostUnavailable,
    Interrupted,
    StepLog,
)
from benchfleet.backends.driver import retry_while_unreachable
from benchfleet.errors import BenchfleetError, TrialNotRun
from benchfleet.settings import Settings
from benchfleet.suite.fleet import Host
from benchfleet.trial.mailbox import Step

CANCEL_POLL_S = 3
_POLLS_PER_CANCEL_POLL = 5
CAMPAIGN_WAS_CANCELLED = "The campaign was cancelled."
TASK_WAS_MARKED = "The trial's task was marked as failed or successful."
_ENDED_TASK_STATES = ["success", "failed", "skipped", "upstream_failed"]


def start_run(dag_id: str, run_id: str, config: dict[str, Any], note: str | None = None) -> None:
    """Starts a run of a DAG from inside a task, unless a run with this id exists."""
    # TriggerDagRunOperator sends the same message, but only once and as its task's last act.
    task_runner.SUPERVISOR_COMMS.send(TriggerDagRun(dag_id=dag_id, run_id=run_id, conf=config, note=note))


def is_cancelled(run_config: Mapping[str, Any] | None) -> bool:
    """Returns whether the campaign that a trial's run names was cancelled, or its dispatch has ended."""
    if not run_config:
        return False
    run = run_config["dag_id"], run_config["run_id"]
    return was_run_marked(*run) or _has_ended(*run, names.DISPATCH, run_config["map_index"])


def was_run_marked(dag_id: str, run_id: str) -> bool:
    """Returns whether someone cancelled a campaign's run, by marking it as failed or successful.

    Airflow looks for running tasks and then for waiting ones, and so misses a dispatch that wakes in between.
    """
    return _has_ended(dag_id, run_id, names.NOT_CANCELLED, -1, ["skipped"])


def is_live(dag_id: str, run_id: str) -> bool:
    """Returns whether a campaign's run can still queue trials."""
    return count_active(dag_id, [run_id]) > 0 and not _has_ended(dag_id, run_id, names.NOT_CANCELLED, -1)


def was_marked(ti: Any) -> bool:
    """Returns whether someone marked a killed task as failed or successful.

    A task is also killed when it is cleared or has lost Airflow. It then comes back for its step.
    """
    return _has_ended(ti.dag_id, ti.run_id, ti.task_id, ti.map_index)


def count_active(dag_id: str, run_ids: list[str]) -> int:
    """Returns how many of these runs of a DAG have not ended."""
    if not run_ids:  # Airflow would count them all.
        return 0
    return RuntimeTaskInstance.get_dr_count(dag_id=dag_id, run_ids=run_ids, states=["queued", "running"])


def _has_ended(
    dag_id: str, run_id: str, task_id: str, map_index: int, states: list[str] = _ENDED_TASK_STATES
) -> bool:
    task = {"dag_id": dag_id, "run_ids": [run_id], "task_ids": [task_id], "map_index": map_index}
    return RuntimeTaskInstance.get_ti_count(**task, states=states) > 0  # type: ignore[arg-type]


@dataclass(eq=False, repr=False)
class _Trigger(BaseTrigger):
    """A trigger that Airflow stores as its class's path and its fields."""

    def __post_init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{type(self).__module__}.{type(self).__name__}", asdict(self)


@dataclass(eq=False, repr=False)
class EarlierRunsTrigger(_Trigger):
    """Fires when a campaign's earlier runs have ended, or when this one is cancelled.

    A new campaign waits for it too, since a triggerer's first query takes seconds of CPU, which must not fall
    within a trial.
    """

    dag_id: str
    run_id: str
    earlier_run_ids: list[str]

    async def run(self) -> AsyncIterator[TriggerEvent]:
        """Yields the event of a TrialEndTrigger whose host is up."""
        while await sync_to_async(self._must_wait)():
            await asyncio.sleep(CANCEL_POLL_S)
        yield TriggerEvent({"host_is_down": False})

    def _must_wait(self) -> bool:
        return (
            not was_run_marked(self.dag_id, self.run_id)
            and count_active(self.dag_id, self.earlier_run_ids) > 0
        )


@dataclass(eq=False, repr=False)
class TrialEndTrigger(_Trigger):
    """Fires when a trial's run has ended, its campaign is cancelled, or its host has long run nothing."""

    dag_id: str
    run_id: str
    down_after_s: float
    poll_s: float
    campaign_run: list[str]
    """The ids of the campaign's DAG and run."""

    async def run(self) -> AsyncIterator[TriggerEvent]:
        """Yields one event, which says whether the host is down."""
        yield TriggerEvent({"host_is_down": not await self._run_ends()})

    async def _run_ends(self) -> bool:
        count_runs = sync_to_async(RuntimeTaskInstance.get_dr_count)
        count_tasks = sync_to_async(RuntimeTaskInstance.get_ti_count)
        alive_s, polls = time.monotonic(), count()
        while not await count_runs(dag_id=self.dag_id, run_ids=[self.run_id], states=list(names.ENDED)):
            if next(polls) % _POLLS_PER_CANCEL_POLL == 0 and await sync_to_async(was_run_marked)(
                *self.campaign_run
            ):
                break
            quiet_s = time.monotonic() - alive_s
            if quiet_s > self.down_after_s / 4 and await count_tasks(self.dag_id, states=list(names.BUSY)):
                alive_s = time.monotonic()
            elif quiet_s > self.down_after_s:
                return False
            await asyncio.sleep(self.poll_s)
        return True


@dataclass(eq=False, repr=False)
class StepEndTrigger(_Trigger):
    """Copies a remote step's log to its task, and fires when the step ends. The step outlives it."""

    host: str
    entry: dict[str, Any]
    trial_id: str
    step: Step
    log_offset: int
    run_config: dict[str, Any] | None

    async def run(self) -> AsyncIterator[TriggerEvent]:
        """Yields one event, with the step's result or the reason why it can't be followed."""
        try:
            event = await self._follow(await self._backend())
        except (HostUnavailable, TrialNotRun) as error:
            event = {"unavailable": str(error), "code": getattr(error, "code", None)}
        yield TriggerEvent(event)

    async def on_kill(self) -> None:
        """Cancels the trial if its task was marked. Before Airflow 3.3, only the restore does that."""
        if await sync_to_async(was_marked)(self.task_instance):
            await asyncio.to_thread((await self._backend()).cancel, self.trial_id, TASK_WAS_MARKED)

    async def _backend(self) -> Backend:
        return await sync_to_async(backend_of)(Settings.from_env(), self.host, Host(**self.entry))

    async def _follow(self, backend: Backend) -> dict[str, Any]:
        loop, stop, is_host_told = asyncio.get_running_loop(), Event(), False
        in_task = copy_context()  # Its variables route a trigger's log to its task.

        def echo(text: str) -> None:
            loop.call_soon_threadsafe(self._log_lines, text, context=in_task)

        step_log = StepLog(echo, self.log_offset)

        def follow() -> Any:
            return backend.follow(self.trial_id, self.step, step_log, stop.is_set)

        # A thread of its own: the loop's few would all be taken by the first hosts of a fleet.
        thread = ThreadPoolExecutor(1)
        following = loop.run_in_executor(
            thread, retry_while_unreachable, follow, self.entry["down_after_s"], stop.is_set
        )
        try:
            while not following.done():
                if not is_host_told and await sync_to_async(is_cancelled)(self.run_config):
                    with suppress(HostUnavailable):  # It is told at the next turn.
                        await asyncio.to_thread(backend.cancel, self.trial_id, CAMPAIGN_WAS_CANCELLED)
                        is_host_told = True
                await asyncio.wait([following], timeout=CANCEL_POLL_S)
            return {"ending": following.result()._asdict(), "log_offset": step_log.offset}
        finally:
            stop.set()
            thread.shutdown(wait=False)

    def _log_lines(self, text: str) -> None:
        for line in text.splitlines():
            self.log.info("%s", line)


def error_of(event: Mapping[str, Any]) -> BenchfleetError:
    """Returns the error in a StepEndTrigger's event, where the wait ended before the step did."""
    code, message = event["code"], event["unavailable"]
    if code in INTERRUPTIONS | JOB_FAILURES:
        return Interrupted(code, message)
    return HostUnavailable(message) if code else TrialNotRun(message)
