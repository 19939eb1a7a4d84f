"""Which trials are alike apart from the compared field, and which of them are the baseline.

A field is a column of `results` that describes a trial, or one of its case's parameters.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from benchfleet.errors import BadInput
from benchfleet.stats.groups import Ints
from benchfleet.stats.trials import CASE, ENVIRONMENT, HARDWARE, as_text, json_object

SHORT_NAMES = {
    "gpu": "gpu_name",
    "driver": "driver_version",
    "campaign": "campaign_id",
    "cuda": "cuda_version",
    "python": "python_version",
    "image": "image_digest",
    "commit": "commits",
    "packages": "packages_sha256",
}
_MUST_MATCH = (*CASE, "host", "gpu_name", "driver_version", "tuning")
# The software of a job often follows from the field compared, so it is reported, not refused.
_MAY_DIFFER = ("gpu_uuids", "nodes", *(name for name in ENVIRONMENT if name != "driver_version"))
ONLY_COMPARED_BY = ("campaign_id", "source", "repetition")
COMES_WITH = {
    "host": ("gpu_name", "driver_version"),
    "gpu_name": ("host", "driver_version"),
    "gpu_uuids": ("host", "gpu_name", "driver_version"),
    "nodes": ("host", "gpu_name", "driver_version"),
    "campaign_id": ("driver_version", "tuning"),
    "cuda_version": ("driver_version",),
    "job": ("model", "tuning"),
    "model": ("job", "tuning"),
    "tuning": ("job",),
    "gpu_power_limit_w": ("job", "tuning"),
    "gpu_clocks_mhz": ("job", "tuning"),
}
"""For a compared field, the others that may then differ too."""
UNSET = ""
_HAVE_OPTIONS = ("suite", "job", "host", "campaign_id")
_COMPARED_WITH_EARLIEST = ("campaign_id", *ENVIRONMENT)


@dataclass(frozen=True)
class Pair:
    """Two values of the compared field, each with the rows of its trials.

    With `mismatches`, no trials are alike, and the baseline is only the nearest that there is.
    """

    value: str
    rows: Ints
    baseline: str | None
    baseline_rows: Ints
    mismatches: tuple[str, ...] = ()
    is_baseline_a_guess: bool = False


def is_replaced_by_parameter(column: str) -> bool:
    """Whether this name means a case's parameter, and not the column of `results`, where there are both.

    The user's parameter wins, except over the columns that have options of their own, such as `--host`.
    `parameters.NAME` always means the parameter.
    """
    return column not in _HAVE_OPTIONS


def fields_of(trials: pd.DataFrame) -> pd.DataFrame:
    """Returns each trial's fields as text, with UNSET for NULL."""
    columns = dict.fromkeys((*CASE, *HARDWARE, *ENVIRONMENT, *ONLY_COMPARED_BY, "tuning"))
    fields = {name: _each_distinct(trials[name], as_text) for name in columns}
    fields["tuning"] = fields["tuning"].replace("{}", UNSET)
    for name in _names_in(trials["parameters"]):
        values = _value_in(trials["parameters"], name)
        if is_replaced_by_parameter(name):
            fields.setdefault(name, values)
            fields[name] = values.where(values != UNSET, fields[name])
        else:
            fields[f"parameters.{name}"] = values
    return pd.DataFrame(fields)


def field_named(name: str, fields: pd.DataFrame) -> str:
    """Returns the field that a user's name for it means. Raises BadInput if there is none."""
    field = name if name in fields else SHORT_NAMES.get(name.lower(), name.removeprefix("parameters."))
    if field not in fields:
        choices = ", ".join(sorted({*fields.columns, *SHORT_NAMES}))
        raise BadInput(f"{name!r} is not a field of these trials: use one of {choices}")
    return field


def fingerprints(trials: pd.DataFrame, fields: pd.DataFrame, by: str, ignore: Sequence[str]) -> pd.DataFrame:
    """Returns each trial's fingerprint: the fields that must be equal for two trials to be compared."""
    replaced = set(filter(is_replaced_by_parameter, _names_in(trials["parameters"])))
    columns = {*_MUST_MATCH, *({*_MAY_DIFFER, *ONLY_COMPARED_BY} - replaced)}
    parameters = [name for name in fields.columns if name not in columns]
    free = {by, *COMES_WITH.get(by, ()), *(field_named(name, fields) for name in ignore)}
    # A parameter `gpus` and the column `gpu_count` are one field under two names.
    aliases = CASE if by in parameters else parameters if by in CASE else ()
    free |= {name for name in aliases if _are_aliases(fields[name], fields[by])}
    prints = fields[[name for name in (*_MUST_MATCH, *parameters) if name not in free]].copy()
    for name in set(_names_in(trials["derived"])) & set(CASE) & set(prints.columns):
        prints.loc[_value_in(trials["derived"], name) != UNSET, name] = "derived"
    for listed, rows in trials.groupby("timeout_variables").groups.items():
        prints.loc[rows, [name for name in json.loads(str(listed)) if name in prints]] = UNSET
    return prints


def pairs(prints: pd.DataFrame, values: "pd.Series[str]", baseline: str | None) -> Iterator[Pair]:
    """Yields each value of the compared field with its baseline, among the trials of one fingerprint."""
    numbers = prints.groupby(list(prints.columns), sort=False).ngroup()
    groups: dict[int, dict[str, Ints]] = {}
    for _, side in values.groupby([numbers, values], sort=False):
        groups.setdefault(int(numbers[side.index[0]]), {})[side.iloc[0]] = side.index.to_numpy()

    unmatched: list[tuple[str, Ints]] = []
    for sides in groups.values():
        chosen, is_guess = (
            default_baseline(sides, str(values.name)) if baseline is None else (baseline, False)
        )
        if chosen in sides and len(sides) > 1:
            for value in (value for value in sides if value != chosen):
                yield Pair(value, sides[value], chosen, sides[chosen], is_baseline_a_guess=is_guess)
        else:
            unmatched += sides.items()
    if unmatched:
        yield from _nearest_pairs(
            unmatched, [side for sides in groups.values() for side in sides.items()], prints, baseline
        )


def differences(one: pd.DataFrame, other: pd.DataFrame) -> tuple[str, ...]:
    """Returns in words each field whose values are not the same on the two sides."""
    in_words = []
    for name, ours, theirs in zip(one.columns, one.to_numpy().T, other.to_numpy().T, strict=True):
        if set(ours) != set(theirs):
            in_words.append(f"{name}: {_listed(ours)} against {_listed(theirs)}")
    return tuple(in_words)


def default_baseline(sides: dict[str, Ints], field: str) -> tuple[str, bool]:
    """Returns the baseline to use where the user names none, and whether it is only a guess.

    It is the side with no value (as for no wrapper), the earliest version, the smallest number, or else the
    last name. `sides` and their rows are in time order.
    """
    earliest, *later = values = list(sides)
    for nothing in (UNSET, "none"):
        if nothing in sides:
            return nothing, False
    if field in _COMPARED_WITH_EARLIEST:
        # Of two versions that ran in turns, either may have happened to start first.
        return earliest, any(sides[value][0] < sides[earliest][-1] for value in later)
    if pd.to_numeric(pd.Series(values), errors="coerce").notna().all():
        smallest = min(values, key=float)
        # As versions, 2.9 comes before 2.10.
        are_versions = all(re.fullmatch(r"[1-9]\d*\.\d+", value) for value in values)
        return smallest, are_versions and smallest != min(values, key=lambda v: list(map(int, v.split("."))))
    return max(values, key=lambda value: (value.casefold(), value)), True


def _nearest_pairs(
    unmatched: list[tuple[str, Ints]],
    sides: list[tuple[str, Ints]],
    prints: pd.DataFrame,
    baseline: str | None,
) -> Iterator[Pair]:
    """Yields each unmatched side with the side that is most like it, so the user sees what differs."""
    values = np.array([value for value, _ in sides])
    firsts = prints.iloc[[rows[0] for _, rows in sides]]
    codes = pd.DataFrame({name: pd.factorize(firsts[name])[0] for name in firsts}, index=firsts.index)
    # Another job is further away than any other difference.
    weights = np.where(codes.columns == "job", len(codes.columns), 1)
    reported = set()
    for value, rows in unmatched:
        is_candidate = values != value if baseline in (None, value) else values == baseline
        if not is_candidate.any():
            yield Pair(value, rows, None, rows[:0])
            continue
        distances = (codes.to_numpy() != codes.loc[rows[0]].to_numpy()) @ weights
        other, other_rows = sides[int(np.where(is_candidate, distances, np.inf).argmin())]
        if value == baseline:
            value, rows, other, other_rows = other, other_rows, value, rows
        if (both := frozenset((rows[0], other_rows[0]))) not in reported:
            reported.add(both)
            yield Pair(
                value,
                rows,
                other,
                other_rows,
                differences(prints.iloc[rows[:1]], prints.iloc[other_rows[:1]]),
            )


def _listed(values: Iterable[str]) -> str:
    distinct = sorted(set(values))
    return (
        " or ".join(value or "none" for value in distinct) if len(distinct) < 4 else f"{len(distinct)} values"
    )


def _are_aliases(one: "pd.Series[str]", other: "pd.Series[str]") -> bool:
    """Whether two fields vary, and are equal in every trial that has both."""
    both = (one != UNSET) & (other != UNSET)
    return one[both].nunique() > 1 and bool((one[both] == other[both]).all())


def _names_in(objects: "pd.Series[Any]") -> list[str]:
    return sorted({name for value in objects.dropna().unique() for name in json_object(value)})


def _value_in(objects: "pd.Series[Any]", name: str) -> "pd.Series[str]":
    return _each_distinct(objects, lambda value: as_text(json_object(value).get(name)))


def _each_distinct(values: "pd.Series[Any]", convert: Callable[[Any], str | None]) -> "pd.Series[Any]":
    """Returns the values converted to text. Each distinct value is converted only once."""
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    converted = np.array([convert(value) or UNSET for value in distinct], dtype=object)
    return pd.Series(converted[codes], index=values.index, dtype=object)
