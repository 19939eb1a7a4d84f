"""Taking one trial through its steps on any backend, through lost connections and restarted hosts."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from benchfleet.backends.base import Backend, HostUnavailable, HostUnreachable, Interrupted, StepLog
from benchfleet.backends.collect import collect, collect_all
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.schema.finding import Finding
from benchfleet.schema.measurement import Measurement
from benchfleet.schema.raw_format import DamagedFile
from benchfleet.store.raw import Store, StoreUnavailable
from benchfleet.trial.desk import Step, StepResult
from benchfleet.trial.spec import TrialSpec

log = logging.getLogger(__name__)
Answer = TypeVar("Answer")
_RECONNECT_EVERY_S = 2


def retry_while_unreachable(
    call: Callable[[], Answer], patience_s: float, stop: Callable[[], bool] = lambda: False
) -> Answer:
    """Makes the call again until the host has been out of reach for this long."""
    lost_since_s = None
    while True:
        try:
            return call()
        except HostUnreachable as error:
            if lost_since_s is None or error.was_following:
                lost_since_s = time.monotonic()
                log.warning("Trying again for %g s: %s", patience_s, error)
            if stop() or time.monotonic() - lost_since_s >= patience_s:
                raise
            time.sleep(_RECONNECT_EVERY_S)


@dataclass
class TrialDriver:
    open_backend: Callable[[], Backend]
    """It can fail as any call to the host can, such as for a Connection that is missing."""
    store: Store
    spec: TrialSpec

    @cached_property
    def backend(self) -> Backend:
        return self.open_backend()

    def start(self, step: Step, patience_s: float | None = None) -> None:
        retry_while_unreachable(
            lambda: self.backend.start(self.spec, step), patience_s or self.spec.entry.down_after_s
        )

    def wait(
        self, step: Step, step_log: StepLog, stop: Callable[[], bool] = lambda: False
    ) -> StepResult | None:
        """None if `stop` said to give up waiting."""
        for _ in range(4):  # One is for a pool's queue, after which the step has yet to be started.
            ending = self._patiently(lambda: self.backend.follow(self.spec.id, step, step_log, stop), stop)
            if ending is None or not ending.is_lost:
                return ending
            self.start(step)
        raise HostUnavailable(
            f"{self.spec.host}: the trial's process keeps dying. Check that its disk has room, and read "
            f"host/desks/{self.spec.id}/keeper.log in benchfleet's home there."
        )

    def cancel(self, reason: str) -> None:
        self._patiently(lambda: self.backend.cancel(self.spec.id, reason))

    def stored(self) -> Measurement | None:
        with suppress(FileNotFoundError, StoreUnavailable, DamagedFile):
            return self.store.read_measurement(self.spec.campaign_id, self.spec.id)
        return None

    def measurement(self, ending: StepResult) -> Measurement | None:
        """The trial's own, collected if the host still has it."""
        if self.spec.id in ending.uncollected:
            with suppress(FileNotFoundError):  # Another task was quicker.
                return self._patiently(lambda: collect(self.backend, self.store, self.spec.id))[0]
        return self.stored()

    def collect_earlier(self, ending: StepResult) -> None:
        """The folders that stayed on the host while the store, or Airflow, was away."""
        with suppress(BenchfleetError):  # The next trial tries again.
            earlier = [
                trial_id
                for trial_id, campaign_id in ending.uncollected.items()
                # Someone else's benchfleet, with a store of its own, may log in to the same account.
                if trial_id != self.spec.id
                and (not self.spec.entry.is_remote or self.store.children(f"campaigns/{campaign_id}"))
            ]
            if count := len(earlier) - len(collect_all(self.backend, self.store, earlier)):
                log.info(
                    "Collected %d earlier trials. Those of ended campaigns need `benchfleet rebuild`.",
                    count,
                )

    def record_no_measurement(self, error: BenchfleetError) -> Measurement:
        """What stands for a trial whose host gave no measurement. Resuming the campaign tries it again."""
        measurement = self.spec.unmeasured(
            "failed" if isinstance(error, BadInput) else "cancelled", str(error)
        )
        measurement.explain_nulls("The host gave no measurement.")
        if isinstance(error, HostUnavailable):
            remedy = f"Run `benchfleet doctor --host {self.spec.host}`, then resume the campaign."
            if isinstance(error, Interrupted):
                remedy = "Resume the campaign, raise the pool's `reruns`, or ask for nodes that last longer."
            finding = Finding(code=error.code, verdict="rejected", evidence=str(error), remedy=remedy)
            measurement.findings.append(finding)
        # A store that can't be read may hold the real measurement. XCom then carries this one's summary.
        with suppress(StoreUnavailable, DamagedFile):
            with suppress(FileNotFoundError):
                if (
                    earlier := self.store.read_measurement(self.spec.campaign_id, self.spec.id)
                ).status != "cancelled":
                    return earlier
            self.store.write_measurement(measurement)
        return measurement

    def _patiently(self, call: Callable[[], Answer], stop: Callable[[], bool] = lambda: False) -> Answer:
        return retry_while_unreachable(call, self.spec.entry.down_after_s, stop)
