"""The state of a PyTorch job, and the watching of its models, which are the modules that it calls itself.

Classes are patched, not objects. A hook on a model would be copied with it, and saved in its checkpoints.
Watching all modules would slow a short step, so that is done only until the models are known.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ..batches import BatchReader
from ..recorder import Recorder
from .flops import FlopCounter
from .framework import TorchFramework, has_compiled
from .hooks import Handling, Hook, detached, ignore

_MOST_STEPS_INSIDE = 3
_SEARCHED_STEPS, _MOST_SEARCHES, _MOST_SEARCHED_CALLS = 2, 20, 100_000
_MOST_MODELS = 1_000
WRAPPED_NAMES = ("_orig_mod", "module", "_fsdp_wrapped_module")
_SHARDING_WRAPPERS = ("DeepSpeed", "PipelineModule", "FSDP", "FullySharded")


class Job:
    """Where a PyTorch job is at this moment, which all the parts of the source share."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.log, self.framework = recorder, recorder.log, TorchFramework()
        self.counter = FlopCounter(recorder, self._is_models_work)
        self.is_in_model = self.is_in_backward = self.is_compiling = self.is_evaluating = False
        self.depth = 0
        """How many watched calls are open. Exiting from one could crash it, or leave half an update."""
        self.has_passed = False
        """A forward or backward pass has come since the last update."""
        self.has_model = self.has_mask = False
        """Whether a model has been called, and whether its batches have a mask of their padding."""
        self.has_rollouts = False
        """In this step a model has run without gradients, and not for evaluation."""
        self.first_input: tuple[BatchReader, Any] | None = None
        """The reader and the shape of the step's first batch."""
        self.loss_factor = 1.0
        """What each loss is multiplied by, where a library averages micro-batches' gradients, not losses."""
        self.on_replay: list[Callable[[], None]] | None = None
        """While a CUDA graph is captured, what must be done at each of its replays in place of now."""
        self.after_step: list[Callable[[], None]] = []
        self._steps_inside = 0

    def hook(self, handler: Callable[..., Handling], part: str = "steps") -> Hook:
        """Returns a hook for a handler, whose errors cost this part of the probe."""
        return Hook(self.log, part, handler)

    def is_watched(self) -> bool:
        """Returns whether a call that is made now is the job's own work, and not a tracer's or a worker's."""
        if self.is_compiling or self.recorder.is_claimed:
            return False
        return self.recorder.is_here() and not torch._C._get_tracing_state()

    def begin_pass(self) -> None:
        """Notes that a forward or backward pass begins, and starts counting its FLOPs if they are due."""
        self.between_steps()
        self.counter.enter(self.framework.is_capturing)

    def end_step(self, stage: str) -> None:
        """Ends the open step, which belongs to the model that `stage` names."""
        self.counter.end()
        for action in self.after_step:
            action()
        self.has_rollouts, self.first_input = False, None
        self._steps_inside += 1
        self.recorder.end_step(self.framework, stage)

    def between_steps(self) -> None:
        """Tells the recorder that a step has been left, if one has and the job could safely exit here."""
        if not self._steps_inside or self.is_in_backward or self.framework.is_capturing:
            return
        if self.depth and self._steps_inside < _MOST_STEPS_INSIDE:  # More, and its whole loop is one call.
            return
        self._steps_inside = 0
        self.counter.leave()
        try:
            self.recorder.between_steps(self.framework)
        except SystemExit:
            self.counter.restore_compiling()
            raise
        # A forward pass can begin with work that is in no module.
        if not (self.recorder.is_inference or torch.is_inference_mode_enabled()):
            self.counter.enter(is_capturing=False)

    def _is_models_work(self) -> bool:
        """Returns whether an operator that runs now is the model's, and not an optimiser's or a metric's."""
        return not self.is_evaluating and (self.is_in_model or self.is_in_backward or torch.is_grad_enabled())


class Model:
    """A module that the job calls itself, or a function that it has compiled."""

    def __init__(self, callee: Any, job: Job) -> None:
        self.callee, self.kind = weakref.ref(callee), type(callee)
        self.is_module = isinstance(callee, nn.Module)
        self.was_trained = False
        """It has been called with gradients, itself or through a wrapper."""
        self.trains_in_training_mode = False
        """It isn't trained in `eval()` mode, so its calls in that mode are evaluation."""
        self.teaches = False
        """It has run without gradients in two steps in a row, as a teacher model does."""
        self.called_after_step = 0
        """How many steps had ended at its last call without gradients."""
        self.has_passed = False
        """It has been called for a step: with gradients, or in `mode: inference`."""
        self.around_call: Callable[[], Handling] | None = None
        """A speed-up's handler of each such call."""
        self.before_next_pass: list[Callable[[], None]] = []
        """What speed-ups do once, before the next such call."""
        weights, modules = (list(callee.parameters()), list(callee.modules())) if self.is_module else ([], [])
        # ZeRO-3 empties a weight between its uses, and keeps its size beside it.
        self.weights = sum(getattr(weight, "ds_numel", None) or _size(weight) for weight in weights)
        # A quantised or frozen layer keeps its weights where they can't be counted.
        self.weights = self.weights or sum(map(_hides_weights, modules))
        self.is_trainable = any(weight.requires_grad for weight in weights)
        self.is_sharded = any(type(module).__name__.startswith(_SHARDING_WRAPPERS) for module in modules)
        self.is_compiled = any(map(_is_compiled, modules))
        if weights:
            job.framework.use(weights[0])
        inner = unwrapped(callee)[-1]
        forward = inspect.unwrap(inspect.getattr_static(type(inner), "forward") if self.is_module else inner)
        names = inspect.getfullargspec(forward).args[self.is_module :] if inspect.isfunction(forward) else []
        self.reader, self._job = BatchReader(job.framework.fetch, names), job
        # A weak reference to a weight itself would keep PyTorch from swapping it.
        self._weight_owner = next((weakref.ref(m) for m in modules if _trained_weight(m) is not None), None)
        self._time_first_layers = [weakref.ref(module) for module in modules if _takes_time_first(module)]

    def call(self, is_pass: bool) -> Handling:
        """Handles the call itself, and returns what a speed-up gives in place of its outputs, if anything."""
        if is_pass and self.around_call:
            return (yield from self.around_call())
        yield

    @contextmanager
    def learning_layout(self, array: Any) -> Iterator[None]:
        """Learns from a recurrent or attention layer, in one call, whether the input has time first."""
        reader, shape = self._job.first_input or (self.reader, array.shape)

        def look(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            given = next(iter((*args, *kwargs.values())), None)
            is_packed = isinstance(given, nn.utils.rnn.PackedSequence)
            if self._time_first_layers and (is_packed or getattr(given, "ndim", 0) == 3):
                samples = int(given.batch_sizes[0]) if is_packed else given.shape[1]  # type: ignore[union-attr]
                self._time_first_layers = []
                reader.is_time_first = len(shape) > 1 and shape[0] != samples == shape[1]

        if self.is_compiled:
            self._time_first_layers = []
            reason = "A compiled model's batches may have time as their first dimension."
            self._job.log.give_up("layout", reason)
        layers = filter(None, (layer() for layer in self._time_first_layers))
        handles = [layer.register_forward_pre_hook(look, with_kwargs=True) for layer in layers]
        try:
            yield
        finally:
            self._time_first_layers = []
            for handle in handles:
                handle.remove()

    @property
    def has_gradient(self) -> bool:
        """Whether its first trained weight holds a gradient, which `zero_grad` would have cleared."""
        owner = self._weight_owner() if self._weight_owner else None
        weight = None if owner is None else _trained_weight(owner)
        return weight is not None and weight.is_leaf and weight.grad is not None

    @property
    def may_have_time_first(self) -> bool:
        """Whether it has a layer that takes time as the first dimension, and no call has been checked yet."""
        return bool(self._time_first_layers)


class ModelWatcher:
    """The watcher of a job's models. It tells `Training` or `Inference` of each outermost call of one."""

    def __init__(self, job: Job, listener: Any) -> None:
        self.by_id: dict[int, Model] = {}
        self.before_first_pass: Callable[[Model], None] = ignore
        self._job, self._listener = job, listener
        self._hook = job.hook(self._called, "sizes")
        self._watched_classes: weakref.WeakSet[type] = weakref.WeakSet()
        self._plain_call = nn.Module.__call__
        self._searching_call = self._hook.around(self._plain_call)
        self._searches = self._steps_to_search = self._calls_to_search = 0
        self.search()
        job.after_step.append(self._after_step)
        module_was_added = job.hook(self._module_was_added, "sizes").around(ignore)
        nn.modules.module.register_module_module_registration_hook(module_was_added)

    def search(self) -> None:
        """Watches all modules for the next steps."""
        if not self._steps_to_search and self._searches < _MOST_SEARCHES:
            self._searches += 1
            self._steps_to_search, self._calls_to_search = _SEARCHED_STEPS, _MOST_SEARCHED_CALLS
            self._patch_all(True)

    def expect_new_model(self) -> None:
        """Searches again, unless that could make compiled code compile anew."""
        if not has_compiled():
            self.search()

    def stop_searching(self) -> None:
        """Goes back to watching only the classes of the models that have been found."""
        self._steps_to_search = 0
        self._patch_all(False)

    @contextmanager
    def not_searching(self) -> Iterator[None]:
        """Returns a context with the plain `nn.Module.__call__`, for the compiler, which remembers it."""
        self._patch_all(False)
        try:
            yield
        finally:
            self._patch_all(self._steps_to_search > 0)

    def watched(self, compiled: Any) -> Any:
        """Returns what `torch.compile` returned, watched as a model if it is a function."""
        if not (isinstance(compiled, FunctionType) and hasattr(compiled, "_torchdynamo_orig_callable")):
            return compiled
        watched: Any = self._job.hook(functools.partial(self._called, compiled), "sizes").around(compiled)
        watched._torchdynamo_wrapper_id = id(watched)  # So compiling it again finds the function within.
        return watched

    def model_of(self, callee: Any) -> Model:
        """Returns the one `Model` for a module or a compiled function."""
        if (model := self.by_id.get(id(callee))) is None or model.callee() is not callee:
            if len(self.by_id) >= _MOST_MODELS:  # The job makes modules as it goes.
                self.by_id = {key: model for key, model in self.by_id.items() if model.callee()}
            model = self.by_id[id(callee)] = Model(callee, self._job)
        return model

    def trained(self, model: Model) -> list[Model]:
        """Notes that a model is trained. Returns it and what it wraps, which evaluation may call instead."""
        layers = [self.model_of(inner) for inner in unwrapped(model.callee())]
        for layer in layers:
            layer.was_trained = True
            self._watch_class(layer.callee())
        return layers

    def begin_call(self) -> None:
        """Notes that an outermost call of a model begins, and mutes the hook for the calls within it."""
        job = self._job
        job.has_model = job.is_in_model = True
        self._hook.muted_thread = get_ident()
        if self._steps_to_search and has_compiled():  # Compiled code checks that `__call__` is as it was.
            self._patch_all(False)
        job.depth += 1

    def end_call(self) -> None:
        """Notes that the outermost call of a model has ended, and undoes `begin_call`."""
        job = self._job
        job.is_in_model = job.is_evaluating = False
        self._hook.muted_thread = 0
        if self._steps_to_search:
            self._patch_all(True)
        job.depth -= 1
        if job.counter.is_entered and (job.recorder.is_inference or torch.is_inference_mode_enabled()):
            job.counter.leave()

    def _called(self, callee: Any, /, *args: Any, **kwargs: Any) -> Handling:
        job = self._job
        if job.is_compiling or job.is_in_backward:
            return
        if not job.is_watched():
            if (model := self.by_id.get(id(callee))) and not torch._C._get_tracing_state():
                self._listener.called_elsewhere(model)
            return
        if not (is_module := isinstance(callee, nn.Module)):
            job.counter.make_way_for_compiler()
        if job.is_in_model:
            return
        if not is_module:
            callee = next((value for value in args if isinstance(value, nn.Module)), callee)
        model = self.model_of(callee)
        if self._steps_to_search:
            self._count_searched_call(callee, model)
        if model.is_module and not model.weights:  # It is a loss or a transform, and may call a model.
            return
        is_pass = is_module and (job.recorder.is_inference or torch.is_grad_enabled())
        while is_pass and model.before_next_pass:
            model.before_next_pass.pop()()
        if model.is_compiled:
            job.counter.make_way_for_compiler()
        array = model.reader.main_array(batch := (args, kwargs))
        if array is None and not model.is_module:  # It is no pass, but it may be a compiled update.
            job.depth += 1
            try:
                yield
            finally:
                job.depth -= 1
            self._listener.call_returned()
            return
        if is_pass and not model.has_passed:
            model.has_passed = True
            self.before_first_pass(model)
        after_call = self._listener.call_begins(model, batch, array)
        self.begin_call()
        try:
            if model.may_have_time_first and array is not None:
                with model.learning_layout(array):
                    outputs = yield from model.call(is_pass)
            else:
                outputs = yield from model.call(is_pass)
        finally:
            self.end_call()
        if after_call:
            after_call()
        self._listener.call_returned()
        return outputs

    def _count_searched_call(self, callee: Any, model: Model) -> None:
        self._calls_to_search -= 1
        if model.weights:
            self._watch_class(callee)
        if self._calls_to_search <= 0:  # This process takes no steps.
            self.stop_searching()

    def _watch_class(self, module: Any) -> None:
        kind = type(module)
        # A graph module makes its class a new `__call__` from the one that it finds there.
        is_graph_module = "GraphModule" in kind.__qualname__
        if kind in self._watched_classes or is_graph_module or not isinstance(module, nn.Module):
            return
        self._watched_classes.add(kind)
        inherited = functools.wraps(self._plain_call)(inherited_call(kind))
        kind.__call__ = self._hook.around(vars(kind).get("__call__", inherited))

    def _patch_all(self, is_searching: bool) -> None:
        calls = (self._plain_call, self._searching_call)
        if nn.Module.__call__ is calls[not is_searching]:  # If it is neither, a tracer has patched it.
            nn.Module.__call__ = calls[is_searching]

    def _module_was_added(self, parent: nn.Module, *_: Any) -> Handling:
        if not self._job.is_in_model and self._job.is_watched():
            self._listener.module_added(parent)
            if type(parent).__name__ != "OptimizedModule":
                self.expect_new_model()
        yield

    def _after_step(self) -> None:
        if self._steps_to_search == 1:
            self.stop_searching()
        elif self._steps_to_search:
            self._steps_to_search -= 1
        elif not self._job.recorder.step.model:
            self.search()


def inherited_call(kind: Any) -> Any:
    """Returns a `__call__` that looks for its parent's at each call, which a tracer may have patched."""

    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return super(kind, module).__call__(*args, **kwargs)

    return detached(__call__)


def unwrapped(callee: Any) -> list[Any]:
    """Returns a model, and what it wraps as a compiled or distributed one does, from the outermost."""
    layers = [callee]
    while isinstance(callee, nn.Module):
        callee = next((callee._modules[name] for name in WRAPPED_NAMES if name in callee._modules), None)
        if callee is not None:
            layers.append(callee)
    return layers


def _trained_weight(module: nn.Module) -> Any:
    return next((p for p in module._parameters.values() if p is not None and p.requires_grad), None)


def _size(weight: Any) -> int:
    return 1 if nn.parameter.is_lazy(weight) else int(weight.numel())


def _hides_weights(module: nn.Module) -> bool:
    return "_packed_params" in module._modules or "_packed_params" in vars(module)


def _takes_time_first(module: nn.Module) -> bool:
    return isinstance(module, (nn.RNNBase, nn.MultiheadAttention)) and not module.batch_first


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None
