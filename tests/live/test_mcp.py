"""The MCP project's own git server, from PyPI, in an environment of its own under `.live/`."""

import subprocess
import sys

import psutil
import pytest
from filelock import FileLock
from live.real_model import HOME

from support.builders import agent, calls, chain, task
from support.mcp_project import configure
from support.project import is_running, kill, until

pytestmark = [pytest.mark.live, pytest.mark.timeout(300, func_only=True)]

PACKAGE = "mcp-server-git==2026.10.19"


@pytest.fixture(scope="module")
def program():
    HOME.mkdir(exist_ok=True)
    prefix, stamp = HOME / "mcp-server-git", HOME / "mcp-server-git.done"
    with FileLock(HOME / "mcp.lock"):
        if not stamp.exists() or stamp.read_text() != PACKAGE:
            subprocess.run([sys.executable, "-m", "venv", "--clear", prefix], check=True)
            subprocess.run([prefix / "bin" / "pip", "install", "--quiet", PACKAGE], check=True)
            stamp.write_text(PACKAGE)
    return str(prefix / "bin" / "mcp-server-git")


@pytest.fixture
def git(project, program):
    """Runs git in a repository of one commit, which the server `git` serves."""

    def git(*arguments):
        command = ["git", "-C", project.root / "repo", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.run([*command, *arguments], check=True, capture_output=True, text=True).stdout

    project.write("repo/notes.txt", "one\n")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Start the notes"]):
        git(*arguments)
    configure(project.root, git={"command": program, "args": ["--repository", "repo"]})
    return git


async def test_an_agent_reads_freely_writes_once_approved_and_is_told_of_an_error(project, git):
    repo = {"repo_path": str(project.root / "repo")}
    project.model.script(
        calls(repo, tool="git.git_log"),
        calls(repo | {"branch_name": "topic"}, tool="git.git_create_branch"),
        calls(repo | {"revision": "no-such-revision"}, tool="git.git_show"),
        {"content": "Done."},
    )
    run = await project.start(agent({"tools": ["git"]}))
    ask = await project.ask(run)
    assert (ask.kind, ask.tool, git("branch", "--list", "topic")) == ("approval", "git.git_create_branch", "")
    await project.client.answer(ask.id, "approve")
    record = await project.result(run)

    log, _, error = (message["content"] for message in record.output["messages"] if message["role"] == "tool")
    assert (record.status, record.warnings, len(record.approvals)) == ("COMPLETED", (), 1)
    assert "Start the notes" in log
    assert "topic" in git("branch", "--list", "topic")
    assert error.startswith("The tool git.git_show failed")


async def test_a_task_gives_it_a_number_as_an_arg_and_it_dies_with_a_killed_worker(project, git):
    git("commit", "--no-gpg-sign", "--allow-empty", "-m", "Continue")
    worker = await project.spawn()
    args = {"repo_path": str(project.root / "repo"), "max_count": "1"}
    record = await project.run(
        chain(task("log", "tools", tools={"name": "git", "tool_name": "git_log", "args": args})), {}
    )
    assert ("Continue" in record.output, "Start the notes" in record.output) == (True, False)

    descendants = psutil.Process(worker.pid).children(recursive=True)
    assert any("mcp-server-git" in " ".join(process.cmdline()) for process in descendants)
    kill(worker)
    await until(lambda: not any(is_running(process.pid) for process in descendants), "the server to end")
