"""Which trials to set against which, and what stands in the way when none are alike."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from benchfleet.stats.fingerprint import UNSET, differences
from benchfleet.stats.runs import Ints
from benchfleet.stats.trials import ENVIRONMENT

COMPARED_WITH_EARLIEST = ("campaign_id", *ENVIRONMENT)
NO_ROWS = np.array([], dtype=np.int64)


@dataclass(frozen=True)
class Pair:
    """Rows of the trials on each side. With `mismatches`, the baseline is only the nearest that there is."""

    value: str
    rows: Ints
    baseline: str | None
    baseline_rows: Ints
    mismatches: tuple[str, ...] = ()
    is_baseline_a_guess: bool = False


def pairs(prints: pd.DataFrame, values: "pd.Series[str]", baseline: str | None) -> Iterator[Pair]:
    """Set each value of the field against the baseline, among trials of one fingerprint."""
    numbers = prints.groupby(list(prints.columns), sort=False).ngroup()
    groups: dict[int, dict[str, Ints]] = {}
    for _, side in values.groupby([numbers, values], sort=False):
        groups.setdefault(int(numbers[side.index[0]]), {})[side.iloc[0]] = side.index.to_numpy()

    unmatched: list[tuple[str, Ints]] = []
    for sides in groups.values():
        chosen, is_guess = (
            _default_baseline(sides, str(values.name)) if baseline is None else (baseline, False)
        )
        if chosen in sides and len(sides) > 1:
            for value in (value for value in sides if value != chosen):
                yield Pair(value, sides[value], chosen, sides[chosen], is_baseline_a_guess=is_guess)
        else:
            unmatched += sides.items()
    if unmatched:
        yield from _refusals(
            unmatched, [side for sides in groups.values() for side in sides.items()], prints, baseline
        )


def _default_baseline(sides: dict[str, Ints], field: str) -> tuple[str, bool]:
    """No value (as for no wrapper), the earliest version, the smallest number, or else the last name.

    Also whether that is a mere guess. `sides` and their rows are in time order.
    """
    earliest, *later = values = list(sides)
    for nothing in (UNSET, "none"):
        if nothing in sides:
            return nothing, False
    if field in COMPARED_WITH_EARLIEST:
        # Of two versions that ran in turns, either may have happened to start first.
        return earliest, any(sides[value][0] < sides[earliest][-1] for value in later)
    if pd.to_numeric(pd.Series(values), errors="coerce").notna().all():
        smallest = min(values, key=float)
        # As versions, 2.9 comes before 2.10.
        are_versions = all(re.fullmatch(r"[1-9]\d*\.\d+", value) for value in values)
        return smallest, are_versions and smallest != min(values, key=lambda v: list(map(int, v.split("."))))
    return max(values, key=lambda value: (value.casefold(), value)), True


def _refusals(
    unmatched: list[tuple[str, Ints]],
    sides: list[tuple[str, Ints]],
    prints: pd.DataFrame,
    baseline: str | None,
) -> Iterator[Pair]:
    values = np.array([value for value, _ in sides])
    firsts = prints.iloc[[rows[0] for _, rows in sides]]
    codes = pd.DataFrame({name: pd.factorize(firsts[name])[0] for name in firsts}, index=firsts.index)
    # Another job is further away than any other difference.
    weights = np.where(codes.columns == "job", len(codes.columns), 1)
    reported = set()
    for value, rows in unmatched:
        wanted = values != value if baseline in (None, value) else values == baseline
        if not wanted.any():
            yield Pair(value, rows, None, NO_ROWS)
            continue
        distances = (codes.to_numpy() != codes.loc[rows[0]].to_numpy()) @ weights
        other, other_rows = sides[int(np.where(wanted, distances, np.inf).argmin())]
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
