"""Finds a run's reply: the part of its result that was written for the person who sent the input."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from ...runtime.store.values import Values
from ...schemas.errors import RunNotFoundError
from ...schemas.plan import Plan
from ...schemas.record import RunRecord, Status
from ...schemas.stored import JournalEntry, RunConfig

_ANSWERING_HANDLERS = ("llm", "agent", "extract")


async def find_reply(
    values: Values,
    record: RunRecord,
    pin: str | None,
    visits: Sequence[JournalEntry],
    read: Callable[[str], Awaitable[RunRecord]],
) -> str | None:
    """Return the reply of a run, if it has one. `visits` are its last ones, which all have its result as output.

    Text can also be a tool's result, or a prompt that a failed task passed on, so what counts is which task wrote it.
    """
    if record.status is not Status.COMPLETED:
        return None
    if record.output_type == "chat_history":
        return last_reply(record.output)
    if record.output_type != "string" or pin is None:
        return None
    plan = await values.load_record(Plan, (await values.load_record(RunConfig, pin)).plan)
    handlers = {task.id: task.handler for task in plan.tasks}
    for visit in visits:
        handler = None if visit.error or visit.skipped else handlers.get(visit.task or "")
        # A `set` is a `noop`. One that is not the first of these visits has only passed the text on.
        if handler in _ANSWERING_HANDLERS or (handler == "noop" and visit is visits[0]):
            return record.output
        if handler == "call" and visit.child:
            with suppress(RunNotFoundError):
                if reply := (await read(visit.child)).reply:
                    return reply
    return None


def last_reply(conversation: dict[str, Any]) -> str | None:
    """Return the text of a conversation's last message, if a model wrote that."""
    messages = conversation["messages"]
    return messages[-1].get("content") or None if messages and messages[-1]["role"] == "assistant" else None
