"""Tests the default model with a few small real calls, for `chainwright doctor --model`."""

import asyncio
import json
import os
from contextlib import aclosing, suppress

from ..activities.calls.usage import Meter
from ..activities.models.answers import reply_problem, without_reasoning
from ..activities.models.client import ModelClient
from ..activities.models.errors import ModelError
from ..activities.models.types import ModelRequest
from ..compiler.chain.resolve import HOW_TO_SET_A_MODEL
from ..runtime.project import Project
from ..runtime.settings import load_settings
from ..schemas.budget import Usage, format_amount
from ..schemas.errors import ChainwrightError
from ..schemas.plan import ToolSpec
from ..schemas.text import clip
from ..schemas.values import Message
from .doctor import SetupCheck

# Enough for a model that reasons before it answers.
_MAX_TOKENS = 2_000
_MAX_QUOTED_CHARS = 80
_CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_WEATHER = ToolSpec(
    provider="weather", name="get_weather", description="Get the current weather in a city", parameters=_CITY_SCHEMA
)


class _ProbeFailedError(Exception):
    """The model answered, but not as a chain needs it to."""


async def check_model(project: Project) -> list[SetupCheck]:
    """Make at most four calls to the project's default model, and report what works and what that cost."""
    try:
        settings = load_settings(project)
    except ChainwrightError:
        return [SetupCheck("model call", "problem", "none was made, because the settings cannot be read")]
    if settings.model is None:
        return [SetupCheck("model call", "problem", f"there is no model to try; {HOW_TO_SET_A_MODEL}")]
    provider, _, model = settings.model.partition("/")
    async with aclosing(ModelClient(settings, os.environ, root=project.root)) as client:
        if problem := client.problem(provider):
            return [SetupCheck("model call", "problem", problem)]
        probes, checks = _ModelProbes(client, provider, model, settings.call_timeout_seconds), []
        for subject, probe in (("text", probes.text), ("tool call", probes.tool_call), ("schema", probes.schema)):
            if probe == probes.tool_call and (reason := client.backend(provider).no_tools_reason):
                checks.append(SetupCheck(subject, "note", reason))
                continue
            try:
                checks.append(SetupCheck(subject, "ok", await probe()))
            except (ModelError, _ProbeFailedError) as error:
                checks.append(SetupCheck(subject, "problem", str(error)))
                # The other calls would fail in the same way.
                if probe == probes.text:
                    break
    return [*checks, SetupCheck("cost", "note", _describe_cost(probes.used))]


class _ModelProbes:
    """Each probe returns a description of what worked, or raises. `used` sums the usage of them all."""

    def __init__(self, client: ModelClient, provider: str, model: str, timeout: float) -> None:
        self.used = Usage()
        self._client, self._provider, self._model, self._timeout = client, provider, model, timeout
        self._dropped: tuple[str, ...] = ()

    async def text(self) -> str:
        reply = await self._ask(Message(role="user", content="Say hello in one word."))
        return f"{self._provider}/{self._model} answered {_quote(reply.content)}"

    async def tool_call(self) -> str:
        question = Message(role="user", content='Call the weather__get_weather tool with city "Paris".')
        reply = await self._ask(question, tools=(_WEATHER,))
        if not reply.calls:
            raise _ProbeFailedError(
                f"the model did not call the tool that it was offered; it said {_quote(reply.content)}"
            )
        for call in reply.calls:
            if call.function.name != _WEATHER.qualified or not _fits_city_schema(call.function.arguments):
                raise _ProbeFailedError(
                    f"the model's call does not fit the tool: {_quote(call.function.model_dump_json())}"
                )
        results = (Message(role="tool", tool_call_id=call.id, content="18 degrees, sunny") for call in reply.calls)
        after = await self._ask(question, reply, *results, tools=(_WEATHER,))
        then = "called it again" if after.calls else f"answered {_quote(after.content)}"
        return f"it called the tool, took its result and {then}"

    async def schema(self) -> str:
        question = Message(role="user", content="Which city is the capital of France? Answer in JSON.")
        reply = await self._ask(question, schema=_CITY_SCHEMA)
        if not _fits_city_schema(reply.content):
            raise _ProbeFailedError(f"the reply does not fit the schema: {_quote(reply.content)}")
        note = ", with the schema in the prompt alone" if "schema" in self._dropped else ""
        return f"the reply fits{note}"

    async def _ask(
        self, *messages: Message, tools: tuple[ToolSpec, ...] = (), schema: dict[str, object] | None = None
    ) -> Message:
        request = ModelRequest("", messages, tools, temperature=0, max_tokens=_MAX_TOKENS, schema=schema)
        meter = Meter(self._client, request)
        try:
            async with asyncio.timeout(self._timeout):
                reply = await meter.complete(self._provider, self._model)
        except TimeoutError:
            raise _ProbeFailedError(f"no reply within call_timeout_seconds, which is {self._timeout:g}") from None
        finally:
            self.used += meter.used + Usage(model_calls=1)
        self._dropped = reply.dropped
        message = without_reasoning(reply.message, messages)
        if problem := reply_problem(message, reply.finish_reason):
            raise _ProbeFailedError(f"the reply {problem}")
        return message


def _fits_city_schema(text: str) -> bool:
    """Return whether the text holds a fitting object. Like `extract`, this allows prose or a code fence around it."""
    with suppress(ValueError, RecursionError):
        return isinstance(json.JSONDecoder().raw_decode(text, text.index("{"))[0].get("city"), str)
    return False


def _quote(text: str) -> str:
    return json.dumps(clip(text.strip(), _MAX_QUOTED_CHARS), ensure_ascii=False)


def _describe_cost(used: Usage) -> str:
    price = "no price is known for this model" if used.unpriced_calls else format_amount("cost", used.cost)
    return f"{format_amount('model_calls', used.model_calls)}, {format_amount('tokens', used.tokens)}; {price}"
