"""A job's output: masked, saved and passed on in whole lines, in bounded memory and disk."""

import re
from collections import deque
from collections.abc import Callable
from pathlib import Path

from benchfleet.runners.base import Stream
from benchfleet.runners.secrets import Secrets

_LONGEST_LINE_BYTES = 2**20
_TAIL_BYTES = 2**20
_ECHO_LIMIT_BYTES = 2**21
_OUT_OF_MEMORY = re.compile(
    rb"(CUDA|HIP)( error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    rb"|CUBLAS_STATUS_ALLOC_FAILED|OOM when allocating|RESOURCE_EXHAUSTED: Out of memory"
    rb"|OutOfMemoryError|\bMemoryError|DefaultCPUAllocator: can't allocate"
)


class Output:
    """The file has the start of the output, up to the limit, and then its end."""

    def __init__(
        self,
        path: Path,
        secrets: Secrets,
        limit_bytes: int = 64_000_000,
        on_lines: Callable[[bytes], None] = lambda _: None,
        echo: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._file = path.open("ab", buffering=0)
        self._secrets, self._limit_bytes, self._on_lines, self._echo = secrets, limit_bytes, on_lines, echo
        self._partial: dict[Stream, bytes] = {"stdout": b"", "stderr": b""}
        self._tail: deque[bytes] = deque()
        self._tail_bytes = self._total_bytes = self._saved_bytes = 0
        self.dropped_bytes = 0
        self.write_error: OSError | None = None

    def add(self, stream: Stream, chunk: bytes) -> None:
        data = self._partial[stream] + chunk
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - end > _LONGEST_LINE_BYTES:
            data = self._secrets.mask(data)
            end = len(data) - self._secrets.longest_bytes  # The rest could be the start of a secret.
        self._partial[stream] = data[end:]
        if end:
            self._take(self._secrets.mask(data[:end]))

    def close(self) -> None:
        for rest in filter(None, self._partial.values()):
            self._take(self._secrets.mask(rest) + b"\n")
        if unsaved_bytes := self._total_bytes - self._saved_bytes:
            ending = b"".join(self._tail)[-unsaved_bytes:]
            self.dropped_bytes = unsaved_bytes - len(ending)
            notice = f"\n[benchfleet left out {self.dropped_bytes:,} bytes]\n" if self.dropped_bytes else ""
            self._write(notice.encode() + ending)
        self._file.close()

    def last_line(self) -> str:
        text = b"".join(self._tail)[-8192:].decode(errors="replace").replace("\0", "")
        return next((line.strip()[:300] for line in reversed(text.splitlines()) if line.strip()), "")

    def shows_out_of_memory(self) -> bool:
        return _OUT_OF_MEMORY.search(b"".join(self._tail)) is not None

    def _take(self, lines: bytes) -> None:
        self._on_lines(lines)
        before, self._total_bytes = self._total_bytes, self._total_bytes + len(lines)
        if before < self._limit_bytes:
            self._write(head := lines[: self._limit_bytes - before])
            self._saved_bytes += len(head)
        if self._total_bytes <= _ECHO_LIMIT_BYTES:
            self._echo(lines.decode(errors="replace"))
        elif before <= _ECHO_LIMIT_BYTES:
            self._echo("[the rest of the output is only in output.log]\n")
        self._tail.append(lines)
        self._tail_bytes += len(lines)
        while self._tail_bytes - len(self._tail[0]) >= _TAIL_BYTES:
            self._tail_bytes -= len(self._tail.popleft())

    def _write(self, data: bytes) -> None:
        try:
            self._file.write(data)
        except OSError as error:  # Go on reading: a job whose output isn't read would hang.
            self.write_error = error
