"""`loader`: as many workers for a DataLoader as the job has CPUs for, and pinned memory for a GPU."""

from __future__ import annotations

import multiprocessing
import os
from typing import Any

import torch
from torch.utils.data import IterableDataset

from ..pytorch.framework import is_in_group
from ..recorder import Recorder
from .base import AlreadyOn, NotApplicable, Speedup, is_in_trainer, place_of, script_frame

_MOST_WORKERS = 16  # Each holds two batches in shared memory.
_LEAST_BATCHES_PER_WORKER = 4  # Workers are started anew in each epoch.


class Loader(Speedup):
    """Changes each DataLoader as it is made.

    Its workers aren't made persistent, since they would miss what a script changes in its dataset later.
    """

    subject = "loader"
    why_unseen = "The script makes no DataLoader."

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._most_workers: dict[str, int] = {}
        """By the place in the script that makes the loaders."""

    def check(self, loader: Any) -> None:
        if not (torch.is_grad_enabled() or self._recorder.is_inference):
            raise NotApplicable("It is made without gradients, so for evaluation, which isn't measured.")
        if isinstance(loader.dataset, IterableDataset):
            raise NotApplicable(
                "The dataset is iterable, so more workers could repeat or reorder its samples."
            )
        if multiprocessing.current_process().daemon:
            raise NotApplicable("The script runs in a daemonic process, which can't start workers.")
        if not loader.num_workers and _holds_gpu_tensors(loader.dataset):
            raise NotApplicable("The dataset is on the GPU, which workers can't use.")
        if loader.num_workers >= self._workers_for(loader):
            raise AlreadyOn(
                f"Its {loader.num_workers} workers are all that its CPUs and its length call for."
            )

    def apply(self, loader: Any) -> None:
        arguments: dict[str, Any] = {"num_workers": self._workers_for(loader)}
        if torch.cuda.device_count() and not loader.pin_memory:
            arguments["pin_memory"] = True
        method = (
            multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        )
        # Any other way imports the script again, which needs a guard of `__main__` that it may not have.
        if not loader.num_workers and method != "fork":
            arguments["multiprocessing_context"] = "fork"
        for name, value in {**arguments, "prefetch_factor": loader.prefetch_factor or 2}.items():
            setattr(loader, name, value)
        written = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        self.trainer_argument = f"dataloader_num_workers={loader.num_workers}"
        # One line can make loaders of several lengths, and can be edited in only one way.
        place = "TrainingArguments" if is_in_trainer() else place_of(script_frame())
        if loader.num_workers > self._most_workers.get(place, 0):
            self._most_workers[place] = loader.num_workers
            self.write(f"# At {place}:\nDataLoader(..., {written})", place=place)

    def _workers_for(self, loader: Any) -> int:
        """Returns this rank's share of the CPUs, less an eighth for training itself."""
        ranks = torch.distributed.get_world_size() if is_in_group() else 1
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or ranks
        cpu_limit = self._recorder.options["cpu_limit"]
        cpus = max(int(min(len(os.sched_getaffinity(0)), cpu_limit) / ranks_here), 1)
        try:
            by_length = len(loader) // _LEAST_BATCHES_PER_WORKER
        except (TypeError, NotImplementedError):  # Its sampler has no end.
            by_length = _MOST_WORKERS
        return min(cpus - cpus // 8, by_length, _MOST_WORKERS)


def _holds_gpu_tensors(value: Any, depth: int = 4) -> bool:
    if isinstance(value, torch.Tensor):
        return bool(value.is_cuda)
    if isinstance(value, torch.utils.data.Dataset):
        parts = list(getattr(value, "__dict__", {}).values())
    else:
        parts = list(value[:4]) if isinstance(value, (list, tuple)) else []
    return depth > 0 and any(_holds_gpu_tensors(part, depth - 1) for part in parts)
