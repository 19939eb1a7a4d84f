"""Transformer-XL (Dai et al., 2019), layer for layer as in PyTorch."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from trainer.data.examples import Batch, Data
from trainer.keras3 import torch_like
from trainer.keras3.adaptive_softmax import AdaptiveSoftmax
from trainer.keras3.task import Task, Tensors
from trainer.options import Options
from trainer.sizes import XL_DROPOUT, XL_HEADS, xl_cutoffs, xl_width_and_depth


def by_head(features: Any) -> Any:
    """The features with their last axis split among the heads, which come before the positions."""
    return ops.swapaxes(ops.reshape(features, (*features.shape[:-1], XL_HEADS, -1)), -2, -3)


def by_position(by_distance: Any) -> Any:
    """Scores for each query and key, from those for each query and distance, the farthest first.

    Each row must move one place further than the next. Reading a padded table at another width does that,
    and spares a look-up, whose gradient is slow. What it gives for a key after its query means nothing.
    """
    *outer, queries, keys = by_distance.shape
    flat = ops.reshape(ops.pad(by_distance, [(0, 0), (0, 0), (0, 0), (0, 1)]), (*outer, -1))
    return ops.reshape(flat[..., queries - 1 : -1], (*outer, queries, keys))


class Layer(keras.Layer):  # type: ignore[misc]
    """Relative attention over a segment and the one before, and then a feed-forward network."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.position, self.merge = (torch_like.dense(width, width, bias=False) for _ in range(3))
        self.key_value = torch_like.dense(width, 2 * width, bias=False)
        self.content_bias = self.add_weight(shape=(XL_HEADS, 1, width // XL_HEADS), initializer="zeros")
        self.position_bias = self.add_weight(shape=(XL_HEADS, 1, width // XL_HEADS), initializer="zeros")
        self.dropout = layers.Dropout(XL_DROPOUT)
        self.widen, self.narrow = torch_like.dense(width, 4 * width), torch_like.dense(4 * width, width)
        self.attention_norm, self.feed_forward_norm = (torch_like.layer_norm(width) for _ in range(2))
        self.built = True

    def call(self, hidden: Any, memory: Any, encodings: Any, training: bool) -> Any:
        """The layer's output for a segment. `memory` was its input for the segment before."""

        def dropout(features: Any) -> Any:
            return self.dropout(features, training=training)

        length = hidden.shape[1]
        keys, values = map(by_head, ops.split(self.key_value(ops.concatenate([memory, hidden], 1)), 2, 2))
        queries, distances = by_head(self.query(hidden)), by_head(self.position(encodings))
        scores = ops.einsum("bhqw,bhkw->bhqk", queries + self.content_bias, keys)
        scores += by_position(ops.einsum("bhqw,hdw->bhqd", queries + self.position_bias, distances))
        is_later = ops.arange(2 * length) > ops.arange(length, 2 * length)[:, None]
        shares = ops.softmax(
            ops.where(is_later, -np.inf, ops.cast(scores, "float32") * keys.shape[3] ** -0.5)
        )
        attended = ops.swapaxes(ops.matmul(ops.cast(shares, values.dtype), values), 1, 2)
        hidden = self.attention_norm(hidden + dropout(self.merge(ops.reshape(attended, hidden.shape))))
        return self.feed_forward_norm(hidden + dropout(self.narrow(dropout(ops.relu(self.widen(hidden))))))


class TransformerXl(Task):
    """A language model whose layers each remember their input for the segment before."""

    def __init__(self, options: Options, data: Data) -> None:
        super().__init__()
        width, depth = xl_width_and_depth(options.small)
        self._width, self._length = width, data.length
        self.embedding = torch_like.embedding(data.vocabulary, width)
        self.dropout = layers.Dropout(XL_DROPOUT)
        self.stack = [Layer(width) for _ in range(depth)]
        self.softmax = AdaptiveSoftmax(width, data.vocabulary, xl_cutoffs(data.vocabulary))

    def first_memory(self, rows: int) -> Batch:
        """Zeros in place of each layer's input for the segment before the first."""
        zeros = np.zeros((rows, self._length, self._width), self.compute_dtype)
        return {f"memory_{depth}": zeros for depth in range(len(self.stack))}

    def _features(self, batch: Tensors, training: bool) -> Any:
        hidden = self.dropout(self.embedding(batch["inputs"]), training=training)
        distances = np.arange(2 * self._length)[::-1, None]
        angles = distances * 10_000 ** (-np.arange(0, self._width, 2) / self._width)
        encodings = ops.convert_to_tensor(np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32))
        for depth, layer in enumerate(self.stack):
            memory, batch[f"memory_{depth}"] = batch[f"memory_{depth}"], ops.stop_gradient(hidden)
            hidden = layer(hidden, memory, encodings, training=training)
        return self.dropout(hidden, training=training)

    def batch_loss(self, batch: Tensors, training: bool = True) -> Any:
        """The cross-entropy per word."""
        features = ops.reshape(self._features(batch, training), (-1, self._width))
        return self.softmax.mean_loss(features, ops.reshape(batch["labels"], (-1,)), training)

    def outputs(self, batch: Tensors) -> Any:
        """The likeliest next word at each position."""
        # Row by row: a whole batch's probabilities of every word take gigabytes.
        return ops.map(self.softmax.likeliest_words, self._features(batch, training=False))

    def infer(self, batch: Tensors) -> Any:
        """Scoring the text, as for a perplexity."""
        return self.batch_loss(batch, training=False)
