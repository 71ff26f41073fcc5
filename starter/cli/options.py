"""The options that commands share, and the parsing of a run's input and vars.

Every command loads this module, so its heavier imports are inside functions.
"""

import math
import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

import typer

from ...schemas import limits
from ...schemas.errors import RefusedError
from ...schemas.text import NotTextError, decode_text

if TYPE_CHECKING:
    from ...schemas.budget import Budget

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ChainName = Annotated[str, typer.Argument(metavar="NAME", help="A name in workflows/, or a JSON or YAML file.")]
RunId = Annotated[str, typer.Argument(metavar="ID", help="The run's id.")]
Labels = Annotated[
    list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="A label by which `runs` finds the run.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Treat the chain's warnings as errors.")]

MaxTokens = Annotated[int | None, typer.Option(min=0, metavar="N", help="A budget of tokens, in and out.")]
MaxCost = Annotated[float | None, typer.Option(min=0, max=1e9, metavar="USD", help="A budget of US dollars.")]
MaxModelCalls = Annotated[int | None, typer.Option(min=0, metavar="N", help="A budget of model calls.")]
MaxToolCalls = Annotated[int | None, typer.Option(min=0, metavar="N", help="A budget of tool calls.")]


def budget_of(tokens: int | None, cost: float | None, model_calls: int | None, tool_calls: int | None) -> "Budget":
    from ...schemas.budget import Budget

    if cost is not None and math.isnan(cost):
        raise typer.BadParameter("it must be a number", param_hint="--max-cost")
    return Budget(tokens=tokens, cost=cost, model_calls=model_calls, tool_calls=tool_calls)


def is_kerf(definition: object) -> bool:
    return getattr(definition, "origin", None) == "kerf"


class InputType(StrEnum):
    STRING = "string"
    INT = "int"
    JSON = "json"
    CHAT_HISTORY = "chat_history"
    ANY = "any"


def read_input(text: str | None, file: Path | None, kind: InputType) -> Any:
    """Return a run's input from the argument, the file or piped standard input."""
    if text is not None and file is not None:
        raise RefusedError("give the input as an argument or with --input-file, not both")
    name = "INPUT"
    if file is not None and str(file) != "-":
        name = str(file)
        try:
            with file.open("rb") as stream:
                text = _read_text(stream, name)
        except OSError as error:
            raise RefusedError(f"{name}: cannot read the input file: {error.strerror}") from None
    elif file is not None or (text is None and sys.stdin is not None and not sys.stdin.isatty()):
        name = "standard input"
        text = _read_text(sys.stdin.buffer, name)
    return parse_input(text or "", name, kind)


def _read_text(stream: BinaryIO, name: str) -> str:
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
    """Parse text as `kind`. `name` says in an error where the text came from."""
    if kind is InputType.STRING:
        return text
    if kind is not InputType.INT:
        from ...compiler.source.document import parse_json

        return parse_json(text, name)
    if not re.fullmatch(r"[+-]?[0-9]{1,100}", text.strip()):
        raise RefusedError(f'{name}: "{text.strip()[:40]}" is not a whole number, which --input-type int needs')
    return int(text)


def parse_by_schema(text: str, schema: dict[str, Any]) -> Any:
    """Return the input of a chain that has an `input` schema: JSON, or else text where the schema allows that."""
    kinds = schema.get("type", ["string", "any"])
    if kinds in ("string", ["string"]):
        return text
    try:
        return parse_input(text, "the input, which this chain reads as JSON", InputType.JSON)
    except RefusedError:
        if "string" in kinds and not text.lstrip().startswith(("{", "[")):
            return text
        raise


def input_schema(definition: object) -> dict[str, Any] | None:
    return getattr(definition, "input_schema", None)


def read_vars(pairs: list[str]) -> dict[str, str]:
    variables = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals or not name.strip():
            raise RefusedError(f'--var "{pair}": write it as NAME=VALUE')
        variables[name.strip()] = value
    return variables
