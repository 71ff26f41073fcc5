"""A provider's entry in `tools_policies`. A value that cannot be read is an error: a default might allow more."""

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


def check_spelling(entry: Mapping[str, str]) -> None:
    """Other keys may be another program's, but a misspelt restriction would allow everything."""
    for key in sorted(entry.keys() - _RESTRICTIONS):
        if near := difflib.get_close_matches(key[:100].lower(), _RESTRICTIONS, 1, 0.8):
            raise ToolError(f'tools_policies has no key "{clip(key, 100)}"; did you mean "{near[0]}"?')


class ToolOptions:
    def __init__(self, entry: Mapping[str, str]) -> None:
        self._entry = entry

    def text(self, key: str) -> str:
        return self._entry.get(key, "").strip()

    def words(self, key: str, default: str = "") -> list[str]:
        return [word.strip() for word in self._entry.get(key, default).split(",") if word.strip()]

    def flag(self, key: str, default: bool) -> bool:
        if not (text := self.text(key).lower()):
            return default
        if text not in _FLAGS:
            raise self.fault(key, 'write "true" or "false"')
        return _FLAGS[text]

    def number(self, key: str, default: float) -> float:
        try:
            number = float(self.text(key) or default)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise self.fault(key, f'write a number, such as "{default}"')
        return number

    def limit(self, key: str, default: int, most: int = limits.VALUE_BYTES) -> int:
        """0 or less asks for as much as there can be."""
        number = math.ceil(self.number(key, default))
        return min(number, most) if number > 0 else most

    def fault(self, key: str, fix: str) -> ToolError:
        return ToolError(f'{key} in tools_policies cannot be "{clip(self.text(key), 200)}"; {fix}')
