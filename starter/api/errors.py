"""Error responses: an HTTP status, and JSON with one sentence in `detail`."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException as RoutingException

from ...runtime.store import DamagedValueError, StoreUnavailableError
from ...schemas import limits
from ...schemas.errors import RefusedError, RunNotFoundError, UnavailableError
from ...schemas.text import clip, valid_unicode

_MAX_VALIDATION_ERRORS = 5
_RETRY_SECONDS = "5"
_MEANINGS = {
    400: "The body cannot be read",
    401: "The token is missing or unknown",
    403: "The caller may not do this",
    404: "There is no such thing in the caller's scope",
    409: "It conflicts with what has happened already",
    413: "The body is too large",
    415: "The body is not `application/json`",
    422: "The request, or the workflow that it names, has a mistake",
    503: "Temporal or the value store is unavailable",
}

_log = logging.getLogger("chainwright")


class Problem(BaseModel):
    detail: str


def documented_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI `responses` entries for these error statuses."""
    # Use a reference, because with `model` FastAPI would apply the media type of the route's success response.
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": _MEANINGS[status], "content": content} for status in statuses}


def error_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    body = json.dumps({"detail": valid_unicode(clip(detail, limits.ERROR_CHARS))})
    wait = {"Retry-After": _RETRY_SECONDS} if status == 503 else {}
    return Response(body, status, {**wait, **(headers or {})}, "application/json")


def to_http_error(error: Exception) -> RoutingException:
    """Return the status and message that a caller gets for any exception."""
    match error:
        case RoutingException(status_code=404, detail="Not Found"):
            return HTTPException(404, "there is no such route; /docs lists them")
        case RoutingException():
            return error
        case RequestValidationError():
            return HTTPException(422, "; ".join(map(_describe_invalid, error.errors()[:_MAX_VALIDATION_ERRORS])))
        case RunNotFoundError():
            # Drop the advice after the semicolon, which is about the command line.
            return HTTPException(404, str(error).rpartition("; ")[0] or str(error))
        case RefusedError():
            return HTTPException(422, str(error))
        case UnavailableError():
            # The message names addresses and folders, and only the operator can act on it.
            _log.error("%s", error)
            stored = isinstance(error, StoreUnavailableError | DamagedValueError)
            what = "the value store" if stored else "Temporal or a worker"
            return HTTPException(503, f"{what} is unavailable, and the server's log says why; try again later")
        case _:
            return HTTPException(500, "the server has failed, and its log says why")


async def handle_error(request: Request, error: Exception) -> Response:
    problem = to_http_error(error)
    return error_response(problem.status_code, request.app.state.shared.redact(problem.detail), problem.headers)


def _describe_invalid(error: Mapping[str, Any]) -> str:
    source, *path = error["loc"]
    if error["type"] == "json_invalid":
        return f"the body is not JSON: {error['ctx']['error']} (character {path[0]})"
    place = clip(".".join(map(str, path)), 100) or f"the {source}"
    reasons = {"extra_forbidden": "there is no such field", "missing": "it is required"}
    return f"{place}: {reasons.get(error['type']) or error['msg'].removeprefix('Value error, ')}"
