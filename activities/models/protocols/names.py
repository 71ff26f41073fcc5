"""Names of tools and parameters, and call ids, in a spelling that every provider accepts."""

import hashlib
import re

_NAME_CHARS = 64
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_PARAMETER = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
# No underscore is doubled or at an edge, so in the result `__` can only be a dot and `___` only precedes a digest.
_PLAIN = re.compile(r"[A-Za-z](?:[._]?[A-Za-z0-9-])*")


def wire_name(qualified: str) -> str:
    """`crm.find` becomes `crm__find`. A name that this would make invalid or ambiguous ends in its own digest."""
    readable = qualified.replace(".", "__")
    if len(readable) <= _NAME_CHARS and _PLAIN.fullmatch(qualified):
        return readable
    return _with_digest(readable, qualified)


def wire_parameter(name: str) -> str:
    """Anthropic refuses every request with a tool whose parameter has another kind of name."""
    return name if _PARAMETER.fullmatch(name) else _with_digest(name, name)


def wire_call_name(name: str) -> str:
    """The name of an earlier call. One that matched no tool goes back as the model wrote it, if that is valid."""
    return name if _NAME.fullmatch(name) else wire_name(name)


def wire_call_id(call_id: str) -> str:
    return call_id if _CALL_ID.fullmatch(call_id) else mint_call_id(call_id)


def mint_call_id(seed: str) -> str:
    return "call_" + _digest(seed, 24)


def _with_digest(readable: str, original: str) -> str:
    suffix = "___" + _digest(original, 12)
    stem = _UNSAFE.sub("_", readable[:_NAME_CHARS])
    if not stem[:1].isalpha():
        stem = "_" + stem
    return stem[: _NAME_CHARS - len(suffix)] + suffix


def _digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:length]
