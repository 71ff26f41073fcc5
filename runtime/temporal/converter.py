"""Converts Temporal's payloads and failures, and encrypts them with the environment's key or the project's seal.

A worker that lacks a key must leave the run to a worker that has it. By default the SDK would fail the run, or give the
workflow a signal that it rejects now and accepts on replay.
"""

import copy
import hashlib
import json
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Self

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.client import Client
from temporalio.contrib.pydantic import PydanticJSONPlainPayloadConverter
from temporalio.converter import (
    ActivitySerializationContext,
    CompositePayloadConverter,
    DataConverter,
    DefaultFailureConverter,
    DefaultPayloadConverter,
    EncodingPayloadConverter,
    JSONPlainPayloadConverter,
    PayloadCodec,
    PayloadConverter,
    SerializationContext,
    WithSerializationContext,
)
from temporalio.exceptions import ApplicationError

from ...schemas.base import Frozen
from ...schemas.contracts import WORKER_NOT_READY
from ...schemas.wait_contracts import LABELLED_INPUTS
from ..encryption import Keyring, key_id_of, keyring
from ..errors import DamagedValueError, MissingKeyError
from .seal import Seal

SEALED = "sealed"
"""The metadata key of a decoded payload that was sealed for the workflow at hand. Each sealing has its own value."""

activity_input_is_sealed: ContextVar[bool | None] = ContextVar("activity_input_is_sealed", default=None)
"""Set as the SDK decodes an activity's input, because an interceptor sees the arguments but not their payloads."""

_ENCRYPTED = "binary/encrypted"
_SEALED_FOR = "for"
_ANY_WORKFLOW = b"*"
_TAG_BYTES = 16

_seal_keys: dict[str | None, Keyring] = {}
"""The keys of the embedded servers that this process has connected to, by id."""


class _RecordConverter(PydanticJSONPlainPayloadConverter):
    """Encodes our records without the fields that hold their defaults, which halves the payloads in a history."""

    def to_payload(self, value: Any) -> Payload | None:
        if isinstance(value, Frozen):
            return Payload(metadata={"encoding": self.encoding.encode()}, data=value.encode())
        return super().to_payload(value)


class _UndecryptedConverter(EncodingPayloadConverter):
    """Receives the payloads that no codec has decrypted, and names the missing key instead of an unknown encoding."""

    @property
    def encoding(self) -> str:
        return _ENCRYPTED

    def to_payload(self, value: Any) -> Payload | None:
        return None

    def from_payload(self, payload: Payload, type_hint: type | None = None) -> Any:
        Keyring().decrypt(payload.data)  # Raises `MissingKeyError` if the data has our format.
        raise RuntimeError("the payload is encrypted, but not by Chainwright")


class _PayloadConverter(CompositePayloadConverter):
    """Temporal's default converters, with ours for JSON."""

    # Shared, because it caches what it learns about types and the SDK creates a converter for each workflow.
    _records = _RecordConverter()

    def __init__(self, *extra: EncodingPayloadConverter) -> None:
        defaults = DefaultPayloadConverter.default_encoding_payload_converters
        converters = (self._records if isinstance(each, JSONPlainPayloadConverter) else each for each in defaults)
        super().__init__(*converters, *extra)


class _KeylessPayloadConverter(_PayloadConverter):
    def __init__(self) -> None:
        super().__init__(_UndecryptedConverter())


class _EncryptionCodec(PayloadCodec):
    def __init__(self, keys: Keyring) -> None:
        self.keys = keys
        self._metadata = {"encoding": _ENCRYPTED.encode(), "encryption-key-id": (keys.current or "").encode()}

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [self._encrypt(each.SerializeToString()) for each in payloads]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [_decrypt(self.keys, each) for each in payloads]

    def _encrypt(self, serialized: bytes) -> Payload:
        return Payload(metadata=self._metadata, data=self.keys.encrypt(serialized))


class _SealingCodec(_EncryptionCodec, WithSerializationContext):
    """Encrypts each payload with the id of its workflow. The web UI and schedules lack that id, and seal for any."""

    def __init__(self, keys: Keyring, seal: Seal) -> None:
        super().__init__(keys)
        self.seal = seal
        self._workflow = _ANY_WORKFLOW
        self._for_activity = False

    def with_context(self, context: SerializationContext) -> Self:
        codec = copy.copy(self)
        codec._workflow = _short_id(getattr(context, "workflow_id", None) or "")
        codec._for_activity = isinstance(context, ActivitySerializationContext)
        return codec

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        # Protobuf reads two messages in a row as one.
        binding = Payload(metadata={_SEALED_FOR: self._workflow}).SerializeToString()
        return [self._encrypt(each.SerializeToString() + binding) for each in payloads]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        decoded = [self.unseal(each, self._workflow) for each in payloads]
        if self._for_activity and activity_input_is_sealed.get() is not False:
            activity_input_is_sealed.set(all(SEALED in each.metadata for each in decoded))
        return decoded

    def unseal(self, payload: Payload, workflow: bytes) -> Payload:
        plain = _decrypt(self.keys, payload)
        if plain is payload:
            plain = copy.copy(payload)
            plain.metadata.pop(_SEALED_FOR, None)
        plain.metadata.pop(SEALED, None)
        if plain.metadata.pop(_SEALED_FOR, None) in (workflow, _ANY_WORKFLOW):
            plain.metadata[SEALED] = payload.data[-_TAG_BYTES:]
        return plain


def _short_id(workflow_id: str) -> bytes:
    return hashlib.sha256(workflow_id.encode()).digest()[:16]


class _FailureConverter(DefaultFailureConverter):
    """Reports a missing key as a worker that is not ready, so that the run waits instead of failing."""

    def to_failure(self, exception: BaseException, payload_converter: PayloadConverter, failure: Failure) -> None:
        missing = next((each for each in (exception, exception.__cause__) if isinstance(each, MissingKeyError)), None)
        if missing is None:
            # We raise these on purpose, and the engine's stack would only hide their message in the Temporal UI.
            if isinstance(exception, ApplicationError):
                exception.__traceback__ = None
            super().to_failure(exception, payload_converter, failure)
        else:
            # The message stays plain, because the other workers may lack this worker's key too.
            failure.message = str(missing)
            failure.application_failure_info.type = WORKER_NOT_READY


class _EncryptedFailureConverter(_FailureConverter):
    """Moves messages and stack traces into payloads, which the codec then encrypts."""

    def __init__(self) -> None:
        super().__init__(encode_common_attributes=True)


DATA_CONVERTER = DataConverter(_KeylessPayloadConverter, failure_converter_class=_FailureConverter)
"""The converter of a process that has no key."""


class _EncryptingConverter(DataConverter):
    def with_context(self, context: SerializationContext) -> Self:
        """Give only the codec its context. The SDK would build all the converters anew, several times a step."""
        if not isinstance(self.payload_codec, _SealingCodec):
            return self
        converter = copy.copy(self)
        object.__setattr__(converter, "payload_codec", self.payload_codec.with_context(context))
        return converter


def data_converter(seal: Seal | None = None) -> DataConverter:
    """Return the converter for this process. It encrypts with the environment's key, or else with the seal's."""
    keys = keyring().plus(bytes.fromhex(seal.key)) if seal else keyring()
    if keys.current is None:
        return DATA_CONVERTER
    if seal:
        _seal_keys[keys.ids[-1]] = keys
    codec = _SealingCodec(keys, seal) if seal else _EncryptionCodec(keys)
    return _EncryptingConverter(
        _PayloadConverter, payload_codec=codec, failure_converter_class=_EncryptedFailureConverter
    )


def seal_of(converter: DataConverter) -> Seal | None:
    return codec.seal if isinstance(codec := converter.payload_codec, _SealingCodec) else None


def payload_keys(client: Client) -> Keyring:
    """Return the keys with which this client encrypts and decrypts."""
    return codec.keys if isinstance(codec := client.data_converter.payload_codec, _EncryptionCodec) else Keyring()


def keys_for(data: bytes) -> Keyring:
    """Return the keys to decrypt a part of a history with."""
    return _seal_keys.get(key_id_of(data)) or keyring()


def owner_data(converter: DataConverter, payload: Payload, workflow_id: str) -> bytes | None:
    """Return a raw payload's plain data. On the embedded server, return `None` unless it is sealed for this run."""
    if not isinstance(codec := converter.payload_codec, _SealingCodec):
        return payload_data(payload)
    plain = codec.unseal(payload, _short_id(workflow_id))
    return plain.data if SEALED in plain.metadata else None


def payload_data(payload: Payload) -> bytes:
    """Return the plain data of a raw payload, which has not passed through the SDK's converter."""
    return _decrypt(keys_for(payload.data), payload).data if key_id_of(payload.data) else payload.data


def failure_message(failure: Failure) -> str:
    """Return the plain message of a raw failure."""
    try:
        return str(json.loads(payload_data(failure.encoded_attributes))["message"])
    except (ValueError, KeyError, TypeError):
        return failure.message


def _decrypt(keys: Keyring, payload: Payload) -> Payload:
    if key_id_of(payload.data) is None:
        return payload
    try:
        return Payload.FromString(keys.decrypt(payload.data))
    except DamagedValueError:
        # No worker can ever decrypt it, so every worker treats it like any other malformed input.
        return payload


def activity_argument(args: Sequence[Any]) -> Any:
    """Return the current activity's argument. A labelled local activity is dynamic, so its own is still encoded."""
    if not (args and isinstance(args[0], list)):
        return args[0] if args else None
    name = activity.info().activity_type
    if (kind := LABELLED_INPUTS.get(name.partition(" ")[0])) is None:
        raise ApplicationError(f"this worker has no activity {name}", type="NotFoundError")
    return activity.payload_converter().from_payload(args[0][0].payload, kind)
