"""benchfleet's own JSON lines."""

import json
from collections.abc import Iterable
from dataclasses import fields

from pydantic import TypeAdapter, ValidationError

from benchfleet.model.event import Event

_KEYS = {field.name for field in fields(Event)}
_EVENT = TypeAdapter(Event)


class JsonLines:
    marker = "{"

    def parse(self, line: str) -> Iterable[Event]:
        try:
            reported = json.loads(line[line.index("{") :])
        except (ValueError, RecursionError):
            return ()
        if not reported.keys() & _KEYS - {"time"}:
            return ()
        if isinstance(reported.get("time"), str):  # A structured logger's own date.
            del reported["time"]
        if isinstance(reported.get("framework_version"), int | float):
            reported["framework_version"] = str(reported["framework_version"])
        try:
            return (_EVENT.validate_python(reported),)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(f"{problem['loc'][0]}: {problem['msg']}") from None
