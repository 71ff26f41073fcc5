"""What an MCP client is told about a run.

The client is usually a model, so it gets no instruction, no reasoning and no ask's id, which can suffice to answer one.
"""

import re
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from ...runtime.store.journal import Journal
from ...runtime.store.map_state import MapStates
from ...runtime.store.values import Values
from ...runtime.temporal.client import summary_of
from ...schemas.plan import Plan, Task
from ...schemas.record import RunRecord, Status
from ...schemas.stored import RunConfig
from ...schemas.values import Conversation
from ..runs.reader import RunReader
from ..runs.reply import last_reply

GET_RUN = "get_run"

_DO_NOT_REPEAT = "Do not call the workflow again, which would start another run."
_NOTES = {
    Status.WAITING_APPROVAL: f"The run waits for a person, and you cannot answer for them. Call {GET_RUN} later.",
    Status.WAITING: f"The run waits for a time or an event. Call {GET_RUN} later.",
}
_UNFINISHED = f"The run has not ended. Call {GET_RUN} to wait for it."
_WITHHELD = "A task gave its prompt and not an answer, so that is left out of the output."
_REFERENCE = re.compile(r"\{\{-?\s*\.[\w.]*\s*-?\}\}")


class RunResult(BaseModel):
    """A run that has completed, or that goes on."""

    run_id: str
    status: str = Field(description="COMPLETED, or else what the run is doing.")
    output: Any = Field(default=None, description="The result, once the run has completed.")
    note: str | None = Field(default=None, description="Why output is missing, and what to do.")
    warnings: tuple[str, ...] = ()


async def result_of(reader: RunReader, record: RunRecord) -> RunResult:
    """Return the result for a run that has not failed."""
    notes = record.envelope["notes"] if record.envelope else ()
    result = RunResult(run_id=record.id, status=record.status, warnings=(*record.warnings, *notes))
    if record.status is not Status.COMPLETED:
        delay = record.notice and f"It is delayed: {record.notice}."
        result.note = " ".join(filter(None, (_NOTES.get(record.status, _UNFINISHED), _DO_NOT_REPEAT, delay)))
        return result
    if record.output_type == "chat_history":
        result.output = record.reply
        return result
    summary = summary_of(await reader.describe(record.id))
    prompts = await _passed_on_prompts(reader.values, summary.pin, summary.journal)
    left_out: list[str] = []
    result.output = _without_prompts(record.output, prompts, left_out)
    result.note = _WITHHELD if left_out else None
    return result


async def _passed_on_prompts(values: Values, pin: str | None, journal: str | None) -> set[str]:
    """Return each prompt that a `route` or a failed task has passed on as its output, in a run or its children."""
    prompts: set[str] = set()
    if pin is None or journal is None:
        return prompts
    plan = await values.load_record(Plan, (await values.load_record(RunConfig, pin)).plan)
    prompting = {task.id: task.handler for task in plan.tasks if _has_words_of_its_own(task)}
    for _, entry in await Journal(values).entries(journal):
        if entry.output is None or entry.skipped:
            continue
        handler = prompting.get(entry.task or "")
        if handler and (entry.error or handler == "route") and entry.output.type == "string":
            prompts.add((await values.load(entry.output)).data)
        for child in (await MapStates(values).take(entry.ledger)).items.values() if entry.ledger else ():
            prompts |= await _passed_on_prompts(values, child.pin, child.journal)
    return prompts


def _has_words_of_its_own(task: Task) -> bool:
    """Return whether a template makes the task's input, and does more than refer to the run's data."""
    template = task.prompt_template or (task.input_template and task.input_template.shape)
    return isinstance(template, str) and bool(_REFERENCE.sub("", template).strip())


def _without_prompts(data: Any, prompts: set[str], left_out: list[str]) -> Any:
    """Replace each conversation with a model by its last reply, and each of these prompts by null."""
    if isinstance(data, str) and data in prompts:
        left_out.append(data)
        return None
    if isinstance(data, list):
        return [_without_prompts(each, prompts, left_out) for each in data]
    if not isinstance(data, dict):
        return data
    if {"messages", "model"} <= data.keys():
        with suppress(ValidationError):
            Conversation.model_validate(data)
            return last_reply(data)
    return {key: _without_prompts(each, prompts, left_out) for key, each in data.items()}
