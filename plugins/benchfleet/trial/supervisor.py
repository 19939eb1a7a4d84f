"""A trial's supervisor: a process on its host that forks each step that is asked for.

When a step dies, the trial is cancelled or no next step comes, the supervisor puts the host back by itself.
It holds the trial's secrets in memory, so that they are never written down.
"""

from __future__ import annotations

import json
import logging
import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from benchfleet.settings import Settings
from benchfleet.trial import steps
from benchfleet.trial.launch.process import Orphans, end_families
from benchfleet.trial.mailbox import Step, StepMailbox, StepResult, poll_interval_s
from benchfleet.trial.node import Node
from benchfleet.trial.spec import Confidential, TrialSpec

_STOP_POLL_S = 0.5
_PREPARATION_GRACE_S = 5
_TERMINATED = "The trial's process was told to stop, as when its host shuts down."


class TrialSupervisor:
    """The parent process of one trial's steps."""

    def __init__(self, settings: Settings, mailbox: StepMailbox, confidential: Confidential) -> None:
        self._settings, self._mailbox, self._confidential = settings, mailbox, confidential
        self._is_terminated = False

    def run(self) -> None:
        """Runs the steps that arrive in the mailbox, until the host has been put back."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_terminated", True))
        step = self._mailbox.next_step()
        assert step is not None
        spec = self._spec(step)
        spec.unmeasured("cancelled", None)  # Builds pydantic's validators once for all the steps.
        if self._mailbox.has_begun(step):
            self._repair(step, spec)
        else:
            if step != "restore" and self._node().is_leased_to(spec.id):
                # An earlier supervisor died, perhaps in a reboot, so its preparation may no longer hold.
                self._fork(step, lambda node: steps.restore(node, spec.id))
            self._run_step(step, spec)
        while step != "restore":
            step = self._wait_for_step(spec) or "restore"
            spec = self._spec(step) if self._mailbox.file(step, "asked").exists() else spec
            self._run_step(step, spec)

    def _wait_for_step(self, spec: TrialSpec) -> Step | None:
        """Returns the next step that is asked for, or None when the trial is over or has been given up."""
        idle_since_s, patience_s = time.monotonic(), spec.entry.restore_after_s
        if not self._node().is_leased_to(spec.id):
            return None
        while not self._stop_reason() and (idle_s := time.monotonic() - idle_since_s) < patience_s:
            if step := self._mailbox.next_step():
                return step
            time.sleep(poll_interval_s(idle_s / 10))
        return None

    def _run_step(self, step: Step, spec: TrialSpec) -> None:
        # If the step is killed, its job's daemons come here.
        orphans = Orphans() if step == "measure" else None
        self._fork(step, lambda node: self._mailbox.put_result(step, steps.run(step, node, spec)))
        if orphans:
            end_families(orphans.processes)
            orphans.close()
        if self._mailbox.result(step) is None:
            self._repair(step, spec)

    def _repair(self, step: Step, spec: TrialSpec) -> None:
        reason, put_result = self._stop_reason(), partial(self._mailbox.put_result, step)
        self._fork(step, lambda node: put_result(steps.repair(node, spec, reason)), may_stop=False)
        if self._mailbox.result(step) is None:
            put_result(StepResult(ends_trial=True, problems=["The host was not put back: see the log."]))

    def _fork(self, step: Step, work: Callable[[Node], object], may_stop: bool = True) -> None:
        """Runs `work` in a child process, and returns when that has ended in any way."""
        exit_seen, held_by_step = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                self._work_in_child(step, work)
            finally:
                os._exit(0)
        os.close(held_by_step)
        stopped_s = None
        while not select.select([exit_seen], [], [], _STOP_POLL_S)[0]:
            if stopped_s is None and may_stop and step != "restore" and self._stop_reason():
                stopped_s = time.monotonic()
                os.kill(pid, signal.SIGTERM)
            # A download or a build doesn't notice the signal. A measuring step has `after` commands to run.
            elif stopped_s and step != "measure" and time.monotonic() - stopped_s > _PREPARATION_GRACE_S:
                os.kill(pid, signal.SIGKILL)
        os.close(exit_seen)
        os.waitpid(pid, 0)

    def _work_in_child(self, step: Step, work: Callable[[Node], object]) -> None:
        node = self._node()
        signal.signal(
            signal.SIGTERM, lambda *_: setattr(node, "stop_reason", self._stop_reason() or _TERMINATED)
        )
        try:
            with self._mailbox.file(step, "log").open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stderr)
            work(node)
        except Exception:
            traceback.print_exc()

    def _node(self) -> Node:
        return Node(self._settings, env={**os.environ, **self._confidential.variables}, echo=_echo)

    def _spec(self, step: Step) -> TrialSpec:
        spec_fields = json.loads(self._mailbox.file(step, "asked").read_bytes())
        return TrialSpec.model_validate(spec_fields | {"confidential": self._confidential})

    def _stop_reason(self) -> str | None:
        return _TERMINATED if self._is_terminated else self._mailbox.stop_reason()


def _echo(text: str) -> None:
    with suppress(OSError):  # The disk may be full, and the job's output must still be read.
        os.write(1, text.encode(errors="replace"))
