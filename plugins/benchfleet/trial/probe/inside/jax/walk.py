"""One pass over a jaxpr, which finds its products and follows its axes, losses and gradients.

Every axis of the computation's inputs has a label, which is one bit. An array's `Axes` give, for each of its
axes, the labels of the inputs' axes that it runs along.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import accumulate
from math import prod
from operator import mul, or_
from typing import Any, NamedTuple, Sequence  # noqa: UP035 (Python 3.8 can't subscript that of collections.abc.)

from ..framework import precision_name
from ..log import no_formula_for

_COPIES = frozenset(
    {"convert_element_type", "reshape", "squeeze", "broadcast_in_dim", "copy", "stop_gradient", "pvary"}
)
_SUMS = frozenset({"reduce_sum", "psum", "psum2", "psum_invariant"})
Axes = Sequence[int]
_OPAQUE = re.compile(
    r"pallas|hi_primitive|ffi_call|custom_call|custom_partitioning|triton|cudnn|scaled_|^te_|^rnn_|bcoo_dot|bcsr_dot"
)
"""Matches the primitives that may multiply matrices, and have no formula."""
_ALGORITHMS = {"BF16": "bf16", "F16": "fp16", "TF32": "tf32", "F32": "fp32", "F64": "fp64", "ANY": "fp8"}


class Value(NamedTuple):
    """What is known of one array."""

    axes: Axes
    scalars: int = 0
    """Not 0 if it can be differentiated. It has a bit for each differentiated scalar that it came from."""
    loss: int = 0
    """The bit of the differentiated scalar that it is, or is the mean of. A sum of them has its negative."""
    is_from_gradient: bool = False


class Loop(NamedTuple):
    """A scan that takes a whole batch in each of its turns."""

    length: int
    scanned: int
    """The labels of the axes that it runs along."""


class Scope(NamedTuple):
    """The loops and transformations that an equation is within."""

    times: int = 1
    """How often it runs, over all devices. It is 0 where that depends on the data."""
    is_differentiated: bool = False
    is_backward: bool = False
    is_recomputed: bool = False
    is_in_loop: bool = False
    loops: tuple[Loop, ...] = ()
    """The scans around it that take a whole batch in each turn."""


class Product(NamedTuple):
    """A matrix product, convolution or attention that a jaxpr runs."""

    equation: Any
    flops: int
    scope: Scope
    kept: Axes
    """The axes of its result."""
    contracted: int
    """The labels of the axes that it sums over."""
    follows_gradients: bool
    """It comes after the gradients, and so may be the optimiser's work."""

    @property
    def is_forward(self) -> bool:
        """Whether it is part of the model's forward pass."""
        return not (self.scope.is_backward or self.follows_gradients)


class Walk:
    """What one pass over a jaxpr finds: its products, its embeddings, and what is known of its outputs."""

    def __init__(self, jaxpr: Any) -> None:
        self.products: list[Product] = []
        self.lookups: list[tuple[Axes, tuple[int, ...]]] = []
        """The axes and shape of the indices of each embedding."""
        self.looks_up_in_turns = False
        """An embedding is within a loop, as it is in generating text."""
        self.mapped = 0
        """The labels of the axes that have one element for each device, as `pmap`'s do."""
        self.updates = 1
        """How many times it updates its weights, as far as its scans show."""
        self.has_gradients = False
        self.unknown_flops: str | None = None
        """Why its FLOPs can't be known, or None if they can."""
        self._labels = self._scalars = self._backward_equations = 0
        self.inputs = [Value(self._new_axes(variable), _is_float(variable)) for variable in jaxpr.invars]
        self.outputs = self._run(jaxpr, self.inputs, Scope())

    def _new_axes(self, variable: Any) -> Axes:
        first, self._labels = self._labels, self._labels + len(shape_of(variable))
        return [1 << index for index in range(first, self._labels)]

    def _run(self, jaxpr: Any, inputs: Sequence[Value], outer: Scope) -> list[Value]:
        # A literal can't be hashed, so variables are found by their identity.
        values = dict(zip(map(id, jaxpr.invars), inputs))

        def read(variable: Any) -> Value:
            return values.get(id(variable)) or _unknown_value(variable)

        for equation in jaxpr.eqns:
            results = self._apply(equation, list(map(read, equation.invars)), _scope_of(equation, outer))
            values.update(zip(map(id, equation.outvars), results))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: Any, operands: list[Value], scope: Scope) -> list[Value]:
        name = equation.primitive.name
        self.has_gradients |= scope.is_backward
        self._backward_equations += scope.is_backward
        if _OPAQUE.search(name):
            self.unknown_flops = no_formula_for(name)
        elif name == "scan":
            return self._scan(equation, operands, scope)
        elif results := self._call(equation, operands, scope):
            return results
        results = [self._result(equation, operands, variable, scope) for variable in equation.outvars]
        axes = [operand.axes for operand in operands]
        if (flops := _flops_of(equation)) is not None and not scope.is_recomputed:
            is_late = self.has_gradients and not scope.is_differentiated
            contracted = _contracted_by(equation, axes)
            self.products.append(Product(equation, flops, scope, results[0].axes, contracted, is_late))
        elif name == "gather" and _is_float(equation.invars[0]) and not scope.is_backward:
            self.lookups.append((axes[1], shape_of(equation.invars[1])))
            self.looks_up_in_turns |= scope.is_in_loop
        return results

    def _result(self, equation: Any, operands: list[Value], variable: Any, scope: Scope) -> Value:
        name, shape = equation.primitive.name, shape_of(variable)
        scalars = union(operand.scalars for operand in operands) if _is_float(variable) else 0
        loss = operands[0].loss if operands else 0
        is_forward = scope.is_differentiated and not scope.is_backward
        if is_forward and scalars and not shape and not (loss and name in _COPIES):
            self._scalars += 1
            loss = 1 << self._scalars
        elif name in _SUMS:
            loss = -abs(loss)
        elif name == "div" and loss < 0:
            loss = -loss
        elif name not in _COPIES:
            loss = 0
        axes = _axes_after(equation, [operand.axes for operand in operands], shape)
        return Value(
            axes if len(axes) == len(shape) else _unknown_value(variable).axes,
            scalars | abs(loss),
            loss,
            scope.is_backward or any(operand.is_from_gradient for operand in operands),
        )

    def _call(self, equation: Any, operands: list[Value], scope: Scope) -> list[Value]:
        """Walks the jaxprs within an equation. Returns its results, if one of those gives them."""
        name, params = equation.primitive.name, equation.params
        if not (bodies := list(_bodies(equation))):
            return []
        if name == "shard_map":
            manual = params.get("newly_manual_axes") or params.get("manual_axes") or params["mesh"].shape
            scope = scope._replace(times=scope.times * prod(params["mesh"].shape[axis] for axis in manual))
            for operand, outer, inner in zip(operands, equation.invars, bodies[0].invars):
                lengths = zip(operand.axes, shape_of(outer), shape_of(inner))
                self.mapped |= union(labels for labels, whole, part in lengths if whole > part == 1)
        elif name == "while":
            scope, bodies = scope._replace(times=0, is_in_loop=True), [_bare_jaxpr(params["body_jaxpr"])]
        results: list[Value] = []
        first, costs = len(self.products), set()
        for body in bodies:
            if name == "cond":  # Only one branch runs.
                del self.products[first:]
            # An index, or the constants of a condition, come before the operands that the body takes.
            given = operands[max(0, len(operands) - len(body.invars)) :]
            fits = _ranks(body.invars) == [len(operand.axes) for operand in given]
            outputs = self._run(body, given if fits else (), scope)
            costs.add(sum(product.flops * product.scope.times for product in self.products[first:]))
            if fits and _ranks(body.outvars) == _ranks(equation.outvars):
                pairs = zip(outputs, results or outputs)
                results = [max(pair, key=lambda value: value.is_from_gradient) for pair in pairs]
        if name == "cond" and len(costs) > 1:
            self.unknown_flops = "The step has branches that differ in their FLOPs."
        return results

    def _scan(self, equation: Any, operands: list[Value], scope: Scope) -> list[Value]:
        """Walks a scan, and returns its results. Carries are told by rank, as JAX's names for them vary."""
        body, length = _bare_jaxpr(equation.params["jaxpr"]), equation.params["length"]
        carries = sum(a == b for a, b in zip(_ranks(body.outvars), _ranks(equation.outvars)))
        whole = sum(a == b for a, b in zip(_ranks(body.invars), _ranks(equation.invars)))
        inputs = operands[:whole] + [value._replace(axes=value.axes[1:]) for value in operands[whole:]]
        carried_labels = []
        for index in range(whole - carries, whole):
            fresh = self._new_axes(body.invars[index])
            inputs[index] = inputs[index]._replace(axes=[a | b for a, b in zip(inputs[index].axes, fresh)])
            carried_labels.append(union(fresh))
        first, backward_before, outer_updates = len(self.products), self._backward_equations, self.updates
        self.updates = 1
        outputs = self._run(body, inputs, scope._replace(times=scope.times * length, is_in_loop=True))
        trains = self._backward_equations > backward_before and not scope.is_differentiated
        if trains or not carries:
            loop = Loop(length, union(value.axes[0] for value in operands[whole:]))
            self.products[first:] = [
                product._replace(scope=product.scope._replace(loops=(*product.scope.loops, loop)))
                for product in self.products[first:]
            ]
        # A scan that only accumulates gradients carries them, but never multiplies a batch by them.
        multiplied = union(product.contracted for product in self.products[first:] if product.is_forward)
        updates = trains and any(
            labels & multiplied and out.is_from_gradient for labels, out in zip(carried_labels, outputs)
        )
        self.updates = max(outer_updates, self.updates * length if updates else 1)
        return outputs[:carries] + [value._replace(axes=(0, *value.axes)) for value in outputs[carries:]]


def _scope_of(equation: Any, outer: Scope) -> Scope:
    """Returns an equation's scope. JAX names each equation after the transformations that made it."""
    for part in equation.source_info.name_stack.stack:
        if part.name == "rematted_computation":
            outer = outer._replace(is_recomputed=True)
        elif part.name in ("jvp", "transpose") and type(part).__name__ == "Transform":
            is_backward = outer.is_backward or part.name != "jvp"
            outer = outer._replace(is_differentiated=True, is_backward=is_backward)
    return outer


def _bodies(equation: Any) -> Iterator[Any]:
    for param in equation.params.values():
        for value in param if isinstance(param, (tuple, list)) else [param]:
            if hasattr(value, "eqns"):
                yield _bare_jaxpr(value)


def _bare_jaxpr(jaxpr: Any) -> Any:
    return jaxpr if hasattr(jaxpr, "invars") else jaxpr.jaxpr


def _ranks(variables: Sequence[Any]) -> list[int]:
    return [len(shape_of(variable)) for variable in variables]


def _unknown_value(variable: Any) -> Value:
    return Value([0] * len(shape_of(variable)))


def _is_float(variable: Any) -> bool:
    return "float" in getattr(getattr(variable.aval, "dtype", None), "name", "")


def union(labels: Iterable[int]) -> int:
    """Returns all these labels as one set of bits."""
    return reduce(or_, labels, 0)


def shape_of(variable: Any) -> tuple[int, ...]:
    """Returns the shape of a jaxpr's variable, which is empty if it is no array."""
    return tuple(getattr(variable.aval, "shape", ()))


def _axes_after(equation: Any, operands: Sequence[Axes], shape: Sequence[int]) -> Axes:
    """Returns the axes of an equation's result, which has this shape."""
    name, params, first = equation.primitive.name, equation.params, operands[0] if operands else ()
    if name == "dot_general":
        (left, right), (left_batch, right_batch) = params["dimension_numbers"]
        shared = [first[a] | operands[1][b] for a, b in zip(left_batch, right_batch)]
        rows, columns = _without(first, (*left, *left_batch)), _without(operands[1], (*right, *right_batch))
        return (*shared, *rows, *columns)
    if name == "conv_general_dilated":
        inputs, _, outputs = params["dimension_numbers"]
        return _placed({outputs[0]: first[inputs[0]]}, shape)
    if name == "transpose":
        return [first[axis] for axis in params["permutation"]]
    if name == "broadcast_in_dim":
        kept = zip(params["broadcast_dimensions"], first, shape_of(equation.invars[0]))
        return _placed({axis: labels for axis, labels, length in kept if length == shape[axis]}, shape)
    if name == "reshape":
        return _reshaped(first, shape_of(equation.invars[0]), shape)
    if name == "gather":
        return _gathered(equation, first, operands[1], shape)
    if name == "squeeze":
        return _without(first, params["dimensions"])
    if name.startswith(("reduce", "arg")) and "axes" in params and len(shape) < len(first):
        return _without(first, params["axes"])
    if name == "unstack":
        return _without(first, [params["axis"]])
    if name == "stack":
        return (*first[: params["axis"]], 0, *first[params["axis"] :])
    # Any other operation is taken to leave an axis where it was, if it has the same length there.
    axes = [0] * len(shape)
    for variable, labels in zip(equation.invars, operands):
        if len(labels) == len(shape):
            for axis, length in enumerate(shape_of(variable)):
                axes[axis] |= labels[axis] if length == shape[axis] else 0
    return axes


def _contracted_by(equation: Any, operands: Sequence[Axes]) -> int:
    """Returns the labels of the axes that a product sums over."""
    name, numbers = equation.primitive.name, equation.params.get("dimension_numbers")
    if name == "dot_general":
        return union(labels[axis] for labels, axes in zip(operands, numbers[0]) for axis in axes)
    if name == "conv_general_dilated":
        return union(labels[axis] for labels, order in zip(operands, numbers) for axis in order[1:])
    return 0


def _without(axes: Axes, removed: Sequence[int]) -> Axes:
    return [labels for axis, labels in enumerate(axes) if axis not in removed]


def _placed(by_axis: dict[int, int], shape: Sequence[int]) -> Axes:
    return [by_axis.get(axis, 0) for axis in range(len(shape))]


def _reshaped(axes: Axes, before: Sequence[int], after: Sequence[int]) -> Axes:
    """Returns the axes after a reshape. Each has the labels of those that it was merged or split from."""
    old, new = ([1, *accumulate(shape, mul)] for shape in (before, after))
    result = [
        union(labels for labels, a, b in zip(axes, old, old[1:]) if max(a, start) < min(b, end))
        for start, end in zip(new, new[1:])
    ]
    if before and after and before[0] == 1:  # A batch of one overlaps nothing.
        result[0] |= axes[0]
    return result


def _gathered(equation: Any, table: Axes, indices: Axes, shape: Sequence[int]) -> Axes:
    """Returns the axes after a gather: those of the indices, and those of the table that are taken whole."""
    numbers, lengths = equation.params["dimension_numbers"], shape_of(equation.invars[0])
    whole = [labels * (a == b) for labels, a, b in zip(table, lengths, equation.params["slice_sizes"])]
    dropped = (*numbers.collapsed_slice_dims, *getattr(numbers, "operand_batching_dims", ()))
    picked = zip((axis for axis in range(len(shape)) if axis not in numbers.offset_dims), indices)
    return _placed({**dict(picked), **dict(zip(numbers.offset_dims, _without(whole, dropped)))}, shape)


def _flops_of(equation: Any) -> int | None:
    """Returns the FLOPs of an equation that is a product, and None for any other."""
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (_, contracted), (_, batched) = params["dimension_numbers"]
        return _product_flops(equation, (*contracted, *batched))
    if name == "ragged_dot_general":  # Each row meets only its own group.
        numbers = params["ragged_dot_dimension_numbers"]
        (_, contracted), (_, batched) = numbers.dot_dimension_numbers
        return _product_flops(equation, (*contracted, *batched, *numbers.rhs_group_dimensions))
    if name == "conv_general_dilated":
        return _convolution_flops(equation)
    if name.startswith("dot_product_attention"):
        query, key = (variable.aval for variable in equation.invars[:2])
        has_heads_first = getattr(params["layout"], "value", params["layout"])
        return int((8 if "bwd" in name else 4) * query.size * key.shape[-2 if has_heads_first else -3])
    return None


def precision_of(equation: Any, has_tf32: bool) -> str:
    """Returns the precision in which a product multiplies. Only `highest` keeps a GPU from using TF32."""
    asked = equation.params.get("precision")
    asked = getattr(asked[0] if isinstance(asked, tuple) else asked, "name", "")
    if algorithm := _ALGORITHMS.get(asked.partition("_")[0]):
        return algorithm
    widest = max((variable.aval.dtype for variable in equation.invars[:2]), key=lambda dtype: dtype.itemsize)
    precision = precision_name(widest)
    return "tf32" if precision == "fp32" and has_tf32 and asked != "HIGHEST" else precision


def _product_flops(equation: Any, shared_axes: tuple[int, ...]) -> int:
    left, right = (variable.aval for variable in equation.invars[:2])
    return int(2 * left.size * prod(n for axis, n in enumerate(right.shape) if axis not in shared_axes))


def _convolution_flops(equation: Any) -> int:
    """Returns a convolution's FLOPs, without the zeros that pad an enlarged input, as in a gradient."""
    orders = zip((*equation.invars, *equation.outvars), equation.params["dimension_numbers"])
    inputs, kernel, outputs = ([variable.aval.shape[axis] for axis in order] for variable, order in orders)
    return int(2 * prod(outputs[:2]) * min(prod(inputs[2:]), prod(outputs[2:])) * prod(kernel[1:]))
