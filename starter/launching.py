"""Checking what a caller starts a run with. Everything here refuses before a workflow exists."""

import json
import re
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, get_args

from pydantic import ValidationError

from ..compiler import macros
from ..compiler.pinning import HOW_TO_SET_A_MODEL, PinError, choose_models, with_model_vars
from ..runtime.plain_json import NotJsonError, plain, plain_text
from ..runtime.store import digest_of
from ..schemas import limits
from ..schemas.conversation import Conversation
from ..schemas.errors import RefusedError
from ..schemas.pin import Pin
from ..schemas.plan import Plan
from ..schemas.values import Value, ValueType

_VARS_BYTES = limits.DEFINITION_BYTES


def typed_input(data: Any, kind: ValueType | None) -> Value:
    try:
        data = plain(data)
    except NotJsonError as error:
        raise RefusedError(f"the input cannot be used: {error}") from None
    natural = Value.of(data)
    if kind is None:
        return natural
    if kind not in get_args(ValueType):
        raise RefusedError(f'"{kind}" is not an input type; use {", ".join(get_args(ValueType))}')
    if kind == "chat_history":
        return Value(kind, _conversation(data))
    if kind not in ("json", "any", natural.type):
        raise RefusedError(f"the input type is {kind}, but the input is {natural.type}")
    return Value(kind, data)


def _conversation(data: Any) -> Conversation:
    try:
        return Conversation.model_validate(_without_nulls({"messages": data} if isinstance(data, list) else data))
    except ValidationError as error:
        problem = error.errors()[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
        raise RefusedError(
            f"the input is not a chat_history ({place or 'top level'}: {problem['msg']}); "
            'it looks like {"messages": [{"role": "user", "content": "Hello"}]}'
        ) from None


def _without_nulls(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _without_nulls(item) for key, item in data.items() if item is not None}
    return [_without_nulls(item) for item in data] if isinstance(data, list) else data


def checked_vars(given: Mapping[str, str]) -> dict[str, str]:
    for name, value in given.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise RefusedError(f"vars are text, and {name!r} is {type(value).__name__}; pass it through str()")
    if sum(len(name) + len(value) for name, value in given.items()) > _VARS_BYTES:
        raise RefusedError(f"vars may take up to {_VARS_BYTES // limits.MIB} MiB in all; pass large text as the input")
    return {plain_text(name): plain_text(value) for name, value in sorted(given.items())}


def checked_id(run_id: str) -> str:
    if not run_id.strip() or not run_id.isprintable() or len(run_id.encode()) > limits.RUN_ID_BYTES:
        raise RefusedError(f"a run's id is printable text of 1 to {limits.RUN_ID_BYTES} bytes")
    return run_id


def new_id(plan: Plan) -> str:
    stem = re.sub(r"[^\w.-]+", "-", plan.id)[:40].strip("-.") or "run"
    return f"{stem}-{secrets.token_hex(5)}"


def request_digest(plan: Plan, value: Value, given: Mapping[str, str]) -> str:
    """Equal for two starts that ask the same. The chain counts by id, since an edit does not reach a started run."""
    return digest_of(json.dumps([plan.id, value.type, value.as_json(), given], sort_keys=True).encode())[:32]


def require_model(plan: Plan, given: Mapping[str, str], default_model: str | None) -> None:
    """Refuse a chain that needs a default model where there is none. The worker checks the rest."""
    system, arch = macros.host()
    pin = Pin(plan="", vars=with_model_vars(given, default_model), os=system, arch=arch, call_timeout=1)
    try:
        choose_models(plan, pin, datetime.now(UTC), default_model, lambda _: None)
    except PinError as error:
        if HOW_TO_SET_A_MODEL in str(error):
            raise RefusedError(str(error)) from None
