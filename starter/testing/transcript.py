"""What a real run and its callees were told by models, tools and people, as the entries of a script.

The history says which calls were scheduled, and the store has the result of each under the name of its claim.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

from temporalio.api.history.v1 import HistoryEvent

from ...activities.calls.model import ModelCallResult
from ...activities.calls.side_effects import ToolCallResult
from ...activities.calls.simulation import SIMULATION_PROVIDER
from ...activities.loaded_run import LoadedRun, RefusedCallError
from ...activities.once import stable_id
from ...compiler import macros
from ...compiler.chain.resolve import macro_scope
from ...compiler.go_json import to_json
from ...runtime.store.journal import Journal, RunState
from ...runtime.temporal.client import summary_of
from ...runtime.temporal.converter import payload_data
from ...schemas.asks import ClosedAsk
from ...schemas.base import Frozen
from ...schemas.contracts import CALL_MODEL, CALL_TOOL, StepInput
from ...schemas.formats.chain_test import TOOL_CHAIN
from ...schemas.plan import Plan, ToolName
from ...schemas.stored import RunConfig
from ..runs.reader import RunReader
from .script import item_of

Stored = TypeVar("Stored", bound=Frozen)

_EDITED = re.compile(r"An approver changed the arguments to [^\n]*\. The result:\n")
_TIMED_OUT = re.compile(r"its timeout of \S+ s ran out|no result within \S+ s; give the task a timeout.*")


class Transcript:
    def __init__(self, lookout: RunReader, run_id: str, *, with_usage: bool) -> None:
        self.runs: dict[str, None] = {}
        self.replies: list[dict[str, Any]] = []
        self.tools: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self.ungated: set[str] = set()
        """The tools on offer that need no approval where there is no policy."""
        self.offered: set[str] = set()
        self._calls: dict[tuple[str, str], dict[str, Any]] = {}
        self._verdicts: list[tuple[datetime, dict[str, Any]]] = []
        self._lookout, self._values, self._run_id = lookout, lookout.values, run_id
        self._journal = Journal(lookout.values)
        self._with_usage = with_usage
        self._pins: dict[str, LoadedRun] = {}
        self._read: set[tuple[str, str]] = set()

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return list(self._calls.values())

    @property
    def verdicts(self) -> list[dict[str, Any]]:
        return [verdict for _, verdict in sorted(self._verdicts, key=lambda each: each[0])]

    async def read(self, run_id: str, executions: list[str]) -> None:
        summary = summary_of(await self._lookout.describe(run_id))
        where = {"chain": summary.chain} if run_id != self._run_id else {}
        if item := item_of(run_id.removeprefix(self._run_id)):
            where |= {"item": int(item) if item.isdigit() else item}
        if summary.simulation:
            where.pop("chain", None)
        # A callee that ran out of its share of a budget is started again under its id.
        if run_id not in self.runs and summary.journal:
            for _, entry in await self._journal.entries(summary.journal):
                if entry.ask and (verdict := await self._verdict(entry.ask)):
                    self._verdicts.append((entry.at, {"task": entry.ask.ask.request.task, **where, **verdict}))
        self.runs[run_id] = None
        async for event in self._events(run_id, executions):
            scheduled = event.activity_task_scheduled_event_attributes
            if scheduled.activity_type.name in (CALL_MODEL, CALL_TOOL):
                attempt = StepInput.model_validate_json(payload_data(scheduled.input.payloads[0]))
                note = self._note_replies if scheduled.activity_type.name == CALL_MODEL else self._note_tool_call
                state = await self._journal.state(attempt.journal)
                await note(attempt, await self.pinned(attempt.run.pin), state, {"task": attempt.task, **where})
            elif (child := event.child_workflow_execution_started_event_attributes.workflow_execution).workflow_id:
                await self.read(child.workflow_id, [child.run_id])

    async def pinned(self, digest: str) -> LoadedRun:
        if digest not in self._pins:
            pin = await self._values.load_record(RunConfig, digest)
            self._pins[digest] = LoadedRun(pin, await self._values.load_record(Plan, pin.plan))
            self.offered |= {tool.qualified for tool in pin.tools}
            self.ungated |= {tool.qualified for tool in pin.tools if not tool.gated}
        return self._pins[digest]

    async def _events(self, run_id: str, executions: list[str]) -> AsyncIterator[HistoryEvent]:
        client, follows = await self._lookout.connection.client(), run_id != self._run_id
        for execution in executions:
            async for event in client.get_workflow_handle(run_id, run_id=execution).fetch_history_events():
                if follows and (
                    later := event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
                ):
                    executions.append(later)
                yield event

    async def _stored(self, attempt: StepInput, name: str, kind: type[Stored]) -> Stored | None:
        """None if there is none, or it has been read before: a call that lost its worker is scheduled again."""
        if (attempt.run.key, name) in self._read:
            return None
        async with self._values.store.claim(attempt.run.key, name) as claim:
            if (stored := await claim.result()) is None:
                return None
        self._read.add((attempt.run.key, name))
        return kind.model_validate_json(stored)

    async def _note_replies(
        self, attempt: StepInput, pinned: LoadedRun, state: RunState, where: dict[str, Any]
    ) -> None:
        task = pinned.tasks[attempt.task]
        scope = macro_scope(pinned.plan, pinned.pin, task, attempt.run.started, state.counters)
        instruction = macros.expand(task.instruction or "", scope, "instruction")
        place = (attempt.task, state.visits.get(attempt.task, 0), attempt.number)
        question = stable_id(*place, attempt.run.pin, attempt.value.encode().decode(), instruction)
        for number in itertools.count():
            if (attempt.run.key, name := f"{question}-{number}") in self._read:
                continue
            if (result := await self._stored(attempt, name, ModelCallResult)) is None:
                return
            reply = where | await self._reply(result)
            if self._with_usage and (result.message or result.usage.tokens):
                reply["usage"] = result.usage.model_dump(include={"input_tokens", "output_tokens", "cost"})
            self.replies.append(reply)

    async def _reply(self, result: ModelCallResult) -> dict[str, Any]:
        if result.message is None:
            # Neither status goes on to the next candidate, and the text is that of all which were asked.
            error = {"status": 400 if result.backoff is None else 500, "message": result.error}
            return {"timeout": True} if _TIMED_OUT.fullmatch(result.error or "") else {"error": error}
        (message,) = await self._values.conversations.load_messages([result.message])
        reply: dict[str, Any] = {"content": message.content} if message.content or not message.calls else {}
        if message.calls:
            reply["tool_calls"] = [
                {"name": call.function.name, "arguments": call.function.arguments} for call in message.calls
            ]
        if result.finish_reason not in ("", "stop", "tool_calls"):
            reply["finish_reason"] = result.finish_reason
        return reply

    async def _note_tool_call(
        self, attempt: StepInput, pinned: LoadedRun, state: RunState, where: dict[str, Any]
    ) -> None:
        task, run = pinned.tasks[attempt.task], attempt.run
        place, position = (attempt.task, state.visits.get(attempt.task, 0)), None
        handle = (task.wrap and task.wrap.variable and state.variable(task.wrap.variable)) or attempt.value
        value = await self._values.load(handle)
        fingerprint, given = handle.encode().decode(), value.as_json()
        if task.handler == "tool_chain":
            tool, repeatable, request = ToolName(provider=TOOL_CHAIN), True, stable_id(fingerprint)[:16]
        else:
            if task.handler == "tools" and task.tool:
                tool = pinned.tools.with_name(task.tool, task.scope.args)
            else:
                position, call = value.data.open_calls()[0]
                fingerprint, given = call.function.arguments, _parsed(call.function.arguments.strip() or "{}")
                try:
                    tool = pinned.tools.resolve_call(call.function.name, task.scope)
                except RefusedCallError:
                    return
            repeatable, request = pinned.tools.repeatable(tool), stable_id(str(tool), fingerprint)[:16]
        if pinned.pin.simulates and tool.provider == SIMULATION_PROVIDER:
            return
        name = stable_id(
            stable_id(run.lineage or run.key, *place, position), attempt.number, request if repeatable else None
        )
        result = await self._stored(attempt, name, ToolCallResult)
        if result and result.request != request:
            result = await self._stored(attempt, stable_id(name, request), ToolCallResult)
        if result is not None:
            entry = await self._result(tool, result)
            if task.wrap and "result" in entry:
                entry["result"] = entry["result"][task.wrap.key]
            self.tools[str(tool)].append(where | entry)
            self._calls[run.key, name] = {"tool": str(tool)}
        # A gated call is scheduled once more after each ask, and the last time has the arguments that it ran with.
        if (made := self._calls.get((run.key, name))) is None:
            return
        if edit := attempt.approval and attempt.approval.value:
            made["input"] = (await self._values.load(edit)).as_json()
        elif position is not None or value.type != "chat_history":
            # A conversation has ids and times of its own in each run.
            made["input"] = given

    async def _result(self, tool: ToolName, result: ToolCallResult) -> dict[str, Any]:
        if result.value is not None:
            return {"result": (await self._values.load(result.value)).as_json()}
        if result.message is None:
            return {"timeout": True} if result.timed_out else {"error": result.error}
        (message,) = await self._values.conversations.load_messages([result.message])
        text = message.content[edited.end() :] if (edited := _EDITED.match(message.content)) else message.content
        if (error := text.removeprefix(f"The tool {tool} failed: ")) != text:
            return {"error": error}
        data = _parsed(text)
        return {"result": data if isinstance(data, dict | list) and to_json(data) == text else text}

    async def _verdict(self, closed: ClosedAsk) -> dict[str, Any] | None:
        request = closed.ask.request
        # No worker dies in a test, and the call's result is on record whichever way it came about.
        # Only a timeout that was declared a failure is played again, and so is asked about again.
        is_replayed = closed.outcome == "failed" and request.cause is not None and request.cause.timed_out
        if (request.kind in ("unknown_outcome", "lost_worker") and not is_replayed) or closed.outcome == "cancelled":
            return None
        votes = closed.ask.votes[len(request.votes) :]
        if closed.outcome == "expired" or not votes:
            return {"action": "expire"}
        last = votes[-1]
        verdict: dict[str, Any] = {"action": last.action}
        if last.value is not None:
            verdict["value"] = (await self._values.load(last.value)).as_json()
        # Approvals before a rejection or an edit changed nothing.
        if by := [vote.by for vote in (votes if last.action == "approve" and not last.value else [last]) if vote.by]:
            verdict["by"] = by
        return verdict | ({"reason": last.reason} if last.reason else {})


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=str)
    return text
