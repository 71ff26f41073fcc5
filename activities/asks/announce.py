"""Delivers one event of an ask (its opening, a reminder or its escalation) to the webhook and to people."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from ...runtime.errors import StoreUnavailableError
from ...runtime.settings import Settings
from ...schemas.asks import ESCALATED, inbox_link
from ...schemas.text import approver_key
from ...schemas.wait_contracts import WebhookInput
from ..once import stable_id
from . import notify, webhook
from .notify import DeliveryError

if TYPE_CHECKING:
    from ..services import Services


def has_receivers(settings: Settings, environ: Mapping[str, str]) -> bool:
    """Return whether there is a webhook or any address to announce asks to."""
    return settings.webhook_url is not None or bool(notify.addresses(environ))


async def announce(services: "Services", given: WebhookInput) -> None:
    """Deliver the event wherever it has not arrived yet, and then raise `DeliveryError` for all that failed."""
    ask, environ, run_id = given.ask, services.environ, services.activity.workflow_id
    link = inbox_link(services.settings.serve_url, ask.request.id)
    voted = {approver_key(vote.by) for vote in ask.votes}
    people = [name for name in (*ask.request.gate.approvers, *ask.added) if approver_key(name) not in voted]
    title, body = notify.message(run_id, given, link)
    sends: dict[str, Callable[[], Awaitable[None]]] = {
        address.name: partial(notify.send, address, title, body)
        for address in notify.addresses(environ, [notify.VARIABLE, *map(notify.variable_of, people)])
    }
    if url := services.settings.webhook_url:
        sends["the webhook"] = partial(webhook.post, url, environ, run_id, given, link)
    errors = [*filter(None, await asyncio.gather(*(_send_once(services, given, *each) for each in sends.items())))]
    if not (url or notify.addresses(environ, [notify.VARIABLE])):
        # With no shared channel, only their own addresses reach people.
        wanted = [notify.variable_of(name) for name in (ask.added if given.event == ESCALATED else ())]
        if missing := [name for name in wanted if not notify.addresses(environ, [name])]:
            errors.append(DeliveryError(f"the worker has no address in {', '.join(missing)} or {notify.VARIABLE}"))
        elif not sends:
            errors.append(DeliveryError(f"the worker has no address for this ask; set {notify.VARIABLE}"))
    if errors:
        raise DeliveryError("; ".join(map(str, errors)), retryable=any(error.retryable for error in errors))


async def _send_once(
    services: "Services", given: WebhookInput, receiver: str, send: Callable[[], Awaitable[None]]
) -> DeliveryError | None:
    """Send unless the store says that it has been done, so that one receiver's failure repeats no other's message."""
    ask = given.ask
    name = stable_id("notice", ask.request.id, ask.opened_at.isoformat(), given.event, receiver)
    try:
        async with services.values.store.claim(given.key or ask.request.detail, name) as claim:
            if await claim.result() is None:
                await send()
                await claim.finish(b"")
    except (DeliveryError, StoreUnavailableError) as error:
        return DeliveryError(f"{receiver}: {error}", retryable=not isinstance(error, DeliveryError) or error.retryable)
    return None
