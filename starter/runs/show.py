"""`show`: a run with a page of its steps, or one step in full, from the journal and the call logs in it.

Every view reads the journal's entries, which are small. Only the steps that it has load their values and calls.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...activities.handlers import HANDLERS
from ...compiler.chain.mermaid import arrows
from ...runtime.secrets import without_secrets
from ...runtime.store.journal import Journal, RunState
from ...runtime.store.map_state import MapStates
from ...runtime.store.values import Values
from ...schemas import limits
from ...schemas.budget import Usage
from ...schemas.call_log import CallLog, ModelCallRecord
from ...schemas.errors import RefusedError, RunNotFoundError
from ...schemas.plan import END, Plan, Task
from ...schemas.record import Ask, RunRecord, Status
from ...schemas.stored import JournalEntry, RunConfig
from ...schemas.values import ATTACHMENTS, Handle, Message
from ...schemas.view import ChildView, RunView, StepView, ValueView
from .contents import ContentReader, logged_calls
from .path import exit_taken
from .reader import RunReader
from .record import RecordBuilder
from .snapshot import RunSnapshot

_CHILDREN_IN_A_PAGE = 10
_CALLS_IN_A_PAGE = 40
_NO_CALL_LOG = "an earlier release ran this step, and kept its output but not its input, requests or raw replies"


async def show_run(
    reader: RunReader, run_id: str, first: int | None = None, limit: int = limits.STEPS_SHOWN
) -> RunView:
    """Return the run with up to `limit` abridged steps: from the step numbered `first`, or else the last ones."""
    if limit < 1 or (first is not None and first < 1):
        raise RefusedError("steps count from 1, and a page has at least one")
    run = await _Run.load(reader, run_id)
    record, summary, count = run.record, run.snapshot.summary, len(run.attempts)
    contents, first = ContentReader(run.values, run.pin, whole=False), first or max(count - limit, 0) + 1
    whole, pin = ContentReader(run.values, run.pin, whole=True), run.pin
    return RunView(
        **{name: value for name, value in record if name in RunView.model_fields.keys() - {"steps", "output"}},
        parent=summary.parent,
        input=ValueView(type="json", data=record.envelope["inputs"])
        if record.envelope
        else await whole.value(run.input),
        attachments=tuple((await run.values.load(run.attachments)).data) if run.attachments else (),
        vars=without_secrets({name: pin.vars[name] for name in pin.vars if name not in pin.defaulted_vars})
        if pin
        else {},
        output=await contents.value(summary.output),
        step_count=count,
        steps=tuple([await run.step(number, contents) for number in range(first, min(first + limit, count + 1))]),
    )


async def show_step(reader: RunReader, run_id: str, number: int) -> StepView:
    """Return one step of a run, with nothing abridged."""
    run = await _Run.load(reader, run_id)
    if not 1 <= number <= len(run.attempts):
        has = f"its steps are numbered 1 to {len(run.attempts):,}" if run.attempts else "it has none"
        raise RunNotFoundError(f'the run "{run_id}" has no step {number}: {has}')
    return await run.step(number, ContentReader(run.values, run.pin, whole=True))


async def conversation_of(reader: RunReader, run_id: str) -> tuple[Message, ...]:
    """Return the messages of the newest conversation that a step of the run gave or had with a model, if any."""
    run = await _Run.load(reader, run_id)
    for entry in reversed([attempt.entry for attempt in run.attempts]):
        if (handle := entry.output or entry.given) and handle.type == "chat_history":
            return (await run.values.load(handle)).data.messages
        if asked := [call for call in await logged_calls(run.values, entry.calls) if isinstance(call, ModelCallRecord)]:
            last = await ContentReader(run.values, run.pin, whole=True).model_call(asked[-1])
            return (*last.messages, *filter(None, [last.reply]))
    return ()


class _EntryKeeper(RecordBuilder):
    """Keeps the entries that it reads for the record, so that the journal is read only once."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[tuple[str, JournalEntry]] = []

    def on_entry(self, digest: str, entry: JournalEntry) -> None:
        self.entries.append((digest, entry))


@dataclass(frozen=True)
class _Attempt:
    """A step's journal entry, with the asks that led up to it and the state in which it began."""

    entry: JournalEntry
    asks: Sequence[Ask]
    before: RunState
    finished: bool = True


@dataclass
class _Run:
    """What all views of a run need."""

    values: Values
    snapshot: RunSnapshot
    record: RunRecord
    entries: list[tuple[str, JournalEntry]]
    pin: RunConfig | None
    plan: Plan | None
    attempts: list[_Attempt] = field(default_factory=list)
    input: Handle | None = None
    """For a fork, the input of the run that it came from."""
    attachments: Handle | None = None

    @classmethod
    async def load(cls, reader: RunReader, run_id: str) -> "_Run":
        with reader.connection.translate_errors():
            snapshot, record = await reader.read(run_id, keeper := _EntryKeeper())
            record = await reader.with_usage_of_children(snapshot, record)
        values, summary = reader.values, snapshot.summary
        pin = await values.load_record(RunConfig, summary.pin) if summary.pin and not summary.simulation else None
        run = cls(values, snapshot, record, keeper.entries, pin, pin and await values.load_record(Plan, pin.plan))
        await run._find_attempts()
        return run

    def __post_init__(self) -> None:
        self._tasks = {task.id: task for task in self.plan.tasks} if self.plan else {}
        self._branches = {(a.task, a.exit): a.label for a in arrows(self.plan, HANDLERS)} if self.plan else {}

    async def _find_attempts(self) -> None:
        journal, state, asks = Journal(self.values), RunState(), []
        # The record has the asks that the journal has closed first, and in the same order.
        remaining = iter(self.record.approvals)
        for digest, entry in self.entries:
            if entry.ask:
                asks.append(next(remaining))
            elif entry.task is not None:
                self.attempts.append(_Attempt(entry, asks, state))
                asks = []
            state = await journal.state(digest) if entry.inherits or entry.rewind else state.after(entry)
            if entry.parent is None:
                self.input = state.variables["input"] if entry.inherits else entry.output
                self.attachments = None if ATTACHMENTS in self._tasks else state.variables.get(ATTACHMENTS)
        asks += remaining
        if entry := self._unfinished_entry(asks):
            self.attempts.append(_Attempt(entry, asks, state, finished=False))

    def _unfinished_entry(self, asks: Sequence[Ask]) -> JournalEntry | None:
        """Return what the journal would have so far for an attempt that is under way, or in which the run stopped."""
        summary, attempt = self.snapshot.summary, self.snapshot.attempt
        task = self.snapshot.task or summary.task or (asks[0].task if asks else None)
        last = next((each.entry for each in reversed(self.attempts) if not each.entry.undoing), None)
        # The state of an ended run still names the attempt that ended it, and the journal has that one.
        was_last = summary.status.finished and last and last.task == task and last.next is None
        is_over = was_last or summary.status is Status.COMPLETED or self.plan is None
        if task is None or (is_over and not (asks or summary.calls)):
            return None
        entry = JournalEntry(task=task, at=self.record.started_at, child=summary.child)
        if attempt and attempt.task == task:
            entry = entry.replace(attempt=attempt.number, given=attempt.input, ledger=attempt.ledger)
        return entry.replace(calls=CallLog(earlier=summary.calls))

    async def step(self, number: int, contents: ContentReader) -> StepView:
        attempt = self.attempts[number - 1]
        entry, task = attempt.entry, self._tasks.get(attempt.entry.task or "")
        taken = await exit_taken(self.values, task, entry, attempt.before) if task and not entry.skipped else None
        children = await self._children(entry) if attempt.finished else await self._children_so_far(entry)
        shown = children if contents.whole else children[:_CHILDREN_IN_A_PAGE]
        calls = await logged_calls(self.values, entry.calls)
        if not attempt.finished:
            used = sum((call.usage for call in calls), Usage())
            entry = entry.replace(seconds=round(sum(call.seconds for call in calls), 3), usage=used)
        shown_calls = calls if contents.whole else calls[-_CALLS_IN_A_PAGE:]
        completes = number == len(self.attempts) and self.record.status is Status.COMPLETED and self.plan
        state = "skipped" if entry.skipped else "succeeded" if entry.error is None else "failed"
        return StepView(
            number=number,
            task=entry.task or "",
            handler=task and _kind_of(task),
            attempt=entry.attempt,
            state=state if attempt.finished else "unfinished",
            input=await contents.value(entry.given or entry.input),
            asks=tuple(attempt.asks),
            calls=await contents.calls(shown_calls, task),
            earlier_calls=len(calls) - len(shown_calls),
            children=tuple(shown),
            more_children=len(children) - len(shown),
            output=await contents.value(entry.output if entry.error is None else None),
            error=entry.error,
            printed=await contents.text(entry.printed),
            warnings=entry.warnings,
            eval=await contents.text(entry.eval),
            branch=None if task is None or taken is None else self._branches.get((task.id, taken)) or None,
            next=entry.next or (END if completes else None),
            seconds=entry.seconds,
            usage=entry.usage,
            ended_at=entry.at if attempt.finished else None,
            missing=_NO_CALL_LOG if task and attempt.finished and entry.given is None else None,
        )

    async def _children(self, entry: JournalEntry) -> list[ChildView]:
        """Return a step's child workflows, those that failed first."""
        if entry.ledger is None:
            return [ChildView(id=entry.child)] if entry.child else []
        state = await MapStates(self.values).take(entry.ledger)
        children = []
        for item in sorted(state.items.values(), key=lambda item: item.state != "failed"):
            name = state.name_of(item.index) or (None if entry.child else f"item {item.index}")
            children.append(ChildView(id=item.run, name=name, state=item.state, error=item.error))
        return children

    async def _children_so_far(self, entry: JournalEntry) -> list[ChildView]:
        """Return the children of an unfinished step. While it waits for them, only Temporal knows which they are."""
        return [ChildView(id=child, state="running") for child in self.snapshot.children] or await self._children(entry)


def _kind_of(task: Task) -> str:
    verb = HANDLERS[task.handler].verb
    return verb.name if task.short and verb else task.handler
