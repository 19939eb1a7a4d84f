import os
from datetime import UTC, datetime
from uuid import uuid4

import pytest

from benchfleet.backends.driver import seal_folder
from benchfleet.campaign.specs import spec_of
from benchfleet.settings import SHIPPED, Settings
from benchfleet.suite.campaign import TrialConfig
from benchfleet.suite.fleet import Fleet, Host
from benchfleet.trial import steps
from benchfleet.trial.node import Node
from benchfleet.trial.sensors.gpu import GpuSystem
from tests.fakes.gpus import LiveGpu
from tests.fakes.host_tree import host_tree


class Machine:
    """A host for whole trials, with real processes and the real clock."""

    def __init__(self, folder):
        self.folder, self.root = folder, host_tree(folder / "root")
        self.settings = Settings(folder / "home", SHIPPED / "include", self.root)
        self.gpus, self.env = [], {"PATH": os.environ["PATH"]}

    def add_gpu(self, **options):
        self.gpus.append(LiveGpu(self.folder, len(self.gpus), **options))
        return self.gpus[-1]

    def worker(self, **options):
        system = GpuSystem(self.gpus, "nvidia" if self.gpus else None)
        return Node(self.settings, **{"find_gpus": lambda _: system, "env": self.env} | options)

    def trial(self, script, entry=None, suite=None, host="local", **job):
        """`script` is for the shell, and `say KEY=VALUE...` in it prints a JSON line."""
        path = self.folder / f"{uuid4().hex}.sh"
        say = """say() { printf '"%s"\\n' "$@" | sed 's/=/":"/' | paste -sd, | sed 's/.*/{&}/'; }"""
        path.write_text(f"{say}\n{script}\n")
        command = ["sh", str(path), *job.pop("arguments", ())]
        config = TrialConfig(
            suite="test", host=host, job={"name": "job", "command": command} | job, **suite or {}
        )
        fleet = Fleet(hosts={"local": Host(**entry or {}), "pool": Host(slurm={})})
        trial = config.trial(self.folder / "suite.yaml", fleet, uuid4().hex, datetime.now(UTC), "manual")
        return spec_of(trial, self.settings, datetime.now(UTC))

    def measure(self, script, **options):
        return steps.measure(self.worker(), self.trial(script, **options))

    def files(self, measurement):
        """Its folder, with the samples as they are once it has been collected."""
        seal_folder(folder := self.settings.home / "host/outbox" / measurement.trial_id)
        return folder


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)
