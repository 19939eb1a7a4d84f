"""The form that Airflow shows when someone triggers a suite."""

from typing import Any

from airflow.sdk import Param

from benchfleet.suite.experiment import (
    DEFAULT_CONFIDENCE_PCT,
    DEFAULT_MAX_TRIALS,
    DEFAULT_THRESHOLD_PCT,
    form_field,
)
from benchfleet.suite.fleet import Fleet
from benchfleet.suite.placeholders import as_text
from benchfleet.suite.suite import Repository, Suite
from benchfleet.suite.variables import Variable

_AB, _BISECT, _TUNE, _BOTH = "A/B", "Bisect", "Tune", "Options of A/B, Bisect and Tune"
# Each has its section, title, type and description.
_EXPERIMENT_FIELDS: dict[str, tuple[str, str, type, str]] = {
    "vary": (_AB, "Vary", str, "NAME=A,B runs two values of a variable in pairs. A is the baseline."),
    "fail_above_pct": (_AB, "Fail above, %", float, f"{DEFAULT_THRESHOLD_PCT:g} by default."),
    "allow_changed": (_AB, "Allow changed", bool, "B's code is meant to do other work or learn otherwise."),
    "bisect_vary": (
        _BISECT,
        "Ordered values",
        str,
        "NAME=V1,V2,… searches a variable's values, from good to bad.",
    ),
    "resource": (_BISECT, "Repository", str, "The resource whose commits are searched."),
    "good": (_BISECT, "Good revision", str, "A branch, a tag or a commit."),
    "bad": (_BISECT, "Bad revision", str, "A later one."),
    "change": (_BISECT, "Change", str, "The id from an alert, in place of the fields above."),
    "confidence_pct": (_BISECT, "Confidence, %", float, f"{DEFAULT_CONFIDENCE_PCT:g} by default."),
    "tune": (_TUNE, "Tune", bool, "Searches for speed-ups of one case that leave its learning as it is."),
    "tune_vary": (_TUNE, "Values to try", list, "NAME=V1,V2,… for a variable, one a line. V1 is today's."),
    "total_steps": (_TUNE, "Total steps", float, "Of the whole run, for its hours, energy and cost."),
    "total_tokens": (_TUNE, "Total tokens", float, "In place of the steps."),
    "price_usd_per_hour": (_TUNE, "Price, USD an hour", float, "In place of the host's."),
    "metric": (_BOTH, "Metric", str, "By default throughput, or duration_s if the job reports none."),
    "where": (_BOTH, "Only cases where", list, "NAME=VALUE, one a line."),
    "max_trials": (
        _BOTH,
        "Most trials",
        int,
        "By default {ab} for each case, or {bisect} for a bisection or a tuning.".format_map(
            DEFAULT_MAX_TRIALS
        ),
    ),
    "time_budget_s": (_BOTH, "Time budget, s", float, "In place of the suite's."),
}


_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
_NUMBERS = {
    int: (r"[+-]?[0-9]+", "a whole number, such as 32"),
    float: (r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", "a number, such as 0.05 or 1e-4"),
}


def form(suite: Suite, fleet: Fleet) -> dict[str, Param]:
    """Returns the fields of a suite's trigger form."""
    jobs = [job.name for job in suite.jobs]
    hosts = fleet.all_hosts()
    choices = [*hosts, *sorted({label for host in hosts.values() for label in host.labels} - hosts.keys())]
    fixed = str(suite.repetitions) if isinstance(suite.repetitions, int) else None
    fields = {
        "jobs": Param(jobs, "Which jobs to run.", title="Jobs", **_multi_select(jobs)),
        "hosts": Param(
            suite.hosts, "Names or labels from the fleet.", title="Hosts", **_multi_select(choices)
        ),
        "repetitions": Param(
            fixed,
            "Of each case on each host: 1 or more.",
            title="Repetitions",
            **_number(["integer", "null"], "0*[1-9][0-9]*", "a whole number of 1 or more", minimum=1),
        ),
        # Given `maxLength` directly, the browser would cut a longer note short.
        "note": Param(
            None,
            "Stored with every trial.",
            title="Note",
            type=["string", "null"],
            **_expecting("a note of at most 2,000 characters", maxLength=2000),
        ),
    }
    for name, variable in suite.all_variables().items():
        # Where jobs have defaults of their own, an empty field keeps each.
        has_one_default = all(job.variables.get(name, variable) == variable for job in suite.jobs)
        fields[name] = _variable_field(variable, has_one_default)
    fields |= _experiment_fields(suite)
    rare: dict[str, Any] = {"section": "Repeat or resume"}
    return fields | {
        "seed": Param(
            None,
            "Repeats an earlier order of trials. It is taken modulo 2³¹.",
            title="Seed",
            **_number(["integer", "null"], "[0-9]+", "a whole number of 0 or more", minimum=0),
            **rare,
        ),
        "resume": Param(
            None,
            "A campaign's id or its run's. Its unfinished trials are run, and the other fields are ignored.",
            title="Resume",
            type=["string", "null"],
            **rare,
        ),
    }


def form_of_broken_suite(error: str) -> dict[str, Param]:
    """Returns a form that shows the suite's error in place of its fields."""
    return {
        "error": Param(
            error[:2000],
            "Mend the suite's file, and this form comes back.",
            title="This suite can't run",
            type=["string", "null"],
            format="multiline",
        )
    }


def _experiment_fields(suite: Suite) -> dict[str, Param]:
    """Returns the fields of those experiments that the suite can use. Left empty, they do nothing."""
    has_variables = bool(suite.all_variables())
    has_commits = any(isinstance(resource, Repository) for resource in suite.resources.values())
    is_usable = dict.fromkeys((_AB, "bisect_vary", "tune_vary"), has_variables) | {_TUNE: True, _BOTH: True}
    is_usable |= dict.fromkeys(("resource", "good", "bad", "change"), has_commits)
    return {
        form_field(name): Param(description=description, title=title, section=section, **_optional(kind))
        for name, (section, title, kind, description) in _EXPERIMENT_FIELDS.items()
        if is_usable.get(name, is_usable.get(section, has_variables or has_commits))
    }


def _variable_field(variable: Variable, has_one_default: bool) -> Param:
    kind = _JSON_TYPES[variable.item_type]
    default = variable.for_form(variable.default) if has_one_default else None
    choices = variable.choices if has_one_default else None
    description = variable.description
    if isinstance(variable.default, list):
        schema = _multi_select([as_text(choice) for choice in choices]) if choices else {}
        schema["type"] = ["array", "null"]
        if not choices and (number := _NUMBERS.get(variable.item_type)):
            schema["items"] = _expecting("numbers, as in 8,16", pattern=f"^[ ,]*({number[0]}([ ,]+|$))*$")
        description = f"{description} Left empty, it keeps its default.".strip()
    else:
        is_optional = default in (None, "")
        types = [kind, "null"] if is_optional else [kind]
        schema = {"type": types if is_optional else kind}
        if choices:
            schema["enum"] = [*map(variable.for_form, choices), *([None] if is_optional else [])]
        elif number := _NUMBERS.get(variable.item_type):
            default = None if default is None else as_text(default)
            schema = _number(types, *number)
    return Param(default, description or None, section="Variables", **schema)


def _optional(kind: type) -> dict[str, Any]:
    """Returns the default and the schema of a field that can be left as it is: empty, or switched off."""
    if kind is bool:
        return {"default": False, "type": "boolean"}
    types = [_JSON_TYPES.get(kind, "array"), "null"]
    return {"default": None} | (_number(types, *_NUMBERS[kind]) if kind in _NUMBERS else {"type": types})


def _number(json_types: list[str], pattern: str, expected: str, **rules: Any) -> dict[str, Any]:
    """A text field that takes only numbers. A run's config can hold a JSON number too.

    Airflow's field for numbers drops the keys that it doesn't expect, so that 1e-4 becomes 14. Its field for
    several types rewrites the text at each key, so that 0.05 becomes 05. `examples` turns that one off, and
    the first type then chooses the field.
    """
    rules["pattern"] = f"^ *{pattern} *$"
    return {"type": ["string", *json_types], "examples": [], **_expecting(expected, **rules)}


def _expecting(words: str, **rules: Any) -> dict[str, Any]:
    """Returns a schema that fails with "WORDS was expected", since Airflow shows the validator's message."""
    return {"if": rules, "else": {"const": words}}


def _multi_select(choices: list[str]) -> dict[str, Any]:
    # `examples` makes the widget, and `items` validates it.
    return {"type": "array", "examples": choices, "items": {"type": "string", "enum": choices}, "minItems": 1}
