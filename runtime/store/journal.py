"""Reads and appends to a run's journal. A run's variables and counters are computed by folding its entries."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cachetools import LRUCache

from ...schemas.plan import edge_name
from ...schemas.stored import JournalEntry, Undo
from ...schemas.values import ATTACHMENTS, Handle
from .values import Values

_CACHED_STATES = 2_000
_EVAL_SUFFIX = "_eval"


class FailedAttempt(NamedTuple):
    task: str
    visit: int
    attempt: int


@dataclass(frozen=True)
class RunState:
    """The variables and counters of a run at one entry of its journal."""

    variables: dict[str, Handle] = field(default_factory=dict)
    evals: dict[str, Handle] = field(default_factory=dict)
    """The last eval of each task. They are not variables, so a template that prints all variables omits them."""
    counters: dict[str, int] = field(default_factory=dict)
    visits: dict[str, int] = field(default_factory=dict)
    """The number of finished visits to each task, without those that skipped it."""
    kept_visits: dict[str, int] = field(default_factory=dict)
    """As `visits`, but a retry that goes back takes these back too. `max_visits` limits them."""
    first_error: str | None = None
    """The error of the first failure that went to `on_failure` since the last success."""
    first_failed: FailedAttempt | None = None
    """The attempt in which that failure happened."""
    latest_error: str | None = None
    """The error of the last failed attempt that did not go to `on_failure`."""
    calls_from: str | None = None
    """The task whose reply was the latest to call tools."""
    undos: tuple[Undo, ...] = ()
    """Once the undos have started: those that are left. The last is the current one."""

    @property
    def incoming(self) -> Handle:
        """The default input of the next task."""
        return self.variables.get("previous_output") or self.variables["input"]

    def variable(self, name: str) -> Handle | None:
        if name in self.variables or not name.endswith(_EVAL_SUFFIX):
            return self.variables.get(name)
        return self.evals.get(name.removesuffix(_EVAL_SUFFIX))

    def with_result(self, task: str, output: Handle, evaluated: Handle | None) -> "RunState":
        """Return the state that a task's own `eval` and `print` see, in which `previous_output` is unchanged."""
        evals = self.evals if evaluated is None else {**self.evals, task: evaluated}
        return replace(self, variables={**self.variables, task: output}, evals=evals)

    def after(self, entry: JournalEntry) -> "RunState":
        if entry.output is None:
            return replace(self, latest_error=entry.error) if entry.error else self
        if entry.task is None:
            attached = {ATTACHMENTS: entry.attachments} if entry.attachments else {}
            return RunState(variables={"input": entry.output, **attached})
        if entry.undoing:
            return replace(self, undos=entry.undos or self.undos[:-1], visits=_counted(self.visits, entry.task))
        counters = _counted(self.counters, edge_name(entry.task, entry.next)) if entry.next else self.counters
        if entry.skipped:
            return replace(self, counters=counters)
        calls_tools = entry.output.calls is not None and entry.usage.model_calls > 0 and entry.output != self.incoming
        state = self.with_result(entry.task, entry.output, entry.eval)
        state.variables["previous_output"] = entry.output
        if entry.error is not None:
            error = Handle(type="string", inline=entry.error)
            state.variables.update({"last_error": error, f"{entry.task}_error": error})
        return replace(
            state,
            counters=counters,
            visits=_counted(self.visits, entry.task),
            kept_visits=_counted(self.kept_visits, entry.task),
            calls_from=entry.task if calls_tools else self.calls_from,
            first_error=None if entry.error is None else self.first_error or entry.error,
            first_failed=None
            if entry.error is None
            else self.first_failed or FailedAttempt(entry.task, self.visits.get(entry.task, 0), entry.attempt),
        )


class Journal:
    """The journals in one store, with a cache of the state at each one's head."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._states: LRUCache[str, RunState] = LRUCache(_CACHED_STATES)

    async def append(self, entry: JournalEntry) -> tuple[str, RunState]:
        """Store an entry, and return its digest and the state after it."""
        state = await self._after(await self.state(entry.parent) if entry.parent else RunState(), entry)
        head = await self._values.save_record(entry)
        self._states.pop(entry.parent or "", None)
        self._states[head] = state
        return head, state

    async def state(self, head: str) -> RunState:
        """Return the state at an entry. This reads back only to the newest entry whose state is cached."""
        unread: list[JournalEntry] = []
        digest = head
        while digest is not None and digest not in self._states:
            unread.append(await self._values.load_record(JournalEntry, digest))
            digest = unread[-1].parent
        state = RunState() if digest is None else self._states[digest]
        for entry in reversed(unread):
            state = await self._after(state, entry)
        if unread:
            self._states.pop(digest or "", None)
            self._states[head] = state
        return state

    async def _after(self, state: RunState, entry: JournalEntry) -> RunState:
        if entry.inherits is not None:
            # A fork has made none of the failed task's calls, and its chain may not even have that task.
            return replace(await self.state(entry.inherits), first_failed=None)
        if entry.variables is not None and entry.output is not None:
            outer = await self.state(entry.variables)
            return RunState(variables={**outer.variables, "previous_output": entry.output}, evals=outer.evals)
        if entry.rewind is not None and entry.stopped_at is not None:
            # The visit in which the run stopped counts too, so that no call has the name of an earlier one.
            return replace(await self.state(entry.rewind), visits=_counted(state.visits, entry.stopped_at))
        if entry.rewind is not None:
            # Call names include the visit number. Later tasks keep their counts, so that their calls are made again.
            again = entry.next or ""
            return replace(await self.state(entry.rewind), visits={**state.visits, again: state.visits[again] - 1})
        return state.after(entry)

    async def effective_entries(self, head: str, *, inherited: bool) -> list[tuple[str, JournalEntry]]:
        """Return the entries that no retry has rewound, oldest first. `inherited` includes those of a fork's origin."""
        entries: list[tuple[str, JournalEntry]] = []
        digest = head
        while digest is not None:
            entry = await self._values.load_record(JournalEntry, digest)
            if (jump := entry.rewind or (entry.inherits if inherited else None)) is None:
                entries.append((digest, entry))
            digest = jump or entry.parent
        return entries[::-1]

    async def entries(self, head: str, after: str | None = None) -> list[tuple[str, JournalEntry]]:
        """Return the digests and entries after `after` and up to `head`, oldest first."""
        entries: list[tuple[str, JournalEntry]] = []
        digest = head
        while digest is not None and digest != after:
            entry = await self._values.load_record(JournalEntry, digest)
            entries.append((digest, entry))
            digest = entry.parent
        return entries[::-1]


def _counted(counts: dict[str, int], key: str) -> dict[str, int]:
    return {**counts, key: counts.get(key, 0) + 1}
