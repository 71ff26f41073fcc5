"""Continues an ended run's conversation in a new run.

A chain of `chat_completion` tasks passes one conversation along, which becomes the new run's input. An `llm` or an
`agent` has a conversation of its own, which the new run's pin holds for it.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from ...activities.calls.stopped import close_calls
from ...activities.handlers import HANDLERS
from ...activities.models.answers import without_reasoning
from ...runtime.store.journal import Journal
from ...runtime.store.map_state import MapStates
from ...schemas.call_log import ModelCallRecord
from ...schemas.contracts import StepInput
from ...schemas.errors import RefusedError
from ...schemas.plan import Plan, Task
from ...schemas.record import RunRecord, Status
from ...schemas.run_state import RunRequest
from ...schemas.stored import JournalEntry, RunConfig, StartRequest
from ...schemas.values import AttachedFile, Conversation, Handle, Message, Value
from .contents import logged_calls
from .reader import RunReader
from .snapshot import argument_of, newest_events


async def next_turn(reader: RunReader, run_id: str, message: Value, plan: Plan) -> tuple[Value, RunConfig]:
    """Return the input of the run that continues this one, and the pin whose vars and conversations it inherits."""
    turn = await _Turn.load(reader, run_id)
    record, plans = turn.record, (turn.plan, *turn.plan.callees.values())
    chats = any(task.handler == "chat_completion" for each in plans for task in each.tasks)
    if record.output_type == "chat_history":
        conversation = Conversation.model_validate(record.output)
    elif chats and record.status is not Status.COMPLETED:
        conversation = await turn.stopped_conversation()
    elif agents := [task for task in turn.plan.tasks if HANDLERS[task.handler].loops]:
        kept = {task.id: handle for task in agents if (handle := await turn.conversation_of(task))}
        if kept and not any(task.id in kept and HANDLERS[task.handler].loops for task in plan.tasks):
            raise RefusedError(f'the conversation of "{run_id}" is that of task "{min(kept)}", which this chain lacks')
        return message, turn.pin.replace(conversations=kept)
    else:
        raise RefusedError(
            f'the result of "{run_id}" is not a conversation, and it has no llm or agent task to continue'
        )
    if message.type != "string" or not message.data.strip():
        raise RefusedError("to continue a conversation, give the next message as text")
    messages = (*conversation.messages, Message(role="user", content=message.data))
    return Value("chat_history", conversation.with_messages(messages)), turn.pin


@dataclass(frozen=True)
class _Turn:
    """A run that has ended."""

    reader: RunReader
    record: RunRecord
    pin: RunConfig
    plan: Plan
    input: Handle | None
    files: tuple[AttachedFile, ...]
    entries: list[JournalEntry]
    """The newest comes first."""
    stopped: StepInput | None
    """The attempt in which the run stopped, unless that had succeeded."""

    @classmethod
    async def load(cls, reader: RunReader, run_id: str) -> "_Turn":
        snapshot, record = await reader.read(run_id)
        values, summary, attempt = reader.values, snapshot.summary, snapshot.attempt
        if not record.status.finished:
            hint = next(
                (f"; it waits for an answer to ask {ask.id}" for ask in record.approvals if not ask.outcome), ""
            )
            raise RefusedError(f'only a run that has ended can be continued, and "{run_id}" is {record.status}{hint}')
        if summary.simulation:
            raise RefusedError(f'"{run_id}" is a simulation task, not a conversation to continue')
        if summary.pin and summary.journal:
            found = [entry for _, entry in await Journal(values).effective_entries(summary.journal, inherited=True)]
            pin, given, attached = (
                await values.load_record(RunConfig, summary.pin),
                found[0].output,
                found[0].attachments,
            )
        else:
            start, found = await _start_request(reader, run_id), []
            shared = {name: value for name, value in start if name in RunConfig.model_fields}
            pin, given, attached = RunConfig(**shared, os="", arch="", call_timeout=0), start.input, start.attachments
        files = tuple(map(AttachedFile.model_validate, (await values.load(attached)).data if attached else ()))
        entries = [entry for entry in reversed(found) if not (entry.undoing or entry.ask)]
        if attempt and entries and entries[0].output and entries[0].task == attempt.task and not attempt.calls:
            attempt = None
        return cls(reader, record, pin, await values.load_record(Plan, pin.plan), given, files, entries, attempt)

    async def stopped_conversation(self) -> Conversation:
        """Return the user's conversation as far as the run had taken it."""
        given = await self.reader.values.load(self.input) if self.input else Value.of(None)
        earlier = given.data.messages if given.type == "chat_history" else ()
        async for messages in self._conversations():
            # Other tasks may have had conversations too. In a first turn, only tool calls make one worth keeping.
            if earlier[-1] in messages if earlier else any(each.calls for each in messages):
                return Conversation(messages=messages)
        first = (Message(role="user", content=given.data, files=self.files),) if given.type == "string" else ()
        return Conversation(messages=earlier or first)

    async def conversation_of(self, task: Task) -> Handle | None:
        """Store and return the conversation of an `llm` or an `agent`, as its last visit left it."""
        values, inherited = self.reader.values, self.pin.conversations.get(task.id)
        # What is only handed on is stored again too, which tells `gc` that it is in use.
        messages = (await values.load(inherited)).data.messages if inherited else ()
        stopped = self.stopped if self.stopped and self.stopped.task == task.id and not self.stopped.skipped else None
        log = next((entry.calls for entry in self.entries if entry.task == task.id and entry.calls), None)
        if stopped and stopped.partial:
            messages = await self._closed(stopped.partial)
        elif asked := [each for each in await logged_calls(values, log) if isinstance(each, ModelCallRecord)]:
            sent = await values.conversations.load(asked[-1].request.messages)
            reply = await values.conversations.load_messages([asked[-1].reply] if asked[-1].reply else [])
            said = [without_reasoning(each, sent.messages) for each in reply]
            messages = close_calls(Conversation(messages=(*sent.messages, *said)), None)
        elif stopped and (prompt := (await values.load(stopped.input)).data.strip()):
            messages = (*messages, Message(role="user", content=prompt, files=self.files if task.attach else ()))
        # The task writes its instruction anew, and tells this visit's replies by their ids.
        kept = tuple(each.replace(id="") for each in messages if each.role != "system")
        return await values.save(Value("chat_history", Conversation(messages=kept)), inherited) if kept else None

    async def _conversations(self) -> AsyncIterator[tuple[Message, ...]]:
        """Yield the conversations that the run has held, newest first. Those of a `call` that it stopped in lead."""
        stopped = self.stopped
        if stopped and stopped.ledger and self._task(stopped).handler == "call":
            for item in (await MapStates(self.reader.values).take(stopped.ledger)).items.values():
                async for messages in (await _Turn.load(self.reader, item.run))._conversations():
                    yield messages
        for handle in (stopped and stopped.value, *(entry.output for entry in self.entries)):
            if handle and handle.type == "chat_history":
                yield await self._closed(handle)

    async def _closed(self, handle: Handle) -> tuple[Message, ...]:
        """Return a conversation's messages, with a result for each call that says whether it may have run."""
        stopped, started = self.stopped, None
        # Calls run in order, but an earlier attempt may have got further.
        if stopped and stopped.value == handle and stopped.number == 0:
            last_ask = self.record.approvals[-1] if self.record.approvals else None
            unapproved = last_ask and last_ask.kind == "approval" and last_ask.outcome == "cancelled"
            is_due = stopped.pending_tool_call(HANDLERS[self._task(stopped).handler].activity) is not None
            started = int(is_due and not unapproved and self.record.error_kind not in ("budget", "step_limit"))
        return close_calls((await self.reader.values.load(handle)).data, started)

    def _task(self, attempt: StepInput) -> Task:
        return next(task for task in self.plan.tasks if task.id == attempt.task)


async def _start_request(reader: RunReader, run_id: str) -> StartRequest:
    """Return the request of a run that ended before it began, and so has no pin."""
    events = [each async for each in newest_events(await reader.connection.client(), await reader.describe(run_id))]
    request = argument_of(events[-1].workflow_execution_started_event_attributes.input, RunRequest)
    if not (request and request.launch):
        raise RefusedError(f'"{run_id}" ended before it began; continue the run before it')
    return await reader.values.load_record(StartRequest, request.launch)
