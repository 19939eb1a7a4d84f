"""Words as numbers, the most frequent first, which an adaptive softmax relies on."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from trainer.data.examples import Array

PADDING, UNKNOWN, START, END = range(4)
FIRST_WORD = 4


class Vocabulary:
    def __init__(self, sentences: Iterable[list[str]], max_size: int) -> None:
        counts = Counter(word for sentence in sentences for word in sentence)
        frequent = counts.most_common(max_size - FIRST_WORD)
        self._numbers = {word: number for number, (word, _) in enumerate(frequent, FIRST_WORD)}

    def __len__(self) -> int:
        return FIRST_WORD + len(self._numbers)

    def encode(self, sentence: list[str]) -> list[int]:
        return [self._numbers.get(word, UNKNOWN) for word in sentence]

    def encode_padded(self, sentences: list[list[str]], length: int) -> Array:
        rows = np.full((len(sentences), length), PADDING, dtype=np.int32)
        for row, sentence in zip(rows, sentences, strict=True):
            row[: len(sentence)] = self.encode(sentence[:length])
        return rows


def random_words(random: np.random.Generator, vocabulary: int, shape: tuple[int, ...]) -> Array:
    """Zipf's law, as in real text: it decides how much of an adaptive softmax runs."""
    weights = 1 / np.arange(1, vocabulary - FIRST_WORD + 1)
    return (FIRST_WORD + random.choice(len(weights), shape, p=weights / weights.sum())).astype(np.int32)
