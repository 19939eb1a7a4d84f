"""The command as users install and run it, each time with an embedded Airflow of its own."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

from benchfleet.settings import SHIPPED, Settings
from tests.scheduler.project import Project, rows, wait_for

pytestmark = pytest.mark.heavy
NOTIFIERS = """
from pathlib import Path

from airflow.sdk import BaseNotifier

FOLDER = Path(__file__).parents[1]


class Unreachable(BaseNotifier):
    def notify(self, context):
        raise ConnectionError


class ToFile(BaseNotifier):
    def notify(self, context):
        (FOLDER / "alerts").write_text(context["benchfleet_message"])
"""
DAGS = """
from datetime import datetime

from airflow.sdk import DAG, task
from our_notifiers import FOLDER, ToFile, Unreachable

from benchfleet.airflow.factory import make_dags

globals().update({dag.dag_id: dag for dag in make_dags(__file__, [Unreachable(), ToFile()])})

with DAG("other", schedule="@once", start_date=datetime(2020, 1, 1), is_paused_upon_creation=False):

    @task
    def touch():
        (FOLDER / "other-dag-ran").touch()

    touch()
"""


def install(folder, requirement):
    """A new environment with this one's dependencies, and benchfleet only from the requirement."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for installed in Path(sysconfig.get_path("purelib")).iterdir():
        if "benchfleet" not in installed.name and installed.name != "__pycache__":
            (packages / installed.name).symlink_to(installed)
    pip = [
        folder / "bin/python",
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    ]
    subprocess.run([*pip, requirement], check=True)
    assert (packages / "benchfleet/shipped/include/expectations").is_dir()
    return folder / "bin"


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path / "project")
    made.settings = Settings(tmp_path / "home", made.include)
    made.env |= {
        **os.environ,
        "BENCHFLEET_HOME": str(made.settings.home),
        "AIRFLOW_HOME": str(tmp_path / "airflow"),
    }
    made.env.pop("PYTHONPATH", None)
    return made


def left_running(project):
    found = []
    for process in psutil.process_iter(["environ", "cmdline"]):
        if (process.info["environ"] or {}).get("BENCHFLEET_HOME") == str(project.settings.home):
            found.append(process.info["cmdline"])
    return found


def test_a_wheel_runs_a_campaign_tells_notifiers_and_is_listed_once_by_airflow(tmp_path, project):
    subprocess.run(
        [sys.executable, "-m", "build", "-wn", "-o", tmp_path, SHIPPED], check=True, capture_output=True
    )
    bin_folder = install(tmp_path / "env", next(tmp_path.glob("*.whl")))
    (project.dags / "our_notifiers.py").write_text(NOTIFIERS)
    (project.dags / "benchfleet_suites.py").write_text(DAGS)
    jobs = project.job("wheel"), project.job("wheel", "crash")
    suite = project.write_suite("wheel", *jobs, min_usable_pct=100).rename(tmp_path / "wheel.yaml")
    options = {"env": project.env, "cwd": project.folder, "capture_output": True, "text": True}

    done = subprocess.run([bin_folder / "benchfleet", "run", suite, "--format", "json"], **options)
    assert done.returncode == 1, done.stderr
    verdicts = sorted((row["verdict"], row["trials"]) for row in json.loads(done.stdout))
    assert verdicts == [("rejected", 1), ("trusted", 1)]
    assert "Only 1 of 2 trials are usable" in done.stderr
    assert "Unreachable raised ConnectionError" in done.stderr
    assert "Only 1 of 2 trials are usable" in (project.folder / "alerts").read_text()
    assert not (project.folder / "other-dag-ran").exists()
    assert left_running(project) == []

    # As in a checkout that is Airflow's home: the package also lies in the plugins folder.
    options["env"] = project.env | {"AIRFLOW__CORE__PLUGINS_FOLDER": str(SHIPPED / "plugins")}
    options["env"]["AIRFLOW__CORE__LOAD_EXAMPLES"] = "False"
    script = "from airflow import plugins_manager as p\n"
    script += "print([i['name'] for i in p.get_plugin_info()].count('benchfleet'), p.get_import_errors())"
    listed = subprocess.run([bin_folder / "python", "-c", script], **options)
    assert listed.stdout.splitlines()[-1] == "1 {}", listed.stderr


def test_from_a_git_url_ctrl_c_stops_everything_and_keeps_finished_trials(tmp_path, project):
    bin_folder = install(tmp_path / "env", f"git+{SHIPPED.as_uri()}")
    by_repetition = ["sh", "-c", 'test "$1" = 1 || set -- 2 deaf; exec "$0" "$JOB" "$DIARY" "${2:-ok}"']
    env = {"JOB": project.job("stopped")["command"][1], "DIARY": str(project.diary_file("stopped"))}
    job = {"name": "job", "command": [*by_repetition, "{python}", "{repetition}"], "env": env, "gpus": 0}
    project.write_suite("stopped", job, repetitions=4)
    command = [bin_folder / "benchfleet", "run", "stopped"]
    with subprocess.Popen(
        command, env=project.env, cwd=project.folder, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            wait_for(
                lambda: len(project.diary("stopped", "start")) == 2 or run.poll() is not None, "two trials"
            )
        finally:
            run.send_signal(signal.SIGINT)
        said = run.communicate(timeout=300)[1]

    assert run.returncode == 130, said
    assert "--resume stopped-" in said
    assert left_running(project) == project.survivors("stopped") == []
    trials = rows(project.settings, "SELECT status, status_reason FROM results ORDER BY repetition")
    assert [trial["status"] for trial in trials] == ["succeeded", "cancelled", "cancelled", "cancelled"]
    assert all(trial["status_reason"] for trial in trials[1:])
    assert not (project.settings.home / "host/lease.json").exists()
