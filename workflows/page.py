"""What the Temporal web UI shows of a run, as Markdown. Text from chains, models, tools and signals stays in code."""

import json

from ..schemas.asks import ACTIONS, SIGNAL, Action, OpenAsk
from ..schemas.contracts import Summary
from ..schemas.text import as_markdown, as_markdown_block

_TITLES = {
    "approval": "Waiting for approval",
    "question": "Waiting for an answer",
    "unknown_outcome": "Outcome unknown",
    "failure": "Paused on a failure",
    "lost_worker": "A call keeps losing its worker",
}


def details(summary: Summary) -> str:
    task = f", task {as_markdown(summary.task)}" if summary.task and not summary.status.finished else ""
    parts = [f"Chain {as_markdown(summary.chain)}{task}: **{summary.status.value.replace('_', ' ').lower()}**"]
    if summary.failure:
        parts.append(as_markdown_block(summary.failure.message[:2_000]))
    if summary.refusals and not summary.status.finished:
        parts += ["**The last refused answer**", as_markdown_block(summary.refusals[-1].why)]
    if summary.waiting and not summary.status.finished:
        parts += _ask(summary.waiting)
    return "\n\n".join(parts)


def _ask(ask: OpenAsk) -> list[str]:
    request, gate = ask.request, ask.request.gate
    facts = [f"Ask `{request.id}`"]
    if gate.approvers:
        facts.append(f"approvers: {', '.join(map(as_markdown, gate.approvers[:20]))}")
    if gate.quorum > 1:
        facts.append(f"{len(ask.votes)} of {gate.quorum} approvals")
    if ask.expires_at:
        facts.append(f"expires {ask.expires_at:%Y-%m-%d %H:%M} UTC")
    first, *others = ACTIONS[request.kind]
    return [
        f"### {_TITLES[request.kind]}",
        as_markdown_block("\n".join(filter(None, (request.question, request.preview)))),
        "; ".join(facts) + ".",
        f"Send the signal `{SIGNAL}` with this data"
        + "".join(f", or with the action `{each}`" for each in others)
        + ":",
        as_markdown_block(_payload(ask, first)),
    ]


def _payload(ask: OpenAsk, action: Action) -> str:
    # `by` is left blank so that pasting it unchanged cannot put a placeholder on record as someone's name.
    payload = {"ask": ask.request.id, "action": action, "by": "", "reason": "", "digest": ask.request.digest}
    return json.dumps(payload | ({"value": None} if action == "answer" else {}))
