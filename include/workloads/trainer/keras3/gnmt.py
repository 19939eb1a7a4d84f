"""GNMT (Wu et al., 2016), layer for layer as in PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import layers, ops

from trainer.data.examples import IGNORED_LABEL, Data
from trainer.data.vocabulary import PADDING
from trainer.keras3 import torch_like
from trainer.keras3.recurrent import LstmState, advance, cast_weights, run_lstm, suits_cudnn
from trainer.keras3.task import Task, Tensors
from trainer.options import Options
from trainer.sizes import GNMT_DROPOUT, GNMT_LABEL_SMOOTHING, gnmt_width

Source = tuple[Any, Any, Any]  # encoded words, their attention keys, and where the padding is
Recurrence = Callable[[int, Any], Any]  # runs the decoder's LSTM of that depth


class Gnmt(Task):
    """Four residual LSTMs a side, joined by additive attention."""

    suits_xla = False  # XLA lacks cuDNN's LSTM

    def __init__(self, options: Options, data: Data) -> None:
        super().__init__()
        width = gnmt_width(options.small)
        self._width, self._cudnn = width, suits_cudnn(options)

        def lstms(*input_widths: int) -> list[Any]:
            return [torch_like.lstm(inputs, width) for inputs in input_widths]

        self.embedding = torch_like.embedding(data.vocabulary, width)
        self.dropout = layers.Dropout(GNMT_DROPOUT)
        self.rightward, self.leftward = lstms(width, width)
        self.encoder = lstms(2 * width, width, width)
        self.decoder = lstms(width, 2 * width, 2 * width, 2 * width)
        self.query, self.key = torch_like.dense(width, width, bias=False), torch_like.dense(width, width)
        self.alignment = torch_like.dense(width, 1, bias=False)
        self.classifier = torch_like.dense(width, data.vocabulary)

    def _encode(self, words: Any, training: bool) -> Source:
        padding = ops.equal(words, PADDING)
        # Each sentence is reversed within its own length, so that the leftward pass meets padding last.
        positions = ops.arange(words.shape[1])
        lengths = ops.sum(ops.cast(~padding, "int32"), axis=1, keepdims=True)
        reversal = ops.where(padding, positions, lengths - 1 - positions)
        flat_reversal = reversal + words.shape[1] * ops.arange(words.shape[0])[:, None]

        def reverse(features: Any) -> Any:
            # Whole rows are moved, because a look-up of single numbers has a slow gradient.
            return ops.take(ops.reshape(features, (-1, self._width)), flat_reversal, axis=0)

        embedded = self.dropout(self.embedding(words), training=training)
        leftward = reverse(run_lstm(self.leftward, reverse(embedded), self._cudnn))
        hidden = ops.concatenate([run_lstm(self.rightward, embedded, self._cudnn), leftward], axis=2)
        for depth, layer in enumerate(self.encoder):
            output = run_lstm(layer, self.dropout(hidden, training=training), self._cudnn)
            hidden = output + hidden if depth else output
        return hidden, self.key(hidden), padding

    def _decode(self, words: Any, source: Source, recur: Recurrence, training: bool) -> Any:
        """The features from which the classifier tells the words that follow `words`."""
        encoded, keys, padding = source
        hidden = recur(0, self.dropout(self.embedding(words), training=training))
        # As a sum, this fuses with the tanh, whose result has a vector for each pair of words.
        [alignment] = cast_weights(self.alignment)
        scores = ops.sum(ops.tanh(self.query(hidden)[:, :, None] + keys[:, None]) * alignment[:, 0], axis=3)
        shares = ops.softmax(ops.where(padding[:, None], -np.inf, ops.cast(scores, "float32")))
        context = ops.matmul(ops.cast(shares, encoded.dtype), encoded)
        for depth in range(1, len(self.decoder)):
            output = recur(depth, self.dropout(ops.concatenate([hidden, context], axis=2), training=training))
            hidden = output + hidden if depth > 1 else output
        return hidden

    def _teacher_forced(self, batch: Tensors, training: bool) -> Any:
        def recur(depth: int, inputs: Any) -> Any:
            return run_lstm(self.decoder[depth], inputs, self._cudnn)

        source = self._encode(batch["inputs"], training)
        return self.classifier(self._decode(batch["earlier_words"], source, recur, training))

    def batch_loss(self, batch: Tensors) -> Any:
        """The cross-entropy per word, with smoothed labels."""
        logits = ops.cast(self._teacher_forced(batch, training=True), "float32")
        counted = ops.cast(ops.not_equal(batch["labels"], IGNORED_LABEL), "float32")
        exact = ops.sparse_categorical_crossentropy(ops.maximum(batch["labels"], 0), logits, from_logits=True)
        uniform = ops.logsumexp(logits, axis=2) - ops.mean(logits, axis=2)
        losses = (1 - GNMT_LABEL_SMOOTHING) * exact + GNMT_LABEL_SMOOTHING * uniform
        return ops.sum(losses * counted) / ops.sum(counted)

    def outputs(self, batch: Tensors) -> Any:
        """The likeliest word at each position, given the reference's earlier words."""
        return ops.argmax(self._teacher_forced(batch, training=False), axis=2)

    def infer(self, batch: Tensors) -> Any:
        """Greedy decoding for as long as the reference, so that the work doesn't depend on the weights."""
        source = self._encode(batch["inputs"], training=False)
        lstms, classifier = list(map(cast_weights, self.decoder)), cast_weights(self.classifier)
        rows, length = batch["labels"].shape

        def add_word(position: Any, so_far: tuple[Any, Any, list[LstmState]]) -> Any:
            sentences, words, states = so_far[0], so_far[1], list(so_far[2])

            def recur(depth: int, inputs: Any) -> Any:
                kernel, recurrent_kernel, bias = lstms[depth]
                projected = ops.matmul(inputs[:, 0], kernel) + bias
                states[depth] = advance(states[depth], projected, recurrent_kernel)
                return states[depth][0][:, None]

            features = self._decode(words, source, recur, training=False)
            words = ops.argmax(ops.matmul(features, classifier[0]) + classifier[1], axis=2)
            return ops.where(ops.equal(ops.arange(length), position), words, sentences), words, states

        zeros = ops.zeros((rows, self._width), self.compute_dtype)
        start = ops.cast(batch["earlier_words"][:, :1], "int32")
        first = ops.zeros((rows, length), "int32"), start, [(zeros, zeros)] * len(lstms)
        return ops.fori_loop(0, length, add_word, first)[0]
