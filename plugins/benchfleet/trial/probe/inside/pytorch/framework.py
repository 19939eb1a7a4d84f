"""PyTorch's clock, memory, profiler and ranks, and copying its tensors to the host without waiting."""

from __future__ import annotations

import atexit
import functools
import sys
import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import torch
from torch import distributed
from torch._utils import _flatten_dense_tensors

from ..framework import Framework, Moment
from ..log import Unknowable

_TRANSFERS_TO_TRUST = 3
_PATIENCE = timedelta(seconds=120)
_LEAVING_PATIENCE_S = 10


class _Transfer:
    """One copy to the host of many steps' losses and masks, which never waits for the GPU.

    One more operator in each step would cost a short step half a percent, so tensors are only held until
    then. The job may overwrite one meanwhile, so they are cloned until it has been seen not to.
    """

    def __init__(self, earlier: _Transfer | None = None) -> None:
        self.is_sent = self.has_arrived = False
        self._unchanged_transfers: float = earlier._unchanged_transfers if earlier else 0
        self._tensors: dict[torch.dtype, list[torch.Tensor]] = {}
        self._lengths: dict[torch.dtype, int] = {}
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._on_host: dict[torch.dtype, Any] = {}
        self._done: Any = None

    def add(self, tensor: torch.Tensor, changes_unseen: bool) -> Callable[[], Any]:
        """Adds a tensor. Returns a function that gives its present values, once they have arrived.

        `changes_unseen` is for a tensor that may be overwritten without getting a new version.
        """
        dtype, held = tensor.dtype, tensor.detach() if tensor.requires_grad else tensor
        if not (changes_unseen := changes_unseen or held.is_inference()):
            self._versions.append((held, held._version))
        if changes_unseen or self._unchanged_transfers < _TRANSFERS_TO_TRUST:
            held = held.clone()
        self._tensors.setdefault(dtype, []).append(held)
        start = self._lengths.get(dtype, 0)
        self._lengths[dtype] = end = start + held.numel()
        return functools.partial(self._values, dtype, start, end, held.shape)

    def poll(self, stream: Any) -> bool:
        """Starts the copy if need be, after that stream's earlier work. Returns whether it has arrived."""
        if not self.is_sent:
            self._send(stream)
        if not self.has_arrived and self._done.query():
            self.has_arrived = True
            self._on_host = {dtype: _as_numpy(flat) for dtype, flat in self._on_host.items()}
        return self.has_arrived

    def _send(self, stream: Any) -> None:
        is_unchanged = all(tensor._version == version for tensor, version in self._versions)
        self._unchanged_transfers += bool(self._versions) if is_unchanged else float("-inf")
        with torch.cuda.stream(stream):
            for dtype, tensors in self._tensors.items():
                self._on_host[dtype] = _flatten_dense_tensors(tensors).to("cpu", non_blocking=True)
        self._tensors, self._versions, self._done, self.is_sent = {}, [], stream.record_event(), True

    def _values(self, dtype: torch.dtype, start: int, end: int, shape: torch.Size) -> Any:
        flat = self._on_host[dtype]
        return flat[start:end].reshape(shape) if len(shape) > 1 else flat[start]


class _CudaMoment(Moment):
    """A point in a GPU's work, timed by a CUDA event, since a GPU runs behind its program."""

    __slots__ = ("device", "event", "stream", "transfer")
    stream: Any
    transfer: _Transfer
    """The transfer of what was fetched before this moment."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.event = device, torch.cuda.Event(enable_timing=True)

    def has_passed(self) -> bool:
        return self.transfer.poll(self.stream) and bool(self.event.query())

    def since_s(self, earlier: Moment) -> float:
        if isinstance(earlier, _CudaMoment) and earlier.device is self.device:
            return float(earlier.event.elapsed_time(self.event)) / 1000
        return super().since_s(earlier)


class TorchFramework(Framework):
    """The recorder's adapter for PyTorch."""

    def __init__(self) -> None:
        self.gpu: torch.device | None = None
        self.is_capturing = self.job_profiles = self.is_profiling = False
        self.writes_unseen = False
        """Graphs, compiled code and collectives overwrite tensors without giving them a new version."""
        self.more_facts: list[Callable[[], dict[str, Any]]] = []
        self._handle, self._stream = -1, None
        self._spare: list[_CudaMoment] = []
        self._transfer = _Transfer()

    def use(self, tensor: torch.Tensor) -> None:
        """Takes the first GPU that the job is seen to work on as the one to time."""
        if self.gpu is None and tensor.is_cuda:
            self.gpu = tensor.device

    def fetch(self, tensor: Any) -> Callable[[], Any] | None:
        """Returns a function that gives a tensor's values once its step has ended, or None. Never waits."""
        if not isinstance(tensor, torch.Tensor):
            return lambda: tensor
        if type(tensor) is not torch.Tensor:
            if all(placement.is_replicate() for placement in getattr(tensor, "placements", ())):
                tensor = getattr(tensor, "_local_tensor", tensor)
            if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return None
        if self.is_capturing or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return None
        if tensor.is_cpu:  # The job may overwrite it. Small tensors that we kept would fragment its heap.
            values = tensor.item() if tensor.dim() < 2 else _as_numpy(tensor.detach())
            return lambda: values
        if not tensor.is_cuda or self.gpu is None or tensor.get_device() != self.gpu.index:
            return None
        return self._open_transfer().add(tensor, self.writes_unseen)

    def _open_transfer(self) -> _Transfer:
        if self._transfer.is_sent:
            self._transfer = _Transfer(self._transfer)
        return self._transfer

    def now(self) -> Moment:
        if self.gpu is None:
            return Moment()
        # Asking for the stream as an object, or making an event, takes longer than recording one.
        if (handle := torch._C._cuda_getCurrentRawStream(self.gpu.index)) != self._handle:
            self._handle, self._stream = handle, torch.cuda.current_stream(self.gpu)  # type: ignore[assignment]
        moment = self._spare.pop() if self._spare else _CudaMoment(self.gpu)
        moment.event.record(self._stream)
        moment.asked_s, moment.stream, moment.transfer = monotonic(), self._stream, self._open_transfer()
        return moment

    def recycle(self, moment: Moment) -> None:
        if isinstance(moment, _CudaMoment):
            self._spare.append(moment)

    def catch_up(self) -> None:
        if self.gpu:
            moment = self.now()
            moment.has_passed()  # This sends what has been fetched.
            torch.cuda.synchronize(self.gpu)
            moment.has_passed()

    def gpu_allocated_bytes(self) -> tuple[int, int] | None:
        if self.gpu is None:
            return None
        allocated = torch.cuda.memory_stats_as_nested_dict(self.gpu)["allocated_bytes"]["all"]
        return allocated["current"], allocated["peak"]

    def facts(self) -> dict[str, Any]:
        """Returns PyTorch's version, and the settings that commonly make a script faster or slower."""
        settings = {
            "torch": str(torch.__version__),
            "compiled": has_compiled(),
            "threads": torch.get_num_threads(),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "anomaly_detection": torch.is_anomaly_enabled(),
        }
        if self.gpu:
            cudnn = torch.backends.cudnn
            settings.update(tf32_matmul=uses_tf32(False), tf32_convolution=uses_tf32(True))
            settings.update(cudnn=cudnn.version(), cudnn_benchmark=cudnn.benchmark)
        facts = {"framework_version": settings["torch"], "settings": settings}
        for more_facts in self.more_facts:
            facts.update(more_facts())
        return facts

    def start_profile(self, trace: Path) -> Callable[[bool], None]:
        if self.job_profiles or torch.autograd._profiler_enabled():
            raise Unknowable("The job runs a profiler of its own.")
        kinds = torch.profiler.ProfilerActivity
        profile = torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA] if self.gpu else [kinds.CPU])
        # PyTorch 2.11 would tell the job's user about cycles, of which this profile has only one.
        warnings.filterwarnings("ignore", ".*Profiler clears events at the end of each cycle")
        profile.start()
        self.is_profiling = True

        def stop(writes_trace: bool) -> None:
            self.is_profiling = False
            self.catch_up()
            profile.stop()
            if writes_trace:
                profile.export_chrome_trace(str(trace))

        return stop

    def rank_and_count(self) -> tuple[int, int]:
        self.writes_unseen |= is_in_group()
        return (
            (distributed.get_rank(), distributed.get_world_size())
            if is_in_group()
            else super().rank_and_count()
        )

    def agree(self, question: str, answer: Callable[[], bool]) -> bool:
        if not is_in_group():
            return answer()
        key = f"benchfleet/{question}"
        if distributed.get_rank() == 0:
            _store().set(key, "yes" if answer() else "no")
        _store().wait([key], _PATIENCE)
        return bool(_store().get(key) == b"yes")

    def leave_together(self) -> bool:
        """Returns whether all ranks are ready to exit.

        They may not be: a rank that once took steps alone is ahead in its count, and the others need it.
        """
        if not is_in_group():
            return True
        self.catch_up()  # The others may need what this rank has yet to send.
        store, ranks, key = _store(), distributed.get_world_size(), "benchfleet/leaving"
        deadline_s, leaving = monotonic() + _LEAVING_PATIENCE_S, store.add(key, 1)
        while leaving < ranks and monotonic() < deadline_s:
            sleep(0.01)
            leaving = store.add(key, 0)
        if leaving < ranks:
            if store.add(key, -1) < ranks - 1:
                return False
            store.add(key, 1)  # The last came just now.
        atexit.register(lambda: distributed.destroy_process_group() if is_in_group() else None)
        # The first rank may hold the store, which must outlast the others' use of it.
        store.set(f"benchfleet/done/{distributed.get_rank()}", "yes")
        if distributed.get_rank() == 0:
            store.wait([f"benchfleet/done/{rank}" for rank in range(ranks)], _PATIENCE)
        return True


def is_in_group() -> bool:
    """Returns whether this process has joined a `torch.distributed` process group."""
    return bool(distributed.is_available() and distributed.is_initialized())


def has_compiled() -> bool:
    """Returns whether `torch.compile` has compiled any graph in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return bool(utilities and utilities.counters["stats"]["unique_graphs"])


def uses_tf32(convolution: bool) -> bool:
    """Returns whether the GPU runs float32 convolutions, or else matrix products, in TF32."""
    if torch.cuda.get_device_capability()[0] < 8:
        return False
    flags = torch.backends.cudnn if convolution else torch.backends.cuda.matmul
    # From PyTorch 2.9, reading the old flag is an error once the new one has been set.
    newer = getattr(getattr(flags, "conv", flags), "fp32_precision", None)
    return bool(flags.allow_tf32 if newer is None else newer == "tf32")


def _as_numpy(tensor: torch.Tensor) -> Any:
    """Returns a copy of a tensor on the host. NumPy has no bfloat16."""
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy().copy()


def _store() -> Any:
    """Returns the ranks' key-value store. A collective of ours could be mistaken for one of the job's."""
    return distributed.distributed_c10d._get_default_store()
