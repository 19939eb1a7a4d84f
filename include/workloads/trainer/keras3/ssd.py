"""MLPerf's SSD300, layer for layer as in PyTorch."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from trainer.keras3.boxes import smooth_l1
from trainer.keras3.resnet import stages
from trainer.keras3.task import Task, Tensors
from trainer.options import Options
from trainer.presets import IMAGENET_MEAN, IMAGENET_STD, SSD_NEGATIVES_PER_POSITIVE, SsdLevel, SsdShape


def next_feature_map(features: Any, level: SsdLevel) -> Any:
    """Returns a level's features, made from those of the level before."""
    features = layers.Conv2D(level.channels // 2, 1, activation="relu")(features)
    features = layers.ZeroPadding2D(level.stride - 1)(features)
    return layers.Conv2D(level.channels, 3, level.stride, activation="relu")(features)


class Ssd(Task):
    """A detector that gives four offsets and each class's score for every default box."""

    def __init__(self, options: Options, shape: SsdShape, classes: int) -> None:
        super().__init__()
        images = keras.Input(options.image_shape, dtype="uint8")
        scales = 1 / np.array(IMAGENET_STD)
        normalised = layers.Rescaling(scales.tolist(), (-scales * IMAGENET_MEAN).tolist())(images)
        # The third stage has no stride, so that small objects stay visible.
        features = stages(normalised, shape.resnet_blocks[:3], bottleneck=False, strides=(1, 2, 1))[-1]
        outputs: list[Any] = []
        for level in shape.levels:
            features = next_feature_map(features, level) if outputs else features
            head = layers.Conv2D(len(level.box_sizes_px) * (4 + classes), 3, padding="same")
            outputs.append(layers.Reshape((-1, 4 + classes))(head(features)))
        self.network = keras.Model(images, layers.Concatenate(axis=1)(outputs))

    def _offsets_and_logits(self, batch: Tensors, training: bool) -> tuple[Any, Any]:
        outputs = ops.cast(self.network(batch["inputs"], training=training), "float32")
        return outputs[..., :4], outputs[..., 4:]

    def outputs(self, batch: Tensors) -> Any:
        offsets, logits = self._offsets_and_logits(batch, training=False)
        return ops.concatenate([offsets, ops.softmax(logits)], axis=2)

    def batch_loss(self, batch: Tensors) -> Any:
        """Returns the loss of the matched boxes and of the background boxes that are most wrong."""
        offsets, logits = self._offsets_and_logits(batch, training=True)
        matched = batch["labels"] > 0
        matches = ops.sum(ops.cast(matched, "int32"), axis=1, keepdims=True)
        box_losses = ops.sum(smooth_l1(offsets - batch["offsets"], beta=1), axis=2)
        class_losses = ops.sparse_categorical_crossentropy(batch["labels"], logits, from_logits=True)
        ranks = ops.argsort(ops.argsort(ops.where(matched, 1.0, -ops.stop_gradient(class_losses))))
        counted = ops.logical_or(matched, ranks < SSD_NEGATIVES_PER_POSITIVE * matches)
        losses = ops.where(matched, box_losses, 0.0) + ops.where(counted, class_losses, 0.0)
        return ops.mean(ops.sum(losses / ops.cast(matches, "float32"), axis=1))
