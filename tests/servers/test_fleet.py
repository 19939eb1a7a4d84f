import pytest

from tests.servers.fleet import CeleryFleet

DAG = """
import os
from datetime import timedelta

from airflow.providers.standard.sensors.time_delta import TimeDeltaSensor
from airflow.sdk import DAG, task


def where():
    return os.environ["BENCHFLEET_HOME"]


with DAG("everywhere"):
    hosts = [task(where, task_id=host, queue=f"benchfleet.{host}")() for host in "ab"]
    wait = TimeDeltaSensor(task_id="wait", delta=timedelta(seconds=10), deferrable=True)
    wait >> hosts >> task(where, task_id="local")()
"""


@pytest.mark.slow
def test_each_queue_has_its_worker_even_after_faults(tmp_path, postgres, redis_url):
    (dags := tmp_path / "dags").mkdir()
    (dags / "everywhere.py").write_text(DAG)
    with CeleryFleet(tmp_path / "fleet", postgres, redis_url, dags, hosts=["a", "b"]) as fleet:
        fleet.kill("a")
        run_id = fleet.trigger("everywhere")
        fleet.restart("scheduler")
        fleet.restart("a")
        assert fleet.wait_for_run("everywhere", run_id) == "success"
        for host in ("a", "b", "local"):
            xcom = f"/dags/everywhere/dagRuns/{run_id}/taskInstances/{host}/xcomEntries/return_value"
            assert fleet.api.get(xcom).json()["value"] == str(fleet.home(host))
