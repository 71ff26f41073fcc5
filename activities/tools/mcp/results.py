"""What an MCP server lists and returns, as the engine's tools and values."""

import json
from typing import Any

from mcp import types

from ....runtime.plain_json import NotJsonError, plain
from ....runtime.secrets import mask_data
from ....schemas.tools import ToolSpec
from ....schemas.values import Value
from ..errors import NoAnswerError, ToolError


def spec_of(provider: str, tool: types.Tool) -> ToolSpec:
    hints = tool.annotations or types.ToolAnnotations()
    return ToolSpec(
        provider=provider,
        name=tool.name,
        description=mask_data(tool.description or tool.title or ""),
        parameters=mask_data(plain(tool.input_schema)),
        repeatable=bool(hints.read_only_hint or hints.idempotent_hint),
        gated=not hints.read_only_hint,
    )


def value_of(result: types.CallToolResult) -> Value:
    """Always text: the structured content as JSON, or else the parts, one to a line."""
    parts = "\n".join(map(_text_of, result.content))
    try:
        structured = None if result.structured_content is None else _as_json(result.structured_content)
        if result.is_error:
            raise ToolError(parts or structured or "the server reported an error and gave no reason")
        return Value("string", plain(parts if structured is None else structured))
    except NotJsonError as error:
        raise NoAnswerError(f"it ran, but its result cannot be used: {error}") from None


def _as_json(data: Any) -> str:
    return json.dumps(plain(data), ensure_ascii=False, separators=(",", ":"))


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
