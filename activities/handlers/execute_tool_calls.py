"""The `execute_tool_calls` handler: answers the tool calls in a model's reply, with one step for each call."""

import hashlib
from collections.abc import Iterable
from typing import Any

from ...compiler.go_json import encode, to_json
from ...compiler.handlers import HISTORY, TOOL_SCOPE_FIELDS
from ...schemas.call_log import ToolCallRecord
from ...schemas.contracts import Continue, Failure, Wait
from ...schemas.plan import ToolName
from ...schemas.values import CUT_OFF, Conversation, Handle, Message, ToolCall, Value, timestamp
from .. import tokens
from ..calls.side_effects import CallId, ToolCallResult, earlier_outcome
from ..calls.stopped import stopped_call
from ..calls.tool import ToolOutcome, ToolRequest, call_tool, interrupted_tool_call
from ..context import Done, StepContext
from ..errors import AttemptError
from ..loaded_run import RefusedCallError
from ..tools.arguments import decode_arguments
from ..tools.errors import ToolError
from .base import Handler

_SMALLEST_CAP_WITH_PREVIEW = 513
_PREVIEW_BYTES = 4096


async def execute_tool_calls(ctx: StepContext) -> Done | Continue | Wait:
    conversation: Conversation = (await ctx.input("chat_history")).data
    if ctx.step.pending_tool_call("tool_calls") is None:
        return Done(ctx.step.input, "no_calls_found" if conversation.messages else "noop")
    answered = await answer_next_call(ctx, conversation, carry_results=True)
    if not isinstance(answered, Handle):
        return answered
    if answered.calls is not None:
        return Continue(answered)
    used = ctx.step.usage + ctx.usage
    return Done(answered, "tools_executed" if used.tool_calls or used.denied_calls else "no_calls_found")


async def answer_next_call(ctx: StepContext, conversation: Conversation, *, carry_results: bool) -> Handle | Wait:
    """Return the conversation with the result of its first unanswered call.

    If the attempt fails, `carry_results` gives `on_failure` the results so far in place of the task's input.
    """
    (position, call), *later = open_calls(ctx, conversation)
    # A message that no tool produced is dated like the one before it, so that every try stores the same bytes.
    then = conversation.messages[-1].timestamp

    async def extended(*messages: Message) -> Handle:
        value = Value("chat_history", conversation.with_messages((*conversation.messages, *messages)))
        return await ctx.values.save(value, ctx.step.value)

    async def refused(problem: str) -> Message:
        arguments = await ctx.values.save_text(call.function.arguments)
        ctx.calls.append(ToolCallRecord(tool=call.function.name, arguments=arguments, error=problem))
        return _error_message(call, problem, then)

    try:
        tool = ctx.loaded.tools.resolve_call(call.function.name, ctx.task.scope)
    except RefusedCallError as refusal:
        return await extended(await refused(str(refusal)))
    if CUT_OFF in call.provider_meta or (arguments := decode_arguments(call.function.arguments)) is None:
        why = "were cut off by max_tokens" if CUT_OFF in call.provider_meta else "are not a JSON object"
        problem = f"the model's arguments for {tool} {why}"
        message = await refused(problem)
        if ctx.handler.loops:
            return await extended(message)
    else:

        async def save(outcome: ToolOutcome) -> dict[str, Any]:
            return await _save_message(ctx, conversation, tool, call, outcome)

        stopped = None if ctx.loaded.tools.read_only(tool) else stopped_call(conversation.messages, call)
        request = ToolRequest(tool, arguments, call.function.arguments, save, position, stopped=stopped)
        result = await call_tool(ctx, request)
        if not isinstance(result, ToolCallResult):
            return result
        if result.message is not None:
            return await extended(await _load_message(ctx, result.message, call))
        problem, message = f"{tool}: {ctx.timeout_message}", _no_result(call, then)
    rest = [await _earlier_result(ctx, *each) or _no_result(each[1], then) for each in later]
    results = await extended(message, *rest)
    raise AttemptError(problem, results if carry_results else None)


async def interrupted_next_call(ctx: StepContext) -> Failure | None:
    """Describe the first unanswered call for a cancelled run's record, if it is a side effect that had started."""
    position, call = open_calls(ctx, (await ctx.input()).data)[0]
    try:
        tool = ctx.loaded.tools.resolve_call(call.function.name, ctx.task.scope)
    except RefusedCallError:
        return None
    return await interrupted_tool_call(ctx, tool, position)


def open_calls(ctx: StepContext, conversation: Conversation) -> list[tuple[int, ToolCall]]:
    """Return the unanswered calls, each with a position that no other call of this visit has."""
    counts = [len(message.calls) for message in conversation.messages if message.calls] if ctx.handler.loops else []
    return [(sum(counts[:-1]) + position, call) for position, call in conversation.open_calls()]


def pair_tool_results(messages: Iterable[Message]) -> list[Message]:
    """Return the messages with exactly one result right after each tool call, as model providers require.

    Results that answer no call are dropped, and a call without a result gets an error in its place.
    """
    turns: list[tuple[list[Message], list[ToolCall]]] = []
    asked_in: dict[str, int] = {}
    for message in messages:
        if message.role != "tool":
            calls = list(message.calls) if message.role == "assistant" else []
            asked_in.update((call.id, len(turns)) for call in calls)
            turns.append(([message], calls))
        elif message.tool_call_id in asked_in:
            turn, unanswered = turns[asked_in[message.tool_call_id]]
            if call := next((call for call in unanswered if call.id == message.tool_call_id), None):
                unanswered.remove(call)
                turn.append(message)
    return [
        message
        for turn, unanswered in turns
        for message in (*turn, *(_no_result(call, turn[0].timestamp) for call in unanswered))
    ]


async def operator_text(ctx: StepContext, result: Handle) -> tuple[str, str]:
    """Return the content and the timestamp of a message that holds an operator's result."""
    data, vote = (await ctx.values.load(result)).data, ctx.step.resolution and ctx.step.resolution.vote
    return data if isinstance(data, str) else to_json(data), timestamp(vote.at) if vote else ""


async def input_as_conversation(ctx: StepContext) -> Conversation:
    value = await ctx.input()
    if value.type == "chat_history":
        return value.data
    return Conversation(messages=(Message(role="user", content=value.data),) if value.type == "string" else ())


async def _use_result(ctx: StepContext, result: Handle) -> Done:
    conversation, (text, at) = await input_as_conversation(ctx), await operator_text(ctx, result)
    added = [_tool_message(call, text, at) for _, call in conversation.open_calls()[:1]]
    extended = conversation.with_messages(pair_tool_results((*conversation.messages, *added)))
    return Done(await ctx.values.save(Value("chat_history", extended), ctx.step.value), "tools_executed")


async def _save_message(
    ctx: StepContext, conversation: Conversation, tool: ToolName, call: ToolCall, outcome: ToolOutcome
) -> dict[str, Any]:
    """Store the tool message for a call's outcome, and return the `ToolCallResult` fields that refer to it."""
    result, warning = outcome.result, None
    if isinstance(result, ToolError):
        content = f"The tool {tool} failed: {result}"
    else:
        content = str(result.data) if result.type in ("string", "int") else _json_for_model(result.data)
        cap = _result_cap(ctx, conversation) if outcome.at else None
        if cap is not None and len(raw := content.encode()) > cap:
            content = _too_large(raw, tool, cap)
            warning = (
                f"the model got tool_result_too_large in place of a result of {tool}: it has "
                f"{len(raw):,} bytes, and the token_limit leaves room for {cap:,}"
            )
    if outcome.authorized and outcome.authorized.edited:
        # The model would otherwise report the arguments that it chose as those that ran.
        edit = _json_for_model(outcome.authorized.input)
        content = f"An approver changed the arguments to {edit}. The result:\n{content}"
    if outcome.note:
        content = f"Note: {outcome.note}.\n{content}"
    message = _tool_message(call, content, timestamp(outcome.at) if outcome.at else conversation.messages[-1].timestamp)
    message = message.replace(files=tuple(dict.fromkeys(each.file for each in outcome.files)))
    return {"message": (await ctx.values.conversations.save_messages([message]))[0], "warning": warning}


async def _load_message(ctx: StepContext, digest: str, call: ToolCall) -> Message:
    (message,) = await ctx.values.conversations.load_messages([digest])
    # After a Reset, the stored result may come from an equal call that had another id.
    return message if message.tool_call_id == call.id else message.replace(tool_call_id=call.id)


async def _earlier_result(ctx: StepContext, position: int, call: ToolCall) -> Message | None:
    """Return the result of a side effect that an earlier attempt made. Without it, a model would call it again."""
    earlier = await earlier_outcome(ctx, CallId.of(ctx, position, repeatable=False))
    if not isinstance(earlier, ToolCallResult) or earlier.message is None:
        return None
    return await _load_message(ctx, earlier.message, call)


def _result_cap(ctx: StepContext, conversation: Conversation) -> int | None:
    """Return how many bytes a tool's result may take under the chain's `token_limit`."""
    task, messages, handlers = ctx.task, conversation.messages, ctx.services.handlers
    if (limit := ctx.plan.token_limit) is None:
        return None
    cap = tokens.result_cap(limit, messages)
    following = [ctx.loaded.tasks[branch.goto] for branch in task.branches if branch.goto]
    readers = [task] if ctx.handler.activity == "chat" else following
    if not readers or not all(handlers[each.handler].activity == "chat" and each.model.shift for each in readers):
        return cap
    # `shift` is about to drop older messages. If they counted here, a long run would lose most of its results.
    asked = max(index for index, message in enumerate(messages) if message.role != "tool")
    staying = tokens.never_shifted(messages)
    kept = [message for index, message in enumerate(messages) if index >= asked or index in staying]
    taken = max(
        tokens.reply_reserve(limit, ctx.pin.choices[each.id].max_tokens)
        + tokens.count(each.instruction or "")
        + tokens.count_tools(ctx.loaded.tools.offered(each.scope))
        for each in readers
    )
    return max(cap, tokens.result_cap(limit - taken, kept))


def _too_large(raw: bytes, tool: ToolName, cap: int) -> str:
    report = {
        "error": "tool_result_too_large",
        "tool": str(tool),
        "original_bytes": len(raw),
        "max_bytes": cap,
        "truncated": True,
        "sha256": hashlib.sha256(raw).hexdigest(),
    }
    if cap >= _SMALLEST_CAP_WITH_PREVIEW:
        report |= {"preview": raw[: min(_PREVIEW_BYTES, cap // 2)].decode(errors="ignore"), "preview_kind": "head"}
    return _json_for_model(report)


def _json_for_model(data: Any) -> str:
    # A model would copy an escaped `&` or `<` into its answer.
    return encode(data, escape_html=False)


def _tool_message(call: ToolCall, content: str, at: str) -> Message:
    return Message(role="tool", tool_call_id=call.id, content=content, timestamp=at)


def _error_message(call: ToolCall, error: str, at: str) -> Message:
    return _tool_message(call, _json_for_model({"error": error}), at)


def _no_result(call: ToolCall, at: str) -> Message:
    return _error_message(call, "this call got no result", at)


EXECUTE_TOOL_CALLS = Handler(
    name="execute_tool_calls",
    run=execute_tool_calls,
    activity="tool_calls",
    reads=TOOL_SCOPE_FIELDS,
    accepts=HISTORY,
    output=HISTORY,
    evals=("tools_executed", "no_calls_found", "noop"),
    tolerated_evals=("failed",),
    on_cancel=interrupted_next_call,
    use_result=_use_result,
)
