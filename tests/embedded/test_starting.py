import asyncio
import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path

import httpx
import psutil
import pytest
from temporalio.api.operatorservice.v1 import ListSearchAttributesRequest, RemoveSearchAttributesRequest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError

from chainwright.runtime.project import Project
from chainwright.schemas.errors import UnavailableError
from chainwright.schemas.summary import CHAIN_ATTRIBUTE, SEARCH_ATTRIBUTES
from chainwright.starter.embedded.ports import Ports, load_ports
from chainwright.starter.embedded.server import command as server_command
from support.temporal_server import TemporalServer

pytestmark = pytest.mark.long


def command_in(site):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(site.ensure_command, text=True, **pipes)


def release(commands):
    for command in commands:
        assert command.stdout.readline() == "imported\n"
    for command in commands:
        command.stdin.write("\n")
        command.stdin.flush()


async def run_ids(endpoint, *ids):
    """Return those of the ids that this server knows."""
    client = await Client.connect(endpoint.address)
    known = []
    for run_id in ids:
        with suppress(RPCError):
            known.append((await client.get_workflow_handle(run_id).describe()).id)
    return known


async def start_run(endpoint, run_id):
    await (await Client.connect(endpoint.address)).start_workflow("Anything", id=run_id, task_queue="nobody")


def test_status_and_stop_create_nothing_in_a_new_project(site):
    status = site.status()

    assert (status.endpoint, status.server_pid, status.worker_pid, status.supervisor_pids) == (None, None, None, ())
    assert not site.stop()
    assert list(site.root.iterdir()) == []


def test_a_second_ensure_changes_nothing_and_says_nothing(running):
    before = running.status()

    assert running.ensure(fresh_worker=True) == before.endpoint
    assert running.status() == before
    assert running.announced == []


def test_the_web_ui_answers(running):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url = f"{running.status().endpoint.ui_url}/api/v1/namespaces/default"

    def namespace():
        # The UI starts before the server, and connects to it at its second try.
        with suppress(urllib.error.HTTPError), opener.open(url) as response:
            return json.load(response)["namespaceInfo"]["name"]

    assert running.wait_for(namespace) == "default"


async def test_a_web_page_cannot_signal_a_run_through_any_port(running):
    await start_run(running.status().endpoint, "waiting")
    ports, statuses = load_ports(Project(running.root)), []
    for port in (ports.http, ports.ui, ports.metrics):
        url = f"http://127.0.0.1:{port}/api/v1/namespaces/default/workflows/waiting/signal/answer"
        async with httpx.AsyncClient(trust_env=False) as page:
            headers = {"Origin": "https://elsewhere.example", "Content-Type": "text/plain"}
            statuses.append((await page.post(url, content="{}", headers=headers)).status_code)

    history = await (await Client.connect(ports.address)).get_workflow_handle("waiting").fetch_history()
    assert statuses == [403, 400, 404]
    assert not any(event.HasField("workflow_execution_signaled_event_attributes") for event in history.events)


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:8233", 200), ("[::1]:8233", 200), ("elsewhere.example", 403), ("127.0.0.1.elsewhere.example", 403)],
)
def test_the_web_ui_answers_to_no_name_that_a_site_could_point_at_it(running, host, status):
    assert httpx.get(running.status().endpoint.ui_url, headers={"Host": host}, trust_env=False).status_code == status


def test_a_running_server_with_an_earlier_releases_settings_is_replaced(running):
    before = running.status()
    (running.state / "server" / "stamp").write_text("")

    assert running.ensure(fresh_worker=False) == before.endpoint
    assert running.servers() == [running.status().server_pid] != [before.server_pid]


def test_every_listening_socket_is_on_loopback(running):
    sockets = [each for process in running.processes() for each in process.net_connections()]

    assert {ip_address(each.laddr.ip).is_loopback for each in sockets if each.status == psutil.CONN_LISTEN} == {True}


async def test_runs_retention_and_ports_survive_a_reboot(running):
    before = running.status().endpoint
    await start_run(before, "survivor")
    running.reboot()

    assert running.ensure(fresh_worker=False) == before
    assert await run_ids(before, "survivor") == ["survivor"]
    client = await Client.connect(before.address)
    namespace = await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="default"))
    assert namespace.config.workflow_execution_retention_ttl.ToTimedelta() == timedelta(days=3650)


async def test_a_search_attribute_that_an_older_database_lacks_is_registered(running):
    operator = (await Client.connect(running.status().endpoint.address)).operator_service
    removal = RemoveSearchAttributesRequest(namespace="default", search_attributes=[CHAIN_ATTRIBUTE])
    await operator.remove_search_attributes(removal)

    running.ensure(fresh_worker=False)

    listed = await operator.list_search_attributes(ListSearchAttributesRequest(namespace="default"))
    assert set(listed.custom_attributes) == set(SEARCH_ATTRIBUTES)


def test_a_secret_reaches_the_worker_but_neither_the_server_nor_a_file(running, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-planted-4f1d")
    running.reboot()
    running.ensure(fresh_worker=True)
    status = running.status()

    assert psutil.Process(status.worker_pid).environ()["OPENAI_API_KEY"] == "sk-planted-4f1d"
    assert "sk-planted" not in str(psutil.Process(status.server_pid).environ())
    assert "sk-planted" not in str([process.cmdline() for process in running.processes()])
    assert [file for file in running.state.rglob("*") if file.is_file() and b"sk-planted" in file.read_bytes()] == []


def test_the_users_temporal_configuration_is_ignored(running, monkeypatch, tmp_path):
    for folder in (".config/temporalio", "Library/Application Support/temporalio"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "temporal.toml").write_text("[not toml")
        (tmp_path / folder / "temporal.yaml").write_text("env: {default: {headless: 'true', ip: nowhere}}")
    monkeypatch.setenv("CHAINWRIGHT_TEMPORAL_BINARY", psutil.Process(running.status().server_pid).exe())
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TEMPORAL_PROFILE", "missing")
    before = running.status().endpoint
    running.reboot()

    assert type(running)(running.root).ensure(fresh_worker=False) == before


def test_a_taken_port_moves_the_server_and_its_worker(running):
    before = running.status()
    running.kill(before.supervisor_pids[0], before.server_pid)

    with socket.create_server(("127.0.0.1", int(before.endpoint.ui_url.rpartition(":")[2]))):
        moved = running.ensure(fresh_worker=False)

    assert moved != before.endpoint
    assert psutil.Process(running.status().worker_pid).environ()["CHAINWRIGHT_EMBEDDED_ADDRESS"] == moved.address
    assert moved.address in running.announced[0]


async def test_a_copy_of_a_running_project_gets_its_own_server(running, make_site):
    before = running.status()
    await start_run(before.endpoint, "inherited")
    copy = make_site("copy")
    server = psutil.Process(before.server_pid)
    server.suspend()
    shutil.copytree(running.root, copy.root, dirs_exist_ok=True)
    server.resume()
    assert (copy.status().server_pid, copy.status().supervisor_pids) == (None, ())

    copy.adopt()
    endpoint = copy.ensure(fresh_worker=True)
    await start_run(endpoint, "only-in-the-copy")

    assert await run_ids(endpoint, "inherited", "only-in-the-copy") == ["inherited", "only-in-the-copy"]
    assert await run_ids(before.endpoint, "inherited", "only-in-the-copy") == ["inherited"]
    assert running.status() == before
    assert "the original is still running" in copy.announced[0]
    running.stop()
    running.adopt()


@pytest.mark.parametrize("damage", ["", '{"version": 1, "root": ".", "ports": []}'])
def test_a_damaged_port_record_is_replaced(running, damage):
    (running.state / "embedded.json").write_text(damage)

    assert running.ensure(fresh_worker=False) == running.status().endpoint
    assert running.servers() == [running.status().server_pid]


def test_a_version_1_port_record_is_read(running):
    running.reboot()
    ports = Ports.choose()
    record = {"grpc": ports[0], "ui": ports[1], "http": ports[2], "metrics": ports[3]}
    (running.state / "embedded.json").write_text(json.dumps({"version": 1, "root": str(running.root), "ports": record}))

    assert running.ensure(fresh_worker=False).address == f"127.0.0.1:{ports[0]}"


def test_state_from_a_later_release_is_refused_untouched(site):
    site.state.mkdir()
    (site.state / "embedded.json").write_text('{"version": 2}')

    with pytest.raises(UnavailableError, match="Upgrade Chainwright"):
        site.ensure(fresh_worker=True)
    assert (site.state / "embedded.json").read_text() == '{"version": 2}'


def test_a_file_in_place_of_the_state_folder_is_reported(site):
    site.state.write_text("")

    with pytest.raises(UnavailableError, match=r"\.chainwright.*writable folder"):
        site.ensure(fresh_worker=True)


def test_commands_that_start_together_share_one_server_and_release_their_pipes(site):
    commands = [command_in(site) for _ in range(4)]
    release(commands)

    printed = {command.communicate(timeout=120)[0] for command in commands}

    status = site.status()
    assert printed == {f"{status.endpoint.address}\n"}
    assert (site.servers(), site.workers()) == ([status.server_pid], [status.worker_pid])


def test_commands_killed_while_starting_leave_nothing_that_the_next_cannot_fix(site):
    moments = [
        lambda: site.status().supervisor_pids,
        lambda: list(site.state.glob("server/unfinished-*/database/temporal.db")),
        lambda: site.status().server_pid,
    ]
    for moment, command in [(moment, command_in(site)) for moment in moments]:
        with command:
            release([command])
            while not moment() and command.poll() is None:
                time.sleep(0.002)
            command.kill()

    site.ensure(fresh_worker=False)

    status = site.status()
    assert (site.servers(), site.workers()) == ([status.server_pid], [status.worker_pid])
    # With their supervisors and the web UI's guard.
    assert len(site.processes()) == 6


def test_a_server_that_cannot_start_is_reported_with_its_log_and_nothing_stays(site):
    (site.state / "server" / "database").mkdir(parents=True)
    (site.state / "server" / "database" / "temporal.db").write_text("These are not the tables of a database.\n" * 200)

    with pytest.raises(UnavailableError, match=r"(?s)server exited while starting.*server\.log.*not a database"):
        site.ensure(fresh_worker=True)
    site.wait_for(lambda: not site.processes())


def test_a_configured_program_is_found_from_the_project_root(make_site):
    site = make_site(temporal_binary="not-temporal")
    (site.root / "not-temporal").write_text("#!/bin/sh\necho 'no such command: server' >&2; exit 64\n")
    (site.root / "not-temporal").chmod(0o755)

    with pytest.raises(UnavailableError, match="no such command: server"):
        site.ensure(fresh_worker=True)


def test_a_program_that_cannot_be_executed_is_reported(make_site):
    site = make_site(temporal_binary="not-temporal")
    (site.root / "not-temporal").write_bytes(b"\0")
    (site.root / "not-temporal").chmod(0o755)

    with pytest.raises(UnavailableError, match="not-temporal could not be started"):
        site.ensure(fresh_worker=True)


def test_news_is_turned_off_in_a_release_that_has_it(tmp_path):
    later = tmp_path / "temporal"
    later.write_text("#!/bin/sh\necho '  --ui-disable-news-fetch  Disable the news feed.'\n")
    later.chmod(0o755)

    assert "--ui-disable-news-fetch" in server_command(later, Ports.choose())


def test_the_test_server_keeps_its_database_across_a_kill(tmp_path):
    with TemporalServer(tmp_path) as server:
        asyncio.run(start_run(server, "kept"))
        server.kill()
        assert server.ports.are_free()
        server.start()

        assert asyncio.run(run_ids(server, "kept")) == ["kept"]


def test_the_test_server_dies_with_its_owner(site):
    script = "import sys; from support.temporal_server import *; s = TemporalServer(sys.argv[1]).start(); input('up')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, site.root], cwd=Path(__file__).parents[1], **pipes) as owner:
        assert owner.stdout.read(2) == b"up"
        assert len(site.servers()) == 1
        owner.kill()

    site.wait_for(lambda: not site.processes())
