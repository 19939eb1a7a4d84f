from unittest.mock import Mock

from airflow.utils.log import file_task_handler
from airflow.utils.state import TaskInstanceState

from benchfleet.airflow.embedded_logs import LocalTaskHandler


def test_a_running_tasks_log_is_read_without_asking_a_log_server(tmp_path, monkeypatch):
    monkeypatch.setattr(file_task_handler, "_fetch_logs_from_service", fetch := Mock())
    (tmp_path / "task.log").write_text('{"event": "step 1"}\n')
    task = Mock(state=TaskInstanceState.DEFERRED, try_number=1, triggerer_job=None, hostname="localhost")
    for kind, requests in ((LocalTaskHandler, 0), (file_task_handler.FileTaskHandler, 1)):
        monkeypatch.setattr(handler := kind(str(tmp_path)), "_render_filename", lambda *_: "task.log")
        assert "step 1" in [message.event for message in handler.read(task)[0]]
        assert fetch.call_count == requests
