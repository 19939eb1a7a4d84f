"""`tune` for one command: the same experiment as for a suite, run in this process and kept in a folder."""

import os
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from pydantic import BaseModel, ValidationError

from benchfleet.atomic import write_atomically
from benchfleet.campaign.experiments.deciding import answer, next_positions
from benchfleet.campaign.experiments.readings import experiment_of, reading_of
from benchfleet.campaign.experiments.request import plan_experiment, varied_values
from benchfleet.campaign.specs import LocalRunner
from benchfleet.errors import BadInput
from benchfleet.ingest.batch import Batch
from benchfleet.ingest.pipeline import Ingest
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.outcome import Answer, HostProgress
from benchfleet.schema.raw_format import MEASUREMENT_FILE, decode, sha256_of
from benchfleet.settings import Settings
from benchfleet.suite.base import digest
from benchfleet.suite.campaign import Campaign, CampaignRequest, Trial, deadline_of
from benchfleet.suite.experiment import ExperimentRequest
from benchfleet.suite.files import validate_block
from benchfleet.suite.fleet import LOCAL, Fleet
from benchfleet.suite.placeholders import escape, sole_name
from benchfleet.suite.suite import Suite

_BEGUN_FILE, _ANSWER_FILE = "begun.json", "answer.json"


class _Begun(BaseModel):
    """What a later run needs to go on with the tuning in a folder."""

    question: str
    """A digest of all that decides what its trials run."""
    scripts: str | None = None
    """A digest of the scripts that its command names, as they were."""
    key: str
    started_at: datetime


class CommandTuning(LocalRunner):
    """The tuning of one command. It goes on from the trials that `out` has."""

    def __init__(
        self,
        settings: Settings,
        out: Path,
        command: Sequence[str],
        gpus: str | None,
        asked: ExperimentRequest,
    ) -> None:
        super().__init__(settings, out)
        now, suite = self.node.clock.now(), _suite_of(command, self.gpu_indexes(gpus), asked.tune_vary)
        question = digest([command, gpus, asked.tune_vary, Path.cwd()])
        self._begun = _begun_in(out, question) or _Begun(question=question, key=uuid4().hex, started_at=now)
        scripts = _digest_of_scripts(command)
        if self._begun.scripts != scripts and _has_usable_trial(out):
            raise BadInput(
                f"--out: {out} has the tuning of this script before an edit; choose another folder"
            )
        self._begun.scripts = scripts

        def plan(suite: Suite, request: CampaignRequest) -> Campaign:
            key, started_at = self._begun.key, self._begun.started_at
            return Campaign.plan(
                suite, Path.cwd() / "command-line", Fleet(), request, key, started_at, "manual"
            )

        campaign = plan_experiment(settings, suite, CampaignRequest(), asked, plan)
        self.campaign = campaign.changed(deadline=deadline_of(campaign.suite, now))
        self._ingest, self._progress = Ingest(settings), HostProgress()
        self._trials: list[Measurement] = []

    def run(self) -> Iterator[tuple[Trial, Measurement]]:
        """Runs the trials that the search chooses, and yields each as it ends."""
        self.out.mkdir(parents=True, exist_ok=True)
        write_atomically(self.out / _BEGUN_FILE, self._begun.model_dump_json(indent=1).encode())
        campaign, progress = self.campaign, self._progress
        while positions := next_positions(campaign, progress.readings):
            for trial in (campaign.trial(LOCAL, position) for position in positions):
                if (measurement := self._earlier(trial)) is None:
                    progress.ended_early = self.node.stop_reason or campaign.why_closed(
                        LOCAL, self.node.clock.now()
                    )
                    if progress.ended_early:
                        return
                    self._ingest.validate(Batch([measurement := self.measure(trial)], just_measured=True))
                    self.save(measurement, _folder_of(trial))
                    yield trial, measurement
                if measurement.status == "cancelled":
                    progress.ended_early = measurement.status_reason
                    return
                self._trials.append(measurement)
                summary = measurement.model_dump(mode="json")
                progress.readings.append(reading_of(experiment_of(campaign), trial.position, summary))

    def answer(self) -> Answer:
        """Returns what the trials so far say, and keeps that in the folder."""
        found = answer(self.campaign, self._progress, self._trials)
        write_atomically(self.out / _ANSWER_FILE, found.model_dump_json(indent=1).encode())
        return found

    def _earlier(self, trial: Trial) -> Measurement | None:
        """Returns the trial's measurement from an earlier run, unless it was stopped or should be redone."""
        if not (path := self.out / _folder_of(trial) / MEASUREMENT_FILE).exists():
            return None
        earlier = decode(path.read_bytes(), str(path))
        # Where the command as it is gave nothing usable, the user has probably mended the cause.
        has_begun = earlier.verdict == "trusted" or any(one.verdict == "trusted" for one in self._trials)
        # A larger budget lengthens the timeout. That can't help a job that was measured and then didn't exit.
        was_cut_off = earlier.status == "timed_out" and not earlier.stopped_when_measured
        has_more_time = was_cut_off and (earlier.duration_s or 0) < (trial.case.settings.timeout_s or 0)
        return earlier if has_begun and earlier.status != "cancelled" and not has_more_time else None


def _suite_of(command: Sequence[str], gpus: list[int] | None, vary: Sequence[str]) -> Suite:
    """Returns a suite of one job that runs the command, with a variable for each `NAME=V1,V2,…`."""
    variables = {name: values[0] for name, values in map(varied_values, vary)}
    arguments: list[str] = []
    derived: dict[str, Any] = {}
    for argument in command:
        template = escape(argument)
        for name in variables:
            template = template.replace(f"{{{{{name}}}}}", f"{{{name}}}")
        if name := sole_name(template) or "":  # An empty value, as in `flag=,--fast`, is no argument.
            derived[f"{name}_argument"] = {"by": name, "values": {"": []}, "default": [template]}
            template = f"{{{name}_argument}}"
        arguments.append(template)
    for name in variables:
        if not any(f"{{{name}}}" in argument for argument in command):
            raise BadInput(f"--vary {name}: the command has no {{{name}}}; put that where its value goes")
    job: dict[str, Any] = {
        "name": Path(command[0]).name,
        "command": arguments,
        "derived": derived,
        "gpus": gpus,
    }
    # With these given, a variable of the same name is only the command's.
    job |= {"mode": "train", "wrapper": "none"}
    return validate_block({"name": "tune", "hosts": [LOCAL], "variables": variables, "jobs": [job]}, Suite)


def _begun_in(out: Path, question: str) -> _Begun | None:
    """Returns the tuning that was begun in a folder. Raises BadInput if the folder has anything else."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return None
    try:
        begun = _Begun.model_validate_json((out / _BEGUN_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        raise BadInput(f"--out: {out} has other files; choose a new or empty folder") from None
    if begun.question != question:
        raise BadInput(
            f"--out: {out} has the tuning of another command, --vary, --gpus or working directory; "
            "choose another folder, or remove it"
        )
    return begun


def _digest_of_scripts(command: Sequence[str]) -> str:
    """Returns a digest of the scripts in a command. Any other file may be large, or written by the job."""
    names = (word for word in command if word.endswith((".py", ".sh")))
    # `Path.is_file` would raise on a word that is too long for a name, such as a shell's whole command.
    return digest([sha256_of(Path(name)) for name in names if os.path.isfile(name)])  # noqa: PTH113


def _has_usable_trial(out: Path) -> bool:
    paths = out.glob(f"trials/*/{MEASUREMENT_FILE}")
    return any(decode(path.read_bytes(), str(path)).verdict == "trusted" for path in paths)


def _folder_of(trial: Trial) -> str:
    return f"trials/{trial.id}"
