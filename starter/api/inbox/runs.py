"""The pages that list runs, and show a run, its conversation and its steps."""

import re
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from ....schemas.errors import RefusedError
from ....schemas.record import Status
from ...runs.labels import parse_labels
from ...runs.search import run_filter
from ...runs.show import conversation_of, show_run, show_step
from ..context import Submitter
from ..routes import RunId
from .pages import Page, render

routes = APIRouter(route_class=Page)

Position = Annotated[int | None, Query(ge=1)]

_RUNS_PER_PAGE = 50
_STEPS_PER_PAGE = 50
_MESSAGES_PER_PAGE = 100
# A label's value may hold a comma too.
_BETWEEN_LABELS = re.compile(r",(?=\s*(?:[\w./-]+=|$))")


@routes.get("/runs")
async def runs_page(
    request: Request,
    ctx: Submitter,
    chain: str = "",
    status: str = "",
    label: str = "",
    since: str = "",
    page: Annotated[int, Query(ge=1, le=200)] = 1,
) -> Response:
    runs, problem, end = [], "", page * _RUNS_PER_PAGE
    try:
        labels = parse_labels([each.strip() for each in _BETWEEN_LABELS.split(label) if each.strip()])
        wanted = run_filter(labels=labels, chain=chain.strip(), status=status, since=since.strip())
        runs = await ctx.reader.recent(end + 1, wanted)
    except RefusedError as error:
        problem = str(error)
    return render(
        request,
        "runs",
        422 if problem else 200,
        runs=runs[end - _RUNS_PER_PAGE : end],
        filters={"chain": chain, "status": status, "label": label, "since": since},
        statuses=list(Status),
        problem=problem,
        page=page,
        more=len(runs) > end,
    )


@routes.get("/runs/{run_id}")
async def run_page(
    request: Request, ctx: Submitter, run_id: RunId, first: Position = None, message: Position = None
) -> Response:
    """Show a run, with the steps from number `first` and the messages from number `message`. By default, the last."""
    run = ctx.app.redact.view(await show_run(ctx.reader, run_id, first, _STEPS_PER_PAGE))
    messages = await conversation_of(ctx.reader, run_id)
    skipped = message - 1 if message else max(len(messages) - _MESSAGES_PER_PAGE, 0)
    # Temporal's web UI shows every scope, so only the scope that its own runs have is pointed to it.
    operator = ctx.identity.caller.scope == ctx.app.settings().network_scope
    return render(
        request,
        "run",
        run=run,
        temporal=run.url if operator else None,
        steps_per_page=_STEPS_PER_PAGE,
        messages=messages[skipped : skipped + _MESSAGES_PER_PAGE],
        first_message=skipped + 1,
        message_count=len(messages),
        messages_per_page=_MESSAGES_PER_PAGE,
    )


@routes.get("/runs/{run_id}/steps/{number}")
async def step_page(request: Request, ctx: Submitter, run_id: RunId, number: int) -> Response:
    step = ctx.app.redact.step(await show_step(ctx.reader, run_id, number))
    return render(request, "step", run_id=run_id, step=step)
