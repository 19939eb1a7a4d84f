"""A suite: the jobs that a campaign repeats, the resources that they need, and how to report them."""

from __future__ import annotations

import re
from collections import Counter
from datetime import datetime
from typing import Annotated, Any, Literal, Union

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
    text_as,
)
from benchfleet.suite.experiment import ConfirmOption
from benchfleet.suite.job import Conditions, Job, UntilPrecise, Wrapper, looks_secret
from benchfleet.suite.variables import DeclaredVariable, Variable

FORM_FIELDS = ("jobs", "hosts", "repetitions", "note", "seed", "resume")
BUILT_IN_WRAPPERS = ("none", "strace", "bpftrace")
_CRON_PRESETS = ("@hourly", "@daily", "@weekly", "@monthly", "@yearly")
_RESOURCE_KEYS = ("image", "build", "venv", "repository", "url", "steps", "disk")
# A password, or a name so long that it is a token. `$NAME` is for a shell to fill in on the host.
_LOGIN = re.compile(r"://(?:[^/\s:@]*:(?!\$)[^/\s]+|[\w-]{20,})@")


class _Resource(Config):
    """Something that hosts make before a trial. Its name is a placeholder for where it ends up."""

    needs: list[Identifier] = []
    """Resources to make first, besides those that this one names in placeholders."""
    fresh: bool = False
    """Make it anew for each campaign, even if nothing changed."""


class Image(_Resource):
    """A container image to pull. Its placeholder is the image's id."""

    image: Text
    """The image to pull."""
    registry_connection: str | None = None
    """An Airflow Docker Connection with a private registry's login."""


class ImageBuild(_Resource):
    """A container image to build from a folder. Its placeholder is the image's id."""

    build: Text
    """The folder to build."""
    dockerfile: Text = "Dockerfile"
    """The Dockerfile, relative to that folder."""
    build_args: dict[str, Text] = {}
    """As `docker build --build-arg`."""
    registry_connection: str | None = None
    """An Airflow Docker Connection with the login for private base images."""


class Venv(_Resource):
    """A virtual environment with these pip arguments installed. Its placeholder is its folder."""

    venv: Arguments
    """Arguments for `pip install`."""
    python: Text = "{python}"
    """The Python that makes the environment."""


class Repository(_Resource):
    """A git checkout, with its submodules. Its placeholder is its folder."""

    repository: Text
    """A URL or path for git."""
    revision: Text = "HEAD"
    """A branch, tag or commit."""


class Download(_Resource):
    """A file. Its placeholder is its path."""

    url: Text
    """The file to download."""
    sha256: str = Field(pattern=r"^[0-9a-fA-F]{64}$")
    """The file's checksum."""


class BuildSteps(_Resource):
    """Commands run in a new folder, which is its placeholder."""

    steps: list[Command]
    """The commands, in order."""
    copy_from: Text | None = None
    """A folder, such as a checkout, whose copy the steps start in."""


class Disk(_Resource):
    """A block device mounted read-only, where the fleet allows it. Its placeholder is the mount point."""

    disk: Text
    """The device to mount. The host's `allow` must have `mount`."""


def _resource_key(block: Any) -> str | None:
    keys = block if isinstance(block, dict) else getattr(type(block), "model_fields", ())
    return next((kind for kind in _RESOURCE_KEYS if kind in keys), None)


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
        lambda block: f"<{_resource_key(block)}>",
        custom_error_type="unknown_resource",
        custom_error_message=f"a resource needs one of these keys: {', '.join(_RESOURCE_KEYS)}",
    ),
]


class Target(Config):
    """One place to send a suite's alerts to."""

    url: Text | None = Field(None, repr=False)
    """Any URL that Apprise knows, or that of a webhook which takes JSON."""
    env: Identifier | None = None
    """An environment variable of the worker that holds such a URL."""
    connection: Text | None = None
    """An Airflow Connection whose password is such a URL."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(map(bool, (self.url, self.env, self.connection))) != 1:
            raise ValueError("give a URL, `env: NAME` or `connection: ID`")
        if self.url and "://" not in self.url:
            raise ValueError("is not a URL; give one such as slack://…, mailtos://… or https://…")
        return self


def _as_targets(given: Any) -> Any:
    return list(map(text_as("url"), given if isinstance(given, list) else [given]))


Targets = Annotated[
    list[Target],
    BeforeValidator(_as_targets, json_schema_input_type=Union[str, Target, list[Union[str, Target]]]),
]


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


Statistic = Literal["mean", "ratio", "change_pct", "p_value", "p_adjusted", "a12", "outcome"]


class ReportTable(Config):
    """A table with which the suite's report opens. Its fields are those that `compare --by` takes."""

    title: Text
    """Its heading."""
    note: Text = ""
    """What a reader should know of its figures."""
    rows: list[Text] = []
    """The fields that name a row. Any other in which the trials differ is added."""
    columns: list[Text] = []
    """The fields whose values become columns. Without any, the metrics do."""
    metrics: Annotated[list[Text], Field(min_length=1)]
    """Metrics to average, or MLPerf's `score_minutes`, `score_energy_j` and `score_gpu_energy_j`."""
    baseline: list[Text] = []
    """What the figures are compared with: `FIELD=VALUE`, or `FIELD` for the value that `compare` takes."""
    show: Annotated[list[Statistic], Field(min_length=1)] = ["mean", "ratio", "outcome"]
    """What to show: the mean or score, and what of its comparison with the baseline."""
    ignore: list[Text] = []
    """Fields that may differ along a row, and from the baseline. With `job`, so may the jobs' labels."""

    @model_validator(mode="after")
    def _has_each_field_once(self) -> Self:
        for name in set(self.rows) & set(self.columns):
            raise ValueError(f"{name!r} is in both rows and columns; remove one")
        return self

    @property
    def baseline_values(self) -> dict[str, str | None]:
        """The baseline's fields, each with its value if one was given."""
        return {name: value or None for name, _, value in (text.partition("=") for text in self.baseline)}

    @property
    def fields(self) -> list[str]:
        """The fields of its rows, its columns and its baseline."""
        return list(dict.fromkeys([*self.rows, *self.columns, *self.baseline_values]))


class Suite(Conditions):
    """The contents of a suite's file: its jobs, and where, when and how often to run them."""

    name: Name
    """Letters, digits, `_`, `-` and `.`, up to 64. It names the DAG."""
    description: Text = ""
    """Shown in Airflow."""
    schedule: Schedule | None = None
    """Five cron fields, or `@hourly`, `@daily`, `@weekly`, `@monthly` or `@yearly`. Missed runs are not made
    up."""
    timezone: Timezone = "UTC"
    """The zone of `schedule` and `stop_at`."""
    hosts: Annotated[list[Text], Field(min_length=1)] = ["local"]
    """Names or labels from the fleet. Each host runs every trial."""
    repetitions: PositiveCount | UntilPrecise = 3
    """Trials of each case on each host: a count, or a rule that repeats until the mean is precise."""
    warmup_trials: Annotated[Count, Field(le=100)] = 0
    """Trials of each case that run first on each host. They are stored, and join no statistic."""
    each_node: bool = False
    """On a pool, run every trial on every node, not on whichever is free."""
    seed: Annotated[Count, Field(lt=2**31)] | None = None
    """Seeds the shuffling of the cases in each round. By default each campaign has its own."""
    min_usable_pct: float = Field(80, ge=0, le=100)
    """A campaign fails when fewer of its trials are `trusted` or `suspect`."""
    time_budget_s: Annotated[PositiveFloat, Field(le=1e9)] | None = None
    """A campaign ends after this long, finished or not."""
    stop_at: TimeOfDay | None = None
    """The time of day, such as `"06:30"`, at which a campaign ends, finished or not."""
    load_every_s: PositiveFloat = 300
    """How often a running campaign's finished trials reach the warehouse."""
    confirm: ConfirmOption = None
    """After a night that looks worse, rerun the last good environment against the new one."""
    notify: Annotated[Targets, Field(exclude=True)] = []
    """Whom to tell of changes and failed nights. A URL can be a secret, so no campaign stores this."""
    compare_by: Identifier | None = None
    """A field by which `benchfleet run` compares the campaign's trials at its end."""
    tables: list[ReportTable] | None = None
    """What `benchfleet report --suite` opens with. By default those of the shipped suite of this name."""
    variables: dict[Identifier, DeclaredVariable] = {}
    """Values that `--set` and the trigger form can change, by name."""
    sampling: dict[str, float | Placeholder] = {}
    """How often the sensors are read. The values can be placeholders."""
    resources: dict[Identifier, Resource] = {}
    """Images, checkouts, virtual environments and files that hosts make before a trial, by name."""
    wrappers: dict[Text, Wrapper] = {}
    """Programs to run jobs under, such as tracers, by name."""
    jobs: Annotated[list[Job], Field(min_length=1)]
    """The jobs, with distinct names."""

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        for name, count in Counter(job.name for job in self.jobs).items():
            if count > 1:
                raise ValueError(f"jobs: {count} jobs are named {name!r}; rename one")
        history_names = [name for job in self.jobs for name in {job.name, *job.was}]
        for name in (name for name, count in Counter(history_names).items() if count > 1):
            raise ValueError(f"jobs: two jobs would share the history of {name!r}; remove it from `was`")
        for name in self.all_variables().keys() & set(FORM_FIELDS):
            raise ValueError(f"variables.{name}: the trigger form has a field of that name; rename it")
        for job in self.jobs:
            inputs = {*self.variables, *job.variables, *job.matrix}
            names = Counter([*inputs, *job.derived, *self.resources])
            for name in (name for name, count in names.items() if count > 1):
                raise ValueError(
                    f"jobs[{job.name}]: {{{name}}} has two meanings among the variables, matrix axes, "
                    "derived values and resources; rename one"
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
        """Raises if a login or a secret is outside `env`, since a campaign stores all the rest."""
        refuse_logins(self.model_dump(exclude={"jobs": {"__all__": {"env"}}}), "")
        for name, resource in self.resources.items():
            build_args = resource.build_args if isinstance(resource, ImageBuild) else {}
            for argument in filter(looks_secret, build_args):
                raise BadInput(
                    f"resources.{name}.build_args.{argument}: looks like a secret, and would be stored; "
                    "fetch what needs it as a resource, or build the image yourself and push it"
                )

    def all_variables(self) -> dict[str, Variable]:
        """Returns the variables of the suite and of its jobs, by name. The suite's own definition wins."""
        return {name: v for job in self.jobs for name, v in job.variables.items()} | self.variables


def refuse_logins(block: Any, key: str) -> None:
    """Raises if a URL anywhere in the block has a password or token. `key` locates the block."""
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
