"""The rules for resuming a run that has ended, used by `retry` and by a parent that runs a child workflow again.

No rule lets a side effect be repeated, except after undos: a run goes on from the earliest visit that was undone,
and an operator is asked about each later one that was not (see `repeats.py`).
`side_effects` tells from the journal which ones a run has made.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from ..compiler.handlers import Handlers
from ..runtime.store.journal import Journal
from ..runtime.store.map_state import MapStates
from ..runtime.store.values import Values
from ..schemas.contracts import RunRef, StepInput, TaskOptions
from ..schemas.plan import Plan, Task, ToolSpec
from ..schemas.record import Status
from ..schemas.run_state import ResumePoint, WorkflowState
from ..schemas.stored import (
    ChildConfig,
    JournalEntry,
    LastingVisit,
    LastingVisits,
    RestartPolicy,
    RunConfig,
    Undo,
    visit_key,
)
from ..schemas.summary import RunSummary
from ..schemas.text import clip

# These end a run between two activities, or in one that can simply run again.
_INTERRUPTIONS = ("budget", "step_limit", "setup", "store", "internal")
_MODELS_CALLS = "the model's tool calls"
_MOST_NAMED = 10
_WARNING_CHARS = 1_000

_Attempt = tuple[Task, JournalEntry]


async def pending_undos(values: Values, attempt: StepInput) -> tuple[Undo, ...]:
    """Return the undos that have not run, oldest first, for a run that has stopped in this attempt."""
    entries = [entry for _, entry in await Journal(values).entries(attempt.journal)]
    # An attempt that was cancelled has no entry, but its parallel branches may have finished tasks.
    unrecorded = (await MapStates(values).take(attempt.ledger)).undos() if attempt.ledger else ()
    found = {undo.id: undo for undo in (*(undo for entry in entries for undo in entry.undos), *unrecorded)}
    undone = {entry.undone for entry in entries}
    return tuple(undo for undo in found.values() if undo.id not in undone)


@dataclass(frozen=True)
class Rewind:
    """The earlier attempt that a retry would have to go back to."""

    entry: JournalEntry
    obstacle: str | None = None
    """The calls since then that forbid going back: they would be repeated, or may have undone earlier work."""
    fork_from: str | None = None
    """The task from which a fork would do what a retry cannot."""


@dataclass(frozen=True)
class ResumeRules:
    """Decides from a run's summary and journal whether it can resume, and where."""

    values: Values
    handlers: Handlers

    async def resume_point(self, summary: RunSummary) -> str | None:
        """Store a `ResumePoint` and return its digest, or `None` if resuming would only fail in the same way."""
        if summary.position is None:
            return summary.resume
        state = summary.position.replace(steps=0, waiting=(), refusals=())
        attempt, kind = state.attempt, summary.failure and summary.failure.kind
        undone = {entry.undone for entry in await self._entries(state) if entry.undone} if state.rules.undoes else ()
        # By failing the run itself, the chain has declared that this attempt is void.
        void = kind == "task" and not self.handlers[state.task.handler].succeeds
        if undone and (point := await self._before_undone(state, undone, void=void)):
            return await self.values.save_record(point)
        paused = any(ask.request.kind == "failure" for ask in summary.waiting)
        if not paused and summary.status is Status.CANCELLED:
            # A simulation that the run was waiting for was cancelled with it, and has no result.
            return await self._save(state.replace(attempt=attempt.replace(child=None)))
        # A child that has reached the step limit has failed its parent's attempt.
        in_child = kind == "step_limit" and summary.position.steps < state.rules.max_steps
        if not paused and kind in _INTERRUPTIONS and not in_child:
            return await self._save(state)

        pin = await self.values.load_record(RunConfig, attempt.run.pin)
        retries = {task.id: task.retries for task in (await self.values.load_record(Plan, pin.plan)).tasks}
        # A person may answer differently next time. The policy cannot, because it is pinned.
        was_asked = kind == "blocked" and bool(attempt.approval or attempt.ledger or attempt.child)
        # And an event that did not come may come yet.
        was_asked |= kind == "blocked" and state.task.handler == "wait"
        may_succeed = kind == "task" and self.handlers[state.task.handler].succeeds
        if paused or was_asked or may_succeed or in_child or kind == "outcome_unknown":
            # The number is above the author's own retries, which is how a `map` recognises an operator's retry.
            number = max(attempt.number, retries[attempt.task]) + 1
            return await self._save(state.replace(attempt=attempt.next(attempt.partial).replace(number=number)))

        if (rewind := await self.rewind(summary)) is None or rewind.obstacle:
            return None
        entry, task = rewind.entry, rewind.entry.task or ""
        number = max(entry.attempt, retries[task]) + 1
        # The options and the input are placeholders. The worker fills them in, because the input may need a template.
        again = StepInput(
            run=attempt.run,
            journal=attempt.journal,
            task=task,
            input=attempt.input,
            number=number,
            asks=attempt.asks,
            ledger=entry.ledger,
        )
        return await self._save(state.replace(task=TaskOptions(id=task, handler="noop"), attempt=again), entry.parent)

    async def _before_undone(self, state: WorkflowState, undone: Collection[str], *, void: bool) -> ResumePoint | None:
        """Return the point before the earliest visit that one of these undos was for, if a retry has not gone there."""
        attempt, attempts = state.attempt, await self._attempts(state)
        for index, (task, entry) in enumerate(attempts):
            again = StepInput(
                run=attempt.run, journal=attempt.journal, task=task.id, input=attempt.input, asks=attempt.asks
            )
            if _was_undone(entry, undone):
                repeats = await self._lasting(attempt.run, attempts[index:], undone)
            elif entry.ledger and task.handler == "parallel" and (entry.output or index == len(attempts) - 1):
                ledger, repeats = await self._rewind_branches(entry.ledger, undone, void=void)
                if ledger is None:
                    continue
                again = again.replace(ledger=ledger, number=max(entry.attempt, task.retries) + 1)
                repeats += await self._lasting(attempt.run, attempts[index + 1 :], undone)
            else:
                continue
            named = ", ".join(repeats) or None
            lasting = await self._lasting_visits(attempt.run, attempts[index:], undone, void=void)
            again = again.replace(run=attempt.run.replace(lasting=lasting))
            again = again.replace(warnings=(repeats_warning(task.id, named),) if named else ())
            position = state.replace(task=TaskOptions(id=task.id, handler="noop"), attempt=again)
            return ResumePoint(position=position, rewind=entry.parent, stopped_at=attempt.task, repeats=named)
        return None

    async def _lasting_visits(
        self, run: RunRef, attempts: Sequence[_Attempt], undone: Collection[str], *, void: bool
    ) -> str | None:
        """Store the `LastingVisits` of a run that goes back over these attempts. Those of earlier retries stay."""
        earlier = (await self.values.load_record(LastingVisits, run.lasting)).visits if run.lasting else {}
        visits = {key: visit for key, visit in earlier.items() if visit.undo not in undone}
        before = attempts[0][1].parent if attempts else None
        counts = Counter((await Journal(self.values).state(before)).kept_visits if before else {})
        for task, entry in attempts:
            if entry.skipped:
                continue
            key = visit_key(task.id, counts[task.id])
            counts[task.id] += entry.output is not None
            if entry.ledger and task.handler == "parallel" and not _was_undone(entry, undone):
                branches = {**visits.get(key, LastingVisit()).branches}
                state = await MapStates(self.values).take(entry.ledger)
                for item in state.items.values():
                    if ended := item.position and await self.values.load_record(WorkflowState, item.position):
                        own = await self._lasting_visits(
                            ended.attempt.run, await self._attempts(ended), undone, void=void
                        )
                        branches[state.given.branches[item.index]] = own or ""
                visits[key] = LastingVisit(branches={name: own for name, own in branches.items() if own})
            elif void or _was_undone(entry, undone):
                visits.pop(key, None)
            elif effects := await self._lasting(run, [(task, entry)], undone):
                undo = next((each.id for each in entry.undos), None)
                output = None if entry.error else entry.output
                visits[key] = LastingVisit(effects=effects[0], output=output, eval=entry.eval, undo=undo)
        visits = {key: visit for key, visit in visits.items() if visit.effects or visit.branches}
        return await self.values.save_record(LastingVisits(visits=visits)) if visits else None

    async def lasting_effects(self, state: WorkflowState) -> str | None:
        """Describe those side effects of an ended run that have no undo."""
        attempts = await self._attempts(state)
        undos = {undo.id for _, entry in attempts for undo in entry.undos}
        return ", ".join(await self._lasting(state.attempt.run, attempts, undos)) or None

    async def _lasting(self, run: RunRef, attempts: Sequence[_Attempt], undone: Collection[str]) -> list[str]:
        """Describe the side effects of these attempts that these undos leave in place."""
        own, of_branches = [], []
        for task, entry in attempts:
            # A tool that has answered with an error has had no effect.
            if _was_undone(entry, undone) or (entry.error and task.tool):
                continue
            if task.handler == "wait" and (entry.error or (entry.eval and entry.eval.inline == "expired")):
                continue
            if entry.ledger and task.handler == "parallel":
                of_branches += [
                    item.lasting for item in (await MapStates(self.values).take(entry.ledger)).items.values()
                ]
            else:
                own.append(entry)
        named = await self.side_effects(await self.values.load_record(RunConfig, run.pin), own)
        return list(dict.fromkeys(filter(None, (named, *of_branches))))

    async def _attempts(self, state: WorkflowState) -> list[_Attempt]:
        """Return the attempts that no retry has rewound, and then any that stopped without an entry."""
        attempt = state.attempt
        entries = [entry for _, entry in await Journal(self.values).effective_entries(attempt.journal, inherited=False)]
        ran = [entry for entry in entries if entry.task and not entry.undoing]
        if attempt.usage.tool_calls or (attempt.ledger and not (ran and ran[-1].ledger == attempt.ledger)):
            fields = {"attempt": attempt.number, "ledger": attempt.ledger, "usage": attempt.usage}
            ran.append(JournalEntry(parent=attempt.journal, task=attempt.task, at=attempt.run.started, **fields))
        pin = await self.values.load_record(RunConfig, attempt.run.pin)
        tasks = {task.id: task for task in (await self.values.load_record(Plan, pin.plan)).tasks}
        return [(tasks[entry.task or ""], entry) for entry in ran]

    async def _rewind_branches(
        self, ledger: str, undone: Collection[str], *, void: bool
    ) -> tuple[str | None, list[str]]:
        """Return a ledger in which each branch goes on from its earliest undone visit, and what those will repeat."""
        states, repeats, changed = MapStates(self.values), [], False
        branches = await states.take(ledger)
        for item in list(branches.items.values()):
            ended = item.position and await self.values.load_record(WorkflowState, item.position)
            ended = ended and ended.replace(steps=0, waiting=(), refusals=())
            if ended and (point := await self._before_undone(ended, undone, void=void)):
                resume, changed = await self.values.save_record(point), True
                branches.update(item.replace(state="cancelled", resume=resume, prospect=None, output=None))
                repeats += [point.repeats] if point.repeats else []
        return await states.save(branches, cache=False) if changed else None, repeats

    async def rewind(self, summary: RunSummary) -> Rewind | None:
        """Return the earlier attempt that caused the run's end, if there is one."""
        state, kind = summary.position, summary.failure and summary.failure.kind
        if state is None or kind not in (None, "task", "chain"):
            return None
        attempt, journal = state.attempt, Journal(self.values)
        entries = [entry for _, entry in await journal.effective_entries(attempt.journal, inherited=False)]
        entries = [entry for entry in entries if not entry.undoing]
        last = entries[-1]
        pin = await self.values.load_record(RunConfig, attempt.run.pin)
        plan = await self.values.load_record(Plan, pin.plan)
        # A model's reply that matched no branch may be different next time.
        if kind == "chain" and last.task == attempt.task and last.output and not last.next and state.task.uses_model:
            return Rewind(last, await self.side_effects(pin, self._agent_attempts(plan, entries, -1)), last.task)
        if (index := _cause(entries, routed=not self.handlers[state.task.handler].succeeds)) is None:
            return None
        cause, since = entries[index], entries[index + 1 :]
        obstacle = await self.side_effects(pin, [*self._agent_attempts(plan, entries, index), *since])
        earlier = [entry for entry in entries[:index] if entry.usage.tool_calls and entry.output]
        acting = [entry for entry in earlier if await self.side_effects(pin, [entry])]
        # A tool that undoes something is often idempotent. So every tool counts where there may have been work to
        # undo, which for a child workflow includes its parent's.
        if not obstacle and (acting or (summary.failure and (earlier or summary.parent))):
            obstacle = next((f'a tool in "{entry.task}"' for entry in since if entry.usage.tool_calls), None)
        return Rewind(cause, obstacle, (acting or earlier or [cause])[0].task)

    def _agent_attempts(self, plan: Plan, entries: list[JournalEntry], index: int) -> list[JournalEntry]:
        """Return the attempts of the visit that ends at this entry, if going back would start their calls anew."""
        if not any(task.id == entries[index].task and self.handlers[task.handler].loops for task in plan.tasks):
            return []
        return [entries[index], *takewhile(lambda entry: entry.output is None, reversed(entries[:index]))]

    async def restart_policy(self, summary: RunSummary) -> RestartPolicy | None:
        """Decide about a child that cannot resume. It starts anew only if that repeats no side effect, ask or child."""
        if summary.position is None:
            return None
        entries = await self._entries(summary.position)
        # With its stored calls replayed, a person can still lead it elsewhere. A simulation may have asked one too.
        if any(entry.ask or (entry.child and not entry.ledger) for entry in entries):
            return None
        if any(entry.ledger for entry in entries) or await self.has_side_effects(summary):
            return "none"
        return "anew" if summary.usage.model_calls or summary.usage.tool_calls else "none"

    async def has_side_effects(self, summary: RunSummary) -> bool:
        """Return whether a run that has ended may have made a side effect."""
        if (state := summary.position) is None:
            # It never started, or it was terminated and left no record of how far it came.
            return summary.pin is not None or (summary.failure is not None and summary.failure.kind == "stopped")
        pin = await self.values.load_record(RunConfig, state.attempt.run.pin)
        entries = await self._entries(state)
        if state.attempt.usage.tool_calls > 0 or any(entry.undos for entry in entries):
            return True
        return await self.side_effects(pin, entries) is not None

    async def side_effects(self, pin: RunConfig, entries: Iterable[JournalEntry]) -> str | None:
        """Describe the side effects of these entries, as in `crm.refund in "pay" (2 times)`."""
        tasks = {task.id: task for task in (await self.values.load_record(Plan, pin.plan)).tasks}
        found: Counter[str] = Counter()
        for entry in entries:
            if (task := tasks.get(entry.task or "")) and not (entry.ask or entry.undoing or entry.skipped):
                names = Counter(f'{name} in "{task.id}"' for name in await self._of_attempt(pin, task, entry))
                found = found | names if task.callee else found + names
        named = [name if count == 1 else f"{name} ({count:,} times)" for name, count in found.items()]
        more = [f"{len(named) - _MOST_NAMED:,} more"] if len(named) > _MOST_NAMED else []
        return ", ".join([*named[:_MOST_NAMED], *more]) or None

    async def _of_attempt(self, pin: RunConfig, task: Task, entry: JournalEntry) -> list[str]:
        handler = self.handlers[task.handler]
        if task.callee:
            return await self._of_children(pin, task.callee.workflows, used_tools=entry.usage.tool_calls > 0)
        if handler.side_effect:
            return [handler.side_effect]
        if not entry.usage.tool_calls:
            return []
        if task.steps:
            return [step.tool for step in task.steps if step.tool in pin.step_effects]
        if task.tool is not None:
            return [str(task.tool)] if _calls_side_effect(pin.tools, task) else []
        if entry.output is None or entry.output.type != "chat_history":
            return [_MODELS_CALLS] if _may_have_side_effect(pin.tools, "") else []
        messages = (await self.values.load(entry.output)).data.messages
        # A chat that answered calls has put its own reply after them.
        before = messages[:-1] if handler.uses_model and entry.error is None else messages
        calls = next((message.calls for message in reversed(before) if message.calls), ())
        return [call.function.name for call in calls if _may_have_side_effect(pin.tools, call.function.name)]

    async def _of_children(self, pin: RunConfig, workflows: Sequence[str], *, used_tools: bool) -> list[str]:
        """Name the side effects that the children's plans allow. A map can have too many journals to read them all."""
        shared = await self.values.load_record(ChildConfig, pin.library or "")
        unsafe = {tool.provider for tool in shared.tools if not tool.repeatable}
        unsafe |= {"*"} if unsafe.intersection(shared.own_providers) else set()
        found, reached = [], list(workflows)
        for key in reached:
            plan = await self.values.load_record(Plan, shared.plans[key])
            name = plan.id if plan.branch_of else key
            offered = any(unsafe.intersection(task.scope.selection or ()) for task in plan.tasks)
            for task in plan.tasks:
                handler = self.handlers[task.handler]
                if task.is_undoing:
                    continue
                if task.callee:
                    reached += [each for each in task.callee.workflows if each not in reached]
                elif handler.side_effect:
                    found.append(f'{handler.side_effect} through "{name}"')
                elif used_tools and task.steps:
                    found += [
                        f'{step.tool} through "{name}"' for step in task.steps if step.tool in shared.step_effects
                    ]
                elif used_tools and task.tool and (task.undo or _calls_side_effect(shared.tools, task)):
                    found.append(f'{task.tool} through "{name}"')
                elif used_tools and offered and (handler.activity == "tool_calls" or task.scope.selection):
                    found.append(f'{_MODELS_CALLS} through "{name}"')
        return list(dict.fromkeys(found))

    async def _entries(self, state: WorkflowState) -> list[JournalEntry]:
        return [entry for _, entry in await Journal(self.values).entries(state.attempt.journal)]

    async def _save(self, state: WorkflowState, rewind: str | None = None) -> str:
        return await self.values.save_record(ResumePoint(position=state, rewind=rewind))


def repeats_warning(task: str, repeats: str) -> str:
    text = f'the retry goes on from "{task}", which was undone, and can make these again, which were not: {repeats}'
    return clip(text, _WARNING_CHARS)


def _was_undone(entry: JournalEntry, undone: Collection[str]) -> bool:
    """Return whether the visit's own undo is among these. The others in its entry are those of its branches."""
    return any(undo.task == entry.task and undo.id in undone for undo in entry.undos)


def _cause(entries: list[JournalEntry], *, routed: bool) -> int | None:
    """Return the index of the last map that collected errors or, with `routed`, of the last routed failure."""
    later: set[str | None] = set()
    found = None
    for index in reversed(range(len(entries))):
        if (entry := entries[index]).output is None or entry.skipped:
            continue
        # A visit does not count if a later one to the same task has superseded it.
        wanted = entry.task not in later and (entry.failed_items > 0 or (routed and entry.error is not None))
        # In a series of failures, the later ones came from handling the first.
        if found is not None and not (wanted and entry.error and entries[found].error):
            break
        found = index if wanted else None
        later.add(entry.task)
    return found


def _calls_side_effect(tools: Sequence[ToolSpec], task: Task) -> bool:
    """Return whether this is a `tools` task whose tool is not known to be repeatable."""
    if task.tool is None:
        return False
    return _may_have_side_effect(tools, str(task.tool)) or all(tool.provider != task.tool.provider for tool in tools)


def _may_have_side_effect(tools: Sequence[ToolSpec], name: str) -> bool:
    """Return whether any tool that this name can mean is not repeatable. An empty name means every tool."""
    return any(not tool.repeatable and name in ("", tool.qualified, tool.provider, tool.name) for tool in tools)
