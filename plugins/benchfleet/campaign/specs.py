"""From a planned trial to the TrialSpec that its host gets."""

import os
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from benchfleet.errors import BadInput
from benchfleet.settings import SHIPPED, Settings
from benchfleet.suite.campaign import Campaign, Trial, env_digest, without_values
from benchfleet.suite.files import read_suite
from benchfleet.trial.launch.docker import RegistryLogin
from benchfleet.trial.resources.provide import replace_pins
from benchfleet.trial.spec import Confidential, NodeRequest, TrialSpec

Logins = Callable[[str], RegistryLogin]
"""From the id of an Airflow Connection to its registry's login."""
_FOR_THE_CAMPAIGN_ONLY = {
    "description": "",
    "schedule": None,
    "timezone": "UTC",
    "stop_at": None,
    "confirm": None,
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
        defined_in=settings.include / campaign.suite_file,
        confidential=Confidential(
            env=env,
            unreadable=unreadable,
            variables={name: os.environ[name] for name in case.job.secrets if name in os.environ},
            registries={connection_id: login_of(connection_id) for connection_id in connection_ids},
        ),
        **in_airflow,
    )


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
