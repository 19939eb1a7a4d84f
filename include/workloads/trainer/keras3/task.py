"""What the Keras engines need of a model."""

from typing import Any

import keras

from trainer.data.examples import Batch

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

    def batch_loss(self, batch: Tensors) -> Any:
        """The loss to train on, as a float32 scalar."""
        raise NotImplementedError

    def outputs(self, batch: Tensors) -> Any:
        """The outputs that accuracy is judged on, one row per example."""
        raise NotImplementedError

    def infer(self, batch: Tensors) -> Any:
        """The results of the work that --mode inference times. The compiler drops what isn't returned."""
        return self.outputs(batch)
