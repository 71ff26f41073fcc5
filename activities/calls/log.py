"""Stores what a step sent to a model or a tool, in a form whose size does not grow with the run's conversation."""

from ...schemas.call_log import RequestOptions, SentRequest, ToolCallRecord
from ...schemas.values import Conversation, Handle
from ..context import StepContext
from ..models.types import ModelRequest
from .side_effects import ToolCallResult


async def save_request(ctx: StepContext, request: ModelRequest) -> SentRequest:
    """Store a request's messages as a difference from the step's conversation, and its options as one shared value."""
    conversations, given = ctx.values.conversations, ctx.step.value
    base = given.digest if given.type == "chat_history" else None
    messages, quoted, quotes_images = list(request.messages), None, False
    if request.quoted:
        # A transcript is a new, longer text on each turn of a loop, so it is stored as the messages that it quotes.
        quoted, base = await conversations.save(Conversation.model_construct(messages=request.quoted), base), None
        index = next(index for index, message in enumerate(messages) if message.role == "user")
        quotes_images, messages[index] = bool(messages[index].images), messages[index].replace(content="", images=())
    pinned = set(map(id, ctx.pin.tools))
    options = RequestOptions(
        tools=tuple(tool.qualified if id(tool) in pinned else tool for tool in request.tools),
        temperature=request.temperature,
        max_tokens=request.max_tokens,
        think=request.think,
        reply_schema=request.schema,
    )
    return SentRequest(
        messages=await conversations.save(Conversation.model_construct(messages=messages), base),
        options=await ctx.values.save_record(options),
        quoted=quoted,
        quotes_images=quotes_images,
    )


def log_tool_call(ctx: StepContext, tool: str, arguments: Handle, key: str, result: ToolCallResult) -> None:
    """Count a tool call that has a result, and add it to the step's record."""
    ctx.count(result)
    ctx.calls.append(
        ToolCallRecord(
            tool=tool,
            arguments=arguments,
            key=key,
            value=result.value,
            message=result.message,
            error=ctx.timeout_message if result.timed_out else result.error,
            seconds=result.seconds,
            usage=result.usage,
        )
    )
