"""Planning a campaign or resuming one, and checking that this machine has the frameworks for it."""

import logging
import os
import sys
from collections.abc import Mapping
from datetime import datetime
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchfleet.backends.bundle import folder_manifest
from benchfleet.campaign.experiments import request as experiments
from benchfleet.campaign.specs import Logins, placeholder_folders
from benchfleet.campaign.storage import find_campaign, write_campaign
from benchfleet.errors import BadInput, located, suggest
from benchfleet.settings import Settings
from benchfleet.store.raw import Store, StoreUnavailable
from benchfleet.suite.base import digest
from benchfleet.suite.campaign import Campaign, CampaignRequest, deadline_of
from benchfleet.suite.case import Case
from benchfleet.suite.experiment import FIELD_PREFIX
from benchfleet.suite.files import read_fleet, read_suite, validate_block
from benchfleet.suite.fleet import LOCAL, Host
from benchfleet.suite.placeholders import fill_command
from benchfleet.suite.suite import FORM_FIELDS, Suite
from benchfleet.trial.launch.base import inheritable_env
from benchfleet.trial.launch.docker import RegistryLogin, docker_client
from benchfleet.trial.parsers.registry import make_parser
from benchfleet.trial.resources.base import ResourceContext
from benchfleet.trial.resources.provide import pin_resources
from benchfleet.trial.secrets import Secrets

log = logging.getLogger(__name__)
_MODULES_OF_EXTRAS = {
    "pytorch": ("torch",),
    "jax": ("jax", "keras"),
    "tensorflow": ("tensorflow", "keras"),
    "huggingface": ("torch", "transformers", "accelerate"),
}
_EXTRAS_OF_SCRIPTS = {"{workloads}/check_node.py": "pytorch", "{workloads}/huggingface_llm.py": "huggingface"}


def plan(
    settings: Settings, suite_file: Path, form: Mapping[str, Any], key: str, now: datetime, trigger: str
) -> Campaign:
    """Returns the new or resumed campaign that a run's config asks for. Nothing is stored yet.

    `form` has the fields of the trigger form and the suite's variables, side by side.
    """
    suite, fleet = read_suite(suite_file), read_fleet(settings.include)
    given = {name: value for name, value in form.items() if value is not None}
    experiment = experiments.request_in(given)
    given = {name: value for name, value in given.items() if not name.startswith(FIELD_PREFIX)}
    if campaign_id := given.pop("resume", None):
        campaign = find_campaign(Store.of(settings), suite.name, str(campaign_id).strip())
        if campaign.suite.name != suite.name:
            raise BadInput(
                f"resume: {campaign_id} is a campaign of {campaign.suite.name}, not of {suite.name}"
            )
        if experiment and campaign.experiment:
            campaign = experiments.with_budget(campaign, experiment)
        hosts = {name: fleet.all_hosts().get(name, entry) for name, entry in campaign.hosts.items()}
        update = {"hosts": hosts, "deadline": deadline_of(campaign.suite, now), "resumption": digest(key, 4)}
        return campaign.model_copy(update=update | {"runs": [*campaign.runs, key]})
    with located(suite_file):
        for job in suite.jobs:
            with located(f"jobs[{job.name}]: parser"):
                make_parser(job.parser, suite.metrics)
    field_names = [*FORM_FIELDS, *suite.all_variables()]
    for name in given.keys() - field_names:
        raise BadInput(f"unknown variable {name!r}; {suggest(name, field_names)}")
    fields = {name: given.pop(name) for name in FORM_FIELDS if name in given}
    request = validate_block(fields | {"variables": given}, CampaignRequest)
    inside = suite_file.is_relative_to(settings.include)
    path = suite_file.relative_to(settings.include) if inside else suite_file

    def planned(suite: Suite, request: CampaignRequest) -> Campaign:
        return Campaign.plan(suite, path, fleet, request, key, now, trigger, settings.home)

    try:
        if experiment:
            campaign = experiments.plan_experiment(settings, suite, request, experiment, planned)
        else:
            campaign = planned(suite, request)
    except BadInput as error:
        try:
            planned(suite, CampaignRequest())
        except BadInput as with_defaults:  # Only then is the file at fault, and not what was asked for.
            if str(with_defaults) == str(error):
                raise BadInput(f"{suite_file}: {error}") from None
        raise
    if any(entry.is_remote for entry in campaign.hosts.values()):
        with located(suite_file):
            folder_manifest(suite_file.parent, settings)  # Refuses a folder that is too big to copy.
    return campaign


def begin(settings: Settings, campaign: Campaign, login_of: Logins) -> Campaign:
    """Stores and returns the campaign as its hosts get it: with moving references pinned, and no secret."""
    if campaign.resumption is None:
        values, context = _this_machine(settings, campaign, login_of)
        campaign = experiments.with_commits(campaign, values, context)
        campaign = campaign.without_env_values().model_copy(
            update={"pins": pin_resources(campaign, values, context)}
        )
    try:
        write_campaign(Store.of(settings), campaign)
    except StoreUnavailable as error:
        log.warning("The campaign goes on, and is saved when it ends: %s", error)
    return campaign


def check_revisions(settings: Settings, campaign: Campaign) -> None:
    """Raises if a bisection's good or bad revision can't be found, as `begin` would later."""
    experiments.with_commits(campaign, *_this_machine(settings, campaign, lambda _: RegistryLogin()))


def _this_machine(
    settings: Settings, campaign: Campaign, login_of: Logins
) -> tuple[dict[str, Any], ResourceContext]:
    """Returns this machine's values of the built-in placeholders, and its means to resolve resources."""
    values: dict[str, Any] = {**placeholder_folders(campaign, settings), "python": sys.executable}
    return values, ResourceContext(
        home=settings.home,
        entry=Host(),
        campaign_id=campaign.id,
        trial_id=campaign.id,
        suite_dir=values["suite_dir"],
        env=inheritable_env(os.environ),
        secrets=Secrets.of(campaign.suite.jobs[0], os.environ),
        docker=lambda url, connection_id: docker_client(url, connection_id, login_of),
        registry_login=lambda name: login_of(name).user_and_password,
    )


def without_missing_frameworks(campaign: Campaign) -> tuple[Campaign, list[str]]:
    """Returns the campaign without the `if_installed` jobs that lack their framework, and the reasons.

    It raises if another job lacks its own. Only `local` is known to have this Python: on other hosts, the
    workload names the extra as it starts.
    """
    lacking: dict[str, set[str]] = {}
    for case in campaign.cases if LOCAL in campaign.hosts and not campaign.resumption else ():
        extra = _extra_of(case)
        if not all(map(find_spec, _MODULES_OF_EXTRAS.get(extra, ()))):
            lacking.setdefault(case.job.name, set()).add(extra)
    if not lacking:
        return campaign, []
    reasons = {
        job: f"the job {job} needs {' and '.join(sorted(extras))}; "
        f"install benchfleet again with its extra, as benchfleet[{','.join(sorted(extras))}]"
        for job, extras in lacking.items()
    }
    kept = [job for job in campaign.suite.jobs if job.name not in lacking]
    for job in campaign.suite.jobs:
        if job.name in lacking and not (job.if_installed and kept and not campaign.experiment):
            raise BadInput(reasons[job.name])
    return campaign.changed(suite=campaign.suite.model_copy(update={"jobs": kept})), list(reasons.values())


def _extra_of(case: Case) -> str:
    """Returns the extra of benchfleet that a case's built-in workload needs, if it has one."""
    words = fill_command(case.job.command, case.preview_values, check_shell=False)
    if words[0] != "{python}" or case.job.container or "PYTHONPATH" in case.job.env:
        return ""
    if "{workloads}/train.py" in words:
        return dict(pairwise(words)).get("--framework", "")
    return next((extra for script, extra in _EXTRAS_OF_SCRIPTS.items() if script in words), "")
