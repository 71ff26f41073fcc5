"""Copies a child process's output to this process's log, with secrets masked."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar

from ..secrets import mask_secrets

_STDERR = 2
_CHUNK_BYTES = 64 * 1024
_MAX_LINE_BYTES = 1024 * 1024
_DRAIN_CHUNKS = 16
_RECENT_LINES = 8
_RECENT_LINE_CHARS = 300

_muted = ContextVar("muted", default=False)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Discard the output of children started in this block, for a command that reports their failures itself."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


class LogRelay:
    """A pipe to the log. Give `descriptor` to the child, and call `close` once it has ended or failed to start."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix, self._muted = prefix, _muted.get()
        self._read_end, self.descriptor = os.pipe()
        self._partial_line = b""
        self._recent: deque[str] = deque(maxlen=_RECENT_LINES)
        self._closed = False
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._read_end, False)
        self._loop.add_reader(self._read_end, self._read)

    def recent_output(self) -> str:
        """Return the last few lines that the child wrote, for an error message."""
        self._drain()
        return "\n".join(self._recent)

    def close(self) -> None:
        if not self._closed:
            self._drain()
            self._closed = True
            self._loop.remove_reader(self._read_end)
            os.close(self._read_end)
            os.close(self.descriptor)

    def _drain(self) -> None:
        # The loop is bounded because a process that outlived the child may still be writing.
        for _ in range(_DRAIN_CHUNKS):
            if self._closed or not self._read():
                break
        self._flush()

    def _read(self) -> bool:
        try:
            chunk = os.read(self._read_end, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        # Write whole lines only, because a secret may be split across two reads.
        lines, newline, self._partial_line = (self._partial_line + chunk).rpartition(b"\n")
        if newline:
            self._write(lines)
        if len(self._partial_line) > _MAX_LINE_BYTES:
            self._flush()
        return True

    def _flush(self) -> None:
        if self._partial_line:
            self._write(self._partial_line)
            self._partial_line = b""

    def _write(self, raw: bytes) -> None:
        lines = mask_secrets(raw.decode(errors="backslashreplace")).split("\n")
        self._recent.extend(line.rstrip()[:_RECENT_LINE_CHARS] for line in lines[-_RECENT_LINES:] if line.strip())
        if self._muted:
            return
        with contextlib.suppress(OSError), open(_STDERR, "wb", closefd=False) as log:
            log.write("".join(f"{self._prefix}{line}\n" for line in lines).encode())
