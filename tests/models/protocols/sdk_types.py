"""Checks a request's body against the types in its provider's own SDK."""

import inspect
import json
import types
import warnings
from collections import abc
from functools import cache
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import ollama
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from google.genai import types as genai
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import BaseModel, ConfigDict, ValidationError
from typing_extensions import NotRequired, Required, get_type_hints, is_typeddict  # noqa: UP035


class TypeMismatchError(Exception):
    pass


@cache
def fields_of(kind):
    return get_type_hints(kind, include_extras=True)


def check(value, kind, path="$"):
    """Pydantic would check an `Iterable` only as it is read, and so lets any list pass for any member of a union."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Required, NotRequired, Annotated):
        check(value, arguments[0], path)
    elif origin in (Union, types.UnionType):
        check_union(value, arguments, path)
    elif is_typeddict(kind) and isinstance(value, dict):
        fields = fields_of(kind)
        missing = {name for name, each in fields.items() if get_origin(each) is Required} - value.keys()
        if odd := missing | (value.keys() - fields.keys()):
            raise TypeMismatchError(f"{path}: {sorted(odd)} missing from or unknown to {kind.__name__}")
        for name, each in value.items():
            check(each, fields[name], f"{path}.{name}")
    elif origin in (list, abc.Iterable, abc.Sequence) and isinstance(value, list):
        for index, each in enumerate(value):
            check(each, arguments[0], f"{path}[{index}]")
    elif not is_exactly(value, kind):
        raise TypeMismatchError(f"{path}: {value!r:.60} is no {kind!s:.60}")


def check_union(value, kinds, path):
    mismatches = []
    for kind in kinds:
        try:
            return check(value, kind, path)
        except TypeMismatchError as mismatch:
            mismatches.append(mismatch)
    raise max(mismatches, key=lambda mismatch: str(mismatch).index(":"))


def is_exactly(value, kind):
    if get_origin(kind) is Literal:
        return any(value == each and type(value) is type(each) for each in get_args(kind))
    return kind in (Any, object) or type(value) is (get_origin(kind) or kind) or (kind, type(value)) == (float, int)


class GeminiRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    contents: list[genai.Content]
    systemInstruction: genai.Content | None = None  # noqa: N815
    tools: list[genai.Tool] | None = None
    generationConfig: genai.GenerationConfig | None = None  # noqa: N815


def check_model(value, model):
    try:
        # Google's enums only warn of a value that they lack.
        with warnings.catch_warnings(action="error"):
            model.model_validate_json(json.dumps(value), strict=True, extra="forbid")
    except (ValidationError, UserWarning) as error:
        raise TypeMismatchError(str(error)) from None


def check_ollama(body):
    # The server reads `truncate`, `shift` and the ids of calls, which its Python client does not have.
    known = inspect.signature(ollama.Client.chat, eval_str=True).parameters
    if unknown := body.keys() - known.keys() - {"truncate", "shift"}:
        raise TypeMismatchError(f"{sorted(unknown)} unknown to ollama.Client.chat")
    for name in body.keys() & {"model", "stream", "think", "format"}:
        check(body[name], known[name].annotation, name)
    check_model(body["options"], ollama.Options)
    for tool in body.get("tools", ()):
        check_model(tool, ollama.Tool)
    for message in body["messages"]:
        calls = [without(call, "id") for call in message.get("tool_calls", ())]
        images = [{"value": image} for image in message.get("images", ())]
        check_model(without(message, "tool_call_id") | {"tool_calls": calls, "images": images}, ollama.Message)


def without(fields, key):
    return {name: value for name, value in fields.items() if name != key}


CHECKS = {
    "chat": lambda body: check(body, CompletionCreateParamsStreaming),
    "responses": lambda body: check(body, ResponseCreateParamsStreaming),
    "anthropic": lambda body: check(body, MessageCreateParamsStreaming),
    "gemini": lambda body: check_model(body, GeminiRequest),
    "ollama": check_ollama,
}
