"""Answering the tool calls in a model's reply, one call to an activity."""

import hashlib
from typing import Any

from ...schemas.conversation import CUT_OFF, Conversation, Message, ToolCall, timestamp
from ...schemas.plan import ToolName
from ...schemas.tools import ToolSpec
from ...schemas.values import Handle, Value
from ..tools.arguments import decoded_arguments
from ..tools.toolbox import ToolError
from . import tokens
from .catalogue import RefusedCallError
from .errors import AttemptError
from .invoking import Invocation, Returned, invoke
from .pairing import answer, as_text, error_object, stub
from .scene import Done, Partial, Work
from .side_effects import CallId, ToolResult, earlier_outcome

_SMALLEST_CAP_WITH_PREVIEW = 513
_PREVIEW_BYTES = 4096


async def nothing_to_answer(work: Work) -> Done:
    conversation = (await work.load("chat_history")).data
    return Done(work.attempt.input, "no_calls_found" if conversation.messages else "noop")


async def answer_next_call(work: Work) -> Done | Partial:
    conversation: Conversation = (await work.load("chat_history")).data
    (position, call), *later = conversation.open_calls()
    # What the engine says in a tool's place is dated like the message before it, so that every try stores the same.
    then = conversation.messages[-1].timestamp
    try:
        tool = work.scene.pinned.catalogue.admit(call.function.name, work.scene.task.scope)
    except RefusedCallError as refusal:
        message = answer(call, error_object(str(refusal)), then)
    else:
        message, problem = await _run(work, conversation, tool, position, call)
        if problem is not None:
            rest = [await _earlier_answer(work, *each) or stub(each[1], then) for each in later]
            results = await _extended(work, conversation, message, *rest)
            raise AttemptError(problem, results if work.scene.task.handler == "execute_tool_calls" else None)
    results = await _extended(work, conversation, message)
    if later or work.scene.task.handler == "chat_completion":
        return Partial(results)
    used = work.attempt.usage + work.usage
    return Done(results, "tools_executed" if used.tool_calls or used.denied_calls else "no_calls_found")


async def _run(
    work: Work, conversation: Conversation, tool: ToolSpec, position: int, call: ToolCall
) -> tuple[Message, str | None]:
    """The call's tool message, and why the attempt fails if it does."""
    conversations, then = work.scene.values.conversations, conversation.messages[-1].timestamp
    if CUT_OFF in call.provider_meta or (arguments := decoded_arguments(call.function.arguments)) is None:
        fault = "were cut off by max_tokens" if CUT_OFF in call.provider_meta else "are not a JSON object"
        problem = f"the model's arguments for {tool.qualified} {fault}"
        return answer(call, error_object(problem), then), problem

    async def keep(returned: Returned) -> dict[str, Any]:
        content, warning = _content(returned.result, tool), None
        cap = _cap(work, conversation) if returned.at and isinstance(returned.result, Value) else None
        if cap is not None and len(raw := content.encode()) > cap:
            content = _too_large(raw, tool, cap)
            warning = (
                f"the model got tool_result_too_large in place of a result of {tool.qualified}: it has "
                f"{len(raw):,} bytes, and the token_limit leaves room for {cap:,}"
            )
        if returned.cleared and returned.cleared.edited:
            # The model would otherwise report the arguments that it chose as those that ran.
            content = f"An approver changed the arguments to {as_text(returned.cleared.input)}. The result:\n{content}"
        if returned.warning:
            content = f"Note: {returned.warning}.\n{content}"
        message = answer(call, content, timestamp(returned.at) if returned.at else then)
        return {"message": (await conversations.save_messages([message]))[0], "warning": warning}

    name = ToolName(provider=tool.provider, name=tool.name)
    result = await invoke(work, Invocation(name, arguments, call.function.arguments, keep, position))
    if result.message is None:
        return stub(call, then), f"{tool.qualified}: {work.out_of_time}"
    (message,) = await conversations.load_messages([result.message])
    # After a Reset the stored result may date from an equal call that had another id.
    return message if message.tool_call_id == call.id else answer(call, message.content, message.timestamp), None


async def _earlier_answer(work: Work, position: int, call: ToolCall) -> Message | None:
    """Return the result of a side effect that an earlier attempt made. Told of none, a model would call it again."""
    earlier = await earlier_outcome(work, CallId.of(work, position, repeatable=False))
    if not isinstance(earlier, ToolResult) or earlier.message is None:
        return None
    (message,) = await work.scene.values.conversations.load_messages([earlier.message])
    return answer(call, message.content, message.timestamp)


async def _extended(work: Work, conversation: Conversation, *messages: Message) -> Handle:
    extended = conversation.with_messages((*conversation.messages, *messages))
    return await work.scene.values.save(Value("chat_history", extended), work.attempt.value)


def _cap(work: Work, conversation: Conversation) -> int | None:
    """How many bytes a result may take."""
    pinned, task, messages = work.scene.pinned, work.scene.task, conversation.messages
    if (limit := pinned.plan.token_limit) is None:
        return None
    cap = tokens.result_cap(limit, messages)
    following = [pinned.tasks[branch.goto] for branch in task.branches if branch.goto]
    readers = [task] if task.handler == "chat_completion" else following
    if not readers or not all(each.handler == "chat_completion" and each.model.shift for each in readers):
        return cap
    # Older messages are about to make room. If they counted, a long run would lose most of its results.
    asked = max(index for index, message in enumerate(messages) if message.role != "tool")
    staying = tokens.never_shifted(messages)
    kept = [message for index, message in enumerate(messages) if index >= asked or index in staying]
    taken = max(
        tokens.reply_reserve(limit, pinned.pin.choices[each.id].max_tokens)
        + tokens.count(each.instruction or "")
        + tokens.count_tools(pinned.catalogue.advertised(each.scope))
        for each in readers
    )
    return max(cap, tokens.result_cap(limit - taken, kept))


def _content(given: Value | ToolError, tool: ToolSpec) -> str:
    if isinstance(given, ToolError):
        return f"The tool {tool.qualified} failed: {given}"
    return str(given.data) if given.type in ("string", "int") else as_text(given.data)


def _too_large(raw: bytes, tool: ToolSpec, cap: int) -> str:
    report = {
        "error": "tool_result_too_large",
        "tool": tool.qualified,
        "original_bytes": len(raw),
        "max_bytes": cap,
        "truncated": True,
        "sha256": hashlib.sha256(raw).hexdigest(),
    }
    if cap >= _SMALLEST_CAP_WITH_PREVIEW:
        report |= {"preview": raw[: min(_PREVIEW_BYTES, cap // 2)].decode(errors="ignore"), "preview_kind": "head"}
    return as_text(report)
