"""A `ModelServer` that also serves Responses, Anthropic's Messages, Gemini and Ollama, each at its own path.

An entry may also have `signature`, which signs its reasoning, and `cut`, for a reply that the token limit ended. Every
reply reads 100 tokens, 40 of them from a cache where the protocol has one, and writes 7. A request gets a 400 for the
mistakes that the real service documents.
"""

import json
import re
from urllib.parse import urlsplit

from chainwright.activities.models.protocols.names import wire_name

from .model_server import ModelServer

_ENDINGS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "anthropic",
    ":streamGenerateContent": "gemini",
    "/api/chat": "ollama",
}
PROTOCOLS = ("responses", "anthropic", "gemini", "ollama")


class NativeServer(ModelServer):
    paths = re.compile(rf"(?:/providers/([^/]+))?(?:/v1(?:beta)?/models/[^/]+)?(?:{'|'.join(_ENDINGS)})")

    def backends(self):
        """Return `[backends]` tables, one named for each protocol."""
        return {name: {"base_url": self.url_for(name), "protocol": name} for name in _ENDINGS.values()}

    def rejection_for(self, request):
        protocol = protocol_of(request)
        return super().rejection_for(request) if protocol == "chat" else next(_REJECTIONS[protocol](request), None)

    def stream_for(self, entry, request, request_bytes):
        protocol = protocol_of(request)
        return super().stream_for(entry, request, request_bytes) if protocol == "chat" else pieces(protocol, entry)


def protocol_of(request):
    return next(name for ending, name in _ENDINGS.items() if urlsplit(request.path).path.endswith(ending))


def pieces(protocol, entry):
    return [framed(protocol, event) for event in events(protocol, entry)]


def framed(protocol, event):
    data = json.dumps(event, ensure_ascii=False)
    name = f"event: {event['type']}\n" if "type" in event else ""
    return (f"{data}\n" if protocol == "ollama" else f"{name}data: {data}\n\n").encode("utf-8", "backslashreplace")


def events(protocol, entry):
    calls = [(wire_name(call["name"]), call["arguments"]) for call in entry.get("tool_calls", ())]
    return list(_EVENTS[protocol](entry, calls))


def _halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def _anthropic_events(entry, calls):
    usage = {"input_tokens": 50, "cache_read_input_tokens": 40, "cache_creation_input_tokens": 10, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "served", "content": [], "usage": usage}
    yield {"type": "message_start", "message": message}
    yield {"type": "ping"}
    blocks = []
    if "signature" in entry or "thinking" in entry:
        deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(entry.get("thinking", ""))]
        deltas.append({"type": "signature_delta", "signature": entry.get("signature", "signed")})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if text := entry.get("content"):
        blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": half} for half in _halves(text)]))
    for number, (name, arguments) in enumerate(calls):
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in ("", *_halves(arguments))]
        blocks.append(({"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": {}}, deltas))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    reason = "max_tokens" if entry.get("cut") else "tool_use" if calls else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 7}}
    yield {"type": "message_stop"}


def _responses_events(entry, calls):
    response = {"id": "resp_1", "object": "response", "model": "served", "status": "in_progress", "output": []}
    yield {"type": "response.created", "response": response}
    items = []
    if "signature" in entry or "thinking" in entry:
        summary = [{"type": "summary_text", "text": text} for text in filter(None, [entry.get("thinking")])]
        signature = entry.get("signature", "signed")
        items.append({"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": signature})
    if text := entry.get("content"):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        items.append({"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content})
    for n, (name, arguments) in enumerate(calls):
        items.append(
            {"type": "function_call", "id": f"fc_{n}", "call_id": f"c{n}", "name": name, "arguments": arguments}
        )
    for index, item in enumerate(items):
        for half in _halves(text) if item["type"] == "message" else ():
            yield {"type": "response.output_text.delta", "output_index": index, "delta": half}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    status = "incomplete" if entry.get("cut") else "completed"
    usage = {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 40}, "output_tokens": 7}
    yield {"type": f"response.{status}", "response": response | {"status": status, "output": items, "usage": usage}}


def _gemini_events(entry, calls):
    parts = [{"text": half, "thought": True} for half in _halves(entry.get("thinking", ""))]
    parts += [{"text": half} for half in _halves(entry.get("content", ""))]
    ending = [{"functionCall": {"name": name, "args": json.loads(text or "{}")}} for name, text in calls]
    ending = ending or [{"text": ""}]
    if "signature" in entry:
        ending[0]["thoughtSignature"] = entry["signature"]
    head = {"responseId": "r1", "modelVersion": "served"}
    for part in parts:
        yield head | {"candidates": [{"content": {"role": "model", "parts": [part]}}]}
    reason = "MAX_TOKENS" if entry.get("cut") else "STOP"
    usage = {"promptTokenCount": 100, "cachedContentTokenCount": 40, "candidatesTokenCount": 4, "thoughtsTokenCount": 3}
    candidate = {"content": {"role": "model", "parts": ending}, "finishReason": reason}
    yield head | {"candidates": [candidate], "usageMetadata": usage}


def _ollama_events(entry, calls):
    messages = [{key: half} for key in ("thinking", "content") for half in _halves(entry.get(key, ""))]
    messages += [{"tool_calls": [{"function": {"name": n, "arguments": json.loads(a or "{}")}}]} for n, a in calls]
    for message in messages:
        yield {"model": "served", "message": {"role": "assistant", "content": "", **message}, "done": False}
    ending = {"done_reason": "length" if entry.get("cut") else "stop", "prompt_eval_count": 100, "eval_count": 7}
    yield {"model": "served", "message": {"role": "assistant", "content": ""}, "done": True, **ending}


def _unknown(body, known):
    return (f"{key}: Extra inputs are not permitted" for key in body if key not in known.split())


def _bad_names(names):
    return (f"invalid name {name!r}" for name in names if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name))


def _open_objects(schema, all_required):
    """Yield the reasons why a strict mode would reject the schema."""
    if isinstance(schema, dict):
        if "minLength" in schema or (
            schema.get("type") == "object" and schema.get("additionalProperties") is not False
        ):
            yield "the schema is not closed"
        if all_required and schema.get("type") == "object" and set(schema["required"]) != set(schema["properties"]):
            yield "every property must be required"
    for each in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _open_objects(each, all_required)


def _turn_rejections(turns, parts_key):
    roles = [turn["role"] for turn in turns]
    if not turns or roles[-1] != "user" or {*roles[::2]} != {"user"} or "user" in roles[1::2]:
        yield "turns must alternate, and start and end with the user's"
    if not all(turn[parts_key] for turn in turns):
        yield "a turn is empty"


def _anthropic_rejections(request):
    body, version = request.body, request.headers.get("anthropic-version")
    known = "model max_tokens system messages tools thinking output_config cache_control stream"
    yield from _unknown(body, known + (" temperature" if version == "2023-06-01" else ""))
    if version not in ("2023-06-01", "2026-10-21") or "max_tokens" not in body:
        yield "anthropic-version and max_tokens are required"
    thinking = body.get("thinking", {"type": "disabled"})
    if thinking["type"] == "enabled" and not 1024 <= thinking["budget_tokens"] < body["max_tokens"]:
        yield "budget_tokens is out of range"
    if thinking["type"] != "disabled" and body.get("temperature", 1) != 1:
        yield "temperature may only be 1"
    yield from _open_objects(body.get("output_config"), all_required=False)
    yield from _bad_names(tool["name"] for tool in body.get("tools", ()))
    yield from _turn_rejections(body["messages"], "content")
    asked = []
    for turn in body["messages"]:
        blocks = turn["content"]
        if {block.get("tool_use_id") for block in blocks[: len(asked)]} != set(asked):
            yield "each tool_use needs its tool_result at the start of the next turn"
        if any(block["type"] == "text" and not block["text"].strip() for block in blocks):
            yield "text blocks must not be blank"
        asked = [block["id"] for block in blocks if block["type"] == "tool_use"]
        yield from _bad_names([*asked, *(block["name"] for block in blocks if block["type"] == "tool_use")])


def _responses_rejections(request):
    body = request.body
    yield from _unknown(body, "model input tools temperature max_output_tokens reasoning include text store stream")
    if (form := body.get("text", {}).get("format", {})).get("strict"):
        yield from _open_objects(form["schema"], all_required=True)
    yield from _bad_names(each["name"] for each in (*body.get("tools", ()), *body["input"]) if "name" in each)
    asked, answered = (
        sorted(item["call_id"] for item in body["input"] if item["type"] == kind)
        for kind in ("function_call", "function_call_output")
    )
    if asked != answered:
        yield "each function_call needs one output"
    for item, following in zip(body["input"], [*body["input"][1:], {}], strict=True):
        if item["type"] == "reasoning" and not (item.get("encrypted_content") and following.get("id")):
            yield "a reasoning item needs its content and the item that follows it"


def _gemini_rejections(request):
    body = request.body
    yield from _unknown(body, "systemInstruction contents tools generationConfig")
    yield from _turn_rejections(body["contents"], "parts")
    asked = []
    for turn in body["contents"]:
        if asked != [part["functionResponse"]["name"] for part in turn["parts"] if "functionResponse" in part]:
            yield "the responses must match the calls of the turn before"
        calls = [part for part in turn["parts"] if "functionCall" in part]
        if calls and not calls[0].get("thoughtSignature"):
            yield "a function call lacks its signature"
        asked = [part["functionCall"]["name"] for part in calls]


def _ollama_rejections(request):
    yield from _unknown(request.body, "model messages tools format think options truncate shift stream")
    calls = [call for message in request.body["messages"] for call in message.get("tool_calls", ())]
    if not all(isinstance(call["function"]["arguments"], dict) for call in calls):
        yield "arguments must be an object"
    if request.body.get("think") not in (None, True, False, "low", "medium", "high", "max"):
        yield "invalid think value"


_EVENTS = dict(zip(PROTOCOLS, (_responses_events, _anthropic_events, _gemini_events, _ollama_events), strict=True))
_REJECTIONS = dict(
    zip(PROTOCOLS, (_responses_rejections, _anthropic_rejections, _gemini_rejections, _ollama_rejections), strict=True)
)
