"""What a command does about the trial that a killed or stopped Airflow left on this machine."""

import json
import socket
from datetime import UTC, datetime

import pytest

from benchfleet.backends.base import StepLog
from benchfleet.backends.worker import WorkerBackend
from benchfleet.campaign import planning
from benchfleet.campaign.specs import spec_of
from benchfleet.cli import running
from benchfleet.settings import Settings
from benchfleet.suite.fleet import LOCAL, Host
from tests.scheduler.project import Project, rows, wait_for


class Left:
    """A provisioned trial of an Airflow that has gone. Its port is taken until `holder` is closed."""

    def __init__(self, folder, holder):
        self.project, self.holder = Project(folder), holder
        self.settings = Settings(folder / "home", self.project.include, host_root=folder / "empty-root")
        path, now = self.project.write_suite("left", self.project.job("left", "hang")), datetime.now(UTC)
        planned = planning.plan(self.settings, path, {}, "dag/run", now, "manual")
        self.campaign = planning.begin(self.settings, planned, None)
        url = f"http://127.0.0.1:{holder.getsockname()[1]}"
        self.folder = folder / "home/runs/killed"
        self.folder.mkdir(parents=True)
        (self.folder / "address.json").write_text(json.dumps({"url": url}))
        self.spec = spec_of(self.campaign.trial(LOCAL, 0), self.settings, now, None, lane=f"{url}/lane")
        self.backend = WorkerBackend(self.settings, LOCAL, Host())
        self.backend.start(self.spec, "provision")
        self.backend.follow(self.spec.id, "provision", StepLog(print), lambda: False)

    def start_job(self):
        self.backend.start(self.spec, "measure")
        wait_for(lambda: self.project.diary("left", "start"), "the job")
        note = running._Unfinished(include=self.project.include, campaign=self.campaign, progress={})
        (self.folder / running._UNFINISHED_FILE).write_text(note.model_dump_json())


@pytest.fixture
def left(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        yield (made := Left(tmp_path, holder))
    made.backend.restore(cancelling="")


def test_a_trial_that_waits_for_a_stopped_airflow_does_not_keep_the_machine(left):
    assert running._trial_on_this_machine(left.settings) == left.spec.id
    left.holder.close()
    assert running._trial_on_this_machine(left.settings) is None
    assert not (left.settings.home / "host/lease.json").exists()


def test_the_next_command_ends_a_killed_ones_campaign_and_says_so(left, capsys):
    left.start_job()
    left.holder.close()
    assert running._trial_on_this_machine(left.settings) == left.spec.id
    running._end_killed_runs(left.settings)
    assert f"The command that ran {left.campaign.id} was killed" in capsys.readouterr().err
    assert (left.project.survivors("left"), running._trial_on_this_machine(left.settings)) == ([], None)
    assert rows(left.settings, "SELECT status FROM results") == [{"status": "cancelled"}]


def test_resuming_a_killed_campaign_leaves_its_job_running(left):
    left.start_job()
    running._end_killed_runs(left.settings, resumed=left.campaign)
    assert len(left.project.survivors("left")) == 1
