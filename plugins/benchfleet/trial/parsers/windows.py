"""Logs that give one line for each window of steps."""

from __future__ import annotations

from dataclasses import replace

from benchfleet.schema.event import Event

_ONLY_WINDOW = "The job's only window of steps includes its start-up."


class StepWindows:
    """Leaves out the start-up, a ramp of the batch, and the copies of a line that other ranks print."""

    def __init__(self) -> None:
        self._step = self._earlier_step = 0
        self._ramp = _Ramp()

    def add(
        self, event: Event, includes_start_up: bool = False, batch: float = 0, batch_error: float = 0
    ) -> list[Event]:
        """Returns the events for a window, whose `event` has a step.

        `batch` is the samples or tokens of its last step, to within `batch_error`. It is 0 if not known.
        """
        step, last_step = event.step or 0, self._step
        if last_step and self._earlier_step <= step <= last_step:
            return [Event(loss=event.loss)] if step == last_step else []
        self._step, self._earlier_step = step, last_step if step > last_step else 0
        restart = f"Step {step} came after step {last_step}." if step < last_step else None
        has_grown = self._ramp.add(batch, batch_error, steps=max(step - last_step, 0) if last_step else 0)
        if not last_step or restart or includes_start_up:
            first = Event(step=step, loss=event.loss, restart=restart, caveat=_ONLY_WINDOW)
            return [replace(first, throughput=event.throughput, throughput_unit=event.throughput_unit)]
        if has_grown:  # The log's rate is the larger batch over the mean time of steps of both sizes.
            return [Event(step=step, loss=event.loss, resumes=True)]
        ends_ramp_stage, self._ramp.is_untimed = self._ramp.is_untimed, False
        return [replace(event, supersedes=ends_ramp_stage)]

    def finish(self, reached_full_batch: bool | None = None) -> list[Event]:
        """Returns the doubt about a ramp, if any. `reached_full_batch` is None if the log doesn't say."""
        ramp = self._ramp
        if reached_full_batch is False:
            return [Event(unfinished_ramp="The log ends before the batch has reached its full size.")]
        if ramp.is_untimed:
            return [Event(unfinished_ramp="The batch grew in the log's last window of steps.")]
        if reached_full_batch is None and not ramp.has_levelled_off:
            return [Event(unfinished_ramp="The batch has been growing, and its last size may not be full.")]
        return []


class _Ramp:
    """Follows the largest batch so far. A stage is the steps from one growth to the next."""

    def __init__(self) -> None:
        self.is_untimed = False
        """The batch has grown, and no whole window of its new size has come yet."""
        self._largest = 0.0
        self._stage_work = self._longest_earlier_stage_work = 0.0

    @property
    def has_levelled_off(self) -> bool:
        """Whether this stage has outlasted those before. A ramp's stages mostly train on equally much."""
        return self._stage_work >= 1.5 * self._longest_earlier_stage_work

    def add(self, batch: float, error: float, steps: int) -> bool:
        """Returns whether the batch grew in this window."""
        has_grown = 0 < self._largest < batch - error
        if has_grown:
            # The stage may have lasted through most of this window too.
            ended_work = self._stage_work + self._largest * steps
            self._longest_earlier_stage_work = max(self._longest_earlier_stage_work, ended_work)
            self._stage_work, self.is_untimed = 0.0, True
        self._largest = max(self._largest, batch + error)
        self._stage_work += batch * steps
        return has_grown
