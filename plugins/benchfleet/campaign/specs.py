"""The TrialSpec that a host gets: for a campaign's trial, or for the one command of `benchfleet measure`."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from benchfleet.atomic import write_atomically
from benchfleet.backends.driver import seal_folder
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.schema.learning import EARLY_STEPS
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.metrics import metric_named
from benchfleet.schema.raw_format import MEASUREMENT_FILE, encode
from benchfleet.settings import SHIPPED, Settings
from benchfleet.suite.campaign import Campaign, Trial, TrialConfig, env_digest, without_values
from benchfleet.suite.experiment import NUDGED_ROUNDS
from benchfleet.suite.files import read_suite, validate_block
from benchfleet.suite.fleet import Fleet
from benchfleet.suite.job import Cooldown
from benchfleet.suite.placeholders import escape
from benchfleet.trial import steps
from benchfleet.trial.host.state import Outbox
from benchfleet.trial.launch.docker import RegistryLogin
from benchfleet.trial.node import Node
from benchfleet.trial.parsers.registry import make_parser
from benchfleet.trial.resources.provide import replace_pins
from benchfleet.trial.sensors.selection import select_gpus
from benchfleet.trial.spec import Confidential, NodeRequest, TrialSpec

Logins = Callable[[str], RegistryLogin]
"""From the id of an Airflow Connection to its registry's login."""
_FROM_FLOPS = ("flops_per_step", "mfu_pct")
_NEED_A_FULL_REST = ("J", "W", "°C", "g")
_FOR_THE_CAMPAIGN_ONLY = {
    "description": "",
    "schedule": None,
    "timezone": "UTC",
    "stop_at": None,
    "confirm": None,
    "tables": None,
}


def placeholder_folders(campaign: Campaign, settings: Settings) -> dict[str, Path]:
    """Returns the folders that `{suite_dir}` and `{workloads}` stand for on this machine."""
    workloads = settings.include / "workloads"
    return {
        "suite_dir": (settings.include / campaign.suite_file).parent,
        "workloads": workloads if (workloads / "train.py").exists() else SHIPPED / "include/workloads",
    }


def spec_of(
    trial: Trial,
    settings: Settings,
    now: datetime,
    login_of: Logins = lambda _: RegistryLogin(),
    **in_airflow: Any,
) -> TrialSpec:
    """Returns all that a host needs to run a trial. `in_airflow` has the fields that only a task knows."""
    campaign, case = trial.campaign, trial.case
    env, unreadable = {}, None
    try:
        env = _written_env(trial, settings)
    except BadInput as error:
        unreadable = str(error)
    resources = (case.suite.resources[name] for name in case.resources)
    connection_ids = filter(None, (getattr(resource, "registry_connection", None) for resource in resources))
    job = case.job.model_copy(update={"env": without_values(case.job.env)})
    return TrialSpec(
        id=trial.id,
        campaign_id=campaign.id,
        host=trial.host,
        repetition=trial.repetition,
        seed=campaign.seed,
        note=campaign.note,
        set_aside=trial.set_aside,
        request=_node_request(trial) if trial.entry.is_pool else NodeRequest(),
        suite=case.suite.model_copy(update={"jobs": [job], **_FOR_THE_CAMPAIGN_ONLY}),
        parameters=case.parameters,
        pins=_pins(trial),
        entry=trial.entry.model_copy(update={"hours": None}),
        **placeholder_folders(campaign, settings),
        refused=campaign.why_closed(trial.host, now),
        limit=min(campaign.limits(trial.host, now), default=None),
        has_own_compiler_cache=bool(campaign.experiment and campaign.experiment.tune),
        probe_task=_probe_task(trial),
        rests_briefly=_rests_briefly(trial),
        defined_in=settings.include / campaign.suite_file,
        confidential=Confidential(
            env=env,
            unreadable=unreadable,
            variables={name: os.environ[name] for name in case.job.secrets if name in os.environ},
            registries={connection_id: login_of(connection_id) for connection_id in connection_ids},
        ),
        **in_airflow,
    )


def _probe_task(trial: Trial) -> dict[str, int]:
    """Returns the options that make a trial a learning run, or spare it what its side has already shown."""
    campaign, experiment = trial.campaign, trial.campaign.experiment
    if experiment is None or trial.round is None:
        return {}
    if trial.round < 0:
        task = {"learning_seed": campaign.seed, "nudges": int(trial.round in NUDGED_ROUNDS), "inspects": 0}
        probe = trial.case.settings.probe
        return task | {
            "stop_after_steps": min(EARLY_STEPS, (probe and probe.stop_after_steps) or EARLY_STEPS)
        }
    is_first = trial.round == campaign.suite.warmup_trials
    return {} if is_first or experiment.metric in _FROM_FLOPS else {"inspects": 0}


def _rests_briefly(trial: Trial) -> bool:
    """Returns whether an experiment's trial can start before its GPUs are wholly at rest.

    Trials come in random order, so what warmth is left favours no side. The suite's own cooldown still holds.
    """
    experiment = trial.campaign.experiment
    if experiment is None or trial.case.suite.cooldown != Cooldown():
        return False
    return experiment.metric is None or metric_named(experiment.metric).unit not in _NEED_A_FULL_REST


def _pins(trial: Trial) -> dict[str, Any]:
    pins, experiment = trial.campaign.pins, trial.campaign.experiment
    if experiment and trial.side:
        return replace_pins(replace_pins(pins, trial.case, experiment.pins), trial.case, trial.side.pins)
    return pins


def _node_request(trial: Trial) -> NodeRequest:
    """Returns what to ask of a pool: enough for the later trials too, so that they wait only once."""
    cases = trial.campaign.cases
    requests = (case.settings.gpus for case in cases)
    counts = [max(gpus, default=-1) + 1 if isinstance(gpus, list) else gpus for gpus in requests]
    if pods := trial.entry.kubernetes:
        counts = [pods.gpus_per_node if count is None else count for count in counts]
    return NodeRequest(
        nodes=max(case.settings.nodes for case in cases if case.job.name == trial.case.job.name),
        gpus=None if None in counts else max(filter(None, counts), default=0),
        node=trial.node,
    )


def _written_env(trial: Trial, settings: Settings) -> dict[str, str]:
    """Returns a job's `env` from the suite's file, since a stored campaign has no values for it."""
    campaign, job = trial.campaign, trial.case.job
    if not job.env or job.name not in campaign.env_digests:
        return job.env
    path = settings.include / campaign.suite_file
    for written in read_suite(path).jobs:
        if written.name == job.name and env_digest(written) == campaign.env_digests[job.name]:
            return written.env
    raise BadInput(f"The env of job {job.name!r} in {path} changed after the campaign was planned.")


class LocalRunner:
    """Runs trials in this process, with no Airflow, and changes no setting of the host.

    A trial is written under benchfleet's home first, so that a full folder for its results can't lose it.
    """

    def __init__(self, settings: Settings, out: Path) -> None:
        self.node, self.out, self.is_interrupted = Node(settings), out, False
        self.node.outbox = Outbox(settings.home / "measured")  # Not where campaigns collect from.

    def interrupt(self) -> None:
        """Asks the running job to stop. It is safe in a signal handler."""
        self.node.stop_reason, self.is_interrupted = "Interrupted.", True

    def measure(self, trial: Trial) -> Measurement:
        """Runs a trial, and returns its measurement."""
        node, now = self.node, self.node.clock.now()
        self.out.mkdir(parents=True, exist_ok=True)
        if not os.access(self.out, os.W_OK):
            raise BadInput(f"--out: {self.out} can't be written; choose another folder")
        measurement = steps.measure(node, spec_of(trial, node.settings, now))
        folder = node.outbox.folder / trial.id
        return seal_folder(folder) if (folder / MEASUREMENT_FILE).exists() else measurement

    def save(self, measurement: Measurement, subfolder: str = "") -> None:
        """Moves the trial's files to `out`. If that fails, they stay under benchfleet's home."""
        out, folder = self.out / subfolder, self.node.outbox.folder / measurement.trial_id
        measurement.raw_uri = out.as_uri()
        try:
            out.mkdir(parents=True, exist_ok=True)
            for name in measurement.files:
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / name, out / name)
            write_atomically(out / MEASUREMENT_FILE, encode(measurement))
        except OSError as error:
            measurement.raw_uri = folder.as_uri()
            write_atomically(folder / MEASUREMENT_FILE, encode(measurement))
            raise BenchfleetError(f"--out: {out}: {error.strerror}. The whole trial is in {folder}") from None
        shutil.rmtree(folder, ignore_errors=True)

    def gpu_indexes(self, gpus: str | None) -> list[int] | None:
        """Returns a job's `gpus` for the text of `--gpus`."""
        if gpus in (None, "all"):
            return None
        names = [] if gpus == "none" else [name.strip() for name in str(gpus).split(",") if name.strip()]
        try:
            return [gpu.info.index for gpu in select_gpus(self.node.system, names, None, self.node.env).gpus]
        except BenchfleetError as error:
            raise BadInput(
                f"--gpus: {error}. It names cards, so 0 is the first. For no GPU, which a suite writes as "
                "`gpus: 0`, give --gpus none"
            ) from None


class SingleRun(LocalRunner):
    """One command that `benchfleet measure` runs."""

    def __init__(
        self,
        settings: Settings,
        out: Path,
        command: Sequence[str],
        parser: Mapping[str, Any],
        gpus: str | None,
        timeout_s: float | None,
        probe: bool | dict[str, Any] = False,
        mode: str | None = None,
    ) -> None:
        super().__init__(settings, out)
        job: dict[str, Any] = {"name": Path(command[0]).name, "command": list(map(escape, command))}
        job |= {"parser": dict(parser), "gpus": self.gpu_indexes(gpus), "timeout_s": timeout_s}
        job |= {"probe": probe, "mode": mode}
        self._config = validate_block({"suite": "measure", "job": job}, TrialConfig)
        make_parser(self._config.job.parser)

    def run(self, key: str) -> Measurement:
        """Runs the command, and returns its measurement. `key` makes the trial's id unique."""
        return self.measure(
            self._config.trial(Path.cwd() / "command-line", Fleet(), key, self.node.clock.now(), "manual")
        )
