"""Chains that call others."""

from support.lab import task


def call(workflow, id="sub", own=None, **fields):  # noqa: A002
    return task(id, "call", call={"workflow": workflow, "vars": own or {}}, **fields)


def each(workflow, id="each", concurrency=8, errors="fail", **fields):  # noqa: A002
    return task(id, "map", map={"workflow": workflow, "concurrency": concurrency, "on_item_error": errors}, **fields)


def said(request):
    """The last message of a model request."""
    return request.body["messages"][-1]["content"]


def costing(tokens, content="ok"):
    """A scripted reply that uses this many tokens."""
    return {"content": content, "usage": {"prompt_tokens": tokens - 10, "completion_tokens": 10}}


def down(status=400):
    return {"error": {"status": status, "message": "the model is down"}}


def outputs(record):
    assert record.status == "COMPLETED", record.error
    return [item["output"] for item in record.output]
