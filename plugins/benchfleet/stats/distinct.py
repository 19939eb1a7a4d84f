"""Numbering the distinct rows of a few columns, of which a long history has few."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from benchfleet.stats.runs import Ints

Read = TypeVar("Read")


def numbered(trials: pd.DataFrame, keys: Sequence["str | pd.Series[Any] | Ints"]) -> Ints:
    """From 0, in the order in which they first appear. NULL is a value like any other."""
    numbers, size = np.zeros(len(trials), np.int64), 1
    for key in keys:
        column = trials[key] if isinstance(key, str) else key
        is_coded = isinstance(values := getattr(column, "array", column), pd.Categorical)
        codes, distinct = (values.codes, values.categories) if is_coded else pd.factorize(values)
        if size * (len(distinct) + 1) >= 2**63:
            numbers, size = pd.factorize(numbers)[0], len(trials)
        if len(distinct):
            numbers *= len(distinct) + 1
            numbers += codes  # NULL's is -1.
            size *= len(distinct) + 1
    return np.asarray(pd.factorize(numbers)[0], np.int64)


def first_rows(numbers: Ints) -> Ints:
    """Where each of the numbers that `numbered` gave first appears."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1))


class Distinct(Generic[Read]):
    """What `read` makes of a row's values in these columns. Each distinct row is read once."""

    def __init__(self, trials: pd.DataFrame, columns: Sequence[str], read: Callable[[Any], Read]) -> None:
        self._numbers, self._read = numbered(trials, columns), read
        self.rows = trials[list(columns)].take(first_rows(self._numbers)).to_numpy(dtype=object)
        self._known: dict[int, Read] = {}

    def of(self, row: int) -> Read:
        if (number := self._numbers.item(row)) not in self._known:
            self._known[number] = self._read(self.rows[number])
        return self._known[number]
