"""Compares a test's run with its `expect`."""

from collections.abc import Iterator
from typing import Any

from ...compiler.matching import Difference, differences, format_value, in_closest_order
from ...schemas.formats.chain_test import Expect
from ...schemas.record import RunRecord, Status
from .environment import ScriptedRun
from .fakes import conversation_view
from .script import Script, map_item

_CALLS = ("requests", "tool_calls", "asks")
_SHOWN_STEPS = 30


def check_expectations(run: ScriptedRun) -> list[Difference]:
    """Return how the run differs from the test, each with its path in the test. An empty list means a pass."""
    script, record = run.script, run.record
    if script.error or record is None:
        path, why = script.error or ((), "the run did not start")
        so_far = f"\nthe path so far: {_format_path(task_path(record))}" if record and record.steps else ""
        return [(path, why + so_far)]
    found = [*_differences(script, record), *script.unused]
    return [*found, *_unknown_tools(script)] if found else []


def actual_outcome(record: RunRecord) -> dict[str, Any]:
    """Return the run's result, under the keys that `expect` uses."""
    output, reply = record.output, None
    if record.output_type == "chat_history":
        output = conversation_view(output)
        reply = next((each["content"] for each in reversed(output["messages"]) if each["role"] == "assistant"), None)
    return {
        "status": record.status.lower() if record.status in (Status.COMPLETED, Status.BLOCKED) else "failed",
        "output": output,
        "output_type": record.output_type,
        "reply": reply,
        "error": record.error,
        "error_kind": record.error_kind,
        "prints": list(record.prints),
        "usage": dict(record.usage),
    }


def task_path(record: RunRecord) -> list[str]:
    """Return the task id of each of the run's steps."""
    return [step.task for step in record.steps]


def _differences(script: Script, record: RunRecord) -> Iterator[Difference]:
    expect, actual = script.case.expect, actual_outcome(record)
    given = expect.model_fields_set - {"status", "path"}
    # An internal error of the engine is never what a test means by "failed".
    if actual["status"] != expect.status or record.error_kind == "internal":
        result = (
            f"{actual['status']}: {record.error}"
            if record.error
            else f"completed with {format_value(actual['output'])}"
        )
        yield ("expect", "status"), f"expected {expect.status}, but the run {result}"
        given -= {"output", "output_type", "reply", "error", "error_kind"}
    if "path" in expect.model_fields_set:
        yield from _path_differences(expect, record)
    # The items of a map run side by side, so their calls have no order.
    concurrent = any(map(map_item, script.run_ids))
    for name in _CALLS:
        made = getattr(script, name)
        actual[name] = in_closest_order(getattr(expect, name), made) if concurrent else made
    for name in filter(given.__contains__, Expect.model_fields):
        yield from differences(getattr(expect, name), actual[name], ("expect", name))


def _path_differences(expect: Expect, record: RunRecord) -> Iterator[Difference]:
    taken = task_path(record)
    steps = [{name: getattr(step, name) for name in ("task", "attempt", "eval", "failed")} for step in record.steps]
    named = [each if isinstance(each, str) else each.task for each in expect.path]
    # A step that names no task, or has a matcher for one, is compared below.
    wanted = [
        name if isinstance(name, str) else "".join(taken[index : index + 1]) or "?" for index, name in enumerate(named)
    ]
    if wanted == taken:
        for index, (one, step) in enumerate(zip(expect.path, steps, strict=True)):
            yield from () if isinstance(one, str) else differences(one, step, ("expect", "path", index))
        return
    pairs = enumerate(zip(wanted, taken, strict=False))
    split = next((index for index, (one, other) in pairs if one != other), min(len(wanted), len(taken)))
    why = "the run started elsewhere"
    if split:
        last = record.steps[split - 1]
        why = f'they part after "{last.task}", ' + (
            f"as {last.error}" if last.failed else f"whose eval was {format_value(last.eval)}"
        )
    start = max(split - _SHOWN_STEPS // 2, 0)
    yield (
        ("expect", "path", split),
        f"{why}\nexpected  {_format_path(wanted, start)}\ngot       {_format_path(taken, start)}",
    )


def _format_path(tasks: list[str], start: int | None = None) -> str:
    """Format a path of tasks from `start`, or else its end."""
    start = max(len(tasks) - _SHOWN_STEPS, 0) if start is None else start
    more = ["…"] * (len(tasks) > start + _SHOWN_STEPS)
    return " → ".join([*["…"] * bool(start), *tasks[start : start + _SHOWN_STEPS], *more]) or "no task"


def _unknown_tools(script: Script) -> Iterator[Difference]:
    """Note replies that call a tool that does not exist. That often causes other differences, but can be intended."""
    offered = {name for request in script.requests for name in request["tools"]} | {*script.case.tools}
    for index, reply in enumerate(script.case.replies):
        for call in reply.tool_calls:
            if call.name not in offered:
                yield (
                    ("replies", index),
                    f'note: it calls {call.name}, which is not under "tools" and so does not exist',
                )
