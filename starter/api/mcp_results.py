"""What an MCP client is told about a run.

The client is usually a model, so it gets no instruction, no reasoning and no ask's id, which can suffice to answer one.
"""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from ...schemas.record import RunRecord, Status
from ...schemas.values import Conversation
from ..runs.reader import RunReader
from ..runs.record import RecordBuilder
from ..runs.reply import last_reply

GET_RUN = "get_run"

_DO_NOT_REPEAT = "Do not call the workflow again, which would start another run."
_NOTES = {
    Status.WAITING_APPROVAL: f"The run waits for a person, and you cannot answer for them. Call {GET_RUN} later.",
    Status.WAITING: f"The run waits for a time or an event. Call {GET_RUN} later.",
}
_UNFINISHED = f"The run has not ended. Call {GET_RUN} to wait for it."
_WITHHELD = "The run ended on a task's input and not on an answer. That can be a prompt, so it is left out."


class RunResult(BaseModel):
    """A run that has completed, or that goes on."""

    run_id: str
    status: str = Field(description="COMPLETED, or else what the run is doing.")
    output: Any = Field(default=None, description="The result, once the run has completed.")
    note: str | None = Field(default=None, description="Why there is no output, and what to do.")
    warnings: tuple[str, ...] = ()


async def result_of(reader: RunReader, record: RunRecord) -> RunResult:
    """Return the result for a run that has not failed."""
    notes = record.envelope["notes"] if record.envelope else ()
    result = RunResult(run_id=record.id, status=record.status, warnings=(*record.warnings, *notes))
    if record.status is not Status.COMPLETED:
        delay = record.notice and f"It is delayed: {record.notice}."
        result.note = " ".join(filter(None, (_NOTES.get(record.status, _UNFINISHED), _DO_NOT_REPEAT, delay)))
    elif record.reply is not None or record.output_type == "chat_history":
        result.output = record.reply
    elif record.output_type == "string" and await _ends_on_an_input(reader, record.id):
        result.note = _WITHHELD
    else:
        result.output = _without_conversations(record.output)
    return result


async def _ends_on_an_input(reader: RunReader, run_id: str) -> bool:
    """Return whether a text that is no reply was passed on by a task that failed, or by a `route`."""
    builder = RecordBuilder()
    await reader.read(run_id, builder)
    source = builder.last_visits[0]
    if source.child and not source.error:
        return await _ends_on_an_input(reader, source.child)
    return bool(source.error or source.usage.model_calls)


def _without_conversations(data: Any) -> Any:
    """Replace each conversation with a model, as in the result of a `map` or a `parallel`, by its last reply."""
    if isinstance(data, list):
        return [_without_conversations(each) for each in data]
    if not isinstance(data, dict):
        return data
    if {"messages", "model"} <= data.keys():
        with suppress(ValidationError):
            Conversation.model_validate(data)
            return last_reply(data)
    return {key: _without_conversations(each) for key, each in data.items()}
