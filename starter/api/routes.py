"""The API's request bodies and routes.

These names are public: the OpenAPI document uses a body's class name as its schema name, a route's name as its
operation id, and their docstrings as descriptions.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated, Any
from urllib.parse import quote, unquote

from fastapi import APIRouter, Body, Depends, Header, HTTPException, Path, Query, Response
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from ...compiler.simulation import CompiledSimulation, compile_simulation
from ...compiler.source.document import document_of
from ...schemas import limits
from ...schemas.asks import AnswerAction, approver_problem
from ...schemas.budget import Budget
from ...schemas.errors import ChainwrightError
from ...schemas.evidence import Evidence
from ...schemas.live import Token
from ...schemas.plan import ApprovalRules, Plan
from ...schemas.record import Ask, Receipt, RunListing, RunRecord, Status
from ...schemas.text import approver_key
from ...schemas.values import ValueType
from ...schemas.view import RunView, StepView
from ..runs import asks
from ..runs.evidence import NoEvidenceError, load_evidence
from ..runs.labels import parse_labels
from ..runs.search import run_filter
from ..runs.show import show_run, show_step
from ..runs.start import CompiledDefinition, cancel
from ..runs.stream import stream
from .context import ANSWER_SECONDS, Approver, Submitter
from .errors import documented_errors, to_http_error

run_routes = APIRouter(tags=["runs"])
task_routes = APIRouter(tags=["simulation tasks"])
ask_routes = APIRouter(tags=["asks"])

_NAME_CHARS = 255
_START_ERRORS = documented_errors(400, 409, 413, 415)


def _finite(value: Any) -> Any:
    """Refuse `NaN` and `1e999`. Python parses them, they later become null, and a null edit is a plain approval."""
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise ValueError("it has a number that is not finite") from None
    except RecursionError:
        raise ValueError(f"it is nested more than {limits.NESTING} deep") from None
    return value


_Json = Annotated[Any, AfterValidator(_finite)]
_Workflow = Annotated[str, Field(max_length=_NAME_CHARS, description="A name in the project's `workflows/`.")]

RunId = Annotated[str, Path(description="The run's id, percent-encoded."), AfterValidator(unquote)]
LabelPairs = Annotated[tuple[str, ...], Query(description="A label, as `KEY=VALUE`. Repeat it for several.")]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=_NAME_CHARS,
        description="Within a scope, the same key never starts a second run.",
    ),
]


class Execute(BaseModel):
    """A request in kerf's format. As in kerf, other fields are ignored."""

    workflow_name: _Workflow
    input_data: str
    fallback_enabled: bool = Field(True, description="False leaves a kerf workflow's reply unchecked by its schema.")


class Start(BaseModel):
    """A request to start a run."""

    model_config = ConfigDict(extra="forbid")

    workflow: _Workflow
    input: _Json = Field("", description="Any JSON. For a simulation task, an object that overrides its `inputs`.")
    input_type: ValueType | None = Field(None, description="By default it follows the value.")
    vars: dict[str, str] = Field(default_factory=dict)
    attach: list[str] = Field(default_factory=list, description="The `id` of each file, from `POST /attachments`.")
    budget: Budget | None = Field(None, description="It can lower the project's limits, and not raise them.")
    labels: dict[str, str] = Field(default_factory=dict, description="`GET /runs` finds the run by these.")
    continues: str | None = Field(None, description="An ended run's id. This run keeps its conversation and vars.")


class Verdict(BaseModel):
    """An answer to an ask."""

    # Unknown fields are refused: a misspelt `value` would approve the arguments that the sender meant to edit.
    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"action": "approve", "reason": "OK"}]})

    action: AnswerAction
    reason: str = Field("", max_length=limits.REASON_CHARS)
    value: _Json = Field(None, description="The edit for `approve`, the answer for `answer`, the result for `done`.")
    digest: str = Field("", max_length=limits.NAME_CHARS, description="If given, it must be the ask's digest.")
    by: str | None = Field(
        None, max_length=limits.NAME_CHARS, description="Who answers. With a token, it can only be its principal."
    )


def _location(run_id: str) -> dict[str, str]:
    return {"Location": f"/runs/{quote(run_id, safe='')}"}


@run_routes.post("/execute", responses=_START_ERRORS, response_model=dict[str, Any])
async def execute(ctx: Submitter, body: Execute, key: IdempotencyKey = None) -> Response:
    """Run a workflow and wait for its result, as kerf does. A chain's or a simulation task's is in `output`."""
    compiled = await ctx.compile(body.workflow_name)
    is_kerf = isinstance(compiled.definition, Plan) and compiled.definition.origin == "kerf"
    run_id = await ctx.start(
        _without_schema(compiled) if is_kerf and not body.fallback_enabled else compiled, key, body.input_data
    )
    if (record := await ctx.until_interrupted(ctx.reader.result(run_id))) is None:
        raise HTTPException(503, f'the server is stopping, and the run "{run_id}" continues', _location(run_id))
    if record.status is Status.CANCELLED:
        raise HTTPException(409, f'the run "{run_id}" was cancelled', _location(run_id))
    if record.status is Status.BLOCKED:
        raise HTTPException(422, f'the run "{run_id}" is BLOCKED: {record.error}', _location(run_id))
    if record.status is not Status.COMPLETED:
        status = 500 if record.error_kind in ("internal", "store") else 422
        raise HTTPException(status, record.error, _location(run_id))
    return JSONResponse(record.output if is_kerf else {"output": record.output}, headers=_location(run_id))


def _without_schema(compiled: CompiledDefinition) -> CompiledDefinition:
    """Return a kerf workflow that does not check the model's reply against its schema."""
    plan = compiled.definition
    assert isinstance(plan, Plan)
    tasks = tuple(task.replace(extraction=task.extraction.replace(json_schema=None)) for task in plan.tasks)
    return replace(compiled, definition=plan.replace(tasks=tasks))


@run_routes.post("/runs", status_code=201, responses=_START_ERRORS)
async def start_run(ctx: Submitter, body: Start, response: Response, key: IdempotencyKey = None) -> RunRecord:
    """Start one of the project's workflows, of any format, without waiting for it."""
    compiled = await ctx.compile(body.workflow)
    run_id = await ctx.start(
        compiled,
        key,
        body.input,
        input_type=body.input_type,
        variables=body.vars,
        budget=body.budget,
        labels=body.labels,
        uploads=body.attach,
        continues=body.continues,
    )
    response.headers.update(_location(run_id))
    return await ctx.record(run_id)


@run_routes.get("/runs")
async def list_runs(
    ctx: Submitter,
    limit: Annotated[int, Query(ge=1, le=1_000)] = 20,
    label: LabelPairs = (),
    chain: Annotated[str | None, Query(description="A chain's id.")] = None,
    status: Annotated[str | None, Query(description="Such as `failed`, in either case.")] = None,
    since: Annotated[str | None, Query(description="The earliest start: an age such as `2d`, or a time.")] = None,
    children: Annotated[bool, Query(description="List child workflows too.")] = False,
) -> list[RunListing]:
    """List the scope's runs that meet all the conditions: unfinished ones, then those that ended most recently."""
    return list(
        await ctx.reader.recent(limit, run_filter(parse_labels(label), chain, status, since, children=children))
    )


@run_routes.get("/runs/{run_id}/steps")
async def read_steps(
    ctx: Submitter,
    run_id: RunId,
    first: Annotated[
        int | None, Query(ge=1, description="The first step's number. By default, the last steps.")
    ] = None,
    limit: Annotated[int, Query(ge=1, le=1_000)] = limits.STEPS_SHOWN,
) -> RunView:
    """Return the run's input and vars, and a page of its steps with their calls. Long values are abridged."""
    view = ctx.app.redact.view(await show_run(ctx.reader, run_id, first, limit))
    return view.replace(url=None) if ctx.identity.authenticated else view


@run_routes.get("/runs/{run_id}/steps/{number}")
async def read_step(ctx: Submitter, run_id: RunId, number: Annotated[int, Path(ge=1)]) -> StepView:
    """Return one step in full, with each request as it was sent and each raw reply."""
    return ctx.app.redact.step(await show_step(ctx.reader, run_id, number))


@run_routes.get("/runs/{run_id}")
async def read_run(
    ctx: Submitter,
    run_id: RunId,
    wait: Annotated[
        float, Query(ge=0, le=limits.LONG_POLL_SECONDS, description="Wait this many seconds for it to end.")
    ] = 0,
) -> RunRecord:
    """Return the run's record. This needs no worker."""
    record = await ctx.reader.status(run_id)
    if wait and not record.status.finished:
        record = await ctx.until_interrupted(ctx.reader.result(run_id), wait) or await ctx.reader.status(run_id)
    return ctx.redacted(record)


async def _existing_run(ctx: Submitter, run_id: RunId) -> str:
    """Check that the run exists. This is a dependency because a stream's status is sent before its body runs."""
    return (await ctx.reader.status(run_id)).id


def _event(name: str, data: BaseModel, exclude: set[str] | None = None) -> ServerSentEvent:
    # Some clients, such as httpx's `iter_lines`, would split a line at a model's U+2028.
    return ServerSentEvent(event=name, raw_data=data.model_dump_json(exclude=exclude, ensure_ascii=True))


@run_routes.get("/runs/{run_id}/events", response_class=EventSourceResponse)
async def follow_run(
    ctx: Submitter, existing: Annotated[str, Depends(_existing_run)]
) -> AsyncIterator[ServerSentEvent]:
    """Stream server-sent events until the run ends.

    They are `token` and `reset` for a model's text, `step` for each step, and `run` for the rest of the record.
    """
    events, sent = stream(ctx.reader, existing), 0
    try:
        while event := await ctx.until_interrupted(anext(events)):
            if not isinstance(event, RunRecord):
                yield _event("token" if isinstance(event, Token) else "reset", event)
                continue
            record = ctx.redacted(event)
            for step in record.steps[sent:]:
                yield _event("step", step)
            sent = len(record.steps)
            yield _event("run", record, exclude={"steps", "prints"})
            if record.status.finished:
                return
    except (ChainwrightError, HTTPException) as error:
        yield ServerSentEvent(event="error", data={"detail": ctx.app.redact(to_http_error(error).detail)})


@run_routes.post("/runs/{run_id}/cancel", status_code=202, responses=documented_errors(409))
async def cancel_run(ctx: Submitter, run_id: RunId) -> RunRecord:
    """Request that the run stop and kill its call in flight. It is `CANCELLED` once a worker has done so."""
    await cancel(ctx.reader, run_id)
    record = await ctx.reader.status(run_id)
    if record.status.finished and record.status is not Status.CANCELLED:
        raise HTTPException(409, f'the run "{run_id}" had already ended as {record.status}')
    return ctx.redacted(record)


@task_routes.post("/tasks", status_code=201, responses=_START_ERRORS)
async def submit_task(
    ctx: Submitter,
    body: Annotated[dict[str, Any], Body()],
    response: Response,
    key: IdempotencyKey = None,
    label: LabelPairs = (),
) -> RunRecord:
    """Submit a `uim-task/1.0` request. It is a run like any other, and the record has its envelope."""
    compiled = await asyncio.to_thread(_compile_task_request, body)
    run_id = await ctx.start(CompiledDefinition(compiled.require(), None), key, labels=parse_labels(label))
    response.headers.update(_location(run_id))
    record = await ctx.record(run_id)
    return record.replace(warnings=(*(each.message for each in compiled.findings), *record.warnings))


def _compile_task_request(body: dict[str, Any]) -> CompiledSimulation:
    # The format is not detected, because that would let a caller submit a chain of their own.
    return compile_simulation(document_of(body, "the request"))


@task_routes.get("/tasks/{run_id}")
async def read_envelope(ctx: Submitter, run_id: RunId) -> dict[str, Any]:
    """Return the task's envelope, at any status."""
    if (envelope := (await ctx.record(run_id)).envelope) is None:
        raise HTTPException(404, f'the run "{run_id}" is not a simulation task')
    return envelope


@task_routes.get("/tasks/{run_id}/evidence")
async def read_evidence(ctx: Submitter, run_id: RunId) -> Evidence:
    """Return the rounds or trials, checks and approvals so far. For a chain, its earlier tasks are in `others`."""
    try:
        return ctx.app.redact.evidence(await load_evidence(ctx.reader, run_id))
    except NoEvidenceError:
        raise HTTPException(404, f'the run "{run_id}" is not a simulation task, and has run none') from None


@ask_routes.get("/asks")
async def list_asks(ctx: Approver) -> list[Ask]:
    """List the scope's open asks, oldest first. This needs no worker."""
    return [ctx.app.redact.ask(ask) for ask in await asks.open_asks(ctx.reader)]


@ask_routes.get("/asks/{ask_id}")
async def read_ask(ctx: Approver, ask_id: str) -> Ask:
    """Return one ask, open or closed."""
    return ctx.app.redact.ask(await asks.find_ask(ctx.reader, ask_id))


@ask_routes.post(
    "/asks/{ask_id}/answers",
    responses={
        202: {"model": Receipt, "description": "Temporal has it, and no worker has taken it up yet"},
        **documented_errors(400, 409, 413, 415),
    },
)
async def answer_ask(ctx: Approver, ask_id: str, body: Verdict, response: Response) -> Receipt:
    """Answer an ask, and return what became of the answer. With a token, it is recorded as authenticated."""
    identity = ctx.identity
    by = identity.caller.principal
    if body.by is not None and not identity.authenticated:
        by = body.by
    elif body.by is not None and approver_key(body.by) != approver_key(by):
        raise HTTPException(403, f'this token answers only as "{by}"; leave "by" out')
    answer = asks.answer(ctx.reader, ask_id, {**dict(body), "by": by}, authenticated=identity.authenticated)
    receipt = await ctx.until_interrupted(answer, ANSWER_SECONDS)
    if receipt is None:
        raise HTTPException(503, "what became of the answer is unknown; read the ask before you answer again")
    if receipt.state == "refused":
        raise HTTPException(403 if _refuses_the_person(receipt, by, identity.authenticated) else 409, receipt.message)
    response.status_code = 202 if receipt.state == "queued" else 200
    return receipt.replace(ask=ctx.app.redact.ask(receipt.ask))


def _refuses_the_person(receipt: Receipt, by: str, authenticated: bool) -> bool:
    """Return whether the run refused the person and not the answer.

    This compares messages, because the record does not show whom an ask excludes.
    """
    ask = receipt.ask
    rules = (ApprovalRules(approvers=ask.approvers, authenticated=ask.authenticated), ApprovalRules(excluded=by))
    return receipt.message in (approver_problem(each, by, authenticated=authenticated) for each in rules)
