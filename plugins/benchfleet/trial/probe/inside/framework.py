"""What the recorder needs of a framework: its device's clock, its memory, its profiler and its ranks."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_PRECISIONS = {"bfloat16": "bf16", **{f"float{bits}": f"fp{bits}" for bits in (4, 8, 16, 32, 64)}}


class Moment:
    """A point in a device's work. On the CPU, that is simply the time at which it was asked for."""

    __slots__ = ("asked_s",)

    def __init__(self) -> None:
        self.asked_s = time.monotonic()

    def has_passed(self) -> bool:
        """Returns whether the device has got this far. It never waits."""
        return True

    def since_s(self, earlier: Moment) -> float:
        """Returns the device's time from an earlier moment to this one. Both must have passed."""
        return self.asked_s - earlier.asked_s


class Framework:
    """The base of each framework's adapter. Its defaults suit one process whose work is synchronous."""

    def now(self) -> Moment:
        """Returns the moment at which the device will have done its work so far. It never waits."""
        return Moment()

    def recycle(self, moment: Moment) -> None:
        """Takes back a moment that nothing needs any more."""

    def catch_up(self) -> None:
        """Waits until the device has done its work so far."""

    def gpu_allocated_bytes(self) -> tuple[int, int] | None:
        """Returns what the allocator has given out now and at its peak, or None without a GPU."""
        return None

    def facts(self) -> dict[str, Any]:
        """Returns keys of a line of the log, such as `framework_version` and `settings`."""
        return {}

    def start_profile(self, trace: Path) -> Callable[[bool], None] | None:
        """Starts a profiler, if there is one. Returns `stop(writes_trace)`, or else None."""
        return None

    def rank_and_count(self) -> tuple[int, int]:
        """Returns this process's rank, and how many ranks the job has."""
        return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    def agree(self, question: str, answer: Callable[[], bool]) -> bool:
        """Returns the first rank's answer. Every rank must ask the same questions at the same steps."""
        return answer()

    def leave_together(self) -> Any:
        """Waits until all ranks are about to exit, since one that left early would break the others.

        Returns False if some need this rank for another step first.
        """


def precision_name(dtype: object) -> str:
    """Returns the log's name for any framework's number type, such as `fp8` for `torch.float8_e4m3fn`."""
    name = str(dtype).rpartition(".")[2].partition("_")[0]
    return _PRECISIONS.get(name, name)
