"""A real fleet: Celery workers as two hosts, on PostgreSQL, Redis and S3."""

import json
import os
import sys
from pathlib import Path

import fsspec
import sqlalchemy as sa

from benchfleet.airflow import names
from benchfleet.airflow.client import AirflowApi, CampaignRun, reparse_dags, run_path
from benchfleet.settings import Settings
from tests.fakes.host_tree import governors_of, host_tree
from tests.fakes.sudo import fake_sudo
from tests.scheduler.project import Project, rows, wait_for
from tests.servers.fleet import CeleryFleet

HOSTS = ("a", "b")
GOVERNORS = ["powersave", "schedutil"]
_QUICK_TO_NOTICE = {
    "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "25",
    "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT_DETECTION_INTERVAL": "2",
    "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.3",
    "AWS_MAX_ATTEMPTS": "1",
}


class Fleet:
    def __init__(self, folder, postgres, redis_url, s3, warehouse):
        self.project, self.s3, self.warehouse = Project(folder), s3, warehouse
        (self.project.dags / "benchfleet_example.py").unlink()
        self.roots = {host: host_tree(folder / f"root-{host}", GOVERNORS) for host in HOSTS}
        self.entries = {host: {"labels": ["gpu"], "allow": ["cpu_governor", "drop_caches"]} for host in HOSTS}
        self.entries |= {"down": {"down_after_s": 4}, "drained": {"drained": "new fans"}}
        self.settings = Settings(folder, self.project.include, warehouse_url=warehouse.new_database())
        self.store_url = f"{s3.url}/{folder.name}"
        self.write_fleet()
        env = {"BENCHFLEET_STORE": self.store_url, "BENCHFLEET_WAREHOUSE": self.settings.warehouse_url}
        env |= _QUICK_TO_NOTICE | s3.env | {"BENCHFLEET_INCLUDE": str(self.project.include)}
        host_env = {host: self._host_env(folder, host) for host in HOSTS}
        self.celery = CeleryFleet(
            folder / "fleet", postgres, redis_url, self.project.dags, HOSTS, env, host_env
        )
        # Tasks get the warehouse from a Connection, as on an Airflow that a user already has.
        connection = sa.make_url(self.settings.warehouse_url).set(drivername="postgres")
        self.celery.services["control"].popen_options["env"] |= {
            "BENCHFLEET_WAREHOUSE": "",
            "AIRFLOW_CONN_BENCHFLEET_WAREHOUSE": connection.render_as_string(hide_password=False),
        }

    def connect(self):
        self.api = AirflowApi(self.celery.url, token=self.celery.api.headers["Authorization"].split()[1])
        wait_for(lambda: self.api.get(f"dags/{names.trial_dag_id('a')}"), "the trial DAGs")

    def write_fleet(self):
        (self.project.include / "fleet.yaml").write_text(json.dumps({"hosts": self.entries}))

    def start(self, suite, *jobs, **keys):
        usual = {"hosts": ["gpu"], "tuning": {"cpu_governor": "performance"}, "min_usable_pct": 0}
        self.project.write_suite(suite, *jobs, **usual | keys)
        reparse_dags(self.api)
        wait_for(lambda: self.api.get(f"dags/{names.campaign_dag_id(suite)}"), f"the DAG of {suite}")
        return CampaignRun.trigger(self.api, suite, {})

    def started(self, suite, count):
        """Waits until this many jobs have started, and returns their diary entries."""
        return wait_for(lambda: len(found := self.project.diary(suite, "start")) >= count and found, "jobs")

    def end_of(self, run):
        return wait_for(
            lambda: (state := run.state()) in names.ENDED and state, f"the end of {run.dag_id}", 600
        )

    def task(self, run, task_id):
        return self.api.get(f"{run.path}/taskInstances/{task_id}")

    def tasks_given_up(self, host):
        """Returns how many tasks a host's worker has ended because it could not reach Airflow's API."""
        return self.celery.services[host].output_since_start().count("Too many failed heartbeats")

    def trials(self, suite):
        return rows(
            self.settings, f"SELECT * FROM results WHERE suite = '{suite}' ORDER BY host, repetition, job"
        )

    def findings(self, suite):
        return {
            row["code"] for row in rows(self.settings, f"SELECT code FROM findings WHERE suite = '{suite}'")
        }

    def trial_path(self, host, trial_id):
        return run_path(names.trial_dag_id(host), trial_id)

    def bucket(self):
        env = self.s3.env
        login = {"key": env["AWS_ACCESS_KEY_ID"], "secret": env["AWS_SECRET_ACCESS_KEY"]}
        return fsspec.filesystem(
            "s3", endpoint_url=env["AWS_ENDPOINT_URL"], use_listings_cache=False, **login
        )

    def assert_hosts_are_clean(self, suite):
        assert self.project.survivors(suite) == []
        for host in HOSTS:
            assert governors_of(self.roots[host]) == GOVERNORS
            assert not (self.celery.home(host) / "host/journal.json").exists()
            assert not (self.celery.home(host) / "host/lease.json").exists()

    def _host_env(self, folder, host):
        sudo = fake_sudo(folder / f"bin-{host}", self.roots[host])
        path = os.pathsep.join([str(sudo.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
        return {"BENCHFLEET_HOST_ROOT": str(self.roots[host]), "PATH": path}
