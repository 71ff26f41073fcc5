"""The route that takes an upload."""

from typing import Annotated

from fastapi import APIRouter, Query, Request

from ...schemas import limits
from ...schemas.values import AttachedFile
from ..runs.attachments import store_files
from .auth import UPLOAD_TYPE, UPLOADS
from .context import Submitter
from .errors import documented_errors

attachment_routes = APIRouter(tags=["runs"])

_SCHEMA = {"type": "string", "format": "binary", "examples": ["Two lamps, 40 EUR"]}
_BODY = {"required": True, "content": {UPLOAD_TYPE: {"schema": _SCHEMA}}}


@attachment_routes.post(
    UPLOADS, status_code=201, responses=documented_errors(400, 413, 415), openapi_extra={"requestBody": _BODY}
)
async def upload_attachment(
    ctx: Submitter,
    request: Request,
    name: Annotated[str, Query(min_length=1, max_length=limits.FILE_NAME_CHARS, description="The file's name.")],
) -> AttachedFile:
    """Store the body, which is a PDF, an image or a text file. Runs of the same scope can `attach` its `id`."""
    async with ctx.app.upload_checks:
        (file,) = await store_files(ctx.reader.values.store, [(name, await request.body())], ctx.identity.caller.scope)
    return file
