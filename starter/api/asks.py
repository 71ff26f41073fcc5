"""The routes that list and answer asks."""

from fastapi import APIRouter, HTTPException, Response

from ...schemas.asks import approver_problem
from ...schemas.plan import ApprovalRules
from ...schemas.record import Ask, Receipt
from ...schemas.text import approver_key
from .desk import Approver
from .problems import documented
from .requests import Verdict

router = APIRouter(tags=["asks"])

_ANSWER_SECONDS = 45


@router.get("/asks")
async def list_asks(desk: Approver) -> list[Ask]:
    """The scope's open asks, oldest first. This needs no worker."""
    return [desk.office.redact.ask(ask) for ask in await desk.approvals()]


@router.get("/asks/{ask_id}")
async def read_ask(desk: Approver, ask_id: str) -> Ask:
    """One ask, open or closed."""
    return desk.office.redact.ask(await desk.ask(ask_id))


@router.post(
    "/asks/{ask_id}/answers",
    responses={
        202: {"model": Receipt, "description": "Temporal has it, and no worker has taken it up yet"},
        **documented(400, 409, 413, 415),
    },
)
async def answer_ask(desk: Approver, ask_id: str, body: Verdict, response: Response) -> Receipt:
    """Answer an ask, and learn what became of the answer. Given with a token, it is recorded as authenticated."""
    identity = desk.identity
    by = identity.caller.principal
    if body.by is not None and not identity.authenticated:
        by = body.by
    elif body.by is not None and approver_key(body.by) != approver_key(by):
        raise HTTPException(403, f'this token answers only as "{by}"; leave "by" out')
    receipt = await desk.patiently(desk.send(ask_id, {**dict(body), "by": by}), _ANSWER_SECONDS)
    if receipt is None:
        raise HTTPException(503, "what became of the answer is unknown; read the ask before you answer again")
    if receipt.state == "refused":
        raise HTTPException(403 if _is_about_who(receipt, by, identity.authenticated) else 409, receipt.message)
    response.status_code = 202 if receipt.state == "queued" else 200
    return receipt.model_copy(update={"ask": desk.office.redact.ask(receipt.ask)})


def _is_about_who(receipt: Receipt, by: str, authenticated: bool) -> bool:
    """Whether the run refused the person rather than the answer. A record does not show whom an ask excludes."""
    ask = receipt.ask
    gates = (ApprovalRules(approvers=ask.approvers, authenticated=ask.authenticated), ApprovalRules(excluded=by))
    return receipt.message in (approver_problem(gate, by, authenticated=authenticated) for gate in gates)
