"""The default set-up: no cluster, and real background processes to kill."""

import json
import os
import re
import shutil
import signal
import threading

import httpx
import psutil
import pytest

from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.starter.embedded import EmbeddedServer
from support.builders import agent, calls, chain, chat
from support.model_server import ModelServer
from support.project import ProjectHarness, is_running, until

pytestmark = pytest.mark.long


@pytest.fixture
async def embedded(alone):
    """A view of the processes that commands start in the folder. None outlives the test."""
    view = EmbeddedServer(Project(alone.folder), Settings())
    yield view
    await kill_everything(view)


@pytest.fixture
def project(alone):
    shutil.rmtree(alone.folder)
    with ModelServer() as model:
        yield ProjectHarness(alone.folder, model)


async def kill_everything(embedded):
    now = embedded.status()
    pids = [pid for pid in (*now.supervisor_pids, now.server_pid, now.worker_pid, *now.draining_pids) if pid]
    pids += now.pages_pids
    # Stopped first, so that no supervisor has time to restart anything.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in filter(psutil.pid_exists, pids):
            os.kill(pid, number)
    await until(lambda: not any(map(is_running, pids)), "the processes' end")


async def test_a_newcomer_runs_a_chain_edits_its_tool_and_stops_the_server(alone, embedded):
    await alone("init")

    first = await alone("run", "hello", "to be or not to be")

    assert first.out == "Words: 6. Most frequent: to, be, or.\n"
    link = re.search(r"http://127\.0\.0\.1:\d+/namespaces/\S+", first.err)[0]
    async with httpx.AsyncClient(trust_env=False) as browser:
        behind_the_page = await browser.get(link.replace("/namespaces/", "/api/v1/namespaces/"))
    assert behind_the_page.json()["workflowExecutionInfo"]["status"] == "WORKFLOW_EXECUTION_STATUS_COMPLETED"

    tools = alone.folder / "tools" / "words.py"
    tools.write_text(tools.read_text().replace("text.lower()", "text.upper()"))
    assert (await alone("run", "hello", "to be")).out == "Words: 2. Most frequent: TO, BE.\n"

    up = (await alone("up", "--json")).json
    report = (await alone("doctor")).out
    assert up["address"] in report
    assert "keeps an ended run for 3,650 days" in report
    await alone("down")
    await until(lambda: not is_running(up["server_pid"]) and not is_running(up["worker_pid"]), "their end")


async def test_an_attached_run_outlives_its_worker_and_then_its_server(alone, embedded, project):
    release = threading.Event()
    project.model.script(
        calls({"give": "sunny"}), {"hold": threading.Event()}, {"content": "It is sunny.", "hold": release}
    )
    project.write("workflows/agent.json", agent())

    async with alone.start("run", "agent", "Weather?", "--json") as attached:
        await project.requests(2)
        os.kill(embedded.status().worker_pid, signal.SIGKILL)
        last = await project.requests(3)
        now = embedded.status()
        # The supervisors are held, so that the server is still dead when the call finishes.
        for pid in now.supervisor_pids:
            os.kill(pid, signal.SIGSTOP)
        os.kill(now.server_pid, signal.SIGKILL)
        release.set()
        await until(last.answered.is_set, "the reply")
        for pid in now.supervisor_pids:
            os.kill(pid, signal.SIGCONT)
        record = (await attached.end()).exits(0).json

    assert record["output"]["messages"][-1]["content"] == "It is sunny."
    assert [step["attempt"] for step in record["steps"]] == [0, 0, 0]
    assert (len(project.model.requests), len(project.calls)) == (3, 1)


async def test_result_brings_back_a_run_after_everything_was_killed(alone, embedded, project):
    project.model.script({"content": "First."}, {"hold": threading.Event()}, {"content": "Second."})
    project.write("workflows/two.json", chain(chat("one", goto="two"), chat("two")))
    await alone("run", "two", "hi", "--id", "night", "--detach")
    await project.requests(2)

    await kill_everything(embedded)

    assert (await alone("result", "night")).out == "Second.\n"
    assert ["First." in json.dumps(request.body) for request in project.model.requests] == [False, True, True]


async def test_a_model_that_cannot_be_used_is_refused_before_a_server_starts(alone):
    (alone.folder / "far.json").write_text(json.dumps(chain(chat(config={"provider": "bedrock", "model": "m"}))))
    (alone.folder / "near.json").write_text(json.dumps(chain(chat(config={"provider": "ollama", "model": "m"}))))

    assert 'provider "bedrock" is not supported' in (await alone("run", "far.json", "hi", code=2)).err
    assert 'no price is known for "ollama/m"' in (await alone("run", "near.json", "hi", "--max-cost=1", code=2)).err
    (alone.folder / "workflows").mkdir(exist_ok=True)
    (alone.folder / "near.json").rename(alone.folder / "workflows/near.json")
    assert "no price is known" in (await alone("schedule", "add", "near", "--every=24h", "--max-cost=1", code=2)).err
    assert not (alone.folder / ".chainwright").exists()
