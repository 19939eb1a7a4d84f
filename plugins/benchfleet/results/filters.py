"""Which trials to read. Names are looked up among the columns and parameters, and values are always bound."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, time
from functools import cached_property
from typing import Any, Self

import sqlalchemy as sa
from pydantic import TypeAdapter, ValidationError

from benchfleet.clock import in_utc
from benchfleet.errors import BadInput, suggest
from benchfleet.schema.measurement import Result
from benchfleet.stats.compare.matching import SHORT_NAMES, is_replaced_by_parameter
from benchfleet.stats.trials import CASE, as_text, json_object
from benchfleet.store.warehouse.histories import with_other_names
from benchfleet.store.warehouse.schema import campaigns, case_statistics, exclusions, trials

Condition = sa.ColumnElement[bool]
NO_VALUE, LATEST = "none", "latest"
SAMPLE_SOURCE = "sample"
"""The `source`, and also the suite, of the trials that `benchfleet sample` loads."""
_OPTIONS = {"campaign": "campaign_id", "case": "case_id"}


class EmptyCampaign(BadInput):
    """A campaign that exists, and has no trial in the warehouse."""


class AllExcluded(BadInput):
    """A filter whose trials have all been excluded. The message has the notes that say why."""


def several(given: object) -> list[str]:
    """Returns as a list of strings an argument that is None, one value, or any collection of values."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return [str(value) for value in given]
    return [] if given is None else [str(given)]


@dataclass(frozen=True)
class Filter:
    """A choice of trials, by the values of their fields and by when they started.

    A trial must have one of the values of every field, and start from `since` up to and including `until`.
    A field is a column of `results` or a parameter. The value `none` also stands for NULL.
    """

    values: Mapping[str, Sequence[str]] = field(default_factory=dict)
    since: datetime | None = None
    until: datetime | None = None
    hidden_suites: frozenset[str] = frozenset()
    """Those that the reader may not see. The empty name stands for trials with no suite."""
    without_sample: bool = False
    """Set by `checked`, so that the sample's slowdown and sick host never count among the user's own."""

    @classmethod
    def parse(cls, assignments: Sequence[str], since: str | None = None, until: str | None = None) -> Self:
        """Returns the filter for `FIELD=VALUE` and ISO dates or times, as a user types them."""
        values: dict[str, list[str]] = {}
        for assignment in assignments:
            name, equals, value = assignment.partition("=")
            if not (name and equals) or "\0" in assignment:
                raise BadInput(f"the filter {assignment!r} is not FIELD=VALUE")
            values.setdefault(name, []).append(value)
        parsed = cls(values, moment("since", since), moment("until", until, time.max))
        if parsed.since and parsed.until and parsed.since > parsed.until:
            raise BadInput(f"since ({since}) is after until ({until})")
        return parsed

    @classmethod
    def of(cls, where: Any = None, since: object = None, until: object = None, **fields: Any) -> Self:
        """Returns the filter for the commands' options, given as keywords. `where` may also be a mapping."""
        fields = {_OPTIONS.get(name, name): given for name, given in fields.items()}
        named = [*fields.items(), *(where.items() if isinstance(where, Mapping) else ())]
        for name, given in named:
            if not (given is None or several(given)):
                raise BadInput(f"the filter {name} has no value, so nothing could match it")
        assignments = [f"{name}={value}" for name, given in named for value in several(given)]
        if isinstance(where, Mapping):
            assignments += [f"{name}={NO_VALUE}" for name, given in where.items() if given is None]
        else:
            assignments += several(where)
        return cls.parse(assignments, *(None if at is None else str(at) for at in (since, until)))

    def checked(self, connection: sa.Connection, may_be_empty: bool = False) -> Self:
        """Returns the filter as a user means it: with `latest` named, and the sample left out of their own.

        Raises for a value that no trial has, and for a filter whose trials were all excluded. With
        `may_be_empty`, it allows excluded trials and a campaign that has loaded none.
        """
        resolved = replace(self, without_sample=self._would_mix_in_the_sample(connection))
        resolved = resolved.with_latest_named(connection)
        with suppress(*[EmptyCampaign] * may_be_empty):
            resolved.refuse_unknown_values(connection)
        if not may_be_empty:
            resolved._refuse_if_all_excluded(connection)
        return resolved

    def without(self, name: str) -> Self:
        """Returns the filter with any value allowed for this field."""
        return replace(self, values={key: values for key, values in self.values.items() if key != name})

    def narrowed(self, **values: Sequence[str]) -> Self:
        """Returns the filter with these values in place of any that it had for their fields."""
        return replace(self, values={**self.values, **values})

    def with_peers_and_past(self, connection: sa.Connection) -> Self:
        """Returns the filter widened to the other hosts and earlier nights, which a change is held to."""
        return replace(self.without("host"), since=None).with_other_job_names(connection)

    def with_other_job_names(self, connection: sa.Connection) -> Self:
        """Returns the filter widened to the names that its jobs had before a rename, or got after one."""
        if "job" not in self.values:
            return self
        return self.narrowed(job=with_other_names(connection, self.values["job"]))

    def visible(self, table: sa.FromClause) -> list[Condition]:
        """Returns the conditions that leave out hidden suites and the sample, on any table with a `suite`."""
        conditions: list[Condition] = []
        if self.hidden_suites:
            conditions.append(sa.func.coalesce(table.c.suite, "").not_in(self.hidden_suites))
        if self.without_sample:
            key, sample = "campaign_id" if "campaign_id" in table.c else "case_id", trials.alias()
            conditions.append(table.c[key].not_in(sa.select(sample.c[key]).where(*_is_sample(sample))))
        return conditions

    def has_host(self, host: str | None) -> bool:
        """Returns whether the filter allows this host."""
        return "host" not in self.values or (host or NO_VALUE) in self.values["host"]

    def conditions(self, connection: sa.Connection) -> list[Condition]:
        """Returns the whole filter as conditions on the table `trials`."""
        fields = _Fields(connection)
        conditions = [
            sa.or_(*(fields.equals(name, value) for value in values)) for name, values in self.values.items()
        ]
        # SQLite compares the digits and ignores the zone.
        if self.since:
            conditions.append(trials.c.started_at >= self.since.astimezone(UTC))
        if self.until:
            conditions.append(trials.c.started_at <= self.until.astimezone(UTC))
        return [*conditions, *self.visible(trials)]

    def refuse_unknown_values(self, connection: sa.Connection) -> None:
        """Raises for a value that no trial has, as a misspelt job would drop out of a gate unnoticed."""
        fields, allowed = _Fields(connection), Filter(hidden_suites=self.hidden_suites)
        for name, values in self.values.items():
            for value in values:
                if _any_trial(connection, fields.equals(name, value), *allowed.visible(trials)):
                    continue
                query = campaigns.select().where(
                    campaigns.c.campaign_id == value, *allowed.visible(campaigns)
                )
                if name == "campaign_id" and (row := connection.execute(query).first()):
                    why = row.problem or ("" if row.finished_at else "It has not finished.")
                    raise EmptyCampaign(f"campaign {value} has loaded no trial. {why}".strip())
                raise BadInput(f"no trial has {name} {value!r}")

    def exclusions_in_words(self, connection: sa.Connection) -> list[str]:
        """Returns a sentence for each exclusion of trials that the filter matches, the newest first."""
        is_named = sa.exists().where(
            trials.c.campaign_id == exclusions.c.campaign_id,
            trials.c.trial_id == sa.func.coalesce(exclusions.c.trial_id, trials.c.trial_id),
            *self.conditions(connection),
        )
        rows = connection.execute(
            exclusions.select().where(is_named).order_by(exclusions.c.recorded_at.desc())
        )
        return [
            f"{f'Trial {row.trial_id}' if row.trial_id else f'Campaign {row.campaign_id}'} "
            f"was excluded on {in_utc(row.recorded_at):%Y-%m-%d}: {row.note}"
            + (f" (by {row.recorded_by})" if row.recorded_by else "")
            for row in rows
        ]

    def _refuse_if_all_excluded(self, connection: sa.Connection) -> None:
        if _any_trial(connection, trials.c.set_aside.is_(None), *self.conditions(connection)):
            return
        if sentences := self.exclusions_in_words(connection):
            raise AllExcluded("\n".join(["every trial that matches was excluded.", *sentences[:5]]))

    def _would_mix_in_the_sample(self, connection: sa.Connection) -> bool:
        """Whether the sample is loaded beside the user's own trials, and no value names the sample alone."""
        if not _any_trial(connection, *_is_sample(trials)):
            return False
        fields, is_users = _Fields(connection), trials.c.source != SAMPLE_SOURCE
        named = (
            fields.equals(name, value)
            for name, values in self.values.items()
            for value in values
            if (name, value) != ("campaign_id", LATEST)
        )
        return all(_any_trial(connection, is_users, condition) for condition in (sa.true(), *named))

    def with_latest_named(self, connection: sa.Connection) -> Self:
        """Returns the filter with an id in place of the campaign `latest`.

        That is the newest campaign that the other filters allow, and that is no experiment.
        """
        if LATEST not in (asked := self.values.get("campaign_id", ())):
            return self
        others = self.without("campaign_id")
        is_experiment = sa.func.coalesce(trials.c.set_aside, "").in_(("ab", "bisect"))
        query = sa.select(trials.c.campaign_id).where(*others.conditions(connection), ~is_experiment)
        dated = query.where(trials.c.started_at.is_not(None)).order_by(trials.c.started_at.desc())
        latest = dated.add_columns(trials.c.started_at).limit(1)
        # A campaign in which nothing ran has no dated trial, and must not give way to an older one.
        ran = campaigns.c
        nights = sa.select(ran.campaign_id, ran.started_at).where(
            ran.experiment.is_(None),
            ran.campaign_id.in_(query) if others.values.keys() - {"suite"} else sa.true(),
            ran.suite.in_(others.values["suite"]) if "suite" in others.values else sa.true(),
            ran.started_at <= self.until.astimezone(UTC) if self.until else sa.true(),
            *self.visible(campaigns),
        )
        candidates = [
            *connection.execute(latest),
            *connection.execute(nights.order_by(ran.started_at.desc()).limit(1)),
        ]
        if not candidates:
            raise BadInput("campaign is `latest`, and no campaign with a date matches the other filters")
        newest = max(candidates, key=lambda row: in_utc(row.started_at)).campaign_id
        return self.narrowed(campaign_id=[newest if value == LATEST else value for value in asked])


def _is_sample(table: sa.FromClause) -> list[Condition]:
    # The source alone would say so, but only the suite has an index.
    return [table.c.suite == SAMPLE_SOURCE, table.c.source == SAMPLE_SOURCE]


def _any_trial(connection: sa.Connection, *conditions: Condition) -> bool:
    return connection.scalar(sa.select(trials.c.trial_id).where(*conditions).limit(1)) is not None


class _Fields:
    """Turns a field's name and a value into a condition on `trials`."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def equals(self, name: str, value: str) -> Condition:
        if name in Result.model_fields:
            in_column = _column_equals(trials.c[name], value)
            if not (is_replaced_by_parameter(name) and (cases := self._cases_with(name))):
                return in_column
            in_parameter = trials.c.case_id.in_(cases) & self._parameter_equals(name, value)
            # A label says what its parameter came to, as `batch_size: max` comes to 96, so both count.
            is_label = name in CASE
            return in_parameter | (in_column if is_label else trials.c.case_id.not_in(cases) & in_column)
        parameters = {key for of_case in self._parameters.values() for key in of_case}
        if (parameter := name.removeprefix("parameters.")) in parameters:
            return self._parameter_equals(parameter, value)
        if name in SHORT_NAMES:
            return _column_equals(trials.c[SHORT_NAMES[name]], value)
        known = {*Result.model_fields, *SHORT_NAMES, *parameters}
        raise BadInput(f"{name!r} is neither a column of results nor a parameter; {suggest(name, known)}")

    def _cases_with(self, parameter: str) -> list[str]:
        return [case_id for case_id, of_case in self._parameters.items() if parameter in of_case]

    def _parameter_equals(self, name: str, value: str) -> Condition:
        cases = self._parameters.items()
        return trials.c.case_id.in_([case_id for case_id, of_case in cases if _is(of_case.get(name), value)])

    @cached_property
    def _parameters(self) -> dict[str, dict[str, Any]]:
        """By case. Matching here treats any name and any JSON value alike on both databases."""
        query = sa.select(case_statistics.c.case_id, case_statistics.c.parameters).distinct()
        return {row.case_id: json_object(row.parameters) for row in self._connection.execute(query)}


def _is(parameter: Any, value: str) -> bool:
    if parameter is None or isinstance(parameter, bool):
        return value.lower() == (NO_VALUE if parameter is None else str(parameter).lower())
    if isinstance(parameter, int | float):
        with suppress(ValueError):
            return parameter == (int(value) if value.isdecimal() else float(value))
    return as_text(parameter) == value


def _column_equals(column: sa.Column[Any], value: str) -> Condition:
    unset = [column.is_(None)] if value == NO_VALUE else []
    try:
        typed = TypeAdapter(column.type.python_type).validate_python(value)
    except ValidationError:
        return sa.or_(sa.false(), *unset)
    if isinstance(typed, datetime):
        typed = in_utc(typed)
    elif isinstance(typed, int) and typed.bit_length() > 63:
        return sa.false()
    return sa.or_(column == typed, *unset)


def moment(name: str, given: str | None, time_of_a_date: time = time.min) -> datetime | None:
    """Returns the UTC time for an ISO date or time that a user gave to the option `name`."""
    if given is None:
        return None
    with suppress(ValueError):
        return datetime.combine(date.fromisoformat(given), time_of_a_date, UTC)
    with suppress(ValueError, OverflowError):
        return in_utc(datetime.fromisoformat(given))
    raise BadInput(f"{name} is {given!r}; give a date or time such as 2025-03-01 or 2025-03-01T14:30+01:00")
