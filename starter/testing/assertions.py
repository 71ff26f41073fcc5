"""Holding a test's run against what the test expects."""

from collections.abc import Iterator
from typing import Any

from ...compiler.matching import Difference, differences, in_closest_order, shown
from ...schemas.formats.chain_test import Expect
from ...schemas.record import RunRecord, Status
from .environment import ScriptedRun
from .fakes import conversation_view
from .script import Script, item_of

_CALLS = ("requests", "tool_calls", "asks")
_SHOWN_STEPS = 30


def check_expectations(performance: ScriptedRun) -> list[Difference]:
    """Each place is one in the test. None means that it passes."""
    script, record = performance.script, performance.record
    if script.fault or record is None:
        path, why = script.fault or ((), "the run did not start")
        so_far = f"\nthe path so far: {_route(path_of(record))}" if record and record.steps else ""
        return [(path, why + so_far)]
    found = [*_differences(script, record), *script.unused]
    return [*found, *_unknown_tools(script)] if found else []


def outcome_of(record: RunRecord) -> dict[str, Any]:
    """Under the names that `expect` has for its parts."""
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


def path_of(record: RunRecord) -> list[str]:
    return [step.task for step in record.steps]


def _differences(script: Script, record: RunRecord) -> Iterator[Difference]:
    expect, actual = script.case.expect, outcome_of(record)
    given = expect.model_fields_set - {"status", "path"}
    # A fault of the engine is never what a test means by "failed".
    if actual["status"] != expect.status or record.error_kind == "internal":
        came_to = f"{actual['status']}: {record.error}" if record.error else f"completed with {shown(actual['output'])}"
        yield ("expect", "status"), f"expected {expect.status}, but the run {came_to}"
        given -= {"output", "output_type", "reply", "error", "error_kind"}
    if "path" in expect.model_fields_set:
        yield from _in_path(expect, record)
    # The items of a map run side by side, so their calls have no order.
    at_once = any(map(item_of, script.runs))
    for name in _CALLS:
        made = getattr(script, name)
        actual[name] = in_closest_order(getattr(expect, name), made) if at_once else made
    for name in filter(given.__contains__, Expect.model_fields):
        yield from differences(getattr(expect, name), actual[name], ("expect", name))


def _in_path(expect: Expect, record: RunRecord) -> Iterator[Difference]:
    taken = path_of(record)
    steps = [{name: getattr(step, name) for name in ("task", "attempt", "eval", "failed")} for step in record.steps]
    named = [each if isinstance(each, str) else each.task for each in expect.path]
    # A step that names no task, or has a matcher for one, is compared below.
    wanted = [name if isinstance(name, str) else "".join(taken[at : at + 1]) or "?" for at, name in enumerate(named)]
    if wanted == taken:
        for index, (one, step) in enumerate(zip(expect.path, steps, strict=True)):
            yield from () if isinstance(one, str) else differences(one, step, ("expect", "path", index))
        return
    pairs = enumerate(zip(wanted, taken, strict=False))
    fork = next((at for at, (one, other) in pairs if one != other), min(len(wanted), len(taken)))
    why = "the run began elsewhere"
    if fork:
        last = record.steps[fork - 1]
        why = f'they part after "{last.task}", ' + (
            f"as {last.error}" if last.failed else f"whose eval was {shown(last.eval)}"
        )
    start = max(fork - _SHOWN_STEPS // 2, 0)
    yield ("expect", "path", fork), f"{why}\nexpected  {_route(wanted, start)}\ngot       {_route(taken, start)}"


def _route(tasks: list[str], start: int | None = None) -> str:
    start = max(len(tasks) - _SHOWN_STEPS, 0) if start is None else start
    more = ["…"] * (len(tasks) > start + _SHOWN_STEPS)
    return " → ".join([*["…"] * bool(start), *tasks[start : start + _SHOWN_STEPS], *more]) or "no task"


def _unknown_tools(script: Script) -> Iterator[Difference]:
    """A likely cause of other differences, though a test may well mean it."""
    offered = {name for request in script.requests for name in request["tools"]} | {*script.case.tools}
    for index, reply in enumerate(script.case.replies):
        for call in reply.tool_calls:
            if call.name not in offered:
                yield (
                    ("replies", index),
                    f'note: it calls {call.name}, which is not under "tools" and so does not exist',
                )
