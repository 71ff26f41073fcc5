"""The ids under which runs have begun. Temporal forgets a run after the namespace's retention, and the store does not.

The worker writes an id's record as the run begins, before any call. So an id with no record has had no effect and may
be started, whenever a client or a worker was killed, and an id with a record is never started again.
"""

from collections.abc import Iterable

from pydantic import ValidationError

from ..schemas.base import Frozen
from ..schemas.errors import RefusedError
from .store import DamagedValueError, Store, digest_of

FOLDER = "ids"


class IdTakenError(RefusedError):
    """An earlier run has the id, and cannot be given in place of a new one."""


class ForgottenRunError(IdTakenError):
    """A run has begun under the id, and Temporal no longer has it."""


class UsedId(Frozen):
    run: str
    forgotten: bool = False
    """`gc` has found the run gone from Temporal. So it ended before the record was last written."""


async def remember_id(store: Store, namespace_id: str, run_id: str) -> None:
    await store.medium.write(_file(namespace_id, run_id), UsedId(run=run_id).encode())


async def is_used(store: Store, namespace_ids: Iterable[str], run_id: str) -> bool:
    return any([await store.medium.read(_file(each, run_id)) is not None for each in namespace_ids])


async def read_record(store: Store, file: str) -> UsedId | None:
    content = await store.medium.read(file)
    try:
        return None if content is None else UsedId.model_validate_json(content)
    except ValidationError:
        raise DamagedValueError(f"{store.place}/{file} is damaged") from None


def _file(namespace_id: str, run_id: str) -> str:
    # Projects that share a store, each with its own server, may use the same ids.
    name = digest_of(f"{namespace_id} {run_id}".encode())[:32]
    return f"{FOLDER}/{name[:2]}/{name}"
