"""Finds the secrets in this process's environment, and masks them in what is stored, logged or shown.

Masking catches a secret that is echoed, either as it is or escaped as in JSON, `repr` or a URL. Code that means to leak
one can always disguise it. Text that a call was given is not masked in its result, since the caller knows it already.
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
from urllib.parse import quote, quote_plus

MASK = "***"

# The names of variables that may hold a secret, that only describe one, and that certainly hold one.
_MAYBE_SECRET_NAME = re.compile(
    r"(?i)SECRET|PASSW|PASSPHRASE|CREDENTIAL|^CHAINWRIGHT_NOTIFY"
    r"|(KEY|TOKEN|AUTH|AUTHORIZATION|HEADER|COOKIE|DSN|_PASS|_PWD|_PAT)S?(?![A-Z])"
)
_DESCRIPTIVE_NAME = re.compile(
    r"(?i)_(ID|NAME|USER|USERNAME|EMAIL|PATH|FILE|DIR|SOCK|URL|URI|HOST|DOMAIN|ENDPOINT|MODE|TYPE|METHOD|PREFIX|ENV)$"
)
_CERTAIN_SECRET_NAME = re.compile(
    r"(?i)SECRET|PASSW|PASSPHRASE|(API|ACCESS|PRIVATE|SIGNING|ENCRYPTION|MASTER|LICEN[CS]E)_?KEY|^CHAINWRIGHT_NOTIFY"
    r"|(TOKEN|AUTH|AUTHORIZATION|COOKIE|CREDENTIAL|DSN|_PASS|_PWD|_PAT)S?_?\d*$"
)
_WORD = re.compile(r"(?:[A-Z]{1,15}|[A-Z]?[a-z]{1,15}|[A-Z]?[a-z]{3,15}(?:[A-Z][a-z]{1,15}){1,3})\d{0,2}|\d{0,4}")
# The dummy keys that sample files and the manuals of local model servers tell people to set.
_PLACEHOLDER = re.compile(
    r"(?i)lm-studio|not[-_]needed|(sk-)?no-key-required|change[-_]me|your[-_]api[-_]key([-_]here)?"
)
_WORD_OR_NUMBER = re.compile(r".{0,7}|[A-Za-z][a-z]{0,14}|[\d.]{0,11}")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{32,}=*")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_TOKEN_AFTER_SCHEME = re.compile(r"(?i)\b(?:bearer|basic|token)(?: |%20)([^\s,;]+)")
# Masking a shorter value, such as `true` or `4096`, would garble ordinary text.
_MIN_SECRET_CHARS = 6
_MIN_LINE_CHARS = 32

_Variants = Mapping[str, str]
"""Maps each form in which a secret may be echoed to that secret."""

declared_secrets: set[str] = set()
_call_input = ContextVar[list[Any] | None]("call_input", default=None)


def declare_secret(value: str | None) -> None:
    """Mask a credential from now on, whatever the name of the variable that it came from."""
    if value:
        declared_secrets.add(value)


def declare_password(url: str | None) -> None:
    """Mask the password in a URL from now on."""
    declared_secrets.update(_URL_PASSWORD.findall(url or ""))


def is_secret_name(name: str) -> bool:
    """Return whether a name such as `API_KEY` suggests a secret. `API_KEY_FILE` does not."""
    return bool(_MAYBE_SECRET_NAME.search(name)) and not _DESCRIPTIVE_NAME.search(name)


def is_secret_variable(name: str, value: str) -> bool:
    """Return whether a variable holds a secret. Under a vague name such as `SORT_KEY`, plain words do not count."""
    if not is_secret_name(name):
        return False
    return bool(_CERTAIN_SECRET_NAME.search(name)) or not all(map(_WORD.fullmatch, re.split(r"[-_.,:/ ]", value)))


def without_secrets(settings: Mapping[str, str], *, only_certain: bool = False) -> dict[str, str]:
    """Return vars or args with the value hidden wherever the name says that it is a secret.

    `only_certain` keeps those with a vague name such as `key`, which may be the very thing that a person approves.
    """
    return {
        name: MASK if is_secret_variable(name, "" if only_certain else value) else value
        for name, value in settings.items()
    }


def mask_secrets(text: str) -> str:
    """Return the text of an error or a log line with `***` for everything that may be a secret."""
    return _mask(text, _variants(for_data=False))


def mask_arriving(text: str) -> str:
    """Mask text that is still arriving, and leave out its end for as long as that could be the start of a secret."""
    variants = _variants(for_data=False)
    text = _mask(text, variants)
    for start in range(max(len(text) - max(map(len, variants), default=0), 0), len(text)):
        if any(variant.startswith(text[start:]) for variant in variants if variant[0] == text[start]):
            return text[:start]
    return text


@contextmanager
def given_to_call(*data: Any) -> Iterator[None]:
    """Tell `mask_call_error` what the call that runs in this block was given."""
    token = _call_input.set(given := list(data))
    try:
        yield
    finally:
        # A task that the call has created keeps a copy of the context, and may later serve other runs.
        given.clear()
        _call_input.reset(token)


def mask_call_error(text: str) -> str:
    """Mask as `mask_secrets` does, except for the text that the current call was given."""
    return _mask(text, _to_mask(text, _call_input.get(), _variants(for_data=False)))


def mask_data(data: Any, given: Any = None) -> Any:
    """Return a JSON result with `***` for each secret in its strings and keys, unless `given` holds that secret too.

    A value that data may hold by chance is left alone: `POSTGRES_PASSWORD=postgres` must not alter a page on databases.
    """
    found = _to_mask(data, given, _variants(for_data=True))
    return _mask_tree(data, found) if found else data


def masking_warning(subject: str) -> str:
    """Return the run's warning about a masked result. What looked like a secret may have been data."""
    return f"{subject} held the value of a secret in the worker's environment or settings, and has {MASK} in its place"


def mask_logs(logger: logging.Logger) -> None:
    """Mask all that the logger's handlers write, including tracebacks and other libraries' lines."""
    for handler in logger.handlers:
        handler.setFormatter(_MaskingFormatter(handler.formatter or logging.Formatter()))


class _MaskingFormatter(logging.Formatter):
    def __init__(self, inner: logging.Formatter) -> None:
        super().__init__()
        self._inner = inner

    def format(self, record: logging.LogRecord) -> str:
        return mask_secrets(self._inner.format(record))


def _to_mask(data: Any, given: Any, variants: _Variants) -> _Variants:
    """Return the variants that occur in `data`, except those of a secret that `given` holds whole, in any form."""
    found = _find(data, variants)
    if not found or not given:
        return found
    known = set(_find(given, variants).values())
    return {variant: secret for variant, secret in found.items() if secret not in known}


def _find(data: Any, variants: _Variants) -> _Variants:
    if isinstance(data, str) or not variants:
        return {variant: secret for variant, secret in variants.items() if variant in data}
    # Searching the data as one JSON text is many times faster than walking it, and nearly always finds nothing.
    text = json.dumps(data, ensure_ascii=False)
    return {each: secret for each, secret in variants.items() if json.dumps(each, ensure_ascii=False)[1:-1] in text}


def _mask_tree(data: Any, variants: _Variants) -> Any:
    if isinstance(data, str):
        return _mask(data, variants)
    if isinstance(data, list):
        return [_mask_tree(item, variants) for item in data]
    if isinstance(data, dict):
        return {_mask(key, variants): _mask_tree(item, variants) for key, item in data.items()}
    return data


def _mask(text: str, variants: _Variants) -> str:
    for variant in variants:
        text = text.replace(variant, MASK)
    return text


def _variants(*, for_data: bool) -> _Variants:
    """Return what to mask now. `for_data` leaves out the doubtful values, since masking a result changes a run."""
    return _build_variants(tuple(os.environ.items()), frozenset(declared_secrets), for_data)


@lru_cache(maxsize=4)
def _build_variants(environment: tuple[tuple[str, str], ...], declared: frozenset[str], for_data: bool) -> _Variants:
    named = [
        value
        for name, value in environment
        if (is_secret_variable(name, value) if for_data else _MAYBE_SECRET_NAME.search(name))
    ]
    passwords = [password for _, value in environment for password in _URL_PASSWORD.findall(value)]
    variants = {
        variant: secret
        for secret in (*_with_parts([*declared, *named]), *passwords)
        if len(secret) >= _MIN_SECRET_CHARS and not (for_data and _is_ordinary(secret))
        for variant in _escaped_forms(secret)
    }
    # The longest come first, so that a secret which contains another is masked whole.
    return {variant: variants[variant] for variant in sorted(variants, key=len, reverse=True)}


def _escaped_forms(secret: str) -> Iterator[str]:
    raw, ascii_json = os.fsencode(secret), json.dumps(secret)[1:-1]
    yield from (secret, repr(secret)[1:-1], repr(raw)[2:-1])
    yield from (ascii_json, ascii_json.replace("/", "\\/"), json.dumps(secret, ensure_ascii=False)[1:-1])
    yield from (quote(raw), quote(raw, safe=""), quote_plus(raw))


def _is_ordinary(value: str) -> bool:
    is_path = value.startswith(("/", "./", "~/")) and not _BASE64.fullmatch(value)
    return is_path or bool(_WORD_OR_NUMBER.fullmatch(value) or _PLACEHOLDER.fullmatch(value))


def _with_parts(values: Iterable[str]) -> Iterator[str]:
    """Yield each value and the parts that are echoed alone: one of its URLs, a bare token or a line of a key."""
    for value in map(str.strip, values):
        yield value
        yield from (word for word in value.split() if "://" in word)
        yield from _TOKEN_AFTER_SCHEME.findall(value)
        yield from (line for line in value.splitlines() if len(line) >= _MIN_LINE_CHARS and " " not in line)
