"""The registry of handlers. To add one, write its module and add one line here; `docs/extending.md` has an example.

`chainwright validate` imports this package, so nothing in it may load Temporal's SDK or an HTTP client.
"""

from collections.abc import Mapping
from pkgutil import resolve_name

from .base import Handler

_REGISTERED = (
    "llm:LLM",
    "llm:AGENT",
    "noop:NOOP",
    "noop:RAISE_ERROR",
    "route:ROUTE",
    "chat:CHAT_COMPLETION",
    "execute_tool_calls:EXECUTE_TOOL_CALLS",
    "tools:TOOLS",
    "approval:APPROVAL",
    "approval:ASK",
    "simulate:SIMULATE",
    "extract:EXTRACT",
    "call:CALL",
    "call:MAP",
    "parallel:PARALLEL",
    "undo:UNDO",
    "sleep:SLEEP",
    "wait:WAIT",
    "tool_chain:TOOL_CHAIN",
)

HANDLERS: Mapping[str, Handler] = {
    handler.name: handler for handler in (resolve_name(f"{__name__}.{entry}") for entry in _REGISTERED)
}
