"""Campaigns from an embedded Airflow on two SSH hosts and on its own machine."""

import json
import time

import pytest

from benchfleet.airflow import names
from benchfleet.airflow.client import CampaignRun, run_path
from benchfleet.airflow.embedded import EmbeddedAirflow
from benchfleet.settings import Settings
from tests.backends.site import processes_of
from tests.fakes.host_tree import governors_of
from tests.scheduler.project import Project, rows, wait_for
from tests.servers.process import free_port
from tests.servers.sshd import GOVERNORS

OUTAGE_S = 120
# Its arguments are a folder that every host can write to, and the suite's name.
JOB = """
import json, os, pathlib, platform, sys, time
trial, place = os.environ["BENCHFLEET_TRIAL_ID"], pathlib.Path(sys.argv[1], sys.argv[2])
with open(place / "diary", "a") as diary:
    print(trial, file=diary)
print("running on", platform.node(), "with", os.environ["API_TOKEN"])
print(json.dumps({"phase": "train"}))
time.sleep(1.1)
while not any((place / gate).exists() for gate in ("go", trial)):
    time.sleep(0.2)
print(json.dumps({"samples": 100}))
"""


class Laptop:
    def __init__(self, folder, home, hosts):
        self.project, self.hosts, self.shared = Project(folder), hosts, hosts[0].shared
        self.settings = Settings(home, self.project.include)
        (self.project.dags / "benchfleet_example.py").unlink()
        (self.project.include / "suites/train.py").write_text(JOB)
        entries = {host.name: host.entry | {"allow": ["cpu_governor"]} for host in hosts}
        entries["no-python"] = hosts[1].entry | {"python": "python2000"}
        entries["absent"] = {
            "ssh": {"target": "127.0.0.1", "options": ["-F", "none", "-p", str(free_port())]},
            "down_after_s": 60,  # Its second trial waits that long.
        }
        (self.project.include / "fleet.yaml").write_text(json.dumps({"hosts": entries}))
        tuned = {"tuning": {"cpu_governor": "performance"}}
        self._suite("both", hosts=list(entries), repetitions=2, min_usable_pct=50, **tuned)
        self._suite("outage", hosts=["local", "h1", "h2"])
        self._suite("dropped", hosts=["h1"])
        self._suite("cancelled", hosts=["h1"], **tuned)
        env = self.project.env | {"AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600"}
        self.airflow = EmbeddedAirflow(folder / "airflow", self.settings, env=env)

    def _suite(self, name, **keys):
        (self.shared / name).mkdir()
        (self.shared / name / "diary").touch()
        (self.shared / name / "diary").chmod(0o666)
        command = ["{python}", "train.py", str(self.shared), name]
        job = {"name": "train", "command": command, "gpus": 0, "env": {"API_TOKEN": "hunter2-hunter2"}}
        self.project.write_suite(name, job, **keys)

    def trigger(self, suite):
        wait_for(lambda: self.airflow.api.get(f"dags/{names.campaign_dag_id(suite)}"), "the DAGs")
        return CampaignRun.trigger(self.airflow.api, suite, {})

    def started(self, suite):
        return (self.shared / suite / "diary").read_text().split()

    def measuring(self, suite, count=1):
        return sorted(wait_for(lambda: len(found := self.started(suite)) >= count and found, "the jobs"))

    def open_gate(self, suite, gate="go"):
        (self.shared / suite / gate).touch()

    def task(self, host, trial_id, suffix=""):
        return self.airflow.api.get(
            f"{run_path(names.trial_dag_id(host), trial_id)}/taskInstances/measure{suffix}"
        )

    def trials_at_the_end(self, run):
        wait_for(lambda: run.state() in names.ENDED, "the campaign's end", 600)
        query = f"SELECT * FROM results WHERE campaign_id = '{run.campaign().id}' ORDER BY host, repetition"
        return rows(self.settings, query)


@pytest.fixture(scope="module")
def laptop(tmp_path_factory, control_home, ssh_hosts):
    made = Laptop(tmp_path_factory.mktemp("laptop"), control_home, ssh_hosts)
    try:
        made.airflow.start()
        yield made
    finally:
        made.open_gate("outage")  # The only job that doesn't end with its SSH host.
        made.airflow.stop()


def whole(trials):
    return [(trial["host"], trial["verdict"], trial["samples"], trial["status_reason"]) for trial in trials]


def test_a_campaign_runs_on_two_hosts_while_two_others_cannot(laptop):
    run = laptop.trigger("both")
    on_h1, _ = laptop.measuring("both", 2)
    wait_for(lambda: laptop.task("h1", on_h1)["state"] == "deferred", "the task to give up its slot")
    logs = laptop.airflow.folder / "logs"
    wait_for(
        lambda: any(
            "running on h1 with ***" in log.read_text() for log in logs.glob(f"**/*{on_h1}/**/*.log")
        ),
        "the live log",
        60,
    )
    laptop.open_gate("both")
    trials = laptop.trials_at_the_end(run)

    assert whole(trials[2:6]) == [(host, "trusted", 100, None) for host in ("h1", "h1", "h2", "h2")]
    assert (trials[2]["python_version"][:4], trials[4]["hostname"], run.state()) == ("3.9.", "h2", "success")
    assert all("can't be reached" in trial["status_reason"] for trial in trials[:2])
    assert all("Install Python 3.9" in trial["status_reason"] for trial in trials[6:])
    ref = CampaignRun(laptop.airflow.api, names.trial_dag_id("h1"), on_h1).xcom(names.MEASURE, "measurement")
    assert ref["summary"]["duration_s"] == trials[2]["duration_s"]
    assert [governors_of(host.root) for host in laptop.hosts] == [GOVERNORS] * 2
    homes = (laptop.airflow.folder, laptop.settings.home / "raw", *(host.home for host in laptop.hosts))
    files = (path for home in homes for path in home.rglob("*") if path.is_file())
    assert [path for path in files if b"hunter2-hunter2" in path.read_bytes()] == []


@pytest.mark.slow  # test_clusters.py restarts the triggerer, and tests/fleet/ the scheduler.
def test_jobs_outlive_two_minutes_without_airflow(laptop):
    run = laptop.trigger("outage")
    started = on_h1, _, _ = laptop.measuring("outage", 3)
    laptop.airflow.stop()
    laptop.open_gate("outage", on_h1)  # This one ends meanwhile, and the others afterwards.
    time.sleep(OUTAGE_S)
    laptop.airflow.start()
    wait_for(lambda: laptop.task("h1", on_h1)["state"] == "success", "the first trial")
    laptop.open_gate("outage")
    assert whole(laptop.trials_at_the_end(run)) == [(h, "trusted", 100, None) for h in ("h1", "h2", "local")]
    assert sorted(laptop.started("outage")) == started


@pytest.mark.slow  # test_ssh.py has a short outage, without Airflow.
def test_a_job_outlives_its_connection(laptop):
    run, link = laptop.trigger("dropped"), laptop.hosts[0].link
    [trial_id] = laptop.measuring("dropped")
    wait_for(
        lambda: laptop.hosts[0].processes(" serve") and laptop.task("h1", trial_id)["state"] == "deferred",
        "it",
    )
    link.cut()
    laptop.open_gate("dropped")
    time.sleep(OUTAGE_S)
    link.is_up = True
    assert whole(laptop.trials_at_the_end(run)) == [("h1", "trusted", 100, None)]
    assert laptop.started("dropped") == [trial_id]


def test_cancelling_a_campaign_ends_its_remote_job(laptop):
    run = laptop.trigger("cancelled")
    [trial_id] = laptop.measuring("cancelled")
    run.cancel()
    wait_for(lambda: not processes_of(trial_id), "the job's end")
    wait_for(lambda: rows(laptop.settings, f"SELECT 1 FROM results WHERE trial_id = '{trial_id}'"), "its row")
    [trial] = laptop.trials_at_the_end(run)
    assert (trial["status"], trial["status_reason"]) == ("cancelled", "The campaign was cancelled.")
    assert governors_of(laptop.hosts[0].root) == GOVERNORS
