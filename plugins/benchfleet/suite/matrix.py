"""Expanding a job's matrix into cases."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from benchfleet.errors import BadInput, located, suggest
from benchfleet.suite.case import IMPLIED, Case, validated
from benchfleet.suite.conditions import Cooldown
from benchfleet.suite.inputs import names_read_by
from benchfleet.suite.job import Job
from benchfleet.suite.placeholders import as_text, denotes, fill_known, names_in, sole_name
from benchfleet.suite.suite import Suite


def count_combinations(suite: Suite, job: Job, given: Mapping[str, Any]) -> int:
    return math.prod(len(axis) for axis in _axes(job, _variables(suite, job, given)).values())


def expand(suite: Suite, job: Job, given: Mapping[str, Any]) -> Iterator[Case]:
    variables = _variables(suite, job, given)
    axes = _axes(job, variables)
    matches = {f"exclude[{number}]": match for number, match in enumerate(job.exclude)} | {
        "only": job.only or {}
    }
    for key, match in matches.items():
        for name in match.keys() - axes.keys() - variables.keys():
            raise BadInput(f"{key}: unknown key {name!r}; {suggest(name, [*axes, *variables])}")
    identifying = sorted(axes.keys() | (variables.keys() & names_read_by(suite, job, IMPLIED)))
    suite = _with_own_conditions(suite, job, variables)
    for combination in product(*axes.values()):
        values = variables | dict(zip(axes, combination))
        if _matches(job.only or {}, values) and not any(_matches(match, values) for match in job.exclude):
            yield Case(suite, job, {name: values[name] for name in identifying})


def names_used(suite: Suite, job: Job) -> set[str]:
    """All that can change a job's cases, or which of them run."""
    matched = (name for match in (*job.exclude, job.only or {}) for name in match)
    return {*names_read_by(suite, job, IMPLIED), *names_in(job.matrix), *matched}


def _with_own_conditions(suite: Suite, job: Job, variables: Mapping[str, Any]) -> Suite:
    own = {key: fill_known("cooldown", field, variables) for key, field in job.cooldown.items()}
    with located("cooldown"):
        cooldown = validated(Cooldown, dict(suite.cooldown) | own)
    return suite.model_copy(update={"cooldown": cooldown, "tuning": job.tuning or suite.tuning})


def _variables(suite: Suite, job: Job, given: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, variable in (suite.variables | job.variables).items():
        with located(name):
            values[name] = variable.parse(given.get(name, variable.default))
    return values


def _axes(job: Job, variables: Mapping[str, Any]) -> dict[str, list[Any]]:
    axes = {}
    # By name: PostgreSQL reorders a stored campaign's keys, and a trial's position must keep its case.
    for name, axis in sorted(job.matrix.items()):
        if name in variables and sole_name(axis) != name:
            raise BadInput(f"matrix.{name}: a variable has the same name; rename one")
        items = fill_known(f"matrix.{name}", axis, variables)
        items = items if isinstance(items, list) else [items]
        if not items:
            raise BadInput(f"matrix.{name}: {axis} is empty; choose at least one value")
        if len(set(map(as_text, items))) < len(items):
            raise BadInput(f"matrix.{name}: a value is listed twice; remove one")
        axes[name] = items
    return axes


def _matches(match: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    return all(
        any(denotes(one, values[name]) for one in (listed if isinstance(listed, list) else [listed]))
        for name, listed in match.items()
    )
