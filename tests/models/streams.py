"""Builders of exact response bytes, and readers of requests and replies."""

import json

DONE = b"data: [DONE]\n\n"


def event(document):
    # A surrogate becomes its JSON escape; every other character stays raw.
    return b"data: " + json.dumps(document, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n\n"


def delta(finish_reason=None, **fields):
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]})


def fragment(name=None, arguments=None, **fields):
    function = {key: value for key, value in {"name": name, "arguments": arguments}.items() if value is not None}
    return delta(tool_calls=[{**fields, "function": function}])


def stream(*events, finish_reason="stop"):
    return {"raw": [*events, delta(finish_reason), DONE]}


def response(status, body, **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"content_length": len(body), "connection": "close", **headers}
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return {"raw": f"HTTP/1.1 {status} Status\r\n{lines}\r\n".encode() + body}


def calls_of(reply):
    return [(call.function.name, call.function.arguments) for call in reply.calls]


def reply_in(body):
    """Return the assistant's turn in the body of a conversation's second request, in any protocol."""
    if "input" in body:
        return body["input"][1:-1]
    return body["contents"][1]["parts"] if "contents" in body else body["messages"][1]["content"]


def splits(body, size=97):
    """Yield ways to cut the body into pieces of this size, so that every byte boundary is cut in one of them.

    Cutting at one boundary at a time would decode the body once for each of its bytes.
    """
    for first in range(size):
        yield [body[:first], *(body[start : start + size] for start in range(first, len(body), size))]
