"""Converts Temporal's payloads and failures, and encrypts them when the environment has a key.

A worker that lacks a key must leave the run to a worker that has it. By default the SDK would fail the run, or give the
workflow a signal that it rejects now and accepts on replay.
"""

import json
from collections.abc import Sequence
from typing import Any

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.contrib.pydantic import PydanticJSONPlainPayloadConverter
from temporalio.converter import (
    CompositePayloadConverter,
    DataConverter,
    DefaultFailureConverter,
    DefaultPayloadConverter,
    EncodingPayloadConverter,
    JSONPlainPayloadConverter,
    PayloadCodec,
    PayloadConverter,
)
from temporalio.exceptions import ApplicationError

from ...schemas.base import Frozen
from ...schemas.contracts import LABELLED_INPUTS, WORKER_NOT_READY
from ..encryption import Keyring, key_id_of, keyring
from ..errors import DamagedValueError, MissingKeyError

_ENCRYPTED = "binary/encrypted"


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
        self._keys = keys

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        metadata = {"encoding": _ENCRYPTED.encode(), "encryption-key-id": (self._keys.current or "").encode()}
        return [Payload(metadata=metadata, data=self._keys.encrypt(each.SerializeToString())) for each in payloads]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [_decrypt(self._keys, each) for each in payloads]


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


def data_converter() -> DataConverter:
    """Return the converter for this process. It encrypts if the environment has a key."""
    if (keys := keyring()).current is None:
        return DATA_CONVERTER
    return DataConverter(
        _PayloadConverter, payload_codec=_EncryptionCodec(keys), failure_converter_class=_EncryptedFailureConverter
    )


def payload_data(payload: Payload) -> bytes:
    """Return the plain data of a raw payload, which has not passed through the SDK's converter."""
    return _decrypt(keyring(), payload).data if key_id_of(payload.data) else payload.data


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
