"""Steps of inference in PyTorch: calls of the model without gradients, and calls of its `generate`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..batches import DecodingDetector
from .hooks import Handling
from .models import Job, Model, ModelWatcher, unwrapped


class Inference:
    """The source of inference's steps. With several models, as in diffusion, a step calls the largest."""

    def __init__(self, job: Job) -> None:
        self._job, self._recorder = job, job.recorder
        self._generate = job.hook(self._generates)
        self._classes: set[type] = set()
        self._leader: Model | None = None
        self._followers: set[Model] = set()
        self._decoding = DecodingDetector()
        self.models = ModelWatcher(job, self)
        register_optimizer_step_post_hook(self._recorder.updated_in_inference)

    def call_begins(self, model: Model, batch: Any, array: Any) -> Callable[[], None] | None:
        """Notes that a model's call begins. Returns what must be done once the call has returned."""
        # A model in evaluation mode is being run, even by a script that leaves gradients on.
        if torch.is_grad_enabled() and getattr(model.callee(), "training", False):
            return None
        if isinstance(array, torch.Tensor):
            self._job.framework.use(array)
        self._job.begin_pass()
        return functools.partial(self._add_call, model, batch, array)

    def call_returned(self) -> None:
        """Notes that a model or a compiled function has returned."""
        self._job.between_steps()

    def called_elsewhere(self, model: Model) -> None:
        """Notes a call in another thread or process, which spoils the timing if it is a step."""
        if model is self._leader:
            self._recorder.stepped_elsewhere()

    def module_added(self, module: nn.Module) -> None:
        """Watches a new class's `generate`, which would have begun before its first call of the model."""
        for kind in type(module).__mro__:
            if kind not in self._classes:
                self._classes.add(kind)
                generate = vars(kind).get("generate")
                if inspect.isfunction(generate) and not inspect.isgeneratorfunction(inspect.unwrap(generate)):
                    self._generate.patch(kind, "generate")

    def _add_call(self, model: Model, batch: Any, array: Any) -> None:
        step = self._recorder.step
        if array is None:
            step.add_call(model.kind)
        else:
            step.add_call(model.kind, array.shape, model.reader.samples(batch, array))
        if self._leads(model):
            if array is not None:
                step.model.append(self._size(model, batch, array))
                self._job.has_mask = model.reader.has_mask
            self._end_step(f"{model.weights} weights")

    def _size(self, model: Model, batch: Any, array: Any) -> tuple[Any, Any, Any]:
        """Returns a call's size. A script that decodes by itself makes one new token a row in each call."""
        if model.reader.is_text:
            self._decoding.add(array.shape)
            if self._decoding.is_seen:
                return (model.reader.samples(batch, array),) * 3
        return model.reader.size(batch, array)

    def _leads(self, model: Model) -> bool:
        """Returns whether a call of this model ends a step. Among equals, the leader stays until idle."""
        leader = self._leader
        if leader is None or leader.callee() is None or model.weights > leader.weights:
            self._leader = model
        elif model is not leader and model.is_module and model.weights == leader.weights:
            is_wrapper = any(inner is leader.callee() for inner in unwrapped(model.callee()))
            self._leader = model if is_wrapper or model in self._followers else leader
            self._followers.add(model)
        if model is self._leader:
            self._followers.clear()
        return model is self._leader

    def _end_step(self, stage: str) -> None:
        if self._job.on_replay is None:
            self._job.end_step(stage)
        else:
            self._job.on_replay.append(functools.partial(self._job.end_step, stage))

    def _generates(self, module: Any, *args: Any, **kwargs: Any) -> Handling:
        job = self._job
        if not isinstance(module, nn.Module):
            return
        if not job.is_watched():
            return self.called_elsewhere(self.models.model_of(module))
        if job.is_in_model:
            return
        model = self._leader = self.models.model_of(module)
        job.begin_pass()
        self.models.begin_call()
        try:
            result = yield
        finally:
            self.models.end_call()
        rows: Any = getattr(result, "sequences", result)
        if isinstance(rows, list) and rows and isinstance(rows[0], int):
            rows = torch.tensor([rows])
        if _is_ids(rows):
            prompt = next(filter(_is_ids, (kwargs.get("input_ids"), *args, *kwargs.values())), None)
            with job.log.guarding("sizes"):
                self._recorder.step.model.append(_generated_size(module, rows.tolist(), prompt, kwargs))
            self._recorder.step.add_call(None if prompt is None else prompt.shape, rows.shape, len(rows))
        self._end_step(f"{model.weights} weights, generating")
        job.between_steps()


def _is_ids(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() == 2 and not value.is_floating_point()


def _generated_size(
    module: Any, rows: list[list[int]], prompt: Any, options: dict[str, Any]
) -> tuple[int, int, int]:
    """Returns the sequences, new tokens and new positions of `generate`. Padding follows an end token."""
    if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
        given = options.get("decoder_input_ids")
        start = 1 if given is None else given.shape[1]
    else:
        repeats_prompt = prompt is not None and rows[0][: prompt.shape[1]] == prompt[0].tolist()
        start = prompt.shape[1] if repeats_prompt else 0
    configs = (options.get("generation_config"), getattr(module, "generation_config", None))
    configured = (getattr(config, "eos_token_id", None) for config in configs)
    ends = next((ids for ids in configured if ids is not None), None)
    ends = options.get("eos_token_id", ends)
    end_ids = set() if ends is None else set(torch.as_tensor(ends).flatten().tolist())
    tokens = 0
    for row in (row[start:] for row in rows):
        end = next((index + 1 for index, token in enumerate(row) if token in end_ids), len(row))
        tokens += end if len(set(row[end:])) <= 1 else len(row)
    return len(rows), tokens, len(rows) * (len(rows[0]) - start)
