"""The arguments and options that commands share."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ...schemas.budget import Budget

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ChainName = Annotated[str, typer.Argument(metavar="NAME", help="A name in workflows/, or a JSON or YAML file.")]
RunId = Annotated[str, typer.Argument(metavar="ID", help="The run's id.")]
Strict = Annotated[bool, typer.Option("--strict", help="Treat the chain's warnings as errors.")]

MaxTokens = Annotated[int | None, typer.Option(min=0, metavar="N", help="A budget of tokens, in and out.")]
MaxCost = Annotated[float | None, typer.Option(min=0, max=1e9, metavar="USD", help="A budget of US dollars.")]
MaxModelCalls = Annotated[int | None, typer.Option(min=0, metavar="N", help="A budget of model calls.")]
MaxToolCalls = Annotated[int | None, typer.Option(min=0, metavar="N", help="A budget of tool calls.")]


def budget_of(tokens: int | None, cost: float | None, model_calls: int | None, tool_calls: int | None) -> "Budget":
    from ...schemas.budget import Budget

    if cost != cost:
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
