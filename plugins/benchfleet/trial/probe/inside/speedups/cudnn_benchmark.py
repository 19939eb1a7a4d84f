"""`cudnn_benchmark`: cuDNN times its algorithms for each new shape of convolution, and keeps the fastest."""

from __future__ import annotations

import torch

from . import BEFORE_THE_LOOP
from .base import AlreadyOn, CalledModel, NotApplicable, Speedup


class CudnnBenchmark(Speedup):
    """Sets PyTorch's flag at a model's first call, which follows the script's own settings."""

    def check(self, called: CalledModel) -> None:
        called.require_gpu()
        if not any(isinstance(module, torch.nn.modules.conv._ConvNd) for module in called.module.modules()):
            raise NotApplicable("The model has no convolution.")
        if torch.backends.cudnn.benchmark:
            raise AlreadyOn("The script sets torch.backends.cudnn.benchmark.")

    def apply(self, called: CalledModel) -> None:
        torch.backends.cudnn.benchmark = True
        self.write(BEFORE_THE_LOOP, "torch.backends.cudnn.benchmark = True")

    def after_step(self, number: int) -> None:
        if not torch.backends.cudnn.benchmark:
            raise NotApplicable(f"The script turned it off again in step {number:,}.")
