"""Pairs of user and item, for a recommender that learns from implicit feedback."""

from pathlib import Path

import numpy as np

from trainer.data.examples import Array, Batch, Data, Examples, InMemory, choose, synthetic_train_examples
from trainer.data.metrics import HitRateAtTen
from trainer.data.tables import read_columns
from trainer.errors import BadInputError
from trainer.options import Options

MOVIELENS_20M_USERS, MOVIELENS_20M_ITEMS = 138_493, 26_744
TRAINING_NEGATIVES = 4
EVALUATION_NEGATIVES = 99
MAX_REDRAWS = 100


class Interactions(Examples):
    """Each chosen item once, and for each of those some items drawn at random, labelled 0."""

    def __init__(self, pairs: Array, items: int) -> None:
        self._pairs, self._items = pairs.astype(np.int32), items

    def __len__(self) -> int:
        return len(self._pairs) * (1 + TRAINING_NEGATIVES)

    def batch(self, indices: Array, seed: int) -> Batch:
        pairs, chosen = self._pairs[indices % len(self._pairs)], indices < len(self._pairs)
        drawn = np.random.default_rng([seed, int(indices[0])]).integers(self._items, size=len(indices))
        pairs[:, 1] = np.where(chosen, pairs[:, 1], drawn)
        return {"inputs": pairs[:, None], "labels": chosen[:, None].astype(np.float32)}


def load(options: Options) -> Data:
    return (
        synthetic(options) if options.synthetic else ratings_file(Path(options.data), options.data_fraction)
    )


def synthetic(options: Options) -> Data:
    """Users of each of ten tastes choose among a tenth of the items."""
    users, items = (10, 200) if options.small else (MOVIELENS_20M_USERS, MOVIELENS_20M_ITEMS)
    random = np.random.default_rng(options.seed)

    def choices(choosers: Array) -> Array:
        return np.stack([choosers, random.integers(items // 10, size=len(choosers)) * 10 + choosers % 10], 1)

    pair_count = -(-synthetic_train_examples(options) // (1 + TRAINING_NEGATIVES))
    train, held_out = choices(random.integers(users, size=pair_count)), choices(np.arange(min(users, 1000)))
    candidates = with_negatives(held_out, np.concatenate([train, held_out]), items)
    return Data(Interactions(train, items), candidates, HitRateAtTen(), users=users, items=items)


def ratings_file(path: Path, fraction: float) -> Data:
    """Each user's last row in time is held out. The fraction is of users, whose histories stay whole."""
    path = path / "ratings.csv" if path.is_dir() else path
    user_ids: dict[str, int] = {}
    item_ids: dict[str, int] = {}
    columns = ("userId", "user"), ("movieId", "itemId", "item"), ("timestamp",)
    pairs = np.fromiter(
        (
            (
                user_ids.setdefault(user, len(user_ids)),
                item_ids.setdefault(item, len(item_ids)),
                seconds(path, line, time),
            )
            for line, (user, item, time) in read_columns(path, *columns)
        ),
        dtype=(np.int64, 3),
    )
    if len(item_ids) <= EVALUATION_NEGATIVES:
        raise BadInputError(f"{path} has {len(item_ids)} items, and a hit rate needs at least 100")
    pairs = pairs[np.isin(pairs[:, 0], choose(len(user_ids), fraction))]
    pairs = pairs[np.lexsort((pairs[:, 2], pairs[:, 0])), :2]
    is_last = np.append(pairs[1:, 0] != pairs[:-1, 0], True)
    items = len(item_ids)
    candidates = with_negatives(pairs[is_last], pairs, items)
    return Data(
        Interactions(pairs[~is_last], items), candidates, HitRateAtTen(), users=len(user_ids), items=items
    )


def seconds(path: Path, line: int, timestamp: str) -> int:
    try:
        return int(timestamp if timestamp.isdecimal() else np.datetime64(timestamp, "s").astype(np.int64))
    except ValueError as error:
        raise BadInputError(
            f"{path}, line {line}: {timestamp!r} is not Unix seconds or an ISO date"
        ) from error


def with_negatives(held_out: Array, known: Array, items: int) -> InMemory:
    """Each held-out item, followed by items that its user never chose."""
    random = np.random.default_rng(0)
    known_keys = np.sort(known[:, 0] * items + known[:, 1])
    users = np.repeat(held_out[:, :1], 1 + EVALUATION_NEGATIVES, axis=1)
    candidates = np.repeat(held_out[:, 1:], 1 + EVALUATION_NEGATIVES, axis=1)
    to_draw = np.ones(candidates.shape, dtype=bool)
    to_draw[:, 0] = False
    for _ in range(MAX_REDRAWS):  # bounded, since a user may have chosen everything
        candidates[to_draw] = random.integers(items, size=to_draw.sum())
        keys = users[to_draw] * items + candidates[to_draw]
        to_draw[to_draw.copy()] = (
            known_keys[np.searchsorted(known_keys, keys).clip(max=len(known) - 1)] == keys
        )
        if not to_draw.any():
            break
    labels = np.zeros(candidates.shape, dtype=np.float32)
    labels[:, 0] = 1
    return InMemory(inputs=np.stack([users, candidates], axis=2).astype(np.int32), labels=labels)
