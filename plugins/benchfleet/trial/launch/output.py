"""A job's terminal and output."""

from __future__ import annotations

import fcntl
import pty
import re
import struct
import termios
import time
import tty
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from benchfleet.trial.secrets import Secrets

Stream = Literal["stdout", "stderr"]
# Progress bars hide in a terminal with no rows, and lose their figures in a narrow one.
ROWS, COLUMNS = 100, 500
SIZE_VARIABLES = {"LINES": str(ROWS), "COLUMNS": str(COLUMNS)}
"""Rich goes by these where TERM is `dumb` or the output is a pipe. Without them it keeps to 80 columns."""
# tqdm leaves the last column free. Colours and a launcher's label add some characters.
_FULL_WIDTH = range(COLUMNS - 1, COLUMNS + 200)
_LONG_LINE = re.compile(rb"(?<![^\r\n])[^\r\n]{%d,}" % _FULL_WIDTH.start)
_FILLS, _SHORTEST_RUN = " #█─━", 24
_RUNS = [(fill * _SHORTEST_RUN).encode() for fill in _FILLS]
# Indentation stays, because it is how Rich's bar shows that a line continues the one before.
_PADDING = re.compile(rf"^ +(?=\S)|([{_FILLS}])\1{{{_SHORTEST_RUN - 1},}}")
_PADDING_SHRINKS_BY = 12
_LONGEST_LINE_BYTES = 2**20
_TAIL_BYTES = 2**20
_ECHO_LIMIT_BYTES = 2**21
_OUT_OF_MEMORY = re.compile(
    rb"(CUDA|HIP)( error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    rb"|CUBLAS_STATUS_ALLOC_FAILED|OOM when allocating|RESOURCE_EXHAUSTED: Out of memory"
    rb"|OutOfMemoryError|\bMemoryError|DefaultCPUAllocator: can't allocate"
)
_ERROR = re.compile(r"error|exception|fatal|abort|fault\b", re.IGNORECASE)
# A process flushes its standard output as it exits, which is after it has printed its error.
_FLUSH_S = 2.0


def open_terminal() -> tuple[int, int]:
    """Opens a terminal, and returns the descriptor to read from and the one that the job writes to."""
    reader, writer = pty.openpty()
    tty.setraw(writer)
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
    return reader, writer


def last_line(text: str) -> str:
    """Returns the last line that is not blank, cut to 300 characters, for an error's message."""
    return next((line.strip()[:300] for line in reversed(text.splitlines()) if line.strip()), "")


class JobOutput:
    """A job's output: masked, saved and passed on in whole lines, in bounded memory and disk.

    The file has the output's start, up to the limit, and then its end. What `on_lines` gets is not masked.
    """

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
        self._partial: dict[Stream, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}
        self._tail = bytearray()
        self._last_lines: dict[Stream, str] = {}
        self._heard_s: dict[Stream, float] = {}
        self._total_bytes = self._saved_bytes = 0
        self.dropped_bytes = 0
        self.write_error: OSError | None = None

    def add(self, stream: Stream, chunk: bytes) -> None:
        """Takes a piece of one stream, which may end within a line."""
        partial, self._heard_s[stream] = self._partial[stream], time.monotonic()
        if end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1:
            self._take(stream, bytes(partial) + chunk[:end])
            partial.clear()
        partial += chunk[end:]
        if len(partial) > _LONGEST_LINE_BYTES:
            masked = self._secrets.mask(bytes(partial))
            end = max(len(masked) - self._secrets.longest_bytes, 0)  # The rest could start a secret.
            self._save(masked[:end])
            partial[:] = masked[end:]

    def close(self) -> None:
        """Flushes unfinished lines, saves the end of an output past the limit, and closes the file."""
        for stream, rest in self._partial.items():
            if rest:
                self._take(stream, bytes(rest) + b"\n")
        if unsaved_bytes := self._total_bytes - self._saved_bytes:
            tail = bytes(self._tail[-unsaved_bytes:])
            self.dropped_bytes = unsaved_bytes - len(tail)
            notice = f"\n[benchfleet left out {self.dropped_bytes:,} bytes]\n" if self.dropped_bytes else ""
            self._write(notice.encode() + tail)
        self._file.close()

    def last_line(self) -> str:
        """Returns, masked, the last line of the stream that is likelier to say why the job ended."""
        ranked = [
            (bool(_ERROR.search(line)), self._heard_s[stream] + _FLUSH_S * (stream == "stderr"), line)
            for stream, line in self._last_lines.items()
        ]
        return max(ranked)[2] if ranked else ""

    def shows_out_of_memory(self) -> bool:
        """Returns whether the output ends with a framework's error for running out of memory."""
        return _OUT_OF_MEMORY.search(self._tail) is not None

    def _take(self, stream: Stream, lines: bytes) -> None:
        self._on_lines(_narrowed(lines))
        self._save(masked := _narrowed(self._secrets.mask(lines)))
        if line := last_line(masked[-8192:].decode(errors="replace").replace("\0", "")):
            self._last_lines[stream] = line

    def _save(self, lines: bytes) -> None:
        before, self._total_bytes = self._total_bytes, self._total_bytes + len(lines)
        if before < self._limit_bytes:
            self._write(head := lines[: self._limit_bytes - before])
            self._saved_bytes += len(head)
        with suppress(OSError):  # Whoever watched may have gone.
            if self._total_bytes <= _ECHO_LIMIT_BYTES:
                self._echo(lines.decode(errors="replace"))
            elif before <= _ECHO_LIMIT_BYTES:
                self._echo("[the rest of the output is only in output.log]\n")
        self._tail += lines
        del self._tail[:-_TAIL_BYTES]

    def _write(self, data: bytes) -> None:
        try:
            self._file.write(data)
        except OSError as error:  # Go on reading: a job whose output isn't read would hang.
            self.write_error = error


def _narrowed(lines: bytes) -> bytes:
    """Returns the lines with shorter bars and padding in those that were stretched across the terminal.

    At full width, a bar's drawings would fill the log, and wrap on the screen of whoever watches.
    """
    # Looking for a run first is far faster than the pattern, and most output has none.
    return _LONG_LINE.sub(_narrowed_line, lines) if any(run in lines for run in _RUNS) else lines


def _narrowed_line(line: re.Match[bytes]) -> bytes:
    text = line[0].decode(errors="surrogateescape")
    if len(text) not in _FULL_WIDTH:
        return line[0]
    text = _PADDING.sub(lambda run: run[1] * (len(run[0]) // _PADDING_SHRINKS_BY) if run[1] else run[0], text)
    return text.encode(errors="surrogateescape")
