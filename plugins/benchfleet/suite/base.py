"""Field types that suites and the fleet share, and the stable forms of values: hashes, JSON and case
names.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Callable
from datetime import datetime, time, timedelta
from typing import Annotated, Any, Union
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
    model_validator,
)

from benchfleet.clock import UTC
from benchfleet.errors import suggest
from benchfleet.suite.placeholders import as_text


class Config(BaseModel):
    """A block of a file that users write. It is immutable, and refuses unknown keys."""

    # Inputs stay out of errors because a job's environment can hold secrets.
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, block: Any) -> Any:
        """Refuses unknown keys, and drops those with nothing after them, which YAML reads as null."""
        if not isinstance(block, dict):
            return {} if block is None else block
        for key in block:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {suggest(str(key), cls.model_fields)}")
        return {k: v for k, v in block.items() if v is not None or cls.model_fields[k].default is None}


class SpelledScalar(str):
    """A number or truth value as it was typed, such as 1e-3. Only a text field keeps the spelling."""

    value: bool | int | float


def _single(value: Any) -> Any:
    value = value.value if isinstance(value, SpelledScalar) else value
    if isinstance(value, dict):
        raise ValueError('expected one value; put placeholders in quotes, as in "{name}"')
    if not isinstance(value, (bool, int, float, str)):
        raise ValueError("expected one value: text, a number, true or false")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("is not a finite number; put it in quotes to pass it as text")
    if isinstance(value, str) and "\0" in value:
        raise ValueError("holds a NUL character; remove it")
    return value


def _text(value: Any) -> str:
    return str(value) if isinstance(value, SpelledScalar) else as_text(_single(value))


def _argument_list(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError("no shell splits this; write a list of arguments, as in [python, train.py]")
    return value


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    return value


def _plain_name(name: str) -> str:
    if not (name[:1].isalnum() and name.isascii() and all(c.isalnum() or c in "_-." for c in name)):
        raise ValueError(f"{name!r} names a DAG and a folder; use only letters, digits, '_', '-' and '.'")
    if ".." in name:
        raise ValueError(f"{name!r} names a DAG and a folder; remove the '..'")
    return name


def _identifier(name: str) -> str:
    if not (name.isidentifier() and name.isascii()):
        raise ValueError(f"{name!r} can't be a placeholder; use only letters, digits and '_'")
    return name


def _time_of_day(value: Any) -> Any:
    # Left to pydantic, 6 would be six seconds past midnight.
    if isinstance(value, str) and (clock := re.fullmatch(r"(\d\d?):(\d\d)(?::(\d\d))?", value)):
        return time(int(clock[1]), int(clock[2]), int(clock[3] or 0))
    if not isinstance(value, time):
        raise ValueError('is not a time of day; write it as in "06:30"')
    return value


def _timezone(name: str) -> str:
    try:
        if name != "UTC":  # A host may have no database of time zones.
            ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"unknown time zone {name!r}; use a name such as Europe/Paris") from None
    return name


Scalar = Annotated[Union[bool, int, float, str], BeforeValidator(_single)]
Text = Annotated[str, BeforeValidator(_text, json_schema_input_type=Scalar)]
Arguments = Annotated[list[Text], BeforeValidator(_argument_list)]
Command = Annotated[Arguments, Field(min_length=1)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
PositiveCount = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Placeholder = Annotated[str, Field(pattern=r"^\{\w+\}$")]
Name = Annotated[Text, Field(max_length=64), AfterValidator(_plain_name)]
Identifier = Annotated[str, AfterValidator(_identifier)]
TimeOfDay = Annotated[time, BeforeValidator(_time_of_day), WithJsonSchema({"type": "string"})]
Timezone = Annotated[str, AfterValidator(_timezone)]


def text_as(key: str) -> Callable[[Any], Any]:
    """Returns a validator that reads plain text as short for the block `{key: text}`."""
    return lambda block: {key: block} if isinstance(block, str) else block


def next_occurrence(time_of_day: time, after: datetime, timezone: str) -> datetime:
    """Returns when the clocks in a time zone next show a time of day."""
    local = after.astimezone(ZoneInfo(timezone))
    today = datetime.combine(local.date(), time_of_day, local.tzinfo)
    return (today if today > local else today + timedelta(days=1)).astimezone(UTC)


def digest(value: Any, length: int = 16) -> str:
    """Returns a stable short hash of JSON-like data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:length]


def canonical_json(value: Any) -> str:
    """Returns JSON with sorted keys, so that equal values are equal text."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def case_name(suite: str | None, job: str | None, parameters: str | None, tuning: str | None = None) -> str:
    """Returns a case's name for people, such as `nightly/train (model=resnet50)`, from its stored columns."""
    values = "; ".join(filter(None, map(settings_in_words, (parameters, tuning))))
    return "/".join(filter(None, (suite, job))) + (f" ({values})" if values else "")


def settings_in_words(settings: str | None) -> str:
    """Returns a stored JSON object as `name=value, name=value`."""
    values = json.loads(settings) if isinstance(settings, str) else {}
    return ", ".join(f"{name}={value}" for name, value in values.items())
