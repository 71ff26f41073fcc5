"""OpenAI's Responses format. Nothing is stored at OpenAI, so reasoning travels with the conversation, encrypted."""

from typing import Any

from ....schemas.values import Message
from ..capabilities import Dialect
from ..errors import stream_error
from ..json_fields import (
    as_arguments,
    as_count,
    as_label,
    as_object,
    as_objects,
    as_text,
    encoded,
    present,
    valid_unicode,
)
from ..types import ModelRequest
from .base import Decoder, Part
from .messages import Block, blocks_of, image_url, normalize_order, refuse_audio, valid_arguments
from .names import wire_call_id, wire_call_name
from .openai_chat import function_tool, named_schema

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_DELTAS = ("response.output_text.delta", "response.refusal.delta")


def encode_request(request: ModelRequest, dialect: Dialect) -> bytes:
    refuse_audio(request.messages)
    body = present(
        model=request.model,
        input=[item for message in normalize_order(request.messages) for item in _items(message, dialect)],
        # Strict is the default here, and would make every optional argument required.
        tools=[{"type": "function", **function_tool(tool)["function"], "strict": False} for tool in request.tools]
        or None,
        temperature=request.temperature,
        max_output_tokens=request.max_tokens and max(request.max_tokens, dialect.least_max_tokens),
        reasoning=request.think and {"effort": "none" if request.think == "off" else request.think},
        include=["reasoning.encrypted_content"] if dialect.traits(request.model).levels else None,
        text={"format": {"type": "json_schema", **named_schema(request.schema, dialect)}} if request.schema else None,
        store=False,
        stream=True,
    )
    return encoded(body)


def _items(message: Message, dialect: Dialect) -> list[dict[str, Any]]:
    if message.role == "assistant":
        items = [_output_item(block, dialect) for block in blocks_of(message)]
        # Reasoning is refused without the item that it led to.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items
    content: str | list[dict[str, Any]] = message.content
    if message.images:
        images = [{"type": "input_image", "image_url": image_url(each), "detail": "auto"} for each in message.images]
        content = [{"type": "input_text", "text": message.content}, *images] if message.content else images
    if message.role == "tool":
        return [{"type": "function_call_output", "call_id": wire_call_id(message.tool_call_id), "output": content}]
    return [{"type": "message", "role": message.role, "content": content}]


def _output_item(block: Block, dialect: Dialect) -> dict[str, Any]:
    if block.call:
        function = block.call.function
        arguments = valid_arguments(block.call) if dialect.parses_arguments else function.arguments
        call = {"call_id": wire_call_id(block.call.id), "name": wire_call_name(function.name), "arguments": arguments}
        return {**block.fields, "type": "function_call", **call}
    if block.kind == "reasoning":
        return block.fields
    item = {**block.fields, "type": "message", "role": "assistant", "content": block.text}
    if "id" in item:
        item |= {"status": "completed", "content": [{"type": "output_text", "text": block.text, "annotations": []}]}
    return item


class ReplyDecoder(Decoder):
    """Deltas are only shown. The reply is made of whole items."""

    def _start(self) -> None:
        self._shown = Part("text")
        self._signed = False
        self._streamed_bytes = 0

    def _read(self, chunk: dict[str, Any], text: str) -> None:
        kind = chunk.get("type")
        if kind in _DELTAS:
            self._refused |= kind == "response.refusal.delta"
            self._add(self._shown, as_text(chunk.get("delta")))
        elif kind == "response.output_item.done":
            self._read_item(as_object(chunk.get("item")))
        elif kind in _ENDINGS:
            self._end({"status": kind.partition(".")[2], **as_object(chunk.get("response"))}, text)
        elif not self._is_stream and chunk.get("object") == "response":
            self._end(chunk, text)

    def _read_item(self, item: dict[str, Any]) -> None:
        kind = item.get("type")
        # An id is kept only where it ties an item to reasoning that goes back with it.
        fields = present(id=item.get("id") if self._signed else None, phase=item.get("phase"))
        if kind == "reasoning":
            self._signed = bool(item.get("encrypted_content"))
            part = self._begin(Part("reasoning", fields=present(**item) if self._signed else {}))
            thoughts = as_objects(item.get("content")) or as_objects(item.get("summary"))
            self._add(part, "\n\n".join(as_text(each.get("text")) for each in thoughts))
        elif kind == "message":
            said = (as_text(each.get("text") or each.get("refusal")) for each in as_objects(item.get("content")))
            self._refused |= any(each.get("refusal") for each in as_objects(item.get("content")))
            self._size -= sum(map(len, self._shown.pieces))
            self._add(self._begin(Part("text", fields=fields)), "".join(said), live=not self._shown.pieces)
            self._shown = Part("text")
        elif kind == "function_call":
            part = Part("call", fields=fields, call_id=as_text(item.get("call_id")), name=as_text(item.get("name")))
            self._add(self._begin(part), as_arguments(item.get("arguments")))

    def _end(self, response: dict[str, Any], text: str) -> None:
        if response.get("error") or response.get("status") not in ("completed", "incomplete"):
            raise stream_error(as_object(response.get("error")) or {"message": "the response failed"}, text)
        self.done = self._has_completion = True
        self._name(response.get("id"), response.get("model"))
        for item in () if self._parts else as_objects(response.get("output")):
            self._read_item(item)
        if self._shown.pieces:
            self._begin(self._shown)

        if response["status"] == "incomplete":
            reason = as_label(as_object(response.get("incomplete_details")).get("reason"))
            self._stop("length" if reason in ("", "max_output_tokens") else reason)
        else:
            # llama-server calls a reply completed even when the limit ended it.
            self._stop("length" if self.metering.output_tokens == self._request.max_tokens else None)

    def _read_usage(self, chunk: dict[str, Any]) -> None:
        metering = self.metering
        # Reasoning and arguments count as they stream, since a stream that breaks never gives them as whole items.
        self._streamed_bytes += len(valid_unicode(as_text(chunk.get("delta"))).encode())
        metering.received_bytes = max(metering.received_bytes, self._streamed_bytes)
        if usage := as_object(as_object(chunk.get("response", chunk)).get("usage")):
            metering.count(*(as_count(usage.get(f"{kind}_tokens")) for kind in ("input", "output", "total")))
            read, written = as_object(usage.get("input_tokens_details")), as_object(usage.get("output_tokens_details"))
            metering.cached_tokens = as_count(read.get("cached_tokens"))
            metering.cache_write_tokens = as_count(read.get("cache_write_tokens"))
            metering.reasoning_tokens = as_count(written.get("reasoning_tokens"))
