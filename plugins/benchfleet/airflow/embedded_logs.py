"""The embedded API server's logging. Every task's log is on its own disk, and no log server runs."""

from copy import deepcopy
from typing import Any

from airflow.config_templates.airflow_local_settings import DEFAULT_LOGGING_CONFIG
from airflow.utils.log.file_task_handler import FileTaskHandler


class LocalTaskHandler(FileTaskHandler):
    """Reads a task's log from the disk alone."""

    def _read_from_logs_server(self, *_: Any, **__: Any) -> tuple[list[str], list[Any]]:
        """Airflow asks for a running task's log even when it has the file, and no setting stops that."""
        return [], []


CONFIG = deepcopy(DEFAULT_LOGGING_CONFIG)
CONFIG["handlers"]["task"]["class"] = f"{__name__}.{LocalTaskHandler.__name__}"
