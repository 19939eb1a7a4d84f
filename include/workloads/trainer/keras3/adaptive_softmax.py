"""The adaptive softmax (Grave et al., 2017) with fixed shapes, at the cost of PyTorch's with changing ones.

A head predicts the frequent words and which cluster a rarer one is in. Only the rows whose label is in a
cluster need that cluster's tail, and their number changes with each batch. So a loop takes them in blocks,
for as long as there are any. Such a loop can't be differentiated, so it works out its own gradients.
"""

from itertools import pairwise
from typing import Any

import keras
from keras import ops

from trainer.keras3 import torch_like

# Each cluster's last block is partly empty. With this many in a batch, that adds under 3% to a step's FLOPs.
BLOCKS = 48
# Without this factor, the gradient of a rare word's logit would be too small for fp16.
GRADIENT_SCALE = 1024


class AdaptiveSoftmax(keras.Layer):  # type: ignore[misc]
    """The counterpart of `nn.AdaptiveLogSoftmaxWithLoss`, with tails as wide as the head."""

    def __init__(self, width: int, vocabulary: int, cutoffs: list[int]) -> None:
        super().__init__()
        self._frequent, self._clusters = cutoffs[0], list(pairwise([*cutoffs, vocabulary]))
        self.head = torch_like.dense(width, cutoffs[0] + len(cutoffs), bias=False)
        self.projections = [torch_like.dense(width, width, bias=False) for _ in cutoffs]
        self.tails = [torch_like.dense(width, end - start, bias=False) for start, end in self._clusters]
        self.built = True

    def mean_loss(self, features: Any, labels: Any, training: bool) -> Any:
        """The mean cross-entropy of rows of features. It has gradients only in training."""
        head_labels, total = labels, 0.0
        for cluster, (start, end) in enumerate(self._clusters):
            inside = (labels >= start) & (labels < end)
            head_labels = ops.where(inside, self._frequent + cluster, head_labels)
            hidden, kernel = self.projections[cluster](features), self.tails[cluster].kernel
            total += tail_loss(hidden, ops.convert_to_tensor(kernel), labels - start, inside, training)
        logits = ops.cast(self.head(features), "float32")
        total += ops.sum(ops.sparse_categorical_crossentropy(head_labels, logits, from_logits=True))
        return total / labels.shape[0]

    def likeliest_words(self, features: Any) -> Any:
        """The most probable word of the whole vocabulary, for each row of features."""
        head = ops.log_softmax(ops.cast(self.head(features), "float32"))
        parts = [head[:, : self._frequent]]
        for cluster, (projection, tail) in enumerate(zip(self.projections, self.tails, strict=True)):
            within = ops.log_softmax(ops.cast(tail(projection(features)), "float32"))
            parts.append(within + head[:, self._frequent + cluster, None])
        return ops.argmax(ops.concatenate(parts, axis=1), axis=1)


def tail_loss(hidden: Any, kernel: Any, labels: Any, inside: Any, training: bool) -> Any:
    """The summed cross-entropy of the logits `hidden @ kernel`, over the rows that are `inside`."""
    row_count, dtype = hidden.shape[0], hidden.dtype
    block = -(-row_count // BLOCKS)
    scale = GRADIENT_SCALE / block
    inside = ops.cast(inside, "int32")
    order, count = ops.argsort(1 - inside), ops.sum(inside)
    fixed_hidden, fixed_kernel = ops.stop_gradient(hidden), ops.stop_gradient(ops.cast(kernel, dtype))

    def add_block(start: Any, loss: Any, gradients: list[Any]) -> tuple[Any, Any, list[Any]]:
        places = start + ops.arange(block)
        rows = ops.take(order, ops.minimum(places, row_count - 1))
        counted = ops.cast(places < count, "float32")[:, None]
        chosen = ops.take(fixed_hidden, rows, axis=0)
        log_shares = ops.log_softmax(ops.cast(ops.matmul(chosen, fixed_kernel), "float32"))
        truth = ops.cast(ops.equal(ops.take(labels, rows)[:, None], ops.arange(kernel.shape[1])), "float32")
        if training:
            errors = ops.cast(scale * counted * (ops.exp(log_shares) - truth), dtype)
            of_rows = ops.cast(ops.einsum("rv,wv->rw", errors, fixed_kernel), "float32")
            gradients = [
                gradients[0] + ops.scatter(rows[:, None], of_rows, hidden.shape),
                gradients[1] + ops.cast(ops.einsum("rw,rv->wv", chosen, errors), "float32"),
            ]
        return start + block, loss - ops.sum(counted * truth * log_shares), gradients

    zeros = [ops.zeros(given.shape, "float32") for given in (hidden, kernel) if training]
    first = ops.zeros((), "int32"), ops.zeros((), "float32"), zeros
    _, loss, gradients = ops.while_loop(lambda start, *_: start < count, add_block, first)

    def backward(upstream: Any) -> tuple[Any, Any]:
        return ops.cast(upstream / scale * gradients[0], dtype), upstream / scale * gradients[1]

    return ops.custom_gradient(lambda *_: (loss, backward))(hidden, kernel) if training else loss
