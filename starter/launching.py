"""Checking what a caller starts a run with. Everything here refuses before a workflow exists."""

import json
import re
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime

from ..compiler import macros
from ..compiler.pinning import HOW_TO_SET_A_MODEL, PinError, choose_models, with_model_vars
from ..runtime.store import digest_of
from ..schemas import limits
from ..schemas.conversation import Conversation, Message
from ..schemas.errors import RefusedError
from ..schemas.pin import Pin
from ..schemas.plan import Plan
from ..schemas.record import RunRecord, Status
from ..schemas.values import Value


def checked_id(run_id: str) -> str:
    if not run_id.strip() or not run_id.isprintable() or len(run_id.encode()) > limits.RUN_ID_BYTES:
        raise RefusedError(f"a run's id is printable text of 1 to {limits.RUN_ID_BYTES} bytes")
    return run_id


def new_id(plan: Plan) -> str:
    stem = re.sub(r"[^\w.-]+", "-", plan.id)[:40].strip("-.") or "run"
    return f"{stem}-{secrets.token_hex(5)}"


def next_turn(earlier: RunRecord, message: Value) -> Value:
    """The earlier run's conversation, with the user's next message."""
    if earlier.status is not Status.COMPLETED:
        waits = earlier.status is Status.WAITING_APPROVAL
        hint = f"; it waits for an answer to ask {earlier.approvals[-1].id}" if waits else ""
        raise RefusedError(f'only a completed run can be continued, and "{earlier.id}" is {earlier.status}{hint}')
    if earlier.output_type != "chat_history":
        raise RefusedError(f'the result of "{earlier.id}" is {earlier.output_type}, not a conversation to continue')
    if message.type != "string" or not message.data.strip():
        raise RefusedError("to continue a conversation, give the next message as text")
    conversation = Conversation.model_validate(earlier.output)
    turn = Message(role="user", content=message.data)
    return Value("chat_history", conversation.with_messages((*conversation.messages, turn)))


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
