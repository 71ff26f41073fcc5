"""`chainwright test --record`: writes a real run as a chain test.

`Transcript` reads back what models, tools and people answered. `record_test` adds what to expect, and writes the file.
"""

import io
import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.scalarstring import LiteralScalarString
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
from ...compiler.chain.resolve import with_model_vars
from ...compiler.go_json import to_json
from ...compiler.source.document import parse_document
from ...compiler.suites import is_matcher
from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.temporal.client import summary_of
from ...runtime.temporal.converter import payload_data
from ...schemas import limits
from ...schemas.asks import ClosedAsk
from ...schemas.base import Frozen
from ...schemas.budget import Budget, limits_of
from ...schemas.contracts import CALL_MODEL, CALL_TOOL, StepInput, StepResult
from ...schemas.errors import InvalidChainError, RefusedError
from ...schemas.formats.chain_test import TOOL_CHAIN
from ...schemas.plan import END, Plan, ToolName
from ...schemas.record import RunRecord, Status
from ...schemas.stored import JournalEntry, RunConfig
from ...schemas.summary import RunSummary
from ...schemas.values import Value
from ..runs.reader import RunReader
from ..runs.start import open_runs
from .fakes import map_item
from .runner import FOLDER, actual_outcome, task_path

Stored = TypeVar("Stored", bound=Frozen)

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
        if item := map_item(run_id.removeprefix(self._run_id)):
            where |= {"item": int(item) if item.isdigit() else item}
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


async def record_test(project: Project, settings: Settings, run_id: str, file: Path | None) -> Path:
    """Write the run as a test in a new file, and return the path. An existing file is never overwritten."""
    reader, _ = open_runs(project, settings)
    # These services make no call. They load the run's steps as the worker did.
    async with aclosing(Services(project, settings, {})) as services:
        with reader.connection.translate_errors():
            suite = await _build_suite(services, reader, run_id)
    stem = re.sub(r"[^\w.-]+", "-", run_id)[:100].strip("-.") or "run"
    file = file or Path(os.path.relpath(project.root / FOLDER / f"{stem}.yaml"))  # noqa: ASYNC240 - it reads no file
    _write_suite(file, suite)
    return file


async def _build_suite(services: Services, reader: RunReader, run_id: str) -> dict[str, Any]:
    """Return the data of a test file whose one case repeats the run."""
    snapshot, record = await reader.read(run_id)
    summary, values = snapshot.summary, reader.values
    if why := _why_not_recordable(record, summary):
        raise RefusedError(f'"{run_id}" cannot be recorded: {why}')
    entries = [entry for _, entry in await services.journal.entries(summary.journal or "")]
    executions, resumed = await _executions(reader, run_id)
    if resumed or entries[0].inherits:
        raise RefusedError(f'"{run_id}" is a retry or a fork, and a test runs from the start; record a whole run')

    budget = summary.position.rules.budget if summary.position else Budget()
    transcript = Transcript(services, reader, run_id, with_usage=budget.tokens is not None or budget.cost is not None)
    await transcript.read(run_id, executions)
    pin = await values.load_record(RunConfig, summary.pin or "")
    plan = await values.load_record(Plan, pin.plan)
    given = await values.load(entries[0].output) if entries[0].output else Value.of("")

    registry = services.tools
    called = {call["name"] for reply in transcript.replies for call in reply.get("tool_calls", ())}
    own = tuple(f"{name}." for name in registry.providers())
    tools = {name: [] for name in sorted(called & transcript.offered) if name.startswith(own)} | transcript.tools
    guarded = tuple(f"{name}." for name in registry.providers() if registry.guards(name))
    optional = {
        "input_type": given.type != Value.of(given.as_json()).type and given.type,
        "vars": _own_vars(pin, plan),
        "budget": limits_of(budget),
        "replies": transcript.replies,
        "tools": tools,
        "read_only": [name for name in tools if name in transcript.ungated and name.startswith(guarded)],
        "verdicts": transcript.verdicts,
        "events": transcript.events,
    }
    case = {"name": f"as run {run_id}", "input": given.as_json(), **{k: v for k, v in optional.items() if v}}
    return {
        "chain": _chain_reference(services.project, pin, plan),
        "tests": [case | {"expect": _build_expect(record, transcript)}],
    }


def _why_not_recordable(record: RunRecord, summary: RunSummary) -> str | None:
    if summary.simulation:
        return "it is a simulation task, which has nothing to script"
    if record.status not in (Status.COMPLETED, Status.FAILED, Status.BLOCKED):
        return f"it is {record.status}, and a test is made from a run that has completed, failed or been blocked"
    if summary.pin is None or summary.journal is None:
        return "it ended before its first task; run the chain again"
    return None


async def _executions(reader: RunReader, run_id: str) -> tuple[list[str], bool]:
    """Return the ids of the run's executions, oldest first, and whether the first one is a retry of an ended run."""
    client, found = await reader.connection.client(), [(await reader.describe(run_id)).run_id]
    while True:
        events = client.get_workflow_handle(run_id, run_id=found[0]).fetch_history_events(page_size=1)
        started = (await anext(events)).workflow_execution_started_event_attributes
        request = json.loads(payload_data(started.input.payloads[0]))
        if not request.get("position"):
            return found, bool(request.get("resume"))
        found.insert(0, started.continued_execution_run_id)


def _chain_reference(project: Project, pin: RunConfig, plan: Plan) -> str:
    """Return the chain's name in workflows/ if that finds it, or else its path."""
    if pin.source is None:
        return plan.id
    name = Path(pin.source).with_suffix("").as_posix().removeprefix(f"{project.workflows.name}/")
    with suppress(RefusedError):
        if project.definition(name) == project.root / pin.source:
            return name
    return pin.source


def _own_vars(pin: RunConfig, plan: Plan) -> dict[str, str]:
    """Return the run's vars, without those that only name the default model, unless the chain reads them."""
    defaults = with_model_vars({}, f"{pin.vars.get('default_provider')}/{pin.vars.get('default_model')}")
    written = plan.model_dump_json(exclude_defaults=True).replace("-", "_")
    return {name: value for name, value in pin.vars.items() if defaults.get(name) != value or f"var:{name}" in written}


def _build_expect(record: RunRecord, transcript: Transcript) -> dict[str, Any]:
    outcome = actual_outcome(record) | {"tool_calls": transcript.tool_calls}
    result = "output" if outcome["reply"] is None else "reply"
    names = [result] if record.status is Status.COMPLETED else ["status", "error_kind", "error"]
    # A budget error has figures and a retry command that are specific to the real run.
    names = names[:-1] if record.error_kind == "budget" else names
    names += [name for name in ("prints", "tool_calls") if outcome[name]]
    return {"path": task_path(record)} | {name: _expectation_for(outcome[name], transcript.run_ids) for name in names}


def _expectation_for(value: Any, run_ids: Collection[str]) -> Any:
    """Return an expectation that a repeat of the run meets, although its child workflows have other ids."""
    if is_matcher(value):
        return {"equals": value}
    if isinstance(value, dict):
        return {key: _expectation_for(item, run_ids) for key, item in value.items()}
    if isinstance(value, list):
        return [_expectation_for(item, run_ids) for item in value]
    if isinstance(value, str) and len(run_ids) > 1:
        root = re.escape(next(iter(run_ids)))
        if len(pieces := re.split(rf"{root}(?:\.(?:\w+-)?[0-9a-f]{{6,}})+", value)) > 1:
            return {"contains": pieces}
    return value


def _write_suite(file: Path, suite: dict[str, Any]) -> None:
    text = json.dumps(suite, ensure_ascii=False, indent=2) + "\n"
    if file.suffix.lower() not in (".json", ".jsonc"):
        text = _as_yaml(suite) or text
    if len(text.encode()) > limits.DEFINITION_BYTES:
        most = limits.DEFINITION_BYTES // limits.MIB
        raise RefusedError(f"the test would be above the {most} MiB that a file may take; record a smaller run")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except FileExistsError:
        raise RefusedError(f"{file} is there already; remove it, or name a new file after --record ID") from None
    except OSError as error:
        raise RefusedError(f"cannot write {file}: {error.strerror}") from None


def _as_yaml(suite: dict[str, Any]) -> str | None:
    """Return the test as YAML, or `None` if that would not read back as the same data."""
    yaml, stream = YAML(), io.StringIO()
    yaml.width = 1_000_000
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(_styled(suite), stream)
    with suppress(InvalidChainError):
        if json.dumps(parse_document(stream.getvalue(), "test.yaml").data) == json.dumps(suite):
            return stream.getvalue()
    return None


def _styled(value: Any) -> Any:
    """Mark lists of names for flow style, and multi-line text for block style."""
    if isinstance(value, dict):
        return {key: _styled(item) for key, item in value.items()}
    if isinstance(value, list):
        items = CommentedSeq(map(_styled, value))
        if all(isinstance(item, str) and re.fullmatch(r"[\w.-]+", item) for item in value):
            items.fa.set_flow_style()
        return items
    is_block = isinstance(value, str) and "\n" in value.strip() and value.replace("\n", "").isprintable()
    return LiteralScalarString(value) if is_block and not value[0].isspace() else value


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
