"""The ids under which runs have begun. Temporal forgets a run after the namespace's retention, and the store does not.

The worker writes an id's record as the run begins, before any call. So an id with no record has had no effect and may
be started, whenever a client or a worker was killed, and an id with a record is never started again.
"""

import json
from collections.abc import Iterable
from datetime import datetime

from pydantic import ValidationError

from ...schemas.asks import AnswerSignal
from ...schemas.base import Frozen
from ...schemas.errors import RefusedError
from . import DamagedValueError, Store, digest_of

RUN_IDS = "ids"


class IdTakenError(RefusedError):
    """An earlier run has the id, and cannot be given in place of a new one."""


class ForgottenRunError(IdTakenError):
    """A run has begun under the id, and Temporal no longer has it."""


class RunIdRecord(Frozen):
    run: str
    forgotten: bool = False
    """`gc` has found the run gone from Temporal. So it ended before the record was last written."""


async def record_run_id(store: Store, namespace_id: str, run_id: str) -> None:
    await store.backend.write(_file(namespace_id, run_id), RunIdRecord(run=run_id).encode())


async def is_run_id_used(store: Store, namespace_ids: Iterable[str], run_id: str) -> bool:
    return any([await store.backend.read(_file(each, run_id)) is not None for each in namespace_ids])


async def load_run_id(store: Store, file: str) -> RunIdRecord | None:
    content = await store.backend.read(file)
    try:
        return None if content is None else RunIdRecord.model_validate_json(content)
    except ValidationError:
        raise DamagedValueError(f"{store.location}/{file} is damaged") from None


def _file(namespace_id: str, run_id: str) -> str:
    # Projects that share a store, each with its own server, may use the same ids.
    name = digest_of(f"{namespace_id} {run_id}".encode())[:32]
    return f"{RUN_IDS}/{name[:2]}/{name}"


_FOLDER = "attestations"
# Not JSON, unlike a call's result, so not even a run that chose the folder's name as its key can store it.
_WORD = b"attested"


async def attest(store: Store, run_id: str, opened_at: datetime, signal: AnswerSignal) -> None:
    async with store.claim(_FOLDER, _name(run_id, opened_at, signal)) as claim:
        await claim.finish(_WORD)


async def is_attested(store: Store, run_id: str, opened_at: datetime, signal: AnswerSignal) -> bool:
    if not signal.claims_attestation:
        return False
    async with store.claim(_FOLDER, _name(run_id, opened_at, signal)) as claim:
        return await claim.result() == _WORD


def _name(run_id: str, opened_at: datetime, signal: AnswerSignal) -> str:
    facts = [run_id, opened_at.timestamp(), signal.model_dump(exclude_defaults=True)]
    return digest_of(json.dumps(facts, sort_keys=True).encode())
