"""Offering a job's models, optimisers and loaders to the speed-ups, and logging what each made of them."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from ..pytorch.hooks import Handling, ignore
from ..pytorch.models import Job, Model, ModelWatcher
from .base import CalledModel, NotApplicable, Speedup
from .bf16 import ROUNDS_TO_ONE, Bf16, has_log_of_sigmoid, marking_sigmoids
from .channels_last import ChannelsLast
from .compile import Compile
from .cudnn_benchmark import CudnnBenchmark
from .fused_optimizer import FusedOptimizer
from .loader import Loader
from .tf32 import Tf32

# Where a job has several models, a speed-up has the last of these states that it had for any.
_STATES = ("unseen", "not_applicable", "already_on", "available", "unsafe", "applied")
_CHECKED_STEPS = 3


class SpeedupWatcher:
    """The watcher that applies the speed-ups which were asked for, and checks which others would apply."""

    def __init__(self, job: Job, models: ModelWatcher) -> None:
        self._job, self._recorder = job, job.recorder
        self._speedups: dict[str, Speedup] = {
            "tf32": Tf32(),
            "bf16": Bf16(),
            "fused_optimizer": FusedOptimizer(),
            "channels_last": ChannelsLast(),
            "cudnn_benchmark": CudnnBenchmark(),
            "compile": Compile(),
            "loader": Loader(self._recorder),
        }
        self._states = {name: ("unseen", speedup.why_unseen) for name, speedup in self._speedups.items()}
        self._applied: dict[str, Speedup] = {}
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._marking_sigmoids: list[Model] = []
        """The models whose calls in this step have `marking_sigmoids` around them."""
        self._logged: list[dict[str, Any]] = []
        self._has_news, self._blocks = True, 0
        self._before_update = job.hook(self._updates, "speedups")
        register_optimizer_step_pre_hook(self._before_update.around(ignore))
        job.hook(self._loader_is_made, "speedups").patch(DataLoader, "__init__")
        self._before_backward = job.hook(self._backward, "speedups")
        self._before_backward.patch(torch.autograd, "backward")
        models.before_first_pass = self._model_is_called
        job.after_step.append(self._after_step)

    @property
    def _asked(self) -> list[str]:
        return self._recorder.options.get("apply") or []

    def _model_is_called(self, model: Model) -> None:
        if self._asked or self._recorder.steps < _CHECKED_STEPS:
            self._offer("model", CalledModel(model))
        if self._recorder.steps < _CHECKED_STEPS and self._states["bf16"][0] == "available":
            model.around_call = marking_sigmoids
            self._marking_sigmoids.append(model)

    def _updates(self, optimizer: Any, *_: Any) -> Handling:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._offer("optimizer", optimizer)
        yield

    def _backward(self, tensors: Any, *_: Any, **__: Any) -> Handling:
        """Notes a loss that bf16 could break. If bf16 was asked for, it stays on and gets the reason."""
        state = {"available": "unsafe", "applied": "applied"}.get(self._states["bf16"][0])
        if state and has_log_of_sigmoid(tensors):
            self._states["bf16"], self._has_news = (state, ROUNDS_TO_ONE), True
        yield

    def _loader_is_made(self, loader: Any, *_: Any, **__: Any) -> Handling:
        yield
        if self._asked or self._recorder.steps < _CHECKED_STEPS:
            self._offer("loader", loader)
        if "loader" in self._applied:  # It may feed the steps of JAX or Keras, which this class doesn't see.
            self._log_states()

    def _offer(self, kind: str, subject: Any) -> None:
        """Offers a subject to each speed-up of its kind. One that fails leaves the job as it is."""
        for name, speedup in self._speedups.items():
            if speedup.subject != kind:
                continue
            state, reason = "available", ""
            try:
                speedup.check(subject)
                if name in self._asked:
                    with torch.inference_mode(False):  # Weights that were made in it could never be trained.
                        speedup.apply(subject)
                    state, self._applied[name] = "applied", speedup
            except Exception as error:
                state, reason = self._refusal(name, error)
            if _STATES.index(state) > _STATES.index(self._states[name][0]):
                self._states[name] = state, reason
        self._has_news = True

    def _refusal(self, name: str, error: Exception) -> tuple[str, str]:
        if isinstance(error, NotApplicable):
            return error.state, str(error)
        if name not in self._asked:
            return NotApplicable.state, f"Checking it met a {type(error).__name__}."
        self._job.log.failed(name, error)
        return NotApplicable.state, f"It met a {type(error).__name__}, which output.log shows."

    def _after_step(self) -> None:
        number = self._recorder.steps + 1
        blocks = 0
        for name, speedup in list(self._applied.items()):
            blocks += len(speedup.blocks)
            try:
                speedup.after_step(number)
            except Exception as error:
                self._states[name], self._has_news = self._refusal(name, error), True
                del self._applied[name]
        while self._marking_sigmoids:
            self._marking_sigmoids.pop().around_call = None
        if number >= _CHECKED_STEPS:
            self._before_backward.muted_thread = None  # type: ignore[assignment]
            if "fused_optimizer" not in self._asked:
                self._before_update.muted_thread = None  # type: ignore[assignment]
        if self._has_news or blocks != self._blocks:
            self._has_news, self._blocks = False, blocks
            self._log_states()

    def _log_states(self) -> None:
        if (report := list(map(self._report, self._speedups))) != self._logged:
            self._logged = report
            self._job.log.write({"speedups": report})

    def _report(self, name: str) -> dict[str, Any]:
        state, reason = self._states[name]
        lines = "\n".join(self._speedups[name].blocks.values()).splitlines() if state == "applied" else []
        state = NotApplicable.state if state == "unseen" else state
        return {"name": name, "state": state, "reason": reason or None, "lines": lines}
