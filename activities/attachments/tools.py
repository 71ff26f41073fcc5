"""Files on their way into a tool, and out of it."""

import base64
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...runtime.secrets import mask_data
from ...schemas.errors import RefusedError
from ...schemas.files import media_type_of
from ...schemas.values import Value
from ..context import StepContext
from ..tools.errors import NoAnswerError, ToolError
from .store import FILE_ID, AttachmentError, CheckedFile, require_count


async def as_base64(ctx: StepContext, given: Any) -> Any:
    """Return a tool's input with the content of each file, in Base64, in place of the file's object."""
    if isinstance(given, list):
        return [await as_base64(ctx, item) for item in given]
    if not isinstance(given, dict):
        return given
    if "media_type" not in given or not FILE_ID.fullmatch(str(given.get("id"))):
        return {key: await as_base64(ctx, item) for key, item in given.items()}
    try:
        _, content = await ctx.services.attachments.load(given["id"], ctx.pin.file_scopes)
    except AttachmentError as error:
        raise ToolError(str(error)) from None
    return base64.b64encode(content).decode()


async def with_references(ctx: StepContext, result: Value, tool: str) -> tuple[Value, Sequence[CheckedFile]]:
    """Check the files that a tool has returned. Return its result with an object for each, and the files to store."""
    checked = []
    try:
        require_count(len(result.files))
        for each in result.files:
            name = mask_data(each.name) or f"{tool}.{str(media_type_of(each.content)).partition('/')[2]}"
            checked.append(await ctx.services.attachments.check(name, each.content, ctx.pin.caller.scope))
            each.reference.update(checked[-1].file.as_json())
    except RefusedError as error:
        raise NoAnswerError(f"it ran, but its result cannot be used: {error}") from None
    if result.type == "string":
        lines = [result.data, *(json.dumps(each.reference, ensure_ascii=False) for each in result.files)]
        result = replace(result, data="\n".join(filter(None, lines)))
    return replace(result, files=()), checked
