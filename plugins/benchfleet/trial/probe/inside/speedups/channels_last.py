"""`channels_last`: images laid out with their channels together, which is how tensor cores read them."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from . import BEFORE_THE_LOOP
from .base import AlreadyOn, CalledModel, NotApplicable, Speedup, place_of, script_frame

_view = torch.Tensor.view


class ChannelsLast(Speedup):
    """Converts a model's weights in place. Its inputs need no change: a convolution follows its weights.

    `view` can't flatten such an image, and `reshape` can. The first step shows whether the script needs that.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_trying_views = self._needs_reshape = False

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

        def trying_view(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            try:
                return _view(tensor, *args, **kwargs)
            except RuntimeError:
                result, self._needs_reshape = _view_or_reshape(tensor, *args, **kwargs), True
                self.write(f"# At {place_of(script_frame())}, write .reshape in place of .view")
                return result

        if not called.model.is_compiled:
            torch.Tensor.view, self._is_trying_views = trying_view, True  # type: ignore[assignment]

    def after_step(self, number: int) -> None:
        if self._is_trying_views:
            self._is_trying_views = False
            del torch.Tensor.view
            if self._needs_reshape:
                torch.Tensor.view = _view_or_reshape  # type: ignore[assignment]


def _view_or_reshape(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Returns a view of a tensor, or a copy where it is an image that may have none of that shape."""
    is_image = tensor.dim() == 4 and args and not isinstance(args[0], torch.dtype)
    return tensor.reshape(*args) if is_image else _view(tensor, *args, **kwargs)
