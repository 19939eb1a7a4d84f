"""The trigger form's fields for `ab` and `bisect`. Left empty, they leave the run an ordinary campaign."""

from collections.abc import Callable
from typing import Any

from airflow.sdk import Param

from benchfleet.suite.experiment import (
    DEFAULT_CONFIDENCE_PCT,
    DEFAULT_MAX_TRIALS,
    DEFAULT_THRESHOLD_PCT,
    form_field,
)
from benchfleet.suite.resources import Repository
from benchfleet.suite.suite import Suite

_AB, _BISECT, _BOTH = "A/B", "Bisect", "Options of A/B and Bisect"
_FIELDS: dict[str, tuple[str, str, type, str]] = {
    "vary": (_AB, "Vary", str, "NAME=A,B runs two values of a variable in pairs. A is the baseline."),
    "fail_above_pct": (_AB, "Fail above, %", float, f"{DEFAULT_THRESHOLD_PCT:g} by default."),
    "resource": (_BISECT, "Repository", str, "The resource whose commits are searched."),
    "good": (_BISECT, "Good revision", str, "A branch, a tag or a commit."),
    "bad": (_BISECT, "Bad revision", str, "A later one."),
    "change": (_BISECT, "Change", str, "The id from an alert, in place of the fields above."),
    "confidence_pct": (_BISECT, "Confidence, %", float, f"{DEFAULT_CONFIDENCE_PCT:g} by default."),
    "metric": (_BOTH, "Metric", str, "By default throughput, or duration_s if the job reports none."),
    "where": (_BOTH, "Only cases where", list, "NAME=VALUE, one a line."),
    "max_trials": (
        _BOTH,
        "Most trials",
        int,
        f"By default {DEFAULT_MAX_TRIALS['ab']} for each case, or {DEFAULT_MAX_TRIALS['bisect']} for a bisection.",
    ),
    "time_budget_s": (_BOTH, "Time budget, s", float, "In place of the suite's."),
}


def experiment_fields(suite: Suite, schema_of: Callable[[type], dict[str, Any]]) -> dict[str, Param]:
    """Only those that this suite can use."""
    is_wanted = {
        _AB: bool(suite.all_variables()),
        _BISECT: any(isinstance(resource, Repository) for resource in suite.resources.values()),
    }
    is_wanted[_BOTH] = any(is_wanted.values())
    return {
        form_field(name): Param(None, description, title=title, section=section, **schema_of(kind))
        for name, (section, title, kind, description) in _FIELDS.items()
        if is_wanted[section]
    }
