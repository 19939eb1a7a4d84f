"""Whatever happens to a job or its worker, the host is put back."""

import os
import pickle
import signal
import subprocess
import sys

import pandas as pd
import psutil
import pytest

from benchfleet.trial import steps
from benchfleet.trial.launch.process import is_alive
from tests.fakes.host_tree import CPUS, governors_of, host_tree
from tests.fakes.sudo import fake_sudo
from tests.quality.verdicts import codes

MIXED = ["powersave", "performance", "schedutil"]
TUNED = {"suite": {"tuning": {"cpu_governor": "performance"}}, "entry": {"allow": ["cpu_governor"]}}
WORKER = """
import pickle, sys
from benchfleet.trial.sensors.gpu import GpuSystem
from benchfleet.trial import steps
from benchfleet.trial.node import Node
settings, trial = pickle.load(sys.stdin.buffer)
worker = Node(settings, find_gpus=lambda _: GpuSystem())
steps.provision(worker, trial)
steps.measure(worker, trial)
"""


@pytest.fixture(autouse=True)
def _tunable(machine, monkeypatch):
    host_tree(machine.root, governors=MIXED)
    sudo = fake_sudo(machine.folder / "bin", machine.root)
    monkeypatch.setenv("PATH", f"{sudo.parent}{os.pathsep}{os.environ['PATH']}")


def test_each_cpu_gets_its_own_governor_back_after_a_failed_job(machine):
    script = f"grep -h . {machine.root / CPUS}/cpu*/cpufreq/scaling_governor; kill -KILL $$"
    trial = machine.trial(script, **TUNED)
    steps.provision(machine.worker(), trial)
    measured = steps.measure(machine.worker(), trial)
    assert (machine.files(measured) / "output.log").read_text().split() == ["performance"] * 3
    assert steps.restore(machine.worker(), trial.id) == []
    assert governors_of(machine.root) == MIXED


def test_tuning_that_the_fleet_does_not_allow_is_a_finding(machine):
    trial = machine.trial("true", suite=TUNED["suite"])
    steps.provision(machine.worker(), trial)
    assert codes(steps.measure(machine.worker(), trial)) == {"host_not_tuned"}
    assert governors_of(machine.root) == MIXED


def test_the_next_trial_repairs_what_a_killed_worker_left(machine):
    killed = machine.trial("setsid sleep 600 & echo $! > daemon; kill -KILL $PPID; wait", **TUNED)
    worker = subprocess.run([sys.executable, "-c", WORKER], input=pickle.dumps((machine.settings, killed)))
    daemon = psutil.Process(int((machine.folder / "daemon").read_text()))
    assert (worker.returncode, governors_of(machine.root)) == (-signal.SIGKILL, ["performance"] * 3)

    assert machine.measure("true").status == "succeeded"
    assert (governors_of(machine.root), is_alive(daemon)) == (MIXED, False)
    kept = machine.worker().outbox.finished(killed.id)
    assert (kept.status, kept.duration_s) == ("cancelled", None)
    assert pd.read_parquet(machine.files(kept) / "host_samples.parquet").memory_used_bytes[0] == 2**33
