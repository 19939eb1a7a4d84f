"""Fast arithmetic on many small groups of rows at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, Generic, Self, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

# MERGED runs:
# Many short sequences in one long array. With thousands of them, a NumPy call for each takes too long.

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# From here on, a call for each run costs less than gathering them.
_LONG_RUN = 30
# Up to here, swapping whole rows costs less than NumPy's sort.
_SHORT_RUN = 5


@dataclass(frozen=True)
class Groups:
    """They follow one another with no gap, and none is empty."""

    firsts: Ints
    counts: Ints

    @classmethod
    def of(cls, *keys: NDArray[Any]) -> Self:
        """A run starts wherever any key changes."""
        is_first = np.zeros(len(keys[0]), bool)
        is_first[:1] = True
        for key in keys:
            is_first[1:] |= key[1:] != key[:-1]
        firsts = np.flatnonzero(is_first)
        return cls(firsts, np.diff(firsts, append=len(is_first)))

    @classmethod
    def sized(cls, counts: Any) -> Self:
        counts = np.asarray(counts, np.int64)
        return cls(np.cumsum(counts) - counts, counts)

    @cached_property
    def lasts(self) -> Ints:
        return self.firsts + self.counts - 1

    @cached_property
    def slices(self) -> list[slice]:
        return list(map(slice, self.firsts.tolist(), (self.lasts + 1).tolist()))

    def spread(self, of_runs: NDArray[Any]) -> NDArray[Any]:
        """Each run's value, at all of its positions."""
        return np.repeat(of_runs, self.counts)

    def sums(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.add.reduceat(values, self.firsts, dtype=np.result_type(values, np.int64))

    def sorted(self, values: Floats) -> Floats:
        """Each run by itself."""
        ordered = values.copy()
        if len(values) > _LONG_RUN * len(self.counts):
            for own in self.slices:
                ordered[own].sort()
        else:
            for _, positions in blocks(self.firsts, self.counts):
                ordered[positions.T] = _sorted_columns(values[positions.T])
        return ordered

    def moves(self, values: Floats) -> Floats:
        """How far the next value is from each. It is infinite at a run's end, and so sorts last."""
        moves = np.empty_like(values)
        np.abs(values[1:] - values[:-1], out=moves[:-1])
        moves[self.lasts] = np.inf
        return moves

    def middles(self, ordered: Floats, counts: Ints) -> tuple[Floats, Floats]:
        """The two around the median of each sorted run's first `counts` values."""
        return ordered[self.firsts + (counts - 1) // 2], ordered[self.firsts + counts // 2]

    def median_moves(self, values: Floats) -> Floats:
        """It is infinite for a run of one."""
        lows, highs = self.middles(self.sorted(self.moves(values)), np.maximum(self.counts - 1, 1))
        return (lows + highs) / 2


def blocks(firsts: Ints, counts: Ints) -> Iterator[tuple[Ints, Ints]]:
    """For each length: which stretches have it, and their positions, in a row for each."""
    for count in np.flatnonzero(np.bincount(counts)).tolist():
        chosen = np.flatnonzero(counts == count)
        yield chosen, (firsts[chosen] + np.arange(count)[:, None]).T


def _sorted_columns(values: Floats) -> Floats:
    """NumPy pays for each column. Where they are as short as a night's trials, whole rows are swapped."""
    if len(values) > _SHORT_RUN:
        return np.sort(values, axis=0)
    for first, second in combinations(values, 2):
        first[:], second[:] = np.minimum(first, second), np.maximum(first, second)
    return values


def median(values: NDArray[Any]) -> float:
    """NumPy's takes ten times as long on a short array."""
    ordered = np.sort(values)
    return float(ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def column_medians(values: Floats) -> Floats:
    """Like `nanmedian`, but several times faster on small arrays, and silent about a column of only NaN."""
    ordered, counts = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0)
    columns = np.arange(values.shape[1])
    medians: Floats = (ordered[(counts - 1) // 2, columns] + ordered[counts // 2, columns]) / 2
    return medians


# MERGED distinct:
# Numbering the distinct rows of a few columns, of which a long history has few.

Read = TypeVar("Read")


def group_numbers(trials: pd.DataFrame, keys: Sequence["str | pd.Series[Any] | Ints"]) -> Ints:
    """From 0, in the order in which they first appear. NULL is a value like any other."""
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
    """Where each of the numbers that `numbered` gave first appears."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1))


def distinct_rows(trials: pd.DataFrame, columns: Sequence[str]) -> tuple[Ints, list[list[Any]]]:
    """Each trial's number, and the values for each number, with None for NULL."""
    numbers = group_numbers(trials, columns)
    firsts = first_rows(numbers)
    values = np.empty((len(firsts), len(columns)), object)
    for place, name in enumerate(columns):
        values[:, place] = np.asarray(trials[name].array.take(firsts), object)
    values[pd.isna(values)] = None
    return numbers, values.tolist()


class Distinct(Generic[Read]):
    """What `read` makes of a row's values in these columns. Each distinct row is read once."""

    def __init__(self, trials: pd.DataFrame, columns: Sequence[str], read: Callable[[Any], Read]) -> None:
        self._numbers, self.rows = distinct_rows(trials, columns)
        self._read, self._known = read, dict[int, Read]()

    def of(self, row: int) -> Read:
        if (number := self._numbers.item(row)) not in self._known:
            self._known[number] = self._read(self.rows[number])
        return self._known[number]
