"""What a model is given: the samples and tokens in a batch, and whether its call is a rollout."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

from .steps import EVALUATION, GENERATING

_MAX_DEPTH, _MAX_WIDTH = 4, 8
_ID_NAMES = ("input_ids", "token_ids")
_FIRST_LOOKS, _LOOK_EVERY = 8, 32  # The batches that are searched for padding, until some is found.
_SHORTEST_PADDING = 3


class BatchReader:
    """A reader of one model's or loader's batches. For speed, it remembers where their arrays are."""

    def __init__(self, fetch: Callable[[Any], Any], argument_names: Sequence[str] = ()) -> None:
        """`fetch` starts copying an array to the host, and returns what later gives it to NumPy, or None.

        `argument_names` are for batches that are a call's `(args, kwargs)`.
        """
        self.is_time_first = self.has_mask = False
        self._fetch, self._argument_names = fetch, argument_names
        self._path: tuple[Any, ...] | None = None
        self._mask_path: tuple[Any, ...] = ()
        self._dimensions = self._batches = 0
        self.is_text = self._is_list = False
        self._type: Any = None
        self._pads_left = False
        self._padding_id: int | None = None

    def main_array(self, batch: Any) -> Any:
        """Returns the array that stands for the batch, or None if it has none."""
        if self._path is not None:
            try:
                array = reduce(getitem, self._path, batch)
                shape: Any = array.shape if type(array) is self._type else ()
                if len(shape) == self._dimensions and shape[0] is not None:
                    return array
            except (LookupError, TypeError, AttributeError):
                pass
        return self._search(batch)

    def samples(self, batch: Any, array: Any) -> int:
        """Returns how many samples are in a batch with this main array."""
        if self._is_list:
            return len(reduce(getitem, (self._path or ())[:-1], batch))
        if self._dimensions == 1 and "float" in str(array.dtype):
            return 1  # The features of one sample, which has no batch around it.
        return int(array.shape[self.is_time_first])

    def size(self, batch: Any, array: Any, reads_padding: bool = True) -> tuple[int, Any, int]:
        """Returns the samples, tokens and positions of a batch with this main array, for `OpenStep`."""
        samples = self.samples(batch, array)
        if not self.is_text:
            return samples, 0, 0
        positions = int(array.shape[0] * array.shape[1])
        self._batches += 1
        if not reads_padding:
            return samples, positions, positions
        if self.has_mask and (mask := self._mask(batch, array)) is not None and (get := self._fetch(mask)):
            return samples, lambda: (get() != 0).sum(), positions
        is_due = self._batches <= _FIRST_LOOKS or not self._batches % _LOOK_EVERY
        if (is_due or self._padding_id is not None) and (get := self._fetch(array)):
            return samples, lambda: positions - self._padding(get()), positions
        return samples, positions, positions

    def _mask(self, batch: Any, array: Any) -> Any:
        try:
            mask = reduce(getitem, self._mask_path, batch)
            return mask if mask.shape == array.shape else None
        except (LookupError, TypeError, AttributeError):
            return None

    def _padding(self, ids: Any) -> int:
        """Returns how many of these ids are padding: one id at an end of rows, which is rare elsewhere."""
        rows = ids.T if self.is_time_first else ids
        for pads_left in (False, True) if self._padding_id is None else ():
            if (padding_id := _padding_id(rows[:, ::-1] if pads_left else rows)) is not None:
                self._padding_id, self._pads_left = padding_id, pads_left
                break
        if self._padding_id is None:
            return 0
        return _trailing(rows[:, ::-1] if self._pads_left else rows, self._padding_id)

    def _search(self, batch: Any) -> Any:
        if not (arrays := list(_arrays(batch, ()))):
            return None
        names = {(0, index): name for index, name in enumerate(self._argument_names)}
        named = {names.get(path, path[-1:] and path[-1]): (path, array) for path, array in reversed(arrays)}
        first = next((entry for entry in arrays if len(entry[1].shape) > 1), arrays[0])
        path, array = next((named[name] for name in _ID_NAMES if name in named), first)
        self._path, self._type, self._dimensions = path, type(array), len(array.shape)
        self.is_text = self._dimensions == 2 and bool(re.search("int(16|32|64)", str(array.dtype)))
        # PyTorch's own `padding_mask`s mark the padding, and only Keras's, beside `token_ids`, the tokens.
        mask_name = "padding_mask" if "token_ids" in named else "attention_mask"
        self._mask_path = named.get(mask_name, ((), None))[0]
        self.has_mask = self.is_text and mask_name in named
        # A detection model takes a list of images, whose first dimension is their colour.
        holder = reduce(getitem, path[:-1], batch)
        is_image = self._dimensions == 3 and array.shape[0] == 3 and len(path) > 1 + bool(names)
        self._is_list = is_image and isinstance(holder, (list, tuple)) and all(map(_is_image, holder))
        return array


def _padding_id(rows: Any) -> int | None:
    """Returns the id that ends some row in a run, if nine in ten of its uses are at the rows' ends."""
    ends_in_run = (rows[:, -_SHORTEST_PADDING:] == rows[:, -1:]).all(1)
    if rows.shape[1] <= _SHORTEST_PADDING or not ends_in_run.any():
        return None
    candidate = int(rows[ends_in_run.argmax(), -1])
    return candidate if _trailing(rows, candidate) >= 0.9 * (rows == candidate).sum() else None


def _trailing(rows: Any, padding_id: int) -> int:
    """Returns how many of this id end the rows. A row of nothing else is constant input, and has none."""
    return int((rows != padding_id)[:, ::-1].argmax(1).sum())


def _is_image(value: Any) -> bool:
    return len(getattr(value, "shape", ())) == 3 and bool(value.shape[0] == 3)


def _arrays(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, (Mapping, list, tuple)):
        if len(path) < _MAX_DEPTH:
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value[:_MAX_WIDTH]):
                yield from _arrays(item, (*path, key))
    elif hasattr(type(value), "dtype") and not getattr(value, "is_nested", False) and len(value.shape):
        # Keras builds a model by calling its layers with placeholders, whose batch has no size.
        yield from [] if value.shape[0] is None else [(path, value)]


_LEAST_CALLS = 3
_ENVIRONMENT_LIBRARIES = ("gymnasium", "gym", "torchrl")


class DecodingDetector:
    """A detector of decoding: calls with text one token longer each time, or only the latest token."""

    def __init__(self) -> None:
        self.is_seen = False
        self._shape: Sequence[int] = (0, 0)
        self._run = 0

    def add(self, shape: Sequence[int]) -> None:
        """Notes the rows and length of a call's token ids."""
        goes_on = shape[0] == self._shape[0] and shape[1] in (1, self._shape[1] + 1)
        self._shape, self._run = shape, self._run + 1 if goes_on else 0
        self.is_seen |= self._run >= 2


class RolloutDetector:
    """A detector of reinforcement learning's rollouts, which call the model as evaluation does.

    Rollouts come before the first update, and take many calls in turn. Those calls decode text, or act on
    fewer samples than an update gets. Evaluation before the first update does neither, unless it generates
    text too, and `steady` tells that apart by how seldom it comes.
    """

    def __init__(self) -> None:
        self._decoding = DecodingDetector()
        self._calls: Counter[int] = Counter()
        self._unloaded_calls: Counter[int] = Counter()
        self._rollout_sizes: set[int] | None = None
        self._has_environment = False

    def add_call(self, samples: int, ids_shape: Sequence[int] | None, follows_loader: bool = False) -> None:
        """Notes a call of a model without gradients. Only those before the first update matter."""
        if self._rollout_sizes is None:
            self._calls[samples] += 1
            self._unloaded_calls[samples] += not follows_loader
            if ids_shape:
                self._decoding.add(ids_shape)

    def begin_training(self, samples: float) -> None:
        """Decides at the first update which sizes of call are rollouts. `samples` is its batch's size."""
        if self._rollout_sizes is None:
            self._has_environment = any(name in sys.modules for name in _ENVIRONMENT_LIBRARIES)
            calls = self._calls if self._decoding.is_seen else self._unloaded_calls
            is_any_size = self._decoding.is_seen or self._has_environment
            self._rollout_sizes = {
                n for n in calls if calls[n] >= _LEAST_CALLS and (is_any_size or n < samples)
            }

    def pause_of(self, samples: int) -> str | None:
        """Returns the pause of a call that looks like evaluation, or None if it surely is a rollout."""
        if samples not in (self._rollout_sizes or ()):
            return EVALUATION
        return None if self._has_environment else GENERATING
