"""Following Keras's own loops."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from math import gcd, prod
from typing import Any
from weakref import WeakKeyDictionary, ref

import keras
import numpy as np

from ..batches import BatchReader
from ..framework import Framework
from ..recorder import Recorder
from ..steps import CHECKPOINT, EPOCH_START, EVALUATION

# MERGED source:
# Following Keras's own loops. Within them the backend's source is muted, so no step is reported twice.

_BACKENDS = {"jax": ".on_jax", "torch": ".on_torch", "tensorflow": ".on_tensorflow"}
_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


def attach(recorder: Recorder) -> None:
    if not keras.__version__.startswith("3") or (name := keras.backend.backend()) not in _BACKENDS:
        return
    steps = Steps(recorder, importlib.import_module(_BACKENDS[name], __package__).backend(recorder))
    for loop in _LOOPS:
        _patch(keras.Model, loop, steps.in_loop)
    _patch(keras.Model, "reset_metrics", steps.resets_metrics)
    for evaluation in ("evaluate", "test_on_batch"):
        _patch(keras.Model, evaluation, steps.evaluates)
    callbacks = keras.callbacks.CallbackList
    for kind in ("train", "test", "predict"):
        if (kind == "train") != recorder.is_inference:
            _patch(keras.Model, f"make_{kind}_function", functools.partial(_makes_function, steps, kind))
            _patch(callbacks, f"on_{kind}_batch_begin", steps.begins_batch)
    if recorder.is_inference:
        _patch(keras.Model, "__call__", steps.calls_model)
    else:
        for evaluation in ("evaluate", "predict", "test_on_batch", "predict_on_batch"):
            recorder.pause_at(keras.Model, evaluation, EVALUATION)
    recorder.pause_at(callbacks, "on_epoch_begin", EPOCH_START)
    for saver in ("save", "save_weights"):
        recorder.pause_at(keras.Model, saver, CHECKPOINT)


def _patch(owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """The handler is given the method, and then its arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return handler(method, *args, **kwargs)

    setattr(owner, name, watched)


def _makes_function(steps: Steps, kind: str, make: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    before = getattr(model, name := f"{kind}_function", None)
    result = make(model, *args, **kwargs)
    if (function := getattr(model, name)) is not before:
        with steps.recorder.log.guarding("steps"):
            setattr(model, name, steps.watched(model, function, is_training=kind == "train"))
    return result


# MERGED backend:
# What differs between Keras's backends.


class Work:
    """What one call of a model's `train_function`, or the like, was given."""

    def __init__(self) -> None:
        self.batches: list[Any] = []
        self.steps = self.samples = 0
        """Only where they can't be read from the batches."""


class Backend:
    """These defaults suit one whose functions take a list of batches."""

    def __init__(self, recorder: Recorder, framework: Framework) -> None:
        self.recorder, self.framework = recorder, framework
        facts = framework.facts

        def with_keras() -> dict[str, Any]:
            known = facts()
            return {**known, "settings": {**known["settings"], "keras": keras.__version__}}

        framework.facts = with_keras

    def run(self, model: Any, function: Any, args: tuple[Any, ...], work: Work) -> Any:
        """Calls one of a model's functions, and notes its work and its FLOPs."""
        work.batches = args[0] if isinstance(args[0], list) else []
        return self.call(lambda: function(*args))

    def call(self, function: Callable[[], Any]) -> Any:
        """Makes a call that is a step or part of one, and notes its FLOPs."""
        return function()

    def finished(self, results: Any) -> Any:
        """Is given a call's results once it has been made. Returns those that are Keras's logs."""
        return results

    def end_step(self) -> None:
        """Is called after the last of a step's micro-batches."""

    def fetch(self, array: Any) -> Callable[[], Any] | None:
        """Starts copying an array to the host, without waiting. Returns what later gives its values."""
        if isinstance(array, np.ndarray):
            array = array.copy()
        return lambda: np.asarray(array)

    def is_traced(self, array: Any) -> bool:
        """Returns whether a call with this input only builds a graph."""
        return False


# MERGED steps:
# Making steps of the calls of a Keras model's functions.


class Model:
    """What is kept about one model from step to step."""

    def __init__(self, backend: Backend) -> None:
        self.reader, self.stage = BatchReader(backend.fetch), ""
        self.mean_loss: tuple[Callable[[], Any], int] | None = (float, 0)
        """The running mean in Keras's logs, and its samples, while training alone has added to it."""
        self.unapplied = 0
        """The micro-batches since its last update."""


class Steps:
    def __init__(self, recorder: Recorder, backend: Backend) -> None:
        self.recorder, self._backend = recorder, backend
        self._models: WeakKeyDictionary[Any, Model] = WeakKeyDictionary()
        self._batches = 0
        """In the open step."""

    def in_loop(self, method: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        if recorder.is_claimed or not recorder.is_here():
            return method(model, *args, **kwargs)
        recorder.between_steps(self._backend.framework)
        recorder.is_claimed = True
        try:
            return method(model, *args, **kwargs)
        finally:
            recorder.is_claimed = False

    def begins_batch(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The job exits here, because on JAX a model has no weights of its own once the batch has begun."""
        if self.recorder.is_here():
            self.recorder.between_steps(self._backend.framework)
        return method(*args, **kwargs)

    def resets_metrics(self, method: Any, model: Any, /) -> Any:
        if known := self._models.get(model):
            known.mean_loss = float, 0
        return method(model)

    def evaluates(self, method: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Evaluation leaves its own losses in the running mean, which matters in the midst of an epoch."""
        results = method(model, *args, **kwargs)
        if known := self._models.get(model):
            known.mean_loss = None
        return results

    def calls_model(self, method: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Handles a model's call in `mode: inference`."""
        if self.recorder.is_claimed or not self.recorder.is_here():
            return method(model, *args, **kwargs)
        inputs, is_step = args[0] if args else kwargs.get("inputs"), False
        with self.recorder.log.guarding("steps"):
            first = next(iter(keras.tree.flatten(inputs)), None)
            is_step = not (isinstance(first, keras.KerasTensor) or self._backend.is_traced(first))
        if not is_step:
            return method(model, *args, **kwargs)

        def step(model: Any) -> Any:
            results, work = self._backend.call(lambda: method(model, *args, **kwargs)), Work()
            work.batches = [(inputs,)]
            self._end(model, work, results, has_loss=False)
            return results

        return self.in_loop(step, model)

    def watched(self, model: Any, function: Any, is_training: bool) -> Callable[..., Any]:
        """Returns the stand-in for a model's `train_function`, or the like."""
        # A step of the job's own may log its loss in any way.
        has_loss = is_training and getattr(model.train_step, "__module__", "").startswith("keras.src.backend")
        owner = ref(model)
        optimizer = getattr(model, "optimizer", None) if is_training else None
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        micro_batches = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        if known := self._models.get(model):
            known.unapplied = 0

        def step(model: Any, *args: Any) -> Any:
            results = self._backend.run(model, function, args, work := Work())
            self._end(model, work, results, has_loss, micro_batches)
            return results

        @functools.wraps(function, updated=())
        def watched(*args: Any) -> Any:
            if self.recorder.is_here():
                return self.in_loop(step, owner(), *args)
            self.recorder.stepped_elsewhere()
            return function(*args)

        return watched

    def _end(self, model: Any, work: Work, results: Any, has_loss: bool, micro_batches: int = 1) -> None:
        """Notes a call, and ends the step if the call has updated the weights or was not for training."""
        steps = batches = work.steps or len(work.batches) or 1
        self._batches += batches
        recorder, backend, part, known = self.recorder, self._backend, "steps", None
        try:
            if (known := self._models.get(model)) is None:
                known = self._models[model] = Model(backend)
                weights = model.weights
                known.stage = f"{len(weights)} tensors of {sum(prod(w.shape) for w in weights)} weights"
            logs, part = backend.finished(results), "sizes"
            samples, part = self._add_batches(known, work), "loss"
            if has_loss:
                self._add_loss(known, logs, samples, batches)
        except Exception as error:
            recorder.log.failed(part, error)
        if known and micro_batches > 1:
            known.unapplied += batches
            steps, left = divmod(known.unapplied, micro_batches)
            # An execution can't be split, so the step stays open until one ends as near an update as any can.
            if not steps or left >= gcd(micro_batches, model.steps_per_execution):
                return
            known.unapplied = left
        step, batches, self._batches = recorder.step, self._batches, 0
        is_whole = sum(count for _, count in step.losses) == batches
        step.losses = [(loss, count / batches) for loss, count in step.losses if is_whole]
        backend.end_step()
        recorder.end_step(backend.framework, known.stage if known else "", steps)

    def _add_batches(self, known: Model, work: Work) -> int:
        """Returns how many samples they have. In Keras, those are always along the first axis."""
        step, shapes = self.recorder.step, set()
        signature, first = step.signature, len(step.model)
        if work.samples:
            step.add_call(known.stage, (work.samples,), work.samples)
            step.model.append((work.samples, 0, 0))
        for batch in work.batches:
            inputs = batch[0] if isinstance(batch, (tuple, list)) else batch
            if (array := known.reader.main_array(inputs)) is not None and None not in (
                shape := tuple(array.shape)
            ):
                step.add_call(known.stage, shape, shape[0])
                step.model.append((shape[0], *known.reader.size(inputs, array)[1:]))
                shapes.add(shape)
        if len(shapes) == 1:  # Its steps are of one kind, however many an execution has.
            step.signature = hash((signature, shapes.pop()))
        return sum(samples for samples, _, _ in step.model[first:])

    def _add_loss(self, known: Model, logs: Any, samples: int, batches: int) -> None:
        """A call's own loss is what it added to the running mean."""
        get = self._backend.fetch(logs["loss"]) if isinstance(logs, dict) and "loss" in logs else None
        if not (get and samples and known.mean_loss):
            known.mean_loss = None
            return
        get_earlier, before = known.mean_loss
        known.mean_loss = get, before + samples

        def own() -> float:
            mean = float(get())
            return mean + (mean - float(get_earlier())) * before / samples if before else mean

        self.recorder.step.losses.append((own, batches))
