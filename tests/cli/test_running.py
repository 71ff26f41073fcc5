"""The commands for runs, on the shared server."""

import asyncio
import json
import os
import pty
import signal
from contextlib import suppress

import pytest

from support.command import Command
from support.lab import chain, chat, is_running, probe, task, until

pytestmark = pytest.mark.long

WAITING = chain(probe(args={"until": "go", "give": "finished"}))


async def test_stdout_has_the_last_reply_alone_and_stderr_the_progress(cli, lab):
    lab.write("workflows/ask.json", chain(chat(system_instruction="Be {{var:mood}}.", print="asked {{.input}}")))
    lab.model.script({"content": "Hello, Ada."})

    ran = await cli("run", "ask", "hi", "--var", "mood=a=b", "--id", lab.queue, CHAINWRIGHT_UI_URL="http://ui.test")

    assert ran.out == "Hello, Ada.\n"
    assert f"http://ui.test/namespaces/default/workflows/{lab.queue}" in ran.err
    assert "✓ chat" in ran.err
    assert "asked hi" in ran.err
    assert lab.model.requests[0].body["messages"][0]["content"].startswith("Be a=b.")


async def test_a_failed_run_exits_1_and_prints_only_a_record_that_was_asked_for(cli, lab):
    lab.write("workflows/fail.json", chain(probe(args={"fail": "out of stock"})))

    ran = await cli("run", "fail", "--id", lab.queue, code=1)
    record = (await cli("result", lab.queue, "--json", code=1)).json

    assert ran.out == ""
    assert "out of stock" in ran.err
    assert f"chainwright retry {lab.queue}\n" in ran.err
    assert (record["status"], record["task"], record["output"]) == ("FAILED", "probe", None)
    assert "out of stock" in record["error"]


async def test_a_reached_budget_names_its_flag_and_tokens_and_cost_are_shown_by_step_and_by_run(lab):
    prices = '\n[prices."scripted/main"]\ninput = 10\noutput = 20\n'
    lab.write("chainwright.toml", (lab.root / "chainwright.toml").read_text() + prices)
    await lab.work()
    cli = Command(lab.root)
    lab.write("workflows/loop.json", chain(chat(goto="chat", input_var="input")))
    lab.model.respond = lambda _: {"content": "More.", "usage": {"prompt_tokens": 1_000, "completion_tokens": 100}}

    ran = await cli("run", "loop", "hi", "--max-cost", "0.02", "--id", lab.queue, code=1)
    shown = await cli("status", lab.queue)

    assert len(lab.model.requests) == 2
    for text in (ran.err, shown.out + shown.err):
        assert text.count("1,100 tokens, $0.012") == 2
        assert "2 model calls (2,000 tokens in, 200 out, $0.024)" in text
        assert f"chainwright retry {lab.queue} --max-cost USD" in text


async def test_a_kerf_workflow_prints_its_result_alone_unless_it_is_debugged(cli, lab):
    lab.write("workflows/loud.json", {"tool_chain": [{"tool": "uppercase"}]})

    ran = await cli("run", "loud", stdin=b" piped\n")
    debugged = await cli("run", "loud", " piped\n", "--debug")

    assert ran.out == debugged.out == '{\n  "output": " PIPED\\n"\n}\n'
    assert ran.err == ""
    assert 'in  " piped\\n"' in debugged.err


async def test_a_map_s_progress_is_shown_while_it_lasts(cli, lab):
    lab.write("workflows/item.json", chain(probe()))
    lab.write("workflows/all.json", chain(task("each", "map", map={"workflow": "item"})))
    items = json.dumps([{}, {"until": "go"}])

    async with cli.start("run", "all", items, "--input-type", "json", "--id", lab.queue) as attached:
        await attached.says("each: 1 of 2 items")
        assert "progress 1 of 2 items" in (await cli("status", lab.queue)).out
        lab.write("go", "")
        assert [item["output"] for item in (await attached.end()).exits(0).json] == ["done", "done"]


async def test_an_id_starts_one_run_and_refuses_other_input(cli, lab):
    lab.write("workflows/pay.json", chain(probe(args={"give": "paid"})))

    first = await cli("run", "pay", "order 17", "--id", lab.queue, "--json")
    again = await cli("run", "pay", "order 17", "--id", lab.queue, "--json")
    other = await cli("run", "pay", "order 18", "--id", lab.queue, code=2)

    assert {"id", "status", "output", "error", "steps", "prints", "approvals", "usage"} <= set(first.json)
    assert (first.json["status"], first.json["output"]) == ("COMPLETED", "paid")
    assert again.json == first.json
    assert "choose a new id" in other.err
    assert len(lab.calls) == 1


async def test_a_detached_run_is_listed_shown_and_waited_for(cli, lab):
    lab.write("workflows/wait.json", WAITING)

    run = (await cli("run", "wait", "--detach")).out.removesuffix("\n")
    await lab.call(1)

    assert "EXECUTING at probe" in (await cli("status", run)).out
    rows = [line.split() for line in (await cli("runs", "--limit", "1000")).out.splitlines()]
    assert [run, "test", "EXECUTING"] in [row[:3] for row in rows]
    lab.write("go", "")
    assert (await cli("result", run)).out == "finished\n"


async def test_ctrl_c_detaches_and_the_run_goes_on(cli, lab):
    lab.write("workflows/wait.json", WAITING)

    async with cli.start("run", "wait", "--id", lab.queue) as attached:
        await attached.says(f"run {lab.queue}")
        attached.process.send_signal(signal.SIGINT)
        left = (await attached.end()).exits(130)
    lab.write("go", "")

    assert left.out == ""
    assert f"chainwright result {lab.queue}" in left.err
    assert (await lab.result(lab.queue)).output == "finished"


async def test_cancel_stops_the_run_and_its_call(cli, lab):
    run = await lab.start(WAITING)
    call = await lab.call(1)

    assert f"cancelled {run}" in (await cli("cancel", run)).err

    assert (await cli("status", run, "--json")).json["status"] == "CANCELLED"
    await until(lambda: not is_running(call["pid"]), "the tool's end")


async def test_cancelling_a_finished_run_exits_1(cli, lab):
    record = await lab.run(chain(task("done")))

    assert "already ended as COMPLETED" in (await cli("cancel", record.id, code=1)).err


async def test_piped_text_comes_back_unchanged(cli):
    text = "naïve 项目\r\n\x1b[1m{{.input}}\n"

    assert (await cli("run", "echo", stdin=text.encode())).out == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_files_saved_on_windows_are_read_from_any_path(cli, lab, encoding):
    folder = lab.root / "мои файлы 资料"
    folder.mkdir()
    given = {"name": "Zoë 项目", "items": [1, 2.5, None]}
    for name, data in {"my chain.json": chain(task("echo")), "вход 1.json": given}.items():
        (folder / name).write_text(json.dumps(data, indent=2, ensure_ascii=False), encoding, newline="\r\n")

    ran = await cli("run", folder / "my chain.json", "--input-file", folder / "вход 1.json", "--input-type", "json")

    assert ran.json == given


async def test_a_tool_s_escape_sequences_never_reach_a_terminal(cli, lab):
    active = ["\x1b]0;title\x07", "\x1b[2J", "\x9b2J", "\u202e"]
    text = "before" + "".join(active) + "after"
    failing = probe("fail", args={"fail": text}, on_failure="give")
    lab.write(
        "workflows/loud.json", chain(failing, probe("give", args={"give": text}, print="{{.give}}", eval="{{.give}}"))
    )

    for arguments in (["run", "loud", "x", "--id", lab.queue], ["status", lab.queue]):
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
