import asyncio
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client

from chainwright.runtime.project import Project
from chainwright.schemas.errors import UnavailableError
from chainwright.starter.embedded.fingerprint import Fingerprint

pytestmark = pytest.mark.long


def write(file, text="changed"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("tools/crm.py", True),
        ("tools/data/prices.csv", True),
        ("pricing.py", True),
        ("lib/pricing.py", True),
        ("shop/__init__.py", True),
        ("data/results.csv", False),
        ("mcp.json", True),
        ("chainwright.toml", True),
        ("tools/__pycache__/crm.pyc", False),
        ("tools/.crm.py.swp", False),
        ("workflows/triage.yaml", False),
    ],
)
def test_only_files_that_a_worker_loads_count_as_a_change(tmp_path, name, counts):
    write(tmp_path / "tools" / "crm.py", "first")
    stamp = Fingerprint(Project(tmp_path)).stamp()

    write(tmp_path / name)

    assert Fingerprint(Project(tmp_path)).matches(stamp) != counts


@pytest.mark.parametrize(
    ("name", "counts"),
    [("CRM_TOKEN", True), ("TERMINUS_KEY", True), ("PATH", True), ("OLDPWD", False), ("TERM_SESSION_ID", False)],
)
def test_every_variable_counts_as_a_change_but_those_of_the_terminal(tmp_path, monkeypatch, name, counts):
    stamp = Fingerprint(Project(tmp_path)).stamp()

    monkeypatch.setenv(name, "chang\udce9d")

    assert Fingerprint(Project(tmp_path)).matches(stamp) != counts


def test_an_upgraded_package_counts_as_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr("site.getsitepackages", lambda: [tmp_path / "site"])
    write(tmp_path / "site" / "crm-1.0.dist-info" / "METADATA")
    stamp = Fingerprint(Project(tmp_path)).stamp()

    (tmp_path / "site" / "crm-1.0.dist-info").rename(tmp_path / "site" / "crm-1.1.dist-info")

    assert not Fingerprint(Project(tmp_path)).matches(stamp)


def test_linked_tools_are_followed_even_round_a_loop(tmp_path):
    write(tmp_path / "elsewhere" / "crm.py", "first")
    (tmp_path / "tools").symlink_to("elsewhere")
    (tmp_path / "elsewhere" / "loop").symlink_to(".")
    stamp = Fingerprint(Project(tmp_path)).stamp()

    write(tmp_path / "elsewhere" / "crm.py")

    assert not Fingerprint(Project(tmp_path)).matches(stamp)


def test_two_stamps_of_the_same_state_differ(tmp_path):
    fingerprint = Fingerprint(Project(tmp_path))

    assert fingerprint.stamp().partition(":")[2] != fingerprint.stamp().partition(":")[2]


def test_a_stale_worker_is_left_alone_unless_a_fresh_one_is_asked_for(running):
    before = running.status()
    write(running.root / "tools" / "crm.py")

    running.ensure(fresh_worker=False)

    assert running.status().worker_pid == before.worker_pid
    assert (before.worker_is_current, running.status().worker_is_current) == (True, False)


@pytest.mark.parametrize("supervised", [True, False])
def test_a_replaced_worker_stops_polling_at_once_and_finishes_its_calls(running, supervised):
    before = running.status()
    write(running.root / "busy")
    write(running.root / "tools" / "crm.py")
    if not supervised:
        running.kill(before.supervisor_pids[1])

    running.ensure(fresh_worker=True)

    after = running.status()
    assert after.worker_is_current
    assert (after.server_pid, after.draining_pids) == (before.server_pid, (before.worker_pid,))
    assert len(list(running.state.glob("workers/*/ready"))) == 1
    (running.root / "busy").unlink()
    running.wait_for(lambda: len(running.status().supervisor_pids) == 2)
    assert (running.root / f"drained-{before.worker_pid}").exists()
    assert running.workers() == [after.worker_pid]


def test_a_draining_worker_that_loses_its_supervisor_still_finishes_its_calls(running):
    before = running.status()
    write(running.root / "busy")
    write(running.root / "tools" / "crm.py")
    running.ensure(fresh_worker=True)
    running.wait_for(lambda: list(running.state.glob("workers/*/told")))
    running.kill(before.supervisor_pids[1])

    running.ensure(fresh_worker=False)
    new_supervisor = psutil.Process(running.status().supervisor_pids[2])
    running.wait_for(lambda: new_supervisor.status() == psutil.STATUS_SLEEPING)
    (running.root / "busy").unlink()

    running.wait_for(lambda: before.worker_pid not in running.workers())
    assert (running.root / f"drained-{before.worker_pid}").exists()


def test_a_restarted_worker_keeps_its_environment(running, monkeypatch):
    monkeypatch.setenv("CRM_TOKEN", "first")
    running.ensure(fresh_worker=True)
    monkeypatch.delenv("CRM_TOKEN")
    running.kill(running.status().worker_pid)

    running.ensure(fresh_worker=False)

    assert psutil.Process(running.status().worker_pid).environ()["CRM_TOKEN"] == "first"


def test_a_worker_that_cannot_start_is_reported_once_and_the_old_one_keeps_running(running):
    before = running.status()
    write(running.root / "crash", "no module named \x1b[31mcrm")
    write(running.root / "tools" / "crm.py")

    with pytest.raises(UnavailableError, match=r"(?s)worker exited while starting.*worker\.log.*named  \[31mcrm"):
        running.ensure(fresh_worker=True)

    after = running.status()
    assert (after.worker_pid, after.supervisor_pids) == (before.worker_pid, before.supervisor_pids)
    assert after.worker_log.read_text().count("no module named") == 1


def test_stop_keeps_the_server_until_the_worker_has_finished(running):
    before = running.status()
    write(running.root / "busy")

    with ThreadPoolExecutor() as threads:
        stopping = threads.submit(running.stop, 120)
        running.wait_for(lambda: not list(running.state.glob("workers/*/ready")))
        during = running.status()
        (running.root / "busy").unlink()

    assert stopping.result()
    assert (during.server_pid, during.draining_pids) == (before.server_pid, (before.worker_pid,))
    assert (running.root / f"drained-{before.worker_pid}").exists()
    assert running.processes() == []


def test_stop_kills_a_worker_at_the_limit_even_with_no_supervisors(running):
    before = running.status()
    write(running.root / "busy")
    running.kill(*before.supervisor_pids)

    assert running.stop(drain_seconds=0.1)

    assert running.processes() == []
    assert not (running.root / f"drained-{before.worker_pid}").exists()


def test_only_a_deliberate_stop_counts_as_stopped_and_only_until_the_next_ensure(running):
    running.reboot()
    assert not running.status().stopped

    assert not running.stop()
    assert running.status().stopped

    running.ensure(fresh_worker=False)
    assert not running.status().stopped


async def test_the_real_worker_polls_outlives_its_server_and_is_replaced(make_site):
    site = make_site("a prøject", real_worker=True)
    site.ensure(fresh_worker=True)
    first = site.status()
    site.kill(first.server_pid)
    endpoint = site.ensure(fresh_worker=False)
    assert site.status().worker_pid == first.worker_pid
    write(site.root / "chainwright.toml", 'task_queue = "another"')

    site.ensure(fresh_worker=True)

    site.wait_for(lambda: f"process {first.worker_pid} exited with status 0" in first.worker_log.read_text())
    service = (await Client.connect(endpoint.address)).workflow_service
    queue = DescribeTaskQueueRequest(namespace="default", task_queue=TaskQueue(name="another"))
    while not (await service.describe_task_queue(queue)).pollers:
        await asyncio.sleep(0.05)
