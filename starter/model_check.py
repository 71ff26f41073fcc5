"""Trying a model with a few tiny real calls, for `chainwright doctor --model`."""

import asyncio
import json
import os
from contextlib import aclosing, suppress

from ..activities.calls.usage import Meter
from ..activities.models.answers import reply_problem, without_reasoning
from ..activities.models.client import ModelClient
from ..activities.models.errors import ModelError
from ..activities.models.providers import is_program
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
_SHOWN_CHARS = 80
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_WEATHER = ToolSpec(
    provider="weather", name="get_weather", description="Get the current weather in a city", parameters=_CITY
)


class _FailedError(Exception):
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
    async with aclosing(ModelClient(settings, os.environ, root=project.root)) as backends:
        if problem := backends.problem(provider):
            return [SetupCheck("model call", "problem", problem)]
        trial, checks = _Trial(backends, provider, model, settings.call_timeout_seconds), []
        for subject, probe in (("text", trial.text), ("tool call", trial.tool_call), ("schema", trial.schema)):
            if probe == trial.tool_call and is_program(provider, settings):
                checks.append(SetupCheck(subject, "note", "the `claude` program cannot call a chain's tools"))
                continue
            try:
                checks.append(SetupCheck(subject, "ok", await probe()))
            except (ModelError, _FailedError) as error:
                checks.append(SetupCheck(subject, "problem", str(error)))
                # The other calls would fail in the same way.
                if probe == trial.text:
                    break
    return [*checks, SetupCheck("cost", "note", _cost(trial.used))]


class _Trial:
    def __init__(self, backends: ModelClient, provider: str, model: str, seconds: float) -> None:
        self.used = Usage()
        self._backends, self._provider, self._model, self._seconds = backends, provider, model, seconds
        self._dropped: tuple[str, ...] = ()

    async def text(self) -> str:
        reply = await self._ask(Message(role="user", content="Say hello in one word."))
        return f"{self._provider}/{self._model} answered {_shown(reply.content)}"

    async def tool_call(self) -> str:
        question = Message(role="user", content='Call the weather__get_weather tool with city "Paris".')
        reply = await self._ask(question, tools=(_WEATHER,))
        if not reply.calls:
            raise _FailedError(f"the model did not call the tool that it was offered; it said {_shown(reply.content)}")
        for call in reply.calls:
            if call.function.name != _WEATHER.qualified or not _names_a_city(call.function.arguments):
                raise _FailedError(f"the model's call does not fit the tool: {_shown(call.function.model_dump_json())}")
        results = (Message(role="tool", tool_call_id=call.id, content="18 degrees, sunny") for call in reply.calls)
        after = await self._ask(question, reply, *results, tools=(_WEATHER,))
        then = "called it again" if after.calls else f"answered {_shown(after.content)}"
        return f"it called the tool, took its result and {then}"

    async def schema(self) -> str:
        question = Message(role="user", content="Which city is the capital of France? Answer in JSON.")
        reply = await self._ask(question, schema=_CITY)
        if not _names_a_city(reply.content):
            raise _FailedError(f"the reply does not fit the schema: {_shown(reply.content)}")
        in_words = ", with the schema in the prompt alone" if "schema" in self._dropped else ""
        return f"the reply fits{in_words}"

    async def _ask(
        self, *messages: Message, tools: tuple[ToolSpec, ...] = (), schema: dict[str, object] | None = None
    ) -> Message:
        request = ModelRequest("", messages, tools, temperature=0, max_tokens=_MAX_TOKENS, schema=schema)
        meter = Meter(self._backends, request)
        try:
            async with asyncio.timeout(self._seconds):
                reply = await meter.complete(self._provider, self._model, None)
        except TimeoutError:
            raise _FailedError(f"no reply within call_timeout_seconds, which is {self._seconds:g}") from None
        finally:
            self.used += meter.used + Usage(model_calls=1)
        self._dropped = reply.dropped
        message = without_reasoning(reply.message, messages)
        if fault := reply_problem(message, reply.finish_reason):
            raise _FailedError(f"the reply {fault}")
        return message


def _names_a_city(text: str) -> bool:
    """Whether the text holds an object that fits `_CITY`. Like `extract`, this allows words or a fence around it."""
    with suppress(ValueError, RecursionError):
        return isinstance(json.JSONDecoder().raw_decode(text, text.index("{"))[0].get("city"), str)
    return False


def _shown(text: str) -> str:
    return json.dumps(clip(text.strip(), _SHOWN_CHARS), ensure_ascii=False)


def _cost(used: Usage) -> str:
    price = "no price is known for this model" if used.unpriced_calls else format_amount("cost", used.cost)
    return f"{format_amount('model_calls', used.model_calls)}, {format_amount('tokens', used.tokens)}; {price}"
