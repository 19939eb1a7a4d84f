"""JAX's clock, memory and processes, as the recorder needs them."""

from __future__ import annotations

import functools
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from time import monotonic
from typing import Any

import jax
import numpy as np

from ..framework import Framework, Moment

_STEPS_UNTIL_TRUSTED = 8
_PATIENCE_S = 60
_PATIENCE_MS = 120_000


class _ArrayMoment(Moment):
    """The moment at which an array has been computed. JAX has no events, so a result stands in for one."""

    __slots__ = ("_clock", "array", "is_awaited", "ready_s")

    def __init__(self, clock: Clock, array: Any) -> None:
        self._clock, self.array, self.is_awaited = clock, array, False
        self.asked_s, self.ready_s = monotonic(), 0.0

    def has_passed(self) -> bool:
        if not self.ready_s:
            self._clock.poll()
        return bool(self.ready_s)

    def since_s(self, earlier: Moment) -> float:
        return self.ready_s - getattr(earlier, "ready_s", earlier.asked_s)

    def is_ready(self) -> bool:
        """Returns whether the array has been computed, without waiting."""
        try:
            return self.array is None or self.array.is_ready()
        except Exception:  # The job has donated it, or will meet the computation's error itself.
            return True

    def wait(self) -> None:
        """Waits until the array has been computed, and has the clock note the time."""
        with suppress(Exception):
            self.array.block_until_ready()
        self._clock.poll()


class Clock:
    """The clock that tells when the device finished each step.

    While the device keeps up with the host, steps are as far apart as their calls, which is free to read.
    While the host runs ahead, a thread waits for each result and notes the time.
    """

    def __init__(self) -> None:
        self._last: _ArrayMoment | None = None
        self._unfinished: deque[_ArrayMoment] = deque()
        self._kept_up, self._ready_s = 0, 0.0
        self._lock = threading.Lock()
        self._queue: SimpleQueue[_ArrayMoment | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def moment_of(self, array: Any) -> _ArrayMoment:
        """Returns the moment at which this array will be ready. It never waits."""
        earlier = self._last
        if earlier is None or earlier.has_passed():
            self._kept_up += 1
        else:
            self._kept_up = 0
            self._await(earlier)
        result = self._last = _ArrayMoment(self, array)
        self._unfinished.append(result)
        if self._kept_up < _STEPS_UNTIL_TRUSTED:
            self._await(result)
        return result

    def poll(self) -> None:
        """Notes the time of the results that are ready. If several are, they share it evenly."""
        with self._lock:
            ready = []
            while self._unfinished and self._unfinished[0].is_ready():
                ready.append(self._unfinished.popleft())
            now_s = monotonic()
            for index, result in enumerate(ready):
                self._ready_s = max(self._ready_s, result.asked_s)
                if result.is_awaited:
                    self._ready_s += (now_s - self._ready_s) / (len(ready) - index)
                result.ready_s, result.array = self._ready_s, None

    def catch_up(self) -> None:
        """Waits until the latest moment has passed."""
        if self._last:
            self._last.wait()

    def stop(self) -> None:
        """Waits for the last steps. A thread still waiting when Python exits would abort the process."""
        if self._last and not self._last.has_passed():
            self._await(self._last)
        if thread := self._thread:
            self._thread = None
            self._queue.put(None)
            thread.join(_PATIENCE_S)

    def _await(self, result: _ArrayMoment) -> None:
        if not result.is_awaited:
            result.is_awaited = True
            self._queue.put(result)
            if self._thread is None:
                self._thread = threading.Thread(target=self._wait, name="benchfleet", daemon=True)
                self._thread.start()

    def _wait(self) -> None:
        while result := self._queue.get():
            if not result.ready_s:
                result.wait()


class JaxFramework(Framework):
    """The recorder's adapter for JAX."""

    def __init__(self) -> None:
        self.clock = Clock()
        self.marker: Any = None
        """A result of the open step's last call, which is ready once the device has finished the step."""
        self.ended: Moment | None = None
        """When the open step ended, if that only came to be known later."""
        self.is_compiling_own = False
        self._first_element = jax.jit(lambda array: array[...].ravel()[:1])
        self._gpus: list[Any] | None = None

    def lasting_marker(self, array: Any) -> Any:
        """Returns an array that is ready when this one is, and that the job can't donate."""
        self.is_compiling_own = True
        try:
            return self._first_element(local_part(array))
        finally:
            self.is_compiling_own = False

    def fetch(self, array: Any) -> Callable[[], Any]:
        """Starts copying an array to the host, without waiting. Returns a function that gives its values."""
        if isinstance(array, np.ndarray):
            array = array.copy()  # The job may fill it again.
        elif self.gpus and hasattr(array, "copy_to_host_async"):
            array.copy_to_host_async()
        return functools.partial(np.asarray, array)

    def fetch_mean(self, array: Any) -> Callable[[], float]:
        """Starts copying this process's part of an array. Returns a function that gives its mean."""
        get = self.fetch(local_part(array))
        return lambda: float(values.mean(dtype=float) if (values := get()).ndim else values)

    @property
    def gpus(self) -> list[Any]:
        """This process's accelerators. The first use starts JAX's backend."""
        if self._gpus is None:
            self._gpus = [device for device in jax.local_devices() if device.platform != "cpu"]
        return self._gpus

    def has_tf32(self) -> bool:
        """Returns whether the first GPU can multiply in TF32."""
        major = str(getattr(self.gpus[0], "compute_capability", "")).partition(".")[0] if self.gpus else ""
        return major.isdigit() and int(major) >= 8

    def now(self) -> Moment:
        if self.ended:
            return self.ended
        marker, self.marker = self.marker, None
        return self.clock.moment_of(marker)

    def catch_up(self) -> None:
        self.clock.catch_up()

    def gpu_allocated_bytes(self) -> tuple[int, int] | None:
        """Returns the figures of the first GPU alone, since each reading slows the step that takes it."""
        stats = self.gpus[0].memory_stats() if self.gpus else None
        return (stats["bytes_in_use"], stats["peak_bytes_in_use"]) if stats else None

    def facts(self) -> dict[str, Any]:
        settings = {
            "jax": jax.__version__,
            "devices": jax.local_device_count(),
            "x64": jax.config.jax_enable_x64,
            "matmul_precision": jax.config.jax_default_matmul_precision,
            "debug_nans": jax.config.jax_debug_nans,
            "xla_flags": os.environ.get("XLA_FLAGS"),
        }
        return {"framework_version": jax.__version__, "settings": settings}

    def rank_and_count(self) -> tuple[int, int]:
        return (
            (jax.process_index(), jax.process_count())
            if jax.process_count() > 1
            else super().rank_and_count()
        )

    def agree(self, question: str, answer: Callable[[], bool]) -> bool:
        if jax.process_count() == 1:
            return answer()
        key = f"benchfleet/{question}"
        if jax.process_index() == 0:
            _store().key_value_set(key, "yes" if answer() else "no")
        return bool(_store().blocking_key_value_get(key, _PATIENCE_MS) == "yes")

    def leave_together(self) -> None:
        if self.marker is not None and not self.marker.is_deleted():
            self.marker.block_until_ready()  # The others may need what this process has yet to send.
        if jax.process_count() > 1:
            _store().wait_at_barrier("benchfleet/done", _PATIENCE_MS)


def local_part(array: Any) -> Any:
    """Returns an array, or its first local shard if other processes hold some of it."""
    return array if getattr(array, "is_fully_addressable", True) else array.addressable_data(0)


def _store() -> Any:
    """Returns the processes' key-value store. A collective could be mistaken for one of the job's."""
    return jax._src.distributed.global_state.client
