"""A learning run in PyTorch: the first steps under fixed random numbers, and what they do to the weights.

Nothing in such a run is timed, so this code may wait for the GPU.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from random import Random
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..recorder import patch
from .hooks import Handling, ignore
from .models import WRAPPED_NAMES, Job, Model, unwrapped
from .randomness import Randomness

# A later gradient depends too much on chance, while a move sums all the steps before it.
_GRADIENT_STEPS, _MOVE_STEPS = (1, 2), (1, 2, 10)
_MOST_TENSORS_OF_A_MODEL, _MOST_TENSORS = 96, 192
_PROJECTIONS = 8
_FOLDED_LENGTH = 1021  # A prime, so that folding a tensor never lines up with its rows.
_NUDGE = 2**-8  # The most by which rounding to bf16 changes a number, as a share of it.
_LARGEST_LOSS_SCALE = 4096.0  # From its usual start, fp16's scaler skips the first updates of many models.
_SETTINGS = ("lr", "weight_decay", "momentum", "nesterov", "betas", "eps", "amsgrad")
_WRAPPER_NAMES = (*WRAPPED_NAMES, "_checkpoint_wrapped_module")


class LearningRun:
    """The recorder of a learning run. It logs all that it has, as a `ModelRecord`, at a few steps."""

    def __init__(self, job: Job) -> None:
        self._job, self._randomness = job, Randomness(job)
        self._record: dict[str, Any] = {"parameters": 0, "tensor_count": 0, "tensors": [], "groups": {}}
        self._weights: dict[int, torch.Tensor] = {}
        self._followed: list[tuple[torch.Tensor, torch.Tensor, dict[str, Any]]] = []
        """Each followed weight, with its first projections and its record."""
        self._models: list[Any] = []
        self._optimizers: list[Any] = []
        self._has_scaler = self._is_sharded = False
        self._gradients_step = 0
        self._directions = _signs(_FOLDED_LENGTH * _PROJECTIONS, 0).view(_FOLDED_LENGTH, -1).double()
        job.hook(self._optimizer_is_made, "learning").patch(Optimizer, "__init__")
        job.hook(self._backward, "learning").patch(torch.autograd, "backward")
        job.hook(self._loader_starts, "learning").patch(_BaseDataLoaderIter, "__init__")
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        job.hook(self._scaler_is_made, "learning").patch(scaler, "__init__")
        patch(torch, "save", self._save)
        torch.serialization.save = torch.save  # Pickle refuses a function whose two names differ.
        register_optimizer_step_pre_hook(job.hook(self._update_begins, "learning").around(ignore))
        job.after_step.append(self._step_ends)

    @property
    def _step(self) -> int:
        """The number of the open step."""
        return self._job.recorder.steps + 1

    def call_begins(self, model: Model, array: Any) -> None:
        """Prepares a call that is part of training. A model's first has its weights followed."""
        self._randomness.call_begins()
        if self._job.framework.is_capturing or not torch.is_grad_enabled():
            return
        if self._step <= 2 and isinstance(array, torch.Tensor):
            self._note_batch(array)
        if model.is_module and not any(model.callee() is seen for seen in self._models):
            self._models.append(module := model.callee())
            self._is_sharded |= model.is_sharded
            # Several models can be of one class.
            prefix = f"{type(unwrapped(module)[-1]).__name__}#{len(self._models)}." if self._weights else ""
            self._follow((prefix + _plain(name), weight) for name, weight in module.named_parameters())  # type: ignore[union-attr]

    def _note_batch(self, array: torch.Tensor) -> None:
        """Keeps a sketch of the first input, and notes whether the second step is given it again."""
        if "first_batch" not in self._record:
            self._record.update(first_batch=_rounded(self._project(array)), first_shape=list(array.shape))
        elif self._step == 2 and _rounded(self._project(array)) == self._record["first_batch"]:
            self._record["repeats_batch"] = True

    def _follow(self, named: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Counts the weights that are new, notes where a sample of them starts, and nudges them if asked."""
        new = [(name, w) for name, w in named if id(w) not in self._weights and not nn.parameter.is_lazy(w)]
        # The last tensors have the gradients that rounding disturbs least.
        chosen = {*Random(0).sample(range(len(new)), min(len(new), _MOST_TENSORS_OF_A_MODEL - 2))}
        chosen |= {len(new) - 2, len(new) - 1}
        for index, (name, weight) in enumerate(new):
            self._weights[id(weight)] = weight
            self._record["parameters"] += weight.numel()
            self._record["tensor_count"] += 1
            if not (values := _local(weight.data)).numel() or not values.is_floating_point():
                continue
            if self._job.recorder.options["nudges"]:
                _nudge(values, len(self._weights))
            if index in chosen and weight.requires_grad and len(self._followed) < _MOST_TENSORS:
                start, norm = self._project(values), float(values.float().norm())
                if math.isfinite(norm):
                    record = {"name": name, "size": values.numel(), "rms": norm / math.sqrt(values.numel())}
                    record.update(start=_rounded(start), gradients={}, gradient_sizes={}, moves={})
                    self._record["tensors"].append(record)
                    self._followed.append((weight, start, record))

    def _optimizer_is_made(self, optimizer: Any, *_: Any, **__: Any) -> Handling:
        yield
        self._optimizers.append(optimizer)

    def _scaler_is_made(self, scaler: Any, *_: Any, **__: Any) -> Handling:
        yield
        if scaler._enabled:
            self._has_scaler, scaler._init_scale = True, min(scaler._init_scale, _LARGEST_LOSS_SCALE)

    def _loader_starts(self, _: Any, loader: Any) -> Handling:
        if isinstance(loader.dataset, IterableDataset):
            self._record.setdefault("stream_workers", loader.num_workers)
        yield

    def _backward(self, *_: Any, **__: Any) -> Handling:
        yield
        if not self._optimizers and self._job.is_watched():  # The job updates by hand.
            self._record_gradients()

    def _save(self, save: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        """Leaves the job's checkpoints alone, as these weights were not trained as its own are."""
        if not (self._job.recorder.steps and isinstance(f, (str, os.PathLike))):
            save(obj, f, *args, **kwargs)

    def _update_begins(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Handling:
        """Records the gradients now or, where a closure makes them as in Lightning, after its first call."""
        yield
        if not self._job.is_watched():
            return None
        if not callable(closure := kwargs.get("closure", args[1] if len(args) > 1 else None)):
            return self._gradients_are_ready(optimizer)

        def closure_and_record() -> Any:
            loss = closure()
            with self._job.log.guarding("learning"):
                self._gradients_are_ready(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure_and_record}
        return (args[0], closure_and_record, *args[2:]), kwargs

    def _gradients_are_ready(self, optimizer: Any) -> None:
        if self._gradients_step < self._step:
            self._gradients_step = self._step
            if not self._models:  # The job calls a function, and only its optimiser knows the weights.
                weights = (weight for group in optimizer.param_groups for weight in group["params"])
                self._follow((f"weights {number}", weight) for number, weight in enumerate(weights, 1))
            self._record_gradients()

    def _record_gradients(self) -> None:
        if self._step in _GRADIENT_STEPS and not self._job.framework.is_capturing:
            for weight, _, record in self._followed:
                if weight.grad is not None and (sketch := _rounded(self._project(weight.grad))):
                    record["gradients"][self._step] = sketch
                    if self._step == 1 and (size := _median_row_norm(_local(weight.grad))):
                        record["gradient_sizes"][self._step] = [size]

    def _step_ends(self) -> None:
        with self._job.log.guarding("learning"):
            if self._has_scaler and "overflowed_at" not in self._record:
                gradients = (_local(w.grad) for w in self._weights.values() if w.grad is not None)
                if not all(gradient.is_sparse or gradient.isfinite().all() for gradient in gradients):
                    self._record["overflowed_at"] = self._step
            if self._step in _MOVE_STEPS and self._followed:
                self._record_weights()
                self._job.log.write({"learning": self._record})

    def _record_weights(self) -> None:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        group_of = {id(weight): index for index, group in enumerate(groups) for weight in group["params"]}
        self._record["groups"][self._step] = list(map(_settings, groups))
        trained = sum(weight.numel() for weight in self._weights.values() if weight.requires_grad)
        self._record["trained_parameters"] = None if self._is_sharded else trained
        for weight, start, record in self._followed:
            record["group"] = group_of.get(id(weight))
            # A sharded weight can be gathered in one step and not in another.
            if _local(weight).numel() == record["size"] and (move := _rounded(self._project(weight) - start)):
                record["moves"][self._step] = move

    def _project(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a tensor's projections on a few fixed random directions, whatever its layout in memory."""
        values = _local(tensor.detach())
        values = (values.to_dense() if values.is_sparse else values).reshape(-1).float()
        rows = nn.functional.pad(values, (0, -len(values) % _FOLDED_LENGTH)).view(-1, _FOLDED_LENGTH)
        folded = (rows * _signs(len(rows), 1).to(rows.device)[:, None]).sum(0, dtype=torch.float64)
        return (folded.cpu()[:, None] * self._directions).sum(0)


def _signs(count: int, seed: int) -> torch.Tensor:
    """Returns random values of 1 and -1, which are the same in every version of PyTorch."""
    bits = f"{Random(seed).getrandbits(count):0{count}b}".encode()
    return (torch.frombuffer(bytearray(bits), dtype=torch.uint8) == ord("1")).float() * 2 - 1


def _median_row_norm(gradient: torch.Tensor) -> float | None:
    if gradient.dim() < 2 or gradient.is_sparse:
        return None
    return float(f"{gradient.detach().flatten(1).float().norm(dim=1).median():.5g}")


def _nudge(values: torch.Tensor, seed: int) -> None:
    """Changes each value as much as rounding it to bf16 could. Every rank does so alike."""
    generator = torch.Generator(values.device).manual_seed(seed)
    factors = torch.empty(values.shape, dtype=torch.float32, device=values.device)
    values.copy_(values * factors.uniform_(1 - _NUDGE, 1 + _NUDGE, generator=generator))


def _local(tensor: Any) -> torch.Tensor:
    """Returns a tensor, or this rank's shard of a distributed one."""
    return getattr(tensor, "_local_tensor", tensor)  # type: ignore[no-any-return]


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def _rounded(projections: torch.Tensor) -> list[float] | None:
    """Returns a sketch for the log, or None if it is not finite."""
    values = projections.tolist()
    return [float(f"{value:.5g}") for value in values] if all(map(math.isfinite, values)) else None


def _settings(group: dict[str, Any]) -> dict[str, float]:
    """Returns those settings of an optimiser's group that change what it learns."""
    settings = {name: group[name] for name in _SETTINGS if group.get(name) is not None}
    for name in [name for name, value in settings.items() if isinstance(value, (tuple, list))]:
        settings.update({f"{name}[{index}]": value for index, value in enumerate(settings.pop(name))})
    return {name: float(value) for name, value in settings.items() if value is not None}
