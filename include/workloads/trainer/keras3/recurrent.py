"""LSTMs, by cuDNN where Keras can use it, and otherwise by a loop with as little as possible inside."""

from typing import Any

from keras import ops

from trainer.options import Options

LstmState = tuple[Any, Any]  # the output and the cell


def suits_cudnn(options: Options) -> bool:
    """Whether to let Keras choose cuDNN. JAX's cuDNN LSTM has no 16-bit form, and takes only one GPU."""
    return options.framework == "tensorflow" or (options.precision in ("fp32", "tf32") and options.gpus == 1)


def cast_weights(layer: Any) -> list[Any]:
    """A layer's weights in the type that it computes in. Called in a loop, it would cast them every time."""
    return [ops.cast(weight, layer.compute_dtype) for weight in layer.weights]


def advance(state: LstmState, projected: Any, recurrent_kernel: Any) -> LstmState:
    """An LSTM's next state, given the product of its input and its kernel, plus its bias."""
    admit, keep, candidate, emit = ops.split(projected + ops.matmul(state[0], recurrent_kernel), 4, axis=-1)
    cell = ops.sigmoid(keep) * state[1] + ops.sigmoid(admit) * ops.tanh(candidate)
    return ops.sigmoid(emit) * ops.tanh(cell), cell


def run_lstm(layer: Any, inputs: Any, cudnn: bool) -> Any:
    """An LSTM's output at each position. As in cuDNN, one product projects the inputs of all positions."""
    if cudnn:
        return layer(inputs)
    kernel, recurrent_kernel, bias = cast_weights(layer)

    def step(state: LstmState, projected: Any) -> tuple[LstmState, Any]:
        state = advance(state, projected, recurrent_kernel)
        return state, state[0]

    zeros = ops.zeros((inputs.shape[0], layer.units), layer.compute_dtype)
    _, outputs = ops.scan(step, (zeros, zeros), ops.matmul(ops.swapaxes(inputs, 0, 1), kernel) + bias)
    return ops.swapaxes(outputs, 0, 1)
