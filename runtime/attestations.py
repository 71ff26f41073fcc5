"""The HTTP API's word that it authenticated an answer.

A signal cannot carry that word, since anyone in the Temporal namespace can copy whatever a signal holds. Nor can a
stored value: they can have any bytes stored as an input. So it is kept as the result of a claim, which only a process
with the store can write, under a name that covers the run, one opening of one ask, and all of the answer.
"""

import json
from datetime import datetime

from ..schemas.asks import AnswerSignal
from .store import Store, digest_of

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
