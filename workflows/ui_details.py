"""The Markdown that the Temporal UI shows for a run. Text from chains, models, tools and signals is quoted as code."""

import json

from ..schemas.asks import ACTIONS, SIGNAL, AskKind, OpenAsk, RefusedAnswer
from ..schemas.contracts import RunSummary
from ..schemas.text import as_markdown, as_markdown_block, clip

_TITLES: dict[AskKind, str] = {
    "approval": "Waiting for approval",
    "question": "Waiting for an answer",
    "unknown_outcome": "Outcome unknown",
    "failure": "Paused on a failure",
    "lost_worker": "A call keeps losing its worker",
}
_RESOLVE = "Set `action` to `retry`, to `fail`, or to `done` with the result in `value`."
_ADVICE: dict[AskKind, str] = {
    "approval": "To refuse, change `approve` to `reject`.",
    "question": "Put your answer in `value`.",
    "unknown_outcome": _RESOLVE,
    "failure": _RESOLVE,
    "lost_worker": _RESOLVE,
}
_ERROR_CHARS = 2_000
_NAMES = 20


def details(summary: RunSummary) -> str:
    live = not summary.status.finished
    asks = summary.waiting if live else ()
    ask = asks[0] if asks else None
    task = summary.task if live else summary.failure and summary.failure.task
    place = {
        "Simulation" if summary.simulation else "Chain": summary.chain,
        "task": task,
        "tool": ask and ask.request.tool,
    }
    parts = [
        f"### {_TITLES[ask.request.kind] if ask else summary.status.value.capitalize()}",
        ", ".join(f"{what} {_name(name)}" for what, name in place.items() if name),
    ]
    if summary.failure:
        parts.append(as_markdown_block(clip(summary.failure.message, _ERROR_CHARS)))
    for ask in asks:
        parts += [as_markdown_block(text) for text in (ask.request.question, ask.request.preview) if text]
        parts += [_approval_rules(ask), *_how_to_answer(ask)]
    if live and summary.child:
        parts.append(f"It is running the simulation task {_name(summary.child)}, whose own page has its asks.")
    if live and summary.refusals:
        # This goes first, since whoever has just sent the answer is looking for its result.
        parts[:0] = _refusal(summary.refusals[-1])
    return "\n\n".join(filter(None, parts))


def _name(text: str) -> str:
    """Return the name as inline code, so that it cannot be mistaken for the page's own text."""
    shown = as_markdown(text)
    return shown if shown.startswith("`") else f"`{shown}`"


def _names(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES} more" if len(names) > _NAMES else ""
    return ", ".join(map(_name, names[:_NAMES])) + more


def _refusal(refusal: RefusedAnswer) -> list[str]:
    sender = f" from {_name(refusal.by)}" if refusal.by else ""
    ask = f" to {_name(refusal.ask)}" if refusal.ask else ""
    return [f"**Last refused answer**{sender}{ask}:", as_markdown_block(refusal.why)]


def _approval_rules(ask: OpenAsk) -> str:
    rules, sentences = ask.request.gate, []
    if rules.approvers:
        sentences.append(f"Approvers: {_names(list(rules.approvers))}.")
    if rules.quorum > 1:
        voters = f", from {_names([vote.by for vote in ask.votes])}" if ask.votes else ""
        sentences.append(f"It has {len(ask.votes)} of {rules.quorum} approvals{voters}.")
    if ask.expires_at:
        sentences.append(f"Expires {ask.expires_at:%Y-%m-%d %H:%M} UTC.")
    return " ".join(sentences)


def _how_to_answer(ask: OpenAsk) -> list[str]:
    request = ask.request
    if request.gate.authenticated:
        return [
            f"Ask `{request.id}` takes only authenticated answers, so a signal from this page would be refused. "
            f"Send yours to `POST /asks/{request.id}/answers` of the HTTP API."
        ]
    # An operator must choose an action for an unknown outcome, so pasting this unchanged must not run it again.
    action = "" if "retry" in ACTIONS[request.kind] else ACTIONS[request.kind][0]
    # `by` is left blank so that pasting it unchanged cannot put a placeholder on record as someone's name.
    payload = {"ask": request.id, "action": action, "by": "", "reason": ""}
    payload |= {"digest": request.digest} | ({} if request.kind == "approval" else {"value": None})
    return [
        f"Choose **More Actions > Send a Signal > Custom**, name it `{SIGNAL}`, and paste this with your name in `by`. "
        + _ADVICE[request.kind],
        as_markdown_block(json.dumps(payload).replace(', "by"', ',\n "by"').replace(', "digest"', ',\n "digest"')),
    ]
