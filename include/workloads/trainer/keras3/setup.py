"""The model and optimiser that both Keras engines start from."""

from typing import Any

import keras
from keras import ops

from trainer.catalogue import ADAM_EPSILON, MOMENTUM
from trainer.data.examples import Data
from trainer.errors import BadInputError
from trainer.keras3.models import build_task
from trainer.keras3.task import Task
from trainer.options import Options

POLICIES = {"fp32": "float32", "tf32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}


def build_model(options: Options, data: Data) -> Task:
    """The model in the precision that was asked for, with its first weights."""
    keras.utils.set_random_seed(options.seed)
    keras.config.set_image_data_format("channels_last")
    keras.config.set_dtype_policy(POLICIES[options.precision])
    model = build_task(options, data)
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


def regularised(options: Options, gradients: list[Any], weights: list[Any], scale: Any) -> list[Any]:
    """The gradients of `scale` times a loss, clipped and then with weight decay, as in PyTorch.

    Keras's own weight decay is decoupled from the gradients, which is another algorithm.
    """
    if max_norm := options.spec.max_gradient_norm:
        norm = ops.sqrt(sum(ops.sum(ops.square(gradient / scale)) for gradient in gradients))
        gradients = [gradient * ops.minimum(1.0, max_norm / (norm + 1e-6)) for gradient in gradients]
    if options.weight_decay:
        decay = scale * options.weight_decay
        gradients = [gradient + decay * weight for gradient, weight in zip(gradients, weights, strict=True)]
    return gradients
