"""The pages that list asks, show one, and answer it."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response

from ....runtime.store.answered import asks_answered_by
from ....schemas import limits
from ....schemas.asks import OpenAsk, approver_problem
from ....schemas.errors import RefusedError, RunNotFoundError
from ....schemas.record import Answer, Ask
from ....schemas.text import approver_key
from ...runs import asks
from ...runs.show import conversation_of, show_run
from ..auth import INBOX, Identity
from ..context import ANSWER_SECONDS, Approver, RequestContext
from .fields import ABSENT, Field, form_for
from .pages import Form, Page, ask_path, redirect, render

routes = APIRouter(route_class=Page)

PageNumber = Annotated[int, Query(ge=1, le=1_000)]
Whole = Annotated[bool, Query(alias="json")]
"""Whether a form is one field of JSON, in which a person can also add keys and change types."""

_OPEN_PER_PAGE = 50
_ANSWERED_PER_PAGE = 20
_STEPS_SHOWN = 8
_MESSAGES_SHOWN = 6


@routes.get("")
async def waiting_page(request: Request, page: PageNumber = 1, others: bool = False) -> Response:
    """List the open asks that this person may answer, or the other ones. The listing's memos have all that it shows."""
    if "approve" not in request.state.identity.roles:
        return redirect(f"{INBOX}/runs")
    ctx, mine, rest = RequestContext(request), [], []
    for run, ask in await asks.waiting_asks(ctx.reader):
        (rest if _why_not_mine(ask, ctx.identity) else mine).append((run, ask))
    listed, end = rest if others else mine, page * _OPEN_PER_PAGE
    rows = [
        (run, ask, ask.request.question if ask.request.kind in ("approval", "question") else None)
        for run, ask in listed[end - _OPEN_PER_PAGE : end]
    ]
    counts = {"mine": len(mine), "rest": len(rest)}
    return render(request, "waiting", rows=rows, others=others, page=page, more=len(listed) > end, **counts)


@routes.get("/answered")
async def answered_page(request: Request, ctx: Approver, page: PageNumber = 1) -> Response:
    name, end = ctx.identity.caller.principal, page * _ANSWERED_PER_PAGE
    ids = [] if ctx.reader.connection.never_ran else await asks_answered_by(ctx.reader.values.store, name)

    async def row(ask_id: str) -> tuple[Ask, Answer] | None:
        # The run may be gone, or belong to a namesake in another scope.
        with suppress(RunNotFoundError):
            ask = await asks.find_ask(ctx.reader, ask_id)
            return (answer := _answer_of(ask, name)) and (ctx.app.redact.ask(ask), answer)

    rows = [*filter(None, await asyncio.gather(*map(row, ids[end - _ANSWERED_PER_PAGE : end])))]
    return render(request, "answered", rows=rows, page=page, more=len(ids) > end)


@routes.get("/asks/{ask_id}")
async def ask_page(request: Request, ctx: Approver, ask_id: str, whole: Whole = False, sent: bool = False) -> Response:
    ask = await asks.find_ask(ctx.reader, ask_id)
    return await _show(request, ctx, ask, _answer_form(ask, whole), {}, sent=sent)


@routes.post("/asks/{ask_id}")
async def answer_ask(request: Request, ctx: Approver, ask_id: str, form: Form, whole: Whole = False) -> Response:
    ask = await asks.find_ask(ctx.reader, ask_id)
    action, fields, value = form.get("action"), _answer_form(ask, whole), None
    try:
        if action == "reject" and not form.get("reason", "").strip():
            raise RefusedError("give a reason for rejecting it")
        if fields and action in ("answer", "done"):
            value = _read(fields, form)
        return await _send(ctx, ask, form, action, value)
    except RefusedError as error:
        # Read it again, because someone else's answer may be the reason.
        ask = await asks.find_ask(ctx.reader, ask_id)
        return await _show(request, ctx, ask, fields, form, problem=ctx.app.redact(str(error)))


@routes.get("/asks/{ask_id}/edit")
async def edit_page(request: Request, ctx: Approver, ask_id: str, whole: Whole = False) -> Response:
    ask = await asks.find_ask(ctx.reader, ask_id)
    if not ask.editable or await _obstacle(ctx, ask) is not None:
        return redirect(ask_path(ask.id))
    return render(request, "edit", ask=ask, fields=_edit_form(ask, whole), form={}, whole=whole, problem="")


@routes.post("/asks/{ask_id}/edit")
async def edit_ask(request: Request, ctx: Approver, ask_id: str, form: Form, whole: Whole = False) -> Response:
    """Show an edit for review, and send it once it is confirmed. The review carries the form in hidden fields."""
    ask = await asks.find_ask(ctx.reader, ask_id)
    fields, problem = _edit_form(ask, whole), ""
    values = {"ask": ask, "fields": fields, "form": form, "whole": whole}
    try:
        # The signal takes null for "no edit", which would approve the old arguments.
        if (value := _read(fields, form)) is None and fields.is_changed:
            raise RefusedError("an edit cannot be null")
        if form.get("action") == "approve":
            return await _send(ctx, ask, form, "approve", value)
        if form.get("action") == "review":
            if not fields.is_changed:
                raise RefusedError("you have changed nothing")
            return render(request, "review", **values)
    except RefusedError as error:
        problem = ctx.app.redact(str(error))
    return render(request, "edit", 422 if problem else 200, problem=problem, **values)


async def _show(
    request: Request,
    ctx: RequestContext,
    ask: Ask,
    fields: Field | None,
    form: dict[str, str],
    *,
    problem: str = "",
    sent: bool = False,
) -> Response:
    run = ctx.app.redact.view(await show_run(ctx.reader, ask.run_id, limit=_STEPS_SHOWN))
    # What the run did after the ask is not for someone who may only approve.
    asked_at = [at for at, step in enumerate(run.steps) if any(each.id == ask.id for each in step.asks)]
    steps = run.steps if ask.outcome is None else run.steps[: min(asked_at, default=0)]
    messages = await conversation_of(ctx.reader, ask.run_id) if ask.outcome is None else ()
    return render(
        request,
        "ask",
        422 if problem else 200,
        ask=ctx.app.redact.ask(ask),
        obstacle=await _obstacle(ctx, ask),
        my_answer=_answer_of(ask, ctx.identity.caller.principal),
        fields=fields,
        form=form,
        problem=problem,
        sent=sent,
        run=run,
        # An earlier ask of the same step is where someone edited the arguments.
        steps=[step for step in steps if step.state != "unfinished" or step.calls or len(step.asks) > 1],
        messages=messages[-_MESSAGES_SHOWN:],
        earlier_messages=max(len(messages) - _MESSAGES_SHOWN, 0),
    )


async def _send(ctx: RequestContext, ask: Ask, form: dict[str, str], action: str | None, value: Any) -> Response:
    """Send an answer, and go to the ask's page. Raise `RefusedError` if it had no effect."""
    if form.get("digest") != ask.digest:
        raise RefusedError("the page that you answered on did not show this ask; read it here, and answer again")
    if len(reason := form.get("reason", "").replace("\r\n", "\n").strip()) > limits.REASON_CHARS:
        raise RefusedError(f"a reason may have up to {limits.REASON_CHARS:,} characters")
    identity = ctx.identity
    by = (not identity.authenticated and form.get("by", "").strip()) or identity.caller.principal
    fields = {"action": action, "by": by, "reason": reason, "value": value, "digest": ask.digest}
    answer = asks.answer(ctx.reader, ask.id, fields, authenticated=identity.authenticated)
    if (receipt := await ctx.until_interrupted(answer, ANSWER_SECONDS)) is None:
        raise HTTPException(503, "what became of your answer is unknown; open the ask before you answer again")
    if receipt.state == "refused":
        raise RefusedError(receipt.message)
    return redirect(ask_path(receipt.ask.id) + ("?sent=1" if receipt.state == "queued" else ""))


def _read(fields: Field, form: dict[str, str]) -> Any:
    value = fields.read(form)
    if any(leaf.problem for leaf in fields.leaves()):
        raise RefusedError("correct the fields that are marked below")
    return None if value is ABSENT else value


def _edit_form(ask: Ask, whole: bool) -> Field:
    return form_for("Value", ask.value_schema or {}, ask.arguments, fixed=ask.fixed_args, whole=whole)


def _answer_form(ask: Ask, whole: bool) -> Field | None:
    """Return the form for a question's answer, or for the result that an operator gives."""
    if "answer" in ask.actions:
        return form_for("Your answer", ask.value_schema or {"type": "string"}, whole=whole)
    if "done" not in ask.actions:
        return None
    if ask.value_schema:
        return form_for("Its result", ask.value_schema, whole=whole)
    return Field("f", "Its result", ABSENT, required=False, kind="any")


async def _obstacle(ctx: RequestContext, ask: Ask) -> str | None:
    """Return the reason why this person cannot answer the ask, if they cannot."""
    waiting = None if ask.outcome else await asks.still_open(ctx.reader, ask)
    return "" if waiting is None else _why_not_mine(waiting, ctx.identity)


def _why_not_mine(ask: OpenAsk, identity: Identity) -> str | None:
    rules, name = ask.request.gate, identity.caller.principal
    if not identity.authenticated:
        # The project's owner can answer under any name, as on the command line.
        return "only someone who has signed in with a personal link can answer this" if rules.authenticated else None
    if any(approver_key(vote.by) == approver_key(name) for vote in ask.votes):
        return "it needs someone else's approval too"
    return approver_problem(rules, name, authenticated=True)


def _answer_of(ask: Ask, name: str) -> Answer | None:
    return next((each for each in reversed(ask.answers) if approver_key(each.by) == approver_key(name)), None)
