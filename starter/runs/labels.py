"""A run's labels. The memo has them as they were given, and a search attribute has a keyword for each."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from temporalio.common import SearchAttributeKey, SearchAttributePair

from ...runtime.encryption import Keyring
from ...runtime.store import digest_of
from ...runtime.temporal.converter import payload_keys
from ...schemas import limits
from ...schemas.errors import RefusedError
from ...schemas.summary import LABELS_ATTRIBUTE, MEMO_LABELS, SEARCH_ATTRIBUTES
from ...schemas.text import clip
from ..connection import Connection

QUERY_SAFE = re.compile(r"[\w.:/@+=-]{1,100}", re.ASCII)
"""Text that means the same in a Temporal list filter on every kind of server, and needs no escaping there."""

_KEY = re.compile(rf"\w[\w./-]{{0,{limits.LABEL_KEY_CHARS - 1}}}")
# This marks the runs that were labelled without a key. A project that gets a key later finds them by it, and so never
# sends a label to the server in a query.
_UNENCRYPTED = "unencrypted"


def parse_labels(pairs: Iterable[str]) -> dict[str, str]:
    """Return the labels that are written as `KEY=VALUE`."""
    labels: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise RefusedError(f'the label "{clip(pair, 100)}" has no value; write it as KEY=VALUE')
        if labels.setdefault(key, value) != value:
            raise RefusedError(f'the label "{clip(key, 100)}" is given two values, and a run has one for each key')
    return checked_labels(labels)


def checked_labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    """Return the labels, or raise `RefusedError` if one is not valid."""
    if len(labels := dict(labels or {})) > limits.LABELS:
        raise RefusedError(f"a run has at most {limits.LABELS} labels, not {len(labels):,}")
    for key, value in labels.items():
        if not (isinstance(key, str) and _KEY.fullmatch(key)):
            raise RefusedError(
                f"{clip(repr(key), 100)} cannot be a label's key, which is up to {limits.LABEL_KEY_CHARS} letters, "
                "digits, _, ., / and -, and starts with a letter, a digit or _"
            )
        if not (isinstance(value, str) and value.isprintable() and 0 < len(value) <= limits.LABEL_VALUE_CHARS):
            raise RefusedError(
                f'the value of the label "{key}" must be printable text of 1 to {limits.LABEL_VALUE_CHARS} characters'
            )
    return labels


def labels_memo(labels: Mapping[str, str] | None) -> dict[str, Any]:
    """Return the part of a new run's memo that holds its labels. A run without labels has none."""
    return {MEMO_LABELS: checked_labels(labels)} if labels else {}


async def label_attributes(connection: Connection, labels: Mapping[str, str]) -> list[SearchAttributePair[Any]]:
    """Return the search attribute that a run with these labels starts with. A run without labels has none."""
    if not labels:
        return []
    keys = await _keys_for_labels(connection)
    keywords = [_keywords(keys, *label)[0] for label in labels.items()] + ([] if keys.current else [_UNENCRYPTED])
    return [SearchAttributePair(SearchAttributeKey.for_keyword_list(LABELS_ATTRIBUTE), keywords)]


async def label_conditions(connection: Connection, labels: Mapping[str, str]) -> list[str]:
    """Return the conditions of a list filter that all runs with these labels meet. A few other runs may too."""
    if not labels:
        return []
    keys = await _keys_for_labels(connection)
    choices = (_keywords(keys, *label) + ([_UNENCRYPTED] if keys.current else []) for label in labels.items())
    return [f"{LABELS_ATTRIBUTE} IN ({', '.join(map(repr, keywords))})" for keywords in choices]


def _keywords(keys: Keyring, key: str, value: str) -> list[str]:
    """Return the keyword for a label under each of the project's keys, the current one first."""
    text = f"{key}={value}"
    return keys.digests(text.encode()) or [text if QUERY_SAFE.fullmatch(text) else digest_of(text.encode())[:32]]


async def _keys_for_labels(connection: Connection) -> Keyring:
    """Return the keys that hide labels from the server. Raise `RefusedError` if it cannot index labels."""
    # Labels that were only in the memo would be missed by every search once the attribute had been added.
    if not await connection.indexes_labels():
        raise RefusedError(
            f'labels need a search attribute that the namespace "{connection.target.namespace}" lacks; add it with '
            f"`temporal operator search-attribute create --name {LABELS_ATTRIBUTE} --type "
            f"{SEARCH_ATTRIBUTES[LABELS_ATTRIBUTE]}`"
        )
    return payload_keys(await connection.client())
