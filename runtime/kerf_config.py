"""Reads `kerf.toml`. Like kerf, we read it again for each use."""

import difflib
import json
import re
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..schemas import limits
from ..schemas.errors import Finding, InvalidChainError
from ..schemas.formats.kerf import FALLBACKS, Fallback
from ..schemas.text import NotTextError, clip, decode_text

KERF_CONFIG_FILE = "kerf.toml"


class _KeyRule(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]


def _is_port(value: Any) -> bool:
    # kerf also accepts a port in quotes.
    return bool(re.fullmatch(r"[0-9]{1,5}", str(value))) and int(value) < 2**16


_TABLES = {
    "server": {
        "host": _KeyRule('text, such as "127.0.0.1"', lambda value: isinstance(value, str) and bool(value.strip())),
        "port": _KeyRule("a whole number up to 65535", _is_port),
    },
    "defaults": {"fallback": _KeyRule('"retry", "deterministic" or "flag"', lambda value: value in FALLBACKS)},
}


@dataclass(frozen=True)
class KerfConfig:
    """The values in `kerf.toml`, and warnings about its unknown keys."""

    host: str | None = None
    port: int | None = None
    fallback: Fallback = "retry"
    warnings: tuple[Finding, ...] = ()


def read_kerf_config(file: Path) -> KerfConfig:
    """Return the file's values, or the defaults if there is no file. Raise `InvalidChainError` for a bad value."""
    if not file.exists():
        return KerfConfig()
    text, tables = _parse(file)
    findings: list[Finding] = []
    values: dict[str, Any] = {}
    for name, table in tables.items():
        if name not in _TABLES:
            findings.append(_unknown_key(text, name, _TABLES))
            continue
        if not isinstance(table, dict):
            findings.append(_finding("error", "bad_value", f"{name} must be a table, [{name}]", _line_of(name, text)))
            continue
        for key, value in table.items():
            if (rule := _TABLES[name].get(key)) is None:
                findings.append(_unknown_key(text, key, _TABLES[name]))
            elif rule.accepts(value):
                values[key] = int(value) if key == "port" else value
            else:
                message = f"{name}.{key} is {_quote(value)}; it must be {rule.expected}"
                findings.append(_finding("error", "bad_value", message, _line_of(key, text)))
    if any(finding.severity == "error" for finding in findings):
        raise InvalidChainError(findings)
    return KerfConfig(**values, warnings=tuple(findings))


def _parse(file: Path) -> tuple[str, dict[str, Any]]:
    try:
        if file.stat().st_size > limits.DEFINITION_BYTES:
            raise ValueError(f"it may take up to {limits.DEFINITION_BYTES // limits.MIB} MB")
        text = re.sub(r"\r\n?", "\n", decode_text(file.read_bytes()))
        return text, tomllib.loads(text)
    except NotTextError as error:
        finding = _finding("error", "unreadable", error.message, error.line)
    except OSError as error:
        finding = _finding("error", "unreadable", f"cannot read this file: {error.strerror}", None)
    except (ValueError, RecursionError) as error:
        finding = _finding("error", "syntax", f"this cannot be read as TOML: {error}", None)
    raise InvalidChainError([finding])


def _unknown_key(text: str, key: str, known: Iterable[str]) -> Finding:
    if table := next((table for table, keys in _TABLES.items() if key in keys), None):
        advice = f"put it under [{table}]"
    elif nearest := difflib.get_close_matches(key[:100].lower(), list(known), n=1):
        advice = f'did you mean "{nearest[0]}"?'
    else:
        advice = f"use {' or '.join(known)}"
    return _finding("warning", "unknown_key", f"the key {_quote(key)} is ignored; {advice}", _line_of(key, text))


def _quote(value: Any) -> str:
    return clip(json.dumps(value, default=str), 60)


def _line_of(key: str, text: str) -> int | None:
    """Return the first line that seems to define the key. `tomllib` keeps no positions."""
    definition = re.compile(rf"(?<![\w-]){re.escape(key)}[\"']?\s*[=\].]")
    lines = (line.partition("#")[0] for line in text.split("\n"))
    return next((number for number, line in enumerate(lines, 1) if definition.search(line)), None)


def _finding(severity: Literal["error", "warning"], kind: str, message: str, line: int | None) -> Finding:
    return Finding(severity=severity, kind=kind, message=message, file=KERF_CONFIG_FILE, line=line)
