"""Commands and workers that are given a cluster's address."""

import signal
import socket
import sys
from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.service import RPCStatusCode
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from chainwright.schemas import RefusedError
from chainwright.worker import open_worker
from support.builders import chain, probe, task
from support.command import EXECUTABLE, Command
from support.project import until
from support.tls_front import TlsFront

pytestmark = pytest.mark.long

KEY = "key-3f9a1c77"
PROGRAMS = {"command": [EXECUTABLE, "worker"], "script": [sys.executable, Path(__file__).parents[2] / "worker.py"]}
either_worker = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)


@workflow.defn(name="ChainWorkflow")
class OtherRelease:
    @workflow.run
    async def run(self, request):
        raise RuntimeError("this release cannot read the request")


@either_worker
async def test_a_worker_aimed_at_a_closed_port_exits_with_advice(program, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"

        ended = await Command(tmp_path, program)(code=1, TEMPORAL_ADDRESS=address)

    assert address in ended.err
    assert "check that the server is up" in ended.err


@either_worker
async def test_a_worker_aimed_at_a_missing_namespace_exits_with_advice(program, project):
    ended = await Command(project.root, program)(code=1, TEMPORAL_NAMESPACE="absent")

    assert '"absent"' in ended.err
    assert "create the namespace" in ended.err


async def test_a_run_with_no_worker_says_so_and_completes_when_one_comes(project):
    cli = Command(project.root)
    project.write("workflows/pay.json", chain(probe(args={"give": "paid"})))

    async with cli.start("run", "pay") as run:
        await run.says(f'no worker is polling the task queue "{project.queue}"')
        async with cli.start("worker") as worker:
            assert (await run.end()).exits(0).out == "paid\n"
            worker.process.send_signal(signal.SIGTERM)
            (await worker.end()).exits(0)


async def test_every_request_of_command_and_worker_has_tls_and_the_key(project, temporal, tmp_path):
    cli, front = Command(project.root), TlsFront(tmp_path)
    project.write("workflows/pay.json", chain(probe(args={"give": "paid"})))

    async with (
        front.passing_to(temporal.address) as variables,
        cli.start("worker", TEMPORAL_API_KEY=KEY, **variables) as worker,
    ):
        await worker.says("polling")
        ran = await cli("run", "pay", TEMPORAL_API_KEY=KEY, **variables)

    assert ran.out == "paid\n"
    assert set(front.authorizations) == {f"Bearer {KEY}"}


async def test_the_key_is_not_sent_to_a_server_with_an_unknown_certificate(temporal, tmp_path):
    front = TlsFront(tmp_path)

    async with front.passing_to(temporal.address) as variables:
        address = variables["TEMPORAL_ADDRESS"]
        ended = await Command(tmp_path)("worker", code=1, TEMPORAL_ADDRESS=address, TEMPORAL_API_KEY=KEY)

    assert front.authorizations == []
    assert "TEMPORAL_TLS_SERVER_CA_CERT_PATH" in ended.err


async def test_the_key_is_not_sent_to_a_server_with_another_name(temporal, tmp_path):
    front = TlsFront(tmp_path)

    async with front.passing_to(temporal.address) as variables:
        variables |= {"TEMPORAL_API_KEY": KEY, "TEMPORAL_TLS_SERVER_NAME": "localhost"}
        ended = await Command(tmp_path)("worker", code=1, **variables)

    assert front.authorizations == []
    assert "its certificate has another name" in ended.err


@pytest.mark.parametrize(
    "status", [RPCStatusCode.UNAUTHENTICATED, RPCStatusCode.PERMISSION_DENIED], ids=lambda s: s.name
)
async def test_a_worker_whose_key_is_refused_exits_and_does_not_show_it(tmp_path, status):
    async with TlsFront(tmp_path).refusing(status.value) as variables:
        ended = await Command(tmp_path)("worker", code=1, TEMPORAL_API_KEY=KEY, **variables)

    assert "check TEMPORAL_API_KEY" in ended.err
    assert KEY not in ended.err + ended.out


async def test_a_run_whose_workflow_task_keeps_failing_shows_why_and_is_not_lost(project):
    other = Worker(
        await project.temporal(),
        task_queue=project.queue,
        workflows=[OtherRelease],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )
    project.write("workflows/echo.json", chain(task("echo")))

    async with other:
        ran = await Command(project.root)("run", "echo", "kept", "--id", project.queue, code=1)
    await project.work()

    assert "this release cannot read the request" in ran.err

    async def output():
        return (await project.client.status(project.queue)).output

    assert await until(output, "the run's end") == "kept"


async def test_open_worker_serves_a_project_from_another_program(project):
    async with open_worker(project.root):
        record = await project.result(await project.client.start(chain(probe(args={"give": "paid"}))))

    assert record.output == "paid"


async def test_open_worker_needs_a_cluster(tmp_path):
    with pytest.raises(RefusedError, match="TEMPORAL_ADDRESS"):
        async with open_worker(tmp_path):
            pass


async def test_a_key_for_a_server_without_tls_gets_advice_on_tls(project):
    assert "TEMPORAL_TLS=false" in (await Command(project.root)("runs", code=1, TEMPORAL_API_KEY=KEY)).err
    await Command(project.root)("runs", TEMPORAL_API_KEY=KEY, TEMPORAL_TLS="false")
