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
from benchfleet.backends.base import HostUnavailable, Interrupted, Interruption
from benchfleet.backends.remote.backend import Channel
from benchfleet.schema.measurement import Finding
from benchfleet.settings import Settings
from benchfleet.suite.base import digest
from benchfleet.suite.fleet import Host
from benchfleet.trial.spec import NodeRequest, TrialSpec

log = logging.getLogger(__name__)
QUEUE_POLL_S = 10
# An idle cluster grants a request at once, and then each second of polling would be dead time.
_QUICK_POLL_S, _QUICK_FOR_S = 1, 20
_PREPARATION_S = 120
QUEUE_LOG_PREFIX = "Waiting in the queue"
"""How a step's log begins each line that has the scheduler's reason."""


def key(value: Any) -> str:
    return digest(value, 10)


@dataclass(frozen=True)
class Claim:
    """What an allocation is for. It is written on the allocation, so any of Airflow's workers can find it."""

    host: str
    lane: str
    order: str
    campaign: str
    trial: str
    """Each of these five is a `key`. The last two change as one trial follows another."""
    node_count: int
    """How many of the allocation's nodes the trial uses."""
    queue_timeout_at: int
    """In Unix seconds."""

    def __str__(self) -> str:
        return ".".join(map(str, ("benchfleet", *astuple(self))))

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match text.split("."):
            case ["benchfleet", host, lane, order, campaign, trial, count, at] if (count + at).isdecimal():
                return cls(host, lane, order, campaign, trial, int(count), int(at))
        return None


@dataclass(frozen=True)
class Machine:
    node: str
    address: str
    """Where the allocation's other nodes reach it."""
    handle: str
    """What its scheduler's channel needs, and the name of its holder."""
    image_id: str | None = None


@dataclass(frozen=True)
class Allocation:
    id: str
    claim: Claim
    state: Literal["waiting", "running", "ended"]
    submitted_at: float
    """In Unix seconds."""
    reason: str = ""
    """Why it waits, or has ended, in its scheduler's words."""
    cause: Interruption | None = None
    """Of its end. None where it could not be granted, so that asking again would not help."""
    machines: list[Machine] = field(default_factory=list)
    """By rank."""
    limit_s: float | None = None
    ends_at: float | None = None


class Scheduler(Protocol):
    """Each call raises HostUnavailable with the scheduler's own reason."""

    identity: str
    """The same for pools whose `allocations` are the same."""

    def allocations(self) -> list[Allocation]:
        """All of this user's that have a claim, in one request. Ended ones too, while they are remembered."""

    def order(self, request: NodeRequest, spec: TrialSpec | None) -> Any:
        """Everything that `submit` needs, as JSON. Trials with equal orders can share an allocation."""

    def submit(self, order: Any, claim: Claim, spec: TrialSpec | None) -> None:
        """Asks for nodes that each run `holder`."""

    def reclaim(self, allocation: Allocation, claim: Claim) -> None: ...

    def release(self, allocation: Allocation) -> None:
        """Safe for one that has ended."""

    def channel(self, allocation: Allocation, machine: Machine) -> Channel: ...

    def nodes(self) -> list[str]:
        """Those in service that this pool's requests can get."""

    def findings(self, allocation: Allocation, since: datetime) -> list[Finding]:
        """What only the scheduler knows about a trial that has just ended there."""


class _Answer(BaseModel):
    asked_at: float
    allocations: list[Allocation]


class Listing:
    def __init__(self, home: Path, scheduler: Scheduler) -> None:
        self._scheduler, self._file = scheduler, home / "pools" / f"{key(scheduler.identity)}.json"
        self._file.parent.mkdir(parents=True, exist_ok=True)

    def __call__(self, max_age_s: float = 0) -> list[Allocation]:
        """The oldest first."""
        wanted_since = time.time() - max_age_s
        with FileLock(self._file.with_suffix(".lock")):
            with suppress(FileNotFoundError, ValueError):
                answer = _Answer.model_validate_json(self._file.read_bytes())
                if wanted_since <= answer.asked_at <= time.time():
                    return answer.allocations
            asked_at = time.time()
            found = sorted(self._scheduler.allocations(), key=lambda it: (it.submitted_at, len(it.id), it.id))
            write_atomically(
                self._file, _Answer(asked_at=asked_at, allocations=found).model_dump_json().encode()
            )
            return found

    def submitting(self, lane: str) -> FileLock:
        """Keeps two tasks on this machine from asking for the same allocation."""
        return FileLock(self._file.with_suffix(f".{lane[:2]}.lock"))


def reasons_for_waiting(home: Path, campaign_id: str) -> set[str]:
    """As this machine last heard them. No scheduler is asked."""
    reasons = set()
    for file in home.glob("pools/*.json"):
        with suppress(OSError, ValueError):
            listed = _Answer.model_validate_json(file.read_bytes()).allocations
            reasons |= {
                it.reason for it in listed if (it.state, it.claim.campaign) == ("waiting", key(campaign_id))
            }
    return reasons


class Allocations:
    def __init__(self, settings: Settings, name: str, entry: Host, scheduler: Scheduler) -> None:
        self._name, self._entry, self._scheduler = name, entry, scheduler
        self._listing = Listing(settings.home, scheduler)

    def listed(self, max_age_s: float = 0) -> list[Allocation]:
        return [it for it in self._listing(max_age_s) if it.claim.host == key(self._name)]

    def of_trial(self, trial_id: str, max_age_s: float) -> Allocation | None:
        """An old answer serves only if its allocation is live: the trial may have got another since."""
        own: list[Allocation] = []
        for age_s in dict.fromkeys((max_age_s, 0)):
            own = [it for it in self.listed(age_s) if it.claim.trial == key(trial_id)]
            if live := next((it for it in own if it.state != "ended"), None):
                return live
        return own[-1] if own else None

    def acquire(self, trial_id: str, spec: TrialSpec | None, patience_s: float) -> Allocation:
        """The lane's, if that still suits. Otherwise a new one, which may have to wait."""
        order = self._scheduler.order(spec.request if spec else NodeRequest(), spec)
        lane, campaign_id = (spec.lane or trial_id, spec.campaign_id) if spec else (trial_id, trial_id)
        claim = Claim(
            host=key(self._name),
            lane=key(lane),
            order=key(order),
            campaign=key(campaign_id),
            trial=key(trial_id),
            node_count=spec.case.settings.nodes if spec else 1,
            queue_timeout_at=round(time.time() + patience_s),
        )
        with self._listing.submitting(claim.lane):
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
        """Waits in the queue, and tells why. None if `stop` said to give up waiting."""
        poll_s, told = QUEUE_POLL_S, None
        while (allocation := self.of_trial(trial_id, poll_s)) and allocation.state == "waiting":
            is_new = time.time() - allocation.submitted_at < _QUICK_FOR_S
            poll_s = _QUICK_POLL_S if is_new else QUEUE_POLL_S
            if allocation.reason != told:
                told = allocation.reason
                tell(f"{QUEUE_LOG_PREFIX} of {self._name} as {allocation.id}: {told}\n")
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
        return self.running(allocation)

    def running(self, allocation: Allocation | None) -> Allocation:
        """Raises what has become of it, if it has ended."""
        if allocation is None:
            raise Interrupted(
                "allocation_ended", f"The scheduler of {self._name} no longer has the trial's nodes."
            )
        if allocation.state == "ended":
            message = f"{self._name}: {allocation.reason}"
            raise Interrupted(allocation.cause, message) if allocation.cause else HostUnavailable(message)
        return allocation

    def give_back(self, campaign_id: str | None = None, lane: str | None = None) -> None:
        """One that another campaign has taken over since is left to that campaign."""
        for allocation in self.listed():
            claim = allocation.claim
            if (campaign_id is None or claim.campaign == key(campaign_id)) and (
                lane is None or claim.lane == key(lane)
            ):
                self._scheduler.release(allocation)


def _suits(allocation: Allocation, claim: Claim, spec: TrialSpec | None) -> bool:
    """A trial should not begin in an allocation whose time limit is likely to end it."""
    if allocation.claim.order != claim.order:
        return False
    if allocation.limit_s is None or allocation.ends_at is None:
        return True
    longest_s = ((spec and spec.case.settings.timeout_s) or 0) + _PREPARATION_S
    needed_s = max(allocation.limit_s / 2, longest_s if longest_s < allocation.limit_s else 0)
    return allocation.ends_at - time.time() >= needed_s
