"""What each model family and each server accepts, as tables, and how a request is adjusted to fit.

A model that the tables get wrong still works, at the price of one rejected request. Such a request is not billed, so
it can be sent again at once, with a `ServerQuirk` applied or with one setting dropped (a `Downgrade`). A reply schema
may be weakened on the way, so callers always validate the reply against the original.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from ...schemas.files import Media
from ...schemas.plan import Think
from ...schemas.values import Message
from .errors import ModelError
from .json_fields import JsonObject
from .types import ModelRequest

OPENAI_HOST = "api.openai.com"
GEMINI_PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"

_ALL_LEVELS: tuple[Think, ...] = get_args(Think)
_BASIC: tuple[Think, ...] = ("low", "medium", "high")


@dataclass(frozen=True)
class ModelProfile:
    """What a family of models accepts."""

    levels: tuple[Think, ...] = _ALL_LEVELS
    """The supported values of `think`. It is empty for a model that cannot reason."""
    thinks_by_default: bool = False
    uses_budget: bool = False
    """Whether reasoning is set as a number of tokens instead of a level."""
    temperature: Literal["always", "unless thinking", "never"] = "always"
    supports_schema: bool = True
    max_tokens: int = 8192
    """The default, for a protocol that requires the field."""
    thinking_off: str = "disabled"
    """The value of Anthropic's `thinking.type` that turns reasoning off."""


ModelTable = tuple[tuple[str, ModelProfile], ...]
"""Regular expressions with their profiles. The first that matches the start of a model's name applies."""

_GPT = ModelProfile(("off", *_BASIC, "xhigh"), temperature="unless thinking")
_ALWAYS_THINKS = ModelProfile(_BASIC, thinks_by_default=True, temperature="never")
OPENAI_MODELS: ModelTable = (
    (r"(ft:)?(gpt-[34]|chatgpt|gpt-5-chat|gpt-audio)", ModelProfile(())),
    (r"gpt-5\.\d-chat", replace(_ALWAYS_THINKS, levels=("medium",))),
    (r"gpt-5\.\d-pro", replace(_ALWAYS_THINKS, levels=("medium", "high", "xhigh"))),
    (r"gpt-5-pro", replace(_ALWAYS_THINKS, levels=("high",))),
    (r"o\d|gpt-5(\.1)?-codex", _ALWAYS_THINKS),
    (r"gpt-5(-|$)", replace(_ALWAYS_THINKS, levels=("minimal", *_BASIC))),
    (r"gpt-5\.1", replace(_GPT, levels=("off", *_BASIC))),
    (r"gpt-5\.[2-4]", _GPT),
    (r"gpt-5\.|gpt-6-(sol|luna)|gpt-6\.1-terra", replace(_GPT, thinks_by_default=True)),
    (r"gpt-[6-9]", replace(_ALWAYS_THINKS, levels=(*_BASIC, "xhigh"))),
)
_OLD_CLAUDE = ModelProfile(uses_budget=True, temperature="unless thinking", max_tokens=32_000)
_CLAUDE = ModelProfile(("off", *_BASIC, "xhigh"), temperature="never", max_tokens=32_000)
ANTHROPIC_MODELS: ModelTable = (
    (r"claude-3-7|claude-(opus|sonnet)-4(-0|-2\d{7}|$)", replace(_OLD_CLAUDE, supports_schema=False)),
    (r"claude-3", ModelProfile((), supports_schema=False, max_tokens=4096)),
    (r"claude-\w+-4-[15]", _OLD_CLAUDE),
    (r"claude-\w+-4-6", replace(_CLAUDE, levels=("off", *_BASIC), temperature="unless thinking")),
    (r"claude-(fable|mythos|opus-5-[5-9])", replace(_CLAUDE, levels=(*_BASIC, "xhigh"))),
    (r"claude-sonnet-5-[5-9]", replace(_CLAUDE, thinking_off="between_tools")),
    (r"claude-", _CLAUDE),
    # Other servers of this protocol silently ignore a schema.
    (r"", ModelProfile(uses_budget=True, supports_schema=False)),
)
GEMINI_MODELS: ModelTable = (
    (r"gemini-(1|2\.0|2\.5-flash-image)|gemma-[123]", ModelProfile(())),
    (r"gemini-2\.5-flash-lite", ModelProfile(("off", "minimal", *_BASIC), uses_budget=True)),
    (r"gemini-2\.5", ModelProfile(("minimal", *_BASIC), uses_budget=True)),
    (r"gemini-3-pro", ModelProfile(("low", "high"))),
    (r"gemini-3(\.[1-6])?-flash", ModelProfile(("minimal", *_BASIC))),
    (r"", ModelProfile(_BASIC)),
)
OLLAMA_MODELS: ModelTable = ((r"gpt-oss", ModelProfile(_BASIC)), (r"", ModelProfile(("off", *_BASIC))))

OPENAI_MEDIA: dict[Media, str] = {
    # A server that is sent an image for a model without vision refuses it, so an unknown model is tried.
    "images": r"(?!(openai/|ft:)?(gpt-3|gpt-4(-0|-32k|$)|gpt-oss|o[13]-mini))",
    "pdf": r"(openai/|ft:)?(gpt-(4o|4\.|[5-9])|o\d(?!-mini)|o4)|anthropic/claude|google/gemini",
}
# Other servers of this protocol may ignore an image or a document, so only Claude is sent one.
ANTHROPIC_MEDIA: dict[Media, str] = {"images": r".*claude", "pdf": r".*claude(?!-3-(opus|sonnet|haiku))"}
GEMINI_MEDIA: dict[Media, str] = {"images": r"", "pdf": r"(models/)?gemini"}


@dataclass(frozen=True)
class ServerProfile:
    """The ways in which servers of one protocol can differ."""

    models: ModelTable = ()
    token_limit_field: str = "max_tokens"
    min_max_tokens: int = 1
    effort_substitutes: Mapping[str, str] = field(default_factory=dict)
    """What to send in place of each reasoning effort that the server rejects."""
    parses_arguments: bool = False
    """The server rejects a conversation in which an earlier call's arguments are not a JSON object."""
    placeholder_signature: str = ""
    """The server requires a signature on every turn with tool calls, and accepts this for another model's calls."""
    strict_schemas: bool = False
    """The server enforces a schema only in strict mode, which accepts only some schemas."""
    supports_stream_options: bool = True
    supports_cache_control: bool = True
    requires_reasoning_content: bool = False
    """The server requires `reasoning_content` on every assistant message, even one from another model."""
    has_chat_only_models: bool = False
    """The server offers some of its models only through Chat Completions."""
    reports_cost: bool = False
    context_window: int | None = None

    def model_profile(self, model: str) -> ModelProfile:
        name = model.removeprefix("models/")
        return next((profile for pattern, profile in self.models if re.match(pattern, name)), ModelProfile())

    def should_cache(self, request: ModelRequest) -> bool:
        # Writing to the cache costs extra, which only a tool loop that resends its conversation earns back.
        return self.supports_cache_control and bool(request.tools)


def adapt_request(request: ModelRequest, server: ServerProfile) -> ModelRequest:
    """Return the request with `think`, `temperature` and `schema` changed to what its model accepts."""
    model = server.model_profile(request.model)
    think = request.think and _nearest_level(request.think, model.levels)
    thinks = model.thinks_by_default if think is None else think != "off"
    no_temperature = model.temperature == "never" or (model.temperature == "unless thinking" and thinks)
    request = replace(request, think=think, temperature=None if no_temperature else request.temperature)
    return with_schema_in_prompt(request) if request.schema and not model.supports_schema else request


def _nearest_level(wanted: Think, levels: tuple[Think, ...]) -> Think | None:
    # A tie goes to the higher level, so that asking for a little reasoning never turns it off.
    position = _ALL_LEVELS.index(wanted)
    return min(reversed(levels), key=lambda level: abs(_ALL_LEVELS.index(level) - position), default=None)


@dataclass(frozen=True)
class ServerQuirk:
    """Changes to a `ServerProfile`. They apply if `provider`, `domains` or `rejection` matches."""

    protocols: tuple[str, ...]
    changes: dict[str, Any]
    provider: str | None = None
    """A built-in provider, at any address."""
    domains: tuple[str, ...] = ()
    rejection: str | None = None
    """A regular expression for the error that the server returns when the changes are missing."""


_CHAT, _RESPONSES = ("chat",), ("responses",)
_AZURE = ("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com")
_OPENAI = (OPENAI_HOST, *_AZURE)
_GOOGLE = ("generativelanguage.googleapis.com",)
_NEEDS_REASONING = r"reasoning_content.*(passed back|missing)|missing.*reasoning_content"
QUIRKS = (
    ServerQuirk(_CHAT, {"models": OPENAI_MODELS, "strict_schemas": True}, "azure", _OPENAI),
    ServerQuirk(_CHAT, {"token_limit_field": "max_completion_tokens"}, "azure", _OPENAI, "use .?max_completion_tokens"),
    ServerQuirk(_RESPONSES, {"min_max_tokens": 16, "parses_arguments": False}, "azure", _OPENAI),
    ServerQuirk(_RESPONSES, {"has_chat_only_models": True}, "azure", _AZURE),
    ServerQuirk(_CHAT, {"strict_schemas": True, "reports_cost": True}, "openrouter", ("openrouter.ai",)),
    ServerQuirk(_CHAT, {"placeholder_signature": GEMINI_PLACEHOLDER_SIGNATURE}, domains=_GOOGLE),
    ServerQuirk(_CHAT, {"effort_substitutes": {"minimal": "low", "xhigh": "high"}, "parses_arguments": True}, "ollama"),
    ServerQuirk(_CHAT, {"parses_arguments": True}, "vllm"),
    ServerQuirk(_CHAT, {"supports_stream_options": False}, rejection=r"stream_?options|include_usage"),
    ServerQuirk(_CHAT, {"requires_reasoning_content": True}, rejection=_NEEDS_REASONING),
    ServerQuirk(("chat", "anthropic"), {"supports_cache_control": False}, rejection=r"cache_control|prompt caching"),
)


def apply_known_quirks(server: ServerProfile, protocol: str, provider: str | None, host: str) -> ServerProfile:
    """Return the profile with the quirks of this built-in provider and this host."""
    for quirk in QUIRKS:
        is_named = provider is not None and provider == quirk.provider
        if protocol in quirk.protocols and (is_named or any(in_domain(host, domain) for domain in quirk.domains)):
            server = replace(server, **quirk.changes)
    return server


def learn_quirk(error: ModelError, server: ServerProfile, protocol: str) -> ServerProfile | None:
    """Return the profile to try next, if the error reveals a quirk that `server` does not have yet."""
    for quirk in QUIRKS if error.is_invalid_request else ():
        matches = quirk.rejection and re.search(quirk.rejection, str(error), re.IGNORECASE)
        if matches and protocol in quirk.protocols and (changed := replace(server, **quirk.changes)) != server:
            return changed
    return None


def in_domain(host: str, domain: str) -> bool:
    return f".{host}".endswith(f".{domain}")


Downgrade = Literal["earlier reasoning", "temperature", "think", "limits in the schema", "schema"]
"""Something that a request can do without, as the run's warning names it. Messages and tools are never dropped."""

LASTING_DOWNGRADES: tuple[Downgrade, ...] = ("temperature", "think")
"""These depend on the model and not on the conversation, so they also apply to later requests."""

UNSUPPORTED = re.compile(r"(?i)unsupported|not support|not enabled|deprecated|not permitted|not allowed|only works")
_STALE_REASONING = re.compile(r"(?i)invalid_encrypted_content|bound to a different conversation|invalid .?signature")
_ABOUT_THINK = re.compile(r"(?i)thinking|reasoning.effort|output_config\.effort")
_ABOUT_SCHEMA = re.compile(
    r"(?i)response_?format|json.?schema|(output_config|text)\.format|grammar|schema is too|too many states"
)
_OLLAMA_SCHEMA_ERROR = "invalid JSON schema in format"


def next_downgrade(error: ModelError, sent: ModelRequest, applied: Collection[Downgrade]) -> Downgrade | None:
    """Return a downgrade that may avoid this error and has not been applied yet."""
    message = str(error)
    if not (error.is_invalid_request or _OLLAMA_SCHEMA_ERROR in message):
        return None
    unsupported = UNSUPPORTED.search(message)
    stale = _STALE_REASONING.search(message) or (unsupported and "reasoning_content" in message)
    schema = sent.schema if _ABOUT_SCHEMA.search(message) else None
    candidates: dict[Downgrade, object] = {
        # Some models accept their reasoning back only after the same instruction, tools and messages that led to it.
        "earlier reasoning": stale and any(each.native for each in sent.messages),
        "temperature": unsupported and "temperature" in message and sent.temperature is not None,
        "think": unsupported and _ABOUT_THINK.search(message) and sent.think,
        "limits in the schema": schema and strict_schema(schema) not in (None, schema),
        "schema": schema,
    }
    return next((name for name, helps in candidates.items() if helps and name not in applied), None)


def apply_downgrades(request: ModelRequest, downgrades: Collection[Downgrade]) -> ModelRequest:
    if "earlier reasoning" in downgrades:
        request = replace(request, messages=[each.replace(native=None) for each in request.messages])
    if "temperature" in downgrades:
        request = replace(request, temperature=None)
    if "think" in downgrades:
        request = replace(request, think=None)
    if request.schema and "schema" in downgrades:
        return with_schema_in_prompt(request)
    if request.schema and "limits in the schema" in downgrades:
        return replace(request, schema=strict_schema(request.schema))
    return request


# How each JSON Schema keyword is treated in strict mode.
_KEPT_KEYWORDS = ("type", "enum", "const", "title", "description")
_IGNORED_KEYWORDS = frozenset({"$schema", "$id", "$comment", "additionalProperties"})
# These restrict a value without changing its shape, so a schema without them still allows every valid answer.
_CONSTRAINTS = frozenset(
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength pattern format "  # noqa: SIM905
    "minItems maxItems uniqueItems default examples deprecated readOnly writeOnly".split()
)
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_KNOWN = {*_KEPT_KEYWORDS, *_IGNORED_KEYWORDS, *_CONSTRAINTS, *_SCHEMA_MAPS, "required", "items", "anyOf", "$ref"}


class _NotStrictError(Exception):
    """The schema uses something that strict modes cannot express."""


def strict_schema(schema: JsonObject, *, all_required: bool = False) -> JsonObject | None:
    """Return the schema in the subset that all strict modes accept, or `None` if that would rule out valid answers.

    Objects allow no additional properties, and constraints on values move into the descriptions.
    """
    try:
        return _make_strict(schema, all_required) if schema.get("type") == "object" else None
    except (_NotStrictError, RecursionError):
        return None


def with_schema_in_prompt(request: ModelRequest) -> ModelRequest:
    """Move the request's schema into a system message, for a model that cannot enforce it."""
    text = json.dumps(request.schema, ensure_ascii=False)
    messages = list(request.messages)
    if not any(text in message.content for message in messages):
        instruction = f"Reply with JSON alone, valid under this JSON Schema:\n{text}"
        messages.append(Message(role="system", content=instruction))
    return replace(request, messages=messages, schema=None)


def _make_strict(node: Any, all_required: bool) -> JsonObject:
    if not isinstance(node, dict) or not node.keys() <= _KNOWN:
        raise _NotStrictError
    if "$ref" in node:
        if not str(node["$ref"]).startswith("#") or node.keys() & {"type", "anyOf", *_SCHEMA_MAPS}:
            raise _NotStrictError
        return {"$ref": node["$ref"]}
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if ("type" in node) == ("anyOf" in node) and not node.keys() & {"enum", "const"}:
        raise _NotStrictError

    result = {key: node[key] for key in _KEPT_KEYWORDS if key in node}
    if constraints := {key: value for key, value in node.items() if key in _CONSTRAINTS}:
        result["description"] = f"{node.get('description', '')} {json.dumps(constraints, ensure_ascii=False)}".lstrip()
    for key in _SCHEMA_MAPS:
        if isinstance(node.get(key), dict):
            result[key] = {name: _make_strict(each, all_required) for name, each in node[key].items()}
    if isinstance(node.get("anyOf"), list):
        result["anyOf"] = [_make_strict(each, all_required) for each in node["anyOf"]]
    if "array" in types:
        result["items"] = _make_strict(node.get("items"), all_required)
    if "object" in types:
        result |= {"required": _required(node, all_required), "additionalProperties": False}
    return result


def _required(node: JsonObject, all_required: bool) -> list[str]:
    properties, required = node.get("properties"), node.get("required", [])
    if not properties or not isinstance(required, list) or node.get("additionalProperties", False) is not False:
        raise _NotStrictError
    if any(name not in properties for name in required) or (all_required and len(required) < len(properties)):
        raise _NotStrictError
    return required
