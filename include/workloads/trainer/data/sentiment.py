"""Short texts, each with a class."""

import re
from pathlib import Path

import numpy as np

from trainer.data.examples import SYNTHETIC_HELD_OUT_EXAMPLES, Data, InMemory, split, synthetic_train_examples
from trainer.data.metrics import TopOne
from trainer.data.tables import read_columns
from trainer.data.vocabulary import FIRST_WORD, Vocabulary, random_words
from trainer.errors import BadInputError
from trainer.options import Options

WORD = re.compile(r"[\w']+|[^\w\s]")


def load(options: Options) -> Data:
    vocabulary, length = (200, 12) if options.small else (100_000, 64)
    return (synthetic if options.synthetic else labelled_texts)(options, vocabulary, length)


def synthetic(options: Options, vocabulary: int, length: int) -> Data:
    """The last word gives the class away."""
    random = np.random.default_rng(options.seed)

    def examples(count: int) -> InMemory:
        words, labels = random_words(random, vocabulary, (count, length)), random.integers(2, size=count)
        words[:, -1] = FIRST_WORD + labels
        return InMemory(inputs=words, labels=labels)

    train, held_out = examples(synthetic_train_examples(options)), examples(SYNTHETIC_HELD_OUT_EXAMPLES)
    return Data(train, held_out, TopOne(), classes=2, vocabulary=vocabulary)


def labelled_texts(options: Options, max_vocabulary: int, length: int) -> Data:
    path = Path(options.data)
    rows = [row for _, row in read_columns(path, ("label", "sentiment"), ("text", "SentimentText"))]
    classes, labels = np.unique([label for label, _ in rows], return_inverse=True)
    if len(classes) < 2:
        raise BadInputError(f"{path} has {len(classes)} different labels, and needs at least 2")
    parts = split(len(rows), options.data_fraction)
    texts = [[WORD.findall(rows[index][1].lower()) for index in part] for part in parts]
    vocabulary = Vocabulary(texts[0], max_vocabulary)
    train, held_out = (
        InMemory(inputs=vocabulary.encode_padded(sentences, length), labels=labels[part])
        for sentences, part in zip(texts, parts, strict=True)
    )
    return Data(train, held_out, TopOne(), classes=len(classes), vocabulary=len(vocabulary))
