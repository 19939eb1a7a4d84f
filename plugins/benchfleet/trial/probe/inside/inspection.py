"""The steps that are looked into, and therefore not timed: counted for FLOPs, or profiled."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from traceback import walk_stack
from typing import Any

import torch

from .flops import FlopCount, uses_tf32, watch_triton
from .log import Log, Unknowable
from .stopwatch import Stopwatch
from .timing import OpenStep, total

TRACE_FILE = "trace.json.gz"
_LONGEST_PROFILE_S = 5.0


def compiled_graphs() -> int:
    utilities = sys.modules.get("torch._dynamo.utils")
    return int(utilities.counters["stats"]["unique_graphs"]) if utilities else 0


def settings(stopwatch: Stopwatch) -> dict[str, Any]:
    """What commonly makes the same script faster or slower."""
    found = {
        "torch": str(torch.__version__),
        "compiled": compiled_graphs() > 0,
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "anomaly_detection": torch.is_anomaly_enabled(),
    }
    if stopwatch.is_on_gpu:
        found["tf32_matmul"], found["tf32_convolution"] = uses_tf32(False), uses_tf32(True)
        found["cudnn"], found["cudnn_benchmark"] = (
            torch.backends.cudnn.version(),
            torch.backends.cudnn.benchmark,
        )
    return found


class CountedStep:
    def __init__(
        self, stopwatch: Stopwatch, log: Log, is_beside_training: Callable[[], bool], is_last: bool
    ) -> None:
        self._runs_as_written = False
        if compiled_graphs():
            # Compiled code hides its work. Run as written, it needs more memory, which could end the job.
            if not is_last:
                raise Unknowable(
                    "A compiled model is counted only after `stop_after_steps` or `stop_within_pct`."
                )
            with suppress(AttributeError, RuntimeError):  # If that can't be set, the count is dropped below.
                torch.compiler.set_stance("force_eager")
                self._runs_as_written = True
        # One frame is the probe's own. A compiled call undoes changes to the dispatcher as it returns.
        if sum(frame.f_code.co_filename.endswith("eval_frame.py") for frame, _ in walk_stack(None)) > 1:
            raise Unknowable("A step whose optimiser is compiled can't be counted.")
        if "transformer_engine_torch" in sys.modules:
            raise Unknowable("Transformer Engine's kernels can't be counted.")
        self._stopwatch, self._log = stopwatch, log
        self._count = FlopCount(log, is_beside_training)
        self._stop_watching_triton = watch_triton(log)
        self._count.__enter__()

    def abandon(self) -> None:
        self._count.__exit__(None, None, None)
        self._stop_watching_triton()

    def end(self, seen: OpenStep) -> None:
        self.abandon()
        if compiled_graphs() and not self._runs_as_written:
            raise Unknowable("The model's compiled code couldn't be run as written, to be counted.")
        self._stopwatch.catch_up()
        self._log.write({"count": [self._count.by_precision, total(seen.model)]})


class ProfiledSteps:
    def __init__(self, stopwatch: Stopwatch, log: Log, folder: Path) -> None:
        if torch.autograd._profiler_enabled():
            raise Unknowable("The job runs a profiler of its own.")
        self._stopwatch, self._log, self._folder = stopwatch, log, folder
        kinds = torch.profiler.ProfilerActivity
        self._profile = torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA][: 1 + stopwatch.is_on_gpu])
        # PyTorch 2.11 would tell the job's user about cycles, of which this profile has only one.
        warnings.filterwarnings("ignore", ".*Profiler clears events at the end of each cycle")
        self._profile.start()
        self._steps, self._started_s = 0, time.monotonic()

    def abandon(self) -> None:
        self._profile.stop()

    def end_step(self, is_last: bool) -> bool:
        """Returns whether the profile goes on."""
        self._steps += 1
        if not is_last and time.monotonic() - self._started_s < _LONGEST_PROFILE_S:
            return True
        self._stopwatch.catch_up()
        self._profile.stop()
        self._profile.export_chrome_trace(str(self._folder / TRACE_FILE))
        self._log.write({"profiled_steps": self._steps})
        return False
