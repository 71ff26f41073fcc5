import shutil

import psutil
import pytest

from chainwright.schemas.errors import UnavailableError
from chainwright.starter.embedded.supervisor import LOG_LIMIT_BYTES

pytestmark = pytest.mark.long


def pids(site):
    status = site.status()
    roles = ("server's supervisor", "worker's supervisor", "server", "worker")
    return dict(zip(roles, (*status.supervisor_pids, status.server_pid, status.worker_pid), strict=True))


def replacement(site, service, old):
    return site.wait_for(lambda: (pid := getattr(site.status(), f"{service}_pid")) != old and pid)


# The ways to kill one service. The test below tries every combination for the two services.
def kills(service):
    return [(), (service,), (f"{service}'s supervisor",), (service, f"{service}'s supervisor")]


@pytest.mark.parametrize(
    "victims", [a + b for a in kills("server") for b in kills("worker") if a or b], ids=" and ".join
)
def test_ensure_recovers_from_any_kill_and_spares_the_survivors(running, victims):
    endpoint, before = running.status().endpoint, pids(running)
    running.kill(*(before[role] for role in victims))

    assert running.ensure(fresh_worker=False) == endpoint

    after = pids(running)
    assert (running.servers(), running.workers()) == ([after["server"]], [after["worker"]])
    for service in ("server", "worker"):
        assert (after[service] == before[service]) == (service not in victims)


@pytest.mark.parametrize("service", ["server", "worker"])
def test_a_killed_service_comes_back_with_no_command(running, service):
    old = pids(running)[service]
    running.kill(old)

    assert psutil.Process(replacement(running, service, old)).ppid() == pids(running)[f"{service}'s supervisor"]


@pytest.mark.parametrize("service", ["server", "worker"])
def test_a_new_supervisor_restarts_the_service_it_took_over(running, service):
    before = pids(running)
    running.kill(before[f"{service}'s supervisor"])
    running.ensure(fresh_worker=False)
    running.kill(before[service])

    new = replacement(running, service, before[service])

    assert psutil.Process(new).ppid() == pids(running)[f"{service}'s supervisor"]


def test_a_crash_loop_slows_down_and_the_next_command_reports_and_ends_it(running):
    (running.root / "crash").write_text("the tools are broken")
    running.kill(pids(running)["worker"])
    running.wait_for(lambda: "keeps exiting" in running.status().worker_log.read_text())

    with pytest.raises(UnavailableError, match="the tools are broken"):
        running.ensure(fresh_worker=False)
    assert len(running.status().supervisor_pids) == 1


def test_a_server_that_outlives_its_wrapper_script_is_never_started_twice(running, make_site):
    site = make_site(temporal_binary="wrapper")
    (site.root / "wrapper").write_text(f'#!/bin/sh\n"{psutil.Process(pids(running)["server"]).exe()}" "$@"\nexit $?\n')
    (site.root / "wrapper").chmod(0o755)
    site.ensure(fresh_worker=False)
    before = pids(site)
    (survivor,) = map(psutil.Process, set(site.servers()) - {before["server"]})
    try:
        site.kill(before["server's supervisor"], before["server"])

        with pytest.raises(UnavailableError, match=r"still has .*database\.lock open"):
            site.ensure(fresh_worker=False)
        assert site.servers() == [survivor.pid]
    finally:
        survivor.kill()


def test_a_long_log_is_cut_and_its_end_kept(running):
    (running.root / "chatty").write_text("x" * 2 * LOG_LIMIT_BYTES + "the end")
    log = running.status().worker_log
    older = log.with_name("worker.log.1")
    running.kill(pids(running)["worker"])

    running.wait_for(lambda: older.exists() and log.stat().st_size < LOG_LIMIT_BYTES)

    assert older.stat().st_size <= LOG_LIMIT_BYTES
    assert "the end" in older.read_text() + log.read_text()


def test_everything_exits_when_the_state_folder_is_deleted(running):
    assert len(running.processes()) == 6

    shutil.rmtree(running.state)

    running.wait_for(lambda: not running.processes())
