"""One host behind a backend, and the ways that tests look at it."""

from contextlib import suppress
from datetime import UTC, datetime
from uuid import uuid4

import psutil
import pytest

from benchfleet.airflow.connections import backend_of, registry_login
from benchfleet.backends.base import StepLog
from benchfleet.backends.driver import TrialDriver
from benchfleet.campaign.specs import spec_of
from benchfleet.settings import Settings
from benchfleet.store.raw import Store
from benchfleet.suite.campaign import TrialConfig
from benchfleet.suite.fleet import Fleet
from benchfleet.trial.launch.process import has_trial_id, is_alive
from benchfleet.trial.mailbox import STEPS
from tests.fakes.host_tree import governors_of
from tests.scheduler.project import wait_for
from tests.servers.sshd import GOVERNORS

SCHEDULERS = ("slurm", "kubernetes")
ON_CLUSTERS = pytest.mark.xdist_group("clusters")
GATED = 'echo started >> "$1/diary"; until [ -e "$1/go" ]; do sleep 0.05; done; echo \'{"throughput": 7}\''


class Site:
    """`shared` is a folder that both the tests and jobs can write to. A job's script gets it as $1."""

    def __init__(self, folder, home, name, entry, root, shared, host_home):
        self.name, self.entry, self.root, self.shared, self._host_home = name, entry, root, shared, host_home
        self.suite_dir, self.store = folder / "include/suites", Store(str(folder / "raw"))
        self.suite_dir.mkdir(parents=True)
        self.settings = Settings(home, folder / "include", root)

    @property
    def host_home(self):
        return self._host_home

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.backend().restore(cancelling="")

    def backend(self, **entry):
        return backend_of(
            self.settings, self.name, Fleet(hosts={self.name: self.entry | entry}).hosts[self.name]
        )

    def trial(self, script, entry=None, suite=None, **job):
        """It asks for a governor, so that each test can see whether the host was put back."""
        (self.suite_dir / "job.sh").write_text(f"{script}\n")
        job = {"name": "job", "command": ["sh", "job.sh", str(self.shared)], "gpus": 0} | job
        conditions = {"tuning": {"cpu_governor": "performance"}} | (suite or {})
        config = TrialConfig(suite="test", host=self.name, job=job, **conditions)
        entry = {"allow": ["cpu_governor"]} | (entry or {})
        fleet, now = Fleet(hosts={self.name: self.entry | entry}), datetime.now(UTC)
        trial = config.trial(self.suite_dir / "dag.py", fleet, uuid4().hex, now, "manual")
        spec = spec_of(trial, self.settings, now, registry_login, lane="lane")
        return TrialDriver(lambda: self.backend(**entry), self.store, spec)

    def take(self, driver, *steps, log=None):
        """Returns the last step's ending."""
        for step in steps:
            driver.start(step)
            ending = driver.wait(step, log or StepLog())
        return ending

    def measure(self, driver):
        for step in STEPS[:-1]:
            if (ending := self.take(driver, step)).ends_trial:
                break
        measurement = driver.measurement(ending)
        assert not self.take(driver, "restore").problems
        return measurement

    def start_job(self, driver):
        """Returns when a GATED job runs."""
        self.take(driver, "provision", "drop_caches", "cooldown")
        driver.start("measure")
        wait_for(self.starts, "the job", 60)

    def starts(self):
        diary = self.shared / "diary"
        return len(diary.read_text().split()) if diary.exists() else 0

    def open_gate(self):
        (self.shared / "go").touch()

    def file(self, measurement, name):
        return self.store.read(f"campaigns/{measurement.campaign_id}/trials/{measurement.trial_id}/{name}")

    def is_put_back(self, driver):
        is_free = not (self.host_home / "host/lease.json").exists()
        return is_free and governors_of(self.root) == GOVERNORS and not processes_of(driver.spec.id)


class PoolSite(Site):
    """Its allocation stays for the next test, as it would for the next trial."""

    def __init__(self, folder, home, cluster, entry):
        (shared := cluster.shared / uuid4().hex[:8]).mkdir()
        shared.chmod(0o777)
        super().__init__(folder, home, "pool", entry, cluster.root, shared, None)
        self.cluster = cluster

    @property
    def host_home(self):
        return self.cluster.host_home("n1")


def processes_of(trial_id):
    """Its job's, its supervisor and its steps, in whichever namespace they are."""
    while True:
        with suppress(psutil.NoSuchProcess):  # One ended while they were listed.
            return _listed(trial_id)


def _listed(trial_id):
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if is_alive(process)
        and (
            has_trial_id(process.pid, trial_id)
            or (process.info["cmdline"] or [""])[-1].endswith(f"desks/{trial_id}")
        )
    ]
