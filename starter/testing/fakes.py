"""A test case's script, and the fake models and tools that answer from it. They load no tools file or server."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from ...activities.errors import FatalError
from ...activities.models.client import ModelClient
from ...activities.models.errors import response_error
from ...activities.models.types import ModelReply, ModelRequest, UsageDetails
from ...activities.tools.current_call import NO_RUN, RunInfo
from ...activities.tools.errors import ToolError
from ...activities.tools.kerf.runner import ToolChainProcess, ToolChains
from ...activities.tools.provider import ToolListing, ToolSession
from ...activities.tools.python import kerf_builtins
from ...activities.tools.registry import ToolRegistry
from ...compiler.durations import parse_duration
from ...compiler.findings import format_path, quoted
from ...compiler.source.positions import DataPath
from ...compiler.suites import Difference, entries_of, format_value
from ...runtime.project import Project
from ...runtime.store.values import Values
from ...schemas.budget import Usage
from ...schemas.files import Media
from ...schemas.formats.chain_test import TOOL_CHAIN, Case, DelayedEntry, ScriptedReply, ScriptedResult, ScriptEntry
from ...schemas.formats.policy import Policy
from ...schemas.plan import ACTIVITIES_PROVIDER, Plan, ToolSpec, ToolStep
from ...schemas.record import ErrorKind
from ...schemas.stored import RunConfig
from ...schemas.values import Conversation, FunctionCall, Message, ToolCall, Value

E = TypeVar("E", bound=ScriptEntry)

NO_ENTRY = "the test's script has no answer"
_UNAVAILABLE = "the test has it fail to start"
_ITEM = re.compile(r"\.(\w+)-[0-9a-f]+(?=\.|$)")


class Script:
    """Hands out a test case's entries, and logs the calls that the run makes."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.chains: dict[str, str] = {}
        """The chain's id for the run and for each of its children, by run id, in the order in which they started."""
        self.branches: dict[str, str] = {}
        """The name of each parallel branch, by its run id."""
        self.requests: list[dict[str, Any]] = []
        self.tool_calls: list[dict[str, Any]] = []
        self.asks: list[dict[str, Any]] = []
        self.waits: list[dict[str, Any]] = []
        self.error: Difference | None = None
        """Why the test was stopped before its run ended."""
        self.stopped = asyncio.Event()
        self.unscripted: dict[str, Difference] = {}
        """The call that had no entry, by the id of its run, in parallel branches. Another's failure excuses that."""
        self._left = {path: entry.times for path, entry in entries_of(case)}

    @property
    def unused(self) -> list[Difference]:
        """A difference for each entry that was not used up."""
        return [
            (path, "was not used" if left == entry.times else f"was used {entry.times - left} of {entry.times} times")
            for path, entry in entries_of(self.case)
            if (left := self._left[path])
        ]

    def stop(self, path: DataPath, why: str) -> None:
        """End the test. Only failing the call would let the chain's `on_failure` hide the problem."""
        self.error = self.error or (path, why)
        self.stopped.set()

    def next_entry(
        self, path: DataPath, entries: Sequence[E], context: "ScriptContext", what: str, text: str
    ) -> tuple[DataPath, E] | None:
        """Use up and return the first entry that matches the call, with its path. If there is none, stop the test."""
        hint = ""
        for index, entry in enumerate(entries):
            if self._left[entry_path := (*path, index)]:
                if (restriction := _unmet_restriction(entry, context, text)) is None:
                    self._left[entry_path] -= 1
                    return entry_path, entry
                hint = hint or f"; {format_path(entry_path)} is for {restriction}"
        why = f"no entry is left for {what} {context.location}{hint}. It was about {format_value(text[-200:])}"
        if branches := [part.end() for part in _ITEM.finditer(context.run_id) if not part[1].isdigit()]:
            # The branch ends here, with the workflows that it has called, as if the call had not been made.
            callers = [run for run in self.chains if len(run) >= branches[-1] and context.run_id.startswith(run)]
            self.unscripted = dict.fromkeys(callers, (path, why)) | self.unscripted
            {"replies": self.requests, "tools": self.tool_calls, "verdicts": self.asks}.get(
                str(path[0]), self.waits
            ).pop()
        else:
            self.stop(path, why)
        return None


@dataclass
class ScriptContext:
    """The test, run and task that the current activity works for."""

    script: Script
    run_id: str
    chain: str = ""
    task: str = ""
    model: str = ""
    event: str = ""
    key: str = ""
    input_type: str = ""
    shared_error: ScriptedReply | None = None
    """An error entry that also answers the remaining candidate models of this activity's request."""

    @property
    def item(self) -> str:
        return map_item(self.run_id, self.script.branches)

    @property
    def no_entry_kind(self) -> ErrorKind:
        """How a call without an entry ends the run. One that a branch has called runs its undos, as after a cancel."""
        return "chain" if self.run_id in self.script.unscripted and not is_branch(self.run_id) else "stopped"

    @property
    def location(self) -> str:
        """The task, child workflow and item, as words for a message."""
        child = f" of {quoted(self.chain)}" if "." in self.run_id else ""
        return f"in task {quoted(self.task)}{child}" + (f", item {self.item}" if self.item else "")


CONTEXT: ContextVar[ScriptContext] = ContextVar("script_context")


def map_item(run_id: str, branches: Mapping[str, str] | None = None, start: int = 0) -> str:
    """Return a child workflow's index in each `map` above it and its name in each `parallel`, such as "2/known".

    An id has only the letters and digits of a name, so `branches` gives the names by run id.
    """
    return "/".join((branches or {}).get(run_id[: part.end()]) or part[1] for part in _ITEM.finditer(run_id, start))


async def branch_name(values: Values, pin: str) -> str:
    """Return the name of the branch whose run has this pin. Of a name with a slash, that is the last part."""
    plan = await values.load_record(Plan, (await values.load_record(RunConfig, pin)).plan)
    return plan.id.rpartition("/")[2]


def is_branch(run_id: str) -> bool:
    found = _ITEM.fullmatch(run_id, run_id.rfind("."))
    return found is not None and not found[1].isdigit()


def as_text(data: Any) -> str:
    """Return text as it is, and other data as JSON."""
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _unmet_restriction(entry: ScriptEntry, context: ScriptContext, text: str) -> str | None:
    """Return the kind of call that the entry is restricted to, unless this call is one."""
    wanted = {"task": entry.task, "chain": entry.chain, "item": "" if entry.item is None else str(entry.item)}
    for name, value in (wanted | {name: str(getattr(entry, name, "")) for name in ("model", "event", "key")}).items():
        # An item's entry is also for the branches in that item.
        is_own = name == "item" and value == "/".join(filter(str.isdigit, _ITEM.findall(context.run_id)))
        if value and value != getattr(context, name) and not is_own:
            return f"the {name} {quoted(value)}"
    return None if entry.when in text else f"one that contains {quoted(entry.when)}"


class ScriptedModels(ModelClient):
    """A model client for which every provider exists and needs no key. It sends no request."""

    def problem(self, provider: str) -> str | None:
        return None

    def variables(self, provider: str) -> tuple[str, ...]:
        return ()

    async def accepted_media(self, provider: str, model: str) -> tuple[Media, ...]:
        return ("images", "pdf")

    def cost(self, provider: str, model: str, input_tokens: int, output_tokens: int) -> float | None:
        # A chain is tested under its cost limit even if the model has no price.
        return super().cost(provider, model, input_tokens, output_tokens) or 0

    @asynccontextmanager
    async def rate_limited(self, provider: str) -> AsyncGenerator[None]:
        yield

    async def complete(
        self,
        provider: str,
        request: ModelRequest,
        on_text: Callable[[str], None] | None = None,
        usage: UsageDetails | None = None,
    ) -> ModelReply:
        context = CONTEXT.get()
        if (entry := context.shared_error) is None:
            context.model, script = request.model, context.script
            script.requests.append(seen := {"task": context.task, **request_view(provider, request)})
            if not (
                taken := script.next_entry(("replies",), script.case.replies, context, "a model request", seen["text"])
            ):
                raise FatalError(context.task, NO_ENTRY, context.no_entry_kind)
            entry = taken[1]
            if usage and (entry.error or entry.timeout):
                usage.count(entry.usage.input_tokens, entry.usage.output_tokens)
                usage.cost = entry.usage.cost
        if entry.error and not entry.model:
            context.shared_error = entry
        return await self.deliver(entry, provider, request)

    async def deliver(self, entry: ScriptedReply, provider: str, request: ModelRequest) -> ModelReply:
        """Return the entry's reply, or raise its error. The conformance tests override this to use real HTTP."""
        await _delay(entry)
        if entry.error:
            error = response_error(entry.error.status, {}, b"")
            raise error.with_message(entry.error.message or f"{provider}/{request.model}: {error}")
        calls = tuple(
            ToolCall(
                function=FunctionCall(
                    name=call.name, arguments="{}" if call.arguments is None else as_text(call.arguments)
                )
            )
            for call in entry.tool_calls
        )
        return ModelReply(
            content="" if entry.content is None else as_text(entry.content),
            thinking=entry.thinking,
            calls=calls,
            finish_reason=entry.finish_reason or ("tool_calls" if calls else "stop"),
            model=request.model,
            usage=self._usage(entry, provider, request),
        )

    def _usage(self, entry: ScriptedReply, provider: str, request: ModelRequest) -> Usage:
        sent, written, cost = entry.usage.input_tokens, entry.usage.output_tokens, entry.usage.cost
        if cost is None:
            cost = self.cost(provider, request.model, sent, written) if sent or written else 0
        return Usage(model_calls=1, input_tokens=sent, output_tokens=written, cost=cost or 0)


async def _delay(entry: DelayedEntry) -> None:
    """Apply an entry's `sleep` and `timeout`."""
    if entry.sleep:
        # A worker finishes its calls before it stops, so a sleep that outlasted its test would delay Ctrl-C.
        with suppress(TimeoutError):
            await asyncio.wait_for(CONTEXT.get().script.stopped.wait(), parse_duration(entry.sleep) / 1e9)
    if entry.timeout:
        # The call's real deadline raises the same error.
        raise TimeoutError


def request_view(provider: str, request: ModelRequest) -> dict[str, Any]:
    """Return a model request in the form that `expect.requests` is compared with."""
    return {
        "model": request.model,
        "provider": provider,
        "temperature": request.temperature,
        "max_tokens": request.max_tokens,
        "think": request.think,
        "tools": sorted(tool.qualified for tool in request.tools),
        "messages": [_message_view(message) for message in request.messages],
        "text": "\n".join(message.content for message in request.messages),
    }


def conversation_view(data: Any) -> dict[str, Any]:
    """Return a conversation without what differs from run to run, such as ids and times."""
    return {"messages": [_message_view(message) for message in Conversation.model_validate(data).messages]}


def _message_view(message: Message) -> dict[str, Any]:
    calls = [{"name": call.function.name, "arguments": call.function.arguments} for call in message.calls]
    return {"role": message.role, "content": message.content, **({"tool_calls": calls} if calls else {})}


class ScriptedTools(ToolRegistry):
    """A registry of the test's tools. `real` supplies the project's provider names and the built-in tools' specs."""

    def __init__(self, project: Project, real: ToolRegistry) -> None:
        super().__init__(project, environ={})
        self._real = real

    def providers(self) -> list[str]:
        case = CONTEXT.get().script.case
        scripted = {self._provider_of(name) for name in case.tools if name != TOOL_CHAIN} | {*case.unavailable}
        return sorted((scripted - {*self.built_in()}) | {*self._real.providers()})

    def built_in(self) -> list[str]:
        return self._real.built_in()

    def guards(self, provider: str) -> bool:
        return self._real.guards(provider)

    async def list(self, providers: Iterable[str]) -> ToolListing:
        case, wanted = CONTEXT.get().script.case, set(providers)
        unavailable = dict.fromkeys(sorted(wanted & {*case.unavailable}), _UNAVAILABLE)
        wanted -= unavailable.keys()
        built_in = wanted & {*self.built_in()}
        tools = [
            ToolSpec(
                provider=provider,
                name=name.removeprefix(f"{provider}."),
                repeatable=name in case.read_only,
                gated=self.guards(provider) and name not in case.read_only,
            )
            for name in sorted(case.tools)
            if name != TOOL_CHAIN and (provider := self._provider_of(name)) in wanted - built_in
        ]
        return ToolListing((*tools, *((await self._real.list(built_in)).tools if built_in else ())), unavailable)

    async def why_missing(self, provider: str, tool: str) -> str | None:
        # A test lists only the tools that it scripts, so any other tool of a known provider may exist.
        if provider in CONTEXT.get().script.case.unavailable:
            return f'the tool provider "{provider}" is unavailable: {_UNAVAILABLE}'
        if provider not in (*self.providers(), *self.built_in(), ACTIVITIES_PROVIDER):
            return f'no tool provider "{provider}" is in tools/, mcp.json or the settings'
        return None

    @asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[ToolSession]:
        if why := await self.why_missing(provider, ""):
            raise ToolError(why)
        yield _ScriptedSession(self, provider)

    async def deliver(self, entry: ScriptedResult, call: Mapping[str, Any]) -> Value:
        """Return the entry's result, or raise its error. The conformance tests override this to use a real process."""
        return Value.of(await _result(entry))

    async def aclose(self) -> None:
        await self._real.aclose()

    def _provider_of(self, name: str) -> str:
        """Return the provider in `provider.tool`. A provider's name may contain dots."""
        known = [each for each in (*self._real.providers(), *self.built_in()) if name.startswith(f"{each}.")]
        return max(known, key=len, default=name.partition(".")[0])


class _ScriptedSession:
    def __init__(self, registry: ScriptedTools, provider: str) -> None:
        self._registry = registry
        self._provider = provider

    async def call(
        self,
        tool: str,
        given: Any,
        args: Mapping[str, str],
        /,
        *,
        policy: Mapping[str, str],
        run_info: RunInfo = NO_RUN,
        **_: Any,
    ) -> Value:
        call = {"tool": f"{self._provider}.{tool}", "input": given, "args": dict(args), "policy": dict(policy)}
        return await self._registry.deliver(await _entry_for(call, run_info), call)


class ScriptedToolChains(ToolChains):
    """Scripts kerf steps, but really runs those that are all built in. `folder` has no tools to override them."""

    def __init__(self, folder: Path) -> None:
        super().__init__(Project(folder))

    def is_pure(self, steps: Sequence[ToolStep]) -> bool:
        return super().is_pure(steps) and not (steps and TOOL_CHAIN in CONTEXT.get().script.case.tools)

    @asynccontextmanager
    async def reserve(self) -> AsyncIterator[ToolChainProcess]:
        yield _ScriptedRunner(self)

    async def run_built_in(self, value: Any, steps: Sequence[ToolStep], key: str) -> Any:
        async with super().reserve() as runner:
            return await runner.run(value, steps, key)


class _ScriptedRunner(ToolChainProcess):
    def __init__(self, chains: ScriptedToolChains) -> None:
        self._chains = chains

    async def run(
        self, value: Any, steps: Sequence[ToolStep], key: str, policy: Policy | None = None, run: RunInfo = NO_RUN
    ) -> Any:
        context = CONTEXT.get()
        named = any(entry.task == context.task for entry in context.script.case.tools.get(TOOL_CHAIN, ()))
        if not named and all(
            step.tool in kerf_builtins.TOOLS and step.condition in kerf_builtins.CONDITIONS for step in steps
        ):
            return await self._chains.run_built_in(value, steps, key)
        return await _result(await _entry_for({"tool": TOOL_CHAIN, "input": value, "args": {}, "policy": {}}, run))


async def _entry_for(call: dict[str, Any], run: RunInfo) -> ScriptedResult:
    """Log a tool call, and return the entry that answers it."""
    context, name = CONTEXT.get(), call["tool"]
    serves = {"vars": dict(run.vars), "caller": run.caller and run.caller.principal}
    context.script.tool_calls.append({"task": context.task, **call, **serves, "input": _input_view(call["input"])})
    entries = context.script.case.tools.get(name, ())
    if not (
        taken := context.script.next_entry(
            ("tools", name), entries, context, f"a call of {name}", as_text(call["input"])
        )
    ):
        raise FatalError(context.task, NO_ENTRY, context.no_entry_kind)
    return taken[1]


def _input_view(given: Any) -> Any:
    """Return a tool's input for comparison. A conversation loses its ids and times, which no test could know."""
    if CONTEXT.get().input_type == "chat_history" and isinstance(given, dict) and "messages" in given:
        with suppress(ValidationError):
            return conversation_view(given)
    return given


async def _result(entry: ScriptedResult) -> Any:
    await _delay(entry)
    if entry.error:
        raise ToolError(entry.error)
    return entry.result
