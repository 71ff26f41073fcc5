"""Listing asks (a run's requests for human input) and answering them.

An answer is a Temporal signal. A signal has no reply, so the sender polls the run to learn whether it took effect.
"""

import logging
import secrets
import time
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError
from temporalio.service import RPCError

from ...runtime.json_data import NotJsonError, to_jsonable
from ...runtime.store import StoreUnavailableError
from ...runtime.store.metadata import attest
from ...runtime.temporal.client import RPC_TIMEOUT, is_not_found, summary_of
from ...schemas import limits
from ...schemas.asks import ATTESTED_NONCE, SIGNAL, AnswerSignal, AskDetail, OpenAsk, answer_problem
from ...schemas.errors import RefusedError, RunNotFoundError
from ...schemas.record import Ask, Receipt, RunListing, RunRecord
from ...schemas.text import utc_time
from .reader import MAX_PAGE_SIZE, RunReader
from .record import RecordBuilder, describe_ask
from .snapshot import RunSnapshot

_POLL_INTERVAL = 0.1
_POLL_SECONDS = 30

_log = logging.getLogger("chainwright")


async def waiting_asks(reader: RunReader) -> list[tuple[RunListing, OpenAsk]]:
    """Return the open asks of all runs as their memos have them, oldest first. This loads no value."""
    # This filters by memo, because a cluster may lack the search attributes.
    waiting = [each async for each in reader.list("ExecutionStatus = 'Running'", MAX_PAGE_SIZE) if each[1].waiting]
    ours = [(run, summary) for run, summary in waiting if summary.store == reader.values.store.id]
    # A run with another store is an error only if it belongs to this project.
    if len(ours) < len(waiting) and (stranded := await reader.stranded_runs_error()):
        if not ours:
            raise StoreUnavailableError(stranded)
        _log.warning("warning: %s", stranded)
    found = [(run, ask) for run, summary in ours for ask in summary.waiting]
    return sorted(found, key=lambda each: each[1].opened_at)


async def open_asks(reader: RunReader) -> list[Ask]:
    """Return the open asks of all runs with their content, oldest first."""
    found = await waiting_asks(reader)
    details = await reader.values.load_records(AskDetail, [ask.request.detail for _, ask in found]) if found else []
    return [await describe_ask(reader.values, *each, detail) for each, detail in zip(found, details, strict=True)]


async def still_open(reader: RunReader, ask: Ask) -> OpenAsk | None:
    """Return an ask as its run holds it, with all of its rules, or `None` if it has closed."""
    with reader.connection.translate_errors():
        waiting = summary_of(await reader.describe(ask.run_id)).waiting
    return next((each for each in waiting if each.request.id == ask.id), None)


async def find_ask(reader: RunReader, ask_id: str, builder: RecordBuilder | None = None) -> Ask:
    """Return an open or closed ask, or raise `RunNotFoundError`."""
    run_id = None if reader.connection.never_ran else await reader.values.store.run_of_ask(ask_id)
    if run_id is not None:
        # The run may have been deleted, or belong to another scope.
        with reader.connection.translate_errors(), suppress(RunNotFoundError):
            _, record = await reader.read(run_id, builder)
            if ask := _ask_in(record, ask_id):
                return ask
    # If the store was lost, `open_asks` raises an error that says so.
    elif ask := next((each for each in await open_asks(reader) if each.id == ask_id), None):
        return ask
    raise RunNotFoundError(f'there is no ask "{ask_id}"; `chainwright approvals` lists the open ones')


async def answer(
    reader: RunReader,
    ask_id: str,
    fields: dict[str, Any],
    *,
    authenticated: bool = False,
    wait_for_worker: bool = False,
) -> Receipt:
    """Send an answer with the `AnswerSignal` fields in `fields`, and return what became of it.

    Set `authenticated` only after verifying that the answer is from the person it names. Set `wait_for_worker` if a
    worker is known to be running: when it is slow, the receipt would otherwise be `queued`.
    """
    builder = RecordBuilder()
    ask = await find_ask(reader, ask_id, builder)
    # A late rejection of an approved ask is still sent, so that the run's record lists it among its refusals.
    if ask.outcome is not None and (ask.outcome, fields.get("action")) != ("approved", "reject"):
        return _late_receipt(ask)
    signal = _checked_signal(
        {**fields, "ask": ask.id, "nonce": (ATTESTED_NONCE if authenticated else "") + secrets.token_hex(8)}
    )
    client = await reader.connection.writable_client()
    if authenticated and ask.outcome is None:
        await attest(reader.values.store, ask.run_id, ask.opened_at, signal)
    with reader.connection.translate_errors():
        try:
            await client.get_workflow_handle(ask.run_id).signal(SIGNAL, signal, rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            # The run has just ended, which the polling below will find.
            if not is_not_found(error):
                raise
    if ask.outcome is not None:
        return _late_receipt(ask)
    sent, deadline = datetime.now(UTC), time.monotonic() + _POLL_SECONDS

    async with aclosing(reader.follow(ask.run_id, _POLL_INTERVAL, builder=builder)) as polls:
        async for snapshot, record in polls:
            ask = _ask_in(record, ask_id) or ask
            if receipt := _receipt_for(signal, ask, snapshot, record, builder):
                return receipt
            no_worker = not wait_for_worker and record.notice == reader.no_worker_notice
            if no_worker or snapshot.stuck or time.monotonic() > deadline:
                return _queued_receipt(signal, ask, snapshot.summary.waiting, sent)
    return _late_receipt(ask)


def _checked_signal(fields: dict[str, Any]) -> AnswerSignal:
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


def _receipt_for(
    signal: AnswerSignal, ask: Ask, snapshot: RunSnapshot, record: RunRecord, builder: RecordBuilder
) -> Receipt | None:
    """Return the receipt for a signal, or None if the run does not show its effect yet."""
    waiting = snapshot.summary.waiting
    matching = [
        each for each in (*(closed.ask for closed in builder.closed_asks), *waiting) if each.request.id == ask.id
    ]
    if not any(vote.nonce == signal.nonce for each in matching for vote in each.votes):
        if ask.outcome is not None:
            return _late_receipt(ask)
        refusal = next((each for each in snapshot.summary.refusals if each.nonce == signal.nonce), None)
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


def _late_receipt(ask: Ask) -> Receipt:
    last = ask.answers[-1].by if ask.answers and ask.outcome not in ("expired", "cancelled") else ""
    when = f" at {utc_time(ask.closed_at)}" if ask.closed_at else ""
    return Receipt(state="refused", message=f"the ask is over: {ask.outcome}{last and f' by {last}'}{when}", ask=ask)


def _queued_receipt(signal: AnswerSignal, ask: Ask, waiting: tuple[OpenAsk, ...], sent: datetime) -> Receipt:
    """Return the receipt for a signal that no worker has handled. Predict a refusal where it is certain."""
    if ask.expires_at is not None and sent >= ask.expires_at:
        return Receipt(state="refused", message=f"the ask expired at {utc_time(ask.expires_at)}", ask=ask)
    if waiting and (why := answer_problem(waiting, signal, authenticated=signal.claims_attestation, at=sent)):
        return Receipt(state="refused", message=why, ask=ask)
    message = "Temporal has recorded it, and no worker has taken it up yet; it counts unless an earlier answer wins"
    return Receipt(state="queued", message=message, ask=ask)
