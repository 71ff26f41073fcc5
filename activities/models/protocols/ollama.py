"""Ollama's native protocol. Unlike its OpenAI-compatible API, it can be told never to truncate a prompt."""

from ....schemas.values import Message
from ..capabilities import OLLAMA_MODELS, ServerProfile
from ..json_fields import (
    JsonObject,
    as_count,
    as_json_text,
    as_label,
    as_object,
    as_objects,
    as_text,
    decode_json,
    encode_json,
    without_none,
)
from ..types import ModelRequest
from .base import ReplyDecoder, WireProtocol
from .messages import arguments_object, normalize_order, reject_audio
from .names import wire_call_id, wire_call_name
from .openai_chat import function_tool

# There are few context window sizes, because Ollama reloads the model whenever the size changes.
_WINDOWS = (8192, 16_384, 32_768, 65_536, 131_072)
_BYTES_PER_TOKEN = 3
_TOKENS_PER_IMAGE = 2048
_DEFAULT_REPLY_TOKENS = 6144


def encode_request(request: ModelRequest, server: ServerProfile) -> JsonObject:
    reject_audio(request.messages)
    messages, tools = _encode_prompt(request)
    window = server.context_window or _estimate_window(request, messages, tools)
    by_level = "off" not in server.model_profile(request.model).levels
    return without_none(
        model=request.model,
        messages=messages,
        tools=tools or None,
        format=request.schema or None,
        think=request.think and (request.think if by_level else request.think != "off"),
        options=without_none(temperature=request.temperature, num_predict=request.max_tokens, num_ctx=window),
        truncate=False,
        shift=False,
        stream=True,
    )


def wider_window(request: ModelRequest, rejected: int | None) -> int | None:
    """Return the next context window to try for a prompt that did not fit, or `None` if a larger one cannot help."""
    messages, tools = _encode_prompt(request)
    rejected = rejected or _estimate_window(request, messages, tools)
    # In the worst case, such as a table of figures, every byte is a token.
    largest = _estimate_window(request, messages, tools, bytes_per_token=1)
    return next((window for window in _WINDOWS if rejected < window <= largest), None)


def is_missing_model_error(body: bytes) -> bool:
    """Return whether the body of a 404 is Ollama's own error for a model, and not a gateway's for the path."""
    return "model" in as_text(as_object(decode_json(body.decode("utf-8", "replace"))).get("error"))


def _encode_prompt(request: ModelRequest) -> tuple[list[JsonObject], list[JsonObject]]:
    names: dict[str, str] = {}
    messages = [_encode_message(message, names) for message in normalize_order(request.messages)]
    return messages, [function_tool(tool) for tool in request.tools]


def _estimate_window(
    request: ModelRequest, messages: list[JsonObject], tools: list[JsonObject], bytes_per_token: int = _BYTES_PER_TOKEN
) -> int:
    """Return a window that should hold the prompt and the reply. Ollama caps it at the model's own maximum."""
    text = encode_json({"messages": [{**message, "images": None} for message in messages], "tools": tools})
    images = sum(len(message.images) for message in request.messages)
    needed = len(text) // bytes_per_token + images * _TOKENS_PER_IMAGE + (request.max_tokens or _DEFAULT_REPLY_TOKENS)
    return next((window for window in _WINDOWS if window >= needed), _WINDOWS[-1])


def _encode_message(message: Message, names: dict[str, str]) -> JsonObject:
    """Return one message. `names` collects the name of each call by its id, which the call's result must repeat."""
    names |= {call.id: wire_call_name(call.function.name) for call in message.calls}
    calls = [
        {"id": wire_call_id(call.id), "function": {"name": names[call.id], "arguments": arguments_object(call)}}
        for call in message.calls
    ]
    is_result = message.role == "tool"
    return without_none(
        role=message.role,
        content=message.content,
        images=[image.data for image in message.images] or None,
        tool_calls=calls or None,
        tool_name=names.get(message.tool_call_id) if is_result else None,
        tool_call_id=wire_call_id(message.tool_call_id) if is_result else None,
    )


class OllamaDecoder(ReplyDecoder):
    """Reads JSON lines, of which the last has `"done": true`."""

    JSON_LINES = True

    def read(self, chunk: JsonObject, raw: str) -> None:
        self.identify(None, chunk.get("model"))
        message = as_object(chunk.get("message"))
        self.add_reasoning(as_text(message.get("thinking")))
        self.add_text(as_text(message.get("content")))
        for call in as_objects(message.get("tool_calls")):
            function = as_object(call.get("function"))
            arguments = as_json_text(function.get("arguments") or {})
            self.add_call(as_text(call.get("id")), as_text(function.get("name")), arguments)
        if chunk.get("done") is True:
            reason = as_label(chunk.get("done_reason"))
            self.end(None if reason == "stop" else reason)

    def read_usage(self, chunk: JsonObject) -> None:
        self.usage.count(as_count(chunk.get("prompt_eval_count")), as_count(chunk.get("eval_count")))


OLLAMA = WireProtocol(
    name="ollama",
    path="/api/chat",
    encode=encode_request,
    decoder=OllamaDecoder,
    profile=ServerProfile(OLLAMA_MODELS),
    media={"images": ""},
)
