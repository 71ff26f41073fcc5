"""The command that sends an event."""

from typing import Annotated

import typer

from ....schemas.errors import RefusedError
from .. import terminal
from ..options import AsJson, InputType, parse_input
from ..session import open_reader, wait


def send(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The event's name.")],
    value: Annotated[str | None, typer.Argument(metavar="JSON", help="Its value.  [default: null]")] = None,
    key: Annotated[str, typer.Option(help="The key that the wait has, if it has one.", show_default=False)] = "",
    run_id: Annotated[
        str | None, typer.Option("--run", metavar="ID", help="Only for this run and its child workflows.")
    ] = None,
    event_id: Annotated[
        str, typer.Option("--id", metavar="ID", help="The same id again changes nothing.", show_default=False)
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Send an event to a wait task.

    It goes to one run that waits for its name and key, now or within 7 days. The exit code is 0 if the event was taken,
    is kept or was sent before, and 1 if a run refused it.

    \b
    chainwright send bank.result '{"status": "settled"}' --key pay-17 --id evt_8812
    chainwright send go --run release-4
    """
    from ....runtime.inputs import checked_event
    from ...runs.events import send_event

    try:
        data = None if value is None else parse_input(value, "JSON", InputType.JSON)
    except RefusedError as error:
        raise RefusedError(f"""{error}; the value is JSON, so text needs its own quotes, as in '"paid"'""") from None
    event = checked_event({"name": name, "key": key, "value": data, "id": event_id})
    receipt = wait(send_event(open_reader(), event, run_id))
    text = terminal.escape_controls(f"{receipt.state}: {receipt.message}")
    terminal.show(receipt.model_dump_json(indent=2) if as_json else text)
    if receipt.state == "refused":
        raise typer.Exit(terminal.FAILED)
