"""Reading and extending a run's journal. Its variables and counters are what its entries add up to."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cachetools import LRUCache

from ..schemas.journal import Entry
from ..schemas.plan import edge_name
from ..schemas.values import Handle
from .values import Values

_CACHED_STATES = 2_000
_EVAL_SUFFIX = "_eval"


class FailedAttempt(NamedTuple):
    task: str
    visit: int
    attempt: int


@dataclass(frozen=True)
class RunState:
    variables: dict[str, Handle] = field(default_factory=dict)
    evals: dict[str, Handle] = field(default_factory=dict)
    """By task id. Apart from the variables, so that a chain which never names one cannot tell that they exist."""
    counters: dict[str, int] = field(default_factory=dict)
    visits: dict[str, int] = field(default_factory=dict)
    """Finished visits, by task id."""
    first_error: str | None = None
    """Of the first failure that was routed since the last success."""
    first_failed: FailedAttempt | None = None
    """Where that failure was."""
    latest_error: str | None = None
    """Of the latest failed attempt that was not routed."""
    calls_from: str | None = None
    """The task whose reply was the latest to call tools."""

    @property
    def incoming(self) -> Handle:
        """What the next task is handed."""
        return self.variables.get("previous_output") or self.variables["input"]

    def variable(self, name: str) -> Handle | None:
        if name in self.variables or not name.endswith(_EVAL_SUFFIX):
            return self.variables.get(name)
        return self.evals.get(name.removesuffix(_EVAL_SUFFIX))

    def with_result(self, task: str, output: Handle, evaluated: Handle | None) -> "RunState":
        """What a task's own `eval` and `print` see: its new output, while `previous_output` is still the old one."""
        evals = self.evals if evaluated is None else {**self.evals, task: evaluated}
        return replace(self, variables={**self.variables, task: output}, evals=evals)

    def after(self, entry: Entry) -> "RunState":
        if entry.output is None:
            return replace(self, latest_error=entry.error) if entry.error else self
        if entry.task is None:
            return RunState(variables={"input": entry.output})
        calls_tools = entry.output.calls is not None and entry.usage.model_calls > 0 and entry.output != self.incoming
        state = self.with_result(entry.task, entry.output, entry.eval)
        state.variables["previous_output"] = entry.output
        if entry.error is not None:
            error = Handle(type="string", inline=entry.error)
            state.variables.update({"last_error": error, f"{entry.task}_error": error})
        return replace(
            state,
            counters=_counted(self.counters, edge_name(entry.task, entry.next)) if entry.next else self.counters,
            visits=_counted(self.visits, entry.task),
            calls_from=entry.task if calls_tools else self.calls_from,
            first_error=None if entry.error is None else self.first_error or entry.error,
            first_failed=None
            if entry.error is None
            else self.first_failed or FailedAttempt(entry.task, self.visits.get(entry.task, 0), entry.attempt),
        )


class Journal:
    def __init__(self, values: Values) -> None:
        self._values = values
        self._states: LRUCache[str, RunState] = LRUCache(_CACHED_STATES)

    async def append(self, entry: Entry) -> tuple[str, RunState]:
        """The new head, and the state there."""
        state = await self._after(await self.state(entry.parent) if entry.parent else RunState(), entry)
        head = await self._values.save_record(entry)
        self._states.pop(entry.parent or "", None)
        self._states[head] = state
        return head, state

    async def state(self, head: str) -> RunState:
        if (state := self._states.get(head)) is None:
            state = RunState()
            for _, entry in await self.entries(head):
                state = await self._after(state, entry)
            self._states[head] = state
        return state

    async def _after(self, state: RunState, entry: Entry) -> RunState:
        if entry.inherits is not None:
            # A fork has made none of the failed task's calls, and its chain may not even have that task.
            return replace(await self.state(entry.inherits), first_failed=None)
        if entry.rewind is not None:
            # Visits name calls. Those of later tasks count on, so that what follows is made anew.
            again = entry.next or ""
            return replace(await self.state(entry.rewind), visits={**state.visits, again: state.visits[again] - 1})
        return state.after(entry)

    async def course(self, head: str, *, inherited: bool) -> list[tuple[str, Entry]]:
        """The entries that still count, oldest first: none that a retry went back over, and a fork's origin too."""
        entries: list[tuple[str, Entry]] = []
        digest = head
        while digest is not None:
            entry = await self._values.load_record(Entry, digest)
            if (jump := entry.rewind or (entry.inherits if inherited else None)) is None:
                entries.append((digest, entry))
            digest = jump or entry.parent
        return entries[::-1]

    async def entries(self, head: str, after: str | None = None) -> list[tuple[str, Entry]]:
        """Digests and entries, oldest first: up to `head`, from the one that follows `after` or else the first."""
        entries: list[tuple[str, Entry]] = []
        digest = head
        while digest is not None and digest != after:
            entry = await self._values.load_record(Entry, digest)
            entries.append((digest, entry))
            digest = entry.parent
        return entries[::-1]


def _counted(counts: dict[str, int], key: str) -> dict[str, int]:
    return {**counts, key: counts.get(key, 0) + 1}
