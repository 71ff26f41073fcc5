"""Reads back what models, tools and people answered in a real run, as the entries of a chain test."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from pydantic import ValidationError
from temporalio.api.history.v1 import HistoryEvent

from ...activities.calls.model import ModelCallResult, question_id
from ...activities.calls.side_effects import CallId, ToolCallResult
from ...activities.calls.simulation import SIMULATION_PROVIDER
from ...activities.calls.tool import conflict_claim, request_digest
from ...activities.context import StepContext
from ...activities.handlers import tool_chain
from ...activities.handlers.execute_tool_calls import open_calls
from ...activities.handlers.wait import NOT_IN_TIME
from ...activities.loaded_run import RefusedCallError
from ...activities.services import Services
from ...compiler.go_json import to_json
from ...runtime.temporal.client import summary_of
from ...runtime.temporal.converter import payload_data
from ...schemas.asks import ClosedAsk
from ...schemas.base import Frozen
from ...schemas.contracts import CALL_MODEL, CALL_TOOL, StepInput, StepResult
from ...schemas.formats.chain_test import TOOL_CHAIN
from ...schemas.plan import END, Plan, ToolName
from ...schemas.stored import JournalEntry, RunConfig
from ...schemas.values import Value
from ..runs.reader import RunReader
from .fakes import branch_name, is_branch, map_item

Stored = TypeVar("Stored", bound=Frozen)

_INDEX = re.compile(r"0|[1-9][0-9]*")
_EDITED = re.compile(r"An approver changed the arguments to [^\n]*\. The result:\n")
_TIMED_OUT = re.compile(r"its timeout of \S+ s ran out|no result within \S+ s; give the task a timeout.*")


class Transcript:
    """The replies, tool results, verdicts and events that a real run and its child workflows got, as script entries.

    The workflow history says which calls were scheduled, and the store has each result under the name of its claim.
    """

    def __init__(self, services: Services, reader: RunReader, run_id: str, *, with_usage: bool) -> None:
        self.run_ids: dict[str, None] = {}
        self.replies: list[dict[str, Any]] = []
        self.tools: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self.events: list[dict[str, Any]] = []
        self.offered: set[str] = set()
        """The tools that the runs listed as they started."""
        self.ungated: set[str] = set()
        """Those of them that need no approval if there is no policy."""
        self._services, self._values, self._reader = services, services.values, reader
        self._run_id = run_id
        self._with_usage = with_usage
        self._branches: dict[str, str] = {}
        self._calls: dict[tuple[str, str], dict[str, Any]] = {}
        self._verdicts: list[tuple[datetime, dict[str, Any]]] = []
        self._seen_claims: set[tuple[str, str]] = set()

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return list(self._calls.values())

    @property
    def verdicts(self) -> list[dict[str, Any]]:
        return [verdict for _, verdict in sorted(self._verdicts, key=lambda each: each[0])]

    async def read(self, run_id: str, executions: list[str]) -> None:
        """Add the entries of these executions of a run, and of the child workflows that they started."""
        summary = summary_of(await self._reader.describe(run_id))
        where = {"chain": summary.chain} if run_id != self._run_id else {}
        if summary.pin and run_id != self._run_id and is_branch(run_id):
            self._branches[run_id] = await branch_name(self._values, summary.pin)
        if item := map_item(run_id, self._branches, len(self._run_id)):
            where |= {"item": int(item) if _INDEX.fullmatch(item) else item}
        if summary.simulation:
            where.pop("chain", None)
        # A child that used up its share of a budget is started again with the same id.
        if run_id not in self.run_ids and summary.journal:
            entries = [entry for _, entry in await self._services.journal.entries(summary.journal)]
            if summary.pin and not summary.simulation:
                await self._add_events(summary.pin, entries, where)
            for entry in entries:
                if entry.ask and (verdict := await self._verdict(entry.ask)):
                    self._verdicts.append((entry.at, {"task": entry.ask.ask.request.task, **where, **verdict}))
        self.run_ids[run_id] = None
        async for event in self._events(run_id, executions):
            if step := _call_in(event):
                ctx = await StepContext.load(self._services, step)
                self.offered |= {tool.qualified for tool in ctx.pin.tools}
                self.ungated |= {tool.qualified for tool in ctx.pin.tools if not tool.gated}
                is_model = event.activity_task_scheduled_event_attributes.activity_type.name == CALL_MODEL
                add = self._add_replies if is_model else self._add_tool_call
                await add(ctx, {"task": step.task, **where})
            elif (child := event.child_workflow_execution_started_event_attributes.workflow_execution).workflow_id:
                await self.read(child.workflow_id, [child.run_id])

    async def _add_events(self, pin: str, entries: list[JournalEntry], where: dict[str, Any]) -> None:
        """Add what each wait ended with. An event that it refused changed nothing, and is left out."""
        plan = await self._values.load_record(Plan, (await self._values.load_record(RunConfig, pin)).plan)
        waits = {task.id: task for task in plan.tasks if task.handler == "wait"}
        for entry in entries:
            if (task := waits.get(entry.task or "")) is None or entry.skipped:
                continue
            was_routed = entry.eval and entry.eval.inline == "expired" and task.on_expired == (entry.next or END)
            if was_routed or (entry.error or "").endswith(NOT_IN_TIME):
                self.events.append({"task": task.id, **where, "expire": True})
            elif entry.output and entry.error is None:
                self.events.append({"task": task.id, **where, "value": (await self._values.load(entry.output)).data})

    async def _events(self, run_id: str, executions: list[str]) -> AsyncIterator[HistoryEvent]:
        """Yield the events of these executions, and for a child workflow also of those that continue them."""
        client, is_child = await self._reader.connection.client(), run_id != self._run_id
        for execution in executions:
            async for event in client.get_workflow_handle(run_id, run_id=execution).fetch_history_events():
                if is_child and (
                    later := event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
                ):
                    executions.append(later)
                yield event

    async def _new_result(self, ctx: StepContext, name: str, kind: type[Stored]) -> Stored | None:
        """Return a call's stored result, but only once: a call that lost its worker is scheduled again."""
        if (ctx.run.key, name) in self._seen_claims:
            return None
        async with self._values.store.claim(ctx.run.key, name) as claim:
            if (stored := await claim.result()) is None:
                return None
        self._seen_claims.add((ctx.run.key, name))
        return kind.model_validate_json(stored)

    async def _add_replies(self, ctx: StepContext, where: dict[str, Any]) -> None:
        question = question_id(ctx, ctx.step.number)
        for number in itertools.count():
            if (ctx.run.key, name := f"{question}-{number}") in self._seen_claims:
                continue
            if (result := await self._new_result(ctx, name, ModelCallResult)) is None:
                return
            reply = where | await self._reply(result)
            if self._with_usage and (result.message or result.usage.tokens):
                reply["usage"] = result.usage.model_dump(include={"input_tokens", "output_tokens", "cost"})
            self.replies.append(reply)

    async def _reply(self, result: ModelCallResult) -> dict[str, Any]:
        if result.message is None:
            # Neither status falls back to the next candidate model, since the stored text covers all that were tried.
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

    async def _add_tool_call(self, ctx: StepContext, where: dict[str, Any]) -> None:
        if (call := await _tool_call_of(ctx)) is None:
            return
        result = await self._new_result(ctx, call.claim, ToolCallResult)
        if result and result.request != call.digest:
            result = await self._new_result(ctx, conflict_claim(call.claim, call.digest), ToolCallResult)
        if result is not None:
            entry = await self._result(call.tool, result)
            if ctx.task.wrap and "result" in entry:
                entry["result"] = entry["result"][ctx.task.wrap.key]
            self.tools[str(call.tool)].append(where | entry)
            self._calls[ctx.run.key, call.claim] = {"tool": str(call.tool)}
        # A gated call is scheduled again after each ask, and the last step has the arguments that it ran with.
        if (expected := self._calls.get((ctx.run.key, call.claim))) is None:
            return
        if edit := ctx.step.approval and ctx.step.approval.value:
            expected["input"] = (await self._values.load(edit)).as_json()
        elif call.input.type != "chat_history":
            # A conversation has other ids and times in each run, so it is not compared.
            expected["input"] = call.input.as_json()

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
        """Return the entry that answers an ask as it was answered, or `None` if the test will not open that ask."""
        request = closed.ask.request
        # No worker dies in a test, and the call's result is scripted however it came about. Only a timeout that was
        # declared a failure happens again in the test, and so opens its ask again.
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


@dataclass(frozen=True)
class _StepCall:
    """The tool call that a step makes, and the claim under which its result is stored."""

    tool: ToolName
    input: Value
    digest: str
    claim: str


async def _tool_call_of(ctx: StepContext) -> _StepCall | None:
    """Return a step's call, unless the engine refuses it or runs it as a simulation. Neither needs an entry."""
    if ctx.task.handler == "tool_chain":
        digest, given = tool_chain.input_digest(ctx), await ctx.values.load(tool_chain.steps_input(ctx))
        claim = CallId.of(ctx, None, repeatable=True).claim(digest)
        return _StepCall(ToolName(provider=TOOL_CHAIN), given, digest, claim)
    given, position = await ctx.input(), None
    if ctx.task.handler == "tools" and ctx.task.tool:
        tool = ctx.loaded.tools.with_name(ctx.task.tool, ctx.task.scope.args)
        fingerprint = ctx.step.input.encode().decode()
    else:
        position, call = open_calls(ctx, given.data)[0]
        fingerprint = call.function.arguments
        given = Value("json", _parsed(fingerprint.strip() or "{}"))
        try:
            tool = ctx.loaded.tools.resolve_call(call.function.name, ctx.task.scope)
        except RefusedCallError:
            return None
    if ctx.pin.simulates and tool.provider == SIMULATION_PROVIDER:
        return None
    repeatable, digest = ctx.loaded.tools.repeatable(tool), request_digest(tool, fingerprint)
    claim = CallId.of(ctx, position, repeatable=repeatable).claim(digest if repeatable else None)
    return _StepCall(tool, given, digest, claim)


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=str)
    return text


def _call_in(event: HistoryEvent) -> StepInput | None:
    """Return the input of the model call or tool call that this event records, if it records one."""
    scheduled, marker = event.activity_task_scheduled_event_attributes, event.marker_recorded_event_attributes
    if scheduled.activity_type.name in (CALL_MODEL, CALL_TOOL):
        return StepInput.model_validate_json(payload_data(scheduled.input.payloads[0]))
    # A local activity has only its result in the history, or for a failed attempt the details of its failure.
    for payload in marker.details.get("result", marker.failure.application_failure_info.details).payloads:
        with suppress(ValidationError):
            return StepResult.model_validate_json(payload_data(payload)).step
    return None
