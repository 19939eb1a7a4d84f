"""A suite: the jobs that a campaign repeats."""

from collections import Counter
from datetime import UTC, datetime, time
from typing import Annotated, Self

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from benchfleet.model.base import Count, Identifier, Name, Placeholder, PositiveCount, Text, Timezone
from benchfleet.model.conditions import Conditions, UntilPrecise
from benchfleet.model.job import Job, Wrapper
from benchfleet.model.resources import Resource
from benchfleet.model.variables import DeclaredVariable, Variable

FORM_FIELDS = ("jobs", "hosts", "repetitions", "note", "seed", "resume")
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
    description: str = ""
    schedule: Schedule | None = None
    timezone: Timezone = "UTC"
    hosts: Annotated[list[Text], Field(min_length=1)] = ["local"]
    """Names or labels from the fleet."""
    repetitions: PositiveCount | UntilPrecise = 3
    seed: Annotated[Count, Field(lt=2**31)] | None = None
    """Of the order of trials. By default each campaign has its own."""
    min_usable_pct: float = Field(80, ge=0, le=100)
    """A campaign fails when fewer of its trials are `trusted` or `suspect`."""
    time_budget_s: PositiveFloat | None = None
    stop_at: time | None = None
    """The time of day at which a campaign ends, finished or not."""
    load_every_s: PositiveFloat = 300
    """How often a running campaign's finished trials reach the warehouse."""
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
        for name in self.all_variables().keys() & set(FORM_FIELDS):
            raise ValueError(f"variables.{name}: the trigger form has a field of that name; rename it")
        return self

    def job(self, name: str) -> Job:
        return next(job for job in self.jobs if job.name == name)

    def all_variables(self) -> dict[str, Variable]:
        return {name: v for job in self.jobs for name, v in job.variables.items()} | self.variables
