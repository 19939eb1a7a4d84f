"""What the Keras engines need of a model."""

from collections.abc import Callable
from typing import Any

import keras

from trainer.data.examples import Batch
from trainer.options import Options

Tensors = dict[str, Any]


class Task(keras.Model):  # type: ignore[misc]
    """A network with its loss. Its constructor creates all its variables.

    The engines compile `batch_loss`, `outputs` and `infer`, so those use only `keras.ops`, on shapes that
    don't depend on the data. They are called directly, so they get the batch uncast, and pass `training` to
    their layers themselves.
    """

    suits_xla = True  # only TensorFlow has the choice

    def __init__(self) -> None:
        super().__init__()
        self.built = True

    def with_fixed_shapes(self, batch: Batch) -> Batch:
        """The batch as the compiled methods take it: one row per example, and the same shapes each step."""
        return batch

    def first_memory(self, rows: int) -> Batch:
        """Arrays that join the first batch. A method replaces them in its batch, and the next gets those."""
        return {}

    def batch_loss(self, batch: Tensors) -> Any:
        """The loss to train on, as a float32 scalar."""
        raise NotImplementedError

    def outputs(self, batch: Tensors) -> Any:
        """The outputs that accuracy is judged on, one row per example."""
        raise NotImplementedError

    def infer(self, batch: Tensors) -> Any:
        """The results of the work that --mode inference times. The compiler drops what isn't returned."""
        return self.outputs(batch)


def remembering(method: Callable[[Tensors], Any], batch: Tensors, memory: Tensors) -> tuple[Any, Tensors]:
    """What a method of a task returns for a batch, and the memory that it leaves for the next."""
    given = batch | memory
    return method(given), {name: given[name] for name in memory}


class Memory:
    """What a task carries from one batch to the next, on the devices.

    It is no variable of the model, because each replica has its own rows, and saved weights don't include it.
    """

    def __init__(self, task: Task, options: Options, copy_to_devices: Callable[[Batch], Any]) -> None:
        sizes = {False: options.batch_size} | ({True: options.eval_batch_size} if options.evaluates else {})
        self._first = {
            held_out: copy_to_devices(task.first_memory(size * options.replicas))
            for held_out, size in sizes.items()
        }
        self._latest: dict[bool, Any] = {}

    def through(self, step: Callable[..., tuple[Any, Any]], *arguments: Any, held_out: bool = False) -> Any:
        """The result of a step that takes the memory last and returns it second. Another text starts anew."""
        result, memory = step(*arguments, self._latest.get(held_out, self._first[held_out]))
        self._latest = {held_out: memory}
        return result

    def forget(self) -> None:
        """Makes the next batch a first one."""
        self._latest = {}
