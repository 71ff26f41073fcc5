"""Creates asks, and describes how they ended."""

import base64
import json
from typing import TYPE_CHECKING, Any

from ...runtime.store.values import Values
from ...schemas.asks import AskDetail, AskKind, AskRequest, AskResult, approver_problem
from ...schemas.contracts import WaitForAnswer
from ...schemas.plan import ApprovalRules
from ...schemas.text import clip
from ..context import StepContext
from ..once import stable_id

if TYPE_CHECKING:
    from ..services import Services

NEVER_EXPIRES = ApprovalRules(expires=None)
"""The rules of an ask for an operator. It never expires, because no default answer is safe."""

_SHOWN_CHARS = 1_500
_ID_CHARS = 10


async def create_ask(
    ctx: StepContext, kind: AskKind, rules: ApprovalRules, detail: AskDetail, *, starts: int = 0, **fields: Any
) -> WaitForAnswer:
    """Return the wait for a new ask of this step. `starts` and `fields` are further fields of the `AskRequest`."""
    step = ctx.step
    # After a Reset, finished calls ask nothing, so the count alone would give a used ask's id to a later call.
    progress = step.partial and step.partial.model_dump_json()
    seed = stable_id(step.run.key, step.asks, *ctx.visit, step.number, progress, starts)
    request = await new_ask(ctx.services, seed, kind, step.task, rules, detail)

    edited = step.approval if kind == "approval" else None
    # An edit counts as its author's approval of the new arguments. Nobody else has seen them.
    vote = edited and edited.vote
    votes = (vote,) if vote and not approver_problem(rules, vote.by, authenticated=vote.authenticated) else ()
    return WaitForAnswer(request.replace(edit=edited and edited.value, votes=votes, starts=starts, **fields))


async def new_ask(
    services: "Services", seed: str, kind: AskKind, task: str, rules: ApprovalRules, detail: AskDetail
) -> AskRequest:
    """Store an ask's content and return its request. `seed` is unique to the ask, and the same on each try."""
    values = services.values
    # The stored detail holds the tool and its arguments, or their digest, so its own digest stands for them.
    stored = await values.save_record(detail)
    ask_id = base64.b32encode(bytes.fromhex(stable_id(seed, kind, stored))).decode().lower()[:_ID_CHARS]
    await values.store.index_ask(ask_id, services.activity.workflow_id)
    return AskRequest(
        id=ask_id,
        kind=kind,
        task=task,
        tool=None if detail.provider is None else clip(f"{detail.provider}.{detail.tool}".rstrip("."), 200),
        question=clip(detail.question, _SHOWN_CHARS),
        preview=await _preview(values, detail, ask_id),
        detail=stored,
        digest=stored[:16],
        gate=rules,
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


def who_and_why(result: AskResult) -> str:
    """Return text such as ` by Ana: too much`."""
    vote = result.vote
    return f" by {(vote and vote.by) or 'an operator'}" + (f": {vote.reason}" if vote and vote.reason else "")


def why_refused(result: AskResult) -> str:
    """Say who refused an approval, and why."""
    if result.outcome == "expired":
        return "nobody approved it in time"
    if result.outcome == "denied":
        return f"an approver changed its arguments, and those are denied by {result.note}"
    return f"it was rejected{who_and_why(result)}"
