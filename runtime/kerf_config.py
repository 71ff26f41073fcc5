"""`kerf.toml`. It is read for each use, as kerf does."""

import difflib
import json
import re
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..schemas import limits
from ..schemas.errors import Finding, InvalidChainError
from ..schemas.formats.kerf import FALLBACKS, Fallback
from ..schemas.text import NotTextError, clip, decode_text

KERF_CONFIG_FILE = "kerf.toml"

# kerf takes a port in quotes too.
_KEYS: dict[str, dict[str, tuple[str, Callable[[Any], bool]]]] = {
    "server": {
        "host": ('text, such as "127.0.0.1"', lambda host: isinstance(host, str) and bool(host.strip())),
        "port": (
            "a whole number up to 65535",
            lambda port: bool(re.fullmatch(r"[0-9]{1,5}", str(port))) and int(port) < 2**16,
        ),
    },
    "defaults": {"fallback": ('"retry", "deterministic" or "flag"', lambda fallback: fallback in FALLBACKS)},
}


@dataclass(frozen=True)
class KerfConfig:
    host: str | None = None
    port: int | None = None
    fallback: Fallback = "retry"
    warnings: tuple[Finding, ...] = ()


def read_kerf_config(file: Path) -> KerfConfig:
    """Raises `InvalidChainError` for a value that cannot be used. An unknown key is only a warning."""
    if not file.exists():
        return KerfConfig()
    text, tables = _parse(file)
    findings: list[Finding] = []
    values: dict[str, Any] = {}
    for name, table in tables.items():
        if name not in _KEYS:
            findings.append(_unknown(text, name, _KEYS))
            continue
        if not isinstance(table, dict):
            findings.append(_finding("error", "bad_value", f"{name} must be a table, [{name}]", _line_of(name, text)))
            continue
        for key, value in table.items():
            if key not in _KEYS[name]:
                findings.append(_unknown(text, key, _KEYS[name]))
            elif _KEYS[name][key][1](value):
                values[key] = int(value) if key == "port" else value
            else:
                message = f"{name}.{key} is {_shown(value)}; it must be {_KEYS[name][key][0]}"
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


def _unknown(text: str, key: str, known: Iterable[str]) -> Finding:
    home = next((table for table, keys in _KEYS.items() if key in keys), None)
    nearest = difflib.get_close_matches(key[:100].lower(), list(known), n=1)
    advice = f'did you mean "{nearest[0]}"?' if nearest else f"use {' or '.join(known)}"
    message = f"the key {_shown(key)} is ignored; {f'put it under [{home}]' if home else advice}"
    return _finding("warning", "unknown_key", message, _line_of(key, text))


def _shown(value: Any) -> str:
    return clip(json.dumps(value, default=str), 60)


def _line_of(key: str, text: str) -> int | None:
    """`tomllib` keeps no positions."""
    written = re.compile(rf"(?<![\w-]){re.escape(key)}[\"']?\s*[=\].]")
    lines = (line.partition("#")[0] for line in text.split("\n"))
    return next((number for number, line in enumerate(lines, 1) if written.search(line)), None)


def _finding(severity: Literal["error", "warning"], kind: str, message: str, line: int | None) -> Finding:
    return Finding(severity=severity, kind=kind, message=message, file=KERF_CONFIG_FILE, line=line)
