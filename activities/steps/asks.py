"""Drawing up an ask, and reading how one ended."""

import base64
import json

from temporalio import activity

from ...runtime.values import Values
from ...schemas.asks import AskDetail, AskKind, Request, Settlement, why_not
from ...schemas.plan import Gate
from ...schemas.text import clip
from ..calls import name_of
from .scene import Work

UNTIL_ANSWERED = Gate(expires=None)
"""For troubles: no answer is safe enough to be given by a clock."""

_SHOWN_CHARS = 1_500
_ID_CHARS = 10


async def draw_up(work: Work, kind: AskKind, gate: Gate, detail: AskDetail, *, starts: int = 0) -> Request:
    """An ask of a chain's attempt."""
    attempt = work.attempt
    # After a Reset, finished calls ask nothing, so the count alone would give a spent ask's id to a later call.
    progress = attempt.partial and attempt.partial.model_dump_json()
    seed = name_of(attempt.run.key, attempt.asks, *work.place, attempt.number, progress, starts)
    request = await request_for(work.scene.values, seed, kind, attempt.task, gate, detail)

    edited = attempt.approval if kind == "approval" and attempt.approval else None
    # An edit is its author's approval of the new arguments. Nobody else has seen them.
    vote = edited and edited.vote
    votes = (vote,) if vote and not why_not(gate, vote.by, authenticated=vote.authenticated) else ()
    return request.model_copy(update={"edit": edited and edited.value, "votes": votes, "starts": starts})


async def request_for(values: Values, seed: str, kind: AskKind, task: str, gate: Gate, detail: AskDetail) -> Request:
    """`seed` differs for every ask of every run, and is the same on each try."""
    # The stored detail holds the tool and its arguments, or their digest, so its own digest stands for them.
    stored = await values.save_record(detail)
    ask_id = base64.b32encode(bytes.fromhex(name_of(seed, kind, stored))).decode().lower()[:_ID_CHARS]
    await values.store.note_ask(ask_id, activity.info().workflow_id or "")
    return Request(
        id=ask_id,
        kind=kind,
        task=task,
        tool=None if detail.provider is None else clip(f"{detail.provider}.{detail.tool}".rstrip("."), 200),
        question=clip(detail.question, _SHOWN_CHARS),
        preview=await _preview(values, detail, ask_id),
        detail=stored,
        digest=stored[:16],
        gate=gate,
    )


async def _preview(values: Values, detail: AskDetail, ask_id: str) -> str:
    lines = []
    if detail.arguments is not None:
        lines.append(json.dumps((await values.load(detail.arguments)).as_json(), ensure_ascii=False))
    if detail.fixed_args:
        lines.append(f"with the fixed args {json.dumps(detail.fixed_args, ensure_ascii=False)}")
    text = "\n".join(lines)
    cut = f"\nThis is not all: `chainwright approvals {ask_id}` shows the rest." if len(text) > _SHOWN_CHARS else ""
    return clip(text, _SHOWN_CHARS) + cut


def who_and_why(settlement: Settlement) -> str:
    """Such as ` by Ana: too much`."""
    vote = settlement.vote
    return f" by {(vote and vote.by) or 'an operator'}" + (f": {vote.reason}" if vote and vote.reason else "")
