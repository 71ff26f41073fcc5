"""Path patterns, translated for RE2, which matches in linear time."""

import posixpath
import re
from functools import lru_cache
from typing import Any

PATTERN_CHARS = 4_096
ALTERNATIVES = 1_024

_BRACE_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|(?<![^/])\*\*+/|/\*\*+\Z|\*+|.", re.DOTALL)
_MEMBER = re.compile(r"(\\.|.)(?:-(\\.|.))?", re.DOTALL)


class GlobError(ValueError):
    """The message says what is wrong with the pattern and what to do."""


def cleaned(path: str) -> str:
    """The path without `.`, `..` and doubled slashes, as far as its text tells."""
    # Some releases of Python cut a path short at a NUL.
    return posixpath.normpath(path.replace("\0", "\ufffd")).replace("//", "/", 1)


def check_glob(pattern: str) -> None:
    """Raises `GlobError`."""
    for any_case in (False, True):
        _compiled(pattern, any_case)


def glob_matches(pattern: str, path: str, *, any_case: bool = False) -> bool:
    return _compiled(pattern, any_case).fullmatch(path.encode(errors="replace")) is not None


@lru_cache(maxsize=1024)
def _compiled(pattern: str, any_case: bool) -> Any:
    import re2  # Slow to import, and many policies do without it.

    if len(pattern) > PATTERN_CHARS:
        raise GlobError(f"it is longer than {PATTERN_CHARS:,} characters; split the rule")
    options = re2.Options()
    options.log_errors = False
    options.dot_nl = True
    options.case_sensitive = not any_case
    expression = "|".join("".join(map(_translated, _TOKEN.findall(cleaned(one)))) for one in _alternatives(pattern))
    try:
        return re2.compile(expression.encode(), options)
    except re2.error:
        raise GlobError("it is too complex; split the rule") from None


def _alternatives(pattern: str) -> list[str]:
    """The pattern with its braces multiplied out, since each alternative is cleaned as a path of its own."""
    current = [""]
    groups: list[tuple[list[str], list[str]]] = []
    for token in _BRACE_TOKEN.findall(pattern):
        if token == "{":
            groups.append((current, []))
            current = [""]
        elif token == "," and groups:
            groups[-1][1].extend(current)
            current = [""]
        elif token == "}":
            if not groups:
                raise GlobError('a "}" has no "{"; write "[}]" for the character itself')
            heads, tails = groups.pop()
            if len(heads) * (len(tails) + len(current)) > ALTERNATIVES:
                raise GlobError(f"its braces make more than {ALTERNATIVES:,} patterns; split the rule")
            current = [head + tail for head in heads for tail in tails + current]
        else:
            current = [head + token for head in current]
    if groups:
        raise GlobError('a "{" is never closed; add "}"')
    return current


def _translated(token: str) -> str:
    if token == "[":
        raise GlobError('a "[" is never closed; add "]", or write "[[]" for the character itself')
    if token == "\\" or (token[0] == "\\" and token[1].isalnum()):
        raise GlobError('a backslash only escapes punctuation; separate folders with "/"')
    if token[0] == "[":
        return _class(token[1:-1])
    if "**" in token:
        return "(?:/.*)?" if token[0] == "/" else "(?:.*/)?" if token[-1] == "/" else ".*"
    return {"*": "[^/]*", "?": "[^/]"}.get(token) or _literal(token)


def _class(body: str) -> str:
    negated = body.startswith(("^", "!"))
    ranges = [(low[-1], (high or low)[-1]) for low, high in _MEMBER.findall(body[negated:])]
    if not ranges or any(low > high for low, high in ranges):
        raise GlobError('a "[...]" is empty or has a range that runs backwards; write it like "[a-z]"')
    return f"[{'^/' if negated else ''}{''.join(f'{_literal(low)}-{_literal(high)}' for low, high in ranges)}]"


def _literal(token: str) -> str:
    return f"\\x{{{ord(token[-1]):x}}}"
