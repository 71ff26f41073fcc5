"""Encrypting what Temporal is given, and reading payloads that did not come through the SDK's converter.

A worker that lacks a key must leave the run to one that has it. Left to itself the SDK would fail the run, or hand the
workflow a signal that it refuses now and accepts on replay.
"""

import json
from collections.abc import Sequence
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.converter import DefaultFailureConverter, EncodingPayloadConverter, PayloadCodec, PayloadConverter

from ...schemas.contracts import WORKER_NOT_READY
from ..encryption import Keyring, key_id_of, keyring
from ..errors import DamagedValueError, MissingKeyError

_ENCODING = b"binary/encrypted"


def payload_data(payload: Payload) -> bytes:
    """A raw payload's data, encrypted or not."""
    return _decrypted(keyring(), payload).data if key_id_of(payload.data) else payload.data


def failure_message(failure: Failure) -> str:
    """A raw failure's message, encrypted or not."""
    try:
        return str(json.loads(payload_data(failure.encoded_attributes))["message"])
    except (ValueError, KeyError, TypeError):
        return failure.message


class Codec(PayloadCodec):
    def __init__(self, keys: Keyring) -> None:
        self._keys = keys

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        metadata = {"encoding": _ENCODING, "encryption-key-id": (self._keys.current or "").encode()}
        return [Payload(metadata=metadata, data=self._keys.encrypt(each.SerializeToString())) for each in payloads]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return [_decrypted(self._keys, each) for each in payloads]


def _decrypted(keys: Keyring, payload: Payload) -> Payload:
    if key_id_of(payload.data) is None:
        return payload
    try:
        return Payload.FromString(keys.decrypt(payload.data))
    except DamagedValueError:
        # No worker will ever open it, so all of them treat it alike: as any other input that makes no sense.
        return payload


class StillEncrypted(EncodingPayloadConverter):
    """Names the key that a process without a codec lacks, where the SDK would name an unknown encoding."""

    @property
    def encoding(self) -> str:
        return _ENCODING.decode()

    def to_payload(self, value: Any) -> Payload | None:
        return None

    def from_payload(self, payload: Payload, type_hint: type | None = None) -> Any:
        Keyring().decrypt(payload.data)
        raise RuntimeError("the payload is encrypted, but not by Chainwright")


class Failures(DefaultFailureConverter):
    def to_failure(self, exception: BaseException, payload_converter: PayloadConverter, failure: Failure) -> None:
        missing = next((each for each in (exception, exception.__cause__) if isinstance(each, MissingKeyError)), None)
        if missing is None:
            super().to_failure(exception, payload_converter, failure)
        else:
            # In plain text, since the others may lack this worker's key as it lacks theirs.
            failure.message = str(missing)
            failure.application_failure_info.type = WORKER_NOT_READY


class EncryptedFailures(Failures):
    """Messages and stack traces become payloads, which the codec then encrypts."""

    def __init__(self) -> None:
        super().__init__(encode_common_attributes=True)
