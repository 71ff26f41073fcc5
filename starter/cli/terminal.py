"""Printing for the commands. Results go to stdout, and everything else to stderr.

Text from a chain, a model or a tool can contain escape sequences, so it is escaped before it reaches a terminal.
"""

import io
import json
import logging
import shlex
import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from ...schemas.errors import ChainwrightError, InvalidChainError
from ...schemas.text import escape_controls

FAILED = 1
REFUSED = 2
INTERRUPTED = 130


def one_line(text: str, chars: int = 160) -> str:
    """Return the text on one line of at most `chars` characters, safe for a terminal."""
    line = " ".join(text[: chars * 4].split())
    return escape_controls(line if len(line) <= chars else f"{line[: chars - 1]}…")


def show(text: str) -> None:
    """Print a result to stdout. Control characters are escaped only if that is a terminal."""
    sys.stdout.write(escape_controls(text) if sys.stdout.isatty() else text)
    if not text.endswith("\n"):
        sys.stdout.write("\n")
    sys.stdout.flush()


def show_json(data: Any) -> None:
    show(json.dumps(data, ensure_ascii=False, indent=2))


def show_table(rows: Sequence[Sequence[str]]) -> None:
    from rich.cells import cell_len

    cells = [[one_line(cell, 200) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show("  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip())


def say(text: str) -> None:
    """Print a message to stderr."""
    print(escape_controls(text), file=sys.stderr, flush=True)


def complain(error: ChainwrightError) -> None:
    say(str(error) if isinstance(error, InvalidChainError) else f"error: {error}")


def command(name: str, subject: str, flags: str = "") -> str:
    """Return a `chainwright` command line that the user can paste."""
    words = (flags, "--", shlex.quote(subject)) if subject.startswith("-") else (shlex.quote(subject), flags)
    return " ".join(filter(None, ("chainwright", name, *words)))


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def accept_any_text() -> None:
    """Make printing safe for any text: pipes get UTF-8, and what cannot be encoded is escaped."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", encoding=None if stream.isatty() else "utf-8")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def show_log() -> None:
    """Print the client's log messages, which are its warnings and notes for the user, to stderr."""
    log = logging.getLogger("chainwright")
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.INFO)
