"""The runs in a stored sample: the state of each, the answers that it needs, and how it must end.

Every input has its run's id in «», and every call wraps what it was given, as in `note(«failed»)`. So an output shows
which calls it came from, and each call can be traced to its run. Never change a scenario of a released sample.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from chainwright.schemas import Budget
from support.builders import after, call, chain, chat, each, task, when
from support.simulations import COOLING, request

KEY = {"SAMPLE_KEY": "not-a-real-key"}
POLICY = {"default_action": "allow", "rules": [{"tools": "shop", "tool": "pay", "action": "approve", "timeout_s": -1}]}
# Until the file `upgraded` exists, `flaky` fails, and `ship` and `look` never return for an input with "slow".
TOOLS = """
import time
from pathlib import Path
import chainwright.starter

def tool(name):
    def work(given, args):
        text = given["text"] if isinstance(given, dict) else given
        Path("code.txt").write_text(chainwright.starter.__file__, "utf-8")
        with open("calls.txt", "a", encoding="utf-8") as log:
            log.write(f"{text.partition('«')[2].partition('»')[0]} {name}\\n")
        while name in ("ship", "look") and "slow" in text and not Path("upgraded").exists():
            time.sleep(0.1)
        if name == "flaky" and not Path("upgraded").exists():
            raise RuntimeError("the shop is closed")
        return f"{name}({text})"
    return work

def register(manager):
    for name in ("note", "pay", "ship", "flaky"):
        manager.register_tool(name, tool(name))
    manager.register_tool("look", tool("look"), idempotent=True)
"""
LARGE = " Too long for a history." * 100
SUMMARY = {"type": "object", "properties": {"summary": {"type": "string"}}, "required": ["summary"]}
ITEMS = ["«map» 1", "«map» slow", "«map» 3"]
APPROVE = {"action": "approve", "by": "operator"}


@dataclass(frozen=True)
class Scenario:
    id: str
    definition: dict
    state: str
    """A final status, the kind of its open ask, `waiting` for an event, or `calling` for a call in flight."""
    output: Any = None
    """The final output. For a conversation it is the last message, and for a simulation task `None`."""
    before: str = ""
    """The names of the calls that started before the upgrade."""
    later: str = ""
    """The names of the only calls that may follow the upgrade."""
    answers: tuple[dict, ...] = ()
    given: Any = None
    children: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    """Further arguments of `Client.start`."""
    since: int = 2
    """The first sample that has it."""

    @property
    def input(self):
        return f"«{self.id}»" if self.given is None else self.given


def shop(name, id=None, **fields):  # noqa: A002
    return task(id or name, "tools", tools={"name": "shop", "tool_name": name}, **fields)


def between(middle):
    """Return a chain that has a side effect before and after the task at which the run stops."""
    middle["transition"]["branches"].append({"operator": "default", "goto": "last"})
    return chain(shop("note", "first", goto=middle["id"]), middle, shop("note", "last"), debug=True)


def agent():
    think = chat("think", {"tools": ["shop"]}, branches=[when("equals", "tool_call", "act")], goto="end")
    return chain(think, task("act", "execute_tool_calls", goto="think"))


def approval(**fields):
    return task("decide", "approval", approval={"expires": "never", **fields})


def short(*tasks):
    return {"id": "short", "tasks": list(tasks)}


def cooling(**fields):
    return request(COOLING, task_type="ADAPTIVE_DISCOVERY_LOOP", **fields)


GATE = {"id": "decide", "approval": {"question": "Go?", "expires": "never"}}
TURN = short({"id": "answer", "agent": "{{.input}}", "tools": ["shop"]})
STUDY = request(
    "AERONAUTICS",
    task_type="OPTIMIZATION",
    constraints={"vary": {"wing_area_m2": [10, 40]}, "minimize": "drag_n", "max_evaluations": 6, "approve_every": 4},
)
SCENARIOS = (
    Scenario("finished", between(shop("look")), "COMPLETED", "note(look(note(«finished»)))", "note look note"),
    Scenario(
        "chatted", agent(), "COMPLETED", f"model(note(«chatted»{LARGE}))", "model note model", given=f"«chatted»{LARGE}"
    ),
    Scenario("failed", between(shop("flaky")), "FAILED", before="note flaky"),
    Scenario("cancelled", between(approval()), "CANCELLED", before="note"),
    Scenario("simulated", cooling(), "COMPLETED", given=""),
    Scenario(
        "model_call",
        agent(),
        "calling",
        "model(note(«model_call» slow))",
        "model note model",
        "model",
        given="«model_call» slow",
    ),
    Scenario(
        "side_effect",
        between(shop("ship")),
        "calling",
        "note(«side_effect» shipped)",
        "note ship",
        "note",
        ({"action": "done", "value": "«side_effect» shipped"},),
        "«side_effect» slow",
    ),
    Scenario(
        "idempotent_call",
        between(shop("look")),
        "calling",
        "note(look(note(«idempotent_call» slow)))",
        "note look",
        "look note",
        given="«idempotent_call» slow",
    ),
    Scenario(
        "unknown_outcome",
        between(shop("ship")),
        "unknown_outcome",
        "note(ship(note(«unknown_outcome» slow)))",
        "note ship",
        "ship note",
        ({"action": "retry"},),
        "«unknown_outcome» slow",
    ),
    Scenario(
        "gated_task",
        between(shop("pay")),
        "approval",
        "note(pay(«gated_task» edited))",
        "note",
        "pay note",
        ({**APPROVE, "value": "«gated_task» edited"},),
    ),
    Scenario(
        "gated_call",
        agent(),
        "approval",
        "model(pay(«gated_call» pay))",
        "model",
        "pay model",
        (APPROVE,),
        "«gated_call» pay",
    ),
    Scenario(
        "half_quorum", between(approval(quorum=2)), "approval", "note(note(«half_quorum»))", "note", "note", (APPROVE,)
    ),
    Scenario(
        "escalated",
        between(approval(approvers=["ana"], remind=["3000d"], escalate={"after": "1ms", "add": ["operator"]})),
        "approval",
        "note(note(«escalated»))",
        "note",
        "note",
        (APPROVE,),
        since=3,
    ),
    Scenario("queued_answer", between(approval()), "approval", "note(note(«queued_answer»))", "note", "note"),
    Scenario(
        "question",
        between(task("wonder", "ask", ask={"expires": "never"})),
        "question",
        "note(«question» yes)",
        "note",
        "note",
        ({"action": "answer", "value": "«question» yes"},),
    ),
    Scenario(
        "paused_failure",
        between(shop("flaky", on_error="pause")),
        "failure",
        "note(flaky(note(«paused_failure»)))",
        "note flaky",
        "flaky note",
        ({"action": "retry"},),
    ),
    Scenario("simulation", cooling(approval_requirements=["safety"]), "approval", answers=(APPROVE,), given=""),
    Scenario(
        "simulation_child",
        chain(task("cool", "simulate")),
        "approval",
        answers=(APPROVE,),
        given=cooling(approval_requirements=["safety"]),
    ),
    Scenario(
        "continued",
        chain(
            shop("note", branches=[after("note->note", 11, "decide")], goto="note"),
            task("decide", "approval", approval={"expires": "never"}, goto="look"),
            shop("look"),
        ),
        "approval",
        f"look({'note(' * 12}«continued»{')' * 13}",
        "note " * 12,
        "look",
        (APPROVE,),
    ),
    Scenario(
        "extract",
        chain(shop("note", goto="read"), task("read", "extract", extract={"schema": SUMMARY})),
        "calling",
        {"summary": "extract"},
        "note model",
        "model",
        given="«extract» slow",
    ),
    Scenario(
        "kerf_finished",
        {"tool_chain": [{"tool": "note"}], "task_type": "summarization"},
        "COMPLETED",
        {"summary": "kerf_finished"},
        "note model",
    ),
    Scenario(
        "kerf_tool_chain",
        {"tool_chain": [{"tool": "look"}, {"tool": "uppercase"}]},
        "calling",
        {"output": "LOOK(«KERF_TOOL_CHAIN» SLOW)"},
        "look",
        "look",
        given="«kerf_tool_chain» slow",
    ),
    Scenario(
        "call",
        between(call("callee")),
        "approval",
        "note(note(note(note(«call»))))",
        "note note",
        "note note",
        (APPROVE,),
        children={"callee": between(approval())},
    ),
    Scenario(
        "map",
        chain(each("item", concurrency=1)),
        "calling",
        [
            {"index": n, "input": item, "ok": True, "output": f"look({item})", "error": None}
            for n, item in enumerate(ITEMS)
        ],
        "look look",
        "look look",
        given=ITEMS,
        children={"item": chain(shop("look"))},
    ),
    Scenario(
        "parallel",
        chain(
            {
                "id": "both",
                "parallel": {"noted": [{"id": "note", "tool": "shop.note"}, {"id": "ask", "approval": "Go?"}]},
            }
        ),
        "approval",
        {"noted": "note(«parallel»)"},
        "note",
        answers=(APPROVE,),
        since=3,
    ),
    Scenario("budget", between(shop("look")), "FAILED", before="note look", options={"budget": Budget(tool_calls=2)}),
    Scenario("forked", between(approval()), "CANCELLED", before="note"),
    Scenario(
        "fork",
        between(approval()),
        "approval",
        "note(«fork» edited)",
        "",
        "note",
        ({**APPROVE, "value": "«fork» edited"},),
    ),
    Scenario(
        "event",
        short({"id": "bank", "wait": {"event": "paid", "key": "event", "expires": "never"}}),
        "waiting",
        "«event» paid",
        since=3,
    ),
    Scenario(
        "undo",
        short(
            {"id": "book", "tool": "shop.note", "undo": {"tool": "shop.pay", "with": {"text": "{{.book}}"}}},
            {"id": "stop", "fail": "Sold out."},
        ),
        "approval",
        before="note",
        later="pay",
        answers=(APPROVE,),
        since=3,
    ),
    Scenario("study", STUDY, "approval", answers=(APPROVE,), given="", since=3),
    Scenario(
        "attached",
        short(GATE, {"id": "read", "llm": "Sum it up.", "attach": "{{.attachments}}", "schema": SUMMARY}),
        "approval",
        {"summary": "attached"},
        later="model",
        answers=(APPROVE,),
        given="Only the file names the run.",
        options={"attach": [("notes.txt", f"«attached»{LARGE}".encode())]},
        since=3,
    ),
    Scenario("turn", TURN, "COMPLETED", "model(note(«turn»))", "model note model", since=3),
    Scenario(
        "next_turn",
        TURN,
        "approval",
        "model(pay(«next_turn» pay))",
        "model",
        "pay model",
        (APPROVE,),
        "«next_turn» pay",
        options={"continues": "turn"},
        since=3,
    ),
)
SCHEDULED = chain(shop("note"))


def scenarios_of(sample):
    return [scenario for scenario in SCENARIOS if scenario.since <= sample]


def run_of(model_request):
    return re.findall("«(.*?)»", json.dumps(model_request.body, ensure_ascii=False))[-1]


def reply_to(model_request):
    """Play the model: extract a summary, or call one tool with the user's text and then report the result."""
    last = model_request.body["messages"][-1]
    if "tools" not in model_request.body:
        return {"content": json.dumps({"summary": run_of(model_request)})}
    if last["role"] == "tool":
        return {"content": f"model({last['content']})"}
    name = "shop.pay" if last["content"].endswith("pay") else "shop.note"
    return {"tool_calls": [{"name": name, "arguments": {"text": last["content"]}}]}


def calls_made(root, model):
    """Return the names of the calls in the tools' log and at the model, sorted, by run."""
    log = root / "calls.txt"
    lines = log.read_text("utf-8").split("\n")[:-1] if log.exists() else []
    made = {}
    for run, name in sorted(
        [*(tuple(line.split()) for line in lines), *((run_of(r), "model") for r in model.requests)]
    ):
        made.setdefault(run, []).append(name)
    return made
