"""A campaign on two Celery hosts under seeded random faults, resumed until whole. From the checkout:

python -m benchmarks.soak [REPETITIONS] [SEED]
"""

import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from benchfleet.airflow import names
from benchfleet.airflow.client import CampaignRun
from tests.fleet.harness import HOSTS, Fleet
from tests.servers.postgres import Postgres
from tests.servers.redis import Redis
from tests.servers.s3 import S3


def kill(fleet, service):
    fleet.celery.kill(service)
    fleet.celery.start(service)


def outage(server):
    server.stop()
    time.sleep(8)
    server.start()


def mark_failed(fleet, host):
    for run in fleet.api.get(f"dags/{names.trial_dag_id(host)}/dagRuns", state="running")["dag_runs"]:
        fleet.api.request("PATCH", fleet.trial_path(host, run["dag_run_id"]), json={"state": "failed"})


FAULTS = {
    "worker killed": kill,
    "scheduler killed": lambda fleet, _: kill(fleet, "scheduler"),
    "triggerer killed": lambda fleet, _: kill(fleet, "triggerer"),
    "store down": lambda fleet, _: outage(fleet.s3),
    "warehouse down": lambda fleet, _: outage(fleet.warehouse),
    "run marked failed": mark_failed,
}


def soak(fleet, repetitions, chance):
    start_s, faults = time.monotonic(), Counter()
    run = fleet.start("soak", repetitions=repetitions, load_every_s=60)
    fleet.started("soak", 1)
    turns = []
    while run.ended_trials() < len(HOSTS) * (repetitions - 1) and run.state() not in names.ENDED:
        time.sleep(chance.uniform(2, 12))
        turns = turns or chance.sample(sorted(FAULTS), len(FAULTS))
        faults[fault := turns.pop()] += 1
        FAULTS[fault](fleet, chance.choice(HOSTS))
    fleet.end_of(run)
    first = fleet.trials("soak")
    fleet.assert_hosts_are_clean("soak")
    finished = {trial["trial_id"]: trial["started_at"] for trial in first if trial["status"] == "succeeded"}
    unsaved = {entry["trial"] for entry in fleet.project.diary("soak", "end")} - finished.keys()
    fleet.end_of(CampaignRun.trigger(fleet.api, "soak", {"resume": run.campaign().id}))
    last = fleet.trials("soak")
    fleet.assert_hosts_are_clean("soak")
    repeated = [t for t in last if finished.get(t["trial_id"], t["started_at"]) != t["started_at"]]
    print(f"{faults.total()} faults in {time.monotonic() - start_s:.0f} s: {dict(faults)}")
    print(f"Of {len(HOSTS) * repetitions} trials: {dict(Counter(trial['status'] for trial in first))}")
    print(f"Jobs that ended without a successful row: {len(unsaved)}")
    print(*(f"  {t['trial_id']}: {t['status_reason']}" for t in first if t["trial_id"] in unsaved), sep="\n")
    print(f"After resuming: {dict(Counter(trial['verdict'] for trial in last))}; repeated: {len(repeated)}")


def main(repetitions=50, seed=0):
    with ExitStack() as stack:

        def folder():
            return Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="bf-", ignore_cleanup_errors=True))
            )

        redis = stack.enter_context(Redis(folder()))
        postgres, warehouse = (stack.enter_context(Postgres(folder())) for _ in range(2))
        fleet = Fleet(folder(), postgres, redis.url, stack.enter_context(S3(folder())), warehouse)
        stack.enter_context(fleet.celery)
        fleet.connect()
        soak(fleet, repetitions, random.Random(seed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
