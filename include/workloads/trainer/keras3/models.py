"""Keras models with the same layers and parameter counts as their PyTorch namesakes."""

from typing import Any

import keras
from keras import layers, ops

from trainer.data.examples import Data
from trainer.keras3.gnmt import Gnmt
from trainer.keras3.mask_rcnn import MaskRcnn
from trainer.keras3.recurrent import suits_cudnn
from trainer.keras3.ssd import Ssd
from trainer.keras3.task import Task, Tensors
from trainer.keras3.transformer_xl import TransformerXl
from trainer.options import Options
from trainer.sizes import LSTM_EMBEDDING, LSTM_UNITS, NCF_FACTORS, NCF_LAYERS


def lenet(images: Any, classes: int) -> Any:
    """The logits of LeNet-5."""
    features = layers.MaxPooling2D(2)(layers.Conv2D(6, 5, padding="same", activation="relu")(images))
    features = layers.MaxPooling2D(2)(layers.Conv2D(16, 5, activation="relu")(features))
    features = layers.Dense(120, activation="relu")(layers.Flatten()(features))
    return layers.Dense(classes)(layers.Dense(84, activation="relu")(features))


def alexnet(images: Any, classes: int) -> Any:
    """The logits of torchvision's form of AlexNet."""
    features = layers.Conv2D(64, 11, strides=4, activation="relu")(layers.ZeroPadding2D(2)(images))
    features = layers.MaxPooling2D(3, 2)(features)
    features = layers.MaxPooling2D(3, 2)(layers.Conv2D(192, 5, padding="same", activation="relu")(features))
    for filters in (384, 256, 256):
        features = layers.Conv2D(filters, 3, padding="same", activation="relu")(features)
    features = layers.MaxPooling2D(3, 2)(features)
    if features.shape[1] == 1:  # what torchvision's adaptive pooling does to a small input
        features = layers.UpSampling2D(6)(features)
    features = layers.Flatten()(features)
    for _ in range(2):
        features = layers.Dense(4096, activation="relu")(layers.Dropout(0.5)(features))
    return layers.Dense(classes)(features)


def as_in_torchvision(layer: Any) -> Any:
    """Keras ships ResNet v1. Version 1.5 strides in the 3×3 convolution, and does more work per image."""
    config = layer.get_config()
    if isinstance(layer, layers.Conv2D):
        config["use_bias"] = False
        config["kernel_initializer"] = keras.initializers.VarianceScaling(2, "fan_out", "untruncated_normal")
        if layer.name.startswith(("conv3_block1_", "conv4_block1_", "conv5_block1_")):
            config["strides"] = 2 if layer.name.endswith(("_0_conv", "_2_conv")) else 1
    if isinstance(layer, layers.BatchNormalization):
        config["momentum"] = 0.9
    return type(layer).from_config(config)


def resnet50(images: Any, classes: int) -> Any:
    """The logits of ResNet-50 v1.5."""
    original = keras.applications.ResNet50(
        weights=None, input_shape=images.shape[1:], classes=classes, classifier_activation=None
    )
    return keras.models.clone_model(original, clone_function=as_in_torchvision)(images)


def ncf(pairs: Any, users: int, items: int) -> Any:
    """The logit of each pair of a user and an item, by neural collaborative filtering."""

    def embed(width: int) -> list[Any]:
        return [layers.Embedding(users, width)(pairs[..., 0]), layers.Embedding(items, width)(pairs[..., 1])]

    hidden = layers.Concatenate()(embed(NCF_LAYERS[0] // 2))
    for width in NCF_LAYERS[1:]:
        hidden = layers.Dense(width, activation="relu")(hidden)
    return layers.Dense(1)(layers.Concatenate()([layers.Multiply()(embed(NCF_FACTORS)), hidden]))[..., 0]


def lstm(tokens: Any, options: Options, data: Data) -> Any:
    """The logits of a bidirectional LSTM that classifies text."""
    recurrent = layers.Bidirectional(
        layers.LSTM(LSTM_UNITS, use_cudnn="auto" if suits_cudnn(options) else False)
    )
    features = recurrent(layers.Embedding(data.vocabulary, LSTM_EMBEDDING)(tokens))
    return layers.Dense(data.classes)(layers.Dropout(0.5)(features))


class Classifier(Task):
    """A network that takes a batch's inputs and gives logits."""

    def __init__(self, inputs: Any, logits: Any, *, binary: bool = False, suits_xla: bool = True) -> None:
        super().__init__()
        self.network, self.suits_xla = keras.Model(inputs, logits), suits_xla
        self._crossentropy = ops.binary_crossentropy if binary else ops.sparse_categorical_crossentropy
        # A file of weights then also loads into the bare network.
        self.save_weights, self.load_weights = self.network.save_weights, self.network.load_weights

    def batch_loss(self, batch: Tensors) -> Any:
        """The mean cross-entropy."""
        logits = ops.cast(self.network(batch["inputs"], training=True), "float32")
        return ops.mean(self._crossentropy(batch["labels"], logits, from_logits=True))

    def outputs(self, batch: Tensors) -> Any:
        """The logits."""
        return self.network(batch["inputs"], training=False)


def build_task(options: Options, data: Data) -> Task:
    """The Keras model that the options name."""
    match options.model:
        case "gnmt":
            return Gnmt(options, data)
        case "transformer-xl":
            return TransformerXl(options, data)
        case "ncf":
            pairs = keras.Input((None, 2), dtype="int32")
            return Classifier(pairs, ncf(pairs, data.users, data.items), binary=True)
        case "lstm":
            tokens = keras.Input((None,), dtype="int32")
            return Classifier(tokens, lstm(tokens, options, data), suits_xla=False)  # XLA lacks cuDNN's LSTM
        case "ssd300-resnet34" if options.ssd:
            return Ssd(options, options.ssd, data.classes)
        case "maskrcnn":
            return MaskRcnn(options, data)
        case _:
            images = keras.Input(options.image_shape, dtype="uint8")
            network = {"lenet": lenet, "alexnet": alexnet, "resnet50": resnet50}[options.model]
            return Classifier(images, network(layers.Rescaling(1 / 127.5, -1)(images), data.classes))
