"""Expanding a job's matrix into cases."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from benchfleet.model.case import Case, CaseSettings, fill_known
from benchfleet.model.errors import BadInput, located, suggest
from benchfleet.model.job import Job
from benchfleet.model.placeholders import as_text, names_in, sole_name
from benchfleet.model.suite import Suite


def count_combinations(suite: Suite, job: Job, given: Mapping[str, Any]) -> int:
    return math.prod(len(axis) for axis in _axes(job, _variables(suite, job, given)).values())


def expand(suite: Suite, job: Job, given: Mapping[str, Any]) -> Iterator[Case]:
    variables = _variables(suite, job, given)
    axes = _axes(job, variables)
    read = _names_read(suite, job)
    for number, exclusion in enumerate(job.exclude):
        for name in exclusion.keys() - axes.keys() - variables.keys():
            raise BadInput(f"exclude[{number}]: unknown key {name!r}; {suggest(name, [*axes, *variables])}")
    for name in job.needs:
        if name not in suite.resources:
            raise BadInput(f"needs: unknown resource {name!r}; {suggest(name, suite.resources)}")
    for combination in product(*axes.values()):
        values = variables | dict(zip(axes, combination, strict=True))
        if not any(_matches(exclusion, values) for exclusion in job.exclude):
            yield Case(suite, job, {name: v for name, v in values.items() if name in axes or name in read})


def _variables(suite: Suite, job: Job, given: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, variable in (suite.variables | job.variables).items():
        with located(name):
            values[name] = variable.parse(given.get(name, variable.default))
    return values


def _axes(job: Job, variables: Mapping[str, Any]) -> dict[str, list[Any]]:
    axes = {}
    for name, axis in job.matrix.items():
        if name in variables and sole_name(axis) != name:
            raise BadInput(f"matrix.{name}: a variable has the same name; rename one")
        items = fill_known(f"matrix.{name}", axis, variables)
        items = items if isinstance(items, list) else [items]
        if len(set(map(as_text, items))) < len(items):
            raise BadInput(f"matrix.{name}: a value is listed twice; remove one")
        axes[name] = items
    return axes


def _names_read(suite: Suite, job: Job) -> set[str]:
    """A variable that a job doesn't read must not start another history for it."""
    read = {*job.variables, *CaseSettings.model_fields, "gpu_count", *job.needs}
    read.update(*(lookup.keys_read() for lookup in job.derived.values()))
    wrappers = [wrapper.model_dump() for wrapper in suite.wrappers.values()]
    read.update(names_in([job.model_dump(exclude={"matrix", "variables", "name"}), suite.sampling, wrappers]))
    for _ in suite.resources:
        for resource in (suite.resources[name] for name in read & suite.resources.keys()):
            read.update(resource.needs, names_in(resource.model_dump()))
    return read


def _matches(exclusion: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    return all(
        as_text(values[name]) in map(as_text, unwanted if isinstance(unwanted, list) else [unwanted])
        for name, unwanted in exclusion.items()
    )
