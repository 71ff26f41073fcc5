"""Authorizes and makes one tool call.

A call is repeated only if the tool declares that harmless, or if an operator says so.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from ...compiler.policy.evaluate import decide, provider_options
from ...runtime.secrets import given_to_call, mask_data, masking_warning
from ...runtime.stopwatch import Stopwatch
from ...runtime.telemetry import genai
from ...runtime.telemetry.spans import SpanHandle, tool_span
from ...schemas.asks import AskDetail, AskResult, NoAnswer
from ...schemas.budget import Usage
from ...schemas.contracts import Failure, RunSimulation, Wait, WaitForAnswer
from ...schemas.plan import ToolName
from ...schemas.values import Handle, Value
from .. import evaluation
from ..asks.create import create_ask, why_refused
from ..attachments.store import FILE_ID, CheckedFile
from ..attachments.tools import as_base64, with_references
from ..context import StepContext
from ..errors import CallNeededError, NotStartedError, WorkerNotReadyError
from ..once import ClaimedCall, stable_id
from ..tools.arguments import coerce_arguments
from ..tools.errors import ConnectionLostError, MissingVariableError, NoAnswerError, ToolError
from ..tools.provider import StatefulSession, ToolSession
from .log import log_tool_call
from .side_effects import (
    INTERRUPTED,
    CallId,
    ToolCallResult,
    ask_about_outcome,
    declared_failed,
    earlier_outcome,
    interrupted_call,
    operator_decision,
)
from .simulation import SIMULATION_PROVIDER, call_simulation

_RECONNECTS = 2
_SMALL_RESULT_CHARS = 64 * 1024
_OTHER_ARGUMENTS = NoAnswer(
    message="this run has made a call with other arguments at the same place, as before a Reset"
)


@dataclass(frozen=True)
class Authorized:
    """The call may be made with this input, which an approver may have edited."""

    input: Any
    edited: bool


@dataclass(frozen=True)
class Denied:
    """The call must not be made. The explanation takes the place of its result."""

    explanation: str


@dataclass(frozen=True)
class ToolOutcome:
    """What a call returned, before it is stored."""

    result: Value | ToolError
    at: datetime | None = None
    """The time at which the tool returned, or `None` if no tool ran."""
    authorized: Authorized | None = None
    note: str | None = None
    """Something that a model must be told along with the result."""
    files: Sequence[CheckedFile] = ()
    """The images and PDFs that the result refers to."""


@dataclass(frozen=True)
class ToolRequest:
    """A call that a task or a model asks for."""

    tool: ToolName
    input: Any
    fingerprint: str
    """Text that differs whenever the input does."""
    save: Callable[[ToolOutcome], Awaitable[dict[str, Any]]]
    """Stores an outcome in the form that the handler needs. Returns the `ToolCallResult` fields that refer to it."""
    position: int | None = None
    """The call's index in a model's reply, if a model asked for it."""
    saved: Handle | None = None
    """The input, if the store has it already."""
    stopped: NoAnswer | None = None
    """Why an earlier turn of the conversation may have made this call. That had another idempotency key."""

    @property
    def digest(self) -> str:
        return request_digest(self.tool, self.fingerprint)


def request_digest(tool: ToolName, fingerprint: str) -> str:
    """Return the digest that a call's result keeps of the tool and the input that were asked for."""
    return stable_id(str(tool), fingerprint)[:16]


def conflict_claim(name: str, digest: str) -> str:
    """Return the claim's name for a call whose usual claim has the result of other arguments, as after a Reset."""
    return stable_id(name, digest)


async def call_tool(ctx: StepContext, request: ToolRequest) -> ToolCallResult | Wait:
    """Return the call's result, making the call unless it has been made before."""
    repeatable = ctx.loaded.tools.repeatable(request.tool)
    call_id = CallId.of(ctx, request.position, repeatable=repeatable)
    name = call_id.claim(request.digest if repeatable else None)

    async def make(call: ClaimedCall[ToolCallResult]) -> ToolCallResult | Wait:
        if ctx.step.settling and not ctx.must_finish(repeatable=repeatable):
            raise NotStartedError
        earlier = None
        if not repeatable:
            earlier = INTERRUPTED if call.earlier_starts else await earlier_outcome(ctx, call_id)
        elif operator_decision(ctx, call.earlier_starts):
            earlier = INTERRUPTED
        if isinstance(earlier, ToolCallResult):
            return earlier
        return await _Invocation(ctx, request, call, call_id.key).run(earlier or request.stopped)

    async def make_another(call: ClaimedCall[ToolCallResult]) -> ToolCallResult | Wait:
        return await _Invocation(ctx, request, call, stable_id(call_id.key, request.digest)).run(_OTHER_ARGUMENTS)

    result = await ctx.once(name, ToolCallResult, make)
    if isinstance(result, ToolCallResult) and result.request != request.digest:
        result = await ctx.once(conflict_claim(name, request.digest), ToolCallResult, make_another)
    if isinstance(result, ToolCallResult):
        edit = None if result.usage.denied_calls else ctx.step.approval and ctx.step.approval.value
        arguments = edit or request.saved or await ctx.values.save(Value.of(request.input))
        log_tool_call(ctx, str(request.tool), arguments, call_id.key, result)
    return result


async def interrupted_tool_call(ctx: StepContext, tool: ToolName, position: int | None = None) -> Failure | None:
    """Withdraw a cancelled run's call. Describe it for the record if it is a side effect that has no result."""
    repeatable = ctx.loaded.tools.repeatable(tool)
    call_id = CallId.of(ctx, position, repeatable=repeatable)
    await ctx.services.tools.withdraw(tool.provider, call_id.key)
    return None if repeatable else await interrupted_call(ctx, tool, call_id.key, call_id.claim())


async def mask_result(ctx: StepContext, result: Any, given: Any) -> tuple[Any, bool]:
    """Return a tool's result with `***` for each secret, and whether that changed it.

    Text that was in the run's input or vars, or in `given`, is no secret to the run and stays.
    """
    small = isinstance(result, str) and len(result) <= _SMALL_RESULT_CHARS
    if (mask_data(result) if small else await asyncio.to_thread(mask_data, result)) == result:
        return result, False
    # The run's input may be large, so it is loaded only now that it can matter.
    run_input = await ctx.values.load(ctx.state.variables["input"])
    masked = await asyncio.to_thread(mask_data, result, [given, run_input.as_json(), ctx.pin.vars])
    return masked, masked != result


class _Invocation:
    """A tool call that is claimed and has no stored result."""

    def __init__(self, ctx: StepContext, request: ToolRequest, call: ClaimedCall[ToolCallResult], key: str) -> None:
        self._ctx = ctx
        self._request = request
        self._tool = request.tool
        self._call = call
        self._key = key
        self._is_simulation = ctx.pin.simulates and request.tool.provider == SIMULATION_PROVIDER
        self._stopwatch = Stopwatch(ctx.call_seconds)
        self._masked = False
        self._files: Sequence[CheckedFile] = ()

    async def run(self, unknown: NoAnswer | None) -> ToolCallResult | Wait:
        """Authorize the call, make it and store its result. `unknown` says why it may have been made already."""
        ctx, starts = self._ctx, self._call.earlier_starts
        authorized = await _authorize(ctx, self._tool, self._request.input)
        if ctx.pin.evaluation and not (isinstance(authorized, Denied) or ctx.loaded.tools.read_only(self._tool)):
            if why := await self._why_missing():
                return await self._store(ToolOutcome(ToolError(why)))
            evaluation.refuse_unless_allowed(ctx, str(self._tool))
        if isinstance(authorized, WaitForAnswer):
            # Nobody is asked to approve a call that cannot be made.
            why = None if unknown else await self._why_missing()
            return await self._store(ToolOutcome(ToolError(why))) if why else authorized
        if isinstance(authorized, Denied):
            # A model is told and continues. Whatever it then says, the run's record shows that no call was made.
            warning = None if self._request.position is None else authorized.explanation
            outcome = ToolOutcome(Value("string", authorized.explanation))
            return await self._result(outcome, warning, usage=Usage(denied_calls=1))
        if unknown:
            if (decision := operator_decision(ctx, starts)) is None:
                return await self._ask_operator(authorized, unknown, starts)
            if decision.outcome != "retried":
                usage = Usage(tool_calls=1, repeated_calls=max(starts - 1, 0))
                return await self._store(await self._as_decided(decision, authorized), usage=usage)
        if ctx.call_seconds <= 0:
            return await self._result(None)
        if not ctx.may_call:
            raise CallNeededError
        return await (self._run_simulation(authorized) if self._is_simulation else self._run_in_provider(authorized))

    async def _run_simulation(self, authorized: Authorized) -> ToolCallResult | Wait:
        result = await call_simulation(self._ctx, self._tool, authorized.input, self._key)
        if isinstance(result, RunSimulation):
            return result
        # The simulation has run by now, in a span of its own.
        with tool_span(str(self._tool), self._key, authorized.input) as span:
            _record_in_span(span, result)
        return await self._store(ToolOutcome(result, datetime.now(UTC), authorized), usage=Usage(tool_calls=1))

    async def _run_in_provider(self, authorized: Authorized) -> ToolCallResult | Wait:
        ctx, provider = self._ctx, self._tool.provider
        repeatable, repeats = ctx.loaded.tools.repeatable(self._tool), 0
        while True:
            try:
                sent = await self._with_contents(authorized.input)
                async with ctx.services.tools.reserve(provider) as session:
                    await self._call.start(repeatable=repeatable, despite_cancel=ctx.must_finish(repeatable=repeatable))
                    result = await self._call_session(session, authorized.input, sent)
                    session_id = session.state_id if isinstance(session, StatefulSession) else None
            except ToolError as error:
                if isinstance(error, MissingVariableError) and ctx.loaded.tools.lists(provider):
                    # The run started on a worker that had the variable.
                    raise WorkerNotReadyError(str(error)) from None
                # The provider did not load, so nothing was called. The error is stored all the same: a later attempt
                # may make the call, and after a Reset this attempt must not make it too.
                return await self._store(ToolOutcome(error))
            reconnects = repeatable and isinstance(result, ConnectionLostError) and repeats < _RECONNECTS
            # A task with an undo has an effect even if its tool is repeatable, so it must not fail on a guess.
            needs_answer = not repeatable or (ctx.task.undo and ctx.step.number >= ctx.task.retries)
            if needs_answer and not reconnects and (result is None or isinstance(result, NoAnswerError)):
                cause = NoAnswer(
                    message=ctx.timeout_message if result is None else str(result), timed_out=result is None
                )
                return await self._ask_operator(authorized, cause, self._call.earlier_starts + repeats + 1)
            if not reconnects:
                break
            repeats += 1

        outcome = None if result is None else ToolOutcome(result, datetime.now(UTC), authorized, files=self._files)
        usage, lost = Usage(tool_calls=1, repeated_calls=self._call.earlier_starts + repeats), None

        # Everything that needs the store is in here, so that it is retried while the store is down.
        async def build_result() -> ToolCallResult:
            nonlocal lost
            for file in self._files:
                await ctx.services.attachments.save(file)
            lost = lost or (await self._session_loss(session_id) if session_id else None)
            warning = _joined(lost, masking_warning(f"a result of {self._tool}") if self._masked else None)
            seconds = round(self._stopwatch.used, 3)
            return await self._result(outcome and replace(outcome, note=lost), warning, seconds=seconds, usage=usage)

        return await self._call.finish(build_result)

    async def _with_contents(self, given: Any) -> Any:
        """Return the input with the content of its files, if a task gave it as JSON."""
        is_json = self._request.saved is not None and self._request.saved.type in ("json", "any")
        return await as_base64(self._ctx, given) if is_json and FILE_ID.search(json.dumps(given)) else given

    async def _call_session(self, session: ToolSession, given: Any, sent: Any) -> Value | ToolError | None:
        """Return the tool's result or error, or `None` if it timed out. `sent` is `given` as the tool gets it."""
        ctx, tool, args = self._ctx, self._tool, self._ctx.task.scope.args
        with tool_span(str(tool), self._key, given) as span, given_to_call(given, args):
            try:
                async with self._stopwatch.running():
                    policy = provider_options(ctx.tool_policies, tool.provider, ctx.pin.policy)
                    value = await session.call(
                        tool.name, sent, args, key=self._key, policy=policy, run=ctx.run.key, run_info=ctx.run_info
                    )
                if value.files:
                    value, self._files = await with_references(ctx, value, tool.name)
            except (ToolError, TimeoutError) as error:
                return _record_in_span(span, error if isinstance(error, ToolError) else None)
            if value.type in ("string", "json"):
                data, self._masked = await mask_result(ctx, value.data, [given, args, policy])
                value = Value(value.type, data)
            return _record_in_span(span, value)

    async def _session_loss(self, session_id: str) -> str | None:
        """Return a warning, once for each loss, if the run has used this provider before but never in this session."""
        provider = self._tool.provider
        if await self._seen("memory", provider, session_id) or not await self._seen("memory", provider):
            return None
        return f'the session with "{provider}" was lost and replaced, so it has forgotten this run\'s earlier calls'

    async def _seen(self, *parts: str) -> bool:
        """Store a marker for this run, and return whether it was there already."""
        async with self._ctx.values.store.claim(self._ctx.run.key, stable_id(*parts)) as claim:
            if await claim.result() is not None:
                return True
            await claim.finish(b"")
            return False

    async def _why_missing(self) -> str | None:
        """Return why a tool that the run did not list is not there now either. It may have been added since."""
        if self._is_simulation or self._ctx.loaded.tools.gated(self._tool) is not None:
            return None
        return await self._ctx.services.tools.why_missing(self._tool.provider, self._tool.name)

    async def _ask_operator(self, authorized: Authorized, cause: NoAnswer, starts: int) -> WaitForAnswer:
        if evidence := await self._ctx.services.tools.withdraw(self._tool.provider, self._key):
            cause = cause.replace(message=f"{cause.message}\n{evidence}")
        detail = await _describe_call(self._ctx, self._tool, authorized.input)
        return await ask_about_outcome(self._ctx, self._tool, detail, self._key, cause, starts)

    async def _as_decided(self, decision: AskResult, authorized: Authorized) -> ToolOutcome | None:
        """Return the outcome that an operator declared. `None` means that the call fails as timed out."""
        at = decision.vote and decision.vote.at
        if decision.outcome == "done":
            value = await self._ctx.values.load(decision.value) if decision.value else Value.of(None)
            return ToolOutcome(value, at, authorized)
        if decision.cause and decision.cause.timed_out:
            return None
        return ToolOutcome(ToolError(declared_failed(decision)), at, authorized)

    async def _store(self, outcome: ToolOutcome | None, **fields: Any) -> ToolCallResult:
        return await self._call.finish(lambda: self._result(outcome, **fields))

    async def _result(self, outcome: ToolOutcome | None, warning: str | None = None, **fields: Any) -> ToolCallResult:
        """Return the result for an outcome, where `None` is a timeout, without marking the call as finished."""
        saved: dict[str, Any] = {"timed_out": True} if outcome is None else await self._request.save(outcome)
        if outcome and isinstance(outcome.result, ToolError):
            saved["error"] = str(outcome.result)
        saved["warning"] = _joined(warning, saved.get("warning"))
        return ToolCallResult(request=self._request.digest, **saved, **fields)


def _joined(*warnings: str | None) -> str | None:
    return "; ".join(filter(None, warnings)) or None


def _record_in_span(span: SpanHandle, result: Value | ToolError | None) -> Value | ToolError | None:
    if result is None:
        span.fail("TimeoutError", "it ran out of time")
    elif isinstance(result, ToolError):
        span.fail(type(result).__name__, str(result))
    elif span.records_content:
        span.set_content(genai.TOOL_CALL_RESULT, result.as_json())
    return result


async def _authorize(ctx: StepContext, tool: ToolName, given: Any) -> Authorized | Denied | WaitForAnswer:
    """Decide whether the call may be made: by the policy, and by a person where the policy requires approval."""
    approval = ctx.step.approval
    if approval and approval.outcome not in ("approved", "edited"):
        return Denied(f"The call of {tool} was not made: {why_refused(approval)}")
    if edit := approval and approval.value:
        given = (await ctx.values.load(edit)).as_json()
    if (gated := ctx.loaded.tools.gated(tool)) is None:
        gated = ctx.services.tools.guards(tool.provider)
    # `--allow-tool` stands in for the default approval, but never for one that a policy requires.
    gated = gated and not evaluation.is_allowed(ctx, str(tool))
    schema = ctx.loaded.tools.parameters(tool)
    # The policy sees the arguments as the tool will get them, or a list written as text would slip past its rules.
    arguments = coerce_arguments(given, schema)
    decision = decide(ctx.pin.policy, tool.provider, tool.name, arguments, ctx.task.scope.args, gated=gated)
    if decision.action == "deny":
        return Denied(f"The call of {tool} was not made: it is denied by {decision.why}")
    if decision.action == "approve" and not (approval and approval.outcome == "approved"):
        detail = await _describe_call(ctx, tool, given, f"May {tool} be called? It needs approval by {decision.why}.")
        return await create_ask(ctx, "approval", decision.gate, detail.replace(value_schema=schema))
    return Authorized(given, edited=bool(edit))


async def _describe_call(ctx: StepContext, tool: ToolName, given: Any, question: str = "") -> AskDetail:
    """Return the content of an ask about this call."""
    return AskDetail(
        question=question,
        arguments=await ctx.values.save(Value.of(given)),
        provider=tool.provider,
        tool=tool.name,
        fixed_args=ctx.task.scope.args,
    )
