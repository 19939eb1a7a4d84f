"""Three campaigns and an A/B under `benchfleet up`, triggered, cancelled and resumed at random moments.

The moments are seeded, and each service is killed once.
Keep the machine's cores busy meanwhile. From the checkout:

python -m benchmarks.soak_up [ACTIONS] [SEED]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from sqlite3 import connect
from statistics import median

import psutil

from benchfleet.airflow import names
from benchfleet.airflow.client import AirflowUnreachable, AlreadyExists, CampaignRun
from benchfleet.airflow.embedded import EmbeddedAirflow, has_dags
from benchfleet.campaign.storage import campaign_starts, read_campaign
from benchfleet.settings import Settings
from benchfleet.store.raw import Store
from benchfleet.suite.experiment import as_form
from benchfleet.trial.launch.process import is_alive
from tests.scheduler.project import Project, rows, wait_for

SUITES = {"short": {}, "slow-1": {}, "slow-2": {}, "ab": as_form(vary="side=a,b")}
SERVICES = ("api-server", "scheduler", "triggerer", "dag-processor")
ACTIONS = {"trigger": 1, "cancel": 2, "resume": 3}
MEAN_PAUSE_S = 4


class Soak:
    def __init__(self, folder):
        self.project = project = Project(folder)
        self.settings = Settings(folder / "home", project.include)
        self.airflow_folder, self.store = folder / "home/airflow", Store.of(self.settings)
        (project.dags / "benchfleet_example.py").unlink()
        for name in SUITES:
            job = project.job(name, "slow" if name.startswith("slow") else "ok", "{side}")
            project.write_suite(name, job, repetitions=3, variables={"side": "a"})
        # Airflow reads this as it is imported.
        os.environ |= project.env | {
            "AIRFLOW_HOME": str(folder / "unused"),
            "BENCHFLEET_HOME": str(folder / "home"),
        }
        self.done, self.cancelled_s, self.last_seen_s, self.loads = Counter(), {}, {}, []
        self.most_live, self.is_over = 0, threading.Event()

    def sql(self, query, *values):
        with closing(connect(self.airflow_folder / "airflow.db", timeout=60)) as database:
            return database.execute(query, values).fetchall()

    def campaigns(self):
        return [read_campaign(self.store, campaign_id) for campaign_id in campaign_starts(self.store)]

    def state(self, campaign):
        """Returns what the campaign's page goes by."""
        import sqlalchemy as sa
        from sqlalchemy.orm import Session

        from benchfleet.airflow.campaign_state import campaign_state

        with Session(
            sa.create_engine(f"sqlite:///{self.airflow_folder}/airflow.db", poolclass=sa.NullPool)
        ) as session:
            return campaign_state(session, campaign)

    def live_runs(self, suite="%"):
        query = (
            "SELECT dag_id, run_id FROM task_instance WHERE task_id = ? AND state IS NULL AND dag_id LIKE ?"
        )
        return self.sql(query, names.NOT_CANCELLED, names.campaign_dag_id(suite))

    def act(self, action, suite, from_form):
        """Does what a user would, and returns what that came to. A suite has one campaign going at a time."""
        live, newest = (
            self.live_runs(suite),
            next((c for c in self.campaigns() if c.suite.name == suite), None),
        )
        if action == "cancel" and live:
            self.cancel(live[0])
            return "cancel"
        if not live and (action == "trigger" or not newest):
            CampaignRun.trigger(self.api, suite, SUITES[suite])
            return "trigger"
        if not newest:
            self.cancel(live[0])
            return "cancel"
        kind = "resume of a live campaign" if live else "resume"
        if from_form:
            CampaignRun.trigger(self.api, suite, {"resume": newest.id})
            return f"{kind} from the form"
        # The page of a live campaign has no Resume, but one that was opened before the last Resume has.
        run_id = f"resume__{newest.id}__1" if live else self.state(newest).resume_run_id
        with suppress(AlreadyExists):
            body = {"dag_run_id": run_id, "logical_date": None, "conf": {"resume": newest.id}}
            self.api.request("POST", f"dags/{names.campaign_dag_id(suite)}/dagRuns", json=body)
        return f"{kind} from the page"

    def cancel(self, run):
        asked_s = time.time()
        CampaignRun(self.api, *run).cancel()
        self.cancelled_s.setdefault(run, asked_s)

    def watch(self):
        """Notes when each job was last alive, the load, and how many runs of a campaign queue trials."""
        query = """SELECT dag_id, run_id
            FROM xcom JOIN task_instance USING (dag_id, run_id, task_id, map_index)
            WHERE key = 'progress' AND state NOT IN ('success', 'failed', 'skipped')"""
        while not self.is_over.wait(0.5):
            for suite in SUITES:
                self.last_seen_s |= dict.fromkeys(self.project.survivors(suite), time.time())
            self.loads.append(os.getloadavg()[0])
            if len(self.loads) % 4 == 0:
                queueing = {"/".join(run) for run in self.sql(query)}
                self.most_live = max([self.most_live, *(len(queueing & {*c.runs}) for c in self.campaigns())])

    def run(self, up, count, chance):
        self.api = wait_for(lambda: EmbeddedAirflow.running_in(self.airflow_folder), "Airflow")
        wait_for(lambda: has_dags(self.api, map(names.campaign_dag_id, SUITES)), "the DAGs")
        threading.Thread(target=self.watch, daemon=True).start()
        kills = dict(zip(chance.sample(range(count), len(SERVICES)), SERVICES, strict=True))
        for suite, config in SUITES.items():
            CampaignRun.trigger(self.api, suite, config)
        for number in range(count):
            time.sleep(chance.expovariate(1 / MEAN_PAUSE_S))
            if service := kills.get(number):
                alive = filter(is_alive, up.children())
                next(p for p in alive if service in " ".join(p.cmdline()).replace("_", "-")).kill()
            [action] = chance.choices(list(ACTIONS), list(ACTIONS.values()))
            # A Cancel has most to do when it meets a job, so it goes for a suite that has one.
            busy = [name for name in SUITES if action == "cancel" and self.project.survivors(name)]
            asked = action, [*busy, chance.choice(list(SUITES))][0], chance.random() < 0.3
            self.done[wait_for(lambda asked=asked: self.answered(self.act, *asked), "the API server")] += 1
        for run in self.live_runs():
            wait_for(lambda run=run: self.answered(lambda: self.cancel(run) or True), "the API server")
        active = "SELECT 1 FROM dag_run WHERE state IN ('queued', 'running')"
        wait_for(lambda: up.poll() is not None or not self.sql(active), "every run's end", timeout_s=1800)
        self.is_over.set()

    def answered(self, request, *arguments):
        with suppress(AirflowUnreachable):
            return request(*arguments)

    def cancel_delays_s(self, jobs):
        """Yields each Cancel's time until its dispatch and last job had ended, and if it met a job."""
        trial_runs = self.sql(
            "SELECT conf, start_date, end_date FROM dag_run WHERE dag_id = ?", names.trial_dag_id("local")
        )
        for (dag_id, run_id), asked_s in self.cancelled_s.items():
            spans = [
                (unix_s(start), unix_s(end))
                for conf, start, end in trial_runs
                if (json.loads(conf)["dag_id"], json.loads(conf)["run_id"]) == (dag_id, run_id)
            ]
            own = [job for job in jobs if any(start <= job["at"] <= end for start, end in spans)]
            job_s = max((self.last_seen_s.get(job["pid"], job["at"]) for job in own), default=0)
            query = (
                "SELECT end_date FROM task_instance WHERE dag_id = ? AND run_id = ? AND task_id = 'dispatch'"
            )
            dispatch_s = max(unix_s(end) for [end] in self.sql(query, dag_id, run_id))
            yield max(job_s, dispatch_s, asked_s) - asked_s, job_s > asked_s

    def report(self):
        diary = [entry for suite in SUITES for entry in self.project.diary(suite)]
        delays = sorted(self.cancel_delays_s([entry for entry in diary if entry["what"] == "start"]))
        delays_s = [delay_s for delay_s, _ in delays]
        print(f"Load average: median {median(self.loads):.1f}, at most {max(self.loads):.1f}")
        print(f"{self.done.total()} actions: {dict(self.done)}")
        print(
            f"{len(delays)} cancels took effect in a median of {median(delays_s):.1f} s, and at most "
            f"{delays_s[-1]:.1f} s; {sum(delay_s > 15 for delay_s in delays_s)} took over 15 s. "
            f"Those that met a job: {[round(delay_s, 1) for delay_s, met in delays if met]}"
        )
        print(f"Most runs of one campaign that queued trials at once: {self.most_live}")
        ends = Counter(entry["trial"] for entry in diary if entry["what"] == "end")
        loaded = rows(self.settings, "SELECT trial_id, status FROM results")
        succeeded = {row["trial_id"] for row in loaded if row["status"] == "succeeded"}
        planned = {t.id for c in self.campaigns() if not c.experiment for t in c.trials("local")}
        print(
            f"{len(self.campaigns())} campaigns, with the rows {dict(Counter(r['status'] for r in loaded))}"
        )
        print(f"Jobs that ran to their end: {ends.total()}; twice: {sum(n > 1 for n in ends.values())}")
        print(f"Of those, with no successful row: {sorted(ends.keys() - succeeded)}")
        print(f"Successful rows with no job: {len(succeeded - ends.keys())}")
        print(f"Planned trials with no row: {len(planned - {row['trial_id'] for row in loaded})}")
        logs = "".join(path.read_text(errors="replace") for path in self.airflow_folder.glob("*.log"))
        print(f"'database is locked' in the logs: {logs.count('database is locked')}")
        print(f"Requests that the API server failed: {logs.count('status_code=500')}")
        print(f"State mismatches: {dict(self.sql(MISMATCHES))}")


MISMATCHES = "SELECT task_id, COUNT(*) FROM log WHERE event = 'state mismatch' GROUP BY task_id"


def unix_s(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def main(count=100, seed=0):
    print("Its files are in", folder := Path(tempfile.mkdtemp(prefix="bf-")), flush=True)
    soak, began_s = Soak(folder), time.monotonic()
    command = [sys.executable, "-c", "from benchfleet.cli.main import main; main()", "up", "--port", "0"]
    up = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    try:
        soak.run(up, count, random.Random(seed))
        print(
            f"After {time.monotonic() - began_s:.0f} s, `up` {'runs' if up.poll() is None else 'has exited'}"
        )
    finally:
        up.terminate()
        up.wait()
    soak.report()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
