"""The `chat_completion` handler: adds a model's reply to a conversation."""

from collections.abc import Sequence

from ...compiler.handlers import HISTORY, MODEL_FIELDS, STRING, TOOL_SCOPE_FIELDS
from ...schemas.contracts import Continue, Wait
from ...schemas.values import Conversation, Handle, Message, Value
from .. import tokens
from ..attachments.tasks import files_of_task, ids_of_run
from ..calls.model import ask_model
from ..context import Done, StepContext
from ..errors import AttemptError
from ..models.types import ModelRequest
from .base import Handler
from .execute_tool_calls import (
    answer_next_call,
    input_as_conversation,
    interrupted_next_call,
    operator_text,
    pair_tool_results,
)

_NO_TOOLS = Message(role="system", content="No tools are available in this turn. Do not claim to have used one.")
# A placeholder until the reply's time is known. The clock would make a conversation differ between two tries.
_NEW = "new"


async def chat(ctx: StepContext) -> Done | Continue | Wait:
    task = ctx.task
    value = await ctx.input("string", "chat_history")
    if ctx.step.pending_tool_call("chat") is not None:
        answered = await answer_next_call(ctx, value.data, carry_results=False)
        return Continue(answered) if isinstance(answered, Handle) else answered
    if value.type == "string":
        files = await files_of_task(ctx, value.data, await ids_of_run(ctx))
        question = Message(role="user", content=value.data, timestamp=_NEW, files=files)
        value = Value("chat_history", Conversation(messages=(question,)))
    messages = pair_tool_results(_with_instruction(value.data.messages, task.id, ctx.instruction))

    run_tools, choice = ctx.loaded.tools, ctx.pin.choices[task.id]
    tools = run_tools.offered(task.scope)
    notices = [_NO_TOOLS] if not tools and (task.scope.selection or task.scope.client_tools) else []
    overhead = tokens.count_tools(tools) + tokens.count_messages(notices)
    messages = _within_token_limit(ctx, messages, overhead)
    if not messages:
        raise AttemptError("the conversation is empty")

    answer = await ask_model(
        ctx,
        ModelRequest(
            model="",
            messages=[*notices, *messages],
            tools=tools,
            known_tools=run_tools.names,
            temperature=task.model.temperature,
            max_tokens=choice.max_tokens,
            think=choice.think,
        ),
    )
    reply = answer.message
    conversation = Conversation.model_construct(
        messages=(
            *(each.replace(timestamp=reply.timestamp) if each.timestamp == _NEW else each for each in messages),
            reply,
        ),
        model=answer.model,
        input_tokens=tokens.count_messages(messages) + overhead,
        output_tokens=tokens.count(reply.content),
        finish_reason=answer.finish_reason,
    )
    output = await ctx.values.save(Value("chat_history", conversation), ctx.step.value)
    return Done(output, "tool_call" if reply.calls else "executed")


def _with_instruction(messages: Sequence[Message], task: str, instruction: str) -> Sequence[Message]:
    if not instruction or any(each.role == "system" and each.content == instruction for each in messages):
        return messages
    new = Message(id=f"instruction:{task}", role="system", content=instruction, timestamp=_NEW)
    # An instruction with a counter in it changes on each turn of a loop, and the stale copy would contradict it.
    if any(each.id == new.id for each in messages):
        return [new if each.id == new.id else each for each in messages]
    return [new, *messages]


def _within_token_limit(ctx: StepContext, messages: list[Message], overhead: int) -> list[Message]:
    limit = ctx.plan.token_limit
    if limit is None or (total := tokens.count_messages(messages) + overhead) <= limit:
        return messages
    problem = f"the request is about {total:,} tokens, above the chain's token_limit of {limit:,}"
    if not ctx.task.model.shift:
        raise AttemptError(f"{problem}; raise the limit, or set shift or input_max_bytes")
    reserve = tokens.reply_reserve(limit, ctx.pin.choices[ctx.task.id].max_tokens)
    if (kept := tokens.shifted(messages, limit - overhead - reserve)) is None:
        raise AttemptError(
            f"{problem}, and shift cannot help: the system messages, the tools, the user's latest message, "
            f"the newest message and {reserve:,} tokens for the reply do not fit together"
        )
    return kept


async def _use_result(ctx: StepContext, result: Handle) -> Done:
    conversation, (text, at) = await input_as_conversation(ctx), await operator_text(ctx, result)
    messages = pair_tool_results((*conversation.messages, Message(role="assistant", content=text, timestamp=at)))
    output = await ctx.values.save(Value("chat_history", conversation.with_messages(messages)), ctx.step.value)
    return Done(output, "executed")


CHAT_COMPLETION = Handler(
    name="chat_completion",
    run=chat,
    activity="chat",
    reads=(*MODEL_FIELDS, "execute_config.shift", *TOOL_SCOPE_FIELDS),
    accepts=STRING | HISTORY,
    output=HISTORY,
    evals=("tool_call", "executed"),
    on_cancel=interrupted_next_call,
    use_result=_use_result,
    result_schema=lambda _: {"type": "string"},
)
