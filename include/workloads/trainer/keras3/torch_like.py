"""Built layers with PyTorch's initial weights, so that a model learns at the same pace in every framework."""

from typing import Any

from keras import initializers, layers


def _uniform(width: int) -> Any:
    return initializers.RandomUniform(-(width**-0.5), width**-0.5)


def _built(layer: Any, inputs: int) -> Any:
    layer.build((None, None, inputs))
    return layer


def dense(inputs: int, outputs: int, *, bias: bool = True) -> Any:
    """The counterpart of `nn.Linear`."""
    first = {"kernel_initializer": _uniform(inputs), "bias_initializer": _uniform(inputs)}
    return _built(layers.Dense(outputs, use_bias=bias, **first), inputs)


def embedding(vocabulary: int, width: int) -> Any:
    """The counterpart of `nn.Embedding`."""
    return _built(layers.Embedding(vocabulary, width, initializers.RandomNormal(stddev=1)), 1)


def layer_norm(width: int) -> Any:
    """The counterpart of `nn.LayerNorm`."""
    return _built(layers.LayerNormalization(epsilon=1e-5), width)


def lstm(inputs: int, width: int) -> Any:
    """The counterpart of `nn.LSTM`, which has a second bias that only ever appears added to the first."""
    first = {f"{part}_initializer": _uniform(width) for part in ("kernel", "recurrent", "bias")}
    return _built(layers.LSTM(width, return_sequences=True, unit_forget_bias=False, **first), inputs)
