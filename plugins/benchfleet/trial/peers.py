"""How the nodes of one trial keep in step, over TCP, with no Airflow and no shared files."""

from __future__ import annotations

import ipaddress
import json
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from benchfleet.errors import TrialNotRun
from benchfleet.schema.measurement import Status

ARRIVED, LEFT = "arrived", "left"
GREETING_TIMEOUT_S = 10
_LONGEST_LINE_BYTES = 4096
# A node that has lost power sends nothing. After 15 s without an answer, the kernel ends its connection.
_TCP_OPTIONS = {"NODELAY": 1, "KEEPIDLE": 5, "KEEPINTVL": 2, "KEEPCNT": 5, "USER_TIMEOUT": 15_000}
ENDED = "ended"
"""The last meeting of a step. A node that leaves before it has vanished."""
_SECOND_HAND = "Ended because node "
_FAILED = "failed"
_STOPPING_TAKES_S = 15
_POLL_S = 0.1


def greeting(meeting: str, rank: int) -> bytes:
    return f"benchfleet {meeting} {rank}\n".encode()


def line_of(rank: int, point: str, value: object = None) -> bytes:
    return json.dumps([rank, point, value]).encode() + b"\n"


def keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)


def hang_up(connection: socket.socket) -> None:
    """Closing alone would not wake the thread that waits on it."""
    with suppress(OSError), connection:
        connection.shutdown(socket.SHUT_RDWR)


class Relay:
    """`meeting` names the trial and its step. A connection that names anything else is dropped."""

    def __init__(self, address: str, port: int, meeting: str, node_count: int) -> None:
        self._expected = {greeting(meeting, rank): rank for rank in range(node_count)}
        self._connections: list[socket.socket] = []
        self._history = b""
        self._lock = threading.Lock()
        self._listener = _listen(address, port)
        threading.Thread(target=self._accept, name="relay", daemon=True).start()

    def own_connection(self) -> socket.socket:
        """Rank 0's. It may not be able to reach itself by the name that the others know it by."""
        near, far = socket.socketpair()
        threading.Thread(target=self._serve, args=(far,), daemon=True).start()
        return near

    def close(self) -> None:
        with self._lock:
            self._expected.clear()
            for connection in (self._listener, *self._connections):
                hang_up(connection)

    def _accept(self) -> None:
        with suppress(OSError):
            while connection := self._listener.accept()[0]:
                keep_alive(connection)
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        rank = None
        with suppress(OSError), connection, connection.makefile("rb") as lines:
            connection.settimeout(GREETING_TIMEOUT_S)
            first = lines.readline(_LONGEST_LINE_BYTES)
            connection.settimeout(None)
            with self._lock:
                if (rank := self._expected.pop(first, None)) is None:
                    return
                connection.sendall(self._history)
                self._connections.append(connection)
            self._tell_all(line_of(rank, ARRIVED))
            while (line := lines.readline(_LONGEST_LINE_BYTES)).endswith(b"\n"):
                self._tell_all(line)
        if rank is not None:
            self._tell_all(line_of(rank, LEFT))

    def _tell_all(self, line: bytes) -> None:
        with self._lock:
            self._history += line
            for connection in self._connections:
                with suppress(OSError):  # Its own thread reports that it has left.
                    connection.sendall(line)


def _listen(address: str, port: int) -> socket.socket:
    """A name is not resolved, because on Debian a machine's own name stands for a loopback address."""
    with suppress(ValueError):
        if (ip := ipaddress.ip_address("127.0.0.1" if address == "localhost" else address)).is_loopback:
            family = socket.AF_INET6 if ip.version == 6 else socket.AF_INET
            return socket.create_server((str(ip), port), family=family)
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    return socket.create_server(("", port), family=family, dualstack_ipv6=has_ipv6)


def ended_because(node: str, how: str) -> str:
    return f"{_SECOND_HAND}{node} {how}."


def is_caused_by_peer(reason: str | None) -> bool:
    """Whether a node's part of the trial ended only because another node's did."""
    return (reason or "").startswith(_SECOND_HAND)


class Peers:
    """Every node goes through the same meetings in the same order. `stop` ends this node's step."""

    def __init__(
        self,
        names: Sequence[str] = (),
        rank: int = 0,
        stop_reason: Callable[[], str | None] = lambda: None,
        stop: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._names, self._rank, self._stop_reason, self._stop = names, rank, stop_reason, stop
        self.are_several = len(names) > 1
        self._said: list[list[tuple[str, Any]]] = [[] for _ in names]
        self._meetings = 1  # Arriving is the first.
        self._left: set[int] = set()
        self._first_failure: tuple[int, str] | None = None
        self._news = threading.Condition()
        self._relay: Relay | None = None
        self._connection: socket.socket | None = None

    def join(self, address: str, port: int, meeting: str, patience_s: float) -> None:
        """Returns when all the nodes have come."""
        deadline_s = time.monotonic() + patience_s
        if self._rank == 0:
            try:
                self._relay = Relay(address, port, meeting, len(self._names))
            except OSError as error:
                raise TrialNotRun(f"Port {port}, on which the nodes meet, can't be used: {error}") from None
        hint = f"Check that every node can reach {address} on port {port}, and on the one below it."
        while problem := self._connect(address, port, meeting):
            if reason := self._stop_reason():
                raise TrialNotRun(reason)
            if time.monotonic() > deadline_s:
                raise TrialNotRun(
                    f"Node {self._names[0]} didn't answer in {patience_s:g} s: {problem}. {hint}"
                )
            time.sleep(_POLL_S)
        self._wait(lambda: self._first_failure or all(self._said) or time.monotonic() > deadline_s)
        self._check()
        if missing := [name for name, said in zip(self._names, self._said) if not said]:
            raise TrialNotRun(f"Node {', '.join(missing)} didn't come in {patience_s:g} s. {hint}")

    def wait_for_turn(self) -> None:
        """Until the node before this one, by name, has reached the next meeting.

        Trials whose nodes overlap then take them in the same order, so neither holds what the other awaits.
        """
        if self.are_several and (earlier := [n for n in self._names if n < self._names[self._rank]]):
            said = self._said[self._names.index(max(earlier))]
            self._wait(lambda: self._first_failure or len(said) > self._meetings)
            self._check()

    def meet(self, point: str, value: Any = None) -> list[Any]:
        """Every node's value, when all have come this far. Raises TrialNotRun as soon as one has failed."""
        values = self.gather(point, value, after_failure_s=0)
        self._check()
        return values

    def gather(self, point: str, value: Any = None, after_failure_s: float = _STOPPING_TAKES_S) -> list[Any]:
        """Like `meet`, but goes on after a failure, with the values of the nodes that still come."""
        if not self.are_several:
            return [value]
        self._say(point, value)
        turn, self._meetings = self._meetings, self._meetings + 1

        def have_come() -> bool:
            return all(len(said) > turn or rank in self._left for rank, said in enumerate(self._said))

        self._wait(lambda: have_come() or self._first_failure)
        deadline_s = time.monotonic() + after_failure_s
        self._wait(lambda: have_come() or time.monotonic() >= deadline_s)
        heard = [said[turn] for said in self._said if len(said) > turn]
        if not self._first_failure and any(other != point for other, _ in heard):
            raise TrialNotRun("The nodes are out of step: one was put back, and lost its preparation.")
        return [value for other, value in heard if other == point] or [value]

    def waiting(self) -> list[Any]:
        """The values of the nodes that are at the next meeting already."""
        return [said[self._meetings][1] for said in self._said if len(said) > self._meetings]

    def fail(self, status: Status) -> None:
        """Ends the others' step. The reason is not sent, because it can quote the job."""
        if self._connection and not self._first_failure:
            self._say(_FAILED, "was stopped" if status == "cancelled" else "failed")

    def outcome(self, status: Status, reason: str | None) -> tuple[Status, str | None]:
        """How this node's part ended, which is second-hand if another node failed first."""
        if self._connection and status != "succeeded":
            self.fail(status)
            self._wait(lambda: self._first_failure)
        if is_caused_by_peer(reason) or not (cause := self._cause()):
            return status, reason
        return "cancelled" if status == "succeeded" else status, f"{cause} {reason or ''}".strip()

    def close(self) -> None:
        self._stop = lambda _: None
        if self._relay:
            self._relay.close()
        if self._connection:
            hang_up(self._connection)

    def _connect(self, address: str, port: int, meeting: str) -> str | None:
        """Returns what went wrong. Rank 0 may not have begun this step yet."""
        try:
            if self._relay:
                connection = self._relay.own_connection()
            else:
                connection = socket.create_connection((address, port), GREETING_TIMEOUT_S)
                keep_alive(connection)
            connection.sendall(greeting(meeting, self._rank))
            if connection.recv(1, socket.MSG_PEEK) != b"[":
                raise ConnectionError("something else listens there")
        except OSError as error:
            return str(error)
        connection.settimeout(None)
        self._connection = connection
        threading.Thread(target=self._listen, args=(connection,), name="peers", daemon=True).start()
        return None

    def _listen(self, connection: socket.socket) -> None:
        with suppress(OSError, ValueError), connection.makefile("rb") as lines:
            for line in lines:
                self._hear(*json.loads(line))
        for rank in range(len(self._names)):  # Without rank 0, no node can be heard.
            self._hear(rank, LEFT, None)

    def _hear(self, rank: int, point: str, value: Any) -> None:
        with self._news:
            said = self._said[rank]
            if point == LEFT:
                self._left.add(rank)
            elif point != _FAILED:
                said.append((point, value))
            has_vanished = point == LEFT and said[-1:] != [(ENDED, None)]
            if (has_vanished or point == _FAILED) and not self._first_failure:
                self._first_failure = rank, value or "vanished"
                if cause := self._cause():
                    self._stop(cause)
            self._news.notify_all()

    def _say(self, point: str, value: Any) -> None:
        assert self._connection is not None
        with suppress(OSError):  # The listening thread finds that too.
            self._connection.sendall(line_of(self._rank, point, value))

    def _wait(self, is_over: Callable[[], object]) -> None:
        with self._news:
            while not is_over() and self._rank not in self._left:
                if self._stop_reason():
                    self.fail("cancelled")
                self._news.wait(_POLL_S)

    def _check(self) -> None:
        if self._first_failure:
            raise TrialNotRun(self._cause() or self._stop_reason())

    def _cause(self) -> str | None:
        rank, how = self._first_failure or (self._rank, "")
        return None if rank == self._rank else ended_because(self._names[rank], how)
