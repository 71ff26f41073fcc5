"""The route that sends an event."""

from fastapi import APIRouter, HTTPException, Response
from pydantic import ConfigDict, Field

from ...runtime.inputs import checked_event
from ...schemas.events import Event, EventReceipt
from ..runs import events
from .context import EventSender
from .errors import documented_errors

event_routes = APIRouter(tags=["events"])


class SendEvent(Event):
    """An event for a `wait` task."""

    model_config = ConfigDict(
        defer_build=False, json_schema_extra={"examples": [{"name": "bank.result", "key": "17", "value": "paid"}]}
    )

    run: str | None = Field(None, description="The id of the only run that may take it, with its child workflows.")


@event_routes.post(
    "/events",
    responses={
        202: {"model": EventReceipt, "description": "It is stored, and no run has taken it yet"},
        **documented_errors(400, 409, 413, 415),
    },
)
async def send_event(ctx: EventSender, body: SendEvent, response: Response) -> EventReceipt:
    """Send an event to one run, or to whichever run of the scope waits for its name and key, now or within 7 days."""
    event = checked_event({name: value for name, value in body if name != "run"})
    receipt = await events.send_event(ctx.reader, event, body.run)
    if receipt.state == "refused":
        raise HTTPException(409, receipt.message)
    response.status_code = 202 if receipt.state == "kept" else 200
    return receipt
