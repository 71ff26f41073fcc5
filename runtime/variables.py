"""References to environment variables in settings and in `mcp.json`: `${NAME}`, `${env:NAME}`, `${NAME:-default}`."""

import re
from collections.abc import Mapping

from .secrets import declare_secret, is_secret_variable

_REFERENCE = re.compile(r"\$\{(?:env:)?([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}")
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")


class UnsetVariableError(LookupError):
    """A reference without a default names a variable that is unset or empty. The message is the variable's name."""


def expand_variables(text: str, environ: Mapping[str, str], *, under: str = "") -> str:
    """Return the text with its references replaced.

    A value is masked from now on if the variable's name, or the header or key that it goes `under`, marks a secret.
    """

    def value_of(reference: re.Match[str]) -> str:
        name, default = reference.groups()
        if not (value := environ.get(name, "").strip("\r\n")):
            if default is None:
                raise UnsetVariableError(name)
            return default
        if is_secret_variable(name, value) or is_secret_variable(under.replace("-", "_"), value):
            declare_secret(value)
        return value

    return _REFERENCE.sub(value_of, text)


def has_reference(text: str) -> bool:
    return bool(_REFERENCE.search(text))


def invalid_reference(text: str) -> str | None:
    """Return the first `${…}` that is not a reference to a variable, such as an editor's `${input:token}`."""
    found = re.search(r"\$\{[^}]{0,60}\}?", _REFERENCE.sub("", text))
    return found and found[0]


def is_valid_header(name: str, value: str) -> bool:
    """Return whether HTTP allows this header. Check first, because an HTTP client's error would quote the value."""
    return bool(_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value))
