"""Files on their way into a tool, and out of it."""

import base64
from collections.abc import Sequence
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
    """Check the files that a tool has returned. Return its result with a reference to each, and the files to store."""
    data, files = result.data, []
    try:
        require_count(len(result.files))
        for each in result.files:
            suffix = (media_type_of(each.content) or "image").rpartition("/")[2]
            name = mask_data(each.name) or f"{tool}.{suffix}"
            files.append(checked := await ctx.services.attachments.check(name, each.content, ctx.pin.caller.scope))
            if isinstance(data, str):
                data = data.replace(each.placeholder, checked.file.id)
            else:
                each.reference.update(checked.file.as_json())
    except RefusedError as error:
        raise NoAnswerError(f"it ran, but its result cannot be used: {error}") from None
    return Value(result.type, data), files
