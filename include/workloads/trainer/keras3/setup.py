"""The model and optimiser that both Keras engines start from."""

from typing import Any

import keras
from keras import ops

from trainer.catalogue import ADAM_EPSILON, MOMENTUM
from trainer.data.examples import Data
from trainer.errors import BadInputError
from trainer.keras3.models import build_network
from trainer.options import Options

POLICIES = {"fp32": "float32", "tf32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}


def build_model(options: Options, data: Data) -> Any:
    keras.utils.set_random_seed(options.seed)
    keras.config.set_image_data_format("channels_last")
    keras.config.set_dtype_policy(POLICIES[options.precision])
    model = build_network(options, data)
    if options.weights:
        try:
            model.load_weights(options.weights)
        except (OSError, ValueError) as error:
            message = f"{options.weights} doesn't hold weights for this model: {str(error)[:300]}"
            raise BadInputError(message) from error
    return model


def build_optimizer(options: Options, model: Any) -> tuple[Any, Any]:
    """The optimiser, and the variable that holds its learning rate."""
    if options.optimizer == "adam":
        optimizer = keras.optimizers.Adam(options.learning_rate, epsilon=ADAM_EPSILON)
    else:
        optimizer = keras.optimizers.SGD(options.learning_rate, MOMENTUM * (options.optimizer == "momentum"))
    learning_rate = optimizer.learning_rate
    if options.precision == "fp16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    if options.training:
        optimizer.build(model.trainable_variables)
    return optimizer, learning_rate


def with_weight_decay(options: Options, loss: Any, weights: list[Any]) -> Any:
    """As an L2 penalty, which is what PyTorch's optimisers apply. Keras's own is decoupled."""
    if not options.weight_decay:
        return loss
    return loss + options.weight_decay / 2 * sum(ops.sum(ops.square(weight)) for weight in weights)
