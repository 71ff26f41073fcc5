"""The commands for runs, on the shared server."""

import asyncio
import json
import os
import pty
import signal
from contextlib import suppress

import pytest

from support.builders import chain, chat, probe, task, work
from support.command import Command
from support.project import is_running, until

pytestmark = pytest.mark.long

WAITING = chain(probe(args={"until": "go", "give": "finished"}))


async def test_stdout_has_the_last_reply_alone_and_stderr_the_progress(cli, project):
    project.write("workflows/ask.json", chain(chat(system_instruction="Be {{var:mood}}.", print="asked {{.input}}")))
    project.model.script({"content": "Hello, Ada."})

    ran = await cli("run", "ask", "hi", "--var", "mood=a=b", "--id", project.queue, CHAINWRIGHT_UI_URL="http://ui.test")

    assert ran.out == "Hello, Ada.\n"
    assert f"http://ui.test/namespaces/default/workflows/{project.queue}" in ran.err
    assert "✓ chat" in ran.err
    assert "asked hi" in ran.err
    assert project.model.requests[0].body["messages"][0]["content"].startswith("Be a=b.")


async def test_a_failed_run_exits_1_and_prints_only_a_record_that_was_asked_for(cli, project):
    project.write("workflows/fail.json", chain(probe(args={"fail": "out of stock"})))

    ran = await cli("run", "fail", "--id", project.queue, code=1)
    record = (await cli("result", project.queue, "--json", code=1)).json

    assert ran.out == ""
    assert "out of stock" in ran.err
    assert f"chainwright retry {project.queue}\n" in ran.err
    assert (record["status"], record["task"], record["output"]) == ("FAILED", "probe", None)
    assert "out of stock" in record["error"]


async def test_a_reached_budget_names_its_flag_and_tokens_and_cost_are_shown_by_step_and_by_run(project):
    prices = '\n[prices."scripted/main"]\ninput = 10\noutput = 20\n'
    project.write("chainwright.toml", (project.root / "chainwright.toml").read_text() + prices)
    await project.work()
    cli = Command(project.root)
    project.write("workflows/loop.json", chain(chat(goto="chat", input_var="input")))
    project.model.respond = lambda _: {"content": "More.", "usage": {"prompt_tokens": 1_000, "completion_tokens": 100}}

    ran = await cli("run", "loop", "hi", "--max-cost", "0.02", "--id", project.queue, code=1)
    shown = await cli("status", project.queue)

    assert len(project.model.requests) == 2
    for text in (ran.err, shown.out + shown.err):
        assert text.count("1,100 tokens, $0.012") == 2
        assert "2 model calls (2,000 tokens in, 200 out, $0.024)" in text
        assert f"chainwright retry {project.queue} --max-cost USD" in text


async def test_a_kerf_workflow_prints_its_result_alone_unless_it_is_debugged(cli, project):
    project.write("workflows/loud.json", {"tool_chain": [{"tool": "uppercase"}]})

    ran = await cli("run", "loud", stdin=b" piped\n")
    debugged = await cli("run", "loud", " piped\n", "--debug")

    assert ran.out == debugged.out == '{\n  "output": " PIPED\\n"\n}\n'
    assert ran.err == ""
    assert 'in  " piped\\n"' in debugged.err


async def test_a_map_s_progress_is_shown_while_it_lasts(cli, project):
    project.write("workflows/item.json", chain(probe()))
    project.write("workflows/all.json", chain(task("each", "map", map={"workflow": "item"})))
    items = json.dumps([{}, {"until": "go"}])

    async with cli.start("run", "all", items, "--input-type", "json", "--id", project.queue) as attached:
        await attached.says("each: 1 of 2 items")
        assert "progress 1 of 2 items" in (await cli("status", project.queue)).out
        project.write("go", "")
        assert [item["output"] for item in (await attached.end()).exits(0).json] == ["done", "done"]


async def test_an_id_starts_one_run_and_refuses_other_input(cli, project):
    project.write("workflows/pay.json", chain(probe(args={"give": "paid"})))

    first = await cli("run", "pay", "order 17", "--id", project.queue, "--json")
    again = await cli("run", "pay", "order 17", "--id", project.queue, "--json")
    other = await cli("run", "pay", "order 18", "--id", project.queue, code=2)

    assert {"id", "status", "output", "error", "steps", "prints", "approvals", "usage"} <= set(first.json)
    assert (first.json["status"], first.json["output"]) == ("COMPLETED", "paid")
    assert again.json == first.json
    assert "choose a new id" in other.err
    assert len(project.calls) == 1


async def test_a_detached_run_is_listed_shown_and_waited_for(cli, project):
    project.write("workflows/wait.json", WAITING)

    run = (await cli("run", "wait", "--detach")).out.removesuffix("\n")
    await project.slow_call(run)

    assert "EXECUTING at probe" in (await cli("status", run)).out
    rows = [line.split() for line in (await cli("runs", "--limit", "1000")).out.splitlines()]
    assert [run, "test", "EXECUTING"] in [row[:3] for row in rows]
    project.write("go", "")
    assert (await cli("result", run)).out == "finished\n"


async def test_ctrl_c_detaches_and_the_run_continues(cli, project):
    project.write("workflows/wait.json", WAITING)

    async with cli.start("run", "wait", "--id", project.queue) as attached:
        await attached.says(f"run {project.queue}")
        attached.process.send_signal(signal.SIGINT)
        left = (await attached.end()).exits(130)
    project.write("go", "")

    assert left.out == ""
    assert f"chainwright result {project.queue}" in left.err
    assert (await project.result(project.queue)).output == "finished"


async def test_cancel_stops_the_run_and_its_call(cli, project):
    run = await project.start(WAITING)
    call = await project.call(1)

    assert f"cancelled {run}" in (await cli("cancel", run)).err

    assert (await cli("status", run, "--json")).json["status"] == "CANCELLED"
    await until(lambda: not is_running(call["pid"]), "the tool's end")


async def test_cancel_says_that_an_undo_waits_for_an_answer(cli, project):
    book = {"id": "book", **work(), "undo": work(fail="no refund")}
    run = await project.start(chain(book, {"id": "sign", "approval": "Go on?"}))
    await project.ask(run)

    assert f"may wait for an answer; see `chainwright status {run}`" in (await cli("cancel", run)).err
    assert "no refund" in (await cli("status", run)).out


async def test_cancelling_a_finished_run_exits_1(cli, project):
    record = await project.run(chain(task("done")))

    assert "already ended as COMPLETED" in (await cli("cancel", record.id, code=1)).err


async def test_piped_text_comes_back_unchanged(cli):
    text = "naïve 项目\r\n\x1b[1m{{.input}}\n"

    assert (await cli("run", "echo", stdin=text.encode())).out == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_files_saved_on_windows_are_read_from_any_path(cli, project, encoding):
    folder = project.root / "мои файлы 资料"
    folder.mkdir()
    given = {"name": "Zoë 项目", "items": [1, 2.5, None]}
    for name, data in {"my chain.json": chain(task("echo")), "вход 1.json": given}.items():
        (folder / name).write_text(json.dumps(data, indent=2, ensure_ascii=False), encoding, newline="\r\n")

    ran = await cli("run", folder / "my chain.json", "--input-file", folder / "вход 1.json", "--input-type", "json")

    assert ran.json == given


async def test_a_tool_s_escape_sequences_never_reach_a_terminal(cli, project):
    active = ["\x1b]0;title\x07", "\x1b[2J", "\x9b2J", "\u202e"]
    text = "before" + "".join(active) + "after"
    failing = probe("fail", args={"fail": text}, on_failure="give")
    project.write(
        "workflows/loud.json", chain(failing, probe("give", args={"give": text}, print="{{.give}}", eval="{{.give}}"))
    )

    for arguments in (["run", "loud", "x", "--id", project.queue], ["status", project.queue]):
        screen = await on_a_terminal(cli, arguments)

        assert screen.count("before\\u001b]0;title") >= 3, screen
        assert [sequence for sequence in active if sequence in screen] == []


async def on_a_terminal(cli, arguments):
    ours, theirs = pty.openpty()

    def read():
        screen = b""
        # Linux reports the other side's closing as an error.
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while piece := terminal.read(4096):
                screen += piece
        return screen.decode()

    async with cli.start(*arguments, stdin=theirs, output=theirs, TERM="xterm") as attached:
        os.close(theirs)
        screen, ended = await asyncio.gather(asyncio.to_thread(read), attached.end())
    assert ended.code == 0, screen
    return screen
