"""One process's log for the host: its file, and the counts of FLOPs and the timed steps that go into it."""

from __future__ import annotations

import json
import math
import os
import sys
import time
import traceback
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random
from typing import IO, TYPE_CHECKING, Any
from uuid import uuid4

from .framework import Framework, Moment
from .steps import PAUSES, RARE_KIND, Extent, FlopCount, OpenStep, Size, Step, read

if TYPE_CHECKING:
    _Memory = tuple[int | None, int | None]  # The bytes on the host and on the GPU, where they were read.

MOST_COUNTS = 12
_MOST_KINDS = 64
_STEPS_PER_COUNT = 7
# A model can change within, as when its layers are unfrozen, and still be given the same shapes.
_RECOUNTED_STEPS = (60, 600, 6_000, 60_000)
_NEGLIGIBLE_SHARE = 0.02
_SINGLE_STEPS = 2_000  # Each of the first steps has a line of its own.
# After those, a line of the log stands for this share of the time so far. A million steps take about 3,000
# more lines, and a billion 6,500.
_BLOCK_SHARE = 1 / 500
_SAMPLED_TIMES = 8
_FLUSH_EVERY_S, _FLUSH_EVERY_STEPS = 1.0, 64
# Memory is read after each such share of the time so far, within these limits.
_MEMORY_SHARE, _MEMORY_SOONEST_S, _MEMORY_LATEST_S = 1 / 20, 0.05, 1.0
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class Unknowable(Exception):
    """A figure can't be known. The message is the reason that users are given."""


def no_formula_for(operation: str) -> str:
    """Returns the reason that users are given when a step runs an operation whose FLOPs can't be counted."""
    return f"The step runs {operation}, whose FLOPs are not known."


class Log:
    """One process's file of JSON lines. Only a process that takes a step gets one: until then, lines wait."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unknown: set[str] = set()
        """The parts of the probe that have given up."""
        self._file: IO[bytes] | None = None
        self._waiting: list[dict[str, Any]] = []

    def open(self, first_line: dict[str, Any]) -> None:
        """Creates the file, and writes this line and those that have waited."""
        # Unbuffered, so that nothing is lost to a kill or written twice by a forked child.
        self._file = (self.folder / f"{uuid4().hex}.jsonl").open("wb", buffering=0)
        self.write(first_line, *self._waiting)

    def write(self, *lines: dict[str, Any]) -> None:
        """Appends these lines. A failure to write is ignored, since it must not harm the job."""
        if self._file is None:
            self._waiting += lines
        elif lines:
            with suppress(OSError):
                self._file.write("".join(json.dumps(line) + "\n" for line in lines).encode())

    def give_up(self, part: str, reason: str) -> None:
        """Records why a part of the probe, such as `flops`, can't give figures. The first reason stands."""
        if part not in self.unknown:
            self.unknown.add(part)
            self.write({"unknown": {part: reason}})

    def failed(self, part: str, error: Exception) -> None:
        """Gives a part of the probe up because of an error. An unexpected one is printed too."""
        if isinstance(error, Unknowable):
            self.give_up(part, str(error))
        elif part not in self.unknown:
            sys.stderr.write(f"benchfleet: the job goes on without the probe's {part}:\n")
            traceback.print_exc()
            # Only the output is masked, and a message can quote a secret.
            self.give_up(part, f"The probe met a {type(error).__name__}, which output.log shows.")

    @contextmanager
    def guarding(self, part: str) -> Iterator[None]:
        """Returns a context in which an error costs only this part. Per-step code uses the faster `try`."""
        try:
            yield
        except Exception as error:
            self.failed(part, error)


class StepKinds:
    """The kinds of step so far, and their FLOPs. Steps of a kind make the same calls with the same shapes.

    Counting can slow a step, and must begin before the step shows its kind. So the second and third steps are
    counted, which are warm-up anyway, and those in `_RECOUNTED_STEPS`. A kind that has no count is expected
    again after as many steps as last lay between two of it.
    """

    def __init__(self, log: Log, is_counting: bool) -> None:
        self._log, self._is_counting = log, is_counting
        self._numbers: dict[tuple[str, int], int] = {}
        self._last_seen: dict[int, int] = {}
        self._expected: dict[int, int] = {}
        self._uncounted: Counter[int] = Counter()
        self._flops: dict[int, float] = {}
        self._counts = self._last_counted = self._last_uncounted = 0
        self._flops_vary = False  # Two steps of one kind have had different FLOPs.

    def add(self, step: OpenStep) -> None:
        """Gives a step that has ended its kind, and logs its FLOPs if they were counted."""
        number, key = step.number, (step.stage, step.signature)
        if key not in self._numbers and len(self._numbers) < _MOST_KINDS:
            self._numbers[key] = len(self._numbers)
        step.kind = kind = self._numbers.get(key, RARE_KIND)
        if step.flops is not None:
            self._last_counted = number
            self._add_count(kind, step, step.steps)
        elif kind not in self._flops and number > 1:
            self._uncounted[kind] += step.steps
            if kind in self._last_seen:
                self._expected[kind] = 2 * number - self._last_seen[kind]
            elif self._last_uncounted == number - 1:  # New kinds keep coming, so any step will do.
                self._expected[kind] = number + 1
            self._last_seen[kind] = self._last_uncounted = number

    def is_due(self, number: int) -> bool:
        """Returns whether the step with this number should be counted, in the midst of the measured steps."""
        if number <= 3:
            return number > 1 and self._can_count()
        is_useful = self._flops_vary or number in _RECOUNTED_STEPS or number in self._expected.values()
        return is_useful and self._counts < 2 + number // _STEPS_PER_COUNT and self._can_count()

    def need_counts(self, steps: int) -> bool:
        """Returns whether more counts would make the FLOPs of this many steps better known."""
        has_gaps = not self._counts or sum(self._uncounted.values()) > _NEGLIGIBLE_SHARE * steps
        is_stale = steps > self._last_counted + 2 * _STEPS_PER_COUNT
        return (has_gaps or is_stale or self._flops_vary) and self._can_count()

    def _can_count(self) -> bool:
        return self._is_counting and self._counts < MOST_COUNTS and "flops" not in self._log.unknown

    def _add_count(self, kind: int, step: OpenStep, steps: int) -> None:
        is_new = kind != RARE_KIND and kind not in self._flops
        # A source that knows the FLOPs for free tells those of every step.
        if self._counts >= MOST_COUNTS and not is_new:
            return
        flops = {precision: count / steps for precision, count in (step.flops or {}).items()}
        total = sum(flops.values())
        if kind in self._flops and not math.isclose(total, self._flops[kind], rel_tol=0.01):
            self._flops_vary = True
        if kind != RARE_KIND:
            self._flops[kind] = total
            self._uncounted.pop(kind, None)
            self._expected.pop(kind, None)
        self._counts += 1
        extent = Extent(step.calls / steps, step.elements / steps, step.pairs / steps)
        self._log.write({"counted": FlopCount(kind, flops, extent)})


class Timeline:
    """A queue of ended steps, each of which is timed and logged once the device has finished it."""

    def __init__(self, log: Log, keeps_steps: bool) -> None:
        self.written: list[Step] = []
        """The steps in the log so far, if `keeps_steps` is set."""
        self._log, self._keeps_steps = log, keeps_steps
        self._waiting: deque[tuple[Moment, Framework, OpenStep, _Memory]] = deque()
        self._blocks: dict[tuple[str | None, str], _Block] = {}
        self._random = Random(0)  # The job's own random numbers must stay as they were.
        self._last: Moment | None = None
        self._first_s = self._last_s = self._block_began_s = self._flushed_s = self._memory_due_s = 0.0
        self._closed = self._gpu_peak_bytes = self._logged_gpu_peak_bytes = 0
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)

    def add(self, framework: Framework, step: OpenStep) -> None:
        """Queues a step that ends now."""
        ended = framework.now()
        if self._last is None:
            framework.catch_up()  # Once, to tie the device's clock to the host's.
            self._last = ended
            self._first_s = self._last_s = time.monotonic()
        memory: _Memory = (None, None)
        if ended.asked_s >= self._memory_due_s:
            interval_s = _MEMORY_SHARE * (ended.asked_s - self._first_s)
            self._memory_due_s = ended.asked_s + min(max(interval_s, _MEMORY_SOONEST_S), _MEMORY_LATEST_S)
            memory = self.read_memory_bytes(framework)
        self._waiting.append((ended, framework, step, memory))
        if ended.asked_s - self._flushed_s > _FLUSH_EVERY_S or not step.number % _FLUSH_EVERY_STEPS:
            self.flush()

    def flush(self, patience_s: float = 0, is_last: bool = False) -> None:
        """Writes the steps that the device has finished, or finishes within this time."""
        deadline_s, lines = time.monotonic() + patience_s, []
        while self._waiting:
            if self._waiting[0][0].has_passed():
                lines += self._close(*self._waiting.popleft())
            elif time.monotonic() < deadline_s:
                time.sleep(0.001)
            else:
                break
        if is_last:
            lines += self._end_blocks()
        if self._keeps_steps:
            self.written += lines
        self._log.write(*({"timed": line} for line in lines))
        if self._gpu_peak_bytes > self._logged_gpu_peak_bytes:
            self._logged_gpu_peak_bytes = self._gpu_peak_bytes
            self._log.write({"gpu_allocated_peak_bytes": self._gpu_peak_bytes})
        self._flushed_s = time.monotonic()

    def read_memory_bytes(self, framework: Framework) -> _Memory:
        """Returns the process's memory on the host, without mapped files, and on its GPU. Notes the peak."""
        try:
            _, resident, of_files, *_ = os.pread(self._statm, 128, 0).split()
            on_gpu, peak = framework.gpu_allocated_bytes() or (None, 0)
        except Exception as error:
            self._log.failed("memory", error)
            return None, None
        self._gpu_peak_bytes = max(self._gpu_peak_bytes, peak)  # The job may reset the allocator's own.
        return (int(resident) - int(of_files)) * _PAGE_BYTES, on_gpu

    def _close(self, ended: Moment, framework: Framework, step: OpenStep, memory: _Memory) -> list[Step]:
        """Adds a finished step to its block. Returns the lines that are complete with it."""
        began = self._last or ended
        time_s = 0 if began is ended else ended.since_s(began)
        # The two clocks drift apart. The step can't have ended before it was asked for, or after now.
        self._last, self._last_s = ended, min(max(self._last_s + time_s, ended.asked_s), time.monotonic())
        pause = min(step.pauses, key=PAUSES.index) if step.pauses else None
        if (block := self._blocks.get((pause, step.stage))) is None:
            block = self._blocks[pause, step.stage] = _Block(step.number - step.steps, self._random)
        block.add_time(step, self._last_s, time_s, memory)
        block.add_work(step, began, ended, self._log)
        if began is not ended:
            framework.recycle(began)
        self._closed += 1
        is_long = self._last_s - self._block_began_s >= _BLOCK_SHARE * (self._last_s - self._first_s)
        return self._end_blocks() if is_long or self._closed <= _SINGLE_STEPS else []

    def _end_blocks(self) -> list[Step]:
        blocks, self._blocks, self._block_began_s = self._blocks, {}, self._last_s
        return sorted(block.line(pause, stage) for (pause, stage), block in blocks.items())


class _Block:
    """Sums over neighbouring steps that have the same pause and stage."""

    def __init__(self, steps_before: int, random: Random) -> None:
        self._steps_before, self._random = steps_before, random
        self._number = self._steps = self._added = self._losses = 0
        self._ended_s = self._time_s = self._wait_s = self._lag_s = self._resumed_s = self._loss = 0.0
        self._model: list[float] = [0, 0, 0]
        self._loader: list[float] = [0, 0, 0]
        self._extent: list[float] = [0, 0, 0]
        self._kinds: dict[int, float] = {}
        self._times_s: list[float] = []
        self._memory: _Memory = (None, None)

    def add_time(self, step: OpenStep, ended_s: float, time_s: float, memory: _Memory) -> None:
        """Adds a step's time, kind and reading of memory."""
        self._number, self._ended_s, steps = step.number, ended_s, step.steps
        self._added += 1
        self._steps += steps
        self._time_s += time_s
        self._kinds[step.kind] = self._kinds.get(step.kind, 0) + steps
        if memory[0] is not None:
            self._memory = memory
        # Reservoir sampling: every step so far is as likely as any other to be in the list.
        if self._added <= _SAMPLED_TIMES:
            self._times_s.append(time_s / steps)
        elif (index := int(self._random.random() * self._added)) < _SAMPLED_TIMES:
            self._times_s[index] = time_s / steps

    def add_work(self, step: OpenStep, began: Moment, ended: Moment, log: Log) -> None:
        """Adds a step's batches, waits and loss. An error in reading one costs only that part."""
        self._extent[0] += step.calls
        self._extent[1] += step.elements
        self._extent[2] += step.pairs
        part = "sizes"
        try:
            for sums, batches in ((self._model, step.model), (self._loader, step.loader)):
                for samples, tokens, positions in batches:
                    sums[0] += samples
                    sums[1] += read(tokens)
                    sums[2] += positions
            part = "waits"
            for before, after in step.waits:
                self._wait_s += after.since_s(before)
            for moment in step.reached.values():
                self._lag_s += moment.since_s(began)
            if step.resumed:
                self._resumed_s += ended.since_s(step.resumed)
            part = "loss"
            if step.losses:
                loss = step.loss()
                if not math.isfinite(self._loss):  # A loss that overflowed counts only until the next one.
                    self._loss, self._losses = 0.0, 0
                self._loss += step.steps * loss
                self._losses += step.steps
        except Exception as error:
            log.failed(part, error)

    def line(self, pause: str | None, stage: str) -> Step:
        """Returns the mean of its steps, as a line of the log."""

        def per_step(total: float) -> float:
            return total if self._steps == 1 else float(f"{total / self._steps:.9g}")

        loss = self._loss / self._losses if self._losses else None
        return Step(
            self._number,
            round(self._ended_s, 6),
            round(per_step(self._time_s), 9),
            self._steps,
            pause,
            stage,
            self._kinds,
            Size(*map(per_step, self._model)),
            Size(*map(per_step, self._loader)),
            Extent(*map(per_step, self._extent)),
            round(per_step(self._wait_s), 7),
            round(per_step(self._lag_s), 7),
            # JSON has no such numbers, so they are written as the words that `float` reads.
            loss if loss is None or math.isfinite(loss) else str(loss),  # type: ignore[arg-type]
            *self._memory,
            [float(f"{time_s:.6g}") for time_s in self._times_s] if self._added > 1 else (),
            self._number - self._steps_before == self._steps,
            round(per_step(self._resumed_s), 7),
        )
