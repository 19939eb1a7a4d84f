"""Following Keras's own loops. Within them the backend's source is muted, so no step is reported twice."""

from __future__ import annotations

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from math import gcd, prod
from typing import Any
from weakref import WeakKeyDictionary, ref

import keras
import numpy as np

from ..batches import BatchReader
from ..framework import Framework
from ..recorder import Recorder, patch
from ..steps import CHECKPOINT, EPOCH_START, EVALUATION

_BACKENDS = {"jax": "OnJax", "torch": "OnTorch", "tensorflow": "OnTensorFlow"}  # Each is in `on_NAME`.
_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


def attach(recorder: Recorder) -> None:
    """Patches Keras 3 so that the steps of its loops are reported to the recorder."""
    if not keras.__version__.startswith("3") or (name := keras.backend.backend()) not in _BACKENDS:
        return
    backend = getattr(importlib.import_module(f".on_{name}", __package__), _BACKENDS[name])
    watcher = _StepWatcher(recorder, backend(recorder))
    for loop in _LOOPS:
        patch(keras.Model, loop, watcher.in_loop)
    patch(keras.Model, "reset_metrics", watcher.resets_metrics)
    for evaluation in ("evaluate", "test_on_batch"):
        patch(keras.Model, evaluation, watcher.evaluates)
    callbacks = keras.callbacks.CallbackList
    for kind in ("train", "test", "predict"):
        if (kind == "train") != recorder.is_inference:
            patch(keras.Model, f"make_{kind}_function", functools.partial(watcher.makes_function, kind))
            patch(callbacks, f"on_{kind}_batch_begin", watcher.begins_batch)
    if recorder.is_inference:
        patch(keras.Model, "__call__", watcher.calls_model)
        patch(callbacks, "on_train_batch_begin", watcher.trains_in_inference)
    else:
        for evaluation in ("evaluate", "predict", "test_on_batch", "predict_on_batch"):
            recorder.pause_at(keras.Model, evaluation, EVALUATION)
    recorder.pause_at(callbacks, "on_epoch_begin", EPOCH_START)
    for saver in ("save", "save_weights"):
        recorder.pause_at(keras.Model, saver, CHECKPOINT)


class Work:
    """What one call of a model's `train_function`, or the like, was given."""

    def __init__(self) -> None:
        self.batches: list[Any] = []
        self.steps = self.samples = 0
        """The steps and samples, set only where they can't be read from the batches."""


class Backend(ABC):
    """The base of what differs between Keras's backends."""

    def __init__(self, recorder: Recorder, framework: Framework) -> None:
        self.recorder, self.framework = recorder, framework
        facts = framework.facts

        def with_keras() -> dict[str, Any]:
            plain = facts()
            return {**plain, "settings": {**plain["settings"], "keras": keras.__version__}}

        framework.facts = with_keras

    @abstractmethod
    def run(self, model: Any, function: Any, args: tuple[Any, ...], work: Work) -> Any:
        """Calls one of a model's functions, and notes its work and its FLOPs."""

    @abstractmethod
    def call(self, function: Callable[[], Any]) -> Any:
        """Makes a call that is a step or part of one, and notes its FLOPs."""

    def finished(self, results: Any) -> Any:
        """Notes a finished call's results. Returns those that are Keras's logs."""
        return results

    def end_step(self) -> None:  # noqa: B027 (Only PyTorch needs it.)
        """Finishes a step's count of FLOPs, after the last of its micro-batches."""

    def fetch(self, array: Any) -> Callable[[], Any] | None:
        """Starts copying an array to the host, without waiting. Returns a function that gives its values."""
        if isinstance(array, np.ndarray):
            array = array.copy()
        return lambda: np.asarray(array)

    @abstractmethod
    def is_traced(self, array: Any) -> bool:
        """Returns whether a call with this input only builds a graph."""


class _ModelState:
    """What is kept about one model from step to step."""

    def __init__(self, backend: Backend) -> None:
        self.reader, self.stage = BatchReader(backend.fetch), ""
        self.mean_loss: tuple[Callable[[], Any], int] | None = (float, 0)
        """The running mean in Keras's logs, and its samples, while training alone has added to it."""
        self.unapplied = 0
        """The micro-batches since its last update."""


class _StepWatcher:
    """The handlers of Keras's methods, which make steps of the calls of a model's functions."""

    def __init__(self, recorder: Recorder, backend: Backend) -> None:
        self.recorder, self._backend = recorder, backend
        self._models: WeakKeyDictionary[Any, _ModelState] = WeakKeyDictionary()
        self._batches = 0
        """How many batches the open step has had."""

    def in_loop(self, method: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Handles `fit` and the other loops, and mutes the backend's source while one runs."""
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
        """Lets the recorder stop the job. Once the batch has begun, a model on JAX has no weights."""
        if self.recorder.is_here():
            self.recorder.between_steps(self._backend.framework)
        return method(*args, **kwargs)

    def resets_metrics(self, method: Any, model: Any, /) -> Any:
        """Handles `reset_metrics`, which starts the running mean of the loss again."""
        if state := self._models.get(model):
            state.mean_loss = float, 0
        return method(model)

    def trains_in_inference(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Handles the start of a batch of `fit` in a job whose mode is inference."""
        self.recorder.updated_in_inference()
        return function(*args, **kwargs)

    def evaluates(self, method: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Handles evaluation, which spoils the running mean of the loss until the next reset."""
        results = method(model, *args, **kwargs)
        if state := self._models.get(model):
            state.mean_loss = None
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

    def makes_function(self, kind: str, make: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Handles `make_train_function` and its like, and watches the function if a new one was made."""
        before = getattr(model, name := f"{kind}_function", None)
        result = make(model, *args, **kwargs)
        if (function := getattr(model, name)) is not before:
            with self.recorder.log.guarding("steps"):
                setattr(model, name, self._watched(model, function, is_training=kind == "train"))
        return result

    def _watched(self, model: Any, function: Any, is_training: bool) -> Callable[..., Any]:
        """Returns the stand-in for a model's `train_function`, or the like."""
        # A step of the job's own may log its loss in any way.
        has_loss = is_training and getattr(model.train_step, "__module__", "").startswith("keras.src.backend")
        owner = ref(model)
        optimizer = getattr(model, "optimizer", None) if is_training else None
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        micro_batches = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        if state := self._models.get(model):
            state.unapplied = 0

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
        recorder, backend, part, state = self.recorder, self._backend, "steps", None
        try:
            if (state := self._models.get(model)) is None:
                state = self._models[model] = _ModelState(backend)
                weights = model.weights
                state.stage = f"{len(weights)} tensors of {sum(prod(w.shape) for w in weights)} weights"
            logs, part = backend.finished(results), "sizes"
            samples, part = self._add_batches(state, work), "loss"
            if has_loss:
                self._add_loss(state, logs, samples, batches)
        except Exception as error:
            recorder.log.failed(part, error)
        if state and micro_batches > 1:
            state.unapplied += batches
            steps, left = divmod(state.unapplied, micro_batches)
            # An execution can't be split, so the step stays open until one ends as near an update as any can.
            if not steps or left >= gcd(micro_batches, model.steps_per_execution):
                return
            state.unapplied = left
        step, batches, self._batches = recorder.step, self._batches, 0
        is_whole = sum(count for _, count in step.losses) == batches
        step.losses = [(loss, count / batches) for loss, count in step.losses if is_whole]
        backend.end_step()
        recorder.end_step(backend.framework, state.stage if state else "", steps)

    def _add_batches(self, state: _ModelState, work: Work) -> int:
        """Adds a call's batches to the step. Returns their samples, which Keras has on the first axis."""
        step, shapes = self.recorder.step, set()
        signature, first = step.signature, len(step.model)
        if work.samples:
            step.add_call(state.stage, (work.samples,), work.samples)
            step.model.append((work.samples, 0, 0))
        for batch in work.batches:
            inputs = batch[0] if isinstance(batch, (tuple, list)) else batch
            array = state.reader.main_array(inputs)
            if array is not None and None not in (shape := tuple(array.shape)):
                step.add_call(state.stage, shape, shape[0])
                step.model.append((shape[0], *state.reader.size(inputs, array)[1:]))
                shapes.add(shape)
        if len(shapes) == 1:  # Its steps are of one kind, however many an execution has.
            step.signature = hash((signature, shapes.pop()))
        return sum(samples for samples, _, _ in step.model[first:])

    def _add_loss(self, state: _ModelState, logs: Any, samples: int, batches: int) -> None:
        """Adds a call's loss to the step, worked out from how it changed the running mean."""
        get = self._backend.fetch(logs["loss"]) if isinstance(logs, dict) and "loss" in logs else None
        if not (get and samples and state.mean_loss):
            state.mean_loss = None
            return
        get_earlier, before = state.mean_loss
        state.mean_loss = get, before + samples

        def loss_of_call() -> float:
            mean = float(get())
            return mean + (mean - float(get_earlier())) * before / samples if before else mean

        self.recorder.step.losses.append((loss_of_call, batches))
