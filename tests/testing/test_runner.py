"""`chainwright test`, run once over a project whose tests pass and fail in every way."""

import asyncio
import json
import re

import pytest

from support.builders import agent, chain, chat, each, gated, probe, task, when
from support.command import Command

MARKS_ITS_LOADING = "open('loaded', 'w').close()\ndef register(manager): manager.register_tool('work', print)"
PRESS = """
from pydantic import BaseModel
from chainwright.starter import Adapter

class Press(Adapter):
    domain, modes, outputs = "PRESS", ("PHYSICAL",), ("n",)
    class Inputs(BaseModel): ...
    def run(self, inputs):
        open("pressed", "w").close()
        return {"n": 1}
    def verify(self, inputs, experiment): ...
"""
LONG_BACKOFF = {"retry_policy": {"max_attempts": 2, "initial_backoff": "1h"}}
WORKFLOWS = {
    "sort": chain(
        task("sort", "route", "end", [when("equals", "bug", "reply"), when("equals", "defect", "reply")]),
        chat("reply", LONG_BACKOFF, on_failure="sorry"),
        task("sorry", prompt_template="Sorry.\nTry later."),
    ),
    "pay": chain(probe(on_failure="sorry"), task("sorry")),
    "agent": agent(),
    "many": chain(each("rows")),
    "rows": chain(each("ask")),
    "ask": chain(task("ask", "ask", ask={"question": "{{.input}}?", "expires": "never"})),
    "loop": chain(task("spin", goto="spin")),
    "files": chain(task("write", "tools", tools={"name": "local_fs", "tool_name": "write_file"})),
    "press": {"objective": "Press.", "domain": "PRESS", "task_type": "X", "execution_policy": {"mode": "PHYSICAL"}},
}
BUG, DONE = {"content": "bug"}, {"probe.work": [{"result": "paid"}]}
TESTS = {
    "sort": {
        "backoff": {"replies": [BUG, {"error": {"status": 500}}, {"content": "Hi"}], "expect": {"reply": "Hi"}},
        "path": {"replies": [{"content": "spam"}], "expect": {"path": ["sort", "reply"]}},
        "lines": {"replies": [BUG, {"timeout": True, "times": 2}], "expect": {"output": "Sorry.\nTry now."}},
        "unscripted": {"replies": [BUG, {"task": "other", "content": "Hi"}]},
        "unused": {"replies": [{"content": "spam", "times": 3}]},
        "escapes": {"replies": [BUG, {"content": "\x1b[2J\x9b"}], "expect": {"reply": "Hi"}},
        "status": {"input": "", "expect": {"output": "x"}},
    },
    "pay": {
        "quorum": {"tools": DONE, "verdicts": [{"action": "approve"}], "expect": {"output": "paid"}},
        "stranger": {"tools": DONE, "verdicts": [{"action": "approve", "by": ["eve"]}]},
        "too few": {"tools": DONE, "verdicts": [{"action": "approve", "by": ["ana"]}]},
        "unanswered": {"tools": DONE},
        "no result": {"verdicts": [{"action": "approve"}]},
    },
    "agent": {
        "no such tool": {
            "replies": [{"tool_calls": [{"name": "probe.wrok"}]}, {"content": "Hm."}],
            "expect": {"usage": {"tool_calls": 1}},
        }
    },
    "many": {
        "nested": {
            "input": [["a", "b"], ["c"]],
            "verdicts": [{"action": "answer", "item": at, "value": at} for at in ("1/0", "0/1", "0/0")],
            "expect": {
                "asks": [{"question": f"{name}?"} for name in "cba"],
                "output": [
                    {"has": {"output": [{"has": {"output": at}} for at in row]}} for row in (["0/0", "0/1"], ["1/0"])
                ],
            },
        }
    },
    "ask": {"never": {"verdicts": [{"action": "expire"}]}},
    "files": {
        "built in": {
            "input": {"path": "written", "content": "x"},
            "tools": {"local_fs.write_file": [{"result": "ok"}]},
            "expect": {"output": "ok"},
        }
    },
    "press": {"world": {"verdicts": [{"action": "approve"}]}},
}


def write(root, name, content):
    (path := root / name).parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    # Neither is there, and a test that used one would fail.
    write(root, "chainwright.toml", 'model = "nowhere/none"\nstore = "real-store"')
    write(root, "tools/probe.py", MARKS_ITS_LOADING)
    write(root, "adapters/press.py", PRESS)
    write(root, "policy.json", gated(approvers=["ana", "bo"], quorum=2, authenticated=True))
    for name, definition in WORKFLOWS.items():
        write(root, f"workflows/{name}.json", definition | ({"id": name} if "tasks" in definition else {}))
    for name, cases in TESTS.items():
        tests = [{"name": title, "input": "" if name == "press" else "hello", **case} for title, case in cases.items()]
        write(root, f"tests/{name}.json", {"chain": name, "tests": tests})
    return root


@pytest.fixture(scope="module")
def ran(root):
    return asyncio.run(Command(root)("test", code=1))


@pytest.fixture
def report(ran):
    """The lines printed below each test, by the test's name."""
    found = re.findall(r"^(?:ok|FAILED) +\S+: (.*)\n((?:  .*\n)*)", ran.out, re.MULTILINE)
    return dict(found)


def test_only_the_tests_whose_expectations_are_met_pass(ran):
    assert re.findall(r"^ok +\S+: (.*)", ran.out, re.MULTILINE) == ["built in", "nested", "quorum", "backoff"]
    assert ran.err.endswith("4 of 17 tests passed\n")


def test_no_real_tool_adapter_or_store_is_touched(ran, root):
    made = {path.name for path in root.iterdir()}

    assert made == {"adapters", "chainwright.toml", "policy.json", "tests", "tools", "workflows"}


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("path", 'they part after "sort", whose eval was "spam"\n    expected  sort → reply\n    got       sort\n'),
        ("lines", "     Sorry.\n    -Try now.\n    +Try later.\n"),
        ("unscripted", 'no entry is left for a model request in task "reply"; replies[1] is for the task "other"'),
        ("unused", "replies[0]: was used 1 of 3 times"),
        ("status", 'expected completed, but the run failed: task "sort" failed: there is nothing to route'),
        ("stranger", "verdicts[0]: it was refused: eve is not one of this ask's approvers"),
        ("too few", "it leaves the ask open, with 1 of 2 approvals so far"),
        ("unanswered", 'verdicts: no entry is left for an ask (approval) in task "probe"'),
        ("no result", 'no entry is left for a call of probe.work in task "probe"'),
        ("no such tool", 'it calls probe.wrok, which is not under "tools"'),
        ("never", 'the ask in task "ask" never expires'),
        ("world", "the adapter for PRESS acts on the world"),
    ],
)
def test_a_failure_says_what_differs(report, name, said):
    assert said in report[name]


def test_a_difference_names_its_line(report, root):
    line = int(re.match(r"  tests/sort.json:(\d+): expect.output: ", report["lines"])[1])

    assert "Try now." in (root / "tests" / "sort.json").read_text().splitlines()[line - 1]


def test_a_reply_stays_text_in_the_report(ran, report):
    assert "[2J" in report["escapes"]
    assert not {"\x1b", "\x9b"} & set(ran.out)


def test_it_lists_the_branches_that_no_test_takes_even_where_two_lead_to_one_task(ran):
    assert "sort: 5 of 6 branches taken; no test takes\n  sort → reply (defect)\n" in ran.out
    assert "rows: 1 of 1 branches taken\n" in ran.out


@pytest.mark.long
async def test_a_run_that_does_not_end_fails_its_test_and_no_other(root, tmp_path):
    write(tmp_path, "loop.json", {"chain": "loop", "tests": [{"name": "backoff or not, it spins"}]})
    files = tmp_path / "loop.json", "tests/sort.json"

    ran = await Command(root)(
        "test", *files, "--only", "BACKOFF", "--timeout", "15", "--json", code=1, CHAINWRIGHT_MAX_STEPS="10000000"
    )

    spins, other = ran.json["tests"]
    assert "had not ended after 15 s" in spins["differences"][0]["message"]
    assert other["passed"]
    assert ran.err == "1 of 2 tests passed\n"
