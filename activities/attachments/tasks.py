"""Finds the files that a task gives to its model: those in its `attach`, and those whose ids are in its prompt."""

import asyncio
import json
from collections.abc import Iterable
from typing import Any

from ...compiler.findings import quoted
from ...compiler.templates import TemplateError
from ...schemas import limits
from ...schemas.errors import RefusedError
from ...schemas.values import ATTACHMENTS, AttachedFile
from ..context import StepContext
from ..errors import AttemptError, FatalError
from ..once import ClaimedCall, stable_id
from ..tools.errors import ToolError
from .store import FILE_ID, require_count

ATTACH_HELP = (
    "Files for the model: a path from the project's root, a template such as `{{.attachments}}`, or a list of them."
)
ATTACH_SCHEMA: dict[str, Any] = {"type": ["string", "array"], "items": {"type": "string"}}
BAD_ATTACH = 'attach takes a path or a template, or a list of them, such as attach: "{{.attachments}}"'


def attach_templates(written: Any) -> tuple[str, ...] | None:
    """Return the templates in an `attach` as its author wrote it, or `None` if it holds anything else."""
    items = () if written is None else written if isinstance(written, list) else [written]
    return tuple(items) if all(isinstance(item, str) and item.strip() for item in items) else None


async def _attach_sources(ctx: StepContext) -> list[str]:
    """Return the ids and paths that the task's `attach` gives."""
    try:
        return _sources(await ctx.render_data(list(ctx.task.attach))) if ctx.task.attach else []
    except TemplateError as error:
        has_none = f".{ATTACHMENTS} is missing" in str(error)
        problem = "the run has no attachments; start it with --attach FILE" if has_none else error
        raise FatalError(ctx.task.id, f"attach: {problem}") from None


async def files_of_task(ctx: StepContext, prompt: str, more: Iterable[str] = ()) -> tuple[AttachedFile, ...]:
    """Return the files that go with a prompt, each once. `more` has the ids of any others."""
    # A model that got only a file's id would answer without having seen the file.
    sources = dict.fromkeys([*more, *await _attach_sources(ctx), *FILE_ID.findall(prompt)])
    try:
        require_count(len(sources))
        return tuple(dict.fromkeys([await _file(ctx, source) for source in sources]))
    except RefusedError as error:
        raise AttemptError(str(error)) from None
    except ToolError as error:
        raise AttemptError(f"the attachment {error}") from None


async def ids_of_run(ctx: StepContext) -> list[str]:
    """Return the ids of the files that the run was started with."""
    handle = ctx.state.variables.get(ATTACHMENTS)
    return FILE_ID.findall(json.dumps((await ctx.values.load(handle)).as_json())) if handle else []


def _sources(data: Any) -> list[str]:
    if isinstance(data, list):
        return [source for item in data for source in _sources(item)]
    if ids := FILE_ID.findall(text := data if isinstance(data, str) else json.dumps(data)):
        return ids
    if not isinstance(data, str) or not data.strip():
        raise AttemptError(f"attach gave {quoted(text)}, which is neither a file nor a path", final=True)
    return [data.strip()]


async def _file(ctx: StepContext, source: str) -> AttachedFile:
    attachments = ctx.services.attachments
    if FILE_ID.fullmatch(source):
        return await attachments.find(source, ctx.pin.file_scopes)

    async def store(call: ClaimedCall[AttachedFile]) -> AttachedFile:
        content = await asyncio.to_thread(_read_in_project, ctx, source)
        checked = await attachments.check(source, content, ctx.pin.caller.scope)
        return await call.finish(lambda: attachments.save(checked))

    # An attempt reads a file once, so that after a crash its record still has the version that the model saw.
    return await ctx.once(stable_id("attach", *ctx.visit, ctx.step.number, source), AttachedFile, store)


def _read_in_project(ctx: StepContext, path: str) -> bytes:
    """Read a file under the rules of the file tools, since the path may come from a caller or a model."""
    # Imported here, because every command loads the handlers and few read a file.
    from ..tools.builtin.file_access import FileRoot, read_bytes
    from ..tools.builtin.options import ToolOptions
    from ..tools.builtin.protected_paths import ProtectedPaths, real_path

    protected = ProtectedPaths(real_path(ctx.services.project.root), ctx.values.store.folder, ())
    root = FileRoot(protected, ToolOptions({}), absolute_paths=True)
    with root.open_path(checked := root.check_path(path)) as descriptor:
        return read_bytes(descriptor, checked, limits.ATTACHMENT_BYTES)
