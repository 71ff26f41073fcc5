"""A run's input and vars, from arguments, a file or a pipe."""

import re
import sys
from pathlib import Path
from typing import Any, BinaryIO

from ...compiler.documents import parse_json
from ...schemas import limits
from ...schemas.errors import RefusedError
from ...schemas.text import NotTextError, decode_text
from .options import InputType


def read_input(text: str | None, file: Path | None, kind: InputType) -> Any:
    if text is not None and file is not None:
        raise RefusedError("give the input as an argument or with --input-file, not both")
    name = "INPUT"
    if file is not None and str(file) != "-":
        name = str(file)
        try:
            with file.open("rb") as stream:
                text = _read(stream, name)
        except OSError as error:
            raise RefusedError(f"{name}: cannot read the input file: {error.strerror}") from None
    elif file is not None or (text is None and sys.stdin is not None and not sys.stdin.isatty()):
        name = "standard input"
        text = _read(sys.stdin.buffer, name)
    return parse_input(text or "", name, kind)


def _read(stream: BinaryIO, name: str) -> str:
    raw = stream.read(limits.VALUE_BYTES + 1)
    if len(raw) > limits.VALUE_BYTES:
        raise RefusedError(
            f"{name}: an input is at most {limits.VALUE_BYTES // limits.MIB} MiB; split it, or give a tool its path"
        )
    try:
        text = decode_text(raw)
    except NotTextError as error:
        raise RefusedError(f"{name}:{error.line}: {error.message}") from None
    if text.count("\0") > len(text) // 4:
        raise RefusedError(f"{name}: this is not text, or is UTF-16 with no byte order mark; save it as UTF-8")
    return text


def parse_input(text: str, name: str, kind: InputType) -> Any:
    if kind is InputType.STRING:
        return text
    if kind is not InputType.INT:
        return parse_json(text, name)
    if not re.fullmatch(r"[+-]?[0-9]{1,100}", text.strip()):
        raise RefusedError(f'{name}: "{text.strip()[:40]}" is not a whole number, which --input-type int needs')
    return int(text)


def read_vars(pairs: list[str]) -> dict[str, str]:
    given = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals or not name.strip():
            raise RefusedError(f'--var "{pair}": write it as NAME=VALUE')
        given[name.strip()] = value
    return given
