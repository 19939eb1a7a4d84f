"""What keeps a long campaign's dispatch from running out of tries."""

from types import SimpleNamespace

import pytest
from airflow.executors.workloads import ExecuteTask
from airflow.models.taskinstancekey import TaskInstanceKey
from airflow.sdk.exceptions import AirflowFailException
from airflow.utils.state import TaskInstanceState

from benchfleet.airflow import campaign_operators
from benchfleet.airflow.embedded_executor import EmbeddedExecutor


def test_the_executor_has_a_task_that_was_queued_again_before_its_last_process_exited():
    executor, task = EmbeddedExecutor(), SimpleNamespace(key=TaskInstanceKey("dag", "dispatch", "run", 1, 0))
    for _ in range(2):
        executor.queue_workload(ExecuteTask.model_construct(ti=task), session=None)
        executor.queued_tasks.clear()  # A worker has taken it.
    has_it = []
    for state in (TaskInstanceState.SUCCESS, TaskInstanceState.RUNNING, TaskInstanceState.FAILED):
        executor.change_state(task.key, state)
        has_it.append(executor.has_task(task))
    assert has_it == [True, True, False]


def test_a_dispatch_gives_up_only_after_errors_in_a_row(monkeypatch):
    monkeypatch.setattr(campaign_operators, "_TURN_PAUSE_S", 0)
    dispatch, errors, positions = (
        campaign_operators.DispatchOperator(task_id="dispatch", lane="local"),
        [],
        set(),
    )

    def take_turn(_context, _event, progress):
        positions.add(progress.next_position)
        progress.next_position += 1
        if errors:
            raise errors.pop()

    monkeypatch.setattr(dispatch, "_take_turn", take_turn)
    for _ in range(3):
        errors += [OSError("no store")] * 5
        dispatch.execute({}, {"host_is_down": False}, {"next_position": 4})
    errors += [OSError("no store")] * 6
    with pytest.raises(AirflowFailException, match="no store"):
        dispatch.execute({}, {"host_is_down": False}, {"next_position": 4})
    assert positions == {4}
