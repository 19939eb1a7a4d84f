"""Taking one trial through its steps on any backend, and bringing its folder into the store."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar, cast

from benchfleet.backends.base import (
    INTERRUPTIONS,
    JOB_FAILURES,
    Backend,
    HostUnavailable,
    HostUnreachable,
    Interrupted,
    StepLog,
)
from benchfleet.errors import BadInput, BenchfleetError
from benchfleet.schema.measurement import Finding, Measurement, Status
from benchfleet.schema.raw_format import (
    MEASUREMENT_FILE,
    NODES_FOLDER,
    RECORD_FILE,
    DamagedFile,
    PartOfTrial,
    decode,
    decode_as,
    node_folder,
)
from benchfleet.schema.record import Record
from benchfleet.store.raw import SealedRows, Store, StoreUnavailable, seal_spools, trial_key
from benchfleet.trial.figures.job_report import read_job_report
from benchfleet.trial.figures.nodes import NodeFigures, combine_nodes
from benchfleet.trial.host.state import attachments
from benchfleet.trial.mailbox import Step, StepResult
from benchfleet.trial.spec import TrialSpec

log = logging.getLogger(__name__)
Answer = TypeVar("Answer")
_RECONNECT_EVERY_S = 2


def retry_while_unreachable(
    call: Callable[[], Answer], patience_s: float, stop: Callable[[], bool] = lambda: False
) -> Answer:
    """Returns the call's answer, trying again until the host has been out of reach for `patience_s`."""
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
    """Airflow's side of one trial, which outlasts lost connections and restarted hosts."""

    open_backend: Callable[[], Backend]
    """It can fail as any call to the host can, such as for a Connection that is missing."""
    store: Store
    spec: TrialSpec

    @cached_property
    def backend(self) -> Backend:
        """The host's backend, which is opened when it is first needed."""
        return self.open_backend()

    def start(self, step: Step, patience_s: float | None = None) -> None:
        """Starts a step, trying for `patience_s`, or else for the host's `down_after_s`."""
        patience_s = patience_s or self.spec.entry.down_after_s
        retry_while_unreachable(lambda: self.backend.start(self.spec, step), patience_s)

    def wait(
        self, step: Step, step_log: StepLog, stop: Callable[[], bool] = lambda: False
    ) -> StepResult | None:
        """Returns a step's result, or None if `stop` ended the wait. A lost step is started again."""
        for _ in range(4):  # One is for a pool's queue, after which the step has yet to be started.
            result = self._retrying(lambda: self.backend.follow(self.spec.id, step, step_log, stop), stop)
            if result is None or not result.is_lost:
                return result
            self.start(step)
        raise HostUnavailable(
            f"{self.spec.host}: the trial's process keeps dying. Check that its disk has room, and read "
            f"host/desks/{self.spec.id}/keeper.log in benchfleet's home there."
        )

    def cancel(self, reason: str) -> None:
        """Tells the host to stop the trial and put itself back."""
        self._retrying(lambda: self.backend.cancel(self.spec.id, reason))

    def stored(self) -> Measurement | None:
        """Returns the trial's measurement in the store, or None if none can be read there."""
        with suppress(FileNotFoundError, StoreUnavailable, DamagedFile):
            return self.store.read_measurement(self.spec.campaign_id, self.spec.id)
        return None

    def measurement(self, result: StepResult) -> Measurement | None:
        """Returns the trial's measurement, after collecting its folder if the host still has it."""
        if self.spec.id in result.uncollected:
            with suppress(FileNotFoundError):  # Another task was quicker.
                return self._retrying(lambda: _collect(self.backend, self.store, self.spec.id))[0]
        return self.stored()

    def collect_earlier(self, result: StepResult) -> None:
        """Collects the folders that stayed on the host while the store, or Airflow, was away."""
        with suppress(BenchfleetError):  # The next trial tries again.
            earlier = [
                trial_id
                for trial_id, campaign_id in result.uncollected.items()
                # Someone else's benchfleet, with a store of its own, may log in to the same account.
                if trial_id != self.spec.id
                and (not self.spec.entry.is_remote or self.store.children(f"campaigns/{campaign_id}"))
            ]
            if count := len(earlier) - len(collect_all(self.backend, self.store, earlier)):
                log.info(
                    "Collected %d earlier trials. Those of ended campaigns need `benchfleet rebuild`.", count
                )

    def record_no_measurement(self, error: BenchfleetError) -> Measurement:
        """Stores and returns a stand-in for a measurement that the host didn't give. Resuming tries again."""
        status: Status = "failed" if isinstance(error, BadInput) else "cancelled"
        if isinstance(error, Interrupted) and error.code in JOB_FAILURES:
            status = cast(Status, error.code)
        measurement = self.spec.unmeasured(status, str(error))
        measurement.explain_nulls("The host gave no measurement.")
        if isinstance(error, HostUnavailable) and status == "cancelled":
            remedy = f"Run `benchfleet doctor --host {self.spec.host}`, then resume the campaign."
            if isinstance(error, Interrupted):
                remedy = "Resume the campaign, raise the pool's `reruns`, or ask for nodes that last longer."
            finding = Finding(code=error.code, verdict="rejected", evidence=str(error), remedy=remedy)
            measurement.findings.append(finding)
        # A store that can't be read may hold the real measurement. XCom then carries this one's summary.
        with suppress(StoreUnavailable, DamagedFile):
            with suppress(FileNotFoundError):
                earlier = self.store.read_measurement(self.spec.campaign_id, self.spec.id)
                if earlier.status != "cancelled":
                    return earlier
            self.store.write_measurement(measurement)
        return measurement

    def _retrying(self, call: Callable[[], Answer], stop: Callable[[], bool] = lambda: False) -> Answer:
        return retry_while_unreachable(call, self.spec.entry.down_after_s, stop)


def _collect(
    backend: Backend, store: Store, trial_id: str, was_left: bool = False
) -> tuple[Measurement, bool]:
    """Returns a trial's measurement, and whether the store took its folder. If not, the host keeps that."""
    with tempfile.TemporaryDirectory(prefix="benchfleet-") as name:
        backend.fetch(trial_id, folder := Path(name))
        measurement = seal_folder(folder)
        key = trial_key(measurement.campaign_id, trial_id)
        measurement.raw_uri = store.uri(key)
        try:
            if stored := _preferable_in_store(store, measurement, was_left):
                measurement = stored
            else:
                for file in measurement.files:
                    store.upload(folder / file, f"{key}/{file}")
                store.write_measurement(measurement)  # Last, so that its presence vouches for the rest.
        except StoreUnavailable as error:
            log.warning("The raw files of %s stay on its host until a later trial: %s", trial_id, error)
            return measurement, False
    backend.discard(trial_id)
    return measurement, True


def collect_all(backend: Backend, store: Store, trial_ids: Iterable[str]) -> list[str]:
    """Collects trials' folders, and returns those left on the host. A damaged one holds up no other."""
    left = list(trial_ids)
    for trial_id in list(left):
        try:
            if not _collect(backend, store, trial_id, was_left=True)[1]:
                break
            left.remove(trial_id)
        except (DamagedFile, FileNotFoundError) as error:
            log.warning("%s was not collected: %s", trial_id, error)
    return left


def seal_folder(folder: Path) -> Measurement:
    """Turns a folder's samples into Parquet, and returns its measurement, with its nodes' combined."""
    ranks = range(1 + len(list(folder.glob(f"{NODES_FOLDER}/*"))))
    parts = [_sealed_part(folder / node_folder(rank), len(ranks) > 1) for rank in ranks]
    if not (measurements := [part.measured for part in parts if part]):
        raise FileNotFoundError(f"{folder.name}/{MEASUREMENT_FILE}")
    measurement = measurements[0]
    if measurement.node_rank is not None:
        if measurement.node_count != len(parts):
            raise PartOfTrial(
                f"{measurement.trial_id} ran on {measurement.nodes}, and this is one node's part"
            )
        measurement = combine_nodes(parts)
    measurement.files = attachments(folder)
    return measurement


def _sealed_part(folder: Path, has_peers: bool) -> NodeFigures | None:
    if not (path := folder / MEASUREMENT_FILE).exists():
        return None
    measurement, record = decode(path.read_bytes(), f"{folder.name}/{MEASUREMENT_FILE}"), None
    with suppress(FileNotFoundError, DamagedFile):  # The job's process died before it had a record.
        record = decode_as(Record, (folder / RECORD_FILE).read_bytes(), RECORD_FILE)
    seal_spools(folder, record.started_s if record else None)
    if not has_peers or record is None or measurement.duration_s is None:
        return NodeFigures(measurement)
    return NodeFigures(measurement, (record, SealedRows(folder)), read_job_report(folder.joinpath, record))


def _preferable_in_store(store: Store, fetched: Measurement, was_left: bool) -> Measurement | None:
    """Returns the stored measurement if what was fetched must not replace it.

    Parts can stay behind on nodes that were out of reach, or that a trial had before it was run again.
    """
    with suppress(FileNotFoundError, DamagedFile):
        if fetched.node_results:
            stored = store.read_measurement(fetched.campaign_id, fetched.trial_id)
            is_incomplete = fetched.status == "cancelled" and any(
                n.status is None for n in fetched.node_results
            )
            was_interrupted = any(finding.code in INTERRUPTIONS for finding in stored.findings)
            is_interrupted_run = was_left and was_interrupted and fetched.status != "succeeded"
            if stored.status != "cancelled" or (is_incomplete and stored.node_results) or is_interrupted_run:
                return stored
    return None
