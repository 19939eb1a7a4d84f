"""Experiments from planning to their answer, with a list for the queue."""

import json
import os
import subprocess
from uuid import uuid4

from benchfleet.campaign import finish, planning
from benchfleet.campaign.dispatch import advance, needed_trials
from benchfleet.campaign.specs import spec_of
from benchfleet.schema.learning import LearningRecord
from benchfleet.schema.measurement import verdict_of
from benchfleet.schema.outcome import HostProgress
from benchfleet.settings import Settings
from benchfleet.store.raw import Store
from benchfleet.suite.campaign import Campaign
from benchfleet.trial.resources.provide import pin_key
from tests.campaign.plans import NOW


class Repository:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
        done = subprocess.run(
            ["git", *identity, *arguments], cwd=self.folder, env=env, check=True, capture_output=True
        )
        return done.stdout.decode().strip()

    def commit(self, subject, script=None):
        if script:
            (self.folder / "train.py").write_text(script)
            self.git("add", "train.py")
        self.git("commit", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "HEAD")


class Lab:
    """`job` gives the columns that a trial measures, and `judge` adds what the expectations would find."""

    def __init__(self, folder):
        self.settings = Settings(folder / "home", folder / "include")
        self.store, self.path = Store.of(self.settings), folder / "include/suites/nightly.yaml"
        self.path.parent.mkdir(parents=True)
        self.job, self.judge = lambda trial: {}, lambda measurement: []
        self.added, self.measured = [], {}

    def write(self, **keys):
        self.path.write_text(json.dumps({"name": "nightly"} | keys))

    def plan(self, config, now=NOW):
        campaign = planning.plan(self.settings, self.path, config, uuid4().hex, now, "manual")
        # As it passes through XCom, whose keys PostgreSQL reorders.
        stored = planning.begin(self.settings, campaign, None).model_dump(mode="json")
        return Campaign.model_validate_json(json.dumps(stored, sort_keys=True))

    def run(self, config, stop_after=None):
        self.campaign = campaign = self.plan(config)
        [lane], progress, self.added = campaign.lanes, HostProgress(), []
        advance(campaign, lane, progress, self, NOW)
        while progress.waiting_for and len(progress.readings) != stop_after:
            self._finish(campaign.trial(lane, progress.waiting_for[0]))
            progress = HostProgress.model_validate_json(progress.model_dump_json())
            advance(campaign, lane, progress, self, NOW)
        self.trials = self.validated(list(needed_trials(campaign, lane, progress)))
        self.outcome = finish.closing_outcome(self.store, campaign, {lane: progress}, self.trials, NOW)
        return self.outcome.answer

    def commit_of(self, trial, name="code"):
        """As its host is told."""
        pins = spec_of(trial, self.settings, NOW).pins
        return pins[pin_key(trial.case.suite.resources[name], trial.case)]["commit"]

    def add(self, trial):
        self.added.append(trial)

    def has_ended(self, trial):
        return trial.id in self.measured

    def summary(self, trial):
        return self.measured[trial.id].model_dump(mode="json") if self.has_ended(trial) else None

    def validated(self, trials):
        found = [self.measured.get(trial.id) or trial.unmeasured("cancelled", "Stopped.") for trial in trials]
        found = [each.model_copy(update={"findings": self.judge(each)}) for each in found]
        return [each.model_copy(update={"verdict": verdict_of(each.findings)}) for each in found]

    def _finish(self, trial):
        columns = {"duration_s": 100.0, "started_at": NOW} | self.job(trial)
        self.measured[trial.id] = trial.unmeasured("succeeded", None).model_copy(update=columns)
        self.store.write_measurement(self.measured[trial.id])


def learnt(factor):
    """The columns of a trial whose early losses are the usual ones times this factor."""
    losses = [factor * (4 - step / 7) for step in range(10)]
    record = LearningRecord(source="probe", steps=list(range(1, 11)), losses=losses)
    return {"learning_record": record, "learning": sum(losses) / 10, "learning_steps": "in probed steps 1-10"}


CRASH = {"status": "failed", "status_reason": "It exited with 1."}
FULL_DISK = {"status": "failed", "status_reason": "[Errno 28] No space left on device", "started_at": None}
