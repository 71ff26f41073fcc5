"""Attachments through the life of a run: its tasks, children, retries, forks and records."""

import json

import pytest

from chainwright.schemas import RefusedError
from support.builders import chain, chat, down, reply_of, task
from support.command import Command
from support.files import encoded, files_in, image, pdf, text_in
from support.project import kill

RED, BLUE = image(), image("jpeg", "blue")
ATTACHED = "{{.attachments}}"
ASK = chain({"id": "ask", "llm": "What is it?", "attach": ATTACHED})
OK = {"content": "ok"}


@pytest.fixture(autouse=True)
def _model_that_reads_everything(project):
    project.configure(model="scripted/gpt-4.1")


def store_size(project):
    return sum(file.stat().st_size for file in project.store.rglob("*") if file.is_file())


@pytest.mark.long
async def test_a_20_mb_pdf_is_stored_once_in_a_conversation_of_20_turns(project):
    report, seen = pdf("Annual report", padding=20_000_000), []

    def respond(request):
        seen.append(files_in(request) == [report])
        request.body["messages"][0]["content"] = ""
        return OK

    project.model.respond = respond
    run = await project.run(chain(chat()), "Turn 1", attach=[("report.pdf", report)])
    after_one = store_size(project)
    for turn in range(2, 21):
        run = await project.run(chain(chat()), f"Turn {turn}", continues=run.id)

    assert (seen, len(run.output["messages"])) == ([True] * 20, 40)
    print(f"PDF {len(report):,} bytes; store {after_one:,} after 1 turn, {store_size(project):,} after 20")
    assert len(report) < store_size(project) < len(report) * 1.5
    assert len(run.model_dump_json()) < 20_000


async def test_a_later_turn_adds_its_files_to_its_own_message(project):
    project.model.script(OK, OK)

    first = await project.run(chain(chat()), "This", attach=[("red.png", RED)])
    second = await project.run(chain(chat()), "And this", continues=first.id, attach=[("blue.jpg", BLUE)])

    names = [[file["name"] for file in each.get("files", ())] for each in second.output["messages"]]
    assert (reply_of(second), names) == ("ok", [["red.png"], [], ["blue.jpg"], []])
    assert files_in(project.model.requests[1]) == [RED, BLUE]


async def test_a_file_that_a_task_attaches_in_every_turn_is_sent_and_counted_once(project):
    (project.root / "terms.pdf").write_bytes(terms := pdf("Terms"))
    project.model.script(OK, OK)
    definition = chain({"id": "ask", "llm": "{{.input}}", "attach": "terms.pdf"}, token_limit=2_000)

    second = await project.run(definition, "And then?", continues=(await project.run(definition)).id)

    assert second.output == "ok", second.error
    assert files_in(request := project.model.requests[1]) == [terms]
    assert text_in(request).endswith('<file name="terms.pdf">As above.</file>\n\nAnd then?')


async def test_only_the_tasks_that_attach_a_file_get_it(project):
    (project.root / "terms.pdf").write_bytes(terms := pdf("Terms"))
    project.model.script(OK, {"content": "{}"}, OK)
    definition = chain(
        {"id": "plain", "llm": "Hello"},
        task("read", "extract", goto="last", extract={"schema": {}, "attach": ["{{.input}}.pdf", ATTACHED]}),
        {"id": "last", "llm": "Describe {{last .attachments}}"},
    )

    record = await project.run(definition, "terms", attach=[("red.png", RED), ("blue.jpg", BLUE)])

    assert record.status == "COMPLETED", record.error
    assert [*map(files_in, project.model.requests)] == [[], [RED, BLUE, terms], [BLUE]]


async def test_a_file_in_the_system_message_is_attached(project):
    project.model.script(OK)

    await project.run(chain({"id": "ask", "llm": "Hi", "system": "Use {{.attachments}}"}), attach=[("a", RED)])

    assert files_in(project.model.requests[0]) == [RED]


async def test_extract_gets_the_files_of_a_conversation(project):
    project.model.script(OK, {"content": "{}"})

    await project.run(chain(chat(goto="read"), task("read", "extract", extract={"schema": {}})), attach=[("a", RED)])

    assert files_in(project.model.requests[1]) == [RED]


async def test_a_map_gives_each_child_one_file_and_a_branch_reads_them_all(project):
    project.write("workflows/one.json", chain({"id": "ask", "llm": "What is it?", "attach": "{{.input}}"}, id="one"))
    project.model.respond = lambda request: {"content": ",".join(str(len(each)) for each in files_in(request))}
    definition = chain(
        {"id": "each", "map": "one", "with": ATTACHED},
        {"id": "both", "parallel": {"all": {"llm": "And together?", "attach": ATTACHED}}},
        {"id": "out", "set": ["{{(first .each).output}}", "{{(last .each).output}}", "{{.both.all}}"]},
    )

    record = await project.run(definition, attach=[("red.png", RED), ("blue.jpg", BLUE)])

    sizes = [str(len(RED)), str(len(BLUE))]
    assert record.output == [*sizes, ",".join(sizes)], record.error


async def test_a_retry_and_a_fork_need_the_file_no_longer(project):
    (file := project.root.parent / "outside.png").write_bytes(RED)
    project.write("workflows/ask.json", ASK)
    project.model.script(down(), OK, OK)
    failed = await project.run("ask", attach=[file])
    file.unlink()

    await project.client.retry(failed.id)
    retried = await project.result(failed.id)
    fork = await project.result(await project.client.fork(failed.id, "ask"))

    assert (failed.status, retried.output, fork.output) == ("FAILED", "ok", "ok")
    assert [*map(files_in, project.model.requests)] == [[RED]] * 3
    assert [file.name for file in (await project.client.show(fork.id)).attachments] == ["outside.png"]


@pytest.mark.long
async def test_after_a_kill_a_task_sends_the_version_of_a_file_that_it_first_read(project):
    (file := project.root / "photo").write_bytes(RED)
    project.model.script({"sleep": 100}, OK)
    worker = await project.spawn()
    run = await project.start(chain({"id": "ask", "llm": "What is it?", "attach": "photo"}))
    await project.requests(1)

    kill(worker)
    file.write_bytes(BLUE)
    await project.spawn()

    assert (await project.result(run)).output == "ok"
    assert [*map(files_in, project.model.requests)] == [[RED], [RED]]


async def test_the_same_id_takes_only_the_same_files(project):
    project.model.script(OK)
    await project.run(ASK, id="once", attach=[("a.png", RED)])

    assert await project.start(ASK, id="once", attach=[("a.png", RED)]) == "once"
    for other in ([("a.png", BLUE)], []):
        with pytest.raises(RefusedError, match="belongs to a run with another"):
            await project.start(ASK, id="once", attach=other)


async def test_files_count_towards_the_token_limit(project):
    record = await project.run(ASK | {"token_limit": 4_000}, attach=[("a.pdf", pdf("1", "2")), ("a.png", RED)])

    assert "the request is about 4,502 tokens" in record.error
    assert project.model.requests == []


async def test_a_chain_that_would_ignore_the_files_is_refused(project):
    with pytest.raises(RefusedError, match='no task of "test" uses the attachments; add attach'):
        await project.start(chain({"id": "ask", "llm": "Read the attachments."}), attach=[("a.png", RED)])


async def test_a_run_without_files_fails_unless_they_are_optional(project):
    project.model.script(OK)
    optional = chain({"id": "ask", "llm": "Hi", "attach": "{{.attachments | default list}}"})

    assert "the run has no attachments; start it with --attach FILE" in (await project.run(ASK)).error
    assert (await project.run(optional)).output == "ok"


async def test_the_commands_attach_files_and_name_them_without_their_content(project):
    (project.root / "Q3 März.pdf").write_bytes(report := pdf("Secret figures", "More"))
    (project.root / "red.png").write_bytes(RED)
    project.write("workflows/ask.json", ASK)
    project.model.script(OK)
    await project.work()
    command = Command(project.root)

    ran = await command("run", "ask", "Hi", "--id", "r", "--attach", "Q3 März.pdf", "--attach", "red.png")

    assert (ran.out.strip(), files_in(project.model.requests[0])) == ("ok", [RED, report])
    assert "has attachments" in (await command("test", "--record", "r", code=2)).err
    for arguments in (["r"], ["r", "--step", "1"], ["r", "--json"], ["r", "--step", "1", "--json"]):
        shown = (await command("show", *arguments)).out
        shown = json.dumps(json.loads(shown), ensure_ascii=False) if "--json" in arguments else shown
        assert all(name in shown for name in ("Q3 März.pdf", "red.png"))
        assert not any(content in shown for content in ("Secret figures", encoded(RED)[:20], encoded(report)[:20]))


async def test_a_chain_test_attaches_files(project):
    project.write("workflows/ask.json", ASK)
    project.write("tests/order.txt", "Two lamps")
    expect = {"output": "ok", "requests": [{"text": {"contains": "Two lamps"}}]}
    case = {"name": "reads", "attach": ["tests/order.txt"], "replies": [OK], "expect": expect}
    project.write("tests/ask.json", {"chain": "ask", "tests": [case]})

    assert "1 of 1 test passed" in (ran := await Command(project.root)("test")).out + ran.err


async def test_a_text_file_in_any_usual_encoding_arrives_as_text(project):
    project.model.script(OK)
    encodings = ("utf-8", "utf-8-sig", "utf-16", "cp1252")

    await project.run(ASK, attach=[(f"{each}.csv", "Größe;20 °C".encode(each)) for each in encodings])

    assert text_in(project.model.requests[0]).count(">\nGröße;20 °C\n<") == 4
