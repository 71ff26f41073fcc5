"""Makes the checks of an answer that the workflow cannot: its time, its authentication and its value."""

import json
from datetime import UTC, datetime
from typing import Any

from temporalio import activity
from temporalio.service import RPCError

from ..compiler.chain.approvals import why_edit_is_lost
from ..compiler.chain.graph import TaskGraph
from ..compiler.policy.evaluate import decide
from ..runtime.inputs import typed_input
from ..runtime.store.answered import index_answer
from ..runtime.store.metadata import is_attested
from ..schemas.asks import SIGNAL, UNNAMED, AskDetail, AskOutcome, Vote, approver_problem
from ..schemas.errors import RefusedError
from ..schemas.plan import ApprovalRules, Plan
from ..schemas.text import clip, utc_time, valid_unicode
from ..schemas.values import Value
from ..schemas.wait_contracts import AnswerCheck, AnswerCheckResult
from .asks.preview import is_copy_of_preview, preview_of
from .errors import WorkerNotReadyError
from .services import Services


async def check_answer(services: Services, check: AnswerCheck) -> AnswerCheckResult:
    """Return the vote that an answer amounts to, or why it is refused. A vote is indexed under its sender's name."""
    result = await _check(services, check)
    if result.vote:
        await index_answer(services.values.store, result.vote.by, check.signal.ask, activity.info().workflow_id or "")
    return result


async def _check(services: Services, check: AnswerCheck) -> AnswerCheckResult:
    at, sender = await _signal_event(check.ordinal)
    ask, signal = check.ask.as_of(at), check.signal
    if ask.expires_at is not None and at >= ask.expires_at:
        return AnswerCheckResult(refusal=f"the ask expired at {utc_time(ask.expires_at)}, before this answer came")
    authenticated = await is_attested(services.values.store, activity.info().workflow_id or "", ask.opened_at, signal)
    if why := approver_problem(ask.request.gate, signal.by, authenticated=authenticated):
        return AnswerCheckResult(refusal=why)
    vote = Vote(
        action=signal.action,
        by=signal.by.strip() or UNNAMED,
        reason=signal.reason,
        at=at,
        sender=sender,
        authenticated=authenticated,
        nonce=signal.nonce,
    )
    if signal.action not in ("answer", "done") and signal.value is None:
        return AnswerCheckResult(vote=vote)

    detail = await services.values.load_record(AskDetail, ask.request.detail)
    try:
        if signal.action != "approve":
            value = typed_input(signal.value, None)
            await _require_fit(services, value.data, detail.value_schema)
        elif (value := await _edit(services, detail, signal.value)) is None:
            return AnswerCheckResult(vote=vote)
        elif detail.provider is None:
            await _require_a_reader(services, check, detail, value)
    except RefusedError as error:
        return AnswerCheckResult(refusal=valid_unicode(clip(f"the value is refused: {error}", 500)))
    vote = vote.replace(value=await services.values.save(value, detail.arguments), preview=preview_of(value.as_json()))
    if signal.action != "approve":
        return AnswerCheckResult(vote=vote)
    if detail.provider is None:
        vote = vote.replace(escalated=ask.request.gate.escalate is None)
        return AnswerCheckResult(vote=vote, outcome=_after_edit(ask.request.gate, vote))
    decision = decide(
        (await services.load_run(check.run)).pin.policy, detail.provider, detail.tool, value.data, detail.fixed_args
    )
    vote = vote.replace(escalated=bool(ask.added) and decision.gate.escalated() == ask.request.gate)
    outcomes: dict[str, AskOutcome] = {
        "deny": "denied",
        "allow": "approved",
        "approve": _after_edit(ask.request.gate if vote.escalated else decision.gate, vote),
    }
    return AnswerCheckResult(vote=vote, outcome=outcomes[decision.action], note=decision.why)


async def _signal_event(ordinal: int) -> tuple[datetime, str]:
    """Return the signal's time and sender from the history. Workflow time only tells when a worker got to it."""
    info = activity.info()
    handle = activity.client().get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
    try:
        async for event in handle.fetch_history_events():
            signal = event.workflow_execution_signaled_event_attributes
            if signal.signal_name == SIGNAL and (ordinal := ordinal - 1) < 0:
                return event.event_time.ToDatetime(UTC), signal.identity[:200]
    except RPCError as error:
        raise WorkerNotReadyError(f"cannot read the run's history: {error}") from None
    raise WorkerNotReadyError("the answer is not in the run's history yet")


async def _edit(services: Services, detail: AskDetail, given: Any) -> Value | None:
    """Return the edited arguments, or `None` if they are unchanged."""
    assert detail.arguments is not None
    old = await services.values.load(detail.arguments)
    try:
        new = typed_input(given, old.type)
    except RefusedError as error:
        raise RefusedError(f"an edit must have the type of what it replaces ({error})") from None
    new_text, old_text = (json.dumps(each.as_json(), sort_keys=True, ensure_ascii=False) for each in (new, old))
    if new_text == old_text:
        return None
    if is_copy_of_preview(new_text, old_text):
        raise RefusedError("it holds a value that the web UI has shortened; edit the whole arguments in the inbox")
    if detail.provider is None or not isinstance(old.data, dict):
        return new
    if not isinstance(new.data, dict):
        raise RefusedError("an edit gives all the arguments, as a JSON object")
    if fixed := [name for name in detail.fixed_args if new.data.get(name) != old.data.get(name)]:
        raise RefusedError(f'"{fixed[0]}" is fixed by the task\'s args, so an edit cannot change it')
    if schema := detail.value_schema:
        required = [name for name in schema.get("required", ()) if name not in detail.fixed_args]
        await _require_fit(services, new.data, {**schema, "required": required})
    return new


async def _require_a_reader(services: Services, check: AnswerCheck, detail: AskDetail, new: Value) -> None:
    """Refuse an edit of an `approval` task's input if the run would continue with what the edit was to replace."""
    assert detail.arguments is not None
    old, keys = (await services.values.load(detail.arguments)).data, None
    if isinstance(old, dict) and isinstance(new.data, dict):
        keys = [key for key in old | new.data if key not in old or key not in new.data or old[key] != new.data[key]]
    handlers = services.handlers
    loaded, parent = await services.load_run(check.run), None
    if site := check.run.called_from:
        plan = await services.values.load_record(Plan, site.plan)
        parent = TaskGraph(plan, handlers), next(task for task in plan.tasks if task.id == site.task)
    if why := why_edit_is_lost(TaskGraph(loaded.plan, handlers), loaded.tasks[check.ask.request.task], keys, parent):
        raise RefusedError(f"{why}; approve it as it is, or reject it")


async def _require_fit(services: Services, data: Any, schema: dict[str, Any] | None) -> None:
    if schema is not None and (problem := await services.renderer.schema_problem(data, schema)):
        raise RefusedError(problem)


def _after_edit(rules: ApprovalRules, vote: Vote) -> AskOutcome:
    """Return an edit's outcome. Others approved the old arguments, so it needs a new ask unless its author suffices."""
    return (
        "approved"
        if rules.quorum == 1 and not approver_problem(rules, vote.by, authenticated=vote.authenticated)
        else "edited"
    )
