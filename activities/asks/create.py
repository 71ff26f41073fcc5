"""Creates asks, and describes how they ended."""

import base64
from typing import TYPE_CHECKING, Any

from ...runtime.secrets import without_secrets
from ...schemas.asks import UNNAMED, AskDetail, AskKind, AskRequest, AskResult, approver_problem
from ...schemas.contracts import WaitForAnswer
from ...schemas.plan import ApprovalRules
from ...schemas.text import clip
from ..context import StepContext
from ..once import stable_id
from .preview import preview_of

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
    edited = step.approval if kind == "approval" else None
    vote = edited and edited.vote
    rules = rules.escalated() if vote and vote.escalated else rules
    request = await new_ask(ctx.services, seed, kind, step.task, rules, detail)

    # An edit counts as its author's approval of the new arguments. Nobody else has seen them.
    votes = (vote,) if vote and not approver_problem(rules, vote.by, authenticated=vote.authenticated) else ()
    return WaitForAnswer(request.replace(edit=edited and edited.value, votes=votes, starts=starts, **fields))


async def new_ask(
    services: "Services", seed: str, kind: AskKind, task: str, rules: ApprovalRules, detail: AskDetail
) -> AskRequest:
    """Store an ask's content and return its request. `seed` is unique to the ask, and the same on each try."""
    values = services.values
    # The stored detail holds the tool and its arguments, or their digest, so its own digest stands for them.
    stored = await values.save_record(detail)
    ask_id = (
        base64.b32encode(bytes.fromhex(stable_id(seed, kind, stored, *services.ask_secret)))
        .decode()
        .lower()[:_ID_CHARS]
    )
    await values.store.index_ask(ask_id, services.activity.workflow_id)
    return AskRequest(
        id=ask_id,
        kind=kind,
        task=task,
        tool=None if detail.provider is None else clip(f"{detail.provider}.{detail.tool}".rstrip("."), 200),
        question=clip(detail.question, _SHOWN_CHARS),
        detail=stored,
        digest=stored[:16],
        gate=rules,
        arguments=detail.arguments and preview_of((await values.load(detail.arguments)).as_json()),
        fixed_args=preview_of(without_secrets(detail.fixed_args, only_certain=True)) if detail.fixed_args else None,
        answer_schema=preview_of(detail.value_schema) if detail.value_schema and kind != "approval" else None,
        labels_types=services.labels_types,
    )


def who_and_why(result: AskResult) -> str:
    """Return text such as ` by Ana: too much`."""
    vote = result.vote
    return f" by {(vote and vote.by) or UNNAMED}" + (f": {vote.reason}" if vote and vote.reason else "")


def why_refused(result: AskResult) -> str:
    """Say who refused an approval, and why."""
    if result.outcome == "expired":
        return "nobody approved it in time"
    if result.outcome == "denied":
        return f"an approver changed its arguments, and those are denied by {result.note}"
    return f"it was rejected{who_and_why(result)}"
