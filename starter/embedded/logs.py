"""Quote a service's log in an error."""

from pathlib import Path

from ...schemas.errors import UnavailableError

_QUOTED_BYTES = 4_000
_QUOTED_LINES = 20


def size_of(log: Path) -> int:
    try:
        return log.stat().st_size
    except FileNotFoundError:
        return 0


def failure(what: str, log: Path, start: int = 0) -> UnavailableError:
    """An error that ends with the last lines written to the log after the offset `start`."""
    size = size_of(log)
    if size == start or size == 0:
        return UnavailableError(f"{what}, and wrote nothing to {log}.")
    with log.open("rb") as file:
        file.seek(max(start if start < size else 0, size - _QUOTED_BYTES))
        lines = file.read().decode(errors="replace").strip().splitlines()[-_QUOTED_LINES:]
    quoted = ("  " + "".join(c if c.isprintable() else " " for c in line) for line in lines)
    return UnavailableError("\n".join([f"{what}. The end of {log}:", *quoted]))
