"""`fused_optimizer`: the whole update in one kernel, in place of one for each of its operations."""

from __future__ import annotations

from typing import Any

import torch

from .base import AlreadyOn, NotApplicable, Speedup


class FusedOptimizer(Speedup):
    """Changes an optimiser just before its first update, when its weights are on their device."""

    subject = "optimizer"
    why_unseen = "No optimiser took a step outside compiled code."

    def check(self, optimizer: Any) -> None:
        name, groups = type(optimizer).__name__, optimizer.param_groups
        weights = [weight for group in groups for weight in group["params"]]
        if all(group.get("fused") for group in groups):
            raise AlreadyOn(f"The script's {name} is fused.")
        is_known = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
        if not is_known or "fused" not in optimizer.defaults or optimizer.defaults.get("differentiable"):
            raise NotApplicable(f"PyTorch can't fuse this {name}.")
        if any(optimizer.state.values()):
            raise NotApplicable("The optimiser was restored from a checkpoint, whose settings it keeps.")
        devices = ("cuda", "cpu") if torch.__version__ >= "2.4" else ("cuda",)
        if not all(weight.is_floating_point() and weight.device.type in devices for weight in weights):
            raise NotApplicable("Some weights are of a type, or on a device, that has no fused update.")
        if any(weight.grad is not None and weight.grad.is_sparse for weight in weights):
            raise NotApplicable("Some gradients are sparse.")

    def apply(self, optimizer: Any) -> None:
        for settings in (optimizer.defaults, *optimizer.param_groups):
            settings.update(fused=True, foreach=None)
        optimizer._step_supports_amp_scaling = True  # So a GradScaler needn't wait for the GPU.
        name = type(optimizer).__name__
        self.trainer_argument = 'optim="adamw_torch_fused"' if name == "AdamW" else ""
        self.write("# Where the optimiser is made:", f"torch.optim.{name}(..., fused=True)")
