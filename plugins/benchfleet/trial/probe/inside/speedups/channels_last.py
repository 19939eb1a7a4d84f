"""`channels_last`: images laid out with their channels together, which is how tensor cores read them."""

from __future__ import annotations

import torch
from torch import nn

from .base import BEFORE_THE_LOOP, AlreadyOn, CalledModel, NotApplicable, Speedup


class ChannelsLast(Speedup):
    """Converts a model's weights in place. Its inputs need no change: a convolution follows its weights."""

    def check(self, called: CalledModel) -> None:
        layers = (m for m in called.module.modules() if isinstance(m, (nn.Conv2d, nn.ConvTranspose2d)))
        if not (kernels := [layer.weight for layer in layers]):
            raise NotApplicable("The model has no 2D convolution.")
        called.require_whole()
        if any(tensor.dim() == 5 for tensor in (*called.weights, *called.module.buffers())):
            raise NotApplicable("The model has weights of five dimensions, which have another layout.")
        if all(kernel.stride(1) == 1 for kernel in kernels if kernel.shape[2:] != (1, 1)):
            raise AlreadyOn("The model's weights have their channels last.")

    def apply(self, called: CalledModel) -> None:
        called.module.to(memory_format=torch.channels_last)
        self.write(BEFORE_THE_LOOP, f"{called.names()[0]}.to(memory_format=torch.channels_last)")
