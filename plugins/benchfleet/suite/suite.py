"""A suite: the jobs that a campaign repeats, the resources that they need, and whom to alert."""

from __future__ import annotations

import re
from collections import Counter
from datetime import datetime
from typing import Annotated, Any, Union

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    PositiveFloat,
    Tag,
    model_validator,
)
from typing_extensions import Self

from benchfleet.clock import UTC
from benchfleet.errors import BadInput, located, suggest
from benchfleet.schema.metrics import judged_metrics
from benchfleet.suite.base import (
    Arguments,
    Command,
    Config,
    Count,
    Identifier,
    Name,
    Placeholder,
    PositiveCount,
    Text,
    TimeOfDay,
    Timezone,
)
from benchfleet.suite.experiment import ConfirmOption
from benchfleet.suite.job import Conditions, Job, UntilPrecise, Wrapper, looks_secret
from benchfleet.suite.variables import DeclaredVariable, Variable

# MERGED resources:
# What a suite declares that its jobs need. A resource's name is a placeholder for where it ends up.


class _Resource(Config):
    needs: list[Identifier] = []
    """Resources to make first, besides those that this one names in placeholders."""
    fresh: bool = False
    """Make it anew for each campaign, even if nothing changed."""


class Image(_Resource):
    """A container image to pull. Its placeholder is the image's id."""

    image: Text
    registry_connection: str | None = None
    """The Airflow Connection with a private registry's login."""


class ImageBuild(_Resource):
    """A container image to build from a folder. Its placeholder is the image's id."""

    build: Text
    dockerfile: Text = "Dockerfile"
    build_args: dict[str, Text] = {}
    registry_connection: str | None = None


class Venv(_Resource):
    """A virtual environment with these pip arguments installed. Its placeholder is its folder."""

    venv: Arguments
    python: Text = "{python}"


class Repository(_Resource):
    """A git checkout, with its submodules. Its placeholder is its folder."""

    repository: Text
    revision: Text = "HEAD"


class Download(_Resource):
    """A file. Its placeholder is its path."""

    url: Text
    sha256: str = Field(pattern=r"^[0-9a-fA-F]{64}$")


class BuildSteps(_Resource):
    """Commands run in a new folder, which is its placeholder."""

    steps: list[Command]
    copy_from: Text | None = None
    """A folder, such as a checkout, whose copy the steps start in."""


class Disk(_Resource):
    """A block device mounted read-only, where the fleet allows it. Its placeholder is the mount point."""

    disk: Text


_KINDS = ("image", "build", "venv", "repository", "url", "steps", "disk")


def _kind(block: Any) -> str | None:
    keys = block if isinstance(block, dict) else getattr(type(block), "model_fields", ())
    return next((kind for kind in _KINDS if kind in keys), None)


Resource = Annotated[
    Union[
        Annotated[Image, Tag("<image>")],
        Annotated[ImageBuild, Tag("<build>")],
        Annotated[Venv, Tag("<venv>")],
        Annotated[Repository, Tag("<repository>")],
        Annotated[Download, Tag("<url>")],
        Annotated[BuildSteps, Tag("<steps>")],
        Annotated[Disk, Tag("<disk>")],
    ],
    Discriminator(
        lambda block: f"<{_kind(block)}>",
        custom_error_type="unknown_resource",
        custom_error_message=f"a resource needs one of these keys: {', '.join(_KINDS)}",
    ),
]


# MERGED notify:
# Where a suite's alerts go.


class Target(Config):
    url: Text | None = Field(None, repr=False)
    """Any that Apprise knows, or that of a webhook which takes JSON."""
    env: Identifier | None = None
    """A variable of the worker's that holds such a URL."""
    connection: Text | None = None
    """An Airflow Connection whose password is such a URL."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(map(bool, (self.url, self.env, self.connection))) != 1:
            raise ValueError("give a URL, `env: NAME` or `connection: ID`")
        if self.url and "://" not in self.url:
            raise ValueError("is not a URL; give one such as slack://…, mailtos://… or https://…")
        return self


def _as_blocks(given: Any) -> Any:
    entries = given if isinstance(given, list) else [given]
    return [{"url": entry} if isinstance(entry, str) else entry for entry in entries]


Targets = Annotated[
    list[Target],
    BeforeValidator(_as_blocks, json_schema_input_type=Union[str, Target, list[Union[str, Target]]]),
]


# MERGED suite:
# A suite: the jobs that a campaign repeats.

FORM_FIELDS = ("jobs", "hosts", "repetitions", "note", "seed", "resume")
HOST_PLACEHOLDERS = ("trial_dir", "suite_dir", "workloads", "python", "repetition", "gpu_count")
NODE_PLACEHOLDERS = ("node_rank", "node_count", "master_addr", "master_port")
"""These came after the first release, so a suite's own value of the same name wins."""
BUILT_IN_WRAPPERS = ("none", "strace", "bpftrace")
# A password, or a name so long that it is a token. `$NAME` is for a shell to fill in on the host.
_LOGIN = re.compile(r"://(?:[^/\s:@]*:(?!\$)[^/\s]+|[\w-]{20,})@")
_CRON_PRESETS = ("@hourly", "@daily", "@weekly", "@monthly", "@yearly")


def _cron(schedule: str) -> str:
    from croniter import croniter  # Slow to import, and most processes never see a schedule.

    try:
        if len(schedule.split()) != 5 and schedule not in _CRON_PRESETS:
            raise ValueError
        croniter(schedule, datetime(2000, 1, 1, tzinfo=UTC)).get_next()
    except ValueError:
        raise ValueError(
            f'{schedule!r} is not a schedule; give five cron fields, as in "0 2 * * *"'
        ) from None
    return schedule


Schedule = Annotated[str, AfterValidator(_cron)]


class Suite(Conditions):
    name: Name
    description: Text = ""
    schedule: Schedule | None = None
    timezone: Timezone = "UTC"
    hosts: Annotated[list[Text], Field(min_length=1)] = ["local"]
    """Names or labels from the fleet."""
    repetitions: PositiveCount | UntilPrecise = 3
    warmup_trials: Annotated[Count, Field(le=100)] = 0
    """Trials of each case that run first on each host, and join no statistic."""
    each_node: bool = False
    """On a pool, run every trial on every node, not on whichever is free."""
    seed: Annotated[Count, Field(lt=2**31)] | None = None
    """Of the order of trials. By default each campaign has its own."""
    min_usable_pct: float = Field(80, ge=0, le=100)
    """A campaign fails when fewer of its trials are `trusted` or `suspect`."""
    time_budget_s: Annotated[PositiveFloat, Field(le=1e9)] | None = None
    stop_at: TimeOfDay | None = None
    """The time of day at which a campaign ends, finished or not."""
    load_every_s: PositiveFloat = 300
    """How often a running campaign's finished trials reach the warehouse."""
    confirm: ConfirmOption = None
    """After a night that looks worse, rerun the last good environment against the new one."""
    notify: Annotated[Targets, Field(exclude=True)] = []
    """Whom to tell of changes and failed nights. A URL can be a secret, so no campaign stores this."""
    compare_by: Identifier | None = None
    """A field by which `benchfleet run` compares the campaign's trials at its end."""
    variables: dict[Identifier, DeclaredVariable] = {}
    sampling: dict[str, float | Placeholder] = {}
    resources: dict[Identifier, Resource] = {}
    wrappers: dict[Text, Wrapper] = {}
    jobs: Annotated[list[Job], Field(min_length=1)]

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        for name, count in Counter(job.name for job in self.jobs).items():
            if count > 1:
                raise ValueError(f"jobs: {count} jobs are named {name!r}; rename one")
        former = [name for job in self.jobs for name in {job.name, *job.was}]
        for name in (name for name, count in Counter(former).items() if count > 1):
            raise ValueError(f"jobs: two jobs would share the history of {name!r}; remove it from `was`")
        for name in self.all_variables().keys() & set(FORM_FIELDS):
            raise ValueError(f"variables.{name}: the trigger form has a field of that name; rename it")
        for job in self.jobs:
            inputs = {*self.variables, *job.variables, *job.matrix}
            names = Counter([*inputs, *job.derived, *self.resources, *{*HOST_PLACEHOLDERS} - {"gpu_count"}])
            for name in (name for name, count in names.items() if count > 1):
                raise ValueError(
                    f"jobs[{job.name}]: {{{name}}} has two meanings among the variables, matrix axes, "
                    "derived values, resources and built-in placeholders; rename one"
                )
        return self

    @model_validator(mode="after")
    def _references_exist(self) -> Self:
        needs = {f"jobs[{job.name}]": job.needs for job in self.jobs}
        needs |= {f"resources.{name}": resource.needs for name, resource in self.resources.items()}
        for key, names in needs.items():
            for name in set(names) - self.resources.keys():
                raise ValueError(f"{key}: needs: unknown resource {name!r}; {suggest(name, self.resources)}")
        for name, wrapper in self.wrappers.items():
            if not wrapper.command and name not in BUILT_IN_WRAPPERS:
                raise ValueError(f"wrappers.{name}: give the `command` to put before the job's")
        return self

    @model_validator(mode="after")
    def _names_known_metrics(self) -> Self:
        if isinstance(self.repetitions, UntilPrecise):
            with located("repetitions.metric"):
                judged_metrics([self.repetitions.metric], self.metrics)
        with located("confirm.metrics"):
            judged_metrics(self.confirm.metrics if self.confirm else (), self.metrics)
        return self

    def refuse_credentials(self) -> None:
        """A campaign stores its suite, all but the values in `env`."""
        refuse_logins(self.model_dump(exclude={"jobs": {"__all__": {"env"}}}), "")
        for name, resource in self.resources.items():
            for argument in filter(
                looks_secret, resource.build_args if isinstance(resource, ImageBuild) else ()
            ):
                raise BadInput(
                    f"resources.{name}.build_args.{argument}: looks like a secret, and would be stored; "
                    "fetch what needs it as a resource, or build the image yourself and push it"
                )

    def all_variables(self) -> dict[str, Variable]:
        return {name: v for job in self.jobs for name, v in job.variables.items()} | self.variables


def refuse_logins(block: Any, key: str) -> None:
    if isinstance(block, dict):
        for name, item in block.items():
            refuse_logins(item, f"{key}.{name}")
    elif isinstance(block, list):
        for number, item in enumerate(block):
            refuse_logins(item, f"{key}[{number}]")
    elif isinstance(block, str) and _LOGIN.search(block):
        raise BadInput(
            f"{key.removeprefix('.')}: the login in this URL would be stored with the campaign; remove it, "
            "and use git's credential helper, netrc or pip's configuration on the worker"
        )
