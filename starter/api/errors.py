"""Errors as callers see them: an HTTP status, and one sentence in `detail` without the server's paths.

The errors inside a run's record are redacted too.
"""

import json
import logging
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException as RoutingException

from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.store import DamagedValueError, StoreUnavailableError
from ...schemas import limits
from ...schemas.errors import RefusedError, RunNotFoundError, UnavailableError
from ...schemas.evidence import ChainOutcome, Evidence, StudyEvidence
from ...schemas.record import Ask, RunRecord
from ...schemas.text import clip, valid_unicode
from ...schemas.view import RunView, StepView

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


class Redactor:
    """Makes paths in the project relative, and replaces the leading folders of any other path with an ellipsis."""

    def __init__(self, project: Project, settings: Settings) -> None:
        store = [project.root / settings.store.expanduser()] if isinstance(settings.store, Path) else []
        others = (*store, Path(__file__).parents[2], Path(sys.prefix), Path(sys.base_prefix), Path("~").expanduser())
        self._root = str(project.root)
        folders = sorted({self._root, *map(str, others)} - {"/"}, key=len, reverse=True)
        self._folders = re.compile(rf"(?<![\w.-])({'|'.join(map(re.escape, folders))})(/|(?![\w-]|\.\w))")
        # A worker or tool may name any folder. A real top-level folder tells a path from a URL or a JSON pointer.
        tops = "|".join(re.escape(path.name) for path in Path("/").iterdir())
        self._others = re.compile(rf"(?<![\w.…/-])/(?:{tops})/(?:[^\s/'\"]+/)*")

    def __call__(self, text: str) -> str:
        return self._others.sub("…/", self._folders.sub(self._replace, text))

    def _replace(self, match: re.Match[str]) -> str:
        if match[1] != self._root:
            return f"…{match[2]}"
        return "" if match[2] else "the project"

    def record(self, record: RunRecord) -> RunRecord:
        return record.replace(
            error=record.error and self(record.error),
            notice=record.notice and self(record.notice),
            warnings=tuple(map(self, record.warnings)),
            steps=tuple(step.replace(error=self(step.error)) if step.error else step for step in record.steps),
            approvals=tuple(map(self.ask, record.approvals)),
            envelope=record.envelope and self._envelope(record.envelope),
        )

    def view(self, view: RunView) -> RunView:
        return view.replace(
            error=view.error and self(view.error),
            notice=view.notice and self(view.notice),
            warnings=tuple(map(self, view.warnings)),
            steps=tuple(map(self.step, view.steps)),
        )

    def step(self, step: StepView) -> StepView:
        return step.replace(
            error=step.error and self(step.error),
            warnings=tuple(map(self, step.warnings)),
            asks=tuple(map(self.ask, step.asks)),
            calls=tuple(call.replace(error=call.error and self(call.error)) for call in step.calls),
            children=tuple(child.replace(error=child.error and self(child.error)) for child in step.children),
        )

    def ask(self, ask: Ask) -> Ask:
        # A person must see exactly what they approve or answer. The other kinds of ask quote an error.
        return ask if ask.kind in ("approval", "question") else ask.replace(question=self(ask.question))

    def evidence(self, evidence: Evidence) -> Evidence:
        return evidence.replace(
            envelope=self._envelope(evidence.envelope),
            timeline=tuple(each.replace(reason=self(each.reason)) for each in evidence.timeline),
            approvals=tuple(map(self.ask, evidence.approvals)),
            chains=tuple(map(self._chain, evidence.chains)),
            study=evidence.study and self._study(evidence.study),
            others=tuple(map(self.evidence, evidence.others)),
        ).with_digest()

    def _study(self, study: StudyEvidence) -> StudyEvidence:
        found = study.conclusion
        return study.replace(
            trials=tuple(trial.replace(error=self(trial.error)) if trial.error else trial for trial in study.trials),
            conclusion=found.replace(summary=self(found.summary), notes=tuple(map(self, found.notes))),
        )

    def _chain(self, chain: ChainOutcome) -> ChainOutcome:
        return chain.replace(error=chain.error and self(chain.error), approvals=tuple(map(self.ask, chain.approvals)))

    def _envelope(self, envelope: dict[str, Any]) -> dict[str, Any]:
        return {**envelope, "reason": self(envelope["reason"])}
