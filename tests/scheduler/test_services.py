import subprocess
import sys

import psutil
import pytest

from benchfleet.airflow.embedded import Services
from benchfleet.errors import BenchfleetError
from benchfleet.trial.launch.process import is_alive
from tests.scheduler.project import wait_for

CRASHING_SCHEDULER = """
import subprocess
print(subprocess.Popen(["/bin/sleep", "60"], env={}).pid)
"""
"""Its worker shows no environment, as Airflow's don't to a user who isn't root."""


def test_a_crashed_scheduler_is_named_and_its_workers_are_ended(tmp_path):
    (tmp_path / "airflow.py").write_text(CRASHING_SCHEDULER)
    services = Services(tmp_path)
    with subprocess.Popen(
        [sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE
    ) as bystander:
        services.start("scheduler", [], {"PYTHONPATH": str(tmp_path)}, "airflow")
        with pytest.raises(BenchfleetError, match="scheduler has stopped"):
            wait_for(services.check, "the crash", timeout_s=30)
        worker = psutil.Process(int((tmp_path / "scheduler.log").read_text()))
        assert is_alive(worker)

        services.end()

        assert not is_alive(worker)
        assert bystander.poll() is None
