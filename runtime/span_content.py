"""Prompts, replies and tool results as a span may hold them: on request only, masked, and bounded."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..schemas.text import clip
from ..schemas.values import Message, ToolCall
from .plain_json import plain_text
from .secrets import mask_data, mask_secrets

TEXT_CHARS = 8_000
MESSAGES_CHARS = 32_000


def wants_content() -> bool:
    asked = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return asked.strip().lower() in ("true", "span_only", "span_and_event")


def shown(data: Any) -> str:
    text = data if isinstance(data, str) else _json(mask_data(data))
    # Masked first, or a secret that the cut divides would not be found.
    return plain_text(clip(mask_secrets(text), TEXT_CHARS))


def shown_messages(messages: Sequence[Message], **more: str) -> str:
    """The conventions' JSON for as many of the latest messages as fit."""
    kept: list[dict[str, Any]] = []
    room = MESSAGES_CHARS
    for message in reversed(messages):
        entry = {"role": message.role, "parts": _parts(message), **more}
        while not kept and len(_json([entry])) > room:
            entry["parts"].pop()
        if (room := room - len(_json([entry]))) < 0:
            break
        kept.append(entry)
    return plain_text(_json(kept[::-1]))


def _parts(message: Message) -> list[dict[str, Any]]:
    if message.role == "tool":
        return [{"type": "tool_call_response", "id": message.tool_call_id, "response": shown(message.content)}]
    texts = (("reasoning", message.thinking), ("text", message.content))
    return [*({"type": kind, "content": shown(text)} for kind, text in texts if text), *map(_call, message.calls)]


def _call(call: ToolCall) -> dict[str, Any]:
    arguments: Any = shown(call.function.arguments)
    with suppress(ValueError, RecursionError):
        arguments = mask_data(json.loads(arguments))
    return {"type": "tool_call", "id": call.id, "name": shown(call.function.name), "arguments": arguments}


def _json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False)
