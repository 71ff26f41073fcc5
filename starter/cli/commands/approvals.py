"""The commands that list and answer asks."""

import json
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ....schemas.errors import ChainwrightError, RefusedError, RunNotFoundError
from .. import terminal
from ..options import AsJson
from ..session import open_reader, wait

if TYPE_CHECKING:
    from ....schemas.asks import AnswerAction
    from ....schemas.record import Ask, Receipt

AskId = Annotated[str, typer.Argument(metavar="ASK", help="The ask's id.")]
Name = Annotated[str | None, typer.Option("--as", metavar="NAME", help="Who answers.  [default: your login name]")]
Reason = Annotated[str, typer.Option(help="Why; it is kept in the run's record.", show_default=False)]
Digest = Annotated[str, typer.Option(help="Count the answer only if the ask has this digest.", show_default=False)]


class Resolution(StrEnum):
    RETRY = "retry"
    DONE = "done"
    FAIL = "fail"


def approvals(
    ask_id: Annotated[str | None, typer.Argument(metavar="ASK", help="Show only this ask, open or closed.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the asks that wait for a person, with the exact arguments."""
    from ...runs.asks import find_ask, open_asks
    from ..asks import describe, how_to_answer

    reader = open_reader()
    found = wait(open_asks(reader)) if ask_id is None else [wait(find_ask(reader, ask_id))]
    if as_json:
        terminal.show_json([ask.model_dump(mode="json") for ask in found])
    elif found:
        terminal.show("\n\n".join(describe(ask) + ("" if ask.outcome else f"\n{how_to_answer(ask)}") for ask in found))
    else:
        terminal.say("nothing is waiting")


def approve(
    ask_id: AskId,
    edit: Annotated[
        str | None, typer.Option(metavar="JSON", help="Approve these arguments in place of all those asked about.")
    ] = None,
    name: Name = None,
    reason: Reason = "",
    digest: Digest = "",
    as_json: AsJson = False,
) -> None:
    """Approve a tool call or an approval task.

    The exit code is 0 if the answer was applied, counted towards a quorum or queued for a worker, and 1 if not.

    \b
    chainwright approve k3x7q2mfab --as ana --reason "checked the order"
    chainwright approve k3x7q2mfab --edit '{"order": "A-17", "amount": 20}'
    """
    from ..asks import read_edit

    _send(ask_id, "approve", lambda ask: None if edit is None else read_edit(edit, ask), name, reason, digest, as_json)


def reject(ask_id: AskId, name: Name = None, reason: Reason = "", digest: Digest = "", as_json: AsJson = False) -> None:
    """Reject a tool call or an approval task."""
    _send(ask_id, "reject", lambda _: None, name, reason, digest, as_json)


def answer(
    ask_id: AskId,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The answer; JSON if the ask's schema wants that.")],
    name: Name = None,
    reason: Reason = "",
    digest: Digest = "",
    as_json: AsJson = False,
) -> None:
    """Answer the question of an ask task."""
    from ..asks import read_answer

    _send(ask_id, "answer", lambda ask: read_answer(text, ask), name, reason, digest, as_json)


def resolve(
    ask_id: AskId,
    resolution: Annotated[Resolution, typer.Argument(help="Run it again, take it as done, or fail it.")],
    result: Annotated[
        str | None, typer.Option(metavar="JSON", help="With done: what it returned, as JSON or text.")
    ] = None,
    name: Name = None,
    reason: Reason = "",
    digest: Digest = "",
    as_json: AsJson = False,
) -> None:
    """Resolve a call whose outcome is unknown, or a paused failure.

    \b
    chainwright resolve k3x7q2mfab done --result '{"refund": "re_123"}' --reason "it is in the ledger"
    chainwright resolve k3x7q2mfab retry
    """
    from ..asks import read_value

    if result is not None and resolution is not Resolution.DONE:
        raise RefusedError("--result goes with done")

    def value(ask: "Ask") -> Any:
        return None if result is None else read_value(result, ask.value_schema)

    _send(ask_id, resolution.value, value, name, reason, digest, as_json)


def _send(
    ask_id: str,
    action: "AnswerAction",
    value: "Callable[[Ask], Any]",
    name: str | None,
    reason: str,
    digest: str,
    as_json: bool,
) -> None:
    """Show the ask, send the answer and print the receipt. `value` parses what the user typed for this ask."""
    from ...runs import asks
    from ...runs.checks import os_user_name
    from ..asks import describe, report

    async def show_and_send() -> "Receipt":
        reader = open_reader()
        try:
            ask = await asks.find_ask(reader, ask_id)
        except RunNotFoundError as error:
            raise ChainwrightError(f"not applied: {error}") from None
        terminal.say(describe(ask))
        by, given = os_user_name() if name is None else name, value(ask)
        if action == "approve" and given is not None:
            terminal.say(terminal.escape_controls(f"  your edit  {json.dumps(given, ensure_ascii=False)}"))
        fields = {"action": action, "by": by, "reason": reason, "value": given, "digest": digest or ask.digest}
        return await asks.answer(reader, ask.id, fields)

    receipt = wait(show_and_send())
    terminal.show(receipt.model_dump_json(indent=2) if as_json else report(receipt))
    if receipt.state == "refused":
        raise typer.Exit(terminal.FAILED)
