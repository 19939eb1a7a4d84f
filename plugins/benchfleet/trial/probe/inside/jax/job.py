"""Making steps of a JAX job's top-level calls: updates, micro-batches, rollouts and evaluation."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, ref

import jax
import numpy as np
from jax.tree_util import tree_flatten_with_path, tree_leaves

from ..batches import BatchReader
from ..framework import Moment
from ..recorder import Recorder
from ..steps import EVALUATION, OpenStep, Size
from .computation import Batch, Computation, LeafPath, TokenCounter
from .framework import JaxFramework, local_part

# With these, a call without gradients gathers the experience that the model is trained on.
_REINFORCEMENT_LIBRARIES = ("gymnasium", "gym", "gymnax", "brax", "envpool")
_LARGEST_MARKER = 10_000
# A script that only times its gradients never updates. Past either of these, a job is taken for one.
_PATIENCE_CALLS, _PATIENCE_S = 256, 30
_MOST_MICRO_BATCHES = 4_096
_SINGLES_UNTIL_TRUSTED = 3
_MOST_KEPT_VALUES, _LARGEST_READ = 200_000, 1_000_000
_COMPARED_VALUES = 1_000
_LEAST_ROLLOUT_SHARE = 0.25


class Call:
    """A computation, and where its arrays are among the arguments and results of each call of it."""

    def __init__(self, job: Job, traced: Any, arguments: Any, results: Any) -> None:
        """`arguments` are a call's `(args, kwargs)`, with None for each that is static."""
        if (computation := job.computations.get(traced.jaxpr)) is None:
            last_keys = [path[-1] if path else None for path, _ in tree_flatten_with_path(results)[0]]
            names = [str(getattr(key, "key", getattr(key, "name", ""))) for key in last_keys]
            computation = Computation(traced.jaxpr.jaxpr, names, job.framework.has_tf32())
            job.computations[traced.jaxpr] = computation
        self.computation, batch = computation, computation.batch
        self.is_step = computation.has_gradients
        if job.recorder.is_inference:
            self.is_step = computation.has_products and not computation.has_gradients
        marker, reference = computation.marker_index, computation.reference_index
        self.marker = None if marker is None else LeafPath(results, marker)
        self.reference = None if reference is None else LeafPath(arguments, reference)
        self.tokens = TokenCounter(job.readers, batch, arguments) if batch and batch.length else None
        self.has_loss = computation.loss_index is not None
        donates = any(info.donated for info in tree_leaves(traced.args_info))
        self.copies_marker = donates and not self.has_loss
        """The job may donate the marker to a later call, before the device has finished this one."""
        self.last_marker: Any = None
        is_shared = self.marker and not self.marker.within(results).is_fully_addressable
        self.processes = jax.process_count() if is_shared else 1
        self.flops = {precision: count / self.processes for precision, count in computation.flops.items()}
        self.matrices = {shape[-2:] for shape in computation.weights}
        named = (*enumerate(arguments[0]), *arguments[1].items())
        self._static = {name for name, value in named if value is None}

    def without_static(self, arguments: Any) -> Any:
        """Returns the `(args, kwargs)` whose leaves are the computation's inputs."""
        args, kwargs = arguments
        dynamic_args = [value for index, value in enumerate(args) if index not in self._static]
        return dynamic_args, {name: value for name, value in kwargs.items() if name not in self._static}


class Job:
    """The source of a JAX job's steps. Calls that take gradients at the same weights are one step."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.framework = recorder, JaxFramework()
        self.computations: WeakKeyDictionary[Any, Computation] = WeakKeyDictionary()
        self.readers: dict[Any, BatchReader] = defaultdict(
            lambda: BatchReader(lambda rows: rows.fetch(self.framework))
        )
        self.compilations = 0
        self._leader: str | None = None
        self._followers: set[str] = set()
        self._matrices: set[tuple[int, ...]] = set()
        self._processes = 1
        self._tracing_s = 0.0
        self._accumulation, self._rollout_results = _Accumulation(recorder, self.framework), _RolloutResults()
        self._rollouts: set[int] | None = None
        """The signatures of the computations that surely are rollouts. It is None until training begins."""
        recorder.before_closing += [self._accumulation.release, self.framework.clock.stop]

    def between_steps(self) -> None:
        """Lets the recorder stop the job. It comes before a call, since the call may donate the weights."""
        if not self.recorder.is_claimed and self.recorder.is_here():
            self.recorder.between_steps(self.framework)

    def note_duration(self, event: str, duration_secs: float, **_: Any) -> None:
        """Handles each duration that JAX reports. Tracing counts as compiling once a compilation follows."""
        if "/compile/" in event and not self.framework.is_compiling_own:
            self._tracing_s += duration_secs
            if "backend_compile" in event:
                self.compilations += 1
                time_s, self._tracing_s = self._tracing_s, 0
                if self.recorder.is_here():
                    self.recorder.compiled(time_s)

    def called(self, call: Call, arguments: Any, results: Any) -> None:
        """Notes a finished call of a jitted function, with its `(args, kwargs)` and its results."""
        recorder, computation = self.recorder, call.computation
        if not recorder.is_here():
            if call.is_step:
                recorder.stepped_elsewhere()
        elif call.is_step:
            self._add_work(call)
            if call.processes != self._processes:  # Each process sees the shapes of the whole job's arrays.
                self._processes = call.processes
                recorder.log.write({"share": Size(*[1 / call.processes] * 3)})
            if not recorder.is_claimed:
                self._step(call, arguments, results)
        elif computation.batch and not (recorder.is_inference or recorder.is_claimed):
            self._ran_without_gradients(call, computation.batch, results)

    def differentiated(self, weights: Any, others: Any, loss: Any, gradients: Any) -> None:
        """Notes gradients taken without `jit`. The other arguments are the batch, if their lengths agree."""
        recorder = self.recorder
        if recorder.is_claimed or recorder.is_inference:
            return None
        if not recorder.is_here():
            return recorder.stepped_elsewhere()
        recorder.ran_uncounted("The gradients are taken outside `jax.jit`, where they can't be counted.")
        shapes = [getattr(leaf, "shape", ()) for leaf in tree_leaves(weights)]
        self._matrices.update(shape[-2:] for shape in shapes)
        if loss is not None:
            recorder.step.losses.append((self.framework.fetch_mean(loss), 1))
        if not self._leads(stage := f"weights of shapes {hash(tuple(shapes)):x}"):
            return None
        arrays = [leaf for leaf in tree_leaves(others) if getattr(leaf, "ndim", 0) and not _is_key(leaf)]
        batch = None
        if len({len(array) for array in arrays}) == 1 and (len(arrays) > 1 or arrays[0].ndim > 1):
            batch = Batch(0, arrays[0].shape, 0, len(arrays[0]), 0)
            recorder.step.add_call(stage, arrays[0].shape, len(arrays[0]))
            recorder.step.model.append((len(arrays[0]), 0, 0))
        results = [leaf for leaf in tree_leaves(gradients) if isinstance(leaf, jax.Array)]
        self.framework.marker = results[0] if results else None
        if self._rollouts is None:
            self._begin_training(batch, others)
        needs_weights = self._accumulation.wants_weights(stage, updates=False)
        return self._accumulation.add(_arrays(tree_leaves(weights)) if needs_weights else ())

    def _ran_without_gradients(self, call: Call, batch: Batch, results: Any) -> None:
        """Notes a call without gradients. A rollout is part of the next step, and evaluation is a pause."""
        recorder, computation = self.recorder, call.computation
        if self._rollouts is None:
            recorder.rollouts.add_call(batch.samples, (batch.samples, batch.length) if batch.length else None)
            with recorder.log.guarding("rollouts"):
                self._rollout_results.add_call(computation, results)
        elif call.matrices & self._matrices:
            has_environment = not sys.modules.keys().isdisjoint(_REINFORCEMENT_LIBRARIES)
            is_rollout = computation.signature in self._rollouts or has_environment
            if pause := None if is_rollout else recorder.rollouts.pause_of(batch.samples):
                recorder.step.pauses.add(pause)
            if pause != EVALUATION:
                self._add_work(call)
                recorder.step.add_call(computation.signature)

    def _begin_training(self, batch: Batch | None, arguments: Any) -> None:
        self._rollouts = set()
        if batch:
            with self.recorder.log.guarding("rollouts"):
                self._rollouts = self._rollout_results.rollouts_of(batch, arguments)

    def _add_work(self, call: Call) -> None:
        if call.computation.unknown_flops:
            self.recorder.log.give_up("flops", call.computation.unknown_flops)
        else:
            self.recorder.step.add_flops(call.flops)

    def _step(self, call: Call, arguments: Any, results: Any) -> None:
        step, computation, batch = self.recorder.step, call.computation, call.computation.batch
        if call.marker:
            marker = local_part(call.marker.within(results))
            call.copies_marker |= call.last_marker is not None and call.last_marker.is_deleted()
            if call.has_loss and not call.copies_marker:
                step.losses.append((self.framework.fetch_mean(marker), 1))
            # A large result that was kept until the next call would raise the job's peak of memory.
            if call.copies_marker or marker.size > _LARGEST_MARKER:
                marker = self.framework.lasting_marker(marker)
            self.framework.marker = call.last_marker = marker
        elif call.reference:
            self.framework.marker = self.framework.lasting_marker(call.reference.within(arguments))
        if not self._leads(computation.stage):
            return step.add_call(computation.signature)
        self._matrices |= call.matrices
        step.add_call(computation.signature, batch.shape if batch else (), batch.samples if batch else 0)
        if batch:
            try:
                step.model.append(call.tokens.size(arguments) if call.tokens else (batch.samples, 0, 0))
            except Exception as error:
                self.recorder.log.failed("sizes", error)
        if self._rollouts is None:
            self._begin_training(batch, arguments)
        weights = []
        needs_weights = self._accumulation.wants_weights(computation.stage, computation.updates)
        if needs_weights and computation.steps == 1:
            leaves = tree_leaves(call.without_static(arguments))
            weights = _arrays([leaves[index] for index in computation.trained_indexes])
        return self._accumulation.add(weights, computation.steps)

    def _leads(self, stage: str) -> bool:
        """Returns whether a call of this model ends a step. A follower that is called twice takes over."""
        if stage != self._leader and self._leader is not None and stage not in self._followers:
            self._followers.add(stage)
            return False
        self._leader = stage
        self._followers.clear()
        return True


class _Accumulation:
    """A joiner of the calls that take gradients at the same weights, which are one step's micro-batches.

    Only the next call shows whether the weights have changed, so until then a call is held, with its moment.
    Nothing is held until the same weights have come twice, so a model's first call always ends a step.
    """

    def __init__(self, recorder: Recorder, framework: JaxFramework) -> None:
        self._recorder, self._framework = recorder, framework
        self._held: list[tuple[OpenStep, Moment]] = []
        self._begin("")

    def _begin(self, stage: str) -> None:
        self._stage = stage
        self._weights: list[Any] = []
        self._calls = self._longest = self._singles = 0
        """Calls at these weights, the most calls at any earlier ones, and one-call updates in a row."""

    def wants_weights(self, stage: str, updates: bool) -> bool:
        """Returns whether `add` needs this call's weights. Finding them takes time, which most jobs save."""
        if stage != self._stage:
            self.release()
            self._begin(stage)
        is_settled = self._singles >= _SINGLES_UNTIL_TRUSTED or self._calls >= _MOST_MICRO_BATCHES
        return not is_settled and (not updates or bool(self._weights))

    def add(self, weights: Sequence[Any], steps: int = 1) -> None:
        """Takes the open step as one call, made at these weights. With none given, it is whole steps."""
        recorder, framework = self._recorder, self._framework
        if not weights:
            self.release()
            return recorder.end_step(framework, self._stage, steps)
        if len(weights) != len(self._weights) or any(a() is not b for a, b in zip(self._weights, weights)):
            self._updated()
            self._weights = [ref(array) for array in weights]
        self._calls += 1
        if self._longest <= 1 and (self._calls == 1 or self._has_waited()):
            self.release()
            return recorder.end_step(framework, self._stage)
        self._held.append((recorder.step, framework.clock.moment_of(framework.marker)))
        recorder.step = OpenStep()
        return None

    def release(self) -> None:
        """Ends the held calls that no update has followed: as one step if they fit one, else one each."""
        if self._held:
            held, self._held = self._held, []
            for calls in [held] if self._calls <= self._longest else [[call] for call in held]:
                self._end(calls)

    def _has_waited(self) -> bool:
        if not self._held:
            return self._calls > 2
        # Processes must end their steps at the same call, so they can't go by their clocks.
        waited_s = 0 if self._recorder.has_peers else self._held[-1][1].asked_s - self._held[0][1].asked_s
        return self._calls > _PATIENCE_CALLS or waited_s > _PATIENCE_S

    def _updated(self) -> None:
        if len(self._held) >= self._calls > 0:
            held, self._held = self._held, []
            self._end(held)
        # Any others are the rest of a step that has ended. Their time and work fall in the next.
        for step, _ in self._held:
            step.losses.clear()
        self._singles = self._singles + 1 if self._calls == 1 else 0
        self._longest, self._calls = max(self._longest, self._calls), 0

    def _end(self, calls: Sequence[tuple[OpenStep, Moment]]) -> None:
        recorder, whole = self._recorder, OpenStep()
        with_loss = sum(bool(step.losses) for step, _ in calls)
        for step, _ in calls:
            whole.add_step(step)
            whole.pauses |= step.pauses
            whole.losses += [(loss, factor / with_loss) for loss, factor in step.losses]
            if step.flops is not None:
                whole.add_flops(step.flops)
        later, recorder.step, self._framework.ended = recorder.step, whole, calls[-1][1]
        recorder.end_step(self._framework, self._stage)
        recorder.step, self._framework.ended = later, None


class _RolloutResults:
    """The results of calls without gradients, kept to see which of them the first update learns from.

    Results pass through NumPy and buffers on their way, so they are recognised by their exact values. Reading
    them waits for the device, and is only done up to the first update.
    """

    def __init__(self) -> None:
        self._results: dict[int, list[Any]] = defaultdict(list)
        self._kept = 0

    def add_call(self, computation: Computation, results: Any) -> None:
        """Keeps the values that a call predicted, up to a limit."""
        if self._kept < _MOST_KEPT_VALUES:
            leaves = tree_leaves(results)
            for values in _distinctive_values(leaves[index] for index in computation.predicted_indexes):
                if len(values := values[: _MOST_KEPT_VALUES - self._kept]):
                    self._results[computation.signature].append(values)
                    self._kept += len(values)

    def rollouts_of(self, batch: Batch, arguments: Any) -> set[int]:
        """Returns the signatures of the computations that gave much of any one array of this batch."""
        results, self._results = self._results, defaultdict(list)
        leading = batch.shape[: batch.axis + 1]
        leaves = tree_leaves(arguments) if results else []
        arrays = _distinctive_values(leaf for leaf in leaves if np.shape(leaf)[: len(leading)] == leading)
        given = [values[:_COMPARED_VALUES] for values in arrays]
        return {
            signature
            for signature, parts in results.items()
            if any(np.isin(values, np.concatenate(parts)).mean() >= _LEAST_ROLLOUT_SHARE for values in given)
        }


def _distinctive_values(arrays: Iterable[Any]) -> Iterable[Any]:
    """Yields each array's values that chance would not repeat: those that need all the bits of a float32."""
    for array in arrays:
        is_gone = hasattr(array, "is_deleted") and (array.is_deleted() or not array.is_fully_addressable)
        if str(getattr(array, "dtype", "")) in ("float32", "float64") and not is_gone:
            values = np.array(array if array.size <= _LARGEST_READ else (), "float32").ravel()
            if len(values := values[values.view("uint32") & 0xFFF != 0]):
                yield values


def _arrays(leaves: list[Any]) -> list[Any]:
    return [leaf for leaf in leaves if isinstance(leaf, (jax.Array, np.ndarray))]


def _is_key(array: Any) -> bool:
    return "key" in str(array.dtype) or (array.shape == (2,) and array.dtype == "uint32")
