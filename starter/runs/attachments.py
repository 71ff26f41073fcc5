"""Checks and stores the files that a caller attaches to a new run."""

import asyncio
import os
import re
from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path

from ...activities.attachments.store import AttachmentError, Attachments, require_count
from ...runtime.store import Store
from ...runtime.store.values import Values
from ...schemas import limits
from ...schemas.errors import RefusedError
from ...schemas.plan import Plan
from ...schemas.values import AttachedFile, Handle, Message, Value

FileSource = str | os.PathLike[str] | tuple[str, bytes] | AttachedFile
"""A path, a file's name and content, or a file that is stored already."""

_READS_ATTACHMENTS = re.compile(rb'\{\{[^}]*[."]attachments\b|"input_var":"attachments"')


async def store_files(store: Store, sources: Sequence[FileSource], scope: str) -> tuple[AttachedFile, ...]:
    """Store the files for a scope. A path may lead anywhere, so it must be the caller's own, and never a request's."""
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    require_count(len(sources))
    files = []
    async with aclosing(Attachments(store)) as attachments:
        for source in sources:
            if isinstance(source, AttachedFile):
                files.append(await attachments.save_again(source.id, scope))
            else:
                name, content = await asyncio.to_thread(_read, source)
                files.append(await attachments.save(await attachments.check(name, content, scope)))
    return tuple(dict.fromkeys(files))


async def attach_to_run(
    values: Values, plan: Plan, value: Value, sources: Sequence[FileSource], scope: str
) -> tuple[Value, Handle]:
    """Store a run's files. Return its input, in which a conversation's last message has them, and their list."""
    _require_use(plan, value)
    files = await store_files(values.store, sources, scope)
    if value.type == "chat_history":
        messages = [*value.data.messages]
        last = messages.pop() if messages and messages[-1].role == "user" else Message(role="user")
        last = last.replace(files=tuple(dict.fromkeys((*last.files, *files))))
        value = Value(value.type, value.data.with_messages((*messages, last)))
    return value, await values.save(Value.of([file.as_json() for file in files]))


def _require_use(plan: Plan, value: Value) -> None:
    """Refuse a chain that would answer without looking at the files."""
    own = [plan, *(each for each in plan.callees.values() if each.branch_of)]
    is_used = any(task.handler == "chat_completion" for each in own for task in each.tasks)
    if value.type == "chat_history":
        tasks = [task for each in (plan, *plan.callees.values()) for task in each.tasks]
        is_used = any(task.handler in ("chat_completion", "extract") for task in tasks)
    if not is_used and not any(_READS_ATTACHMENTS.search(each.replace(callees={}).encode()) for each in own):
        raise RefusedError(
            f'no task of "{plan.id}" uses the attachments; add attach: "{{{{.attachments}}}}" to an llm or an agent '
            "task, or inside an extract"
        )


def _read(source: FileSource) -> tuple[str, bytes]:
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], str) and isinstance(source[1], bytes):
        return source
    if not isinstance(source, str | os.PathLike):
        raise RefusedError('attach takes a list of paths, or of names with contents such as ("a.pdf", b"…")')
    name = os.fspath(source)
    try:
        with Path(name).open("rb") as file:
            return name, file.read(limits.ATTACHMENT_BYTES + 1)
    except (OSError, ValueError) as error:
        raise AttachmentError(name, f"cannot be read: {getattr(error, 'strerror', error)}") from None
