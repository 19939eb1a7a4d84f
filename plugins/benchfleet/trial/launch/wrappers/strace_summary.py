"""Summarises strace's output as it streams. Run as a script: `SUMMARY.json [FOLDER…]`, the trace on stdin.

It needs only the standard library, because it runs beside the job that is being measured.
"""

import codecs
import hashlib
import heapq
import json
import os
import re
import signal
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

_OPENS = ("open", "openat")
_READS = ("read", "pread64", "readv", "preadv", "preadv2", "recv", "recvfrom", "recvmsg")
_WRITES = ("write", "pwrite64", "writev", "pwritev", "pwritev2", "send", "sendto", "sendmsg")
_CALLS = (*_OPENS, *_READS, *_WRITES, "socket", "connect", "accept", "accept4")
# The question mark lets strace pass over a call that this architecture lacks.
STRACE_OPTIONS = ("-f", "-yy", "-s", "1024", "-e", "trace=" + ",".join(f"?{call}" for call in _CALLS))

OTHERS = "(others)"
_UNFINISHED = " <unfinished ...>"
_LINE = re.compile(r"(\d+) +(?:[\d:.]+ )?(<\.\.\. \w+ resumed>)?(.*)")
_CALL = re.compile(r"(\w+)\((.*)\) += (-?\d+|\?)(.*)")
# strace escapes `<` and `>` in a path, but not the arrow between a socket's two ends.
_TARGET = re.compile(r"\d*<(/[^<>]*|[^/].*?\](?=>)|[^<>]*)")
_CONTENT = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_SOCKET = re.compile(r"[A-Z][\w/-]*:\[|socket:\[")


@dataclass
class _Traffic:
    opens: int = 0
    reads: int = 0
    bytes_read: int = 0
    writes: int = 0
    bytes_written: int = 0
    repeated_reads: int = 0
    repeated_bytes: int = 0


class Summary:
    """The counts of a trace, by system call, file and socket, in bounded memory."""

    def __init__(
        self, folders: Sequence[str] = (), max_targets: int = 10_000, max_signatures: int = 200_000
    ) -> None:
        # strace names a file by its real path.
        self._folders = tuple(f"{os.path.realpath(folder).rstrip('/')}/" for folder in folders)
        self._max_targets, self._max_signatures = max_targets, max_signatures
        self._calls: Counter[str] = Counter()
        self._failed_calls: Counter[str] = Counter()
        self._files: dict[str, _Traffic] = {}
        self._sockets: dict[str, _Traffic] = {}
        self._signatures: Counter[tuple[str, str, int]] = Counter()
        self._reads_not_remembered = 0
        self._unfinished: dict[str, str] = {}

    def add(self, lines: Iterable[str]) -> None:
        """Counts lines of strace's output, joining calls that another thread's line has split."""
        for line in lines:
            if not (parts := _LINE.match(line)):
                continue
            thread, resumed, text = parts.groups()
            beginning = self._unfinished.pop(thread, "") if resumed or text.startswith("+++") else ""
            if text.endswith(_UNFINISHED):
                self._unfinished[thread] = text.removesuffix(_UNFINISHED)
            elif call := _CALL.match(beginning + text if resumed else text):
                self._count(*call.groups())

    def report(self) -> dict[str, Any]:
        """Returns the counts, and the hundred reads that were repeated most, for JSON."""
        repeated = heapq.nlargest(100, self._signatures.items(), key=lambda item: item[1])
        return {
            "calls": dict(self._calls),
            "failed_calls": dict(self._failed_calls),
            "files": {name: asdict(traffic) for name, traffic in self._files.items()},
            "sockets": {name: asdict(traffic) for name, traffic in self._sockets.items()},
            "most_repeated": [
                {"file": _unescape(name), "signature": signature, "bytes": size, "reads": reads}
                for (name, signature, size), reads in repeated
                if reads > 1
            ],
            "reads_not_remembered": self._reads_not_remembered,
        }

    def _count(self, call: str, arguments: str, returned: str, after: str) -> None:
        self._calls[call] += 1
        if not returned.isdigit():
            self._failed_calls[call] += 1
            return
        target = _TARGET.match(after if call in _OPENS else arguments)
        if not target or call not in (*_OPENS, *_READS, *_WRITES):
            return
        name, size = _unescape(target[1]), int(returned)
        is_socket = _SOCKET.match(name) is not None
        if not is_socket and self._folders and not f"{name}/".startswith(self._folders):
            return
        table = self._sockets if is_socket else self._files
        if name not in table and len(table) >= self._max_targets:
            name = OTHERS
        traffic = table.get(name) or table.setdefault(name, _Traffic())
        if call in _OPENS:
            traffic.opens += 1
        elif call in _WRITES:
            traffic.writes += 1
            traffic.bytes_written += size
        else:
            traffic.reads += 1
            traffic.bytes_read += size
            if size and target[1].startswith("/") and self._seen_before(target[1], call, arguments, size):
                traffic.repeated_reads += 1
                traffic.repeated_bytes += size

    def _seen_before(self, name: str, call: str, arguments: str, size: int) -> bool:
        if not (content := _CONTENT.search(arguments, arguments.index(">"))):
            return False
        offset = arguments.rpartition(",")[2] if call in ("pread64", "preadv") else ""
        signature = hashlib.blake2b(f"{content[0]}{offset}".encode(), digest_size=8).hexdigest()
        key = (sys.intern(name), signature, size)
        if key not in self._signatures and len(self._signatures) >= self._max_signatures:
            self._reads_not_remembered += 1
            return False
        self._signatures[key] += 1
        return self._signatures[key] > 1


def _unescape(name: str) -> str:
    if "\\" not in name:
        return name
    return codecs.decode(name, "unicode_escape").encode("latin-1").decode(errors="backslashreplace")


def main(output: str, *folders: str) -> None:
    """Summarises the trace on standard input into `output`, counting only files in `folders`, if any."""
    # When a job is stopped, strace closes the pipe, and what was traced until then is still written.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    summary = Summary(folders)
    summary.add(line.decode("ascii", "backslashreplace") for line in sys.stdin.buffer)
    Path(output).write_text(json.dumps(summary.report(), indent=1), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
