"""The errors of tool calls, and the rules for when a failed call may still have taken effect.

Handlers and tool processes import this module, so it must stay free of httpx, Temporal and Pydantic.
"""

import re
from collections.abc import Iterable

from ...runtime.secrets import mask_call_error
from ...schemas import limits
from ...schemas.text import valid_unicode

NO_ANSWER_STATUSES = frozenset({408, 499, 502, 504, 520, 521, 522, 523, 524, 598, 599})
"""HTTP statuses that mean a gateway gave up waiting. The service behind it may have done the work anyway."""

# Exceptions are matched by class name, because a tool may use any HTTP, database or mail client.
_NOT_SENT = re.compile(r"Connect(ion)?Timeout|ConnectError|ClientConnector|PoolTimeout|NewConnection|^URLError$")
_INTERRUPTED = re.compile(
    r"Timeout|TimedOut|DeadlineExceeded|ConnectionReset|ConnectionAborted|BrokenPipe|Disconnected|IncompleteRead"
    r"|ChunkedEncoding|SSLEOF|^(Read|Write|RemoteProtocol|ClientPayload)Error$"
)
_MAX_NAMES_SHOWN = 20


class ToolError(Exception):
    """A tool call failed. The message is safe to store and to show to a model: valid, bounded and without secrets."""

    def __init__(self, message: str) -> None:
        text = valid_unicode(mask_call_error(message))
        super().__init__(text if len(text) <= limits.ERROR_CHARS else text[: limits.ERROR_CHARS - 1] + "…")


class NoAnswerError(ToolError):
    """The outcome is unknown: the call may have taken effect, but no answer says so. A tool may raise this itself."""


class ConnectionLostError(NoAnswerError):
    """The connection to the tool's server was lost during the call. Unlike a crash or a timeout, this may not recur."""


class DeniedError(ToolError):
    """The policy denied a tool in a `tool_chain`."""

    tool = ""
    steps_run = 0
    """How many steps had run by then, completely or in part."""


class MissingVariableError(ToolError):
    """A provider needs an environment variable that this worker lacks. Nothing was called."""


def describe(error: BaseException) -> str:
    """Return an exception's message, prefixed with its type unless the type is a generic one."""
    if isinstance(error, SystemExit):
        return f"sys.exit({'' if error.code is None else repr(error.code)}) was called"
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(describe, error.exceptions))
    try:
        text = str(error).strip()
    except Exception:
        text = ""
    if text and type(error) in (Exception, ValueError, RuntimeError, ToolError, NoAnswerError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """Return a hint for an unknown name: the closest known name, else all of them, else `otherwise`."""
    import difflib  # Imported here so that tool processes start quickly.

    names = sorted(known)
    by_folded = {each.casefold(): each for each in names}
    if closest := difflib.get_close_matches(name.casefold(), by_folded, n=1):
        return f'did you mean "{by_folded[closest[0]]}"?'
    if not names:
        return otherwise
    return f"use one of: {', '.join(names[:_MAX_NAMES_SHOWN])}{', ...' if len(names) > _MAX_NAMES_SHOWN else ''}"


def redirect_note(method: str, status: int) -> str:
    """Return the prefix of the `NoAnswerError` for a redirected write that later fails, or "" if it had no effect.

    A service may act first and then redirect. Only a permanent redirect says that it did not act.
    """
    return f"the {method} was sent and redirected with HTTP {status}" if status in (302, 303, 307) else ""


def tool_error_from(error: BaseException, message: str) -> ToolError:
    """Return the error to report for an exception that a Python tool raised."""
    return NoAnswerError(message) if _leaves_outcome_unknown(error) else ToolError(message)


def _leaves_outcome_unknown(error: BaseException) -> bool:
    """Check the exception and its causes, outermost first, as far as a traceback would show them."""
    pending, seen = [error], set[int]()
    while pending:
        if id(error := pending.pop()) in seen:
            continue
        seen.add(id(error))
        class_names = [cls.__name__ for cls in type(error).__mro__]
        if isinstance(error, NoAnswerError) or _http_status(error) in NO_ANSWER_STATUSES:
            return True
        if any(map(_NOT_SENT.search, class_names)):
            continue
        if any(map(_INTERRUPTED.search, class_names)) or not isinstance(error, Exception):
            return True
        cause = error.__cause__ if error.__suppress_context__ else error.__context__
        pending += [cause] if cause is not None else []
        pending += error.exceptions if isinstance(error, BaseExceptionGroup) else []
    return False


def _http_status(error: BaseException) -> int | None:
    """Return the HTTP status from wherever httpx, requests, urllib, aiohttp and the SDKs built on them keep it."""
    try:
        objects = (error, getattr(error, "response", None))
        values = [getattr(each, name, None) for each in objects for name in ("status_code", "status", "http_status")]
    except Exception:
        return None  # A property of the tool's own exception class failed.
    return next((value for value in values if isinstance(value, int)), None)
