"""Parsing 1,000 hosts and 20 suites, and campaigns of 200 and 2,000 trials with synthetic measurements.

The campaigns run the code of the plan, dispatch, validate and load tasks. A list stands in for Airflow's
queue, whose cost per trial dead_time.py measures.
"""

import json
import os
import shutil
import tempfile
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from benchfleet.campaign import finish, planning
from benchfleet.campaign.dispatch import advance
from benchfleet.campaign.storage import read_validated, write_validated
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.outcome import HostProgress
from benchfleet.schema.raw_format import reference
from benchfleet.settings import SHIPPED, Settings
from benchfleet.store.raw import Store
from benchfleet.suite.campaign import Campaign

HOSTS, SUITES = 1000, 20


@contextmanager
def timed(seconds, name):
    start_s = time.perf_counter()
    yield
    seconds[name] = time.perf_counter() - start_s


def write_suite(include, name, **keys):
    job = {
        "command": ["train", "{size}", "{precision}"],
        "matrix": {"size": [16, 32], "precision": ["a", "b"]},
    }
    jobs = [job | {"name": f"model-{number}"} for number in range(5)]
    (path := include / f"suites/{name}.yaml").write_text(json.dumps({"name": name, "jobs": jobs} | keys))
    return path


def parse(project):
    from airflow.dag_processing.dagbag import DagBag
    from airflow.serialization.serialized_objects import LazyDeserializedDAG

    hosts = {f"host-{number}": {"labels": ["gpu"], "allow": ["drop_caches"]} for number in range(HOSTS)}
    (project / "include/fleet.yaml").write_text(json.dumps({"hosts": hosts}))
    for number in range(SUITES):
        write_suite(project / "include", f"suite-{number}", hosts=["gpu"], schedule="0 2 * * *")
    (project / "dags").mkdir()
    dag_file, seconds = shutil.copy(SHIPPED / "dags/benchfleet_suites.py", project / "dags"), {}
    with timed(seconds, "parsed"):
        dags = DagBag(dag_file).dags.values()
    with timed(seconds, "serialised"):
        for dag in dags:
            LazyDeserializedDAG.from_dag(dag)
    assert len(dags) == HOSTS + 1 + SUITES and not any("broken" in dag.tags for dag in dags)
    print(
        f"{HOSTS} hosts, {SUITES} suites:", ", ".join(f"{name} in {s:.2f} s" for name, s in seconds.items())
    )


class SyntheticHost:
    def __init__(self, store):
        self.store, self.refs = store, {}

    def add(self, trial):
        pass

    def has_ended(self, trial):
        return trial.id in self.refs

    def summary(self, trial):
        return self.refs[trial.id].summary

    def run(self, trial):
        measurement = trial.unmeasured("succeeded", None)
        measurement.started_at, measurement.duration_s = datetime.now(UTC), 100 + trial.position % 7 / 10
        measurement.explain_nulls("Synthetic.")
        self.store.write_measurement(measurement)
        self.refs[trial.id] = reference(measurement)


def campaign_of(project, trials):
    settings = Settings(project / f"home-{trials}", project / "include")
    store, seconds, now = Store.of(settings), {}, datetime.now(UTC)
    path = write_suite(settings.include, f"campaign-{trials}", repetitions=trials // 20)
    with timed(seconds, "planned"):
        xcom = planning.plan(settings, path, {}, "run", now, "manual").model_dump(mode="json")
    host, progress = SyntheticHost(store), HostProgress()
    with timed(seconds, "queued"):
        while progress.waiting_for or not progress.next_position:
            campaign = Campaign.model_validate(xcom)  # As each wake of the dispatch does.
            if progress.waiting_for:
                host.run(campaign.trial("local", progress.waiting_for[0]))
            advance(campaign, "local", progress, host, now)
    with timed(seconds, "validated"):
        measurements = finish.gather_all(
            store, campaign, {"local": progress}, lambda trial: host.refs[trial.id]
        )
        ingest = Ingest(settings)
        ingest.derive(gathered := Batch.of_campaign(campaign.id, measurements))
        ingest.validate(gathered)
        batch = write_validated(
            store, measurements, [finish.closing_outcome(store, campaign, {}, measurements, now)]
        )
    with timed(seconds, "loaded"):
        assert ingest.load(read_validated(store, batch), batch.outcomes) == trials
    return f"{trials} trials in {sum(seconds.values()):.1f} s: " + ", ".join(
        f"{k} {s:.2f}" for k, s in seconds.items()
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["AIRFLOW_HOME"] = scratch
        folder = Path(scratch, "project")
        (folder / "include/suites").mkdir(parents=True)
        parse(folder)
        campaign_of(folder, 20)  # Imports are not counted.
        print(campaign_of(folder, 200), campaign_of(folder, 2000), sep="\n")
