"""Classifies the failures of model requests, and decides which of them are worth retrying.

No other module makes that decision. It rests on the HTTP status and the structured error codes. A provider's wording
only tells one non-retryable kind from another.
"""

import copy
import json
import math
import re
import time
from collections.abc import Iterable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Literal
from urllib.parse import quote

from ...schemas import limits
from .json_fields import JsonObject, as_json_text, as_object, as_one_or_more_objects, as_text, decode_json, without_none

ErrorKind = Literal["rate_limit", "server", "timeout", "auth", "billing", "capacity", "no_model", "permanent"]

_RETRYABLE: frozenset[ErrorKind] = frozenset({"rate_limit", "server", "timeout"})
_KIND_OF_STATUS: dict[int, ErrorKind] = {
    401: "auth",
    402: "billing",
    403: "auth",
    404: "no_model",
    408: "timeout",
    409: "server",
    413: "capacity",
    429: "rate_limit",
    504: "timeout",
    529: "rate_limit",
}
# These codes are more specific than their status.
_KIND_OF_CODE: dict[str, ErrorKind] = {
    "insufficient_quota": "billing",
    "credit_balance_exhausted": "billing",
    "organization_usage_limit_exceeded": "billing",
    "enforced_spend_limit_reached": "billing",
    "context_length_exceeded": "capacity",
    "exceed_context_size_error": "capacity",
    "model_not_found": "no_model",
    "API_KEY_INVALID": "auth",
}
# Anthropic, Gemini, Ollama and vLLM report these as a plain 400 with no code.
_KIND_OF_PHRASE: dict[str, ErrorKind] = {
    "prompt is too long": "capacity",
    "exceeds the maximum number of tokens": "capacity",
    "exceeds the context length": "capacity",
    "maximum context length is": "capacity",
    "credit balance is too low": "billing",
}
# An error inside a 200 response has no status of its own, so one is inferred from its code.
_STATUS_OF_CODE = {
    "invalid_api_key": 401,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
    "invalid_request_error": 400,
    "content_filter": 400,
    "invalid_prompt": 400,
    "authentication_failed": 401,
    "rate_limit": 429,
    "invalid_request": 400,
    "server_error": 500,
}
_BAD_INPUT_CODE = re.compile(r"image|policy")
_MAX_RETRY_AFTER_SECONDS = 24 * 3600.0
_MAX_MESSAGE_CHARS = limits.ERROR_CHARS // 4
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class ModelError(Exception):
    """A request failed to produce a usable reply."""

    def __init__(
        self,
        message: str,
        kind: ErrorKind = "permanent",
        *,
        status: int | None = None,
        retryable: bool | None = None,
        retry_after: float | None = None,
        unreachable: bool = False,
    ) -> None:
        super().__init__(message)
        self.kind: ErrorKind = kind
        self.status = status
        self.retryable = kind in _RETRYABLE if retryable is None else retryable
        self.retry_after = retry_after
        """The delay that the provider asked for, in seconds."""
        self.unreachable = unreachable

    @property
    def try_next(self) -> bool:
        """Whether to try the next candidate, because this one is down, lacks the model or denies access to it."""
        return self.unreachable or self.kind == "no_model" or (self.kind == "auth" and self.status == 403)

    @property
    def outage(self) -> bool:
        """Whether the provider would have failed any request, so that the error says nothing about this one."""
        return self.retryable or self.kind in ("auth", "billing", "no_model")

    @property
    def is_invalid_request(self) -> bool:
        return self.kind == "permanent" and self.status in (400, 422)

    @property
    def interrupted(self) -> bool:
        """Whether the server accepted the request and then failed to finish its reply."""
        return self.kind == "server" and self.status is None and not self.unreachable

    def with_message(self, message: str) -> "ModelError":
        """Return a copy with another message, and without this error's traceback and context."""
        error = copy.copy(self)
        error.args = (message,)
        return error


def response_error(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    """Classify a response with an error status. Header names must be in lower case."""
    text = body.decode("utf-8", "replace")
    try:
        error = _error_object(json.loads(text))
    except (ValueError, RecursionError):
        error = {}
    kind = _classify(status, error)
    should_retry = None if kind == "billing" else {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    return ModelError(
        _describe(f"HTTP {status}", error, text),
        kind,
        status=status,
        retryable=should_retry,
        retry_after=_retry_after(headers, error),
    )


def stream_error(document: Any, text: str) -> ModelError:
    """Classify an error inside a response with status 200. `document` is the result of decoding `text`."""
    error = _error_object(document)
    explicit = [int(code) for code in map(str, _code_fields(error)) if re.fullmatch(r"[45][0-9][0-9]", code)]
    implied = [_STATUS_OF_CODE[code] for code in _codes(error) if code in _STATUS_OF_CODE]
    implied += [400 for code in _codes(error) if _BAD_INPUT_CODE.search(code)]
    status = next(iter(explicit + implied), None)
    return ModelError(
        _describe("error in an HTTP 200 response", error, text),
        _classify(status or 500, error),
        status=status,
        retry_after=_retry_after({}, error),
    )


def program_error(message: str, status: int, codes: Iterable[str]) -> ModelError:
    """Classify a failure that the `claude` program reports. `status` is that of its API request, or 0."""
    # Releases before 2.1.110 give the status only in the text, and no release gives one for being logged out.
    if not status and (explicit := re.match(r"API Error: ([45][0-9][0-9])\b", message)):
        status = int(explicit[1])
    implied = [_STATUS_OF_CODE[code] for code in codes if code in _STATUS_OF_CODE]
    status = status or next(iter(implied), 401 if "Please run /login" in message else 400)
    return ModelError(message, _classify(status, {"message": message}), status=status)


def broken_reply(message: str) -> ModelError:
    """Return the retryable error for a connection that broke, or a response that is not a whole reply."""
    return ModelError(message, "server")


def no_connection(message: str, *, timed_out: bool = False) -> ModelError:
    return ModelError(message, "timeout" if timed_out else "server", unreachable=True)


def oversized_reply(problem: str = f"is larger than {limits.VALUE_BYTES // limits.MIB} MiB") -> ModelError:
    return ModelError(f"the reply {problem}; set max_tokens to keep it shorter", "permanent")


def sanitize(text: str, secrets: Iterable[str]) -> str:
    """Return text from a server with the secrets redacted, cut to length and free of control characters."""
    encodings = {
        encoding
        for secret in secrets
        if secret
        for escaped in [json.dumps(secret)[1:-1]]
        for encoding in (secret, escaped, escaped.replace("/", "\\/"), quote(secret, safe="", errors="replace"))
    }
    # Redact before truncating, or the cut could leave half of a secret.
    for encoding in sorted(encodings, key=len, reverse=True):
        # Local servers are given keys such as "x", which must not match inside ordinary words.
        pattern = re.escape(encoding) if len(encoding) >= 8 else rf"(?<!\w){re.escape(encoding)}(?!\w)"
        text = re.sub(pattern, "[redacted]", text)
    if len(text) > _MAX_MESSAGE_CHARS:
        text = text[:_MAX_MESSAGE_CHARS] + "…"
    return _UNPRINTABLE.sub("\ufffd", text.replace("\r\n", "\n"))


def _error_object(document: Any) -> JsonObject:
    if isinstance(document, list) and document:
        document = document[0]
    if isinstance(document, dict) and document.get("error"):
        document = document["error"]
    if isinstance(document, str):
        return {"message": document}
    return _unwrap_gateway_error(document) if isinstance(document, dict) else {}


def _unwrap_gateway_error(error: JsonObject) -> JsonObject:
    """Merge in the provider's own error, which OpenRouter puts in `metadata.raw` under a generic message."""
    if not (raw := as_object(error.get("metadata")).get("raw")):
        return error
    text = as_json_text(raw)
    inner = _error_object(decode_json(text))
    message = ": ".join(filter(None, (as_text(error.get("message")), as_text(inner.get("message")) or text)))
    return {**error, **without_none(**inner), "message": message, "gateway_code": error.get("code")}


def _details(error: JsonObject) -> list[JsonObject]:
    return as_one_or_more_objects(error.get("details"))


def _code_fields(error: JsonObject) -> list[Any]:
    details = [detail.get("error_code") or detail.get("reason") for detail in _details(error)]
    return [*details, error.get("code"), error.get("type"), error.get("status"), error.get("gateway_code")]


def _codes(error: JsonObject) -> list[str]:
    return [code for code in _code_fields(error) if code and isinstance(code, str)]


def _classify(status: int, error: JsonObject) -> ErrorKind:
    for code in _codes(error):
        if code in _KIND_OF_CODE:
            return _KIND_OF_CODE[code]
        if code.endswith("_spend_limit_exceeded"):
            return "billing"
    if _daily_quota_is_spent(error):
        return "billing"
    for phrase, kind in _KIND_OF_PHRASE.items():
        if status == 400 and phrase in str(error.get("message")).lower():
            return kind
    return _KIND_OF_STATUS.get(status, "server" if status >= 500 else "permanent")


def _daily_quota_is_spent(error: JsonObject) -> bool:
    return any(
        "PerDay" in str(violation.get("quotaId"))
        for detail in _details(error)
        for violation in as_one_or_more_objects(detail.get("violations"))
    )


def _describe(heading: str, error: JsonObject, text: str) -> str:
    message = (as_text(error.get("message")) or text).strip()
    code = "".join(f" ({code})" for code in _codes(error)[:1])
    return f"{heading}{code}: {message}" if message else heading + code


def _retry_after(headers: Mapping[str, str], error: JsonObject) -> float | None:
    delays = [
        _float_or_nan(headers.get("retry-after-ms", "")) / 1000,
        _float_or_nan(headers.get("retry-after", "")),
        _seconds_until(headers.get("retry-after", "")),
        *(_float_or_nan(str(detail.get("retryDelay")).removesuffix("s")) for detail in _details(error)),
    ]
    return next((min(delay, _MAX_RETRY_AFTER_SECONDS) for delay in delays if math.isfinite(delay) and delay >= 0), None)


def _float_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _seconds_until(date: str) -> float:
    try:
        parsed = parsedate_tz(date)
        return max(mktime_tz(parsed) - time.time(), 0.0) if parsed else math.nan
    except (ValueError, OverflowError):
        return math.nan
