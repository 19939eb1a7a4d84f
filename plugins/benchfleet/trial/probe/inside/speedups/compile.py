"""`compile`: `torch.compile`, which joins a model's small operators into few kernels."""

from __future__ import annotations

import functools
import os
import shutil
from importlib.util import find_spec
from typing import Any

import torch

from ..pytorch.framework import has_compiled
from . import BEFORE_THE_LOOP
from .base import AlreadyOn, CalledModel, NotApplicable, Speedup


class Compile(Speedup):
    """Compiles each model in place, at its first call for training after the step that found it.

    After anything is compiled, the probe can't find further models, such as a GAN's second, or see which
    dimension of an input is its batch's. And if the script evaluated or sampled first, the compiler would
    take the training graph's shapes to vary, which it doesn't once the lines are pasted.
    """

    trainer_argument = "torch_compile=True"

    def __init__(self) -> None:
        super().__init__()
        self._waiting: list[CalledModel] = []

    def check(self, called: CalledModel) -> None:
        if called.model.is_compiled:
            raise AlreadyOn("The script compiles its model.")
        called.require_whole()
        if not hasattr(called.module, "compile") or isinstance(called.module, torch.jit.ScriptModule):
            raise NotApplicable("It needs PyTorch 2.2, and a model that isn't TorchScript.")
        if called.device.type == "cuda" and not find_spec("triton"):
            raise NotApplicable("It needs Triton, which isn't installed.")
        if called.device.type == "cpu" and not shutil.which(os.environ.get("CXX", "g++")):
            raise NotApplicable("On the CPU it needs a C++ compiler, and none was found.")

    def apply(self, called: CalledModel) -> None:
        self._waiting.append(called)
        name = called.names()[0] + ".module" * (len(called.layers) - 1)
        line = f"{name} = torch.compile({name})" if _is_built_in(called.module) else f"{name}.compile()"
        self.write(BEFORE_THE_LOOP, line)

    def after_step(self, number: int) -> None:
        if not self._waiting and not has_compiled():
            raise NotApplicable("PyTorch compiled no part of the model.")
        while self._waiting:
            called = self._waiting.pop()
            called.model.before_next_pass.append(functools.partial(_compile, called))


def _is_built_in(module: Any) -> bool:
    """Returns whether the module's `forward` is PyTorch's own, which `Module.compile` would skip."""
    return bool(type(module).forward.__module__.startswith("torch.nn."))


def _compile(called: CalledModel) -> None:
    module = called.module
    if _is_built_in(module):
        module._compiled_call_impl = torch.compile(lambda *args, **kwargs: module._call_impl(*args, **kwargs))
    else:
        torch.nn.Module.compile(module)  # The script's class may have a `compile` of its own.
    called.model.is_compiled = True
    if called.device.type == "cuda":  # The step that ran as written may have needed more.
        torch.cuda.reset_peak_memory_stats(called.device)
