"""Tells people about an ask through Apprise, which speaks to Slack, Teams, mail servers and many other services.

A message holds no text from a model, a tool or a run's input. No one escaping is safe for all those services, and the
text may be confidential. The link leads to it, behind the inbox's sign-in.
"""

import asyncio
import logging
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import unquote

from ...schemas.asks import ESCALATED, OPENED, TITLES
from ...schemas.text import approver_key, clip, list_names
from ...schemas.wait_contracts import WebhookInput

if TYPE_CHECKING:
    from apprise import Apprise

VARIABLE = "CHAINWRIGHT_NOTIFY"
_TIMEOUT_SECONDS = 20
_NAME_CHARS = 100
_REASON_CHARS = 200
_TO_FULL_WIDTH = 0xFEE0
# Steps need the event loop's own few threads, which a mail server that hangs would use up.
_SENDERS = ThreadPoolExecutor(16, "notify")


class DeliveryError(Exception):
    """A notification was not delivered. The message never has the address, which is a secret."""

    def __init__(self, problem: str, *, retryable: bool = True) -> None:
        super().__init__(problem)
        self.retryable = retryable


@dataclass(frozen=True)
class Address:
    """An Apprise URL from the environment."""

    name: str
    """Says which one it is, without revealing it."""
    url: str = field(repr=False)


def variable_of(person: str) -> str:
    """Return the name of the variable with a person's own addresses."""
    return VARIABLE + "_" + re.sub(r"\W", "_", approver_key(person)).upper()


def addresses(environ: Mapping[str, str], variables: Iterable[str] | None = None) -> list[Address]:
    """Return the addresses in these variables, or in all of ours. One that several of them hold is returned once."""
    if variables is None:
        variables = sorted(name for name in environ if name == VARIABLE or name.startswith(f"{VARIABLE}_"))
    found: dict[str, Address] = {}
    for variable in variables:
        urls = environ.get(variable, "").split()
        for number, url in enumerate(urls, 1):
            found.setdefault(url, Address(f"address {number} of {variable}" if len(urls) > 1 else variable, url))
    return list(found.values())


def service_at(address: Address) -> "Apprise":
    """Return the client for an address, or raise `DeliveryError` if it is none."""
    # Imported here because it takes long, and most workers never notify.
    from apprise import Apprise

    # Its log lines can hold parts of an address. `send` reports their content with those masked.
    logging.getLogger("apprise").propagate = False
    if not (service := Apprise()).add(address.url):
        raise DeliveryError("it is no Apprise URL, such as mailtos://USER:PASSWORD@HOST?to=ADDRESS", retryable=False)
    return service


async def send(address: Address, title: str, body: str) -> None:
    """Send a message as plain text, or raise `DeliveryError`."""
    await asyncio.get_running_loop().run_in_executor(_SENDERS, _send, address, title, body)


def _send(address: Address, title: str, body: str) -> None:
    service = service_at(address)
    with service.notify(body, title, body_format="text", timeout=_TIMEOUT_SECONDS, log_level=logging.WARNING) as result:
        if result:
            return
        reason = next((entry.message for entry in result.logs()), "the service did not take it")
    rest = address.url.partition("://")[2]
    for part in sorted({*re.findall(r"[\w-]{4,}", f"{rest} {unquote(rest)}")}, key=len, reverse=True):
        reason = reason.replace(part, "***")
    raise DeliveryError(clip(reason, _REASON_CHARS))


def message(run_id: str, given: WebhookInput, link: str | None) -> tuple[str, str]:
    """Return the title and the body of a notification."""
    ask, request, rules = given.ask, given.ask.request, given.ask.request.gate
    prefix = {OPENED: "", ESCALATED: "Escalated: "}.get(given.event, "Reminder: ")
    facts = {
        "Task": _inert(request.task),
        "Tool": _inert(request.tool or ""),
        "Run": _inert(run_id),
        "Open since": given.event != OPENED and f"{ask.opened_at:%Y-%m-%d %H:%M} UTC",
        "Escalated to": _names(ask.added),
        "Approvers": _names(rules.approvers),
        "Approvals": rules.quorum > 1 and f"{len(ask.votes)} of {rules.quorum}",
        "Approved by": _names([vote.by for vote in ask.votes]),
        "Expires": ask.expires_at and f"{ask.expires_at:%Y-%m-%d %H:%M} UTC",
        "Read and answer it": link or f"chainwright approvals {request.id}",
    }
    body = "\n".join(f"{name}: {value}" for name, value in facts.items() if value)
    return f"{prefix}{TITLES[request.kind]} in {_inert(given.chain)}", body


def _names(names: tuple[str, ...] | list[str]) -> str:
    return list_names(names, _inert)


def _inert(name: str) -> str:
    """Return a name on one line, with look-alikes for the marks that some service reads as markup or a mention."""
    line = " ".join("".join(char if char.isprintable() else " " for char in clip(name, _NAME_CHARS)).split())
    return re.sub(r"[]!#$&*/:<>@[\\`{|}~]|\b_|_\b", lambda mark: chr(ord(mark[0]) + _TO_FULL_WIDTH), line)
