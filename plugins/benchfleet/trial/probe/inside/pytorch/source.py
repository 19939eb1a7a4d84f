"""Starting PyTorch's source, and watching its compiler, checkpoints, loaders, CUDA graphs and parallelism."""

from __future__ import annotations

import functools
import math
import re
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from torch import distributed, nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..batches import BatchReader
from ..framework import Moment
from ..recorder import Recorder
from ..speedups.watcher import SpeedupWatcher
from ..steps import CHECKPOINT, EPOCH_START, EVALUATION, OpenStep
from .epochs import EpochTimer
from .flops import FlopCounter
from .framework import is_in_group
from .hooks import Handling, hide_from_compiler, ignore
from .inference import Inference
from .models import Job, ModelWatcher, inherited_call
from .training import MOST_BATCHES, Training

# A wait that the GPU spends on earlier work costs nothing, and only stamps on the GPU can tell. They take
# time too, so they are made only for a while after a wait that was long enough to matter.
_LONG_WAIT_S, _STAMPED_WAITS = 0.002, 200
# A job isn't stopped before each worker has given so many batches, or more while the workers fall behind.
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 20
_STALL_RATIO = 0.5  # Of a wait, to the time since the batch before.
_DATA_DIMENSION = re.compile("dp|data|^ep$|expert")


def attach(recorder: Recorder) -> None:
    """Patches PyTorch so that the job's steps are reported to the recorder."""
    job = Job(recorder)
    sys.setrecursionlimit(2 * sys.getrecursionlimit())  # A watched call of a module takes two more frames.
    steps = Inference(job) if recorder.is_inference else Training(job)
    parallelism = _Parallelism(job, steps.models)
    SpeedupWatcher(job, steps.models)
    _LoaderWatcher(job)
    _CudaGraphWatcher(job)
    _watch_compiler(job, steps.models)
    _watch_checkpoints(job)
    _watch_profiler(job)

    def watch_pipelines(module: Any) -> None:
        job.hook(parallelism.stage_runs, "sizes").patch(module._PipelineStageBase, "forward_one_chunk")

    recorder.after_import("torch.distributed.pipelining.stage", watch_pipelines, "sizes")
    if isinstance(steps, Training):
        watch_deepspeed = functools.partial(_watch_deepspeed, job, steps, parallelism)
        recorder.after_import("deepspeed.runtime.engine", watch_deepspeed)


def _watch_deepspeed(job: Job, training: Training, parallelism: _Parallelism, module: Any) -> None:
    """Takes DeepSpeed's whole update as one. ZeRO steps each group of weights, and then gathers them."""

    def updates(engine: Any, *_: Any, **__: Any) -> Handling:
        parallelism.engine = engine
        return training.updates(engine)

    job.hook(updates).patch(module.DeepSpeedEngine, "_take_model_step")


def _watch_compiler(job: Job, models: ModelWatcher) -> None:
    def compiles(*_: Any, **__: Any) -> Handling:
        with models.not_searching():
            compiled = yield
        return models.watched(compiled)

    def import_compiler(module: Any, execute: Callable[[], None]) -> None:
        with models.not_searching():
            execute()
        with job.log.guarding("steps"):
            traced = (inherited_call(None), Training.note_if_traced, FlopCounter.__torch_dispatch__, ignore)
            hide_from_compiler(module.eval_frame.skip_code, *traced)
        with job.log.guarding("compiling"):
            _time_compiling(job, models, module.callback.CompilationCallbackHandler)

    job.hook(compiles).patch(torch, "compile")
    job.recorder.importers["torch._dynamo"] = import_compiler


def _time_compiling(job: Job, models: ModelWatcher, callbacks: Any) -> None:
    """Times each compilation. It patches the class, since a reset of the compiler forgets callbacks."""
    began_s = 0.0

    def begins(*_: Any) -> Handling:
        nonlocal began_s
        models.stop_searching()  # Otherwise the compiled code would depend on our patch.
        job.is_compiling = job.framework.writes_unseen = True
        began_s = time.monotonic()
        yield

    def ends(*_: Any) -> Handling:
        job.is_compiling = False
        job.recorder.compiled(time.monotonic() - began_s)
        yield

    job.hook(begins, "compiling").patch(callbacks, "run_start_callbacks", while_compiling=True)
    job.hook(ends, "compiling").patch(callbacks, "run_end_callbacks", while_compiling=True)


def _watch_checkpoints(job: Job) -> None:
    def saves(*args: Any, **_: Any) -> Handling:
        # Pickling a tensor saves its storage in this way too. Among ranks, that is mostly to send it.
        is_pickling = args and isinstance(args[0], (torch.TypedStorage, torch.UntypedStorage))
        if not (is_pickling and job.recorder.has_peers) and job.recorder.is_here():
            job.recorder.step.pauses.add(CHECKPOINT)
            job.counter.leave()
        yield

    def watch_distributed(module: Any) -> None:
        for name in {"save", "async_save"} & vars(module).keys():
            hook.patch(module, name)

    hook = job.hook(saves)
    hook.patch(torch.serialization, "save")
    torch.save = torch.serialization.save  # Pickle refuses a function whose two names differ.
    job.recorder.after_import("safetensors.torch", lambda module: hook.patch(module, "save_file"))
    job.recorder.after_import("torch.distributed.checkpoint.state_dict_saver", watch_distributed)


def _watch_profiler(job: Job) -> None:
    """Stops the probe's profiler when the job starts one, since only one can run at a time."""

    def prepares(*_: Any) -> Handling:
        job.framework.job_profiles = True
        if job.framework.is_profiling and job.recorder.inspection:
            job.recorder.inspection.abandon()
        yield

    job.hook(prepares, "profile").patch(torch.autograd.profiler.profile, "_prepare_trace")


class _LoaderWatcher:
    """A watcher of DataLoaders: how long the job waits for them, what they give, and where epochs start."""

    def __init__(self, job: Job) -> None:
        self._job, self._recorder = job, job.recorder
        self._reader, self._epochs = BatchReader(job.framework.fetch), EpochTimer(job)
        self._training_sets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._last_set = 0
        self._is_loading = self._is_described = self._batches_come_first = False
        self._waits_to_stamp = 2
        self._latest: Callable[[], Any] = lambda: None
        self._fetched, self._stalls, self._given_s = 0, 0, 0.0
        job.hook(self._fetches, "waits").patch(_BaseDataLoaderIter, "__next__")
        self._recorder.has_head_start = self._has_head_start

    def _has_head_start(self) -> bool:
        """Returns whether the steps may be living off batches that workers made during the slow first steps.

        Workers that keep up have at most one batch each to make. Those that don't will make the job wait.
        """
        batches = self._latest()
        if not hasattr(batches, "_tasks_outstanding") or batches._shutdown:
            return False
        unmade, workers = batches._tasks_outstanding - batches._data_queue.qsize(), batches._num_workers
        is_falling_behind = unmade > workers + 1 and self._stalls < 2
        return bool(self._fetched < workers * (_MOST_ROUNDS if is_falling_behind else _LEAST_ROUNDS))

    def _fetches(self, batches: Any) -> Handling:
        job = self._job
        if self._is_loading or job.is_in_backward or not job.is_watched():
            return
        step = self._recorder.step
        if not self._feeds_steps(batches._dataset):
            step.pauses.add(EVALUATION)
            return
        # A loader that is made anew from each round of rollouts starts no epoch: those rollouts are training.
        # Nor does one that a pipeline makes for each request.
        has_epochs = not (job.has_rollouts or self._recorder.is_inference)
        if batches._num_yielded == 0 and has_epochs:
            step.pauses.add(EPOCH_START)
        is_stamped = self._waits_to_stamp > 0 and not job.framework.is_capturing
        asked = job.framework.now() if is_stamped else Moment()
        self._is_loading, number = True, batches._num_yielded
        try:
            batch = yield
        finally:
            self._is_loading = False
            if has_epochs:
                self._epochs.note_fetch(batches, number, time.monotonic() - asked.asked_s)
        if len(step.waits) < MOST_BATCHES:
            given = job.framework.now() if is_stamped else Moment()
            step.waits.append((asked, given))
            is_long = given.asked_s - asked.asked_s > _LONG_WAIT_S
            is_stall = given.asked_s - asked.asked_s > _STALL_RATIO * (asked.asked_s - self._given_s)
            if is_long and is_stall and self._stalls < 2 < self._recorder.steps:
                self._stalls, self._fetched = self._stalls + 1, 0  # The rounds count from when waiting began.
            self._latest, self._fetched, self._given_s = (
                weakref.ref(batches),
                self._fetched + 1,
                given.asked_s,
            )
            self._waits_to_stamp = _STAMPED_WAITS if is_long else self._waits_to_stamp - 1
            step.loader.append(self._size(batches, batch))

    def _feeds_steps(self, dataset: Any) -> bool:
        """Returns whether a dataset feeds the steps: it is read with gradients, or before the first step."""
        if self._recorder.is_inference:
            return True
        if torch.is_grad_enabled() or not self._recorder.steps:
            if id(dataset) != self._last_set and hasattr(dataset, "__weakref__"):
                self._last_set, self._training_sets[id(dataset)] = id(dataset), dataset
            return True
        return id(dataset) in self._training_sets

    def _size(self, batches: Any, batch: Any) -> tuple[Any, Any, Any]:
        array = self._reader.main_array(batch)
        # Where the model is given the mask, reading it here too would only cost time.
        size = (0, 0, 0) if array is None else self._reader.size(batch, array, not self._job.has_mask)
        batch_size = getattr(batches._index_sampler, "batch_size", None) or 1
        if not self._is_described:
            self._is_described = True
            self._job.log.write({"loader": {"collates": batch_size > 1, "workers": batches._num_workers}})
        # A batch can be a graph, or have time as its first dimension.
        self._batches_come_first |= size[0] == batch_size
        if batch_size > 1 and not self._batches_come_first:
            return _indexes_in_batch(batches, batch_size), size[1], size[2]
        return size


def _indexes_in_batch(batches: Any, batch_size: int) -> int:
    """Returns how many items a loader collated into its latest batch. An epoch's last may have fewer."""
    indexes = getattr(batches._index_sampler, "sampler", None)
    if not isinstance(indexes, Sized):
        return batch_size
    remaining = len(indexes) - (batches._num_yielded - 1) * batch_size
    return int(remaining if 0 < remaining < batch_size else batch_size)


class _CudaGraphWatcher:
    """A watcher of CUDA graphs. It notes a graph's work at its capture, and reports it at each replay."""

    def __init__(self, job: Job) -> None:
        self._job, self._recorder = job, job.recorder
        self._captured: weakref.WeakKeyDictionary[Any, tuple[OpenStep, list[Callable[[], None]]]]
        self._captured = weakref.WeakKeyDictionary()
        self._interrupted: tuple[OpenStep, float] | None = None
        job.hook(self._capture_begins).patch(torch.cuda.CUDAGraph, "capture_begin")
        job.hook(self._capture_ends).patch(torch.cuda.CUDAGraph, "capture_end")
        job.hook(self._replays).patch(torch.cuda.CUDAGraph, "replay")

    def _capture_begins(self, graph: Any, *_: Any, **__: Any) -> Handling:
        job = self._job
        self._captured.pop(graph, None)
        # A graph within a model's call, such as the compiler's, is only a faster way to make that call.
        is_outermost = job.is_watched() and not job.is_in_model and not job.is_in_backward
        if is_outermost:
            job.between_steps()
        yield
        job.framework.is_capturing = job.framework.writes_unseen = True
        if is_outermost:
            self._interrupted, self._recorder.step = (self._recorder.step, time.monotonic()), OpenStep()
            job.on_replay = []
            if not self._recorder.is_inference:
                job.counter.enter(is_capturing=True)

    def _capture_ends(self, graph: Any, *_: Any, **__: Any) -> Handling:
        job = self._job
        job.framework.is_capturing = False
        if self._interrupted and job.on_replay is not None:
            job.counter.end()
            job.counter.leave()
            self._captured[graph], job.on_replay = (self._recorder.step, job.on_replay), None
            (self._recorder.step, began_s), self._interrupted = self._interrupted, None
            self._recorder.compiled(time.monotonic() - began_s)
        yield

    def _replays(self, graph: Any) -> Handling:
        job = self._job
        if not (job.is_in_backward or job.is_watched()):
            return
        captured, actions = self._captured.get(graph) or (None, [])
        is_outermost = not (job.is_in_model or job.is_in_backward)
        if is_outermost:
            job.begin_pass()
        step = self._recorder.step
        if step.flops is not None and captured and captured.flops is not None:
            step.add_flops(captured.flops)
        elif step.flops is not None:
            reason = "The step replays a CUDA graph that couldn't be counted when it was captured."
            job.log.give_up("flops", reason)
        yield
        if self._recorder.is_inference and is_outermost:
            job.counter.leave()
        if captured and is_outermost:
            step.add_step(captured)
            job.depth += 1
            try:
                for action in actions:
                    action()
            finally:
                job.depth -= 1
            job.between_steps()


class _Parallelism:
    """A finder of this rank's share of its batches, where ranks that divide a model see the same data.

    A batch is counted where it enters the model, and once among the ranks that it enters together.
    """

    def __init__(self, job: Job, models: ModelWatcher) -> None:
        self.engine: Any = None
        """DeepSpeed's engine, once it has taken a step."""
        self._job, self._models = job, models
        self._stages: set[int] = set()
        job.framework.more_facts.append(self._facts)

    def stage_runs(self, stage: Any, *_: Any, **__: Any) -> Handling:
        """Handles a forward pass of a stage of PyTorch's own pipelines."""
        self._stages.add(stage.stage_index)
        self._job.loss_factor = 1 / (stage.chunks or 1)
        yield

    def _facts(self) -> dict[str, Any]:
        if not is_in_group() or distributed.get_world_size() == 1:
            return {}
        with self._job.log.guarding("sizes"):
            roots = [model.callee() for model in self._models.by_id.values() if model.weights]
            modules = [module for root in roots if root is not None for module in root.modules()]
            if (layout := self._layout(modules)) is None:
                return {"weights_sum": _weights_sum(modules)}
            is_first_stage, with_same_batch, with_same_samples = layout
            share = is_first_stage / with_same_batch
            return {"share": [share / with_same_samples, share, share]}
        return {}

    def _layout(self, modules: list[Any]) -> tuple[bool, int, int] | None:
        """Returns how the ranks divide the work, or None where no library says.

        That is whether data enters at this rank, how many ranks get each batch whole, and among how many each
        sequence is divided.
        """
        ranks = distributed.get_world_size()
        megatron: Any = sys.modules.get("megatron.core.parallel_state")
        if megatron and megatron.model_parallel_is_initialized():
            return (
                megatron.get_pipeline_model_parallel_rank() == 0,
                megatron.get_tensor_model_parallel_world_size(),
                megatron.get_context_parallel_world_size(),
            )
        if engine := self.engine:
            stages = getattr(engine, "num_stages", 1)
            sequence_ranks = getattr(engine, "sequence_parallel_size", 1)
            with_same_batch = 1 if sequence_ranks > 1 else ranks // (stages * engine.dp_world_size)
            return getattr(engine, "stage_id", 0) == 0, with_same_batch, sequence_ranks
        tensor_ranks, sequence_ranks = max(_tensor_ranks(modules), default=1), _sequence_ranks(modules)
        if self._stages or tensor_ranks > 1:
            return not self._stages or 0 in self._stages, tensor_ranks, sequence_ranks
        for module in modules:
            if isinstance(group := getattr(module, "process_group", None), distributed.ProcessGroup):
                # These are DDP and the first FSDP, whose hybrid form also replicates across nodes.
                across_nodes = getattr(module, "_inter_node_pg", None)
                return True, ranks // (group.size() * (across_nodes.size() if across_nodes else 1)), 1
        is_replicated = self._job.recorder.is_inference or any(map(_is_sharded, modules))
        return (True, 1, sequence_ranks) if is_replicated else None


def _is_sharded(module: nn.Module) -> bool:
    return type(module).__name__.startswith("FSDP")


def _distributed_weights(modules: list[Any]) -> Iterator[Any]:
    return (p for module in modules for p in module.parameters(recurse=False) if hasattr(p, "device_mesh"))


def _tensor_ranks(modules: list[Any]) -> Iterator[int]:
    """Yields the sizes of the tensor-parallel groups, which are the last dimension of a weight's mesh."""
    yield from (vars(module).get("_tp_size") or 1 for module in modules)  # Transformers sets this.
    is_sharded = any(map(_is_sharded, modules))
    for weight in _distributed_weights(modules):
        mesh, placements = weight.device_mesh, weight.placements
        is_only_sharded = is_sharded and all(placement.is_replicate() for placement in placements[:-1])
        # Experts are divided among ranks that each have data of their own.
        if not is_only_sharded and not _DATA_DIMENSION.search((mesh.mesh_dim_names or [""])[-1]):
            yield mesh.size(-1)


def _sequence_ranks(modules: list[Any]) -> int:
    for weight in _distributed_weights(modules):
        root = getattr(weight.device_mesh, "_get_root_mesh", lambda: None)() or weight.device_mesh
        sizes = dict(zip(root.mesh_dim_names or (), root.shape))
        return int(sizes.get("cp", 1) * sizes.get("sp", 1))
    return 1


def _weights_sum(modules: list[Any]) -> float | None:
    """Returns a number that is the same on ranks which hold copies of one model."""
    weights = [weight.detach() for module in modules for weight in module.parameters(recurse=False)]
    total = sum(float(weight.sum(dtype=torch.float32)) for weight in weights)
    return total if weights and math.isfinite(total) else None
