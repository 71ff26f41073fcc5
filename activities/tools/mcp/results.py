"""What an MCP server lists and returns, as the engine's tools and values."""

import json
from contextlib import suppress
from typing import Any

from mcp import types

from ....runtime.json_data import NotJsonError, to_jsonable
from ....runtime.secrets import mask_data
from ....schemas.plan import ToolSpec
from ....schemas.values import Value
from ..errors import NoAnswerError, ToolError

_TEXT_KEY = "_text"


def spec_of(provider: str, tool: types.Tool) -> ToolSpec:
    hints = tool.annotations or types.ToolAnnotations()
    return ToolSpec(
        provider=provider,
        name=tool.name,
        description=mask_data(tool.description or tool.title or ""),
        parameters=mask_data(to_jsonable(tool.input_schema)),
        repeatable=bool(hints.read_only_hint or hints.idempotent_hint),
        gated=not hints.read_only_hint,
    )


def value_of(result: types.CallToolResult) -> Value:
    """Always text: the parts, one to a line, or the structured content as JSON with the parts that add to it."""
    try:
        data = to_jsonable(result.structured_content)
        parts = [*map(_text_of, result.content)]
        if data is None:
            text = "\n".join(parts)
        else:
            repeated = {*map(_canonical, _copies_of(data))}
            text = _joined(data, "\n".join(part for part in parts if not _is_among(part, repeated)))
        if result.is_error:
            raise ToolError(text or "the server reported an error and gave no reason")
        return Value("string", to_jsonable(text))
    except NotJsonError as error:
        raise NoAnswerError(f"it ran, but its result cannot be used: {error}") from None


def _copies_of(data: Any) -> list[Any]:
    """What servers repeat in text parts, for clients that read no structured content."""
    members = [*data.values()] if isinstance(data, dict) else []
    return [data, *members, *(item for each in (data, *members) if isinstance(each, list) for item in each)]


def _is_among(part: str, repeated: set[str]) -> bool:
    with suppress(ValueError, RecursionError):
        return _canonical(part) in repeated or _canonical(json.loads(part)) in repeated
    return False


def _canonical(data: Any) -> str:
    return json.dumps(data, sort_keys=True)


def _joined(data: Any, text: str) -> str:
    # Under a key, so that a template can still read the result as JSON.
    if text and isinstance(data, dict) and _TEXT_KEY not in data:
        data, text = data | {_TEXT_KEY: text}, ""
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")) + (text and f"\n{text}")


def _text_of(part: types.ContentBlock) -> str:
    match part:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ImageContent() | types.AudioContent():
            return f"[{part.type} left out: {part.mime_type}, {_size(part.data)}]"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return f"[resource left out: {blob.uri}, {blob.mime_type or 'unknown type'}, {_size(blob.blob)}]"
        case types.ResourceLink():
            return f"[resource {part.name}: {part.uri}]" + (f" {part.description}" if part.description else "")
        case _:
            return f"[{part.type} left out]"


def _size(base64: str) -> str:
    return f"{len(base64.rstrip('=')) * 3 // 4:,} bytes"
