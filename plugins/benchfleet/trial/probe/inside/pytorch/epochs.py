"""How long a DataLoader's workers take to start an epoch, and how many steps an epoch has.

Rates leave the starts out, and a job is often stopped within its first epoch. A whole run pays for each.
"""

from __future__ import annotations

import time
from contextlib import suppress
from statistics import median_low
from typing import Any

from torch.utils.data import DataLoader

from .hooks import Handling
from .models import Job

_MOST_EPOCHS = 5
_STEPS_TO_ESTIMATE = 10  # A script may fetch a batch ahead, so a few steps don't show how many each takes.


class EpochTimer:
    """Logs the usual start of the first few epochs: ending the old workers, and waiting for the new ones."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ending_s = self._making_s = self._first_start_s = 0.0
        self._began_step = self._dataset_id = 0
        self._starts_s: list[float] = []
        job.hook(self._iterates, "epochs").patch(DataLoader, "__iter__")

    def _iterates(self, loader: Any) -> Handling:
        began_s = time.monotonic()
        yield
        self._making_s = 0.0 if loader.persistent_workers else time.monotonic() - began_s

    def note_fetch(self, batches: Any, number: int, took_s: float) -> None:
        """Notes that a training loader was asked for a batch, after it had given `number` in this epoch."""
        if not self._job.recorder.steps:
            self._dataset_id = id(
                batches._dataset
            )  # The last one that is read before the first step feeds it.
        if id(batches._dataset) != self._dataset_id or not batches._num_workers:
            return
        steps = self._job.recorder.steps - self._began_step
        if batches._num_yielded == number:  # It had none left.
            self._ending_s = took_s
        elif number == 0:
            start_s = self._ending_s + self._making_s + took_s
            self._began_step += steps
            if not steps:
                self._first_start_s = start_s
            elif len(self._starts_s) < _MOST_EPOCHS:
                self._starts_s.append(start_s)
                if self._ending_s or len(self._starts_s) > 1:  # A script may only have looked at one batch.
                    self._log(median_low(self._starts_s), steps)
        elif steps >= _STEPS_TO_ESTIMATE and self._first_start_s:
            with suppress(TypeError, NotImplementedError):  # Its epoch may have no end.
                self._log(self._first_start_s, len(batches) * steps / number)

    def _log(self, start_s: float, steps: float) -> None:
        self._first_start_s = 0.0
        self._job.log.write({"epoch": {"start_s": start_s, "steps": steps}})
