"""How the nodes of one trial keep in step, over TCP, with no Airflow and no shared files.

A meeting is a barrier at which each node may give a value. Rank 0 relays each node's lines to every node, so
that all hear the same things in the same order.
"""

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

_ARRIVED, _LEFT = "arrived", "left"
_GREETING_TIMEOUT_S = 10
_LONGEST_LINE_BYTES = 4096
# A node that has lost power sends nothing. After 15 s without an answer, the kernel ends its connection.
_TCP_OPTIONS = {"NODELAY": 1, "KEEPIDLE": 5, "KEEPINTVL": 2, "KEEPCNT": 5, "USER_TIMEOUT": 15_000}
ENDED = "ended"
"""The last meeting of a step. A node that leaves before it has vanished."""
_PEER_ENDED = "Ended because node "
_FAILED = "failed"
_STOPPING_TAKES_S = 15
_POLL_S = 0.1


def ended_because(node: str, how: str) -> str:
    """Returns the reason for ending that a node gives when another node has ended first."""
    return f"{_PEER_ENDED}{node} {how}."


def is_caused_by_peer(reason: str | None) -> bool:
    """Returns whether a node's reason for ending is only that another node had ended."""
    return (reason or "").startswith(_PEER_ENDED)


class Peers:
    """A trial's nodes during one step, as one of them sees the others. A node that is alone never waits.

    Every node goes through the same meetings in the same order. `stop` ends this node's step.
    """

    def __init__(
        self,
        names: Sequence[str] = (),
        rank: int = 0,
        stop_reason: Callable[[], str | None] = lambda: None,
        stop: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._names, self._rank, self._stop_reason, self._stop = names, rank, stop_reason, stop
        self.are_several = len(names) > 1
        self._messages: list[list[tuple[str, Any]]] = [[] for _ in names]
        self._meetings = 1  # Arriving is the first.
        self._left: set[int] = set()
        self._first_failure: tuple[int, str] | None = None
        self._changed = threading.Condition()
        self._relay: _Relay | None = None
        self._connection: socket.socket | None = None

    def join(self, address: str, port: int, session: str, patience_s: float) -> None:
        """Connects to rank 0, and returns when all nodes have come. `session` names the trial and step."""
        deadline_s = time.monotonic() + patience_s
        if self._rank == 0:
            try:
                self._relay = _Relay(address, port, session, len(self._names))
            except OSError as error:
                raise TrialNotRun(f"Port {port}, on which the nodes meet, can't be used: {error}") from None
        hint = f"Check that every node can reach {address} on port {port}, and on the one below it."
        while problem := self._connect(address, port, session):
            if reason := self._stop_reason():
                raise TrialNotRun(reason)
            if time.monotonic() > deadline_s:
                raise TrialNotRun(
                    f"Node {self._names[0]} didn't answer in {patience_s:g} s: {problem}. {hint}"
                )
            time.sleep(_POLL_S)
        self._wait(lambda: self._first_failure or all(self._messages) or time.monotonic() > deadline_s)
        self._raise_if_failed()
        if missing := [name for name, messages in zip(self._names, self._messages) if not messages]:
            raise TrialNotRun(f"Node {', '.join(missing)} didn't come in {patience_s:g} s. {hint}")

    def wait_for_turn(self) -> None:
        """Waits until the node before this one, by name, has reached the next meeting.

        Trials whose nodes overlap then take them in the same order, so neither holds what the other awaits.
        """
        if self.are_several and (earlier := [n for n in self._names if n < self._names[self._rank]]):
            messages = self._messages[self._names.index(max(earlier))]
            self._wait(lambda: self._first_failure or len(messages) > self._meetings)
            self._raise_if_failed()

    def meet(self, point: str, value: Any = None) -> list[Any]:
        """Returns every node's value when all have come this far. Raises TrialNotRun once one has failed."""
        values = self.gather(point, value, after_failure_s=0)
        self._raise_if_failed()
        return values

    def gather(self, point: str, value: Any = None, after_failure_s: float = _STOPPING_TAKES_S) -> list[Any]:
        """Returns the nodes' values like `meet`, but after a failure those of the nodes that still come."""
        if not self.are_several:
            return [value]
        self._send(point, value)
        turn, self._meetings = self._meetings, self._meetings + 1

        def have_come() -> bool:
            return all(
                len(messages) > turn or rank in self._left for rank, messages in enumerate(self._messages)
            )

        self._wait(lambda: have_come() or self._first_failure)
        deadline_s = time.monotonic() + after_failure_s
        self._wait(lambda: have_come() or time.monotonic() >= deadline_s)
        heard = [messages[turn] for messages in self._messages if len(messages) > turn]
        if not self._first_failure and any(other != point for other, _ in heard):
            raise TrialNotRun("The nodes are out of step: one was put back, and lost its preparation.")
        return [value for other, value in heard if other == point] or [value]

    def waiting(self) -> list[Any]:
        """Returns the values of the nodes that are at the next meeting already."""
        return [messages[self._meetings][1] for messages in self._messages if len(messages) > self._meetings]

    def fail(self, status: Status) -> None:
        """Ends the other nodes' step. The reason is not sent, because it can quote the job."""
        if self._connection and not self._first_failure:
            self._send(_FAILED, "was stopped" if status == "cancelled" else "failed")

    def outcome(self, status: Status, reason: str | None) -> tuple[Status, str | None]:
        """Returns this node's status and reason, which name another node if that one failed first."""
        if self._connection and status != "succeeded":
            self.fail(status)
            self._wait(lambda: self._first_failure)
        if is_caused_by_peer(reason) or not (cause := self._peer_failure()):
            return status, reason
        return "cancelled" if status == "succeeded" else status, f"{cause} {reason or ''}".strip()

    def close(self) -> None:
        """Ends the connections to the other nodes."""
        self._stop = lambda _: None
        if self._relay:
            self._relay.close()
        if self._connection:
            _hang_up(self._connection)

    def _connect(self, address: str, port: int, session: str) -> str | None:
        """Tries once to reach rank 0, which may not have begun this step yet. Returns what went wrong."""
        try:
            if self._relay:
                connection = self._relay.local_connection()
            else:
                connection = socket.create_connection((address, port), _GREETING_TIMEOUT_S)
                _keep_alive(connection)
            connection.sendall(_greeting(session, self._rank))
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
                self._receive(*json.loads(line))
        for rank in range(len(self._names)):  # Without rank 0, no node can be heard.
            self._receive(rank, _LEFT, None)

    def _receive(self, rank: int, point: str, value: Any) -> None:
        with self._changed:
            messages = self._messages[rank]
            if point == _LEFT:
                self._left.add(rank)
            elif point != _FAILED:
                messages.append((point, value))
            has_vanished = point == _LEFT and messages[-1:] != [(ENDED, None)]
            if (has_vanished or point == _FAILED) and not self._first_failure:
                self._first_failure = rank, value or "vanished"
                if cause := self._peer_failure():
                    self._stop(cause)
            self._changed.notify_all()

    def _send(self, point: str, value: Any) -> None:
        assert self._connection is not None
        with suppress(OSError):  # The listening thread finds that too.
            self._connection.sendall(_encode(self._rank, point, value))

    def _wait(self, is_over: Callable[[], object]) -> None:
        with self._changed:
            while not is_over() and self._rank not in self._left:
                if self._stop_reason():
                    self.fail("cancelled")
                self._changed.wait(_POLL_S)

    def _raise_if_failed(self) -> None:
        if self._first_failure:
            raise TrialNotRun(self._peer_failure() or self._stop_reason())

    def _peer_failure(self) -> str | None:
        rank, how = self._first_failure or (self._rank, "")
        return None if rank == self._rank else ended_because(self._names[rank], how)


class _Relay:
    """Rank 0's server. It drops any connection that doesn't name this trial and step."""

    def __init__(self, address: str, port: int, session: str, node_count: int) -> None:
        self._expected = {_greeting(session, rank): rank for rank in range(node_count)}
        self._connections: list[socket.socket] = []
        self._history = b""
        self._lock = threading.Lock()
        self._listener = _open_port(address, port)
        threading.Thread(target=self._accept, name="relay", daemon=True).start()

    def local_connection(self) -> socket.socket:
        """Returns rank 0's connection. It may not reach itself by the name that the others use."""
        near, far = socket.socketpair()
        threading.Thread(target=self._serve, args=(far,), daemon=True).start()
        return near

    def close(self) -> None:
        with self._lock:
            self._expected.clear()
            for connection in (self._listener, *self._connections):
                _hang_up(connection)

    def _accept(self) -> None:
        with suppress(OSError):
            while connection := self._listener.accept()[0]:
                _keep_alive(connection)
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        rank = None
        with suppress(OSError), connection, connection.makefile("rb") as lines:
            connection.settimeout(_GREETING_TIMEOUT_S)
            first = lines.readline(_LONGEST_LINE_BYTES)
            connection.settimeout(None)
            with self._lock:
                if (rank := self._expected.pop(first, None)) is None:
                    return
                connection.sendall(self._history)
                self._connections.append(connection)
            self._broadcast(_encode(rank, _ARRIVED))
            while (line := lines.readline(_LONGEST_LINE_BYTES)).endswith(b"\n"):
                self._broadcast(line)
        if rank is not None:
            self._broadcast(_encode(rank, _LEFT))

    def _broadcast(self, line: bytes) -> None:
        with self._lock:
            self._history += line
            for connection in self._connections:
                with suppress(OSError):  # Its own thread reports that it has left.
                    connection.sendall(line)


def _open_port(address: str, port: int) -> socket.socket:
    """Returns a listening socket. Names aren't resolved, as on Debian a machine's own stands for loopback."""
    with suppress(ValueError):
        if (ip := ipaddress.ip_address("127.0.0.1" if address == "localhost" else address)).is_loopback:
            family = socket.AF_INET6 if ip.version == 6 else socket.AF_INET
            return socket.create_server((str(ip), port), family=family)
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    return socket.create_server(("", port), family=family, dualstack_ipv6=has_ipv6)


def _greeting(session: str, rank: int) -> bytes:
    return f"benchfleet {session} {rank}\n".encode()


def _encode(rank: int, point: str, value: object = None) -> bytes:
    return json.dumps([rank, point, value]).encode() + b"\n"


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)


def _hang_up(connection: socket.socket) -> None:
    """Shuts a connection down, because closing alone would not wake the thread that waits on it."""
    with suppress(OSError), connection:
        connection.shutdown(socket.SHUT_RDWR)
