"""The registry of wire protocols: the HTTP APIs that model servers offer, such as OpenAI's Chat Completions.

To add one:

1. Write a module here that defines a `WireProtocol` (see `base.py`): a function that builds the request's JSON body,
   and a `ReplyDecoder` subclass that reads the response. `ollama.py` is the shortest real one.
2. Add one line, "module:CONSTANT", to the list below.

Users can then set `protocol = "its name"` under `[backends.NAME]` in `chainwright.toml`. A protocol does no I/O:
`HttpBackend` handles connections, API keys and error statuses. `docs/extending.md` has a complete example.
"""

from collections.abc import Mapping
from pkgutil import resolve_name

from .base import WireProtocol

_REGISTERED = (
    "openai_chat:CHAT",
    "openai_responses:RESPONSES",
    "anthropic:ANTHROPIC",
    "gemini:GEMINI",
    "ollama:OLLAMA",
)

PROTOCOLS: Mapping[str, WireProtocol] = {
    protocol.name: protocol for protocol in (resolve_name(f"{__name__}.{entry}") for entry in _REGISTERED)
}
