"""The recorder, which all sources report their steps to, and which stops the job once it is measured."""

from __future__ import annotations

import functools
import importlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from .batches import RolloutDetector
from .framework import Framework
from .log import MOST_COUNTS, Log, StepKinds, Timeline
from .seeding import seed_python
from .steady import error_pct, steady_state
from .steps import COMPILING, OpenStep

_MOST_UNCOUNTED_CALLS = 3
_FACTS_AT_STEP = 3  # By then the job has compiled its model and chosen its settings.
_TRACE_FILE = "trace.json.gz"
_FIRST_CHECKED_STEP, _STEPS_TO_ARRIVE = 25, 2
# The limits of the steady time that is measured. A shorter one would give too few readings of energy.
_SHORTEST_S, _LONGEST_S = 2.0, 600.0
_PROFILED_STEPS, _LONGEST_PROFILE_S = 3, 5.0
_MOST_EXITS, _MOST_TRIES_TO_LEAVE = 3, 60
_IDLE_S, _LONGEST_EXIT_S = 30, 600
_NOT_INSPECTED = "An experiment counts FLOPs only in each side's first timed trial."
_SOURCES = {"torch": ".pytorch.source", "jax": ".jax.source", "keras": ".keras.source"}
_recorders: list[Recorder] = []


def attach(framework: str, folder: str, importers: dict[str, Any]) -> None:
    """Starts this framework's source. All the sources of a process share one recorder."""
    if not _recorders:
        _recorders.append(Recorder(Path(folder), importers))
        Path(folder, "out/attached").open("a").close()
    importlib.import_module(_SOURCES[framework], __package__).attach(_recorders[0])


def patch(owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """Replaces a function or method by a handler, which is given the original and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    setattr(owner, name, patched)


class Recorder:
    """One process's recorder of steps, which all its sources share.

    A source adds what it sees to `step`, and calls `end_step`. It then calls `between_steps` at the next
    point where the job could safely exit. It does neither unless `is_here`.
    """

    def __init__(self, folder: Path, importers: dict[str, Any]) -> None:
        self.options: dict[str, Any] = json.loads((folder / "options.json").read_text())
        self.is_inference = self.options.get("mode") == "inference"
        self.log = Log(folder / "out")
        self.step, self.rollouts = OpenStep(), RolloutDetector()
        self.steps, self._steps_at_once = 0, 1
        self.has_peers = self.is_forked = False
        self.is_claimed = False
        """Whether Keras is reporting the steps, in which case the source of its backend must not."""
        self.inspection: Inspection | None = None
        """Set once the job has been measured."""
        self.importers = importers
        """The importers of `sitecustomize`, by which a source learns that a module is being imported."""
        self.before_closing: list[Callable[[], None]] = []
        self.has_head_start: Callable[[], bool] = bool
        """Returns whether the steps so far may be faster than the job can keep up."""
        self._kinds = StepKinds(self.log, is_counting="flops_per_step" not in self.options)
        self._timeline: Timeline | None = None
        self._thread: threading.Thread | None = None
        self._choosing_thread = threading.Lock()
        self._has_new_step = self._has_facts = False
        self._updated_at_step = 0
        self._uncounted_calls = 0
        self._compile_s = self._logged_compile_s = 0.0
        os.register_at_fork(after_in_child=self._after_fork)
        self._inspects = bool(self.options.get("inspects", True))
        if not self._inspects:
            self.log.give_up("flops", _NOT_INSPECTED)
        if "learning_seed" in self.options:
            seed_python(self)

    def after_import(self, name: str, action: Callable[[Any], None], part: str = "steps") -> None:
        """Calls the action with this module, now or when it is imported. An error costs only `part`."""

        def importer(module: Any, execute: Callable[[], None]) -> None:
            earlier_importer(module, execute)
            with self.log.guarding(part):
                action(module)

        earlier_importer = self.importers.get(name, lambda _, execute: execute())
        if name in sys.modules:
            with self.log.guarding(part):
                action(sys.modules[name])
        else:
            self.importers[name] = importer

    def pause_at(self, owner: Any, name: str, pause: str) -> None:
        """Makes each call of this function or method give the open step this pause."""

        def pausing(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            self.step.pauses.add(pause)
            return function(*args, **kwargs)

        patch(owner, name, pausing)

    def is_here(self) -> bool:
        """Returns whether this is the process and the thread that take the steps, as far as is known."""
        thread = self._thread
        return not self.is_forked and (
            thread is None or thread.ident == threading.get_ident() or not thread.is_alive()
        )

    def stepped_elsewhere(self) -> None:
        """Notes a step that was taken where `is_here` is false."""
        if not self.inspection and self.is_forked:
            self.log.give_up("steps", "A forked process takes steps too.")
        elif not self.inspection:
            self.log.give_up("steps", "Several threads take steps at once.")

    @property
    def wants_flops(self) -> bool:
        """Whether the FLOPs of the open step should be counted, by a source for which that takes time."""
        if self.inspection:
            return self.inspection.is_counting
        # A job that is stopped this early can't spare its third step.
        is_spared = self.steps == 1 or self.options.get("stop_after_steps", 10) >= 10
        return is_spared and self._kinds.is_due(self.steps + self._steps_at_once)

    def compiled(self, time_s: float) -> None:
        """Notes that the job has just spent this long compiling."""
        self.step.pauses.add(COMPILING)
        self._compile_s += time_s

    def ran_uncounted(self, reason: str) -> None:
        """Notes work whose FLOPs can't be counted. A script may try its model out a few times."""
        self._uncounted_calls += 1
        if self._uncounted_calls > _MOST_UNCOUNTED_CALLS:
            self.log.give_up("flops", reason)

    def updated_in_inference(self, *_: Any) -> None:
        """Notes an update of weights in `mode: inference`. Between two steps, it is in their time."""
        self._updated_at_step = self._updated_at_step or self.steps

    def drop_step(self) -> None:
        """Forgets the open step, whose work was no part of the job's training."""
        self.step = OpenStep()

    def add_untimed_step(self) -> None:
        """Counts the open step as the job's last, where its end was not seen. The device has finished it."""
        self.steps += 1
        if self.step.losses:
            self.log.write({"last_loss": str(self.step.loss())})

    def end_step(self, framework: Framework, stage: str = "", steps: int = 1) -> None:
        """Ends the open step. It may be several steps, which the job took in one call."""
        if self._thread is not threading.current_thread() and not self._takes_over():
            self.stepped_elsewhere()
            return
        step, self.step = self.step, OpenStep()
        self.steps, self._steps_at_once = self.steps + steps, steps
        step.number, step.steps, step.stage = self.steps, steps, stage
        self._has_new_step = True
        try:
            timeline = self._timeline or self._begin(framework, step)
            self._kinds.add(step)
            if self.inspection:
                self.inspection.add(step)
                return
            if "steps" not in self.log.unknown:
                timeline.add(framework, step)
            if self._updated_at_step == self.steps - steps > 0:
                self.log.write({"trains": True})
            if self._compile_s > self._logged_compile_s:
                # A job that compiles in every step must not write a line in each.
                self._logged_compile_s = 1.1 * self._compile_s
                self.log.write({"compile_s": self._compile_s})
            if self.steps >= _FACTS_AT_STEP and not self._has_facts:
                self._has_facts = True
                with self.log.guarding("settings"):
                    self.log.write(framework.facts())
            if self._rule.is_met(self.steps, framework):
                self.inspection = Inspection(self.log, self._kinds, self.steps, self._inspects)
                framework.catch_up()
                self._finish(framework, is_measured=True)
        except Exception as error:
            self.log.failed("steps", error)

    def between_steps(self, framework: Framework) -> None:
        """Advances the inspection of a measured job, and raises SystemExit when that is done."""
        if self._has_new_step:
            self._has_new_step = False
            if self.inspection:
                self.inspection.advance(framework)

    def _takes_over(self) -> bool:
        """Makes this the thread that takes the steps, and returns False if another one is that.

        Until a step has ended, `is_here` is true in every thread, so several can arrive here at once.
        """
        with self._choosing_thread:
            if self.is_here():
                self._thread = threading.current_thread()
            return self._thread is threading.current_thread()

    def _begin(self, framework: Framework, first: OpenStep) -> Timeline:
        rank, ranks = framework.rank_and_count()
        self.has_peers = ranks > 1
        self.rollouts.begin_training(first.model[0][0] if first.model else 0)
        self.log.open({"rank": rank, "ranks": ranks, "compile_s": 0})
        self._timeline = Timeline(self.log, keeps_steps="stop_within_pct" in self.options)
        self._rule = _StoppingRule(self.options, self._timeline, self.has_head_start)
        # Unlike `atexit`, this also runs at the end of a process that `multiprocessing` forked.
        Finalize(None, self._close, [framework], exitpriority=100)
        return self._timeline

    def _finish(self, framework: Framework, is_measured: bool) -> None:
        assert self._timeline
        self.log.write({"steps": self.steps, "is_measured": is_measured, "compile_s": self._compile_s})
        self._timeline.read_memory_bytes(framework)
        self._timeline.flush(patience_s=2, is_last=True)

    def _close(self, framework: Framework) -> None:
        for action in self.before_closing:
            with self.log.guarding("closing"):
                action()
        with self.log.guarding("closing"):
            if self.inspection:
                self.inspection.abandon()
            else:
                self._finish(framework, is_measured=False)

    def _after_fork(self) -> None:
        """Leaves alone the child of a process that has taken steps, such as a loader's worker.

        It must never free what it inherited: freeing a CUDA event or pinned memory there aborts it. So the
        recorder gets a reference that is never given back, and outlives even the interpreter's exit.
        """
        self._choosing_thread = threading.Lock()  # A thread that the child lacks may have held it.
        if self.steps or self.step.losses or self.step.waits:
            import ctypes

            self.is_forked = True
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


class _StoppingRule:
    """The rule for when a job has been measured. Ranks check at the same steps, and the first decides."""

    def __init__(
        self, options: Mapping[str, Any], timeline: Timeline, has_head_start: Callable[[], bool]
    ) -> None:
        self._longest_s, self._has_head_start = options.get("stop_after_s") or _LONGEST_S, has_head_start
        self._most_steps = options.get("stop_after_steps") or float("inf")
        self._within_pct, self._timeline = options.get("stop_within_pct", 0), timeline
        self._next_check = _FIRST_CHECKED_STEP if self._within_pct else float("inf")
        self._soonest_s = time.monotonic() + min(_SHORTEST_S, self._longest_s)

    def is_met(self, steps: int, framework: Framework) -> bool:
        """Returns whether the job has taken enough steps, or its mean step time is precise enough."""
        if steps >= self._most_steps:
            return True
        if steps + _STEPS_TO_ARRIVE == self._next_check:
            self._timeline.flush()  # A GPU's figures are sent now, so that the check will have them.
        if steps < self._next_check:
            return False
        self._next_check = max(steps + 10, steps * 6 // 5)
        return framework.agree(f"measured/{steps}", self._is_precise)

    def _is_precise(self) -> bool:
        if time.monotonic() < self._soonest_s:  # A check takes milliseconds, which a step's time includes.
            return False
        self._timeline.flush(patience_s=0.002)
        steady = steady_state(self._timeline.written).steps
        timed_s = sum(step.time_s * step.steps for step in steady)
        is_precise = timed_s >= _SHORTEST_S and error_pct(steady) <= self._within_pct
        return timed_s >= self._longest_s or (is_precise and not self._has_head_start())


class Inspection:
    """The phase after the last measured step: a profile, any missing counts of FLOPs, and the exit."""

    def __init__(self, log: Log, kinds: StepKinds, measured_steps: int, profiles: bool) -> None:
        self.is_counting = False
        self.steps = 0
        """The steps taken since the last measured one."""
        self._log, self._kinds, self._measured_steps = log, kinds, measured_steps
        self._profiled_steps = _PROFILED_STEPS if profiles else 0
        self._stop_profile: Any = None
        self._profile_began: tuple[int, float] | None = None
        self._pauses: set[str] = set()
        self._tries_to_leave = self._elements = 0
        self._exits: list[SystemExit] = []

    def add(self, step: OpenStep) -> None:
        """Counts a step, and notes what tells whether a profile of it is like the steady steps."""
        self.steps += 1
        if self._stop_profile:
            self._pauses |= step.pauses
            self._elements += step.elements

    def advance(self, framework: Framework) -> None:
        """Does what is due between two steps. Raises SystemExit once nothing is left to inspect."""
        if self._exits:
            return self._exit_again()
        with self._log.guarding("profile"):
            self._profile(framework)
        if self.steps < self._profiled_steps:
            return None
        self.is_counting = False
        if self.steps < self._profiled_steps + MOST_COUNTS and not self._tries_to_leave:
            with self._log.guarding("stopping"):
                self.is_counting = framework.agree(
                    f"count/{self.steps}", lambda: self._kinds.need_counts(self._measured_steps)
                )
        return None if self.is_counting else self._exit(framework)

    def abandon(self) -> None:
        """Stops the profiler, if it is running, and writes no trace."""
        stop, self._stop_profile = self._stop_profile, None
        if stop:
            stop(False)

    def _profile(self, framework: Framework) -> None:
        if self._profile_began is None:
            self._profile_began = self.steps, time.monotonic()
            if framework.rank_and_count()[0] == 0 and self.steps < self._profiled_steps:
                self._stop_profile = framework.start_profile(self._log.folder / _TRACE_FILE)
        elif self._stop_profile:
            first_step, began_s = self._profile_began
            if self.steps >= self._profiled_steps or time.monotonic() - began_s > _LONGEST_PROFILE_S:
                stop, self._stop_profile = self._stop_profile, None
                stop(True)
                steps = self.steps - first_step
                profiled = {
                    "profiled_pauses": sorted(self._pauses),
                    "profiled_elements": self._elements / steps,
                }
                self._log.write({"profiled_steps": steps, **profiled})

    def _exit(self, framework: Framework) -> None:
        """Exits as `sys.exit` would, so that the job's `finally` blocks run and its loaders' workers end."""
        self._tries_to_leave += 1
        with self._log.guarding("stopping"):
            if framework.leave_together() is False and self._tries_to_leave < _MOST_TRIES_TO_LEAVE:
                return
        self._log.write({"is_inspected": True})
        threading.Thread(target=self._end_leftovers, args=[threading.current_thread()], daemon=True).start()
        self._exits.append(SystemExit(0))
        raise self._exits[-1]

    def _exit_again(self) -> None:
        """Stops a job that caught the exit and trains on. Steps within its `finally` blocks are let be."""
        error = sys.exc_info()[1]
        while error and error not in self._exits:
            error = error.__context__
        if error:
            return
        if len(self._exits) >= _MOST_EXITS:
            self._force_exit(f"It caught {_MOST_EXITS} exits, and trained on.")
        self._exits.append(SystemExit(0))
        raise self._exits[-1]

    def _end_leftovers(self, training: threading.Thread) -> None:
        """Ends a process that other threads keep alive, which the code after its loop would have stopped.

        The training thread has as long as it likes. The others have as long as they keep writing.
        """
        training.join()
        written, idle_s = None, 0
        for _ in range(_LONGEST_EXIT_S):
            time.sleep(1)
            before, written = written, _bytes_written()
            idle_s = idle_s + 1 if written == before else 0
            if idle_s >= _IDLE_S:
                reason = f"Its script had ended, and what kept it alive wrote nothing for {_IDLE_S} s."
                self._force_exit(reason)
        self._force_exit(f"Its script had ended, and it was still running {_LONGEST_EXIT_S} s later.")

    def _force_exit(self, reason: str) -> None:
        self._log.write({"forced_exit": reason})
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(0)


def _bytes_written() -> list[str]:
    """Returns the process's line `wchar` from /proc, which some sandboxes lack."""
    counters = Path("/proc/self/io")
    lines = counters.read_text().splitlines() if counters.exists() else []
    return [line for line in lines if "wchar" in line]
