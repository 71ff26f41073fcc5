"""Small records beside a store's values: the namespaces that use it, used run ids, and authenticated answers."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import TypeVar

from pydantic import ValidationError

from ...schemas.asks import AnswerSignal
from ...schemas.base import Frozen
from ...schemas.errors import RefusedError
from . import DamagedValueError, Store, digest_of

RUN_IDS = "ids"
ATTESTATIONS = "attestations"
# Every call's result is JSON and this is not, so even a run whose key is "attestations" cannot forge one.
_ATTESTED = b"attested"

Record = TypeVar("Record", bound=Frozen)


class Tenant(Frozen):
    """A namespace and task queue whose runs use the store. `gc` sees one namespace, so it must know of any others."""

    namespace_id: str
    """Unlike the namespace's name, this differs between two servers."""
    namespace: str
    address: str
    task_queue: str

    @property
    def key(self) -> str:
        return digest_of(f"{self.namespace_id} {self.task_queue}".encode())[:16]


class RunIdRecord(Frozen):
    """Records that a run id has been used, for longer than Temporal's retention keeps the run.

    A worker writes it as the run starts, before any call. So an id without a record has had no effect and may be
    started, no matter when a client or a worker was killed, and an id with a record is never started again.
    """

    run: str
    key: str | None = None
    """The key of the run's calls, which tells it from a later workflow with the same id."""
    forgotten: bool = False
    """Whether `gc` has found the run gone from Temporal. If so, the run ended before this record was last written."""


class IdTakenError(RefusedError):
    """An earlier run has this id, and cannot be returned in place of a new one."""


class ForgottenRunError(IdTakenError):
    """A run was started with this id, and Temporal no longer has it."""


async def save_tenant(store: Store, tenant: Tenant) -> None:
    if await store.backend.read(file := f"tenants/{tenant.key}") is None:
        await store.backend.write(file, tenant.encode())


async def load_tenants(store: Store) -> list[Tenant]:
    files = await store.backend.list_files("tenants")
    return [tenant for file in files if (tenant := await read_metadata(store, file.name, Tenant))]


async def delete_tenant(store: Store, key: str) -> None:
    if key not in (keys := [tenant.key for tenant in await load_tenants(store)]):
        raise RefusedError(f'the value store has no tenant "{key}"; it has {", ".join(keys) or "none"}')
    await store.backend.delete([f"tenants/{key}"])


async def record_run_id(store: Store, namespace_id: str, run_id: str, key: str | None = None) -> None:
    await store.backend.write(_run_id_path(namespace_id, run_id), RunIdRecord(run=run_id, key=key).encode())


async def read_run_id(store: Store, namespace_id: str, run_id: str) -> RunIdRecord | None:
    return await read_metadata(store, _run_id_path(namespace_id, run_id), RunIdRecord)


async def is_run_id_used(store: Store, namespace_ids: Iterable[str], run_id: str) -> bool:
    return any([await store.backend.read(_run_id_path(each, run_id)) is not None for each in namespace_ids])


async def is_first_use(store: Store, sealed: bytes, user: bytes) -> bool:
    """Record who uses a sealed payload, and return whether nobody else has. `gc` keeps these records."""
    async with store.claim("used", name := digest_of(sealed)[:32]):
        if (first := await store.backend.read(f"used/{name}")) is None:
            await store.backend.write(f"used/{name}", user)
    return first in (None, user)


async def read_metadata(store: Store, file: str, model: type[Record]) -> Record | None:
    """Return the record in a file, or `None` if there is no such file."""
    content = await store.backend.read(file)
    try:
        return None if content is None else model.model_validate_json(content)
    except ValidationError:
        raise DamagedValueError(f"{store.location}/{file} is damaged") from None


async def attest(store: Store, run_id: str, opened_at: datetime, signal: AnswerSignal) -> None:
    """Store proof that the HTTP API authenticated this answer to the ask that opened at this time.

    The signal cannot carry the proof, because anyone in the namespace can copy a signal. Nor can a stored value,
    because they can have any bytes stored as a run's input. Only a process with access to the store can write the
    result of a claim, so the proof is one, under a name that covers the run, the ask and the whole answer.
    """
    async with store.claim(ATTESTATIONS, _attestation_name(run_id, opened_at, signal)) as claim:
        await claim.finish(_ATTESTED)


async def is_attested(store: Store, run_id: str, opened_at: datetime, signal: AnswerSignal) -> bool:
    """Return whether `attest` was called for exactly this answer."""
    if not signal.claims_attestation:
        return False
    async with store.claim(ATTESTATIONS, _attestation_name(run_id, opened_at, signal)) as claim:
        return await claim.result() == _ATTESTED


def _run_id_path(namespace_id: str, run_id: str) -> str:
    # The namespace is part of the name, because projects with separate servers may share a store and use the same ids.
    name = digest_of(f"{namespace_id} {run_id}".encode())[:32]
    return f"{RUN_IDS}/{name[:2]}/{name}"


def _attestation_name(run_id: str, opened_at: datetime, signal: AnswerSignal) -> str:
    covered = [run_id, opened_at.timestamp(), signal.model_dump(exclude_defaults=True)]
    return digest_of(json.dumps(covered, sort_keys=True).encode())
