"""One real embedded Airflow for all the tests that ask for it."""

import shutil

import pytest

from benchfleet.airflow import names
from benchfleet.airflow.client import CampaignRun
from benchfleet.airflow.embedded import EmbeddedAirflow
from benchfleet.settings import Settings
from tests.release.frozen_files import PROJECT as RELEASED_PROJECT
from tests.scheduler.project import Project, rows, wait_for

SECRET = "hunter2-hunter2"
ALERTING_DAGS = """
from pathlib import Path

from airflow.sdk import DAG, BaseNotifier, task

from benchfleet.airflow.factory import make_dags
from benchfleet.airflow.operators import RESULTS

FOLDER = Path(__file__).parents[1]


class FileNotifier(BaseNotifier):
    template_fields = ("text",)

    def __init__(self, text):
        super().__init__()
        self.text = text

    def notify(self, context):
        with (FOLDER / "alerts").open("a") as file:
            file.write(self.text + "\\n")


globals().update({dag.dag_id: dag for dag in make_dags(__file__, [FileNotifier("{{ benchfleet_message }}")])})

with DAG("on_results", schedule=[RESULTS], is_paused_upon_creation=True):

    @task
    def note(triggering_asset_events=None):
        (FOLDER / "loaded").write_text(str([event.extra for event in triggering_asset_events[RESULTS]]))

    note()
"""


class Embedded:
    def __init__(self, folder, warehouse_url=None, kind=EmbeddedAirflow):
        self.project = project = Project(folder)
        self.settings = Settings(folder / "home", project.include, warehouse_url=warehouse_url)
        (project.dags / "benchfleet_suites.py").write_text(ALERTING_DAGS)
        shutil.copy(RELEASED_PROJECT / "dags/benchfleet_example.py", project.dags)
        (project.include / "suites/broken.yaml").write_text("name: broken\nrepetitons: 3\njobs: []\n")
        project.write_suite("quick")
        project.write_suite("long", project.job("long", matrix={"n": [1, 2]}), repetitions=3, load_every_s=6)
        project.write_suite(
            "form",
            project.job(
                "form", "ok", "{text}", "{size}", env={"API_TOKEN": SECRET, "PLAIN": f"{SECRET}-too"}
            ),
            project.job("form", "crash", env={"API_TOKEN": SECRET}),
            project.job("form", "hang"),
            variables={"text": "plain", "size": {"default": 1, "choices": [1, 2]}},
        )
        numbers = project.job("numbers", "ok", "{rate}", "{decay}", "{count}")
        project.write_suite("numbers", numbers, variables={"rate": 0.1, "decay": 0.5, "count": 2**53 + 1})
        env = project.env | {"AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600"}
        env["AIRFLOW__API__AUTO_REFRESH_INTERVAL"] = "60"  # Or an open page of Airflow's keeps a core busy.
        self.airflow = kind(
            self.settings.home / "airflow", self.settings, env=env, users={"viewer": "viewer"}
        )

    def start(self):
        self.airflow.start()
        self.api, self.url = self.airflow.api, self.airflow.url
        for dag_id in (names.campaign_dag_id("quick"), names.trial_dag_id("local"), "benchfleet_example"):
            wait_for(lambda dag_id=dag_id: self.api.get(f"dags/{dag_id}"), dag_id)

    def rows(self, query):
        return rows(self.settings, query)

    def trigger(self, suite, **config):
        return CampaignRun.trigger(self.api, suite, config)

    def clear_failed_tasks(self, run):
        self.api.request("POST", f"{run.path}/clear", json={"dry_run": False, "only_failed": True})

    def end_of(self, run):
        return wait_for(lambda: (state := run.state()) in names.ENDED and state, f"the end of {run.dag_id}")


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    started = Embedded(tmp_path_factory.mktemp("project"))
    try:
        started.start()
        yield started
    finally:
        started.airflow.stop()
