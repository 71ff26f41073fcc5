"""OpenAI's Responses protocol. Nothing is stored at OpenAI, so encrypted reasoning travels with the conversation."""

from ....schemas.text import valid_unicode
from ....schemas.values import Message
from ..capabilities import OPENAI_MEDIA, OPENAI_MODELS, ServerProfile
from ..errors import stream_error
from ..json_fields import JsonObject, as_json_text, as_label, as_object, as_objects, as_text, without_none
from ..types import ModelRequest
from .base import ReplyDecoder, ReplyPart, WireProtocol
from .messages import MessageBlock, arguments_json, blocks_of, documents_of, image_url, normalize_order, reject_audio
from .names import wire_call_id, wire_call_name
from .openai_chat import function_tool, named_schema, record_openai_usage

_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_TEXT_DELTAS = ("response.output_text.delta", "response.refusal.delta")


def encode_request(request: ModelRequest, server: ServerProfile) -> JsonObject:
    reject_audio(request.messages)
    return without_none(
        model=request.model,
        input=[item for message in normalize_order(request.messages) for item in _encode_message(message, server)],
        # Strict is the default here, and would make every optional argument required.
        tools=[{"type": "function", **function_tool(tool)["function"], "strict": False} for tool in request.tools]
        or None,
        temperature=request.temperature,
        max_output_tokens=request.max_tokens and max(request.max_tokens, server.min_max_tokens),
        reasoning=request.think and {"effort": "none" if request.think == "off" else request.think},
        include=["reasoning.encrypted_content"] if server.model_profile(request.model).levels else None,
        text={"format": {"type": "json_schema", **named_schema(request.schema, server)}} if request.schema else None,
        store=False,
        stream=True,
    )


def _encode_message(message: Message, server: ServerProfile) -> list[JsonObject]:
    if message.role == "assistant":
        items = [_encode_block(block, server) for block in blocks_of(message)]
        # OpenAI rejects reasoning that is not followed by the item that it led to.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items
    content: str | list[JsonObject] = message.content
    if message.images or message.files:
        media = [{"type": "input_image", "image_url": image_url(each), "detail": "auto"} for each in message.images]
        media += [
            {"type": "input_file", "filename": each.name, "file_data": each.url} for each in documents_of(message)
        ]
        content = [{"type": "input_text", "text": message.content}, *media] if message.content else media
    if message.role == "tool":
        return [{"type": "function_call_output", "call_id": wire_call_id(message.tool_call_id), "output": content}]
    return [{"type": "message", "role": message.role, "content": content}]


def _encode_block(block: MessageBlock, server: ServerProfile) -> JsonObject:
    if block.call:
        function = block.call.function
        arguments = arguments_json(block.call) if server.parses_arguments else function.arguments
        call = {"call_id": wire_call_id(block.call.id), "name": wire_call_name(function.name), "arguments": arguments}
        return {**block.fields, "type": "function_call", **call}
    if block.kind == "reasoning":
        return block.fields
    item = {**block.fields, "type": "message", "role": "assistant", "content": block.text}
    if "id" in item:
        item |= {"status": "completed", "content": [{"type": "output_text", "text": block.text, "annotations": []}]}
    return item


class ResponsesDecoder(ReplyDecoder):
    """Builds the reply from whole output items. Text deltas are used for live output, or if no item follows."""

    def setup(self) -> None:
        self._streamed_text = ReplyPart("text")
        self._is_signed = False
        self._streamed_bytes = 0

    def read(self, chunk: JsonObject, raw: str) -> None:
        kind = chunk.get("type")
        if kind in _TEXT_DELTAS:
            self.refused |= kind == "response.refusal.delta"
            self.append(self._streamed_text, as_text(chunk.get("delta")))
        elif kind == "response.output_item.done":
            self._read_item(as_object(chunk.get("item")))
        elif kind in _FINAL_EVENTS:
            self._read_response({"status": kind.partition(".")[2], **as_object(chunk.get("response"))}, raw)
        elif not self.is_stream and chunk.get("object") == "response":
            self._read_response(chunk, raw)

    def _read_item(self, item: JsonObject) -> None:
        kind = item.get("type")
        # Keep an id only if it links the item to reasoning that will be sent back with it.
        fields = without_none(id=item.get("id") if self._is_signed else None, phase=item.get("phase"))
        if kind == "reasoning":
            self._is_signed = bool(item.get("encrypted_content"))
            part = self.start_part(ReplyPart("reasoning", fields=without_none(**item) if self._is_signed else {}))
            thoughts = as_objects(item.get("content")) or as_objects(item.get("summary"))
            self.append(part, "\n\n".join(as_text(each.get("text")) for each in thoughts))
        elif kind == "message":
            texts = (as_text(each.get("text") or each.get("refusal")) for each in as_objects(item.get("content")))
            self.refused |= any(each.get("refusal") for each in as_objects(item.get("content")))
            # The item repeats the text of its deltas, which must be neither counted nor shown twice.
            streamed = self._streamed_text.pieces
            self.size -= sum(map(len, streamed))
            self.append(self.start_part(ReplyPart("text", fields=fields)), "".join(texts), live=not streamed)
            self._streamed_text = ReplyPart("text")
        elif kind == "function_call":
            arguments = as_json_text(item.get("arguments"))
            self.add_call(as_text(item.get("call_id")), as_text(item.get("name")), arguments, fields)

    def _read_response(self, response: JsonObject, raw: str) -> None:
        if response.get("error") or response.get("status") not in ("completed", "incomplete"):
            raise stream_error(as_object(response.get("error")) or {"message": "the response failed"}, raw)
        self.identify(response.get("id"), response.get("model"))
        for item in () if self.parts else as_objects(response.get("output")):
            self._read_item(item)
        if self._streamed_text.pieces:
            self.start_part(self._streamed_text)

        if response["status"] == "incomplete":
            reason = as_label(as_object(response.get("incomplete_details")).get("reason"))
            self.end("length" if reason in ("", "max_output_tokens") else reason)
        else:
            # llama-server reports "completed" even when the token limit ended the reply.
            self.end("length" if self.usage.output_tokens == self.request.max_tokens else None)

    def read_usage(self, chunk: JsonObject) -> None:
        # Count reasoning and arguments as they stream, since a broken stream never delivers them as whole items.
        self._streamed_bytes += len(valid_unicode(as_text(chunk.get("delta"))).encode())
        self.usage.received_bytes = max(self.usage.received_bytes, self._streamed_bytes)
        if report := as_object(as_object(chunk.get("response", chunk)).get("usage")):
            record_openai_usage(self.usage, report, "input", "output")


RESPONSES = WireProtocol(
    name="responses",
    path="/responses",
    encode=encode_request,
    decoder=ResponsesDecoder,
    profile=ServerProfile(OPENAI_MODELS, strict_schemas=True, parses_arguments=True),
    media=OPENAI_MEDIA,
)
