"""Fast arithmetic on many small groups of rows. With thousands of them, a NumPy call for each is too slow."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, Generic, Self, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Parsed = TypeVar("Parsed")

# From this size on, a call for each group costs less than gathering the groups.
_LARGE_GROUP = 30
# Up to this size, a sorting network of minima and maxima costs less than NumPy's sort.
_SMALL_GROUP = 5


@dataclass(frozen=True)
class Groups:
    """A flat array cut into consecutive groups, none of them empty."""

    firsts: Ints
    counts: Ints

    @classmethod
    def of(cls, *keys: NDArray[Any]) -> Self:
        """Returns the groups that start wherever any key changes."""
        is_first = np.zeros(len(keys[0]), bool)
        is_first[:1] = True
        for key in keys:
            is_first[1:] |= key[1:] != key[:-1]
        firsts = np.flatnonzero(is_first)
        return cls(firsts, np.diff(firsts, append=len(is_first)))

    @classmethod
    def sized(cls, counts: Any) -> Self:
        """Returns groups of these sizes."""
        counts = np.asarray(counts, np.int64)
        return cls(np.cumsum(counts) - counts, counts)

    @cached_property
    def lasts(self) -> Ints:
        """Each group's last position."""
        return self.firsts + self.counts - 1

    @cached_property
    def slices(self) -> list[slice]:
        """Each group's positions, as a slice."""
        return list(map(slice, self.firsts.tolist(), (self.lasts + 1).tolist()))

    def spread(self, of_groups: NDArray[Any]) -> NDArray[Any]:
        """Returns each group's value at all of its positions."""
        return np.repeat(of_groups, self.counts)

    def sums(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns each group's sum. Booleans are counted."""
        return np.add.reduceat(values, self.firsts, dtype=np.result_type(values, np.int64))

    def first_where(self, is_wanted: Bools) -> Ints:
        """Returns each group's first position at which `is_wanted`, or its very first if there is none."""
        positions = np.where(is_wanted, np.arange(len(is_wanted)), len(is_wanted))
        firsts = np.minimum.reduceat(positions, self.firsts)
        return np.where(firsts <= self.lasts, firsts, self.firsts)

    def sorted(self, values: Floats) -> Floats:
        """Returns the values with each group sorted by itself. None may be NaN."""
        ordered = values.copy()
        if len(values) > _LARGE_GROUP * len(self.counts):
            for group in self.slices:
                ordered[group].sort()
        else:
            for _, positions in by_length(self.firsts, self.counts):
                ordered[positions.T] = _sorted_columns(values[positions.T])
        return ordered

    def moves(self, values: Floats) -> Floats:
        """Returns each value's distance from the next. It is infinite at a group's end, and so sorts last."""
        moves = np.empty_like(values)
        np.abs(values[1:] - values[:-1], out=moves[:-1])
        moves[self.lasts] = np.inf
        return moves

    def middles(self, ordered: Floats, counts: Ints) -> tuple[Floats, Floats]:
        """Returns the two values around the median of each sorted group's first `counts` values."""
        return ordered[self.firsts + (counts - 1) // 2], ordered[self.firsts + counts // 2]

    def medians(self, ordered: Floats, counts: Ints) -> Floats:
        """Returns the median of each sorted group's first `counts` values."""
        lows, highs = self.middles(ordered, counts)
        return (lows + highs) / 2

    def median_moves(self, values: Floats) -> Floats:
        """Returns each group's median distance between neighbours, which is infinite for a group of one."""
        return self.medians(self.sorted(self.moves(values)), np.maximum(self.counts - 1, 1))


def by_length(firsts: Ints, counts: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Yields, for each length, which stretches have it, and a matrix with a row of positions for each."""
    for count in np.flatnonzero(np.bincount(counts)).tolist():
        chosen = np.flatnonzero(counts == count)
        yield chosen, (firsts[chosen] + np.arange(count)[:, None]).T


def _sorted_columns(values: Floats) -> Floats:
    if len(values) > _SMALL_GROUP:
        return np.sort(values, axis=0)
    for first, second in combinations(values, 2):
        first[:], second[:] = np.minimum(first, second), np.maximum(first, second)
    return values


def column_medians(values: Floats) -> Floats:
    """Returns what `nanmedian` does, several times faster, and with no warning for a column of only NaN."""
    ordered, counts = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0)
    columns = np.arange(values.shape[1])
    medians: Floats = (ordered[(counts - 1) // 2, columns] + ordered[counts // 2, columns]) / 2
    return medians


def group_numbers(trials: pd.DataFrame, keys: Sequence["str | pd.Series[Any] | Ints"]) -> Ints:
    """Returns a number for each row that is the same where all keys are. NULL is a value like any other.

    The numbers count from 0, in the order in which they first appear.
    """
    numbers, size = np.zeros(len(trials), np.int64), 1
    for key in keys:
        column = trials[key] if isinstance(key, str) else key
        values = getattr(column, "array", column)
        codes = values.codes if isinstance(values, pd.Categorical) else _codes(values)
        lowest, highest = (int(codes.min()), int(codes.max())) if len(codes) else (0, 0)
        if (count := highest - lowest + 1) > 1:
            if size * count >= 2**62:
                numbers, size = _codes(numbers), len(trials)
            numbers *= count
            numbers += codes
            size *= count
    return _codes(numbers, min(size, len(numbers))) if size > 1 else numbers


def _codes(values: Any, most_distinct: int | None = None) -> Ints:
    return np.asarray(pd.factorize(values, size_hint=most_distinct)[0], np.int64)


def first_rows(numbers: Ints) -> Ints:
    """Returns the row in which each number from `group_numbers` first appears."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1))


def distinct_rows(trials: pd.DataFrame, columns: Sequence[str]) -> tuple[Ints, list[list[Any]]]:
    """Returns the `group_numbers` of these columns, and each number's values, with None for NULL."""
    numbers = group_numbers(trials, columns)
    firsts = first_rows(numbers)
    values = np.empty((len(firsts), len(columns)), object)
    for place, name in enumerate(columns):
        values[:, place] = np.asarray(trials[name].array.take(firsts), object)
    values[pd.isna(values)] = None
    return numbers, values.tolist()


class ParsedRows(Generic[Parsed]):
    """What `parse` makes of each row's values in some columns. Each distinct row is parsed at most once."""

    def __init__(self, trials: pd.DataFrame, columns: Sequence[str], parse: Callable[[Any], Parsed]) -> None:
        self._numbers, self.distinct = distinct_rows(trials, columns)
        self._parse, self._parsed = parse, dict[int, Parsed]()

    def __getitem__(self, row: int) -> Parsed:
        if (number := self._numbers.item(row)) not in self._parsed:
            self._parsed[number] = self._parse(self.distinct[number])
        return self._parsed[number]
