"""What the loop needs of a framework."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from trainer.data.examples import Array, Batch, Data

Item = TypeVar("Item")


class Engine(ABC):
    """Steps only queue work on the device; `synchronise` waits for it."""

    version: str
    rank = 0
    processes = 1

    @abstractmethod
    def build(self, data: Data) -> None:
        """Make the model and its optimiser."""

    @abstractmethod
    def place(self, batch: Batch) -> Any:
        """Copy a batch to this process's devices."""

    @abstractmethod
    def train_step(self, batch: Any, learning_rate: float) -> None: ...

    @abstractmethod
    def inference_step(self, batch: Any) -> None: ...

    @abstractmethod
    def predict(self, batch: Any) -> Array:
        """The outputs that accuracy is judged on, one row per example."""

    @abstractmethod
    def synchronise(self) -> float:
        """Wait for all queued steps, and return the sum of their losses."""

    @abstractmethod
    def rolled_back(self) -> AbstractContextManager[None]:
        """Put the weights and the optimiser back on leaving."""

    @abstractmethod
    def save_weights(self, path: Path) -> None: ...

    def gather(self, item: Item) -> list[Item]:
        """Every process's item, in order of rank. It waits for all of them."""
        return [item]
