"""Errors as callers see them: a status, and JSON with one sentence in `detail`."""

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

_FAULTS_SHOWN = 5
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


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    # By reference, since with `model` FastAPI would give it the media type of the route's success.
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": _MEANINGS[status], "content": content} for status in statuses}


def respond(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    body = json.dumps({"detail": valid_unicode(clip(detail, limits.ERROR_CHARS))})
    wait = {"Retry-After": _RETRY_SECONDS} if status == 503 else {}
    return Response(body, status, {**wait, **(headers or {})}, "application/json")


def explain(error: Exception) -> RoutingException:
    match error:
        case RoutingException(status_code=404, detail="Not Found"):
            return HTTPException(404, "there is no such route; /docs lists them")
        case RoutingException():
            return error
        case RequestValidationError():
            return HTTPException(422, "; ".join(map(_fault, error.errors()[:_FAULTS_SHOWN])))
        case RunNotFoundError():
            # The rest is advice on the command line.
            return HTTPException(404, str(error).rpartition("; ")[0] or str(error))
        case RefusedError():
            return HTTPException(422, str(error))
        case UnavailableError():
            # Its own words name addresses and folders, and what to do is the operator's business.
            _log.error("%s", error)
            stored = isinstance(error, StoreUnavailableError | DamagedValueError)
            what = "the value store" if stored else "Temporal or a worker"
            return HTTPException(503, f"{what} is unavailable, and the server's log says why; try again later")
        case _:
            return HTTPException(500, "the server has failed, and its log says why")


async def handle(request: Request, error: Exception) -> Response:
    problem = explain(error)
    return respond(problem.status_code, request.app.state.office.redact(problem.detail), problem.headers)


def _fault(fault: Mapping[str, Any]) -> str:
    source, *path = fault["loc"]
    if fault["type"] == "json_invalid":
        return f"the body is not JSON: {fault['ctx']['error']} (character {path[0]})"
    place = clip(".".join(map(str, path)), 100) or f"the {source}"
    words = {"extra_forbidden": "there is no such field", "missing": "it is required"}
    return f"{place}: {words.get(fault['type']) or fault['msg'].removeprefix('Value error, ')}"
