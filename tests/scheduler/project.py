"""A project folder and the ways that tests look at what ran in it."""

import json
import shutil
import time
from pathlib import Path

import psutil

from benchfleet.results.migrate import open_warehouse
from benchfleet.settings import SHIPPED
from benchfleet.store.warehouse.query import run_sql
from benchfleet.trial.launch.process import is_alive

JOB = str(Path(__file__).with_name("job.py"))


class Project:
    def __init__(self, folder):
        self.folder, self.include, self.dags = folder, folder / "include", folder / "dags"
        (self.include / "suites").mkdir(parents=True)
        shutil.copytree(SHIPPED / "dags", self.dags, ignore=shutil.ignore_patterns("__pycache__"))
        # With no /proc under the host's root, a busy test machine can't make a trial suspect.
        (empty_root := folder / "empty-root").mkdir()
        self.env = {"BENCHFLEET_HOST_ROOT": str(empty_root)}

    def job(self, suite, behaviour="ok", *text, **keys):
        command = ["{python}", JOB, str(self.diary_file(suite)), behaviour, *text]
        return {"name": behaviour, "command": command, "gpus": 0} | keys

    def write_suite(self, name, *jobs, **keys):
        path = self.include / f"suites/{name}.yaml"
        path.write_text(json.dumps({"name": name, "repetitions": 1, "jobs": jobs or [self.job(name)]} | keys))
        return path

    def diary_file(self, suite):
        return self.folder / f"{suite}.diary"

    def diary(self, suite, what=None):
        path = self.diary_file(suite)
        entries = map(json.loads, path.read_text().splitlines()) if path.exists() else []
        return [entry for entry in entries if what in (None, entry["what"])]

    def open_gate(self, suite):
        Path(f"{self.diary_file(suite)}.go").touch()

    def survivors(self, suite):
        pids = {entry.get("daemon", entry["pid"]) for entry in self.diary(suite)}
        return [pid for pid in pids if psutil.pid_exists(pid) and is_alive(psutil.Process(pid))]


def rows(settings, query):
    columns, found = run_sql(open_warehouse(settings), query)
    return [dict(zip(columns, row, strict=True)) for row in found]


def wait_for(condition, what, timeout_s=400):
    began_s = time.monotonic()
    while not (found := condition()):
        waited_s = time.monotonic() - began_s
        assert waited_s < timeout_s, f"waited {timeout_s} s for {what}"
        # Less often as the wait goes on: each question costs Airflow 30 ms.
        time.sleep(min(0.05 + waited_s / 5, 1))
    return found
