"""The secrets in this process's environment, and keeping them out of what is stored, logged or shown.

Masking catches a secret that is echoed: as it is, or as JSON, `repr` and URLs spell it. Code that means to leak one
can always disguise it. Text that a call was given is no echo: whoever gave it knows it already.
"""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

MASK = "***"

_SECRET_NAME = re.compile(
    r"(?i)SECRET|PASSW|PASSPHRASE|CREDENTIAL"
    r"|(KEY|TOKEN|AUTH|AUTHORIZATION|HEADER|COOKIE|DSN|_PASS|_PWD|_PAT)S?(?![A-Z])"
)
_ABOUT_A_SECRET = re.compile(
    r"(?i)_(ID|NAME|USER|USERNAME|EMAIL|PATH|FILE|DIR|SOCK|URL|URI|HOST|DOMAIN|ENDPOINT|MODE|TYPE|METHOD|PREFIX|ENV)$"
)
_SURELY_SECRET_NAME = re.compile(
    r"(?i)SECRET|PASSW|PASSPHRASE|(API|ACCESS|PRIVATE|SIGNING|ENCRYPTION|MASTER|LICEN[CS]E)_?KEY"
    r"|(TOKEN|AUTH|AUTHORIZATION|COOKIE|CREDENTIAL|DSN|_PASS|_PWD|_PAT)S?_?\d*$"
)
_WORD = re.compile(r"(?:[A-Z]{1,15}|[A-Z]?[a-z]{1,15}|[A-Z]?[a-z]{3,15}(?:[A-Z][a-z]{1,15}){1,3})\d{0,2}|\d{0,4}")
_PLACEHOLDER = re.compile(
    r"(?i)lm-studio|not[-_]needed|(sk-)?no-key-required|change[-_]me|your[-_]api[-_]key([-_]here)?"
)
"""What the manuals of local servers, and sample files, tell people to set."""
_WORD_OR_NUMBER = re.compile(r".{0,7}|[A-Za-z][a-z]{0,14}|[\d.]{0,11}")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{32,}=*")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_AFTER_A_SCHEME = re.compile(r"(?i)\b(?:bearer|basic|token)(?: |%20)([^\s,;]+)")
_SHORTEST = 6
"""Masking a shorter value, such as `true` or `4096`, would garble ordinary text."""
_SHORTEST_LINE = 32

_Spellings = Mapping[str, str]
"""Each spelling with the secret that it spells."""

_declared: set[str] = set()
_given = ContextVar[list[Any] | None]("given", default=None)


def declare_secret(value: str | None) -> None:
    """Mask a credential from now on, whatever the name of the variable that it came from."""
    if value:
        _declared.add(value)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _ABOUT_A_SECRET.search(name)


def is_secret_variable(name: str, value: str) -> bool:
    """Many a key opens nothing. Under a name such as `SORT_KEY`, only a value that is not made of words counts."""
    if not is_secret_name(name):
        return False
    return bool(_SURELY_SECRET_NAME.search(name)) or not all(map(_WORD.fullmatch, re.split(r"[-_.,:/ ]", value)))


def declare_password(address: str | None) -> None:
    for password in _URL_PASSWORD.findall(address or ""):
        declare_secret(password)


def mask_secrets(text: str) -> str:
    """For errors and logs: the text with `***` for everything in the environment that may be a secret."""
    return _masked(text, _spellings(in_data=False))


@contextmanager
def given_to_call(*data: Any) -> Iterator[None]:
    """Tell `mask_call_error` what the call that runs in this block was given."""
    token = _given.set(given := list(data))
    try:
        yield
    finally:
        # A task that the call has started keeps a copy of the context, and may go on to serve other runs.
        given.clear()
        _given.reset(token)


def mask_call_error(text: str) -> str:
    """Mask as `mask_secrets` does, except for the text that the current call was given."""
    return _masked(text, _not_given(_found_in(text, _spellings(in_data=False)), _given.get(), in_data=False))


def mask_data(data: Any, given: Any = None) -> Any:
    """For results: plain JSON data with `***` for each secret in its text and its keys, unless `given` holds it too.

    A value that data may hold by chance is left: `POSTGRES_PASSWORD=postgres` must not rewrite a page on databases.
    """
    found = _not_given(_found_in(data, _spellings(in_data=True)), given, in_data=True)
    return _masked_tree(data, found) if found else data


def masking_warning(what: str) -> str:
    """A run's warning. What was taken for a secret may have been data, so no change to a result is silent."""
    return f"{what} held the value of a secret in the worker's environment or settings, and has {MASK} in its place"


def mask_logs(logger: logging.Logger) -> None:
    """Mask all that the logger's handlers write, tracebacks and other libraries' lines included."""
    for handler in logger.handlers:
        handler.setFormatter(_Masking(handler.formatter or logging.Formatter()))


class _Masking(logging.Formatter):
    def __init__(self, inner: logging.Formatter) -> None:
        super().__init__()
        self._inner = inner

    def format(self, record: logging.LogRecord) -> str:
        return mask_secrets(self._inner.format(record))


def _found_in(data: Any, spellings: _Spellings) -> _Spellings:
    if isinstance(data, str) or not spellings:
        return {each: secret for each, secret in spellings.items() if each in data}
    # Searching the whole as one text is many times faster than a walk, and nearly always finds nothing.
    whole = json.dumps(data, ensure_ascii=False)
    return {each: secret for each, secret in spellings.items() if json.dumps(each, ensure_ascii=False)[1:-1] in whole}


def _not_given(found: _Spellings, given: Any, *, in_data: bool) -> _Spellings:
    """Leave out the secrets that `given` holds whole, in any spelling."""
    if not found or not given:
        return found
    known = set(_found_in(given, _spellings(in_data=in_data)).values())
    return {each: secret for each, secret in found.items() if secret not in known}


def _masked_tree(data: Any, spellings: _Spellings) -> Any:
    if isinstance(data, str):
        return _masked(data, spellings)
    if isinstance(data, list):
        return [_masked_tree(item, spellings) for item in data]
    if isinstance(data, dict):
        return {_masked(key, spellings): _masked_tree(item, spellings) for key, item in data.items()}
    return data


def _masked(text: str, spellings: _Spellings) -> str:
    for spelling in spellings:
        text = text.replace(spelling, MASK)
    return text


def _spellings(*, in_data: bool) -> _Spellings:
    return _spellings_of(tuple(os.environ.items()), frozenset(_declared), in_data)


@lru_cache(maxsize=4)
def _spellings_of(environment: tuple[tuple[str, str], ...], declared: frozenset[str], in_data: bool) -> _Spellings:
    """Longest first, so that a secret which contains another goes whole."""
    from urllib.parse import quote, quote_plus

    values = [
        *declared,
        *(v for n, v in environment if (is_secret_variable(n, v) if in_data else _SECRET_NAME.search(n))),
    ]
    passwords = [password for _, value in environment for password in _URL_PASSWORD.findall(value)]
    spellings = {
        spelling: secret
        for secret in (*_with_parts(values), *passwords)
        if len(secret) >= _SHORTEST and not (in_data and _is_ordinary(secret))
        for raw, escaped in [(os.fsencode(secret), json.dumps(secret)[1:-1])]
        for spelling in (
            *(secret, repr(secret)[1:-1], repr(raw)[2:-1]),
            *(escaped, escaped.replace("/", "\\/"), json.dumps(secret, ensure_ascii=False)[1:-1]),
            *(quote(raw), quote(raw, safe=""), quote_plus(raw)),
        )
    }
    return {spelling: spellings[spelling] for spelling in sorted(spellings, key=len, reverse=True)}


def _is_ordinary(value: str) -> bool:
    is_path = value.startswith(("/", "./", "~/")) and not _BASE64.fullmatch(value)
    return is_path or bool(_WORD_OR_NUMBER.fullmatch(value) or _PLACEHOLDER.fullmatch(value))


def _with_parts(values: Iterable[str]) -> Iterable[str]:
    """A token is echoed without its `Bearer`, and a private key is logged a line at a time."""
    for value in map(str.strip, values):
        yield value
        yield from _AFTER_A_SCHEME.findall(value)
        yield from (line for line in value.splitlines() if len(line) >= _SHORTEST_LINE and " " not in line)
