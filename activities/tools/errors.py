"""How a tool's failure is put into words."""

import re
from collections.abc import Iterable

from ...runtime.secrets import mask_call_error, mask_secrets
from ...schemas import limits
from ...schemas.text import valid_unicode

__all__ = [
    "ConnectionLostError",
    "MissingVariableError",
    "NoAnswerError",
    "ToolError",
    "describe",
    "mask_secrets",
    "suggest",
]

_NAMES_SHOWN = 20


class ToolError(Exception):
    """A call failed. The message is fit to store and to show to a model: valid text, bounded, without secrets."""

    def __init__(self, message: str) -> None:
        text = valid_unicode(mask_call_error(message))
        super().__init__(text if len(text) <= limits.ERROR_CHARS else text[: limits.ERROR_CHARS - 1] + "…")


class NoAnswerError(ToolError):
    """The call may have taken effect, and no answer says what happened. A tool may raise this itself."""


class ConnectionLostError(NoAnswerError):
    """The tool's server was lost during the call. Unlike a crash or a timeout, that may not happen a second time."""


class DeniedError(ToolError):
    """The policy refused a tool in a `tool_chain`."""

    tool = ""
    steps_run = 0
    """How many of the steps had run by then, in whole or in part."""


class MissingVariableError(ToolError):
    """A provider needs a variable that this worker's environment lacks. Nothing was called."""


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
    if text and type(error) in (Exception, ValueError, RuntimeError, ToolError, NoAnswerError):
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


NO_ANSWER_STATUSES = frozenset({408, 499, 502, 504, 520, 521, 522, 523, 524, 598, 599})
"""With these, a gateway says that it gave up on the service, which may have done the work all the same."""

# By name, since any HTTP, database or mail client may be in use, and none is imported here.
_NOT_SENT = re.compile(r"Connect(ion)?Timeout|ConnectError|ClientConnector|PoolTimeout|NewConnection|^URLError$")
_CUT_OFF = re.compile(
    r"Timeout|TimedOut|DeadlineExceeded|ConnectionReset|ConnectionAborted|BrokenPipe|Disconnected|IncompleteRead"
    r"|ChunkedEncoding|SSLEOF|^(Read|Write|RemoteProtocol|ClientPayload)Error$"
)


def redirect_note(method: str, status: int) -> str:
    """How to begin the `NoAnswerError` if a write that got this status leads to no result. Empty if there is no doubt.

    A service may act and then redirect. Only a permanent redirect says that it did not.
    """
    return f"the {method} was sent and redirected with HTTP {status}" if status in (302, 303, 307) else ""


def tool_error_from(error: BaseException, message: str) -> ToolError:
    """The error of a call that ended because this exception escaped from a Python tool."""
    return NoAnswerError(message) if _was_not_answered(error) else ToolError(message)


def _was_not_answered(error: BaseException) -> bool:
    """The exceptions that it was raised from count too, outermost first, as far as a traceback shows them."""
    pending, seen = [error], set[int]()
    while pending:
        if id(error := pending.pop()) in seen:
            continue
        seen.add(id(error))
        names = [kind.__name__ for kind in type(error).__mro__]
        if isinstance(error, NoAnswerError) or _status_of(error) in NO_ANSWER_STATUSES:
            return True
        if any(map(_NOT_SENT.search, names)):
            continue
        if any(map(_CUT_OFF.search, names)) or not isinstance(error, Exception):
            return True
        cause = error.__cause__ if error.__suppress_context__ else error.__context__
        pending += [cause] if cause is not None else []
        pending += error.exceptions if isinstance(error, BaseExceptionGroup) else []
    return False


def _status_of(error: BaseException) -> int | None:
    """The HTTP status, wherever httpx, requests, urllib, aiohttp and the SDKs built on them keep it."""
    try:
        holders = (error, getattr(error, "response", None))
        found = [getattr(each, name, None) for each in holders for name in ("status_code", "status", "http_status")]
    except Exception:
        return None  # A property of the tool's own exception failed.
    return next((status for status in found if isinstance(status, int)), None)
