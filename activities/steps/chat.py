"""The `chat_completion` handler."""

from collections.abc import Sequence

from ...schemas.conversation import Conversation, Message
from ...schemas.values import Value
from ..models.exchange import ModelRequest
from . import tokens
from .errors import AttemptError
from .pairing import paired
from .requesting import ask_model
from .scene import Done, Work

_NO_TOOLS = Message(role="system", content="No tools are available in this turn. Do not claim to have used one.")
# Stands in until the reply's time is known. The clock would make a conversation differ between two tries of one call.
_NEW = "new"


async def chat(work: Work) -> Done:
    scene, task = work.scene, work.scene.task
    value = await work.load("string", "chat_history")
    if value.type == "string":
        value = Value(
            "chat_history", Conversation(messages=(Message(role="user", content=value.data, timestamp=_NEW),))
        )
    messages = paired(_instructed(value.data.messages, task.id, scene.instruction))

    catalogue, choice = scene.pinned.catalogue, scene.pinned.pin.choices[task.id]
    tools = catalogue.advertised(task.scope)
    notices = [_NO_TOOLS] if not tools and (task.scope.selection or task.scope.client_tools) else []
    overhead = tokens.count_tools(tools) + tokens.count_messages(notices)
    messages = _within_budget(work, messages, overhead)
    if not messages:
        raise AttemptError("the conversation is empty")

    answer = await ask_model(
        work,
        ModelRequest(
            model="",
            messages=[*notices, *messages],
            tools=tools,
            known_tools=catalogue.names,
            temperature=task.model.temperature,
            max_tokens=choice.max_tokens,
            think=choice.think,
        ),
    )
    reply = answer.message
    now = {"timestamp": reply.timestamp}
    conversation = Conversation.model_construct(
        messages=(*(each.model_copy(update=now) if each.timestamp == _NEW else each for each in messages), reply),
        model=answer.model,
        input_tokens=tokens.count_messages(messages) + overhead,
        output_tokens=tokens.count(reply.content),
        finish_reason=answer.finish_reason,
    )
    output = await scene.values.save(Value("chat_history", conversation), work.attempt.value)
    return Done(output, "tool_call" if reply.calls else "executed")


def _instructed(messages: Sequence[Message], task: str, instruction: str) -> Sequence[Message]:
    if not instruction or any(each.role == "system" and each.content == instruction for each in messages):
        return messages
    new = Message(id=f"instruction:{task}", role="system", content=instruction, timestamp=_NEW)
    # An instruction with a counter in it changes on each turn of a loop, and the stale copy would contradict it.
    if any(each.id == new.id for each in messages):
        return [new if each.id == new.id else each for each in messages]
    return [new, *messages]


def _within_budget(work: Work, messages: list[Message], overhead: int) -> list[Message]:
    scene, limit = work.scene, work.scene.pinned.plan.token_limit
    if limit is None or (total := tokens.count_messages(messages) + overhead) <= limit:
        return messages
    problem = f"the request is about {total:,} tokens, above the chain's token_limit of {limit:,}"
    if not scene.task.model.shift:
        raise AttemptError(f"{problem}; raise the limit, or set shift or input_max_bytes")
    reserve = tokens.reply_reserve(limit, scene.pinned.pin.choices[scene.task.id].max_tokens)
    if (kept := tokens.shifted(messages, limit - overhead - reserve)) is None:
        raise AttemptError(
            f"{problem}, and shift cannot help: the system messages, the tools, the user's latest message, "
            f"the newest message and {reserve:,} tokens for the reply do not fit together"
        )
    return kept
