"""Open asks, and answering one. A signal cannot tell its sender that it was refused, so the result is read back."""

import logging
import secrets
import time
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError
from temporalio.service import RPCError, RPCStatusCode

from ...runtime.json_data import NotJsonError, to_jsonable
from ...runtime.store import StoreUnavailableError
from ...runtime.store.metadata import attest
from ...runtime.temporal.client import RPC_TIMEOUT
from ...schemas import limits
from ...schemas.asks import ATTESTED_NONCE, SIGNAL, AnswerSignal, AskDetail, OpenAsk, answer_problem
from ...schemas.errors import RefusedError, RunNotFoundError
from ...schemas.record import Ask, Receipt, RunRecord
from .reader import RunReader
from .record import RecordBuilder, describe_ask
from .snapshot import RunSnapshot

_READ_BACK_INTERVAL = 0.1
_READ_BACK_SECONDS = 30

_log = logging.getLogger("chainwright")


async def open_asks(lookout: RunReader) -> list[Ask]:
    # By the memo rather than a search attribute, which a cluster may lack.
    waiting = [each async for each in lookout.list("ExecutionStatus = 'Running'", 1_000) if each[1].waiting]
    ours = [(run, summary) for run, summary in waiting if summary.store == lookout.values.store.id]
    # The others may be another project's.
    if len(ours) < len(waiting) and (stranded := await lookout.stranded()):
        if not ours:
            raise StoreUnavailableError(stranded)
        _log.warning("warning: %s", stranded)
    found = [(run, ask) for run, summary in ours for ask in summary.waiting]
    details = await lookout.values.load_records(AskDetail, [ask.request.detail for _, ask in found]) if found else []
    asks = [await describe_ask(lookout.values, *each, detail) for each, detail in zip(found, details, strict=True)]
    return sorted(asks, key=lambda ask: ask.opened_at)


async def find_ask(lookout: RunReader, ask_id: str, reader: RecordBuilder) -> Ask:
    run_id = None if lookout.link.never_ran else await lookout.values.store.run_of_ask(ask_id)
    if run_id is not None:
        # Its run may have been deleted, or be one that the caller must not learn of.
        with lookout.link.reporting(), suppress(RunNotFoundError):
            _, record = await lookout.look(run_id, reader)
            if ask := _ask_in(record, ask_id):
                return ask
    # If the store has lost the ask, this names the loss.
    elif ask := next((each for each in await open_asks(lookout) if each.id == ask_id), None):
        return ask
    raise RunNotFoundError(f'there is no ask "{ask_id}"; `chainwright approvals` lists the open ones')


async def answer(lookout: RunReader, ask_id: str, fields: dict[str, Any], *, authenticated: bool = False) -> Receipt:
    """With `authenticated`, the caller vouches that the answer is from the person that it names."""
    reader = RecordBuilder()
    ask = await find_ask(lookout, ask_id, reader)
    # A rejection of what has been approved is sent all the same, so that the run's record has it among its refusals.
    if ask.outcome is not None and (ask.outcome, fields.get("action")) != ("approved", "reject"):
        return _too_late(ask)
    signal = _signal(
        {**fields, "ask": ask.id, "nonce": (ATTESTED_NONCE if authenticated else "") + secrets.token_hex(8)}
    )
    client = await lookout.link.active_client()
    if authenticated and ask.outcome is None:
        await attest(lookout.values.store, ask.run_id, ask.opened_at, signal)
    with lookout.link.reporting():
        try:
            await client.get_workflow_handle(ask.run_id).signal(SIGNAL, signal, rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            # The run has just ended, which the reading below will find.
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
    if ask.outcome is not None:
        return _too_late(ask)
    sent, give_up = datetime.now(UTC), time.monotonic() + _READ_BACK_SECONDS

    async with aclosing(lookout.follow(ask.run_id, reader, _READ_BACK_INTERVAL)) as looks:
        async for sighting, record in looks:
            ask = _ask_in(record, ask_id) or ask
            if receipt := _verdict(signal, ask, sighting, record, reader):
                return receipt
            if record.notice == lookout.no_worker or sighting.stuck or time.monotonic() > give_up:
                return _queued(signal, ask, sighting.summary.waiting, sent)
    return _too_late(ask)


def _signal(fields: dict[str, Any]) -> AnswerSignal:
    try:
        signal = AnswerSignal.model_validate(to_jsonable(fields))
    except NotJsonError as error:
        raise RefusedError(f"the answer cannot be sent: {error}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise RefusedError(f"the answer's {problem['loc'][0]} cannot be sent: {problem['msg']}") from None
    if len(signal.encode()) > limits.ANSWER_BYTES:
        raise RefusedError(f"an answer may take up to {limits.ANSWER_BYTES // limits.KIB} KiB")
    return signal


def _ask_in(record: RunRecord, ask_id: str) -> Ask | None:
    return next((ask for ask in record.approvals if ask.id == ask_id), None)


def _verdict(
    signal: AnswerSignal, ask: Ask, sighting: RunSnapshot, record: RunRecord, reader: RecordBuilder
) -> Receipt | None:
    """What became of the signal, once the run shows it."""
    waiting = sighting.summary.waiting
    held = [each for each in (*(closed.ask for closed in reader.closed), *waiting) if each.request.id == ask.id]
    if not any(vote.nonce == signal.nonce for each in held for vote in each.votes):
        if ask.outcome is not None:
            return _too_late(ask)
        refusal = next((each for each in sighting.summary.refusals if each.nonce == signal.nonce), None)
        return refusal and Receipt(state="refused", message=refusal.why, ask=ask)
    if ask.outcome is None:
        return Receipt(state="counted", message=f"{len(ask.answers)} of {ask.quorum} approvals so far", ask=ask)
    if ask.outcome == "denied":
        message = f"the edited arguments are denied by {ask.note}, so the call is not made"
        return Receipt(state="refused", message=message, ask=ask)
    if ask.outcome == "edited":
        if not (later := record.approvals[record.approvals.index(ask) + 1 :]):
            return None
        return Receipt(state="counted", message=f"the edit needs more approval, as ask {later[0].id}", ask=later[0])
    if ask.outcome in ("expired", "cancelled") or (ask.outcome == "rejected" and signal.action != "reject"):
        return Receipt(state="refused", message=f"it counted, but the ask was then {ask.outcome}", ask=ask)
    return Receipt(state="applied", message=ask.outcome, ask=ask)


def _too_late(ask: Ask) -> Receipt:
    last = ask.answers[-1].by if ask.answers and ask.outcome not in ("expired", "cancelled") else ""
    when = f" at {ask.closed_at:%Y-%m-%d %H:%M:%S} UTC" if ask.closed_at else ""
    return Receipt(state="refused", message=f"the ask is over: {ask.outcome}{last and f' by {last}'}{when}", ask=ask)


def _queued(signal: AnswerSignal, ask: Ask, waiting: tuple[OpenAsk, ...], sent: datetime) -> Receipt:
    """Where it is plain that a worker will refuse the answer, this says so now."""
    if ask.expires_at is not None and sent >= ask.expires_at:
        return Receipt(state="refused", message=f"the ask expired at {ask.expires_at:%Y-%m-%d %H:%M:%S} UTC", ask=ask)
    if waiting and (why := answer_problem(waiting, signal, authenticated=signal.claims_attestation)):
        return Receipt(state="refused", message=why, ask=ask)
    message = "Temporal has recorded it, and no worker has taken it up yet; it counts unless an earlier answer wins"
    return Receipt(state="queued", message=message, ask=ask)
