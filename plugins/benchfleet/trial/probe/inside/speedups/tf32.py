"""`tf32`: fp32 products on the tensor cores, with their factors rounded to ten bits."""

from __future__ import annotations

import torch

from ..pytorch.framework import uses_tf32
from . import BEFORE_THE_LOOP
from .base import AlreadyOn, CalledModel, NotApplicable, Speedup


class Tf32(Speedup):
    """Sets both of PyTorch's flags at a model's first call, which follows the script's own settings."""

    def check(self, called: CalledModel) -> None:
        called.require_gpu(least_capability=8)
        if uses_tf32(convolution=False) and uses_tf32(convolution=True):
            raise AlreadyOn("The script allows TF32.")

    def apply(self, called: CalledModel) -> None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        self.write(
            BEFORE_THE_LOOP, "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True"
        )

    def after_step(self, number: int) -> None:
        if not uses_tf32(convolution=False):
            raise NotApplicable(f"The script turned it off again in step {number:,}.")
