"""Loads the values and calls of a run's steps for `show`: whole, or abridged so that a page of steps stays small."""

import json
from collections.abc import Sequence
from itertools import takewhile

from ...runtime.secrets import without_secrets
from ...runtime.store.values import Values
from ...schemas.call_log import CallLog, ModelCallRecord, RequestOptions, SentRequest, ToolCallRecord
from ...schemas.plan import Task
from ...schemas.stored import RunConfig
from ...schemas.text import clip
from ...schemas.values import Conversation, Handle, Message, transcript
from ...schemas.view import ModelCallView, OfferedTool, ToolCallView, ValueView
from .history import read_prefix

_ABRIDGED_CHARS = 2_000
_ABRIDGED_MESSAGES = 10
_REPEATED_CHARS = 4_000_000
_MESSAGE_CHARS = 200
"""About what a message takes as JSON, without its content."""


async def logged_calls(values: Values, log: CallLog | None) -> list[ModelCallRecord | ToolCallRecord]:
    """Return the calls of an attempt, oldest first."""
    records: list[ModelCallRecord | ToolCallRecord] = []
    while log:
        records[:0] = log.calls
        log = await values.load_record(CallLog, log.earlier) if log.earlier else None
    return records


def shared_start(first: Sequence[Message], second: Sequence[Message]) -> int:
    """Return the number of messages that both conversations begin with."""
    return sum(
        1 for _ in takewhile(lambda pair: pair[0] is pair[1] or pair[0] == pair[1], zip(first, second, strict=False))
    )


class ContentReader:
    """Turns handles and call logs into their public form."""

    def __init__(self, values: Values, pin: RunConfig | None, *, whole: bool) -> None:
        self.whole = whole
        self._values = values
        self._conversations = values.conversations
        self._tools = {tool.qualified: tool for tool in pin.tools} if pin else {}

    async def value(self, handle: Handle | None) -> ValueView | None:
        return handle and await self._value(handle)

    async def text(self, handle: Handle | None) -> str | None:
        return handle and self._text((await self._values.load(handle)).data)

    async def calls(
        self, records: Sequence[ModelCallRecord | ToolCallRecord], task: Task | None
    ) -> tuple[ModelCallView | ToolCallView, ...]:
        """Return the calls of one attempt."""
        calls: list[ModelCallView | ToolCallView] = []
        previous, repeated = (), 0
        for record in records:
            if isinstance(record, ToolCallRecord):
                calls.append(await self._tool_call(record, task))
                continue
            call = await self.model_call(record)
            # Each of an agent's requests repeats the one before it, so together they grow quadratically.
            shared, previous = shared_start(previous, call.messages) if self.whole else 0, call.messages
            if (
                repeated := repeated + sum(len(each.content) + _MESSAGE_CHARS for each in previous[:shared])
            ) > _REPEATED_CHARS:
                call = call.replace(messages=previous[shared:], earlier_messages=call.earlier_messages + shared)
            calls.append(call)
        return tuple(calls)

    async def _value(self, handle: Handle) -> ValueView:
        if self.whole or handle.digest is None:
            return ValueView(type=handle.type, data=(await self._values.load(handle)).as_json())
        if handle.type == "chat_history":
            digests = await self._conversations.message_digests(handle.digest)
            last = Conversation(messages=await self._messages(digests[-1:]))
            return ValueView(type=handle.type, data=last.as_json(), abridged=True)
        data = await read_prefix(self._values, handle) or (await self._values.load(handle)).data
        text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
        if len(text) <= _ABRIDGED_CHARS:
            return ValueView(type=handle.type, data=data)
        return ValueView(type=handle.type, data=f"{text[:_ABRIDGED_CHARS]}…", abridged=True)

    async def model_call(self, call: ModelCallRecord) -> ModelCallView:
        options = await self._values.load_record(RequestOptions, call.request.options)
        messages, earlier = await self._sent_messages(call.request)
        tools = [self._tools[tool] if isinstance(tool, str) else tool for tool in options.tools]
        details = {"description", "parameters"} if self.whole else set()
        return ModelCallView(
            model=call.model,
            messages=messages,
            earlier_messages=earlier,
            tools=tuple(OfferedTool(name=tool.qualified, **tool.model_dump(include=details)) for tool in tools),
            settings=options.model_dump(include={"temperature", "max_tokens", "think"}, exclude_none=True),
            reply_schema=options.reply_schema,
            reply=(await self._messages([call.reply]))[0] if call.reply else None,
            finish_reason=call.finish_reason,
            error=call.error,
            seconds=call.seconds,
            usage=call.usage,
        )

    async def _sent_messages(self, request: SentRequest) -> tuple[tuple[Message, ...], int]:
        """Return a request's messages, and how many earlier ones are left out."""
        digests = await self._conversations.message_digests(request.messages)
        messages = await self._conversations.load_messages(digests if self.whole else digests[-_ABRIDGED_MESSAGES:])
        if request.quoted:
            said = (await self._conversations.load(request.quoted)).messages
            images = tuple(image for message in said for image in message.images) if request.quotes_images else ()
            index = next(index for index, message in enumerate(messages) if message.role == "user")
            messages[index] = messages[index].replace(content=transcript(said), images=images)
        if not self.whole:
            replies = [index for index, message in enumerate(messages[:-1]) if message.role == "assistant"]
            messages = messages[replies[-1] + 1 :] if replies else messages
        return tuple(map(self._shown, messages)), len(digests) - len(messages)

    async def _tool_call(self, call: ToolCallRecord, task: Task | None) -> ToolCallView:
        result = await self.value(call.value)
        if call.message:
            (message,) = await self._conversations.load_messages([call.message])
            text = self._text(message.content)
            result = ValueView(type="string", data=text, abridged=text != message.content)
        outcome = "failed" if call.error is not None else "returned" if call.usage.tool_calls else "reused"
        return ToolCallView(
            tool=call.tool,
            arguments=await self._value(call.arguments),
            fixed_args=without_secrets(task.scope.args) if task else {},
            outcome="denied" if call.usage.denied_calls else outcome,
            result=result,
            error=call.error,
            idempotency_key=call.key,
            seconds=call.seconds,
        )

    async def _messages(self, digests: Sequence[str]) -> tuple[Message, ...]:
        return tuple(map(self._shown, await self._conversations.load_messages(digests)))

    def _shown(self, message: Message) -> Message:
        # A message that a step made is dated only when its reply has come.
        message = message.replace(timestamp="") if message.timestamp == "new" else message
        if self.whole:
            return message
        return message.replace(
            content=self._text(message.content),
            thinking=self._text(message.thinking),
            calls=tuple(
                call.replace(function=call.function.replace(arguments=self._text(call.function.arguments)))
                for call in message.calls
            ),
            images=tuple(each.replace(data="") for each in message.images),
            audio=tuple(each.replace(data="") for each in message.audio),
            native=None,
        )

    def _text(self, text: str) -> str:
        return text if self.whole else clip(text, _ABRIDGED_CHARS)
