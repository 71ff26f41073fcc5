"""How a tool's failure is put into words."""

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
