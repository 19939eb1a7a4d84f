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
from benchfleet.schema.measurement import LATER_COLUMNS, Result
from benchfleet.stats.compare.matching import SHORT_NAMES, is_replaced_by_parameter
from benchfleet.stats.trials import as_text, json_object
from benchfleet.store.warehouse.histories import with_other_names
from benchfleet.store.warehouse.schema import campaigns, case_statistics, trials

Condition = sa.ColumnElement[bool]
NO_VALUE, LATEST = "none", "latest"
_OPTIONS = {"campaign": "campaign_id", "case": "case_id"}


class EmptyCampaign(BadInput):
    """It exists, and has no trial in the warehouse."""


def several(given: object) -> list[str]:
    """No value, one, or any collection of them."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return [str(value) for value in given]
    return [] if given is None else [str(given)]


@dataclass(frozen=True)
class Filter:
    """A trial must have one of the values of every field, and start from `since` up to and including `until`.

    A field is a column of `results` or a parameter. The value `none` also stands for NULL.
    """

    values: Mapping[str, Sequence[str]] = field(default_factory=dict)
    since: datetime | None = None
    until: datetime | None = None
    hidden_suites: frozenset[str] = frozenset()
    """Those that the reader may not see. The empty name stands for trials with no suite."""

    @classmethod
    def parse(cls, assignments: Sequence[str], since: str | None = None, until: str | None = None) -> Self:
        """From `FIELD=VALUE` and ISO dates or times, as a user types them."""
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
        """From the commands' options, or the same as keywords. `where` may also be a mapping."""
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

    def with_peers_and_past(self, connection: sa.Connection) -> Self:
        """A change is judged against earlier nights and other hosts, even where those are not to be shown."""
        values = {name: own for name, own in self.values.items() if name != "host"}
        return replace(self, values=values, since=None).with_other_job_names(connection)

    def with_other_job_names(self, connection: sa.Connection) -> Self:
        if "job" not in self.values:
            return self
        return replace(self, values={**self.values, "job": with_other_names(connection, self.values["job"])})

    def visible(self, table: sa.FromClause) -> list[Condition]:
        """On any table with a column `suite`."""
        hidden = self.hidden_suites
        return [sa.func.coalesce(table.c.suite, "").not_in(hidden)] if hidden else []

    def has_host(self, host: str | None) -> bool:
        return "host" not in self.values or (host or NO_VALUE) in self.values["host"]

    def conditions(self, connection: sa.Connection) -> list[Condition]:
        """On the table `trials`."""
        fields = _Fields(connection)
        found = [sa.or_(*(fields.equals(name, v) for v in values)) for name, values in self.values.items()]
        # SQLite compares the digits and ignores the zone.
        if self.since:
            found.append(trials.c.started_at >= self.since.astimezone(UTC))
        if self.until:
            found.append(trials.c.started_at <= self.until.astimezone(UTC))
        return [*found, *self.visible(trials)]

    def refuse_unknown_values(self, connection: sa.Connection) -> None:
        """A misspelt job beside a right one would otherwise drop out of a gate unnoticed."""
        fields, any_trial = _Fields(connection), sa.select(trials.c.trial_id).where(*self.visible(trials))
        for name, values in self.values.items():
            for value in values:
                if connection.scalar(any_trial.where(fields.equals(name, value)).limit(1)):
                    continue
                own = campaigns.select().where(campaigns.c.campaign_id == value, *self.visible(campaigns))
                if name == "campaign_id" and (row := connection.execute(own).first()):
                    why = row.problem or ("" if row.finished_at else "It has not finished.")
                    raise EmptyCampaign(f"campaign {value} has loaded no trial. {why}".strip())
                raise BadInput(f"no trial has {name} {value!r}")

    def with_latest_named(self, connection: sa.Connection) -> Self:
        """The campaign `latest` is the newest that the other filters allow, and that is no experiment."""
        if LATEST not in (asked := self.values.get("campaign_id", ())):
            return self
        others = replace(self, values={k: v for k, v in self.values.items() if k != "campaign_id"})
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
        found = [
            *connection.execute(latest),
            *connection.execute(nights.order_by(ran.started_at.desc()).limit(1)),
        ]
        if not found:
            raise BadInput("campaign is `latest`, and no campaign with a date matches the other filters")
        newest = max(found, key=lambda row: in_utc(row.started_at)).campaign_id
        named = [newest if value == LATEST else value for value in asked]
        return replace(self, values={**self.values, "campaign_id": named})


class _Fields:
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def equals(self, name: str, value: str) -> Condition:
        if name in Result.model_fields:
            if name in LATER_COLUMNS and (cases := self._cases_with(name)):
                in_column = trials.c.case_id.not_in(cases) & _column_equals(trials.c[name], value)
                return in_column | (trials.c.case_id.in_(cases) & self._parameter_equals(name, value))
            is_asked_for = is_replaced_by_parameter(name) and value != NO_VALUE
            asked_for = [self._parameter_equals(name, value)] if is_asked_for else []
            return sa.or_(_column_equals(trials.c[name], value), *asked_for)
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
    if given is None:
        return None
    with suppress(ValueError):
        return datetime.combine(date.fromisoformat(given), time_of_a_date, UTC)
    with suppress(ValueError, OverflowError):
        return in_utc(datetime.fromisoformat(given))
    raise BadInput(f"{name} is {given!r}; give a date or time such as 2025-03-01 or 2025-03-01T14:30+01:00")
