"""Sentences with their translations."""

from pathlib import Path

import numpy as np

from trainer.data.examples import (
    IGNORED_LABEL,
    SYNTHETIC_HELD_OUT_EXAMPLES,
    Array,
    Batch,
    Data,
    Examples,
    split,
    synthetic_train_examples,
)
from trainer.data.metrics import NextToken
from trainer.data.tables import read_lines
from trainer.data.vocabulary import END, PADDING, START, Vocabulary, random_words
from trainer.errors import BadInputError
from trainer.options import Options


class SentencePairs(Examples):
    """Sentences padded to the longest of all, since XLA needs one shape and every framework gets the same."""

    def __init__(self, sources: Array, targets: Array) -> None:
        self._sources, self._targets = (
            side[:, : (side != PADDING).sum(axis=1).max()] for side in (sources, targets)
        )

    def __len__(self) -> int:
        return len(self._sources)

    def batch(self, indices: Array, seed: int) -> Batch:
        sources, targets = self._sources[indices], self._targets[indices]
        source_lengths, target_lengths = (sources != PADDING).sum(axis=1), (targets != PADDING).sum(axis=1)
        labels = np.pad(targets, ((0, 0), (0, 1)), constant_values=PADDING).astype(np.int64)
        labels[np.arange(len(labels)), target_lengths] = END
        return {
            "inputs": np.ascontiguousarray(sources),
            "earlier_words": np.pad(targets, ((0, 0), (1, 0)), constant_values=START),
            "labels": np.where(labels == PADDING, IGNORED_LABEL, labels),
            "tokens": source_lengths + target_lengths + 1,
        }


def load(options: Options) -> Data:
    vocabulary, length = (200, 8) if options.small else (32_320, 50)
    return (synthetic if options.synthetic else parallel_text)(options, vocabulary, length)


def synthetic(options: Options, vocabulary: int, length: int) -> Data:
    """The translation is a copy."""
    random = np.random.default_rng(options.seed)
    train = random_words(random, vocabulary, (synthetic_train_examples(options), length))
    held_out = random_words(random, vocabulary, (SYNTHETIC_HELD_OUT_EXAMPLES, length))
    return Data(
        SentencePairs(train, train), SentencePairs(held_out, held_out), NextToken(), vocabulary=vocabulary
    )


def parallel_text(options: Options, max_vocabulary: int, length: int) -> Data:
    path, pairs = Path(options.data), []
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        if "\t" not in line:
            raise BadInputError(f"{path}, line {number}: expected a sentence, a tab and its translation")
        source, target = line.split("\t")[:2]
        if source.strip() and target.strip():
            pairs.append((source, target))
    parts = split(len(pairs), options.data_fraction)
    words = Vocabulary((side.split() for index in parts[0] for side in pairs[index]), max_vocabulary)

    def encode(part: Array, side: int) -> Array:
        return words.encode_padded([pairs[index][side].split() for index in part], length)

    train, held_out = (SentencePairs(encode(part, 0), encode(part, 1)) for part in parts)
    return Data(train, held_out, NextToken(), vocabulary=len(words))
