"""Keras on TensorFlow. Steps are timed on the host, and their FLOPs are read from the traced graph."""

from __future__ import annotations

import functools
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from math import prod
from typing import Any

import keras
import tensorflow as tf

from ..framework import Framework, precision_name
from ..log import Unknowable, no_formula_for
from ..recorder import Recorder
from .source import Backend, Work

_EXACT_IN_FLOAT32 = 2**24
_OPAQUE = re.compile(r"RNN|LSTM|GRU|MatMul|Conv[23]?D|XlaCallModule|XlaDot|XlaConv")
_CONVOLUTIONS = re.compile(r"(Conv[23]D|DepthwiseConv2dNative)(Backprop(Input|Filter)(V2)?)?")
_BODIES = ("f", "body", "then_branch", "else_branch")


class _TensorFlowFramework(Framework):
    """The recorder's adapter for TensorFlow."""

    def gpu_allocated_bytes(self) -> tuple[int, int] | None:
        if not tf.config.list_logical_devices("GPU"):
            return None
        allocated = tf.config.experimental.get_memory_info("GPU:0")
        return allocated["current"], allocated["peak"]

    def facts(self) -> dict[str, Any]:
        settings = {"tensorflow": tf.__version__, "tf32": _uses_tf32()}
        return {"framework_version": tf.__version__, "settings": settings}


class OnTensorFlow(Backend):
    """Keras's backend on TensorFlow. Its functions take an iterator, so a batch is seen further in."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder, _TensorFlowFramework())
        self._work: Work | None = None
        self._flops: dict[Any, dict[str, float]] = {}
        """The FLOPs of one sample, by the graph's function and the shape of a sample."""
        trainer = sys.modules["keras.src.backend.tensorflow.trainer"]
        owner = getattr(trainer, "Trainer", None) or trainer.TensorFlowTrainer
        if convert := getattr(owner, "_autoconvert_optionals", None):
            keras.Model._autoconvert_optionals = lambda model, step: convert(model, self._watched(step))

    def run(self, model: Any, function: Any, args: tuple[Any, ...], work: Work) -> Any:
        if isinstance(args[0], list):  # It predicts.
            work.batches = args[0]
            return self._traced(function, args[0], work.batches)
        if model.steps_per_execution > 1 and not model.run_eagerly:
            return self._run_in_graph(model, function, args, work)
        self._work = work
        try:
            return function(*args)
        finally:
            self._work = None

    def call(self, function: Callable[[], Any]) -> Any:
        self.recorder.ran_uncounted("The model is called outside a graph, where it can't be counted.")
        return function()

    def is_traced(self, array: Any) -> bool:
        return not tf.executing_eagerly()

    def _watched(self, step: Any) -> Any:
        @functools.wraps(step, updated=())
        def watched(batch: Any) -> Any:
            if self._work is None or not tf.executing_eagerly():
                return step(batch)
            self._work.batches.append(batch)
            return self._traced(step, batch, [batch])

        return tf.autograph.experimental.do_not_convert(watched)

    def _traced(self, function: Any, argument: Any, batches: list[Any]) -> Any:
        """Calls a function, and notes its tracing and its FLOPs if it is a graph's."""
        if not hasattr(function, "experimental_get_tracing_count"):
            return self.call(lambda: function(argument))
        traces, began_s = function.experimental_get_tracing_count(), time.monotonic()
        results = function(argument)
        is_new = function.experimental_get_tracing_count() > traces
        if is_new:  # That includes one run of the graph, within which XLA compiles it.
            self.recorder.compiled(time.monotonic() - began_s)
        with self.recorder.log.guarding("flops"):
            self._add_flops(function, batches, is_new)
        return results

    def _add_flops(self, function: Any, batches: list[Any], is_new: bool) -> None:
        """Adds a call's FLOPs. They are kept per sample, since a retraced graph has no batch size."""
        step = self.recorder.step
        # A step has FLOPs only if those of each of its micro-batches are known.
        earlier, step.flops = step.flops if step.calls else {}, None
        shapes: list[Any] = [
            next((leaf.shape for leaf in tf.nest.flatten(batch) if hasattr(leaf, "shape")), ())
            for batch in batches
        ]
        if not all(len(shape) and shape[0] for shape in shapes):
            return
        key, samples = (id(function), *shapes[0][1:]), sum(shape[0] for shape in shapes)
        graph = function._list_all_concrete_functions()[-1].graph if is_new else None
        if is_new and (flops := _graph_flops(graph, _uses_tf32())):
            self._flops[key] = {precision: count / samples for precision, count in flops.items()}
        if (per_sample := self._flops.get(key)) and earlier is not None:
            step.flops = earlier
            step.add_flops({precision: count * samples for precision, count in per_sample.items()})

    def _run_in_graph(self, model: Any, function: Any, args: tuple[Any, ...], work: Work) -> Any:
        """Runs several steps in one graph. Their batches never reach Python, so it reads Keras's counters."""
        reason = "With `steps_per_execution`, TensorFlow's graph has no fixed shapes."
        self.recorder.log.give_up("flops", reason)
        before = self._counters(model)
        results = function(*args)
        steps, work.samples = (max(0, new - old) for old, new in zip(before, self._counters(model)))
        work.steps = steps or model.steps_per_execution
        return results

    def _counters(self, model: Any) -> tuple[int, int]:
        """Returns the steps and the samples so far, or zeros, since a step of the job's own may not count."""
        with self.recorder.log.guarding("sizes"):
            optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
            is_standard = model.train_step.__module__.startswith("keras.src.backend")
            if is_standard and (samples := int(model._loss_tracker.count.numpy())) < _EXACT_IN_FLOAT32:
                return int(optimizer._iterations.numpy()), samples
        return 0, 0


def _uses_tf32() -> bool:
    gpus = tf.config.list_physical_devices("GPU")
    details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
    major = (details.get("compute_capability") or (0,))[0]
    return bool(major >= 8 and tf.config.experimental.tensor_float_32_execution_enabled())


def _graph_flops(graph: Any, uses_tf32: bool) -> Counter[str] | None:
    """Returns a graph's FLOPs by precision, or None if its shapes aren't fixed. Raises Unknowable."""
    flops: Counter[str] = Counter()
    for operation in _needed_operations(graph):
        for name in (name for name in _BODIES if name in operation.node_def.attr):
            inner = _graph_flops(graph._get_function(operation.get_attr(name).name).graph, uses_tf32)
            if name != "f" and (inner is None or inner):
                raise Unknowable("The step multiplies within a loop or a branch of its graph.")
            if inner is None:
                return None
            flops.update(inner)
        try:
            count = _flops_of(operation)
        except (TypeError, ValueError):  # A length is None, or the rank is unknown.
            return None
        if count:
            precision = precision_name(operation.outputs[0].dtype.name)
            flops["tf32" if uses_tf32 and precision == "fp32" else precision] += count
    return flops


def _needed_operations(graph: Any) -> set[Any]:
    """Returns the operations that run. A graph also has gradients that nothing uses, such as its input's."""
    needed, waiting = set(), [*(tensor.op for tensor in graph.outputs), *graph.control_outputs]
    while waiting:
        if (operation := waiting.pop()) not in needed:
            needed.add(operation)
            waiting += [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
    return needed


def _flops_of(operation: Any) -> int:
    kind, convolution = operation.type, _CONVOLUTIONS.fullmatch(operation.type)
    if not (convolution or kind == "Einsum" or re.fullmatch(r"(Batch)?MatMul(V\d)?", kind)):
        if _OPAQUE.search(kind):
            raise Unknowable(no_formula_for(kind))
        return 0
    inputs = [tensor.shape.as_list() for tensor in operation.inputs]
    output = operation.outputs[0].shape.as_list()
    if convolution:
        # The forward pass's result, or its gradient, has a sum over the kernel in each element.
        kernel = output if convolution[3] == "Filter" else inputs[1]
        result = inputs[2] if convolution[2] else output
        return int(2 * prod(result) * prod(kernel[:2] if kind.startswith("Depthwise") else kernel[:-1]))
    if kind == "Einsum":
        return _einsum_flops(operation.get_attr("equation").decode(), inputs, output)
    is_transposed = operation.get_attr("transpose_a" if kind == "MatMul" else "adj_x")
    return int(2 * prod(output) * inputs[0][-2 if is_transposed else -1])


def _einsum_flops(equation: str, inputs: list[list[int]], output: list[int]) -> int:
    given, _, result = equation.partition("->")
    if len(inputs) < 2:
        return 0
    before, _, after = given.partition(",")[0].partition("...")
    lengths = {**dict(zip(before, inputs[0])), **dict(zip(after[::-1], inputs[0][::-1]))}
    summed = prod(length for letter, length in lengths.items() if letter not in result)
    if "..." in given.partition(",")[0] and "..." not in result:
        summed *= prod(inputs[0][len(before) : len(inputs[0]) - len(after)])
    return int(2 * prod(output) * summed)
