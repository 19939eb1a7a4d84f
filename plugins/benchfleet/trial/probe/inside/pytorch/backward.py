"""What the probe reads at a backward pass: the loss, and whether the job has updated its weights by hand."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .hooks import Handling
from .models import Job

_MOST_LOSSES = 1_000
_DEEPEST_SCALE, _LEAST_FIRST_SCALE = 3, 128
_SCALING_LIBRARIES = ("deepspeed.runtime.engine", "megatron.core", "apex.amp")
_SCALING_NODES = ("MulBackward0", "MulBackward1", "DivBackward0", "DivBackward1", "ToCopyBackward0")
_COMPARED_VALUES = 1024
_PASSES_PER_SEARCH = 8


class LossReader:
    """A reader of the losses that a job gives to `backward`, without the scale that fp16 needs.

    Every library scales a loss by multiplying it, last of all, by a large power of two. So in a job that has
    such a library, the scale is read from the loss's graph. Once one has been seen, it may shrink to any
    power of two.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._has_scaler = self._is_scaled = False

    def scaler_is_made(self, scaler: Any, *_: Any, **__: Any) -> Handling:
        """Handles `GradScaler.__init__`, and notes whether the scaler is enabled."""
        yield
        self._has_scaler |= bool(scaler._enabled)

    def add(self, loss: torch.Tensor) -> None:
        """Adds a loss to the open step. It must come before the backward pass, which frees the graph."""
        if loss.numel() != 1:  # A pipeline's earlier stages are given gradients, and have no loss.
            return
        may_be_scaled = self._has_scaler or not sys.modules.keys().isdisjoint(_SCALING_LIBRARIES)
        multiplier = self._multiplier(loss.grad_fn) if may_be_scaled else None
        if self._job.on_replay is None:
            self._add(loss, multiplier)
        else:
            self._job.on_replay.append(functools.partial(self._add, loss.detach(), multiplier))

    def _multiplier(self, node: Any) -> Any:
        """Returns what the loss was last multiplied by, unless that has a gradient itself."""
        for _ in range(_DEEPEST_SCALE):
            if (name := type(node).__name__) not in _SCALING_NODES:
                break
            left, *right = (earlier for earlier, _ in node.next_functions)
            if left and any(right):
                break
            if name.startswith("Mul"):
                with self._job.log.guarding("loss"):
                    return _number_if_on_cpu(node._saved_other if left else node._saved_self)
            node = left
        return None

    def _add(self, loss: torch.Tensor, multiplier: Any) -> None:
        losses, fetch = self._job.recorder.step.losses, self._job.framework.fetch
        if len(losses) >= _MOST_LOSSES:
            return
        try:
            value, scale = fetch(loss), None if multiplier is None else fetch(multiplier)
        except Exception as error:
            self._job.log.failed("loss", error)
            return
        if value:
            unscaled = functools.partial(self._unscaled, value, scale) if scale else value
            losses.append((unscaled, self._job.loss_factor))

    def _unscaled(self, value: Any, multiplier: Any) -> float:
        scale = float(multiplier())
        is_power_of_two = math.frexp(scale)[0] == 0.5
        self._is_scaled |= is_power_of_two and scale >= _LEAST_FIRST_SCALE
        return float(value()) / (scale if is_power_of_two and self._is_scaled else 1)


def _number_if_on_cpu(factor: Any) -> Any:
    """Returns a CPU tensor as a number. One that wraps a Python number can't pass the FLOP counter."""
    with torch._C._DisableTorchDispatch():
        return factor.item() if isinstance(factor, torch.Tensor) and factor.is_cpu else factor


class UpdatesByHand:
    """A detector of updates in a job that has no optimiser, which watches one of its weights.

    An update shows as a new version of the weight, or as a cleared gradient. Writing through `.data` leaves
    neither sign. Values are compared only while the job has shown none, since that waits for the device.
    """

    def __init__(self) -> None:
        self.stage = ""
        self._weight: Callable[[], Any] | None = None
        self._version, self._had_gradient = 0, False
        self._values: torch.Tensor | None = None
        self._shows_signs = self._may_wait = False
        self._passes_without_update = 0

    def has_updated(self, loss: torch.Tensor | None, may_wait: bool) -> bool:
        """Returns whether an update has come since the last backward pass. `loss` is that of the next."""
        weight, self._may_wait = self._weight and self._weight(), may_wait
        if weight is None:  # It has been replaced by a new tensor, or this is the first pass.
            has_updated = self._weight is not None
        elif weight._version != self._version or (self._had_gradient and weight.grad is None):
            has_updated = self._shows_signs = True
        else:
            has_updated = self._values is not None and not torch.equal(self._values, _some_values(weight))
        self._passes_without_update = 0 if has_updated else self._passes_without_update + 1
        # The job may have gone on to another model.
        is_stale = self._passes_without_update % _PASSES_PER_SEARCH == _PASSES_PER_SEARCH - 1
        if loss is not None and (weight is None or is_stale) and (nearest := _a_weight_of(loss)) is not None:
            self._weight, self.stage = weakref.ref(nearest), f"by hand, {tuple(nearest.shape)}"
        return has_updated

    def after_backward(self) -> None:
        """Remembers the state of the weight, for the next call of `has_updated` to compare with."""
        if (weight := self._weight and self._weight()) is not None:
            self._version, self._had_gradient = weight._version, weight.grad is not None
            is_plain = type(weight) in (nn.Parameter, torch.Tensor) and weight.untyped_storage().size() > 0
            is_compared = self._may_wait and not self._shows_signs and is_plain
            self._values = _some_values(weight).clone() if is_compared else None


def _some_values(weight: torch.Tensor) -> torch.Tensor:
    """Returns evenly spaced values of a weight as bytes, so that a NaN equals itself."""
    count = min(weight.numel(), _COMPARED_VALUES)
    return weight.detach().as_strided([count, 1], [weight.numel() // count, 1]).view(torch.uint8)


def _a_weight_of(loss: torch.Tensor) -> torch.Tensor | None:
    """Returns the parameter nearest to the loss, or else the nearest tensor that gets a gradient."""
    nodes, seen, nearest = deque([loss.grad_fn]), set(), None
    while nodes:
        if (node := nodes.popleft()) is None or node in seen:
            continue
        seen.add(node)
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
            return leaf
        nearest = leaf if nearest is None else nearest
        nodes.extend(earlier for earlier, _ in node.next_functions)
    return nearest
