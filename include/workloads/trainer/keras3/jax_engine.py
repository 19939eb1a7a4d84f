"""Steps of a Keras model on JAX: compiled by XLA, with each batch sharded over the devices."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainer.data.examples import Array, Batch, Data
from trainer.engine import Engine
from trainer.errors import BadInputError
from trainer.keras3.setup import build_model, build_optimizer, regularised
from trainer.keras3.task import Memory, remembering
from trainer.options import Options

configure: Callable[[str, object], None] = jax.config.update
partition: Callable[..., PartitionSpec] = PartitionSpec
wait_for: Callable[[Any], Any] = jax.block_until_ready


class State(NamedTuple):
    """The values that a training step changes, on the devices."""

    trainable: list[Any]
    fixed: list[Any]
    optimizer: list[Any]
    loss_sum: Any


def find_devices(options: Options) -> list[Any]:
    """The devices that the options ask for. It must run before any tensor is made."""
    if not options.gpus:
        configure("jax_platforms", "cpu")
        configure("jax_num_cpu_devices", options.cpu_replicas)
        return list(jax.devices())
    # By default JAX takes 75% of the memory at once, which hides its use and caps the batch size.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    gpus = [device for device in jax.devices() if device.platform == "gpu"]
    if options.gpus > len(gpus):
        raise BadInputError(f"--gpus {options.gpus}, but JAX {jax.__version__} sees {len(gpus)} GPUs")
    if options.precision == "tf32" and float(gpus[0].compute_capability) < 8:
        raise BadInputError(f"{gpus[0].device_kind} has no TF32")
    return gpus[: options.gpus]


class JaxEngine(Engine):
    """The engine for JAX. The model's variables only name the values, which live in a `State`."""

    def __init__(self, options: Options) -> None:
        self.version = f"{jax.__version__} (Keras {keras.__version__})"
        self._options = options
        mesh = Mesh(np.array(find_devices(options)), ("batch",))
        self._replicated = NamedSharding(mesh, partition())
        self._sharded = NamedSharding(mesh, partition("batch"))
        # Left alone, JAX computes float32 products in TF32.
        configure("jax_default_matmul_precision", "highest" if options.precision == "fp32" else None)
        self._outputs: Any = None

    def build(self, data: Data) -> None:
        self._model = build_model(self._options, data)
        self._optimizer, self._rate_variable = build_optimizer(self._options, self._model)
        groups = (
            self._model.trainable_variables,
            self._model.non_trainable_variables,
            self._optimizer.variables,
        )
        trainable, fixed, optimizer = ([variable.numpy() for variable in group] for group in groups)
        self._state = jax.device_put(State(trainable, fixed, optimizer, np.float32(0)), self._replicated)
        for variable in (variable for group in groups for variable in group):
            variable.value.delete()  # the state has a copy, and the device's memory is for batches
        self._rate: tuple[float | None, Any] = None, None
        self._memory = Memory(self._model, self._options, self._copy_to_devices)
        shardings = self._replicated, self._sharded
        self._compiled_update = jax.jit(self._update, donate_argnums=0, out_shardings=shardings)
        self._compiled_infer = self._compile_forward(self._model.infer)
        self._compiled_outputs = self._compile_forward(self._model.outputs)

    def _scope(self, trainable: list[Any], fixed: list[Any]) -> Any:
        """A context in which the model's variables have these values, and which records their changes."""
        variables = self._model.trainable_variables + self._model.non_trainable_variables
        return keras.StatelessScope(list(zip(variables, trainable + fixed, strict=True)))

    def _compile_forward(self, method: Callable[[Any], Any]) -> Any:
        def forward(trainable: list[Any], fixed: list[Any], batch: Any, memory: Any) -> tuple[Any, Any]:
            with self._scope(trainable, fixed):
                return remembering(method, batch, memory)

        return jax.jit(forward, out_shardings=(None, self._sharded))

    def _update(self, state: State, batch: Any, learning_rate: Any, memory: Any) -> tuple[State, Any]:
        variables = self._optimizer.variables
        optimizer = [
            learning_rate if variable is self._rate_variable else value
            for variable, value in zip(variables, state.optimizer, strict=True)
        ]
        with keras.StatelessScope(list(zip(variables, optimizer, strict=True))):
            scale = self._optimizer.scale_loss(1.0)

        def objective(trainable: list[Any]) -> tuple[Any, Any]:
            with self._scope(trainable, state.fixed) as scope:
                loss, next_memory = remembering(self._model.batch_loss, batch, memory)
            fixed = list(map(scope.get_current_value, self._model.non_trainable_variables))
            return scale * loss, (loss, fixed, next_memory)

        gradients, (loss, fixed, memory) = jax.grad(objective, has_aux=True)(state.trainable)
        gradients = regularised(self._options, gradients, state.trainable, scale)
        trainable, optimizer = self._optimizer.stateless_apply(optimizer, gradients, state.trainable)
        return State(list(trainable), fixed, list(optimizer), state.loss_sum + loss), memory

    def _copy_to_devices(self, batch: Batch) -> Any:
        return jax.device_put(batch, self._sharded)

    def place(self, batch: Batch) -> Any:
        return self._copy_to_devices(self._model.with_fixed_shapes(batch))

    def train_step(self, batch: Any, learning_rate: float) -> None:
        if learning_rate != self._rate[0]:  # spares most steps a copy to the device
            self._rate = learning_rate, jax.device_put(np.float32(learning_rate), self._replicated)
        self._state = self._memory.through(self._compiled_update, self._state, batch, self._rate[1])

    def inference_step(self, batch: Any) -> None:
        earlier, state = self._outputs, self._state
        self._outputs = self._memory.through(self._compiled_infer, state.trainable, state.fixed, batch)
        if not self._options.gpus:
            wait_for(earlier)  # a GPU finishes independent steps in order; a CPU needn't

    def predict(self, batch: Any) -> Array:
        state = self._state
        outputs = self._memory.through(
            self._compiled_outputs, state.trainable, state.fixed, batch, held_out=True
        )
        return np.asarray(outputs).astype(np.float32)

    def synchronise(self) -> float:
        wait_for((self._state, self._outputs))
        loss_sum = float(self._state.loss_sum)
        self._state = self._state._replace(loss_sum=jax.device_put(np.float32(0), self._replicated))
        return loss_sum

    @contextmanager
    def rolled_back(self) -> Iterator[None]:
        saved = jax.tree.map(np.array, self._state)
        yield
        self._memory.forget()
        self._state = jax.device_put(saved, self._replicated)

    def save_weights(self, path: Path) -> None:
        variables = self._model.trainable_variables + self._model.non_trainable_variables
        for variable, value in zip(variables, self._state.trainable + self._state.fixed, strict=True):
            variable.assign(value)
        self._model.save_weights(path)
