"""Short ways to write chains, policies and scripted replies, and to read a run's record."""

import json


def chain(*tasks, **fields):
    return {"id": "test", "tasks": list(tasks), **fields}


def task(id, handler="noop", goto=None, branches=(), on_failure=None, **fields):  # noqa: A002
    branches = [*branches, *([{"operator": "default", "goto": goto}] if goto else [])]
    return {"id": id, "handler": handler, "transition": {"branches": branches, "on_failure": on_failure}, **fields}


def chat(id="chat", config=None, **fields):  # noqa: A002
    return task(id, "chat_completion", execute_config=config or {}, **fields)


def probe(id="probe", tool="work", args=None, **fields):  # noqa: A002
    """Return a task that calls a tool of `PROBE` in support/project.py."""
    return task(id, "tools", tools={"name": "probe", "tool_name": tool, "args": args or {}}, **fields)


def work(tool="work", **given):
    """Return a short task, without an id, that calls a tool of `PROBE`."""
    return {"tool": f"probe.{tool}", "with": given}


def when(operator, value, goto, **fields):
    return {"operator": operator, "when": value, "goto": goto, **fields}


def after(edge, times, goto):
    """Return a branch that is taken once an edge has been traversed this many times."""
    return when("edge_traversed_at_least", str(times), goto, edge=edge)


def agent(config=None, act=None, **fields):
    """Return a chain in which a model calls the `probe` tools until it replies with text."""
    think = chat(
        "think", {"tools": ["probe"], **(config or {})}, branches=[when("equals", "tool_call", "act")], goto="end"
    )
    return chain(think, task("act", "execute_tool_calls", goto="think", **(act or {})), **fields)


def calls(*arguments, tool="probe.work"):
    """Return a scripted reply that calls a tool once for each set of arguments."""
    return {"tool_calls": [{"name": tool, "arguments": json.dumps(each)} for each in arguments]}


def path_of(record):
    return [(step.task, step.attempt, step.eval) for step in record.steps]


def reply_of(record):
    assert record.status == "COMPLETED", record.error
    return record.output["messages"][-1]["content"]


def call(workflow, id="sub", own=None, **fields):  # noqa: A002
    return task(id, "call", call={"workflow": workflow, "vars": own or {}}, **fields)


def each(workflow, id="each", concurrency=8, errors="fail", **fields):  # noqa: A002
    """Return a `map` task."""
    return task(id, "map", map={"workflow": workflow, "concurrency": concurrency, "on_item_error": errors}, **fields)


def said(request):
    """Return the last message of a model request."""
    return request.body["messages"][-1]["content"]


def costing(tokens, content="ok"):
    """Return a scripted reply that uses this many tokens."""
    return {"content": content, "usage": {"prompt_tokens": tokens - 10, "completion_tokens": 10}}


def down(status=400):
    """Return a scripted reply that is an HTTP error."""
    return {"error": {"status": status, "message": "the model is down"}}


def outputs(record):
    assert record.status == "COMPLETED", record.error
    return [item["output"] for item in record.output]


def gated(default="allow", **rule):
    """Return a policy under which `probe.work` needs approval."""
    return {"default_action": default, "rules": [{"tools": "probe", "tool": "work", "action": "approve", **rule}]}
