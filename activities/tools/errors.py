"""How a tool's failure is put into words."""

import os
import re
from collections.abc import Iterable

from ...runtime.plain_json import plain_text
from ...schemas import limits

_SECRET_NAME = (
    r"(?i)SECRET|PASSW|PASSPHRASE|CREDENTIAL"
    r"|(KEY|TOKEN|AUTH|AUTHORIZATION|HEADER|COOKIE|DSN|_PASS|_PWD|_PAT)S?(?![A-Z])"
)
_URL_PASSWORD = r"://[^/:@\s]*:([^/\s]+)@"
_SHORTEST_SECRET = 6
"""Masking a shorter value, such as `true` or `4096`, would garble ordinary text."""
_NAMES_SHOWN = 20


class ToolError(Exception):
    """A call failed. The message is fit to store and to show to a model: valid text, bounded, without secrets."""

    def __init__(self, message: str) -> None:
        text = plain_text(mask_secrets(message))
        super().__init__(text if len(text) <= limits.ERROR_CHARS else text[: limits.ERROR_CHARS - 1] + "…")


def mask_secrets(text: str) -> str:
    """The text with `***` for the environment's secrets, also as `repr` and URLs spell them."""
    from urllib.parse import quote, quote_plus

    secrets: set[str] = set()
    for name, value in os.environ.items():
        secrets.update(re.findall(_URL_PASSWORD, value))
        if re.search(_SECRET_NAME, name):
            secrets.add(value.strip())
    spellings = {
        spelling
        for secret in secrets
        if len(secret) >= _SHORTEST_SECRET
        for raw in [os.fsencode(secret)]
        for spelling in (secret, repr(secret)[1:-1], repr(raw)[2:-1], quote(raw), quote_plus(raw))
    }
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, "***")
    return text


def describe(error: BaseException) -> str:
    """The exception's text, after its type unless that says nothing."""
    if isinstance(error, SystemExit):
        return f"sys.exit({'' if error.code is None else repr(error.code)}) was called"
    try:
        text = str(error).strip()
    except Exception:
        text = ""
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(describe, error.exceptions))
    if text and type(error) in (Exception, ValueError, RuntimeError, ToolError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """The nearest spelling, else the choices, else `otherwise`."""
    import difflib

    names = sorted(known)
    folded = {known.casefold(): known for known in names}
    if nearest := difflib.get_close_matches(name.casefold(), folded, n=1):
        return f'did you mean "{folded[nearest[0]]}"?'
    if not names:
        return otherwise
    return f"use one of: {', '.join(names[:_NAMES_SHOWN])}{', ...' if len(names) > _NAMES_SHOWN else ''}"
