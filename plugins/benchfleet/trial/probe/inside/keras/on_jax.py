"""Keras on JAX. The JAX source adds the FLOPs and the compiling of what Keras has jitted."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import jax
from jax._src.core import trace_state_clean

from ..jax.computation import Rows
from ..jax.source import jobs
from ..recorder import Recorder
from .source import Backend, Work


class OnJax(Backend):
    """Keras's backend on JAX."""

    def __init__(self, recorder: Recorder) -> None:
        self._jax = jobs[0].framework
        super().__init__(recorder, self._jax)
        # Earlier versions take the batches of one execution one by one.
        self._stacks = hasattr(sys.modules["keras.src.backend.jax.trainer"], "_build_multi_step_scan")

    def run(self, model: Any, function: Any, args: tuple[Any, ...], work: Work) -> Any:
        state, batches = args
        is_stacked = self._stacks and model.steps_per_execution > 1
        results = function(state, (self._note(batch, work, is_stacked) for batch in batches))
        self._mark(results[0])
        return results

    def call(self, function: Callable[[], Any]) -> Any:
        self.recorder.ran_uncounted("The model is called outside `jax.jit`, where it can't be counted.")
        self._mark(results := function())
        return results

    def finished(self, results: Any) -> Any:
        return results[0] if isinstance(results, tuple) else None

    def fetch(self, array: Any) -> Callable[[], Any] | None:
        if isinstance(array, Rows):
            return array.fetch(self._jax)
        is_readable = getattr(array, "is_fully_addressable", True) or not array.ndim
        return self._jax.fetch(array) if is_readable else None

    def is_traced(self, array: Any) -> bool:
        return not trace_state_clean()

    def _mark(self, outputs: Any) -> None:
        """Times the step by one of these outputs. Keras donates its state, but never logs or predictions."""
        with self.recorder.log.guarding("steps"):
            arrays = (leaf for leaf in jax.tree_util.tree_leaves(outputs) if isinstance(leaf, jax.Array))
            self._jax.marker = next(arrays, None)

    def _note(self, batch: Any, work: Work, is_stacked: bool) -> Any:
        if not is_stacked:
            work.batches.append(batch)
        elif type(batch).__name__ == "PartialBatchList":
            work.batches += batch
        else:
            with self.recorder.log.guarding("sizes"):
                work.steps = len(jax.tree_util.tree_leaves(batch)[0])
                work.batches.append(jax.tree_util.tree_map(_unstacked, batch))
        return batch


def _unstacked(array: Any) -> Rows:
    return Rows(array, (array.shape[0] * array.shape[1], *array.shape[2:]))
