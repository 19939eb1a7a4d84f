"""Keras on PyTorch, timed and counted as any PyTorch job is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import torch

from ..pytorch.flops import FlopCounter
from ..pytorch.framework import TorchFramework
from ..pytorch.hooks import is_traced
from ..recorder import Recorder
from .source import Backend, Work


class OnTorch(Backend):
    """Keras's backend on PyTorch."""

    def __init__(self, recorder: Recorder) -> None:
        self._torch = TorchFramework()
        super().__init__(recorder, self._torch)
        self._counter = FlopCounter(recorder, self._is_models_work)

    def run(self, model: Any, function: Any, args: tuple[Any, ...], work: Work) -> Any:
        work.batches = list(args[0])
        return self.call(lambda: function(work.batches, *args[1:]))

    def call(self, function: Callable[[], Any]) -> Any:
        with self.recorder.log.guarding("flops"):
            self._counter.enter(False)
        try:
            return function()
        except BaseException:
            self.end_step()
            raise
        finally:
            with self.recorder.log.guarding("flops"):
                self._counter.leave()

    def end_step(self) -> None:
        with self.recorder.log.guarding("flops"):
            self._counter.end()
            self._counter.restore_compiling()

    def finished(self, results: Any) -> Any:
        if not self.recorder.steps:
            for result in keras.tree.flatten(results):
                if isinstance(result, torch.Tensor):
                    self._torch.use(result)
        return results

    def fetch(self, array: Any) -> Callable[[], Any] | None:
        if isinstance(array, torch.Tensor):
            return self._torch.fetch(array)
        return super().fetch(array)

    def is_traced(self, array: Any) -> bool:
        return bool(is_traced() or torch._C._get_tracing_state() or getattr(array, "is_meta", False))

    def _is_models_work(self) -> bool:
        """Returns whether an operator that runs now is the model's, and not the optimiser's."""
        is_in_backward = torch._C._current_graph_task_id() != -1
        return self.recorder.is_inference or torch.is_grad_enabled() or is_in_backward
