"""What each family of models takes, and the ways in which servers of one format can differ. All of it is data.

A model that these tables have wrong still works, at the price of a refused request: see `concessions`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from ...schemas.plan import Think
from .reply_schemas import asked_in_words
from .types import ModelRequest

_LEVELS: tuple[Think, ...] = get_args(Think)
_USUAL: tuple[Think, ...] = ("low", "medium", "high")


@dataclass(frozen=True)
class Traits:
    """Of a model."""

    levels: tuple[Think, ...] = _LEVELS
    """Of `think`. Empty for a model that cannot think."""
    thinks_unasked: bool = False
    by_budget: bool = False
    """It takes a number of tokens to think for, not a level."""
    temperature: Literal["always", "unless thinking", "never"] = "always"
    takes_schema: bool = True
    max_tokens: int = 8192
    """For a format that requires the field."""
    off: str = "disabled"
    """Anthropic's word for no thinking."""


Models = tuple[tuple[str, Traits], ...]
"""The first pattern that matches the start of a model's name decides."""

_GPT = Traits(("off", *_USUAL, "xhigh"), temperature="unless thinking")
_ALWAYS_THINKS = Traits(_USUAL, thinks_unasked=True, temperature="never")
OPENAI_MODELS: Models = (
    (r"(ft:)?(gpt-[34]|chatgpt|gpt-5-chat|gpt-audio)", Traits(())),
    (r"gpt-5\.\d-chat", replace(_ALWAYS_THINKS, levels=("medium",))),
    (r"gpt-5\.\d-pro", replace(_ALWAYS_THINKS, levels=("medium", "high", "xhigh"))),
    (r"gpt-5-pro", replace(_ALWAYS_THINKS, levels=("high",))),
    (r"o\d|gpt-5(\.1)?-codex", _ALWAYS_THINKS),
    (r"gpt-5(-|$)", replace(_ALWAYS_THINKS, levels=("minimal", *_USUAL))),
    (r"gpt-5\.1", replace(_GPT, levels=("off", *_USUAL))),
    (r"gpt-5\.[2-4]", _GPT),
    (r"gpt-5\.|gpt-6-(sol|luna)|gpt-6\.1-terra", replace(_GPT, thinks_unasked=True)),
    (r"gpt-[6-9]", replace(_ALWAYS_THINKS, levels=(*_USUAL, "xhigh"))),
)
_OLD_CLAUDE = Traits(by_budget=True, temperature="unless thinking", max_tokens=32_000)
_CLAUDE = Traits(("off", *_USUAL, "xhigh"), temperature="never", max_tokens=32_000)
ANTHROPIC_MODELS: Models = (
    (r"claude-3-7|claude-(opus|sonnet)-4(-0|-2\d{7}|$)", replace(_OLD_CLAUDE, takes_schema=False)),
    (r"claude-3", Traits((), takes_schema=False, max_tokens=4096)),
    (r"claude-\w+-4-[15]", _OLD_CLAUDE),
    (r"claude-\w+-4-6", replace(_CLAUDE, levels=("off", *_USUAL), temperature="unless thinking")),
    (r"claude-(fable|mythos|opus-5-[5-9])", replace(_CLAUDE, levels=(*_USUAL, "xhigh"))),
    (r"claude-sonnet-5-[5-9]", replace(_CLAUDE, off="between_tools")),
    (r"claude-", _CLAUDE),
    # Other servers of this format ignore a schema without a word.
    (r"", Traits(by_budget=True, takes_schema=False)),
)
GEMINI_MODELS: Models = (
    (r"gemini-(1|2\.0|2\.5-flash-image)|gemma-[123]", Traits(())),
    (r"gemini-2\.5-flash-lite", Traits(("off", "minimal", *_USUAL), by_budget=True)),
    (r"gemini-2\.5", Traits(("minimal", *_USUAL), by_budget=True)),
    (r"gemini-3-pro", Traits(("low", "high"))),
    (r"gemini-3(\.[1-6])?-flash", Traits(("minimal", *_USUAL))),
    (r"", Traits(_USUAL)),
)
OLLAMA_MODELS: Models = ((r"gpt-oss", Traits(_USUAL)), (r"", Traits(("off", *_USUAL))))


@dataclass(frozen=True)
class Dialect:
    """Of a server."""

    models: Models = ()
    token_limit_field: str = "max_tokens"
    least_max_tokens: int = 1
    nearest_efforts: Mapping[str, str] = field(default_factory=dict)
    """What to send for the reasoning efforts that the server refuses."""
    parses_arguments: bool = False
    """The server refuses a conversation in which an earlier call's arguments are not a JSON object."""
    stand_in_signature: str = ""
    """The server wants a signature on every turn with calls, and takes this for those of other models."""
    strict_schemas: bool = False
    """The server holds a reply to a schema only if asked to, and then takes only some schemas."""
    takes_stream_options: bool = True
    takes_cache_control: bool = True
    wants_reasoning: bool = False
    """The server wants `reasoning_content` on every reply, even on one that another model made."""
    chat_for_some_models: bool = False
    """The server offers some of its models by Chat Completions alone."""
    states_cost: bool = False
    context_window: int | None = None

    def traits(self, model: str) -> Traits:
        name = model.removeprefix("models/")
        return next((traits for pattern, traits in self.models if re.match(pattern, name)), Traits())

    def caches(self, request: ModelRequest) -> bool:
        """Writing the cache costs a little more, which only a loop that sends its conversation again earns back."""
        return self.takes_cache_control and bool(request.tools)

    def fit(self, request: ModelRequest) -> ModelRequest:
        """The request as its model can take it."""
        traits = self.traits(request.model)
        think = request.think and _nearest(request.think, traits.levels)
        thinks = traits.thinks_unasked if think is None else think != "off"
        cold = traits.temperature == "never" or (traits.temperature == "unless thinking" and thinks)
        request = replace(request, think=think, temperature=None if cold else request.temperature)
        return asked_in_words(request) if request.schema and not traits.takes_schema else request


def _nearest(wanted: Think, levels: tuple[Think, ...]) -> Think | None:
    # Of two that are as near, the higher: so a wish to think a little never turns thinking off.
    return min(reversed(levels), key=lambda level: abs(_LEVELS.index(level) - _LEVELS.index(wanted)), default=None)
