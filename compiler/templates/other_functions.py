"""Sprig's functions for randomness, versions, URLs and cryptography, which gotpl implements."""

from collections.abc import Callable
from typing import Any

from gotpl.funcs.sprig import crypto, text_func_map
from gotpl.runtime.results import unwrap_function_result

from .errors import CallError
from .model import Record, Uint64, Version
from .printing import quote
from .rendering import check_bytes

_SPRIG = text_func_map()
_CRYPTOGRAPHY = (
    *("bcrypt", "htpasswd", "derivePassword", "encryptAES", "decryptAES", "buildCustomCert", "genPrivateKey", "genCA"),
    *("genCAWithKey", "genSelfSignedCert", "genSelfSignedCertWithKey", "genSignedCert", "genSignedCertWithKey"),
)


def _random_text(name: str) -> Callable[[int], Any]:
    def draw(count: int) -> Any:
        check_bytes(count)
        return unwrap_function_result(_SPRIG[name](count))

    return draw


def _random_int(low: int, high: int) -> Any:
    if high <= low:
        raise CallError("the second number must be above the first")
    return _SPRIG["randInt"](low, high)


def _parsing(name: str, expected: str) -> Callable[..., Any]:
    def parse(*texts: str) -> Any:
        try:
            return unwrap_function_result(_SPRIG[name](*texts))
        except ValueError:
            raise CallError(f"expected {expected}, but got {' and '.join(quote(t[:100]) for t in texts)}") from None

    return parse


def _cryptographic(name: str) -> Callable[..., Any]:
    def run(*values: Any) -> Any:
        try:
            result = unwrap_function_result(_SPRIG[name](*(v.origin if isinstance(v, Record) else v for v in values)))
        except RuntimeError as error:
            if isinstance(error.__cause__, ImportError):
                raise CallError('a library is missing; run pip install "gotpl[crypto]" on the worker') from None
            raise
        if isinstance(result, crypto.Certificate):
            return Record("sprig.certificate", {"Cert": result.Cert, "Key": result.Key}, result)
        return result

    return run


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _random_text(name) for name in ("randAlpha", "randAlphaNum", "randAscii", "randBytes", "randNumeric")},
    **{name: _SPRIG[name] for name in ("shuffle", "uuidv4", "urlJoin")},
    **{name: _cryptographic(name) for name in _CRYPTOGRAPHY},
    "randInt": _random_int,
    "urlParse": _parsing("urlParse", "a URL"),
    "semver": lambda text: Version(_parsing("semver", "a version such as 1.2.3")(text)),
    "semverCompare": _parsing("semverCompare", "a constraint such as >=1.2 and a version such as 1.2.3"),
}

METHODS: dict[type, dict[str, tuple[str, Callable[..., Any]]]] = {
    Version: {
        "Major": ("", lambda version: Uint64(version.parsed.Major)),
        "Minor": ("", lambda version: Uint64(version.parsed.Minor)),
        "Patch": ("", lambda version: Uint64(version.parsed.Patch)),
        "Prerelease": ("", lambda version: version.parsed.Prerelease()),
        "Metadata": ("", lambda version: version.parsed.Metadata()),
        "Original": ("", lambda version: version.parsed.Original()),
        "String": ("", str),
        "Compare": ("version", lambda version, other: version.parsed.Compare(other.parsed)),
        "LessThan": ("version", lambda version, other: version.parsed < other.parsed),
        "GreaterThan": ("version", lambda version, other: version.parsed > other.parsed),
        "Equal": ("version", lambda version, other: version.parsed == other.parsed),
    }
}
