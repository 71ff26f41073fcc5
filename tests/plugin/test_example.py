"""The guide's example, as its own program: a workflow with only public names, in the SDK's default sandbox."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from temporalio.client import Client

from support.command import Command
from support.project import kill, until

GUIDE = Path(__file__).parents[2] / "docs/guides/own-temporal.md"
REPLAY = """
import asyncio, sys
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer
from chainwright.starter import ChainwrightPlugin
from app import Ticket, pay_back

replayer = Replayer(workflows=[Ticket], plugins=[ChainwrightPlugin(tools=[pay_back])])
for line in sys.stdin:
    asyncio.run(replayer.replay_workflow(WorkflowHistory.from_json(*line.split(" ", 1))))
"""


@pytest.fixture
def start_app(project):
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL):
        project.write(name, text)
    processes = []

    def start():
        processes.append(subprocess.Popen([sys.executable, "app.py"], cwd=project.root))
        return processes[-1]

    yield start
    for process in processes:
        kill(process)


@pytest.mark.long
async def test_a_workflow_runs_a_chain_across_a_kill_and_replays(project, temporal, start_app):
    client, command = await Client.connect(temporal.address), Command(project.root)
    project.model.script({"content": '{"order": "A-17", "cents": 2500}'})
    first = start_app()
    ticket = await client.start_workflow("Ticket", "Order A-17 leaks.", id="ticket-1", task_queue="support")
    (ask,) = await until(project.client.approvals)

    kill(first)
    assert ask.question == "Refund 2500 cents for A-17?"
    assert ask.id in (await command("approvals")).out
    start_app()
    await command("approve", ask.id)

    assert await ticket.result() == "We have refunded $25.00 for A-17."
    assert (len(project.model.requests), (project.root / "refunds.log").read_text()) == (1, "A-17 2500\n")
    assert re.search(r"ticket-1\.\w{16} .*COMPLETED", (await command("runs")).out)
    assert "activities.pay_back" in (await command("show", ask.run_id)).out

    async def ended():
        query = "TaskQueue IN ('support', 'support.chainwright') AND ExecutionStatus = 'Completed'"
        found = [each async for each in client.list_workflows(query).map_histories()]
        return len(found) == 3 and found

    histories = "".join(f"{each.workflow_id} {each.to_json().replace(chr(10), '')}\n" for each in await until(ended))
    replay = {"args": [sys.executable, "-c", REPLAY], "cwd": project.root, "text": True, "capture_output": True}
    replayed = subprocess.run(input=histories, **replay)
    assert replayed.returncode == 0, replayed.stderr
    assert "Nondeterminism" in subprocess.run(input=histories.replace("ChainwrightRunChain", "Other"), **replay).stderr


@pytest.mark.long
async def test_a_kill_during_an_activity_asks_an_operator_and_repeats_nothing(project, temporal, start_app):
    app, log = project.root / "app.py", project.root / "refunds.log"
    slow = app.read_text().replace("    return Refund(", "    await asyncio.sleep(600)\n    return Refund(")
    app.write_text(slow.replace('"support"', f'"{project.queue}-own"'))
    client = await Client.connect(temporal.address)
    project.model.script({"content": '{"order": "A-17", "cents": 2500}'})
    first = start_app()
    ticket = await client.start_workflow("Ticket", "It leaks.", id="ticket-2", task_queue=f"{project.queue}-own")
    (approval,) = await until(project.client.approvals)
    await project.client.answer(approval.id, "approve")
    await until(lambda: log.exists() and log.read_text())

    kill(first)
    start_app()
    ask = await project.ask(approval.run_id, after=approval)
    await project.client.answer(ask.id, "done", value={"order": "A-17", "cents": 2400})

    assert (ask.kind, ask.tool) == ("unknown_outcome", "activities.pay_back")
    assert f"The worker {first.pid}@" in ask.question
    assert await ticket.result() == "We have refunded $24.00 for A-17."
    assert log.read_text() == "A-17 2500\n"


@pytest.mark.long
@pytest.mark.parametrize("then", ["ask", "cancel", "cancel an idempotent one"])
async def test_an_activity_that_was_queued_at_a_kill_cannot_start_once_a_person_is_told(
    project, temporal, start_app, then
):
    app, queue = project.root / "app.py", f"{project.queue}-own"
    whole = app.read_text().replace('"support"', f'"{queue}"')
    if "idempotent" in then:
        tools = "tools=[ActivityTool(pay_back, idempotent=True)]"
        whole = whole.replace("tools=[pay_back]", tools).replace("import ChainB", "import ActivityTool, ChainB")
    app.write_text(whole.replace("activities=[pay_back]", "activities=[pay_back], no_remote_activities=True"))
    client = await Client.connect(temporal.address)
    project.model.script({"content": '{"order": "A-17", "cents": 2500}'})
    first = start_app()
    await client.start_workflow("Ticket", "It leaks.", id=project.queue, task_queue=queue)
    (approval,) = await until(project.client.approvals)
    await project.client.answer(approval.id, "approve")

    async def queued():
        query = f"WorkflowType = 'ChainwrightActivityTool' AND TaskQueue = '{queue}.chainwright'"
        found = await anext(client.list_workflows(query), None)
        call = found and client.get_workflow_handle(found.id)
        return call and (await call.describe()).raw_description.pending_activities and call

    call = await until(queued)
    kill(first)
    if then != "ask":
        await project.client.cancel(approval.run_id)
    start_app()
    if then == "ask":
        assert "took the activity" not in (await project.ask(approval.run_id, after=approval)).question
    else:
        assert (await project.result(approval.run_id)).status == "CANCELLED"

    assert (await call.describe()).status.name == "TERMINATED"
