"""Why a model call failed, and whether another try can help.

This is decided here alone, from the status and the structured codes. A provider's wording never decides whether a
request is retried: it only tells one final failure from another.
"""

import json
import math
import re
import time
from collections.abc import Iterable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Literal
from urllib.parse import quote

from ...schemas import limits
from .json_fields import as_arguments, as_object, as_text, decoded, present

Kind = Literal["rate_limit", "server", "timeout", "auth", "billing", "capacity", "no_model", "permanent"]

_RETRYABLE: frozenset[Kind] = frozenset({"rate_limit", "server", "timeout"})
_KIND_OF_STATUS: dict[int, Kind] = {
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
# These say more than the status that they come with.
_KIND_OF_CODE: dict[str, Kind] = {
    "insufficient_quota": "billing",
    "credit_balance_exhausted": "billing",
    "organization_usage_limit_exceeded": "billing",
    "enforced_spend_limit_reached": "billing",
    "context_length_exceeded": "capacity",
    "exceed_context_size_error": "capacity",
    "model_not_found": "no_model",
    "API_KEY_INVALID": "auth",
}
# Anthropic, Gemini, Ollama and vLLM have no code for these, and answer a plain 400.
_KIND_OF_PHRASE: dict[str, Kind] = {
    "prompt is too long": "capacity",
    "exceeds the maximum number of tokens": "capacity",
    "exceeds the context length": "capacity",
    "maximum context length is": "capacity",
    "credit balance is too low": "billing",
}
# An error inside a 200 response has no status of its own, so its code stands in for one.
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
_BAD_INPUT = re.compile(r"image|policy")
_LONGEST_DELAY = 24 * 3600.0
_TEXT_CHARS = limits.ERROR_CHARS // 4
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class ModelError(Exception):
    """A request that brought no usable reply."""

    def __init__(
        self,
        message: str,
        kind: Kind = "permanent",
        *,
        status: int | None = None,
        retryable: bool | None = None,
        retry_after: float | None = None,
        unreachable: bool = False,
    ) -> None:
        super().__init__(message)
        self.kind: Kind = kind
        self.status = status
        self.retryable = kind in _RETRYABLE if retryable is None else retryable
        self.retry_after = retry_after
        """Seconds that the provider asked us to wait."""
        self.unreachable = unreachable

    @property
    def try_next(self) -> bool:
        """This backend is not there, lacks the model or denies access to it, so the next candidate may serve."""
        return self.unreachable or self.kind == "no_model" or (self.kind == "auth" and self.status == 403)

    @property
    def is_invalid_request(self) -> bool:
        return self.kind == "permanent" and self.status in (400, 422)

    @property
    def interrupted(self) -> bool:
        """The server took the request, and then neither refused it nor finished its reply."""
        return self.kind == "server" and self.status is None and not self.unreachable

    def with_message(self, message: str) -> "ModelError":
        return ModelError(
            message,
            self.kind,
            status=self.status,
            retryable=self.retryable,
            retry_after=self.retry_after,
            unreachable=self.unreachable,
        )


def response_error(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    """Classify a response that is not a success. Header names are in lower case."""
    text = body.decode("utf-8", "replace")
    try:
        error = _error_object(json.loads(text))
    except (ValueError, RecursionError):
        error = {}
    kind = _kind(status, error)
    advice = None if kind == "billing" else {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    return ModelError(
        _describe(f"HTTP {status}", error, text),
        kind,
        status=status,
        retryable=advice,
        retry_after=_retry_after(headers, error),
    )


def stream_error(document: Any, text: str) -> ModelError:
    """Classify an error that came with status 200. `document` is `text`, decoded."""
    error = _error_object(document)
    stated = [int(code) for code in map(str, _code_fields(error)) if re.fullmatch(r"[45][0-9][0-9]", code)]
    implied = [_STATUS_OF_CODE[code] for code in _codes(error) if code in _STATUS_OF_CODE]
    implied += [400 for code in _codes(error) if _BAD_INPUT.search(code)]
    status = next(iter(stated + implied), None)
    return ModelError(
        _describe("error in an HTTP 200 response", error, text),
        _kind(status or 500, error),
        status=status,
        retry_after=_retry_after({}, error),
    )


def program_error(said: str, status: int, codes: Iterable[str]) -> ModelError:
    """Classify a failure that the `claude` program reports. `status` is that of its own request, or 0."""
    # Its releases before 2.1.110 give the status in the text alone, and no release has one for being logged out.
    if not status and (stated := re.match(r"API Error: ([45][0-9][0-9])\b", said)):
        status = int(stated[1])
    implied = [_STATUS_OF_CODE[code] for code in codes if code in _STATUS_OF_CODE]
    status = status or next(iter(implied), 401 if "Please run /login" in said else 400)
    return ModelError(said, _kind(status, {"message": said}), status=status)


def broken_reply(what: str) -> ModelError:
    """The connection failed, or the server's answer is not a whole reply."""
    return ModelError(what, "server")


def no_connection(what: str, *, timed_out: bool = False) -> ModelError:
    return ModelError(what, "timeout" if timed_out else "server", unreachable=True)


def oversized_reply(what: str = f"is larger than {limits.VALUE_BYTES // limits.MIB} MiB") -> ModelError:
    return ModelError(f"the reply {what}; set max_tokens to keep it shorter", "permanent")


def presentable(text: str, secrets: Iterable[str]) -> str:
    """A server's text without our secrets, short, and safe to print."""
    spellings = {
        spelling
        for secret in secrets
        if secret
        for escaped in [json.dumps(secret)[1:-1]]
        for spelling in (secret, escaped, escaped.replace("/", "\\/"), quote(secret, safe="", errors="replace"))
    }
    # Secrets go before the text is cut, or the cut could leave half of one.
    for spelling in sorted(spellings, key=len, reverse=True):
        # Local servers are given keys such as "x", which must not eat into ordinary words.
        pattern = re.escape(spelling) if len(spelling) >= 8 else rf"(?<!\w){re.escape(spelling)}(?!\w)"
        text = re.sub(pattern, "[redacted]", text)
    if len(text) > _TEXT_CHARS:
        text = text[:_TEXT_CHARS] + "…"
    return _UNPRINTABLE.sub("\ufffd", text.replace("\r\n", "\n"))


def _error_object(document: Any) -> dict[str, Any]:
    if isinstance(document, list) and document:
        document = document[0]
    if isinstance(document, dict) and document.get("error"):
        document = document["error"]
    if isinstance(document, str):
        return {"message": document}
    return _unwrapped(document) if isinstance(document, dict) else {}


def _unwrapped(error: dict[str, Any]) -> dict[str, Any]:
    """OpenRouter says "Provider returned error", and has the provider's own error in `metadata.raw`."""
    if not (raw := as_object(error.get("metadata")).get("raw")):
        return error
    text = as_arguments(raw)
    inner = _error_object(decoded(text))
    message = ": ".join(filter(None, (as_text(error.get("message")), as_text(inner.get("message")) or text)))
    return {**error, **present(**inner), "message": message, "gateway_code": error.get("code")}


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _code_fields(error: dict[str, Any]) -> list[Any]:
    details = [detail.get("error_code") or detail.get("reason") for detail in _objects(error.get("details"))]
    return [*details, error.get("code"), error.get("type"), error.get("status"), error.get("gateway_code")]


def _codes(error: dict[str, Any]) -> list[str]:
    return [code for code in _code_fields(error) if code and isinstance(code, str)]


def _kind(status: int, error: dict[str, Any]) -> Kind:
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


def _daily_quota_is_spent(error: dict[str, Any]) -> bool:
    return any(
        "PerDay" in str(violation.get("quotaId"))
        for detail in _objects(error.get("details"))
        for violation in _objects(detail.get("violations"))
    )


def _describe(heading: str, error: dict[str, Any], text: str) -> str:
    message = error.get("message")
    said = (message if message and isinstance(message, str) else text).strip()
    code = "".join(f" ({code})" for code in _codes(error)[:1])
    return f"{heading}{code}: {said}" if said else heading + code


def _retry_after(headers: Mapping[str, str], error: dict[str, Any]) -> float | None:
    delays = [
        _number(headers.get("retry-after-ms", "")) / 1000,
        _number(headers.get("retry-after", "")),
        _seconds_until(headers.get("retry-after", "")),
        *(_number(str(detail.get("retryDelay")).removesuffix("s")) for detail in _objects(error.get("details"))),
    ]
    return next((min(delay, _LONGEST_DELAY) for delay in delays if math.isfinite(delay) and delay >= 0), None)


def _number(text: str) -> float:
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
