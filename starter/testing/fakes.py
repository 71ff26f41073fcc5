"""Models that answer from a test's script."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...activities.errors import FatalError
from ...activities.models.client import ModelClient
from ...activities.models.errors import response_error
from ...activities.models.types import ModelReply, ModelRequest, UsageDetails
from ...activities.tools.errors import ToolError
from ...activities.tools.kerf import builtin_tools
from ...activities.tools.kerf.runner import ToolChainProcess, ToolChains
from ...activities.tools.provider import ToolListing, ToolSession
from ...activities.tools.registry import ToolRegistry
from ...compiler.durations import parse_duration
from ...runtime.project import Project
from ...schemas.budget import Usage
from ...schemas.formats.chain_test import TOOL_CHAIN, DelayedEntry, ScriptedReply, ScriptedResult
from ...schemas.formats.policy import Policy
from ...schemas.plan import ToolSpec, ToolStep
from ...schemas.values import Conversation, FunctionCall, Message, ToolCall, Value
from .script import CONTEXT, as_text

OFF_SCRIPT = "the test's script has no answer"


class ScriptedModels(ModelClient):
    """Every provider is there, needs no key, and is sent nothing."""

    def problem(self, provider: str) -> str | None:
        return None

    def variables(self, provider: str) -> tuple[str, ...]:
        return ()

    def cost(self, provider: str, model: str, input_tokens: int, output_tokens: int) -> float | None:
        # A chain is tested under its cost limit even where no model is set.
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
        cue = CONTEXT.get()
        if (entry := cue.refusal) is None:
            cue.model, script = request.model, cue.script
            script.requests.append(seen := {"task": cue.task, **request_view(provider, request)})
            if not (taken := script.take(("replies",), script.case.replies, cue, "a model request", seen["text"])):
                raise FatalError(cue.task, OFF_SCRIPT)
            entry = taken[1]
            if usage and (entry.error or entry.timeout):
                usage.count(entry.usage.input_tokens, entry.usage.output_tokens)
                usage.cost = entry.usage.cost
        if entry.error and not entry.model:
            cue.refusal = entry
        return await self.deliver(entry, provider, request)

    async def deliver(self, entry: ScriptedReply, provider: str, request: ModelRequest) -> ModelReply:
        await delay(entry)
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


async def delay(entry: DelayedEntry) -> None:
    if entry.sleep:
        # A worker finishes its calls before it stops, so one that outlasted its test would hold up Ctrl-C.
        with suppress(TimeoutError):
            await asyncio.wait_for(CONTEXT.get().script.stopped.wait(), parse_duration(entry.sleep) / 1e9)
    if entry.timeout:
        # As the deadline around the call would.
        raise TimeoutError


def request_view(provider: str, request: ModelRequest) -> dict[str, Any]:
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
    return {"messages": [_message_view(message) for message in Conversation.model_validate(data).messages]}


def _message_view(message: Message) -> dict[str, Any]:
    """Without what differs from run to run, such as ids and times."""
    calls = [{"name": call.function.name, "arguments": call.function.arguments} for call in message.calls]
    return {"role": message.role, "content": message.content, **({"tool_calls": calls} if calls else {})}


_UNAVAILABLE = "the test has it fail to start"


class ScriptedTools(ToolRegistry):
    """`real` says which providers the project has. Of those that are built in, it also lists the tools."""

    def __init__(self, project: Project, real: ToolRegistry) -> None:
        super().__init__(project, sources=())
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
        ours = wanted & {*self.built_in()}
        tools = [
            ToolSpec(
                provider=provider,
                name=name.removeprefix(f"{provider}."),
                repeatable=name in case.read_only,
                gated=self.guards(provider) and name not in case.read_only,
            )
            for name in sorted(case.tools)
            if name != TOOL_CHAIN and (provider := self._provider_of(name)) in wanted - ours
        ]
        return ToolListing((*tools, *((await self._real.list(ours)).tools if ours else ())), unavailable)

    async def why_missing(self, provider: str, tool: str) -> str | None:
        """A test lists only the tools that it scripts, so any other tool of a known provider may well exist."""
        if provider in CONTEXT.get().script.case.unavailable:
            return f'the tool provider "{provider}" is unavailable: {_UNAVAILABLE}'
        if provider not in (*self.providers(), *self.built_in()):
            return f'no tool provider "{provider}" is in tools/, mcp.json or the settings'
        return None

    @asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[ToolSession]:
        if why := await self.why_missing(provider, ""):
            raise ToolError(why)
        yield _ScriptedSession(self, provider)

    async def deliver(self, entry: ScriptedResult, call: Mapping[str, Any]) -> Value:
        return Value.of(await _result(entry))

    async def aclose(self) -> None:
        await self._real.aclose()

    def _provider_of(self, name: str) -> str:
        """A provider's name may have dots of its own."""
        known = [each for each in (*self._real.providers(), *self.built_in()) if name.startswith(f"{each}.")]
        return max(known, key=len, default=name.partition(".")[0])


class _ScriptedSession:
    def __init__(self, toolbox: ScriptedTools, provider: str) -> None:
        self._toolbox = toolbox
        self._provider = provider

    async def call(
        self, tool: str, given: Any, args: Mapping[str, str], /, *, key: str, policy: Mapping[str, str], run: str = ""
    ) -> Value:
        call = {"tool": f"{self._provider}.{tool}", "input": given, "args": dict(args), "policy": dict(policy)}
        return await self._toolbox.deliver(await _entry_for(call), call)


class ScriptedToolChains(ToolChains):
    """Steps of built-in tools alone really run, in a `folder` where no tools file can replace them."""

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

    async def run(self, value: Any, steps: Sequence[ToolStep], key: str, policy: Policy | None = None) -> Any:
        cue = CONTEXT.get()
        named = any(entry.task == cue.task for entry in cue.script.case.tools.get(TOOL_CHAIN, ()))
        if not named and all(
            step.tool in builtin_tools.TOOLS and step.condition in builtin_tools.CONDITIONS for step in steps
        ):
            return await self._chains.run_built_in(value, steps, key)
        return await _result(await _entry_for({"tool": TOOL_CHAIN, "input": value, "args": {}, "policy": {}}))


async def _entry_for(call: dict[str, Any]) -> ScriptedResult:
    cue, name = CONTEXT.get(), call["tool"]
    cue.script.tool_calls.append({"task": cue.task, **call, "input": _input_view(call["input"])})
    entries = cue.script.case.tools.get(name, ())
    if not (taken := cue.script.take(("tools", name), entries, cue, f"a call of {name}", as_text(call["input"]))):
        raise FatalError(cue.task, OFF_SCRIPT)
    return taken[1]


def _input_view(given: Any) -> Any:
    """A tool gets a conversation as plain JSON, with ids and times that no test could know."""
    if CONTEXT.get().input_type == "chat_history" and isinstance(given, dict) and "messages" in given:
        with suppress(ValidationError):
            return conversation_view(given)
    return given


async def _result(entry: ScriptedResult) -> Any:
    await delay(entry)
    if entry.error:
        raise ToolError(entry.error)
    return entry.result
