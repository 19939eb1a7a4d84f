"""Steps of training in PyTorch: passes forward and backward, and the updates that end them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from traceback import walk_stack
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ..steps import EPOCH_START, EVALUATION
from .backward import LossReader, UpdatesByHand
from .hooks import Handling, is_traced
from .learning import LearningRun
from .models import Job, Model, ModelWatcher

# These try learning rates and batch sizes before the real training.
_FINDERS = frozenset({"lr_find", "_lr_find", "range_test", "scale_batch_size", "_scale_batch_size"})
_PASSES_BEFORE_AN_OPTIMISER_IS_IDLE = 30
MOST_BATCHES = 10_000  # A job can go on calling its model long after its last step.


class Training:
    """The source of training's steps. A step ends with an update that follows a pass.

    Further updates before the next pass belong to the same step. Where optimisers take turns, each with
    passes of its own as in a GAN, one leads and the others follow it.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._recorder = job, job.recorder
        self.models = ModelWatcher(job, self)
        self._losses, self._by_hand = LossReader(job), UpdatesByHand()
        self._leader: Callable[[], Any] = lambda: None
        self._followers: set[int] = set()
        self._stage, self._first_weight = "", 0
        self._has_optimizer = self._has_ever_passed = self._is_in_finder = self._is_wrapped = False
        self._take_turns = self._has_ended_step = self._ends_after_backward = False
        self._passes = self._updates = self._usual_updates = 0
        self._calls = _ModelCalls(job, self.models)
        self._new_optimizer = 0
        self.traced_update: Any = None
        """The optimiser that has just stepped within compiled code, which can't call the hook."""
        job.hook(self._backward).patch(torch.autograd, "backward")
        job.hook(self._gradients).patch(torch.autograd, "grad")
        job.hook(self._optimizer_is_made).patch(Optimizer, "__init__")
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        job.hook(lambda _, optimizer, *args, **kwargs: self.updates(optimizer)).patch(scaler, "step")
        job.hook(self._losses.scaler_is_made, "loss").patch(scaler, "__init__")
        register_optimizer_step_post_hook(job.hook(self._optimizer_stepped).around(self.note_if_traced))
        self._recorder.before_closing.append(self._count_last_update)
        self._learning: LearningRun | None = None
        if "learning_seed" in self._recorder.options:
            with job.log.guarding("learning"):
                self._learning = LearningRun(job)

    def call_begins(self, model: Model, batch: Any, array: Any) -> Callable[[], None] | None:
        """Notes that a model's call begins. Returns what must be done once the call has returned."""
        job = self._job
        if self._calls.is_evaluation(model, batch, array):
            job.between_steps()
            self._recorder.step.begin_evaluation()
            job.is_evaluating = True
            job.counter.leave()
            return None
        has_gradients = torch.is_grad_enabled()
        if not (has_gradients or model.is_module):  # It is a compiled part of an optimiser, most likely.
            return None
        job.begin_pass()
        step = self._recorder.step
        if job.on_replay is None:
            if step.pauses and not step.signature:
                step.resumed = job.framework.now()
            if has_gradients and self._recorder.has_peers and "forward" not in step.reached:
                step.reached["forward"] = job.framework.now()
        if self._learning:
            with job.log.guarding("learning"):
                self._learning.call_begins(model, array)
        if has_gradients:
            self._passed()
        else:
            job.has_rollouts = True
        return self._calls.add(model, batch, array)

    def call_returned(self) -> None:
        """Notes that a model or a compiled function has returned, and any update that it made."""
        if self.traced_update is not None:
            optimizer, self.traced_update = self.traced_update, None
            self._updated(optimizer)
        self._job.between_steps()

    def called_elsewhere(self, model: Model) -> None:
        """Ignores another thread's call, such as an actor's, which is no part of the steps."""

    def module_added(self, module: nn.Module) -> None:
        """Ignores a new module, since training needs nothing of one before its first call."""

    def updates(self, optimizer: Any) -> Handling:
        """Handles a call that is one update, however many times it steps an optimiser, or if it skips it."""
        if self._is_wrapped or not self._job.is_watched():
            return
        self._is_wrapped = True
        try:
            yield
        finally:
            self._is_wrapped = False
        self.traced_update = None
        self._updated(optimizer)

    def _passed(self) -> None:
        if self._job.on_replay is not None:
            self._job.on_replay.append(self._passed)
        else:
            self._job.has_passed = self._has_ever_passed = True
            self._take_turns |= bool(self._followers)

    def _gradients(
        self, outputs: Any, inputs: Any, *_: Any, create_graph: bool = False, **__: Any
    ) -> Handling:
        """Handles `autograd.grad`, which trains only if it is asked for the gradients of weights."""
        first = inputs[0] if isinstance(inputs, (list, tuple)) else inputs
        is_of_weights = isinstance(first, nn.Parameter) or not self._job.has_model
        return self._backward(outputs, is_training=is_of_weights and not create_graph)

    def _backward(self, tensors: Any, *_: Any, is_training: bool = True, **__: Any) -> Handling:
        job = self._job
        if job.is_in_backward or not job.is_watched():
            return
        loss = tensors[0] if isinstance(tensors, (list, tuple)) and tensors else tensors
        if is_training := is_training and isinstance(loss, torch.Tensor):
            self._begin_backward(loss)
        job.is_in_backward = True
        try:
            yield
        finally:
            job.is_in_backward = False
        if is_training and job.on_replay is None:
            if self._updates_by_hand():
                self._by_hand.after_backward()
            elif not self._ends_after_backward:
                self._calls.end_backward()
        if self._ends_after_backward:
            self._ends_after_backward = False
            self._end_step()
        job.between_steps()

    def _begin_backward(self, loss: torch.Tensor) -> None:
        job = self._job
        job.framework.use(loss)
        self._passes += 1
        if self._updates_by_hand():
            if job.on_replay is not None:  # A replay changes the weights without PyTorch's knowing.
                job.on_replay.append(self._end_step_by_hand)
            elif self._by_hand.has_updated(loss, may_wait=not self._has_optimizer):
                self._end_step_by_hand()
        job.begin_pass()
        self._passed()
        if job.on_replay is None:
            self._calls.begin_backward()
        self._losses.add(loss)
        self._recorder.step.add_call("backward")
        if self._recorder.has_peers and job.on_replay is None:
            self._recorder.step.reached["backward"] = job.framework.now()

    def _updates_by_hand(self) -> bool:
        is_idle = not self._first_weight and self._passes > _PASSES_BEFORE_AN_OPTIMISER_IS_IDLE
        return is_idle or not self._has_optimizer

    def _end_step_by_hand(self) -> None:
        self._stage = self._by_hand.stage
        self._end_step()

    def _count_last_update(self) -> None:
        """Counts the job's last update by hand, which no later backward pass has shown."""
        if self._updates_by_hand() and self._by_hand.has_updated(None, may_wait=True):
            self._job.framework.catch_up()
            self._recorder.add_untimed_step()

    def _optimizer_is_made(self, optimizer: Any, *_: Any, **__: Any) -> Handling:
        self._has_optimizer = True
        if self._recorder.steps and self._job.is_watched():
            self._new_optimizer = id(optimizer)
            self.models.expect_new_model()
        yield

    def note_if_traced(self, optimizer: Any, *_: Any) -> None:
        """Notes an update in compiled code, in a way that the compiler follows with no graph break."""
        if is_traced():
            self.traced_update = optimizer

    def _optimizer_stepped(self, optimizer: Any, *_: Any) -> Handling:
        yield
        if self._job.is_in_backward or self._job.is_watched():  # A GPU's backward pass has its own thread.
            if not self._is_wrapped:
                self._updated(optimizer)
        elif not (self._job.is_compiling or self._is_wrapped):
            self._recorder.stepped_elsewhere()

    def _updated(self, optimizer: Any) -> None:
        job = self._job
        if job.on_replay is not None:
            return job.on_replay.append(functools.partial(self._updated, optimizer))
        self._has_optimizer = True
        # An optimiser that needs no gradients follows no pass that the probe can see.
        if follows_pass := job.has_passed or not self._has_ever_passed:
            self._usual_updates, self._updates = self._updates, 0
            job.has_passed = self._has_ended_step = False
        self._updates += 1
        self._calls.updated()
        if not self._has_ended_step and self._leads(optimizer, follows_pass):
            self._has_ended_step = True
            if job.is_in_backward:
                self._ends_after_backward = True
            else:
                self._end_step()
        if self._updates >= self._usual_updates:  # Exiting earlier would leave half an update.
            job.between_steps()
        return None

    def _leads(self, optimizer: Any, follows_pass: bool) -> bool:
        """Returns whether this optimiser's update ends a step. A follower that updates twice takes over."""
        leader = self._leader()
        if optimizer is leader or not follows_pass:
            return optimizer is leader
        weights = _weights_of(optimizer)
        has_other_weights = id(weights[0]) != self._first_weight
        is_first_turn = id(optimizer) not in (*self._followers, self._new_optimizer)
        if leader is not None and has_other_weights and is_first_turn:
            self._followers.add(id(optimizer))
            return False
        if self._recorder.steps and id(optimizer) == self._new_optimizer:
            # This step includes making the model and the optimiser, as for the next of several folds.
            self._recorder.step.pauses.add(EPOCH_START)
            if has_other_weights:
                self._calls.forget_trained()
        self._leader, self._first_weight, self._is_in_finder = weakref.ref(optimizer), id(weights[0]), True
        self._stage = f"{len(weights)} tensors of {sum(weight.numel() for weight in weights)} weights"
        self._job.framework.use(weights[0])
        return True

    def _end_step(self) -> None:
        if self._take_turns:  # Each turn is over the same batch.
            del self._recorder.step.model[1:]
        self._followers.clear()
        self._calls.end_step()
        self._new_optimizer = 0
        self._take_turns = False
        if self._is_in_finder:
            self._is_in_finder = any(frame.f_code.co_name in _FINDERS for frame, _ in walk_stack(None))
        if self._is_in_finder:
            self._recorder.drop_step()
        else:
            self._job.end_step(self._stage)


class _ModelCalls:
    """A classifier of a training job's calls of its models: evaluation, a new batch, or other work.

    A step's batches are the new inputs of the first trained model that it calls with gradients.
    """

    def __init__(self, job: Job, models: ModelWatcher) -> None:
        self._job, self._recorder, self._models = job, job.recorder, models
        self._trained_sizes: set[int] = set()
        self._first_model: Model | None = None
        self._last_input: Callable[[], Any] = lambda: None
        self._evaluated_with_gradients: Model | None = None
        self._loaded = self._batches_before_backward = self._backward_passes = 0
        self._has_gradient = self._repeats_passes = False

    def is_evaluation(self, model: Model, batch: Any, array: Any) -> bool:
        """Returns whether a call that is about to begin is for evaluation, and notes any pause that it is."""
        step, has_gradients = self._recorder.step, torch.is_grad_enabled()
        self._evaluated_with_gradients = None
        if has_gradients:
            # Some scripts evaluate with gradients on. A backward pass shows those that train in this mode.
            if model.trains_in_training_mode and not model.callee().training:  # type: ignore[union-attr]
                self._evaluated_with_gradients = model
            return self._evaluated_with_gradients is not None
        samples = 0 if array is None else model.reader.samples(batch, array)
        if not self._recorder.steps and array is not None:
            follows_loader, self._loaded = len(step.loader) > self._loaded, len(step.loader)
            ids_shape = array.shape if model.reader.is_text else None
            self._recorder.rollouts.add_call(samples, ids_shape, follows_loader)
        if EVALUATION in step.pauses and not step.signature:
            return True  # It follows a batch from a loader that training doesn't use.
        if not model.is_module or model.callee().training:  # type: ignore[union-attr]
            return False
        # A copy of the trained model, such as its average, is evaluated too, unless it runs in each step.
        if not model.was_trained:
            model.teaches |= model.called_after_step == self._recorder.steps - 1 > 0
            model.called_after_step = self._recorder.steps
            if model.teaches or model.weights not in self._trained_sizes:
                return False
        if (pause := self._recorder.rollouts.pause_of(samples)) and pause != EVALUATION:
            step.pauses.add(pause)
        return pause == EVALUATION

    def add(self, model: Model, batch: Any, array: Any) -> Callable[[], None] | None:
        """Notes a call that is part of training. Returns what is left to do once it has returned."""
        has_gradients = torch.is_grad_enabled()
        is_batch = has_gradients and array is not None and self._is_batch(model, batch, array)
        add_call = functools.partial(self._add_call, model, batch, array, has_gradients, is_batch)
        if not model.may_have_time_first:
            return add_call()  # A compiled step can end within its call.
        return add_call  # Only the call shows which dimension is the batch's.

    def begin_backward(self) -> None:
        """Forgets the batches and losses of earlier passes whose gradients the job has thrown away.

        L-BFGS, SAM and adversarial training go over one batch several times in that way.
        """
        step, first = self._recorder.step, self._first_model
        if model := self._evaluated_with_gradients:
            model.trains_in_training_mode, self._evaluated_with_gradients = False, None
        has_new_batch = len(step.model) > self._batches_before_backward
        if self._has_gradient and has_new_batch and first and not first.has_gradient:
            del step.model[: self._batches_before_backward]
            step.losses.clear()
        self._batches_before_backward = len(step.model)
        self._backward_passes += 1

    def end_backward(self) -> None:
        """Notes whether the model holds a gradient now, if its steps have several backward passes."""
        # A library that shards a model puts its gradients away itself.
        first = self._first_model
        if self._repeats_passes and first and not (first.is_sharded or self._recorder.has_peers):
            self._has_gradient = first.has_gradient

    def updated(self) -> None:
        """Notes an update, which has used the gradients so far."""
        self._has_gradient = False

    def end_step(self) -> None:
        """Resets what is counted within a step."""
        self._repeats_passes = self._backward_passes > 1
        self._batches_before_backward = self._backward_passes = 0
        self._has_gradient = False

    def forget_trained(self) -> None:
        """Forgets which models were trained, once other weights are. An earlier model may now teach."""
        self._trained_sizes.clear()
        for model in self._models.by_id.values():
            model.was_trained = model.trains_in_training_mode = False

    def _is_batch(self, model: Model, batch: Any, array: Any) -> bool:
        if model.is_module and not model.is_trainable:
            return False
        if not model.was_trained:
            for layer in self._models.trained(model):
                layer.trains_in_training_mode = getattr(layer.callee(), "training", False)
                self._trained_sizes.add(layer.weights)
        if not model.is_module and any(self._trained_sizes):
            return False
        batches = self._recorder.step.model
        if batches and model is not self._first_model:
            if not self._only_had_positions(array):
                return False
            batches.clear()
        if len(batches) >= MOST_BATCHES:
            return False
        # Within one forward pass, a recurrent cell goes on with the same batch, and so does a repeated call.
        is_same_pass = len(batches) > self._batches_before_backward
        if is_same_pass and (array is self._last_input() or _has_history(batch)):
            return False
        if not batches:
            self._job.first_input = model.reader, array.shape
        self._first_model, self._last_input = model, weakref.ref(array)
        return True

    def _only_had_positions(self, array: Any) -> bool:
        """Returns whether the step's first model was an embedding of positions, which all samples share."""
        if self._backward_passes or self._job.first_input is None or array.dtype != torch.int64:
            return False
        shape = tuple(self._job.first_input[1])
        return len(array.shape) == 2 and len(array) > 1 and shape in (array.shape[1:], (1, array.shape[1]))

    def _add_call(self, model: Model, batch: Any, array: Any, has_gradients: bool, is_batch: bool) -> None:
        step = self._recorder.step
        if array is None:
            return step.add_call(model.kind)
        step.add_call((model.kind, has_gradients), array.shape, model.reader.samples(batch, array))
        if is_batch:
            step.model.append(model.reader.size(batch, array))
            self._job.has_mask = model.reader.has_mask
        return None


def _weights_of(optimizer: Any) -> list[torch.Tensor]:
    if isinstance(optimizer, nn.Module):  # DeepSpeed's engine is both model and optimiser.
        return list(optimizer.parameters())
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _has_history(value: Any) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return any(map(_has_history, value.values() if isinstance(value, dict) else value))
    return getattr(value, "grad_fn", None) is not None
