"""The types that all data sets share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trainer.errors import BadInputError
from trainer.options import Options

Array = NDArray[Any]
Batch = dict[str, Array]  # always has "inputs" and "labels"

IGNORED_LABEL = -100
HELD_OUT_SHARE = 0.2
SYNTHETIC_HELD_OUT_EXAMPLES = 64


class Examples(ABC):
    in_files = False  # decoded by worker processes

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, indices: Array, seed: int) -> Batch: ...


class InMemory(Examples):
    def __init__(self, **columns: Array) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return len(self._columns["inputs"])

    def batch(self, indices: Array, seed: int) -> Batch:
        return {name: column[indices] for name, column in self._columns.items()}

    def subset(self, indices: Array) -> "InMemory":
        return InMemory(**self.batch(indices, 0))


class Metric(Protocol):
    def judge(self, batch: Batch, outputs: Array) -> list[Any]:
        """One record per example."""

    def summarise(self, records: list[Any]) -> dict[str, float]:
        """At least "accuracy", from 0 to 1."""


@dataclass(frozen=True)
class Data:
    train: Examples
    held_out: Examples
    metric: Metric
    classes: int = 0
    vocabulary: int = 0
    length: int = 0  # of a segment of running text
    users: int = 0
    items: int = 0
    contiguous: bool = False  # each row of a batch continues the same row of the batch before


def count_samples(batch: Batch) -> int:
    """What throughput counts: tokens, without padding, where the batch has them; otherwise examples."""
    return int(batch["tokens"].sum()) if "tokens" in batch else len(batch["inputs"])


def choose(total: int, fraction: float) -> Array:
    """A share of the indices. It ignores --seed, so that all trials work on the same data."""
    return np.random.default_rng(0).permutation(total)[: max(1, round(total * fraction))]


def split(total: int, fraction: float) -> tuple[Array, Array]:
    """Indices to train on and to hold out, for data that comes without a split."""
    chosen = choose(total, fraction)
    if len(chosen) < 2:
        raise BadInputError(f"--data and --data-fraction leave {len(chosen)} examples: too few to split")
    held_out = max(1, round(len(chosen) * HELD_OUT_SHARE))
    return chosen[held_out:], chosen[:held_out]


def synthetic_train_examples(options: Options) -> int:
    """A few batches, since they all stay on the device. Small ones can afford enough to generalise."""
    return options.global_batch_size * (32 if options.small else 4)
