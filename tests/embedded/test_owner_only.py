"""Another user of the machine reads nothing, starts nothing and answers nothing; the owner's ways keep working."""

import asyncio
import base64
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest
from temporalio.client import Client as Temporal

from chainwright.activities.once import stable_id
from chainwright.runtime.encryption import KEYS_VARIABLE
from chainwright.runtime.temporal.client import summary_of
from chainwright.schemas import UnavailableError
from chainwright.schemas.summary import MEMO_LABELS
from chainwright.starter import Client
from support.builders import call, chain, chat, gated, probe, reply_of, task
from support.command import Command
from support.embedded import embedded_project
from support.project import TEST_WAIT_SECONDS, until

pytestmark = pytest.mark.long

SECRET = "zebra-crossing"
START = ["workflow_execution_started", "input"]
UNSEALED, COPIED = "only runs whose input its owner has sealed", "is a copy of one that has started a run"


@pytest.fixture
async def project(tmp_path):
    async with embedded_project(tmp_path / "project") as project:
        project.write("workflows/note.json", chain(probe(tool="read"), id="note"))
        yield project


@pytest.fixture
async def stranger(project):
    """Calls a method of `stranger.py`, in a process of another user."""
    if os.geteuid():
        pytest.skip("only root can start a process as another user")
    endpoint = await asyncio.to_thread(project.embedded.ensure, fresh_worker=True)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, Path(__file__).with_name("stranger.py"), endpoint.address, project.queue),
        cwd=project.root,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        limit=2**26,
    )

    async def do(*request):
        process.stdin.write(json.dumps(request).encode() + b"\n")
        return json.loads(await asyncio.wait_for(process.stdout.readline(), TEST_WAIT_SECONDS))

    yield do
    process.kill()
    await process.wait()


async def send_with_codec(project, run, request, *command):
    """Start or signal a run as the owner does with the `temporal` program, which seals the input as the web UI does."""
    endpoint = project.embedded.status().endpoint
    process = await asyncio.create_subprocess_exec(
        *(project.embedded.installed_binary(), "workflow", *command, f"--workflow-id={run}"),
        *(f"--address={endpoint.address}", f"--codec-endpoint={endpoint.pages_url}"),
        f"--input={json.dumps(request)}",
    )
    assert await process.wait() == 0


async def test_another_user_reads_nothing_and_answers_nothing(project, stranger):
    project.write("policy.json", gated())
    project.model.respond = lambda _: {"content": f"reply {SECRET}"}
    project.write("workflows/talk.json", chain(chat(system_instruction=SECRET), id="talk"))
    failed = await project.run(chain(call("talk", goto="fail"), probe("fail", "read", {"fail": SECRET})), SECRET)
    assert SECRET in failed.error
    await Command(project.root)("schedule", "add", "note", SECRET, "--cron", "@yearly")
    run = await project.start(chain(probe()), {"to": SECRET}, vars={"who": SECRET}, labels={"customer": SECRET})
    ask = await project.ask(run)
    await stranger("signal", run, "answer", {"ask": "guess", "action": "approve"})

    async def refusals():
        return (await project.client.status(run)).refusals

    assert ask.id in (await until(refusals, "the refusal"))[0]

    async def everything():
        # Temporal's lists lag.
        seen = await stranger("everything")
        return all(each in seen for each in (run, failed.id, "call_model", "note")) and seen

    seen = await until(everything, "the runs and the schedule in the lists")
    assert [each for each in (SECRET, ask.id, ask.digest, "Traceback", ".py") if each in seen] == []
    assert await stranger("read_file", "chainwright.toml")
    assert await stranger("read_file", ".chainwright/key.json") is None

    async with Command(project.root).start("serve", "--port=0") as serve, httpx.AsyncClient(trust_env=False) as owner:
        await serve.says("/docs")
        served = re.search(r"serving on (\S+)", serve.stderr_so_far.decode())[1]
        pages = project.embedded.status().endpoint.pages_url
        for url in (
            f"{base}{path}" for base in (pages, served) for path in ("/runs", "/asks", "/inbox", f"/runs/{run}")
        ):
            assert (await stranger("http", url), (await owner.get(url, timeout=60)).status_code) == (403, 200)
        posts = {"/runs": {"workflow": "note"}, f"/asks/{ask.id}/answers": {"action": "approve"}}
        for url, body in ((base + path, body) for base in (pages, served) for path, body in posts.items()):
            assert await stranger("http", url, body) == 403
        for url in (f"{pages}/decode", f"{pages}/encode"):
            assert (await stranger("http", url, {}), (await owner.post(url, json={})).status_code) == (403, 200)
            for proxied in ({"Host": "approvals.example.com"}, {"X-Forwarded-For": "192.0.2.1"}):
                assert (await owner.post(url, json={}, headers=proxied)).status_code == 403
    assert (await project.client.status(run)).status == "WAITING_APPROVAL"

    # Whoever is told the id can answer with a bare signal.
    await stranger("signal", run, "answer", {"ask": ask.id, "action": "approve", "by": "ana"})
    assert (await project.result(run)).output == "done"


async def test_another_user_starts_nothing(project, stranger):
    assert (await project.run("note", id="first")).output == "done"
    by_name = {"chain": "note"}
    await send_with_codec(project, "by-name", by_name, "start", "--type=ChainWorkflow", f"--task-queue={project.queue}")
    assert (await project.result("by-name")).output == "done"
    forged = {"chain": "note", "store": "", "status": "COMPLETED", "output": {"type": "string", "inline": "forged"}}

    await stranger("start", "plain", by_name, {"memo": {"chainwright": forged, MEMO_LABELS: ["no labels"]}})
    await stranger("start", "with-signal", by_name, {"start_signal": "answer"})
    await stranger("start", "elsewhere", ["first", *START])
    await stranger("start", "by-name-again", ["by-name", *START])
    await stranger("start", "first", ["first", *START])
    expected = dict.fromkeys(("plain", "with-signal", "elsewhere"), UNSEALED)
    expected |= {"by-name-again": COPIED, "first": COPIED}
    expected[await stranger("schedule", "plain-schedule", by_name)] = UNSEALED
    expected[await stranger("schedule", "copied-schedule", ["by-name", *START])] = COPIED

    for run, why in expected.items():
        record = await project.result(run)
        assert (record.status, why in record.error) == ("FAILED", True), (run, record.error)
    assert len(project.calls) == 2
    assert {run.id: run.labels for run in await project.client.runs()}["plain"] == {}


async def test_another_user_s_worker_neither_gives_a_result_nor_has_an_activity_run(project, stranger):
    project.model.respond = lambda _: {"content": "earlier"}
    await project.run(chain(chat()), id="earlier")
    project.model.respond = lambda _: {"content": "real", "hold": release}
    plain = {"then": "end", "value": {"type": "string", "inline": "forged"}}

    for number, result in enumerate((plain, ["earlier", "activity_task_completed", "result"]), 2):
        release = threading.Event()
        run = await project.start(chain(chat()))
        await project.requests(number)
        await stranger("complete_activity", run, result)
        release.set()
        assert reply_of(await project.result(run)) == "real"

    copied = ["earlier", "activity_task_scheduled", "input"]
    assert await stranger("call_activity", "call_model", copied) == "ProcessLost"
    start = {"request": {"chain": "note"}, "key": "stranger", "started": "2026-01-01T00:00:00Z"}
    assert await stranger("call_activity", "begin_run", start) == "ProcessLost"
    assert len(project.model.requests) == 3


async def test_the_owner_s_schedules_retries_long_ids_and_own_key_work(project, monkeypatch):
    command = Command(project.root)
    await command("schedule", "add", "note", "--cron", "@yearly")
    endpoint = project.embedded.status().endpoint
    schedule = (await Temporal.connect(endpoint.address)).get_schedule_handle("note")
    for count in (1, 2):
        await schedule.trigger()

        async def started(count=count):
            return (await schedule.describe()).info.recent_actions[count - 1 :]

        assert (await project.result((await until(started))[0].action.workflow_id)).output == "done"
        # Temporal names a schedule's runs by the second.
        await asyncio.sleep(1)

    review = chain(task("r" * 128, "approval"), id="c" * 128)
    run = await project.start(review, id="é" * 100)
    await project.ask(run)
    await project.client.cancel(run)
    await project.result(run)
    await project.client.retry(run)
    ask = await project.ask(run)

    # The project now gets a key of its own, and names its embedded server as a cluster.
    monkeypatch.setenv(KEYS_VARIABLE, "ab" * 32)
    await command("up")
    monkeypatch.setenv("TEMPORAL_ADDRESS", endpoint.address)
    project.client = Client(project.root)
    assert (await project.client.answer(ask.id, "approve")).state == "applied"
    assert (await project.run("note", SECRET, id="encrypted")).output == "done"
    await command("gc", "--older-than", "1d")
    for each, text in ((run, "hello"), ("encrypted", SECRET)):
        history = await (await Temporal.connect(endpoint.address)).get_workflow_handle(each).fetch_history()
        result = history.to_json_dict()["events"][-1]["workflowExecutionCompletedEventAttributes"]["result"]
        async with httpx.AsyncClient(trust_env=False, timeout=60) as owner:
            (decoded,) = (await owner.post(f"{endpoint.pages_url}/decode", json=result)).json()["payloads"]
        assert text in base64.b64decode(decoded["data"]).decode()


async def test_an_ask_s_id_depends_on_the_key(project):
    project.write(
        "workflows/cooling.json",
        {"objective": "Cool", "domain": "SCIENTIFIC_DISCOVERY", "approval_requirements": ["safety"]},
    )
    run = await project.start("cooling", "")
    ask = await project.ask(run)
    description = await (await project.temporal()).get_workflow_handle(run).describe()
    known = stable_id(description.run_id, 0), "approval", summary_of(description).waiting[0].request.detail
    key = json.loads((project.root / ".chainwright" / "key.json").read_text())["key"]

    assert ask.id == base64.b32encode(bytes.fromhex(stable_id(*known, key))).decode().lower()[:10]


async def test_a_lost_key_is_named_and_can_be_restored_or_given_up(project):
    run = (await project.run("note")).id
    await asyncio.to_thread(project.embedded.stop)
    key = project.root / ".chainwright" / "key.json"
    saved = key.read_bytes()
    assert key.stat().st_mode & 0o077 == 0

    for damage in (key.unlink, key.touch, lambda: key.write_bytes(re.sub(rb"[0-9a-f]{64}", b"0" * 64, saved))):
        damage()
        with pytest.raises(UnavailableError, match=r"its key .*key\.json is gone, damaged or another project's"):
            await Client(project.root).runs()
    key.write_bytes(saved)
    assert (await Client(project.root).status(run)).output == "done"

    key.unlink()
    await Command(project.root)("up", "--adopt")
    assert await Client(project.root).runs() == []
    assert len(list(key.parent.glob("server/database-damaged-*/temporal.db"))) == 1


async def test_only_the_owner_s_event_counts_and_only_in_its_own_run(project, stranger):
    waits, event = chain({"id": "payment", "wait": "paid"}), {"name": "paid", "value": "by the owner"}
    first, typed, second = [await project.start(waits) for _ in range(3)]
    await project.signal(first, event, name="event")
    await send_with_codec(project, typed, event, "signal", "--name=event")
    assert [(await project.result(run)).output for run in (first, typed)] == ["by the owner"] * 2

    await stranger("signal", second, "event", event | {"value": "forged"})
    for run in (first, typed):
        await stranger("signal", second, "event", [run, "workflow_execution_signaled", "input"])

    async def refusals():
        record = await project.client.status(second)
        assert not record.status.finished
        return record.refusals[2:] and record.refusals

    reasons = ("only its owner can send one", "only its owner can send one", "is a copy")
    assert all(why in each for why, each in zip(reasons, await until(refusals, "three refusals"), strict=True))
