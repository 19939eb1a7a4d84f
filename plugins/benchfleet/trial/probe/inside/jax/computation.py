"""What a traced computation does, and how to find its arrays in each call without flattening the weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import tree_leaves

from ..batches import BatchReader
from .framework import JaxFramework
from .walk import Walk, precision_of, shape_of, union

_NUMBERS = ("float", "bfloat", "int", "uint", "bool", "complex")
_MASK_NAMES = ("attention_mask", "padding_mask")


class Batch(NamedTuple):
    """Where a computation's batch is among its inputs, and how large it is."""

    input_index: int
    """The index of the array that stands for it, among the computation's inputs."""
    shape: tuple[int, ...]
    axis: int
    samples: int
    """The samples in a whole call, which can take several batches or one batch several times."""
    length: int
    """How many token ids of each sample the model is given, or 0 if it isn't text."""


class Computation:
    """What one jaxpr does: its batch, its weights, its loss and its FLOPs.

    The batch is the axis of an input that passes through the most products, and is never summed over. No axis
    of a weight does that, so this holds for frozen weights too, and for inference.
    """

    def __init__(self, jaxpr: Any, output_names: Sequence[str], has_tf32: bool) -> None:
        walk = Walk(jaxpr)
        self.has_gradients, self.steps = walk.has_gradients, walk.updates
        self.unknown_flops = walk.unknown_flops
        forward = [product for product in walk.products if product.is_forward]
        contracted = union(product.contracted for product in forward)
        self.has_products = bool(forward)
        outputs = zip(jaxpr.outvars, walk.outputs)
        updated = Counter(shape_of(variable) for variable, value in outputs if value.is_from_gradient)
        label, self.batch = _batch(walk, jaxpr, list(_candidates(walk, jaxpr, contracted, updated)))
        along_batch = union(labels for product in forward for labels in product.kept if labels & label)
        weights = {
            index: shape_of(variable)
            for index, (variable, value) in enumerate(zip(jaxpr.invars, walk.inputs))
            if len(value.axes) > 1 and union(value.axes) & contracted and not union(value.axes) & along_batch
        }
        self.weights = list(weights.values())
        """The shapes of the inputs that the batch is multiplied by."""
        # A table of positions is multiplied too, but its length can vary within one model's training.
        trained = [shape for shape in self.weights if shape in updated] or self.weights
        self.stage = f"{len(trained)} matrices of {sum(map(prod, trained))} weights"
        self.trained_indexes = [index for index, shape in weights.items() if shape in updated]
        # A new weight runs along every axis of the old one. Its gradient lacks the axis that is summed over.
        changed = [value.axes for value in walk.outputs if value.is_from_gradient]
        self.updates = self.steps > 1 or all(
            any(_runs_along(axes, walk.inputs[index].axes) for axes in changed)
            for index in self.trained_indexes
        )
        """Whether it updates its weights. If it only returns gradients, it may be a micro-batch."""
        # An output that is only an input handed back is ready at once, and is no prediction.
        computed = {id(variable) for equation in jaxpr.eqns for variable in equation.outvars}
        results = {index: output for index, output in enumerate(jaxpr.outvars) if id(output) in computed}
        self.predicted_indexes = [index for index in results if union(walk.outputs[index].axes) & label]
        """The outputs that have a value for each sample."""
        self.flops: dict[str, float] = {}
        for product in walk.products:
            if not product.scope.times:
                self.unknown_flops = "The step has a loop whose length depends on its data."
            elif not product.follows_gradients or union(product.kept) & label:
                precision = precision_of(product.equation, has_tf32)
                self.flops[precision] = self.flops.get(precision, 0) + product.flops * product.scope.times
        self.loss_index = _loss_index(walk, output_names)
        self.marker_index = _smallest_result(results) if self.loss_index is None else self.loss_index
        """The index of an output that shows when the device has finished."""
        references = [
            (prod(shape_of(variable)), index)
            for index, variable in enumerate(jaxpr.invars)
            if hasattr(variable.aval, "inner_aval") and shape_of(variable) in self.weights
        ]
        self.reference_index = min(references, default=(0, None))[1]
        """The index of an input that is updated in place, which shows that if nothing is returned."""
        self.signature = hash((self.stage, self.batch, self.steps, *self.flops.items()))


def _batch(walk: Walk, jaxpr: Any, candidates: Sequence[tuple[Any, int, int]]) -> tuple[int, Batch | None]:
    """Returns the batch's label, and the batch. There is none if two lengths fit equally well."""
    best_fit = max((fit for fit, _, _ in candidates), default=None)
    best = [(index, axis) for fit, index, axis in candidates if fit == best_fit]
    if len({shape_of(jaxpr.invars[index])[axis] for index, axis in best}) != 1:
        return 0, None
    looked_up = union(labels for axes, _ in walk.lookups for labels in axes)

    def preference(candidate: tuple[int, int]) -> tuple[bool, int]:
        axes = walk.inputs[candidate[0]].axes
        return axes[candidate[1]] & looked_up > 0, len(axes)

    index, axis = max(best, key=preference)
    shape, axes = shape_of(jaxpr.invars[index]), walk.inputs[index].axes
    label = axes[axis]
    forward = (product for product in walk.products if product.is_forward)
    scopes = [product.scope for product in forward if union(product.kept) & label]
    scope = max(scopes, key=lambda scope: scope.is_differentiated)
    if not scope.times and walk.has_gradients:
        return label, None
    samples = shape[axis] * prod(loop.length for loop in scope.loops if not loop.scanned & label)
    samples *= prod(length for labels, length in zip(axes, shape[:axis]) if labels & walk.mapped)
    divided = walk.mapped | union(loop.scanned for loop in scope.loops)
    others = [
        n for n, labels in enumerate(axes) if n > axis or (n < axis and not labels & divided and shape[n] > 1)
    ]
    length, is_ids = 0, str(jaxpr.invars[index].aval.dtype).endswith(("int64", "int32", "int16"))
    # A call that generates text is measured in new tokens, which its input doesn't show.
    if is_ids and len(others) == 1 and (walk.has_gradients or not walk.looks_up_in_turns):
        length = shape[others[0]]
        # A step that shifts its own targets gives the model all but the last id.
        first = next((lengths for indices, lengths in walk.lookups if union(indices) & label), ())
        length -= length not in first and length - 1 in first
    return label, Batch(index, shape, axis, samples, length)


def _candidates(
    walk: Walk, jaxpr: Any, contracted: int, updated: Counter[Any]
) -> Iterator[tuple[Any, int, int]]:
    """Yields how well each axis that could be the batch's fits, with its input's index and its own."""
    kept = [union(product.kept) for product in walk.products if product.is_forward]
    passes = Counter(label for labels in kept for label in _bits(labels))
    # Weights and an optimiser's state have a gradient, or a new value, of their own shape among the outputs.
    spare = Counter(map(shape_of, jaxpr.invars)) - updated
    for index, (variable, value) in enumerate(zip(jaxpr.invars, walk.inputs)):
        for axis, label in enumerate(value.axes if spare[shape_of(variable)] > 0 else ()):
            count, is_summed = passes[label], bool(label & contracted)
            # Routing to experts can sum over the batch. Ids are no weights, so they are still taken.
            is_routed = not value.scalars and 2 * count > len(kept)
            if count >= min(2, len(kept) / 2) > 0 and (is_routed or not is_summed):
                yield (not is_summed, count, shape_of(variable)[axis] > 1, -axis), index, axis


def _bits(labels: int) -> Iterator[int]:
    while labels:
        yield labels & -labels
        labels &= labels - 1


def _runs_along(axes: Sequence[int], others: Sequence[int]) -> bool:
    return len(axes) == len(others) and all(a & b for a, b in zip(axes, others))


def _loss_index(walk: Walk, names: Sequence[str]) -> int | None:
    """Returns the output that is a differentiated scalar. Of several, it is `loss` or their total."""
    losses = {index: value for index, value in enumerate(walk.outputs) if value.loss > 0}
    parts = union(value.scalars & ~value.loss for value in losses.values())
    totals = [index for index, value in losses.items() if not value.loss & parts]
    named = [index for index in losses if names[index] in ("loss", "total_loss")]
    return next(
        (indexes[0] for indexes in (named, totals) if len({losses[n].loss for n in indexes}) == 1), None
    )


def _smallest_result(results: dict[int, Any]) -> int | None:
    """Returns the index of the smallest of these outputs that holds numbers."""
    sizes = [
        (prod(shape_of(variable)), index)
        for index, variable in results.items()
        if getattr(getattr(variable.aval, "dtype", None), "name", "").startswith(_NUMBERS)
    ]
    return min(((size, index) for size, index in sizes if size), default=(0, None))[1]


class LeafPath:
    """The path to one leaf of a pytree. Plain containers are indexed, and only what is left is flattened."""

    def __init__(self, tree: Any, index: int) -> None:
        self.path: list[Any] = []
        while type(tree) in (tuple, list, dict):
            for key in sorted(tree) if type(tree) is dict else range(len(tree)):
                if index < (count := len(tree_leaves(tree[key]))):
                    break
                index -= count
            self.path.append(key)
            tree = tree[key]
        self._index = None if tree_leaves(tree)[index] is tree else index

    def within(self, tree: Any) -> Any:
        """Returns the leaf at this path in a pytree of the same structure."""
        for key in self.path:
            tree = tree[key]
        return tree if self._index is None else tree_leaves(tree)[self._index]

    def holder(self, tree: Any) -> Any:
        """Returns the innermost plain container of that leaf."""
        for key in self.path[:-1]:
            tree = tree[key]
        return tree


class Rows:
    """An array as the model sees it, with one sample in each row, however it is laid out."""

    dtype: Any = None

    def __init__(self, array: Any, shape: tuple[int, ...], is_time_first: bool = False) -> None:
        self.shape, self.dtype = shape, array.dtype
        self._array, self._is_time_first = array, is_time_first

    def fetch(self, framework: JaxFramework) -> Callable[[], Any]:
        """Starts copying the array to the host. Returns a function that later gives its rows."""
        get, (rows, length) = framework.fetch(self._array), self.shape
        if self._is_time_first:
            return lambda: np.swapaxes(get(), -1, -2).reshape(rows, -1)[:, :length]
        return lambda: get().reshape(rows, -1)[:, :length]


class TokenCounter:
    """A counter of the tokens in the batches of one computation."""

    def __init__(self, readers: dict[Any, BatchReader], batch: Batch, arguments: Any) -> None:
        """`readers` are shared by the job's computations, so that what one learns of the padding is kept."""
        self._batch, self._ids = batch, LeafPath(arguments, batch.input_index)
        self._is_time_first = batch.axis == len(batch.shape) - 1
        rows = prod(batch.shape) // batch.shape[-2 if self._is_time_first else -1]
        self._shape = rows, batch.length
        holder = self._ids.holder(arguments)
        name = next((name for name in _MASK_NAMES if type(holder) is dict and name in holder), None)
        self._mask_name = name if name and np.shape(holder[name]) == batch.shape else None
        self._reader = readers[self._mask_name]

    def size(self, arguments: Any) -> tuple[int, Any, int]:
        """Returns samples, tokens and positions. Ids that are donated or on other hosts can't be read."""
        ids, samples = self._ids.within(arguments), self._batch.samples
        if hasattr(ids, "is_deleted") and (ids.is_deleted() or not ids.is_fully_addressable):
            return samples, 0, 0
        batch = {"input_ids": Rows(ids, self._shape, self._is_time_first)}
        if self._mask_name:
            mask = self._ids.holder(arguments)[self._mask_name]
            batch["attention_mask"] = Rows(mask, self._shape, self._is_time_first)
        rows, tokens, _ = self._reader.size(batch, self._reader.main_array(batch))
        times = samples / rows
        all_tokens = (lambda: tokens() * times) if callable(tokens) else tokens * times
        return samples, all_tokens, samples * self._batch.length
