"""ResNet's stages, with torchvision's padding, strides and initial weights."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import layers, ops


def he_normal() -> Any:
    """Returns the initialiser that torchvision gives to a convolution before a ReLU."""
    return keras.initializers.VarianceScaling(2, "fan_out", "untruncated_normal")


def normalised_convolution(features: Any, filters: int, size: int, stride: int = 1) -> Any:
    """Returns the features after a convolution and batch normalisation."""
    # With a stride, Keras's "same" pads one side more than the other, and PyTorch pads both alike.
    if stride > 1 and size > 1:
        features = layers.ZeroPadding2D(size // 2)(features)
    padding = "same" if stride == 1 else "valid"
    convolution = layers.Conv2D(
        filters, size, stride, padding, use_bias=False, kernel_initializer=he_normal()
    )
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(convolution(features))


def residual_block(features: Any, width: int, stride: int, bottleneck: bool) -> Any:
    """Returns the features after one block. A bottleneck strides in its 3×3 convolution, as in v1.5."""
    if bottleneck:
        branch = ops.relu(normalised_convolution(features, width, 1))
        branch = ops.relu(normalised_convolution(branch, width, 3, stride))
        branch = normalised_convolution(branch, 4 * width, 1)
    else:
        branch = ops.relu(normalised_convolution(features, width, 3, stride))
        branch = normalised_convolution(branch, width, 3)
    if stride > 1 or branch.shape[-1] != features.shape[-1]:
        features = normalised_convolution(features, branch.shape[-1], 1, stride)
    return ops.relu(branch + features)


def stages(
    images: Any,
    blocks: Sequence[int],
    bottleneck: bool,
    strides: Sequence[int] = (1, 2, 2, 2),
    width: int = 64,
) -> list[Any]:
    """Returns each stage's features. A stage has its number of `blocks`, and twice the width of the last."""
    features = ops.relu(normalised_convolution(images, width, 7, 2))
    features = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(features))
    outputs = []
    for stage, count in enumerate(blocks):
        for block in range(count):
            features = residual_block(features, width << stage, 1 if block else strides[stage], bottleneck)
        outputs.append(features)
    return outputs
