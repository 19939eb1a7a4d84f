"""Running text, cut into segments that follow one another."""

from pathlib import Path

import numpy as np

from trainer.data.examples import HELD_OUT_SHARE, Array, Data, InMemory, synthetic_train_examples
from trainer.data.metrics import NextToken
from trainer.data.tables import read_lines
from trainer.data.vocabulary import END, Vocabulary, random_words
from trainer.errors import BadInputError
from trainer.options import Options

WIKITEXT_103_VOCABULARY = 267_735


def load(options: Options) -> Data:
    vocabulary, length = (200, 16) if options.small else (WIKITEXT_103_VOCABULARY, 192)
    if options.decoder:
        vocabulary, length = options.decoder.vocabulary, options.decoder.length
    if options.synthetic:
        # Each word comes twice, so half of the text can be predicted.
        random = np.random.default_rng(options.seed)
        train, held_out = (
            random_words(random, vocabulary, (count * length // 2 + 1,)).repeat(2)
            for count in (synthetic_train_examples(options), options.global_batch_size)
        )
    else:
        path = Path(options.data)
        words = Vocabulary((line.split() for line in read_lines(path)), vocabulary)
        tokens = np.fromiter(
            (token for line in read_lines(path) for token in [*words.encode(line.split()), END]), np.int32
        )
        tokens = tokens[: round(len(tokens) * options.data_fraction)]
        train, held_out = np.split(tokens, [round(len(tokens) * (1 - HELD_OUT_SHARE))])
        vocabulary = len(words)
        if len(held_out) <= length:
            raise BadInputError(f"{path} gives {len(tokens)} tokens: too few to hold out {length + 1}")
    return Data(
        segments(train, length),
        segments(held_out, length),
        NextToken(),
        vocabulary=vocabulary,
        length=length,
        contiguous=True,
    )


def segments(tokens: Array, length: int) -> InMemory:
    count = (len(tokens) - 1) // length
    return InMemory(
        inputs=tokens[: count * length].reshape(count, length),
        labels=tokens[1 : count * length + 1].reshape(count, length),
        tokens=np.full(count, length),
    )
