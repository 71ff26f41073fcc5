"""The Markdown that the Temporal UI shows for a run. Text from chains, models, tools and signals is quoted as code."""

import json
import shlex
from collections.abc import Sequence
from urllib.parse import quote

from ..schemas.asks import ACTIONS, SIGNAL, TITLES, UNNAMED, ClosedAsk, OpenAsk, Preview, RefusedAnswer, inbox_link
from ..schemas.budget import flag_of
from ..schemas.details import LiveState
from ..schemas.events import WaitState
from ..schemas.summary import RunSummary
from ..schemas.text import as_markdown, as_markdown_block, as_markdown_json, clip, list_names, utc_time

_RESOLVE = "Set `action` to `retry`, to `fail`, or to `done` with the result in `value`."
_ADVICE = {"approval": "To refuse, change `approve` to `reject`.", "question": "Put your answer in `value`."}
_HOW_TO_EDIT = "To edit, add `value` with all the arguments: copy them from above, and change what you need to."
_STOPPED = {"TERMINATED": "Terminated", "TIMED_OUT": "Timed out"}
_ERROR_CHARS = 2_000
_CHILDREN = 10


def details(summary: RunSummary, decided: Sequence[ClosedAsk], live: LiveState) -> str:
    """Return the run's Current Details. `decided` has its last few closed asks, oldest first."""
    if live.execution == "CONTINUED_AS_NEW":
        return f"### Continued as new\n\nThis is an earlier part of the run. Its newest part is {_link(live.run_id)}."
    if live.execution in _STOPPED:
        parts = [f"### {_STOPPED[live.execution]}", _place(summary, summary.task)]
        parts.append("It was stopped in Temporal. It takes no more answers, and a call that it had begun may have run.")
    elif summary.status.finished:
        parts = _ended(summary, live.run_id)
    else:
        parts = _running(summary, live)
    if decided:
        parts += ["#### Decisions", *(part for closed in reversed(decided) for part in _decision(closed))]
    return "\n\n".join(filter(None, parts))


def failure_message(summary: RunSummary, run_id: str) -> str:
    """Return the plain text of a failed workflow's result: the task, the cause and what to do next."""
    assert summary.failure is not None
    task, message = summary.failure.task, summary.failure.message
    place = f'task "{task}": ' if task and f'"{task}"' not in message else ""
    return f"{place}{message}. " + ": ".join(_next_step(summary, run_id))


def _next_step(summary: RunSummary, run_id: str) -> tuple[str, str]:
    """Return advice for a run that has ended without a result, and the command that it leads up to."""
    run, failure = shlex.quote(run_id), summary.failure
    if summary.parent:
        return "Its parent decides what follows, and a retry of that resumes it", _status(summary.parent)
    if summary.position is None:
        return "It cannot be resumed, so fix the cause and start it again. For its record", _status(run_id)
    if failure and failure.limit:
        return "To go on with a higher limit", f"chainwright retry {run} {flag_of(failure.limit)} LIMIT"
    return "This resumes it, or says why it cannot and how to fork it", f"chainwright retry {run}"


def _status(run_id: str) -> str:
    return f"chainwright status {shlex.quote(run_id)}"


def _ended(summary: RunSummary, run_id: str) -> list[str]:
    failure = summary.failure
    parts = [f"### {summary.status.value.capitalize()}", _place(summary, failure and failure.task)]
    if failure:
        advice, command = _next_step(summary, run_id)
        parts += [as_markdown_block(clip(failure.message, _ERROR_CHARS)), f"{advice}:\n{_name(command)}"]
    return parts


def _running(summary: RunSummary, live: LiveState) -> list[str]:
    first = summary.waiting[0].request if summary.waiting else None
    child_waits = not first and any(child.waiting for child in live.children.values())
    title = "A child workflow waits for a person" if child_waits else _title(summary)
    if not (first or child_waits) and any(child.wait for child in live.children.values()):
        title = "A child workflow is waiting"
    # A refusal goes first, since whoever has just sent the answer is looking for its result.
    parts = _refusal(summary.refusals[-1]) if summary.refusals else []
    parts += [f"### {title}", _place(summary, summary.task, first and first.tool)]
    if live.execution is None:
        parts.append("The server has not confirmed in time that this run is still open. Press R.")
    if summary.wait and not first:
        parts.append(_wait(summary.wait))
    if summary.progress:
        parts.append(f"Progress: {_name(summary.progress)}")
    for ask in summary.waiting:
        parts += [*_content(ask), *_rules(ask), *_how_to_answer(ask, live.serve_url)]
    return [*parts, _children(live.children)]


def _title(summary: RunSummary) -> str:
    if summary.waiting:
        return TITLES[summary.waiting[0].request.kind]
    if summary.wait:
        return "Waiting for an event" if summary.wait.event else "Sleeping"
    return summary.status.value.capitalize().replace("_", " ")


def _wait(wait: WaitState) -> str:
    until = f"until {utc_time(wait.until)}" if wait.until else "with no deadline"
    if wait.event is None:
        return f"It sleeps {until}."
    key = f" with the key {_name(wait.key)}" if wait.key else ""
    return f"It waits for the event {_name(wait.event)}{key}, {until}. `chainwright send` sends one."


def _place(summary: RunSummary, task: str | None, tool: str | None = None) -> str:
    place = {"Simulation" if summary.simulation else "Chain": summary.chain, "task": task, "tool": tool}
    return ", ".join(f"{what} {_name(name)}" for what, name in place.items() if name)


def _children(children: dict[str, RunSummary]) -> str:
    lines = []
    for run_id, child in sorted(children.items(), key=lambda each: not each[1].waiting)[:_CHILDREN]:
        # A child's memo names its current task only while it waits.
        task = child.waiting[0].request.task if child.waiting else child.wait and child.task
        lines.append(f"{_title(child)}{f' at task {_name(task)}' if task else ''}: {_link(run_id)}")
        lines += [_wait(child.wait)] if child.wait else []
    more = ["The Relationships tab has the other child workflows."] if len(children) > _CHILDREN else []
    return "\n".join([*lines, *more])


def _link(run_id: str) -> str:
    # The UI fills in the namespace. The address is relative, since the UI may be served under a path.
    return f"[{_name(run_id)}](namespaces/{{namespace}}/workflows/{quote(run_id, safe='')})"


def _name(text: str) -> str:
    """Return the name as inline code, so that it cannot be mistaken for the page's own text."""
    shown = as_markdown(text)
    return shown if shown.startswith("`") else f"`{shown}`"


def _names(names: Sequence[str]) -> str:
    return list_names(names, _name)


def _refusal(refusal: RefusedAnswer) -> list[str]:
    if refusal.at is None or refusal.outdated:
        return []
    sender = f" from {_name(refusal.by)}" if refusal.by else ""
    ask = f" to {_name(refusal.ask)}" if refusal.ask else ""
    return [
        f"**Refused{' answer' if ask else ''}**{sender}{ask} at {utc_time(refusal.at)}:",
        as_markdown_block(refusal.why),
    ]


def _json(title: str, preview: Preview | None) -> str:
    if preview is None:
        return ""
    return f"**{title}**{', shortened' if preview.omits else ''}:\n\n{as_markdown_json(preview.text)}"


def _content(ask: OpenAsk) -> list[str]:
    request = ask.request
    parts = [as_markdown_block(text) for text in (request.question, request.preview) if text]
    parts += [_json("Arguments", request.arguments), _json("Fixed arguments", request.fixed_args)]
    if any(each and each.omits for each in (request.arguments, request.fixed_args)):
        parts.append(f"`chainwright approvals {request.id}` shows them whole.")
    return [*parts, _json("The answer must fit this JSON Schema", request.answer_schema)]


def _rules(ask: OpenAsk) -> list[str]:
    rules, sentences = ask.request.gate, []
    if rules.approvers:
        sentences.append(f"Approvers: {_names(rules.approvers)}.")
    if rules.quorum > 1:
        voters = f", from {_names([vote.by for vote in ask.votes])}" if ask.votes else ""
        sentences.append(f"It has {len(ask.votes)} of {rules.quorum} approvals{voters}.")
    if ask.added:
        sentences.append(f"It was escalated to {_names(ask.added)}.")
    if rules.escalate and ask.escalates_at:
        sentences.append(f"It goes to {_names(rules.escalate.add)} too at {utc_time(ask.escalates_at)}.")
    if ask.expires_at:
        sentences.append(f"Expires {utc_time(ask.expires_at)}.")
    failed = ["**A notification failed:**", as_markdown_block(ask.delivery_problem)] if ask.undelivered else []
    return [" ".join(sentences), *failed]


def _how_to_answer(ask: OpenAsk, serve_url: str | None) -> list[str]:
    request = ask.request
    link = inbox_link(serve_url, request.id)
    inbox = f"[the inbox]({link})" if link else "the inbox of `chainwright serve`"
    if request.gate.authenticated:
        return [
            f"Ask `{request.id}` takes only authenticated answers, so a signal from this page would be refused. "
            f"Answer in {inbox}, or with `POST /asks/{request.id}/answers` of the HTTP API."
        ]
    if any(each and each.omits == "names" for each in (request.arguments, request.fixed_args)):
        return [f"Ask `{request.id}` has more arguments than this page can show. Read and answer it in {inbox}."]
    # An operator must choose an action for an unknown outcome, so pasting this unchanged must not run it again.
    action = "" if "retry" in ACTIONS[request.kind] else ACTIONS[request.kind][0]
    # `by` is left blank so that pasting it unchanged cannot put a placeholder on record as someone's name.
    payload = {"ask": request.id, "action": action, "by": "", "reason": ""}
    payload |= {"digest": request.digest} | ({} if request.kind == "approval" else {"value": None})
    advice = _ADVICE.get(request.kind, _RESOLVE if request.takes_value else "Set `action` to `retry` or to `fail`.")
    if request.kind == "approval" and request.takes_value and request.arguments:
        advice += " " + ("To edit shortened arguments, use the inbox." if request.arguments.omits else _HOW_TO_EDIT)
    elif request.kind == "question" and not request.answer_schema:
        advice += " It may be text in double quotes, or any other JSON."
    return [
        f"Answer in {inbox}, or choose **More Actions > Send a Signal > Custom**, name it `{SIGNAL}`, and paste this "
        f"with your name in `by`. {advice}",
        as_markdown_block(json.dumps(payload).replace(', "by"', ',\n "by"').replace(', "digest"', ',\n "digest"')),
    ]


def _decision(closed: ClosedAsk) -> list[str]:
    request = closed.ask.request
    subject = f"task {_name(request.task)}" + (f", tool {_name(request.tool)}" if request.tool else "")
    parts = [f"**{closed.outcome.capitalize()}** at {utc_time(closed.at)}: {subject}"]
    for vote in closed.ask.votes:
        who = UNNAMED if vote.by in ("", UNNAMED) else _name(vote.by)
        verified = "" if vote.authenticated else " (not verified)"
        parts += [
            f"`{vote.action}` by {who}{verified} at {utc_time(vote.at)}",
            vote.reason and as_markdown_block(vote.reason),
        ]
    # An edit closes its ask, so only a last vote that was cast on this ask can have changed its arguments.
    last = closed.ask.votes[-1] if len(closed.ask.votes) > len(request.votes) else None
    value = last and last.preview
    if value and request.kind == "approval":
        parts += [_json("Before", request.arguments), _json("After", value)]
    else:
        parts += [_json("Arguments", request.arguments), _json("Answer", value)]
    return [*parts, as_markdown_block(closed.note) if closed.outcome == "denied" else ""]
