"""The arguments and options that commands share."""

from enum import StrEnum
from typing import Annotated

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ChainName = Annotated[str, typer.Argument(metavar="NAME", help="A name in workflows/, or a JSON or YAML file.")]
RunId = Annotated[str, typer.Argument(metavar="ID", help="The run's id.")]
Strict = Annotated[bool, typer.Option("--strict", help="Treat the chain's warnings as errors.")]


class InputType(StrEnum):
    STRING = "string"
    INT = "int"
    JSON = "json"
    CHAT_HISTORY = "chat_history"
    ANY = "any"
