"""What a child process prints, passed on to this process's log without secrets."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar

from ..secrets import mask_secrets

_STDERR = 2
_CHUNK_BYTES = 64 * 1024
_LONGEST_LINE_BYTES = 1024 * 1024
_LAST_CHUNKS = 16
_LINES_KEPT = 8
_KEPT_LINE_CHARS = 300

_muted = ContextVar("muted", default=False)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drop the output of the children that start inside, for a command that reports their failures in its own words."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


class LogRelay:
    """Give `descriptor` to the child, and `close` this once the child has ended or has failed to start."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix, self._muted = prefix, _muted.get()
        self._source, self.descriptor = os.pipe()
        self._unfinished = b""
        self._last: deque[str] = deque(maxlen=_LINES_KEPT)
        self._closed = False
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._source, False)
        self._loop.add_reader(self._source, self._read)

    def recent_output(self) -> str:
        self._drain()
        return "\n".join(self._last)

    def close(self) -> None:
        if not self._closed:
            self._drain()
            self._closed = True
            self._loop.remove_reader(self._source)
            os.close(self._source)
            os.close(self.descriptor)

    def _drain(self) -> None:
        # Bounded, since a process that outlived the child may still be writing.
        for _ in range(_LAST_CHUNKS):
            if self._closed or not self._read():
                break
        if self._unfinished:
            self._pass_on(self._unfinished)
            self._unfinished = b""

    def _read(self) -> bool:
        try:
            chunk = os.read(self._source, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        # Whole lines only: a secret may straddle two reads.
        lines, newline, self._unfinished = (self._unfinished + chunk).rpartition(b"\n")
        if newline:
            self._pass_on(lines)
        if len(self._unfinished) > _LONGEST_LINE_BYTES:
            self._pass_on(self._unfinished)
            self._unfinished = b""
        return True

    def _pass_on(self, raw: bytes) -> None:
        lines = mask_secrets(raw.decode(errors="backslashreplace")).split("\n")
        self._last.extend(line.rstrip()[:_KEPT_LINE_CHARS] for line in lines[-_LINES_KEPT:] if line.strip())
        if self._muted:
            return
        with contextlib.suppress(OSError), open(_STDERR, "wb", closefd=False) as log:
            log.write("".join(f"{self._prefix}{line}\n" for line in lines).encode())
