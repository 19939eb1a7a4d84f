"""The embedded scheduler's executor."""

from collections import Counter
from typing import Any

from airflow.executors.local_executor import LocalExecutor


class EmbeddedExecutor(LocalExecutor):
    """A LocalExecutor that knows which tasks it still has.

    A deferred task can be queued again before its earlier process has exited. The scheduler then asks the
    executor whether it has the task, and Airflow's own says no, which fails the task as a "state mismatch".
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._unfinished: Counter[Any] = Counter()

    def queue_workload(self, workload: Any, *args: Any, **kwargs: Any) -> None:
        """Queues a task or a callback."""
        super().queue_workload(workload, *args, **kwargs)
        if task := getattr(workload, "ti", None):
            self._unfinished[task.key] += 1

    def change_state(self, key: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        """Notes what a worker has reported."""
        super().change_state(key, state, *args, **kwargs)
        if state in ("success", "failed"):
            self._unfinished -= Counter([key])

    def has_task(self, task_instance: Any) -> bool:
        """Returns whether a process for this try of the task is queued or running."""
        return task_instance.key in self._unfinished
