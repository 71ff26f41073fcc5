"""Listing and answering asks with the command."""

import json
import os
import pty
from contextlib import asynccontextmanager, suppress

from support.builders import chain, chat, gated, probe, task
from support.project import until

HOSTILE = "\x1b[2J\x1b]0;owned\x07\u202e"


async def test_an_ask_is_listed_whole_edited_and_then_refuses_a_second_answer(cli, project):
    project.write("policy.json", gated())
    run = await project.start(chain(probe()), {"amount": 500, "note": "long " * 900 + HOSTILE})
    ask = await project.ask(run)

    async def listed():
        return [each for each in (await cli("approvals", "--json")).json if each["run_id"] == run]

    assert [each["id"] for each in await until(listed)] == [ask.id]
    shown = (await cli("approvals", ask.id)).out
    assert (shown.count("long"), f"chainwright approve {ask.id}" in shown) == (900, True)
    assert not set(shown) & set("\x1b\x07\u202e")

    assert "digest" in (await cli("approve", ask.id, "--digest", "stale", code=1)).out
    assert "the edit:1:" in (await cli("approve", ask.id, "--edit", "{amount", code=2)).err
    approved = await cli("approve", ask.id, "--edit", '{"amount": 50}', "--as", "Ana", "--reason", "half is fair")
    assert (approved.out, '"amount": 500' in approved.err) == ("applied: approved\n", True)
    assert "approved by Ana" in (await cli("reject", ask.id, code=1)).out
    assert "not applied" in (await cli("approve", "nosuchask1", code=1)).err

    await project.result(run)
    assert [call["input"] for call in project.calls] == [{"amount": 50}]
    assert "Ana (unverified)" in (await cli("status", run)).out


async def test_answer_and_resolve_read_json_only_where_it_is_wanted(cli, project):
    seats = task("seats", "ask", ask={"schema": {"type": "integer"}}, goto="fail")
    failing = probe("fail", args={"fail": "no"}, on_error="pause", goto="show")
    show = task("show", **{"with": ["{{.name}}", "{{.seats}}", "{{.fail}}"]})
    run = await project.start(chain(task("name", "ask", goto="seats"), seats, failing, show))
    ask = None
    for command in (["answer", "007"], ["answer", "12"], ["resolve", "done", "--result", '{"id": 1}']):
        ask = await project.ask(run, after=ask)
        await cli(command[0], ask.id, *command[1:])

    assert (await project.result(run)).output == ["007", 12, {"id": 1}]


async def test_run_without_a_terminal_prints_the_ask_and_continues_when_it_is_answered(cli, project):
    project.write("policy.json", gated())
    project.write("workflows/pay.json", chain(probe()))

    async with cli.start("run", "pay", "hi", "--id", project.queue) as attached:
        await attached.says("chainwright approve ")
        await project.client.answer((await project.ask(project.queue)).id, "approve", by="Ana")
        ended = (await attached.end()).exits(0)

    assert ended.out == "done\n"
    assert "approve by Ana" in ended.err


async def test_run_on_a_terminal_takes_answers_in_place_and_from_elsewhere(cli, project):
    project.write("policy.json", gated())
    tasks = [probe(name, input_var="input", goto=to) for name, to in (("a", "b"), ("b", "c"), ("c", "end"))]
    for each in tasks:
        each["transition"]["on_denied"] = each["transition"]["branches"][0]["goto"]
    project.write("workflows/pay.json", chain(*tasks))

    async with terminal(cli, "run", "pay", HOSTILE, "--id", project.queue) as screen:
        await screen.shows("waiting for approval")
        first = await project.ask(project.queue)
        await screen.answer(f"{first.id}: approve, reject or edit?", "")
        await screen.answer("edit?", "e")
        await screen.answer("on one line:", "edited")
        second = await project.ask(project.queue, after=first)
        await screen.answer(f"{second.id}: approve", "reject")
        await screen.answer("why?", "not now")
        third = await project.ask(project.queue, after=second)
        await screen.shows(f"{third.id}: approve")
        await project.client.answer(third.id, "reject")

    record = await project.result(project.queue)
    assert [(ask.outcome, ask.answers[0].reason) for ask in record.approvals] == [
        ("approved", ""),
        ("rejected", "not now"),
        ("rejected", ""),
    ]
    assert [call["input"] for call in project.calls] == ["edited"]
    assert "\x1b]0;" not in screen.text


async def test_continue_takes_the_next_turn(cli, project):
    project.write("workflows/talk.json", chain(chat()))
    project.model.script({"content": "Hi."}, {"content": "Fine."})
    await cli("run", "talk", "Hello", "--id", project.queue)

    assert (await cli("run", "talk", "And you?", "--continue", project.queue)).out == "Fine.\n"
    assert len(project.model.requests[1].body["messages"]) == 3


async def test_validate_checks_the_policy(cli, project):
    project.write("workflows/pay.json", chain(probe()))
    project.write("policy.json", gated())
    assert "policy checked: 0 errors, 0 warnings" in (await cli("validate")).err

    project.write("policy.json", {"rules": [{"action": "aprove"}]})
    assert "policy.json:1:" in (await cli("validate", code=2)).out
    assert "policy.json:1:" in (await cli("run", "pay", "hi", code=2)).err


async def test_a_rule_that_looks_misspelt_is_a_warning_on_the_run(cli, project):
    project.write(
        "policy.json", {"default_action": "allow", "rules": [{"tools": "probe", "tool": "Work", "action": "deny"}]}
    )

    assert (await project.run(chain(probe()))).warnings == ('rule 1 of policy.json names "Work"; did you mean "work"?',)


class Terminal:
    def __init__(self, descriptor):
        self._descriptor, self._raw, self._read_to = descriptor, b"", 0
        os.set_blocking(descriptor, False)

    @property
    def text(self):
        with suppress(OSError):
            while piece := os.read(self._descriptor, 4096):
                self._raw += piece
        return self._raw.decode(errors="replace")

    async def shows(self, text):
        await until(lambda: text in self.text[self._read_to :], json.dumps(text))
        self._read_to = self.text.index(text, self._read_to) + len(text)

    async def answer(self, prompt, line):
        await self.shows(prompt)
        os.write(self._descriptor, f"{line}\n".encode())


@asynccontextmanager
async def terminal(cli, *arguments):
    ours, theirs = pty.openpty()
    try:
        async with cli.start(*arguments, stdin=theirs, output=theirs, TERM="xterm") as attached:
            yield (screen := Terminal(ours))
            await until(lambda: screen.text and attached.process.returncode is not None, "the command to end")
            assert attached.process.returncode == 0, screen.text
    finally:
        os.close(ours)
        os.close(theirs)
