"""Numbering the distinct rows of a few columns, of which a long history has few."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from benchfleet.stats.runs import Ints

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
