"""Steps of a Keras model on TensorFlow, mirrored over the devices."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.data.examples import Array, Batch, Data
from trainer.engine import Engine
from trainer.errors import BadInputError
from trainer.keras3.setup import build_model, build_optimizer, regularised
from trainer.keras3.task import Memory, remembering
from trainer.options import Options


def find_devices(options: Options) -> list[str]:
    """The devices that the options ask for. It must run before any tensor is made."""
    gpus = tf.config.list_physical_devices("GPU")
    if options.gpus > len(gpus):
        raise BadInputError(f"--gpus {options.gpus}, but TensorFlow {tf.__version__} sees {len(gpus)} GPUs")
    if options.precision == "tf32":
        details = tf.config.experimental.get_device_details(gpus[0])
        if details.get("compute_capability", (0, 0)) < (8, 0):
            raise BadInputError(f"{details.get('device_name')} has no TF32")
    tf.config.set_visible_devices(gpus[: options.gpus], "GPU")
    for gpu in gpus[: options.gpus]:
        tf.config.experimental.set_memory_growth(gpu, True)  # or it takes all memory, and hides its use
    if options.cpu_replicas > 1:
        [cpu] = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * options.replicas
        )
    return [f"/{'GPU' if options.gpus else 'CPU'}:{index}" for index in range(options.replicas)]


class TensorFlowEngine(Engine):
    """The engine for TensorFlow, with a graph for each kind of step."""

    def __init__(self, options: Options) -> None:
        self.version = f"{tf.__version__} (Keras {keras.__version__})"
        self._options = options
        self._devices = find_devices(options)
        mirrored = options.replicas > 1
        self._strategy = (
            tf.distribute.MirroredStrategy(self._devices) if mirrored else tf.distribute.get_strategy()
        )
        tf.config.experimental.enable_tensor_float_32_execution(options.precision == "tf32")

    def build(self, data: Data) -> None:
        with self._strategy.scope():
            self._model = build_model(self._options, data)
            self._optimizer, self._rate_variable = build_optimizer(self._options, self._model)
        self._rate = self._options.learning_rate
        self._loss_sum = tf.Variable(0.0)
        self._memory = Memory(self._model, self._options, self._copy_to_devices)
        self._xla = self._options.gpus > 0 and self._model.suits_xla  # on a CPU, XLA is slower
        self._compiled_gradients = tf.function(self._gradients, jit_compile=self._xla)
        self._train_all = tf.function(self._train_replicas)
        self._infer_all = self._on_replicas(self._model.infer)
        self._outputs_all = self._on_replicas(self._model.outputs)

    def _on_replicas(self, method: Callable[[Any], Any]) -> Any:
        compiled = tf.function(lambda *given: remembering(method, *given), jit_compile=self._xla)
        return tf.function(lambda *given: self._strategy.run(compiled, given))

    def _gradients(self, batch: Any, memory: Any) -> tuple[Any, list[Any], Any]:
        weights = self._model.trainable_variables
        scale = self._optimizer.scale_loss(1 / self._options.replicas)  # the replicas' gradients are summed
        with tf.GradientTape() as tape:
            loss, memory = remembering(self._model.batch_loss, batch, memory)
            scaled = scale * loss
        # Dense, as in the other frameworks: an embedding's gradient comes sparse here.
        gradients = [tf.convert_to_tensor(gradient) for gradient in tape.gradient(scaled, weights)]
        return loss, regularised(self._options, gradients, weights, scale), memory

    def _train_replicas(self, batch: Any, memory: Any) -> tuple[None, Any]:
        def update(*shares: Any) -> tuple[Any, Any]:
            loss, gradients, next_memory = self._compiled_gradients(*shares)
            self._optimizer.apply(gradients, self._model.trainable_variables)
            return loss, next_memory

        losses, memory = self._strategy.run(update, (batch, memory))
        self._loss_sum.assign_add(self._strategy.reduce("MEAN", losses, axis=None))
        return None, memory

    def place(self, batch: Batch) -> Any:
        return self._copy_to_devices(self._model.with_fixed_shapes(batch))

    def _copy_to_devices(self, batch: Batch) -> Any:
        def share(context: Any) -> dict[str, Any]:
            replica = context.replica_id_in_sync_group
            with tf.device(self._devices[replica]):
                return {
                    name: tf.identity(np.split(array, len(self._devices))[replica])
                    for name, array in batch.items()
                }

        return self._strategy.experimental_distribute_values_from_function(share)

    def train_step(self, batch: Any, learning_rate: float) -> None:
        if learning_rate != self._rate:
            self._rate = learning_rate
            self._rate_variable.assign(learning_rate)
        self._memory.through(self._train_all, batch)

    def inference_step(self, batch: Any) -> None:
        self._memory.through(self._infer_all, batch)

    def predict(self, batch: Any) -> Array:
        outputs = self._memory.through(self._outputs_all, batch, held_out=True)
        shares = self._strategy.experimental_local_results(outputs)
        return np.concatenate([share.numpy().astype(np.float32) for share in shares])

    def synchronise(self) -> float:
        tf.test.experimental.sync_devices()
        loss_sum = float(self._loss_sum.numpy())
        self._loss_sum.assign(0.0)
        return loss_sum

    @contextmanager
    def rolled_back(self) -> Iterator[None]:
        variables = self._model.variables + self._optimizer.variables
        saved, rate = [variable.numpy() for variable in variables], self._rate
        yield
        self._memory.forget()
        self._rate = rate
        for variable, value in zip(variables, saved, strict=True):
            variable.assign(value)

    def save_weights(self, path: Path) -> None:
        self._model.save_weights(path)
