"""Everything that the command prints. Results go to stdout and the rest to stderr.

Text from a chain, a model or a tool can hold escape sequences, so none reaches a terminal as it is.
"""

import io
import json
import logging
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from ...schemas.errors import ChainwrightError, InvalidChainError
from ...schemas.text import escape_controls

FAILED = 1
REFUSED = 2
INTERRUPTED = 130


def one_line(text: str, chars: int = 160) -> str:
    line = " ".join(text[: chars * 4].split())
    return escape_controls(line if len(line) <= chars else f"{line[: chars - 1]}…")


def show(text: str) -> None:
    """To stdout: exactly, unless it is a terminal."""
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
    print(escape_controls(text), file=sys.stderr, flush=True)


def complain(error: ChainwrightError) -> None:
    say(str(error) if isinstance(error, InvalidChainError) else f"error: {error}")


def command(name: str, subject: str, flags: str = "") -> str:
    """A command to paste."""
    words = (flags, "--", shlex.quote(subject)) if subject.startswith("-") else (shlex.quote(subject), flags)
    return " ".join(filter(None, ("chainwright", name, *words)))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def accept_any_text() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", encoding=None if stream.isatty() else "utf-8")


class _Voice(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def show_log() -> None:
    """The client reports through logging what the command has to say."""
    log = logging.getLogger("chainwright")
    log.handlers, log.propagate = [_Voice()], False
    log.setLevel(logging.INFO)
