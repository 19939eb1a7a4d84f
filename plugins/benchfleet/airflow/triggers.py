"""Waiting in the triggerer for a step on a remote host."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from threading import Event
from typing import Any

from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance
from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from benchfleet.airflow import names
from benchfleet.airflow.connections import backend_of
from benchfleet.backends.base import INTERRUPTIONS, Backend, HostUnavailable, Interrupted, StepLog
from benchfleet.backends.driver import retry_while_unreachable
from benchfleet.errors import BenchfleetError, TrialNotRun
from benchfleet.settings import Settings
from benchfleet.suite.fleet import Host
from benchfleet.trial.mailbox import Step

CANCEL_POLL_S = 3
CANCELLED = "The campaign was cancelled."
MARKED = "The trial's task was marked as failed or successful."
_ENDED_TASK = ["success", "failed", "skipped"]


def is_cancelled(order: Mapping[str, Any] | None) -> bool:
    """Whether the dispatch that queued a trial has ended. `order` is the config of the trial's run."""
    return bool(order and _has_ended(order["dag_id"], order["run_id"], names.DISPATCH, order["map_index"]))


def was_marked(ti: Any) -> bool:
    """A task is also killed when it is cleared, or has lost Airflow. It then comes back for its step."""
    return _has_ended(ti.dag_id, ti.run_id, ti.task_id, ti.map_index)


def _has_ended(dag_id: str, run_id: str, task_id: str, map_index: int) -> bool:
    task = {"dag_id": dag_id, "run_ids": [run_id], "task_ids": [task_id], "map_index": map_index}
    return RuntimeTaskInstance.get_ti_count(**task, states=_ENDED_TASK) > 0  # type: ignore[arg-type]


def error_of(event: Mapping[str, Any]) -> BenchfleetError:
    """What ended the trigger's wait, if it was not the step's end."""
    code, message = event.get("code", HostUnavailable.code), event["unavailable"]
    if code in INTERRUPTIONS:
        return Interrupted(code, message)
    return HostUnavailable(message) if code else TrialNotRun(message)


class StepEndTrigger(BaseTrigger):
    """Passes the step's log on, and fires with its ending. Stopping the trigger doesn't stop the step."""

    def __init__(
        self,
        host: str,
        entry: dict[str, Any],
        trial_id: str,
        step: Step,
        log_offset: int,
        order: dict[str, Any] | None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.host, self.entry, self.trial_id = host, entry, trial_id
        self.step, self.log_offset, self.order = step, log_offset, order

    def serialize(self) -> tuple[str, dict[str, Any]]:
        kept = ("host", "entry", "trial_id", "step", "log_offset", "order")
        return f"{type(self).__module__}.{type(self).__name__}", {name: getattr(self, name) for name in kept}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            event = await self._follow(await self._backend())
        except (HostUnavailable, TrialNotRun) as error:
            event = {"unavailable": str(error), "code": getattr(error, "code", None)}
        yield TriggerEvent(event)

    async def on_kill(self) -> None:
        """From Airflow 3.3. Before that, the trial's restore ends the step."""
        if await sync_to_async(was_marked)(self.task_instance):
            await asyncio.to_thread((await self._backend()).cancel, self.trial_id, MARKED)

    async def _backend(self) -> Backend:
        return await sync_to_async(backend_of)(Settings.from_env(), self.host, Host(**self.entry))

    async def _follow(self, backend: Backend) -> dict[str, Any]:
        loop, stop, is_told = asyncio.get_running_loop(), Event(), False
        in_task = copy_context()  # What routes a trigger's log to its task.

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
                if not is_told and await sync_to_async(is_cancelled)(self.order):
                    with suppress(HostUnavailable):  # It is told at the next turn.
                        await asyncio.to_thread(backend.cancel, self.trial_id, CANCELLED)
                        is_told = True
                await asyncio.wait([following], timeout=CANCEL_POLL_S)
            return {"ending": following.result()._asdict(), "log_offset": step_log.offset}
        finally:
            stop.set()
            thread.shutdown(wait=False)

    def _log_lines(self, text: str) -> None:
        for line in text.splitlines():
            self.log.info("%s", line)
