"""The Sprig functions that we take from the gotpl library: randomness, paths, URLs, versions and cryptography.

Few templates use them, and gotpl is slow to import, so it is imported on the first call rather than by every template
process.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from ..context import check_bytes
from ..errors import FunctionError
from ..fmt import quote
from ..values import GoStruct, SemVer, Uint64

_UNCHANGED = "hello shuffle uuidv4 urlJoin base dir ext clean isAbs osBase osDir osExt osClean osIsAbs"
_RANDOM_TEXT = "randAlpha randAlphaNum randAscii randBytes randNumeric"
_CRYPTOGRAPHY = """bcrypt htpasswd derivePassword encryptAES decryptAES buildCustomCert genPrivateKey genCA genCAWithKey
    genSelfSignedCert genSelfSignedCertWithKey genSignedCert genSignedCertWithKey"""


def call_gotpl(name: str, *arguments: Any) -> Any:
    """Call gotpl's implementation of a Sprig function, and raise the error if it returns one."""
    from gotpl import FunctionResult

    result = _sprig_functions()[name](*arguments)
    if not isinstance(result, FunctionResult):
        return result
    if result.error:
        raise result.error
    return result.value


@cache
def _sprig_functions() -> Mapping[str, Callable[..., Any]]:
    from gotpl.funcs.sprig import text_func_map

    return text_func_map()


def _random_text(name: str, count: int) -> str:
    check_bytes(count)
    return call_gotpl(name, count)


def _random_int(low: int, high: int) -> int:
    if high <= low:
        raise FunctionError("the second number must be above the first")
    return call_gotpl("randInt", low, high)


def _parse(name: str, expected: str, *texts: str) -> Any:
    """Call a function that parses its arguments. `expected` describes them for the error message."""
    try:
        return call_gotpl(name, *texts)
    except ValueError:
        given = " and ".join(quote(text[:100]) for text in texts)
        raise FunctionError(f"expected {expected}, but got {given}") from None


def _cryptography(name: str, *values: Any) -> Any:
    """Call a function that returns text or a certificate, and that may take a certificate."""
    try:
        result: Any = call_gotpl(name, *(value.origin if isinstance(value, GoStruct) else value for value in values))
    except RuntimeError as error:
        if isinstance(error.__cause__, ImportError):
            raise FunctionError('a library is missing; run pip install "gotpl[crypto]" on the worker') from None
        raise
    if hasattr(result, "Cert"):
        return GoStruct("sprig.certificate", {"Cert": result.Cert, "Key": result.Key}, result)
    return result


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(call_gotpl, name) for name in _UNCHANGED.split()},
    **{name: partial(_random_text, name) for name in _RANDOM_TEXT.split()},
    **{name: partial(_cryptography, name) for name in _CRYPTOGRAPHY.split()},
    "randInt": _random_int,
    "urlParse": partial(_parse, "urlParse", "a URL"),
    "semver": lambda text: SemVer(_parse("semver", "a version such as 1.2.3", text)),
    "semverCompare": partial(_parse, "semverCompare", "a constraint such as >=1.2 and a version such as 1.2.3"),
}

METHODS: dict[type, dict[str, tuple[str, Callable[..., Any]]]] = {
    SemVer: {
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
