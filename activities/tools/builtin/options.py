"""Reads a built-in provider's options, which are its entry in a task's `tools_policies`."""

import difflib
import math
from collections.abc import Mapping

from ....schemas import limits
from ....schemas.text import clip
from ..errors import ToolError

_FLAGS = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}
_RESTRICTIONS = (
    *("_allowed_commands", "_allowed_dir", "_allowed_hosts", "_allowed_schemes"),
    *("_denied_commands", "_denied_hosts", "_denied_path_substrings", "_disallow_redirects"),
)


def check_option_names(entry: Mapping[str, str]) -> None:
    """Raise if a key looks like a misspelt restriction, which would otherwise allow everything.

    Other unknown keys are ignored, because they may be meant for another program.
    """
    for key in sorted(entry.keys() - _RESTRICTIONS):
        if closest := difflib.get_close_matches(key[:100].lower(), _RESTRICTIONS, 1, 0.8):
            raise ToolError(f'tools_policies has no key "{clip(key, 100)}"; did you mean "{closest[0]}"?')


class ToolOptions:
    """Typed access to options, which are all text. An invalid value raises, since a default might allow more."""

    def __init__(self, entry: Mapping[str, str]) -> None:
        self._entry = entry

    def text(self, key: str) -> str:
        return self._entry.get(key, "").strip()

    def values(self, key: str, default: str = "") -> list[str]:
        """Return the items of a comma-separated list."""
        return [word.strip() for word in self._entry.get(key, default).split(",") if word.strip()]

    def flag(self, key: str, default: bool) -> bool:
        if not (text := self.text(key).lower()):
            return default
        if text not in _FLAGS:
            raise self.invalid(key, 'write "true" or "false"')
        return _FLAGS[text]

    def number(self, key: str, default: float) -> float:
        try:
            number = float(self.text(key) or default)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise self.invalid(key, f'write a number, such as "{default}"')
        return number

    def limit(self, key: str, default: int, maximum: int = limits.VALUE_BYTES) -> int:
        """Return a limit of at most `maximum`. A value of 0 or less selects the maximum."""
        number = math.ceil(self.number(key, default))
        return min(number, maximum) if number > 0 else maximum

    def invalid(self, key: str, advice: str) -> ToolError:
        """Return the error for an option whose value cannot be used."""
        return ToolError(f'{key} in tools_policies cannot be "{clip(self.text(key), 200)}"; {advice}')
