"""The chains under test, and the scripted model that they call."""

import random
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path

from support.builders import after, chain, chat, task, when

from .evidence import RECEIPT, ROUNDS, LoggedCall
from .trips import TRIP

TOOLS = ("read", "pay", "note")
_RESULT = re.compile(RECEIPT.pattern + r" \S+ \d+")
# Long enough for a call on a busy machine, and for one that waits for a targeted kill.
_TIMEOUT = "20s"


def _tool_task(name, goto, place="{{.round}}/task", ticket=None, **fields):
    given = {"ref": f"{{{{.input.run}}}}/{place}/{name}", "amount": "{{.input.amount}}"}
    given |= {"ticket": ticket} if ticket else {}
    tool = {"name": "bank", "tool_name": name}
    return task(name, "tools", goto, tools=tool, timeout=_TIMEOUT, **{"with": given}, **fields)


def _noop(name, template, **transition):
    return task(name, **transition, **{"with": template})


# A round calls each tool from a task, then has the model call each. Every result ends up in the run's output.
CHAIN = chain(
    _noop("round", "{{.round | default 0 | add 1}}", goto="read"),
    _tool_task("read", "pay"),
    _tool_task("pay", "note"),
    _tool_task("note", "brief", retry_on_failure=1),
    _noop("brief", "{{.input.run}}/{{.round}} {{.input.amount}}\n{{.read}}\n{{.pay}}\n{{.note}}", goto="think"),
    chat(
        "think",
        {"tools": ["bank"]},
        branches=[after("think->act", ROUNDS, "tally"), when("equals", "tool_call", "act")],
        goto="tally",
    ),
    task("act", "execute_tool_calls", goto="think", timeout=_TIMEOUT, retry_on_failure=1),
    _noop(
        "tally",
        '{{.tally | default ""}}{{(last .think.Messages).Content}}\n',
        branches=[after("tally->round", ROUNDS - 1, "end")],
        goto="round",
    ),
)
CHAIN["tasks"][2]["transition"]["on_denied"] = "note"


def _order_task(name, goto, **fields):
    return _tool_task(name, goto, "task", "{{.ticket}}", **fields)


# It ends in each of three ways: paid, failed with its booking undone, or blocked by a rejection.
# It starts with a random template and quick calls, whose steps all run again if their workflow task is lost. Every call
# must still get the same ticket.
ORDER = chain(
    _noop("ticket", "{{uuidv4}}", goto="reserve"),
    _order_task("reserve", "label"),
    _order_task("label", "book"),
    _order_task("book", "pay"),
    _order_task("pay", "end", on_failure="unbook"),
    _order_task("unbook", "stop"),
    task("stop", "raise_error", prompt_template="not paid"),
)


def write_project(project):
    project.configure(key="WORKER_NAME", history_events=60)
    project.write("tools/bank.py", Path(__file__).with_name("bank.py").read_text())
    project.write("workflows/rounds.json", CHAIN)
    project.write("workflows/order.json", ORDER)
    project.write("workflows/trip.json", TRIP)
    project.write(
        "policy.json", {"default_action": "allow", "rules": [{"tools": "bank", "tool": "pay", "action": "approve"}]}
    )
    for folder in ("traps", "caught", "planned", "failures", "held"):
        (project.root / folder).mkdir()


class BankModel:
    """Asks for the three tools, then reports every result that it was shown. A worker's name is its API key."""

    def __init__(self, root):
        self.calls = []
        self.finished_runs = set()
        """The runs that have started their last call."""
        self._root = root

    def __call__(self, request):
        brief, *later = (message.get("content") or "" for message in request.body["messages"])
        heading, *results = brief.split("\n")
        place, amount = heading.split()
        worker, receipt = request.headers["authorization"].removeprefix("Bearer "), f"#{secrets.token_hex(6)}"
        ref = f"{place}/model/{'report' if later else 'plan'}"
        self.calls.append(LoggedCall("model", ref, int(amount), worker, receipt, time.time()))
        if ref.endswith(f"/{ROUNDS}/model/report"):
            self.finished_runs.add(self.calls[-1].run)

        seconds = random.Random(ref).uniform(0.1, 0.5)
        with suppress(FileNotFoundError):
            (self._root / "traps" / "in a model call").rename(self._root / "caught" / f"in a model call@{worker}")
            seconds = 3600
        lines = [f"{receipt} {ref} {amount}"]
        if later:
            return {"content": "\n".join(lines + [_summary(each) for each in results + later]), "sleep": seconds}
        calls = [
            {"name": f"bank.{name}", "arguments": {"ref": f"{place}/model/{name}", "amount": int(amount)}}
            for name in TOOLS
        ]
        return {"content": lines[0], "tool_calls": calls, "sleep": seconds}


def _summary(text):
    if result := _RESULT.search(text):
        return result[0]
    return "rejected" if "rejected" in text else text
