"""A pool's allocations, and the interface of the scheduler that grants them."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Protocol, Self

from filelock import FileLock
from pydantic import BaseModel

from benchfleet.atomic import write_atomically
from benchfleet.backends.base import HostUnavailable, Interrupted, Interruption, JobFailure
from benchfleet.backends.remote.backend import Channel
from benchfleet.schema.measurement import Finding
from benchfleet.settings import Settings
from benchfleet.suite.base import digest
from benchfleet.suite.fleet import Host
from benchfleet.trial.spec import NodeRequest, TrialSpec

log = logging.getLogger(__name__)
_QUEUE_POLL_S = 10
# An idle cluster grants a request at once, and then each second of polling would be dead time.
_QUICK_POLL_S, _QUICK_FOR_S = 1, 20
_PREPARATION_S = 120
QUEUE_LOG_PREFIX = "Waiting in the queue"
"""How a step's log begins each line that has the scheduler's reason."""


def short_key(value: Any) -> str:
    """Returns a digest that is short enough for a job's name or a pod's label."""
    return digest(value, 10)


@dataclass(frozen=True)
class Claim:
    """What an allocation is for. It is written on the allocation, so any of Airflow's workers can find it."""

    host: str
    lane: str
    order: str
    campaign: str
    trial: str
    """Each of these five is a `short_key`. The last two change as one trial follows another."""
    node_count: int
    """How many of the allocation's nodes the trial uses."""
    queue_timeout_at: int
    """In Unix seconds."""

    def __str__(self) -> str:
        return ".".join(map(str, ("benchfleet", *astuple(self))))

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Returns the claim that `str` wrote, or None for any other text."""
        match text.split("."):
            case ["benchfleet", host, lane, order, campaign, trial, count, at] if (count + at).isdecimal():
                return cls(host, lane, order, campaign, trial, int(count), int(at))
        return None


@dataclass(frozen=True)
class Machine:
    """One node of an allocation."""

    node: str
    address: str
    """Where the allocation's other nodes reach it."""
    handle: str
    """What its scheduler's channel needs, and the name of its holder."""
    image_id: str | None = None


@dataclass(frozen=True)
class Allocation:
    """The nodes that were asked of a scheduler: one job in Slurm, or one set of pods in Kubernetes."""

    id: str
    claim: Claim
    state: Literal["waiting", "running", "ended"]
    submitted_at: float
    """In Unix seconds."""
    reason: str = ""
    """Why it waits, or has ended, in its scheduler's words."""
    cause: Interruption | JobFailure | None = None
    """What ended it. None where it could not be granted, so that asking again would not help."""
    machines: list[Machine] = field(default_factory=list)
    """By rank."""
    limit_s: float | None = None
    ends_at: float | None = None

    @property
    def machines_in_use(self) -> list[Machine]:
        """The nodes that the claim's trial runs on, by rank."""
        return self.machines[: self.claim.node_count]


class Scheduler(Protocol):
    """What a pool needs of a scheduler. Each call raises HostUnavailable with the scheduler's own reason."""

    identity: str
    """The same for pools whose `allocations` are the same."""

    def allocations(self) -> list[Allocation]:
        """Returns this user's allocations that have a claim, ended ones too, from one request."""

    def order(self, request: NodeRequest, spec: TrialSpec | None) -> Any:
        """Returns all that `submit` needs, as JSON. Trials with equal orders can share an allocation."""

    def submit(self, order: Any, claim: Claim, spec: TrialSpec | None) -> None:
        """Asks for nodes that each run `holder`."""

    def reclaim(self, allocation: Allocation, claim: Claim) -> None:
        """Writes another trial's claim on an allocation."""

    def release(self, allocation: Allocation) -> None:
        """Gives an allocation back. That is safe for one that has ended."""

    def channel(self, allocation: Allocation, machine: Machine) -> Channel:
        """Returns the channel to one of an allocation's nodes."""

    def nodes(self) -> list[str]:
        """Returns the nodes in service that this pool's requests can get."""

    def findings(self, allocation: Allocation, since: datetime) -> list[Finding]:
        """Returns what only the scheduler knows to be wrong with a trial that has just ended there."""


class _Listing(BaseModel):
    """A scheduler's last answer. It is kept in a file, so that one question serves all tasks here."""

    asked_at: float
    allocations: list[Allocation]


class Allocations:
    """One pool's allocations: one for each lane, kept from trial to trial, and given back in time."""

    def __init__(self, settings: Settings, name: str, entry: Host, scheduler: Scheduler) -> None:
        self._name, self._entry, self._scheduler = name, entry, scheduler
        self._file = settings.home / "pools" / f"{short_key(scheduler.identity)}.json"
        self._file.parent.mkdir(parents=True, exist_ok=True)

    def listed(self, max_age_s: float = 0) -> list[Allocation]:
        """Returns the pool's allocations, the oldest first, from an answer no older than `max_age_s`."""
        return [it for it in self._listing(max_age_s).allocations if it.claim.host == short_key(self._name)]

    def of_trial(self, trial_id: str, max_age_s: float) -> Allocation | None:
        """Returns a trial's allocation. An old answer serves only for a live one, as another may follow."""
        claimed: list[Allocation] = []
        for age_s in dict.fromkeys((max_age_s, 0)):
            claimed = [it for it in self.listed(age_s) if it.claim.trial == short_key(trial_id)]
            if live := next((it for it in claimed if it.state != "ended"), None):
                return live
        return claimed[-1] if claimed else None

    def acquire(self, trial_id: str, spec: TrialSpec | None, patience_s: float) -> Allocation:
        """Returns the lane's allocation if that still suits, or else a new one, which may have to wait."""
        order = self._scheduler.order(spec.request if spec else NodeRequest(), spec)
        lane, campaign_id = (spec.lane or trial_id, spec.campaign_id) if spec else (trial_id, trial_id)
        claim = Claim(
            host=short_key(self._name),
            lane=short_key(lane),
            order=short_key(order),
            campaign=short_key(campaign_id),
            trial=short_key(trial_id),
            node_count=spec.case.settings.nodes if spec else 1,
            queue_timeout_at=round(time.time() + patience_s),
        )
        # Two tasks on this machine must not ask for the same allocation.
        with FileLock(self._file.with_suffix(f".{claim.lane[:2]}.lock")):
            kept = None
            for allocation in (it for it in self.listed() if it.claim.lane == claim.lane):
                is_own = allocation.claim.trial == claim.trial
                if not kept and allocation.state != "ended" and (is_own or _suits(allocation, claim, spec)):
                    kept = allocation
                else:
                    self._scheduler.release(allocation)
            if kept and kept.claim.trial == claim.trial:
                return kept
            if kept:
                self._scheduler.reclaim(kept, claim)
                return replace(kept, claim=claim)
            log.info("Asking the scheduler of %s for nodes", self._name)
            self._scheduler.submit(order, claim, spec)
            return Allocation("", claim, "waiting", time.time())

    def granted(
        self, trial_id: str, tell: Callable[[str], object], stop: Callable[[], bool]
    ) -> Allocation | None:
        """Waits in the queue, telling why, and returns the trial's allocation. None if `stop` ends that."""
        poll_s, logged_reason = _QUEUE_POLL_S, None
        while (allocation := self.of_trial(trial_id, poll_s)) and allocation.state == "waiting":
            is_new = time.time() - allocation.submitted_at < _QUICK_FOR_S
            poll_s = _QUICK_POLL_S if is_new else _QUEUE_POLL_S
            if allocation.reason != logged_reason:
                logged_reason = allocation.reason
                tell(f"{QUEUE_LOG_PREFIX} of {self._name} as {allocation.id}: {logged_reason}\n")
            if time.time() > allocation.claim.queue_timeout_at:
                if (now := self.of_trial(trial_id, 0)) and now.state != "waiting":
                    continue
                self._scheduler.release(allocation)
                raise HostUnavailable(
                    f"{self._name} gave no nodes within queue_timeout_s, or the time left to the campaign. "
                    f"Its scheduler said: {allocation.reason}"
                )
            until_s = time.monotonic() + min(poll_s, allocation.claim.queue_timeout_at - time.time() + 0.1)
            while time.monotonic() < until_s:
                if stop():
                    return None
                time.sleep(0.1)
        return self.unless_ended(allocation)

    def unless_ended(self, allocation: Allocation | None) -> Allocation:
        """Returns the allocation, or raises what has become of it if it has ended or gone."""
        if allocation is None:
            raise Interrupted(
                "allocation_ended", f"The scheduler of {self._name} no longer has the trial's nodes."
            )
        if allocation.state == "ended":
            message = f"{self._name}: {allocation.reason}"
            raise Interrupted(allocation.cause, message) if allocation.cause else HostUnavailable(message)
        return allocation

    def give_back(self, campaign_id: str | None = None, lane: str | None = None) -> None:
        """Releases a campaign's or a lane's allocations, or all. One that another has taken over stays."""
        for allocation in self.listed():
            is_of_campaign = campaign_id is None or allocation.claim.campaign == short_key(campaign_id)
            if is_of_campaign and (lane is None or allocation.claim.lane == short_key(lane)):
                self._scheduler.release(allocation)

    def _listing(self, max_age_s: float) -> _Listing:
        oldest_at = time.time() - max_age_s
        with FileLock(self._file.with_suffix(".lock")):
            with suppress(FileNotFoundError, ValueError):
                listing = _Listing.model_validate_json(self._file.read_bytes())
                if oldest_at <= listing.asked_at <= time.time():
                    return listing
            listing = _Listing(asked_at=time.time(), allocations=self._scheduler.allocations())
            listing.allocations.sort(key=lambda it: (it.submitted_at, len(it.id), it.id))
            write_atomically(self._file, listing.model_dump_json().encode())
            return listing


def _suits(allocation: Allocation, claim: Claim, spec: TrialSpec | None) -> bool:
    """Returns whether an allocation has the same order, and enough time left for the trial."""
    if allocation.claim.order != claim.order:
        return False
    if allocation.limit_s is None or allocation.ends_at is None:
        return True
    longest_s = ((spec and spec.case.settings.timeout_s) or 0) + _PREPARATION_S
    needed_s = max(allocation.limit_s / 2, longest_s if longest_s < allocation.limit_s else 0)
    return allocation.ends_at - time.time() >= needed_s


def reasons_for_waiting(home: Path, campaign_id: str) -> set[str]:
    """Returns why a campaign's allocations wait, as this machine last heard. No scheduler is asked."""
    reasons = set()
    for file in home.glob("pools/*.json"):
        with suppress(OSError, ValueError):
            for allocation in _Listing.model_validate_json(file.read_bytes()).allocations:
                if allocation.state == "waiting" and allocation.claim.campaign == short_key(campaign_id):
                    reasons.add(allocation.reason)
    return reasons
