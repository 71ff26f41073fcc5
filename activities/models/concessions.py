"""What a request gives up when a server refuses it for one of its settings.

Such a request was not served, so sending it again without the setting pays for nothing twice. Each concession is made
at most once. Messages and tools are never given up.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Literal

from .errors import ModelError
from .reply_schemas import asked_in_words, strict_schema
from .types import ModelRequest

Concession = Literal["earlier reasoning", "temperature", "think", "limits in the schema", "schema"]

LASTING: tuple[Concession, ...] = ("temperature", "think")
"""These are facts about a model, and hold for its later requests."""

UNSUPPORTED = re.compile(
    r"unsupported|not support|not enabled|deprecated|not permitted|not allowed|only works", re.IGNORECASE
)
_STALE = re.compile(r"invalid_encrypted_content|bound to a different conversation|invalid .?signature", re.IGNORECASE)
_THINK = re.compile(r"thinking|reasoning.effort|output_config\.effort", re.IGNORECASE)
_SCHEMA = re.compile(
    r"response_?format|json.?schema|(output_config|text)\.format|grammar|schema is too|too many states", re.IGNORECASE
)
_OLLAMA_SCHEMA = "invalid JSON schema in format"


def next_concession(error: ModelError, sent: ModelRequest, made: Collection[Concession]) -> Concession | None:
    said = str(error)
    if not (error.is_invalid_request or _OLLAMA_SCHEMA in said):
        return None
    unsupported = UNSUPPORTED.search(said)
    stale = _STALE.search(said) or (unsupported and "reasoning_content" in said)
    schema = sent.schema if _SCHEMA.search(said) else None
    possible: dict[Concession, object] = {
        # Some models accept their reasoning back only after the very instruction, tools and messages that led to it.
        "earlier reasoning": stale and any(message.native for message in sent.messages),
        "temperature": unsupported and "temperature" in said and sent.temperature is not None,
        "think": unsupported and _THINK.search(said) and sent.think,
        "limits in the schema": schema and strict_schema(schema) not in (None, schema),
        "schema": schema,
    }
    return next((name for name, helps in possible.items() if helps and name not in made), None)


def conceding(request: ModelRequest, made: Collection[Concession]) -> ModelRequest:
    if "earlier reasoning" in made:
        request = replace(request, messages=[each.model_copy(update={"native": None}) for each in request.messages])
    if "temperature" in made:
        request = replace(request, temperature=None)
    if "think" in made:
        request = replace(request, think=None)
    if request.schema and "schema" in made:
        return asked_in_words(request)
    if request.schema and "limits in the schema" in made:
        return replace(request, schema=strict_schema(request.schema))
    return request
