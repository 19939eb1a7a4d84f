"""Laying trials out as a table that a suite declares, with only like trials in a cell, a row or a ratio."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pandas as pd

from benchfleet.errors import BadInput
from benchfleet.stats.compare import matching
from benchfleet.stats.compare.comparison import with_failures_described
from benchfleet.stats.compare.matching import UNSET, Pair
from benchfleet.stats.groups import first_rows, group_numbers
from benchfleet.stats.trials import CASE, HARDWARE, json_object
from benchfleet.suite.suite import ReportTable

Values = Mapping[str, str]
"""Some fields' values, as text."""


@dataclass(frozen=True)
class Pivot:
    """Trials in numbered cells, and the cells in rows. A cell is one case on one host, GPU and driver."""

    trials: pd.DataFrame
    """As `prepare_trials` returns them, with each one's number in `cell`."""
    cells: Sequence[Values]
    rows: Sequence[Mapping[str, int]]
    """Each row's cells, by their headings. The only heading is empty if no field makes columns."""
    headings: Sequence[str]
    shared: Values
    """What all cells have in common."""
    row_fields: Sequence[str]
    """The fields that name the rows."""
    cell_fields: Sequence[str]
    """The fields that differ along a row, besides those of the headings."""
    baseline: Values
    baseline_cells: Mapping[int, int]
    """For each cell that has one, the cell that it is compared with. That of a baseline is itself."""

    def pairs(self) -> dict[int, Pair]:
        """Returns each cell's trials with those of its baseline, by the cell."""
        rows: Any = self.trials.groupby("cell").indices
        names = [_name(values, self.baseline) for values in self.cells]
        return {
            cell: Pair(names[cell], rows[cell], names[other], rows[other])
            for cell, other in self.baseline_cells.items()
            if cell != other
        }


def pivot(trials: pd.DataFrame, table: ReportTable) -> Pivot:
    """Returns prepared trials laid out as the table. A field that none of them has is left out of it."""
    trials = with_failures_described(trials)
    fields = matching.fields_of(trials)
    rows, columns, ignored = (_known(names, fields) for names in (table.rows, table.columns, table.ignore))
    asked = {
        field: value for name, value in table.baseline_values.items() for field in _known([name], fields)
    }
    named = [*rows, *columns, *asked]
    if "job" in ignored:
        parameters = {name for text in trials["parameters"].unique() for name in json_object(text)}
        ignored += [name for name in CASE if name not in (*parameters, *named)]

    # Unlike the fields, a fingerprint doesn't tell apart the labels that only follow from the parameters.
    prints = matching.fingerprints(trials, fields, "suite", ()).assign(**{n: fields[n] for n in named})
    if "job" not in named and fields["job"].equals(fields["model"]):  # Imports name a job after its model.
        prints = prints.drop(columns="job")
    names = list(dict.fromkeys([*rows, *prints.columns]))
    numbers = group_numbers(fields, names)
    cells, cell_prints = (_records(frame[names].iloc[first_rows(numbers)]) for frame in (fields, prints))

    def keys(varied: Collection[str], kept: Collection[str] = ()) -> list[tuple[str, ...]]:
        """Returns for each cell what must be equal for cells to be alike in all but the `varied` fields."""
        free = {*varied, *ignored}
        for by in varied:
            free |= {*names} - {*matching.fingerprints(trials, fields, by, ()).columns, *named}
            free |= {*matching.COMES_WITH.get(by, ())}
        return [tuple(one[name] for name in names if name in kept or name not in free) for one in cell_prints]

    headings = [_name(values, columns) for values in cells]
    order = sorted(range(len(cells)), key=lambda cell: [_natural(cells[cell][name]) for name in names])
    lines = [
        line
        for alike in _grouped(order, keys(columns, kept=rows)).values()
        for line in _without_overlaps(alike, cells, headings)
    ]
    varying = _differing(cells)
    along_rows = {name for line in lines for name in _differing([cells[cell] for cell in line.values()])}
    others = [
        name for name in names if name not in columns and {one[name] for one in cells} - {UNSET, "none"}
    ]
    baseline = _chosen_baseline(fields[trials["usable"]], asked)
    usable = set(numbers[trials["usable"]].tolist())
    return Pivot(
        trials.assign(cell=numbers),
        cells,
        lines,
        sorted(set(headings), key=_natural),
        shared={name: cells[0][name] for name in others if name not in (*varying, *rows)},
        row_fields=[name for name in others if name in (*varying, *rows) and name not in along_rows],
        cell_fields=[name for name in others if name in along_rows],
        baseline=baseline,
        baseline_cells=_baseline_cells(_grouped(order, keys(asked)).values(), cells, baseline, usable),
    )


def _known(names: Iterable[str], fields: pd.DataFrame) -> list[str]:
    known = []
    for name in names:
        with suppress(BadInput):
            known.append(matching.field_named(name, fields))
    return known


def _records(frame: pd.DataFrame) -> list[Values]:
    return [dict(zip(frame.columns, row, strict=True)) for row in frame.to_numpy()]


def _name(values: Values, fields: Iterable[str]) -> str:
    return ", ".join(values[name] or "none" for name in fields)


def _natural(text: str) -> list[Any]:
    """Returns a key that sorts 2 before 10, and no value first."""
    parts = re.split(r"(\d+(?:\.\d+)?)", UNSET if text == "none" else text.casefold())
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def _grouped(cells: Iterable[int], keys: Any) -> dict[Any, list[int]]:
    groups: dict[Any, list[int]] = {}
    for cell in cells:
        groups.setdefault(keys[cell], []).append(cell)
    return groups


def _differing(cells: Sequence[Values]) -> list[str]:
    return [name for name, value in cells[0].items() if any(other[name] != value for other in cells)]


def _without_overlaps(
    alike: Sequence[int], cells: Sequence[Values], headings: Sequence[str]
) -> list[dict[str, int]]:
    """Returns alike cells as one row, or as several where ignoring a field would put two in one place."""
    places = _grouped(alike, headings).values()
    names = sorted({name for place in places for name in _differing([cells[cell] for cell in place])})
    keys = {cell: tuple(cells[cell][name] for name in names) for cell in alike}
    ordered = sorted(alike, key=lambda cell: list(map(_natural, keys[cell])))
    return [{headings[cell]: cell for cell in line} for line in _grouped(ordered, keys).values()]


def _chosen_baseline(fields: pd.DataFrame, asked: Mapping[str, str | None]) -> dict[str, str]:
    """Returns a value for each field of the baseline: the one asked for, or else the one `compare` takes."""
    baseline = {name: value for name, value in asked.items() if value}
    for name in (name for name in asked if name not in baseline):
        for other, value in baseline.items():
            fields = fields[fields[other].map(lambda text, value=value: _is(text, value)).astype(bool)]
        if fields.empty:
            break
        sides: Any = fields.groupby(name, sort=False).indices
        baseline[name] = matching.default_baseline(sides, name)[0] or "none"
    return baseline


def _is(text: str, value: str) -> bool:
    return (text or "none").casefold() == value.casefold()


def _baseline_cells(
    groups: Iterable[Sequence[int]], cells: Sequence[Values], baseline: Values, usable: Collection[int]
) -> dict[int, int]:
    """Returns each cell's baseline among the cells that are like it.

    Of several, it is the nearest in the ignored fields. The machine doesn't count, so that where two hosts
    have the baseline's GPU, every row is held to the same one.
    """

    def distance(cell: int, other: int) -> tuple[int, bool]:
        differing = set(_differing([cells[cell], cells[other]]))
        return len(differing - {*HARDWARE, "driver_version"}), other not in usable

    baseline_cells: dict[int, int] = {}
    for alike in groups if baseline else ():
        if chosen := [
            c for c in alike if all(_is(cells[c][name], value) for name, value in baseline.items())
        ]:
            baseline_cells |= {
                cell: min((distance(cell, c), n, c) for n, c in enumerate(chosen))[2] for cell in alike
            }
    return baseline_cells
