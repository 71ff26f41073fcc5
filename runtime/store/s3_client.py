"""Sets up the client of an S3-compatible server from the environment, and explains its errors."""

import os
import re
from datetime import timedelta
from typing import Any

from obstore.store import S3Store

from ...schemas.errors import RefusedError
from ...schemas.text import clip
from ..secrets import mask_secrets

_CREDENTIAL_ERRORS = ("AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken")
_ADVICE = {
    "NoSuchBucket": "create the bucket",
    **dict.fromkeys(_CREDENTIAL_ERRORS, "check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and what they are allowed"),
}


def create_client(url: str, instance_credentials: bool) -> S3Store:
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    # obstore reads the other AWS_* variables itself.
    config: dict[str, Any] = {"conditional_put": "etag"}
    key, secret = os.environ.get("AWS_ACCESS_KEY_ID"), os.environ.get("AWS_SECRET_ACCESS_KEY")
    if key and secret:
        config |= {"access_key_id": key, "secret_access_key": secret}
    elif not instance_credentials:
        # Without keys, obstore would fall back to the cloud's metadata address.
        raise RefusedError(
            f"the value store {url} needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; to use the role of this "
            "machine, task or pod instead, set store_instance_credentials = true"
        )
    elif metadata := os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        config["metadata_endpoint"] = metadata.rstrip("/")
    second = timedelta(seconds=1)
    return S3Store(
        bucket,
        prefix=prefix or None,
        client_options={
            "allow_http": _endpoint().startswith("http://"),
            "connect_timeout": 5 * second,
            "read_timeout": 30 * second,
            "timeout": 600 * second,
        },
        # Enough for a dropped connection, and for a server that allows one write a second to a key: the delays are
        # random, and add up to at least 1.2 s. Temporal's retries cover a longer outage, which `status` then shows.
        retry_config={
            "max_retries": 8,
            "retry_timeout": 5 * second,
            "backoff": {"init_backoff": 0.15 * second, "max_backoff": 0.4 * second, "base": 2},
        },
        **config,
    )


def _endpoint() -> str:
    """Return the server's address from the environment, or "" for Amazon's."""
    for variable in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        if address := os.environ.get(variable):
            if re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", address, re.ASCII):
                return address
            raise RefusedError(f"{variable} must be an address such as https://s3.example.com or http://127.0.0.1:8333")
    return ""


def explain_error(error: Exception) -> str:
    """Return one line with the cause and the fix. obstore's own message is a page of Rust values."""
    text = mask_secrets(str(error))
    if code := re.search(r"<Code>(\w+)</Code>", text):
        message = re.search(r"<Message>([^<]*)</Message>", text)
        advice = _ADVICE.get(code[1], "check the server's log and its free space, and AWS_REGION")
        if "429 Too Many Requests" in text:
            advice = "the server limits the rate of requests, and must take at least one write a second to a key"
        return f"{code[1]} ({clip(message[1], 200) if message else 'no reason given'}); {advice}"
    known = {"ConnectionRefused": "connection refused", "TimedOut": "no answer"}
    reason = next((reason for name, reason in known.items() if name in text), clip(text.partition("\n")[0], 300))
    return f"{reason}; check that the server is up, and AWS_ENDPOINT_URL"
