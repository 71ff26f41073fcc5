"""Which failures leave it unknown whether a call took effect."""

import re

from .errors import NoAnswerError, ToolError

NO_ANSWER_STATUSES = frozenset({408, 499, 502, 504, 520, 521, 522, 523, 524, 598, 599})
"""With these, a gateway says that it gave up on the service, which may have done the work all the same."""

# By name, since any HTTP, database or mail client may be in use, and none is imported here.
_NOT_SENT = re.compile(r"Connect(ion)?Timeout|ConnectError|ClientConnector|PoolTimeout|NewConnection|^URLError$")
_CUT_OFF = re.compile(
    r"Timeout|TimedOut|DeadlineExceeded|ConnectionReset|ConnectionAborted|BrokenPipe|Disconnected|IncompleteRead"
    r"|ChunkedEncoding|SSLEOF|^(Read|Write|RemoteProtocol|ClientPayload)Error$"
)


def after_redirect(method: str, status: int) -> str:
    """How to begin the `NoAnswerError` if a write that got this status leads to no result. Empty if there is no doubt.

    A service may act and then redirect. Only a permanent redirect says that it did not.
    """
    return f"the {method} was sent and redirected with HTTP {status}" if status in (302, 303, 307) else ""


def failure_of(error: BaseException, message: str) -> ToolError:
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
