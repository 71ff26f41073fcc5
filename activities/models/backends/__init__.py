"""The registry of backends that do not use HTTP, such as a local program. For an HTTP API, see `protocols/` instead.

To add one, write a module here with a subclass of `base.ModelBackend`, and add one line below. The line's key becomes
a provider name, as in `model = "claude-cli/opus"`. Every other provider uses `HttpBackend`.
"""

from collections.abc import Mapping
from pkgutil import resolve_name

from .base import ModelBackend

_REGISTERED = {
    "claude-cli": "claude_cli:ClaudeCliBackend",
}

BACKENDS: Mapping[str, type[ModelBackend]] = {
    provider: resolve_name(f"{__name__}.{entry}") for provider, entry in _REGISTERED.items()
}
