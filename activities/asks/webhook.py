"""Posts an event of an ask to the webhook, signed as the Standard Webhooks specification describes."""

import asyncio
import base64
import hmac
import json
import time
from collections.abc import Mapping
from contextlib import suppress

import httpx

from ...schemas.asks import ESCALATED, OPENED
from ...schemas.wait_contracts import WebhookInput
from ..network import NetworkSettingError, client_options
from .notify import DeliveryError

SECRET_VARIABLE = "CHAINWRIGHT_WEBHOOK_SECRET"
_PREFIX = "whsec_"
_TIMEOUT_SECONDS = 10


def signing_key(environ: Mapping[str, str]) -> bytes:
    secret = environ.get(SECRET_VARIABLE, "").strip()
    if not secret:
        raise DeliveryError(f"set {SECRET_VARIABLE} to the key that signs it")
    if not (key := _as_base64(secret) if secret.startswith(_PREFIX) else secret.encode()):
        raise DeliveryError(f"{SECRET_VARIABLE} must be text, or {_PREFIX} and base64")
    return key


def _as_base64(secret: str) -> bytes | None:
    """Return the key that a Standard Webhooks library makes of a secret."""
    text = secret.strip().removeprefix(_PREFIX)
    with suppress(ValueError):
        # Decoding skips what is not base64, and a short remainder would make a key that anyone could guess.
        if 2 * len(key := base64.b64decode(f"{text}==")) >= len(text.rstrip("=")):
            return key
    return None


async def post(url: str, environ: Mapping[str, str], run_id: str, given: WebhookInput, link: str | None) -> None:
    ask, request = given.ask, given.ask.request
    # The question and the arguments are left out: they may be confidential, and the receiver can look them up.
    data = {
        "id": request.id,
        "run_id": run_id,
        "chain": given.chain,
        "kind": request.kind,
        "task": request.task,
        "tool": request.tool,
        "digest": request.digest,
        "approvers": request.gate.approvers,
        "quorum": request.gate.quorum,
        "expires_at": ask.expires_at and ask.expires_at.isoformat(),
        "approved_by": [vote.by for vote in ask.votes],
        "escalated_to": ask.added,
        "url": link,
    }
    kind = given.event if given.event in (OPENED, ESCALATED) else "reminded"
    at = (given.at or ask.opened_at).isoformat()
    body = json.dumps({"type": f"ask.{kind}", "timestamp": at, "data": data}).encode()
    message_id, now = f"ask_{request.id}_{given.event}".removesuffix(f"_{OPENED}"), str(int(time.time()))
    # The libraries read even plain text as base64, unless they are given bytes. One valid signature is enough for them.
    keys = dict.fromkeys(filter(None, (signing_key(environ), _as_base64(environ[SECRET_VARIABLE]))))
    signatures = [hmac.digest(key, f"{message_id}.{now}.".encode() + body, "sha256") for key in keys]
    headers = {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": now,
        "webhook-signature": " ".join(f"v1,{base64.b64encode(each).decode()}" for each in signatures),
    }
    try:
        options = await asyncio.to_thread(client_options, httpx.URL(url), environ)
        async with (
            httpx.AsyncClient(timeout=_TIMEOUT_SECONDS, **options) as client,
            client.stream("POST", url, content=body, headers=headers) as response,
        ):
            status = response.status_code
    except NetworkSettingError as error:
        raise DeliveryError(str(error)) from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise DeliveryError(type(error).__name__) from None
    if not 200 <= status < 300:
        raise DeliveryError(f"it answered {status}", retryable=status != httpx.codes.GONE)
