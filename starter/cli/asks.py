"""Formatting an ask, and parsing what a person types as the answer."""

import json
import shlex
from typing import Any

from ...compiler.source.document import parse_json
from ...schemas.asks import UNNAMED
from ...schemas.errors import RefusedError
from ...schemas.record import Ask, Receipt
from ...schemas.text import escape_controls
from .session import serve_url
from .terminal import one_line

_COMMANDS = {
    "approve": "approve {}",
    "reject": "reject {}",
    "answer": "answer {} TEXT",
    "retry": "resolve {} retry",
    "done": "resolve {} done --result JSON",
    "fail": "resolve {} fail",
}


def describe(ask: Ask) -> str:
    """Format an ask. The arguments are never shortened, because they are what a person approves."""
    lines = [f"{ask.kind.replace('_', ' ')} {ask.id}: task {one_line(ask.task)} of run {ask.run_id}"]
    # The bar stops a question's text from imitating the fields below it.
    lines += [f"  │ {line}" for line in ask.question.split("\n")]
    facts = {
        "tool": ask.tool and one_line(ask.tool, 300),
        "arguments": None if ask.arguments is None and ask.tool is None else _json(ask.arguments),
        "fixed args": ask.fixed_args and _json(ask.fixed_args),
        "schema": ask.kind == "question" and ask.value_schema and _json(ask.value_schema),
        "digest": ask.digest,
        "approvers": ", ".join(map(one_line, ask.approvers)),
        "escalated": ask.escalated_to and f"to {', '.join(map(one_line, ask.escalated_to))}",
        "quorum": ask.quorum > 1 and f"{len(ask.answers)} of {ask.quorum}",
        "expires": ask.outcome is None and ask.expires_at and f"{ask.expires_at.astimezone():%Y-%m-%d %H:%M:%S %Z}",
        "not told": ask.undelivered,
        "answers": "\n".join(answer_lines(ask)),
        "outcome": ask.outcome and ask.outcome + (f" ({ask.note})" if ask.note else ""),
    }
    lines += [f"  {name:<11}{value}".replace("\n", "\n" + " " * 13) for name, value in facts.items() if value]
    return escape_controls("\n".join(lines))


def answer_lines(ask: Ask) -> list[str]:
    return [
        f"{answer.action} by {one_line(answer.by) or UNNAMED}{'' if answer.authenticated else ' (unverified)'}"
        f" at {answer.at.astimezone():%Y-%m-%d %H:%M:%S}"
        + (f": {one_line(answer.reason, 1_000)}" if answer.reason else "")
        + ("" if answer.value is None else f" with {one_line(json.dumps(answer.value, ensure_ascii=False), 1_000)}")
        for answer in ask.answers
    ]


def how_to_answer(ask: Ask) -> str:
    """Return the commands that answer an ask, and its page in the inbox if that address is known."""
    if ask.authenticated:
        ways = [f"only through the HTTP API, with a token: POST /asks/{ask.id}/answers"]
    else:
        commands = _COMMANDS | ({"done": "resolve {} done"} if ask.kind == "repeat" else {})
        ways = [f"chainwright {commands[action].format(shlex.quote(ask.id))}" for action in ask.actions]
    if address := serve_url():
        ways.append(f"or in the inbox{', signed in' if ask.authenticated else ''}: {address}/inbox/asks/{ask.id}")
    return "\n".join(f"  {way}" for way in ways)


def report(receipt: Receipt) -> str:
    word = "not applied" if receipt.state == "refused" else receipt.state
    return escape_controls(f"{word}: {receipt.message}")


def read_edit(text: str, ask: Ask) -> Any:
    """Parse edited arguments as JSON. If the original arguments are text, accept plain text too."""
    if isinstance(ask.arguments, str):
        return value if isinstance(value := read_value(text, None), str) else text
    if (value := parse_json(text, "the edit")) is None:
        raise RefusedError("an edit cannot be null; leave it out to approve the arguments as they are")
    return value


def read_answer(text: str, ask: Ask) -> Any:
    return text if ask.value_schema is None else read_value(text, ask.value_schema)


def read_value(text: str, schema: dict[str, Any] | None) -> Any:
    """Parse the text as JSON, unless the schema wants text or it does not look like JSON."""
    if schema is not None and (schema.get("type") == "string" or text in schema.get("enum", ())):
        return text
    try:
        return parse_json(text, "the value")
    except RefusedError:
        if text.lstrip().startswith(("{", "[")):
            raise
        return text


def _json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False, indent=2)
