"""Steps in PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.catalogue import ADAM_EPSILON, MOMENTUM
from trainer.data.examples import Array, Batch, Data
from trainer.engine import Engine, Item
from trainer.errors import BadInputError
from trainer.options import Options
from trainer.pytorch.launch import gather, own_device
from trainer.pytorch.models import build_task
from trainer.pytorch.task import Tensors
from trainer.pytorch.weights import load_weights

MIXED_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class TorchEngine(Engine):
    """One replica of a PyTorch model, with its optimiser."""

    def __init__(self, options: Options, rank: int = 0) -> None:
        self.version, self.rank, self.processes = str(torch.__version__), rank, options.replicas
        self._options = options
        self._device = own_device(options.gpus)
        if options.precision == "tf32" and torch.cuda.get_device_capability() < (8, 0):
            raise BadInputError(f"{torch.cuda.get_device_name()} has no TF32")
        # Left alone, convolutions use TF32 and matrix products don't.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = options.precision == "tf32"
        torch.backends.cudnn.benchmark = True

    def build(self, data: Data) -> None:
        options = self._options
        torch.manual_seed(options.seed)
        self._task = build_task(options, data)
        if options.weights:
            load_weights(self._task, options.weights)
        self._task.to(self._device)
        if options.compile:
            self._task.compile(fullgraph=True, dynamic=False)
        torch.manual_seed(options.seed + self.rank)  # the same weights everywhere, but not the same dropout
        self._replicated: nn.Module = self._task
        if self.processes > 1 and options.training:
            self._replicated = nn.parallel.DistributedDataParallel(self._task, gradient_as_bucket_view=True)
        self._optimizer = self._build_optimizer()
        self._scaler = torch.GradScaler(self._device.type, enabled=options.precision == "fp16")
        self._loss_sum = torch.zeros((), device=self._device)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        options, parameters = self._options, self._task.parameters()
        shared: dict[str, Any] = {
            "lr": options.learning_rate,
            "weight_decay": options.weight_decay,
            "fused": True,
        }
        if options.optimizer == "adam":
            return torch.optim.Adam(parameters, eps=ADAM_EPSILON, **shared)
        optimizer = torch.optim.SGD(
            parameters, momentum=MOMENTUM * (options.optimizer == "momentum"), **shared
        )
        # Fused SGD leaves its buffers uninitialised when fp16 overflow skips the first step.
        if options.optimizer == "momentum" and options.training:
            for parameter in self._task.parameters():
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def _autocast(self) -> torch.autocast:
        mixed_type = MIXED_TYPES.get(self._options.precision)
        return torch.autocast(self._device.type, mixed_type, enabled=mixed_type is not None)

    def _set_training(self, training: bool) -> None:
        if self._task.training != training:  # switching visits every layer
            self._task.train(training)

    def place(self, batch: Batch) -> Tensors:
        tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
        if not self._options.gpus:
            return tensors
        return {name: host.pin_memory().to(self._device, non_blocking=True) for name, host in tensors.items()}

    def train_step(self, batch: Tensors, learning_rate: float) -> None:
        self._set_training(True)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        with self._autocast():
            loss = self._replicated(batch)
        self._scaler.scale(loss).backward()
        if max_norm := self._options.spec.max_gradient_norm:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._task.parameters(), max_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self._loss_sum += loss.detach()

    def inference_step(self, batch: Tensors) -> None:
        self._set_training(False)
        with torch.no_grad(), self._autocast():
            self._task.infer(batch)

    def predict(self, batch: Tensors) -> Array:
        self._set_training(False)
        with torch.no_grad(), self._autocast():
            return self._task.predict(batch).float().cpu().numpy()

    def synchronise(self) -> float:
        if self._options.gpus:
            torch.cuda.synchronize()
        loss_sum = self._loss_sum.item()
        self._loss_sum.zero_()
        return loss_sum

    @contextmanager
    def rolled_back(self) -> Iterator[None]:
        # On the host, so that the copy doesn't lower the largest batch that fits.
        weights = {name: value.to("cpu", copy=True) for name, value in self._task.state_dict().items()}
        yield
        self._task.load_state_dict(weights)
        self._task.eval()  # also drops what a model remembers of earlier batches
        for state in self._optimizer.state.values():
            for value in state.values():
                value.zero_()

    def save_weights(self, path: Path) -> None:
        torch.save(self._task.state_dict(), path)

    def gather(self, item: Item) -> list[Item]:
        return gather(item)
