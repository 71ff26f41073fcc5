"""Announcing a new ask, signed as the Standard Webhooks specification describes."""

import base64
import binascii
import hmac
import json
import time
from collections.abc import Mapping

import httpx

from ..schemas.contracts import Announcement

SECRET_VARIABLE = "CHAINWRIGHT_WEBHOOK_SECRET"
_TIMEOUT_SECONDS = 10


class WebhookError(Exception):
    """The message never has the URL, which may itself be a secret."""

    def __init__(self, problem: str, *, retryable: bool) -> None:
        super().__init__(f"cannot announce asks to the webhook: {problem}")
        self.retryable = retryable


def signing_key(environ: Mapping[str, str]) -> bytes:
    secret = environ.get(SECRET_VARIABLE, "").strip()
    if not secret:
        raise WebhookError(f"set {SECRET_VARIABLE} to the key that signs it", retryable=True)
    try:
        return base64.b64decode(secret[6:], validate=True) if secret.startswith("whsec_") else secret.encode()
    except (binascii.Error, ValueError):
        raise WebhookError(f"{SECRET_VARIABLE} must be text, or whsec_ and base64", retryable=True) from None


async def announce(url: str | None, environ: Mapping[str, str], run_id: str, announcement: Announcement) -> None:
    if url is None:
        raise WebhookError("this worker has no webhook_url", retryable=True)
    ask, request = announcement.ask, announcement.ask.request
    # No question and no arguments: they may be confidential, and the receiver can look them up.
    data = {
        "id": request.id,
        "run_id": run_id,
        "chain": announcement.chain,
        "kind": request.kind,
        "task": request.task,
        "tool": request.tool,
        "digest": request.digest,
        "approvers": request.gate.approvers,
        "quorum": request.gate.quorum,
        "expires_at": ask.expires_at and ask.expires_at.isoformat(),
    }
    body = json.dumps({"type": "ask.opened", "timestamp": ask.opened_at.isoformat(), "data": data}).encode()
    message_id, now = f"ask_{request.id}", str(int(time.time()))
    signature = hmac.digest(signing_key(environ), f"{message_id}.{now}.".encode() + body, "sha256")
    headers = {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": now,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
    try:
        async with (
            httpx.AsyncClient(timeout=_TIMEOUT_SECONDS) as client,
            client.stream("POST", url, content=body, headers=headers) as response,
        ):
            status = response.status_code
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise WebhookError(type(error).__name__, retryable=True) from None
    if not 200 <= status < 300:
        raise WebhookError(f"it answered {status}", retryable=status != httpx.codes.GONE)
