"""The `local_shell` tool."""

import asyncio
import sys

import pytest

from chainwright.activities.tools.errors import NoAnswerError
from support.project import is_running, until

SHELL = "local_shell.local_shell"
# One child stays in the group. On Linux, another leaves it as a daemon would.
START_CHILDREN = f"sleep 300 & echo $! >> pids; {'setsid ' * (sys.platform == 'linux')}sleep 300 & echo $! $$ >> pids; "


async def child_pids(workspace):
    file = workspace.root / "pids"
    await until(lambda: file.exists() and len(file.read_text().split()) == 3)
    return [int(pid) for pid in file.read_text().split()]


async def test_a_failing_command_is_a_result(workspace):
    result = await workspace.call(SHELL, command="cat; echo; echo bad >&2; exit 3", shell=True, stdin="hé\n")
    assert 0 < result.pop("duration_seconds") < 60
    error = "the command exited with code 3"
    assert result == {"exit_code": 3, "stdout": "hé", "stderr": "bad", "success": False, "error": error}


@pytest.mark.parametrize(
    ("given", "fixed", "stdout"),
    [
        ({"command": "printf", "args": ["%s|", "$HOME; x", 5]}, {}, "$HOME; x|5|"),
        ({"command": "printf %s/", "args": "'a b' *", "cwd": None}, {}, "a b/*/"),
        ({"command": "false", "args": "theirs"}, {"command": "echo"}, "theirs"),
        ({"args": "a; echo $HOME"}, {"command": "echo", "shell": "true"}, "a; echo $HOME"),
        ({"command": "echo a", "args": "| tr a b", "shell": True}, {}, "b"),
        ({"command": "yes | head -1", "shell": True}, {}, "y"),
        ("echo hi", {}, "hi"),
        ("from before", {"command": "cat"}, "from before"),
    ],
)
async def test_how_arguments_become_a_command(workspace, given, fixed, stdout):
    result = await workspace.call(SHELL, given, fixed)
    assert (result["stdout"], result["stderr"], result["success"]) == (stdout, "", True)


async def test_a_bad_call_gets_an_error_that_says_why(workspace):
    workspace.write("text", "no program").chmod(0o755)
    assert await workspace.error(SHELL, command="no-such") == 'there is no program "no-such" on the PATH'
    assert await workspace.error(SHELL, command="./text") == "cannot run ./text: Exec format error"
    assert "needs a shell" in await workspace.error(SHELL, command="ls | wc")
    assert "no closing quotation" in await workspace.error(SHELL, command="echo", args="'a")
    assert "null byte" in await workspace.error(SHELL, command="echo", args=["\0"])
    assert "is not a duration" in await workspace.error(SHELL, command="echo", timeout="soon")
    assert "outside the project" in await workspace.error(SHELL, command="pwd", cwd="..")
    assert (await workspace.call(SHELL, {}, {"command": "pwd", "cwd": ".."}))["stdout"] == str(workspace.root.parent)


async def test_a_command_gets_no_secret(workspace, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-planted")
    workspace.environ |= {"OPENAI_API_KEY": "sk-planted", "INNOCENT_NAME": "also secret", "TZ": "UTC"}
    lines = (await workspace.call(SHELL, command="env"))["stdout"].splitlines()
    assert {line.partition("=")[0] for line in lines} - {"LC_CTYPE"} == {"PATH", "TERM", "TZ"}


async def test_long_output_keeps_its_start_and_its_end(workspace):
    result = await workspace.call(SHELL, command="seq 200000", stdin="x" * 2**20, keys={"_max_output_bytes": "16"})
    assert result["stdout"] == "1\n2\n\n[1,288,879 bytes are left out.]\n9999\n200000"


async def test_allowed_commands_are_files_not_names(workspace):
    keys = {"_allowed_commands": "echo, bin/check, absent"}
    for name in ("echo", "bin/check", "other/bin/check"):
        workspace.write(name, f"#!/bin/sh\necho {name}").chmod(0o755)
    workspace.environ["PATH"] = f".:{workspace.environ['PATH']}"
    assert (await workspace.call(SHELL, command="echo real", keys=keys))["stdout"] == "real"
    assert (await workspace.call(SHELL, command="./check", cwd="bin", keys=keys))["stdout"] == "bin/check"
    for arguments in ({"command": "./echo"}, {"command": "bin/check", "cwd": "other"}, {"command": "env echo"}):
        assert "not allowed by _allowed_commands" in await workspace.error(SHELL, arguments, keys=keys)
    assert "there is no program" in await workspace.error(SHELL, command="absent", keys=keys)


async def test_denied_commands_win_by_any_path(workspace):
    keys = {"_allowed_commands": "touch,env,sh,./other,echo", "_denied_commands": "touch"}
    (workspace.root / "other").symlink_to(
        (await workspace.call(SHELL, command="command -v touch", shell=True))["stdout"]
    )
    for command in ("touch made", "/usr/bin/touch made", "./other made", "env touch made", "sh -c 'touch made'"):
        assert "denied by _denied_commands" in await workspace.error(SHELL, command=command, keys=keys)
    assert not (workspace.root / "made").exists()
    assert (await workspace.call(SHELL, command="echo", args=["a; touch"], keys=keys))["success"]


async def test_allowed_dir_is_where_the_program_lives(workspace):
    keys = {"_allowed_dir": "bin"}
    workspace.write("bin/my check", "#!/bin/sh\necho ok").chmod(0o755)
    (workspace.root / "bin/sh").symlink_to("/bin/sh")
    assert (await workspace.call(SHELL, {}, {"command": "bin/my check"}, keys=keys))["stdout"] == "ok"
    for command in ("echo", "bin/sh"):
        assert "_allowed_dir" in await workspace.error(SHELL, command=command, keys=keys)


@pytest.mark.parametrize("key", ["_allowed_commands", "_denied_commands", "_allowed_dir"])
async def test_any_restriction_forbids_the_shell(workspace, key):
    assert "shell is forbidden" in await workspace.error(SHELL, command="echo", shell="yes", keys={key: "echo"})


async def test_nothing_outlives_a_command_that_ends(workspace):
    assert (await workspace.call(SHELL, command=START_CHILDREN + "sleep 0.1", shell=True))["success"]
    assert not any(map(is_running, await child_pids(workspace)))


async def test_nothing_outlives_a_cancel(workspace):
    call = asyncio.create_task(workspace.call(SHELL, command=f"trap '' TERM; {START_CHILDREN}wait", shell=True))
    pids = await child_pids(workspace)
    assert all(map(is_running, pids))
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert not any(map(is_running, pids))


async def test_a_command_that_times_out_has_an_unknown_outcome_with_its_output_so_far(workspace):
    with pytest.raises(NoAnswerError, match=r"stopped at its timeout of 1\.5\nThe end of its stdout:") as caught:
        await workspace.call(SHELL, command="echo $$; exec sleep 300", shell=True, timeout=1.5)
    assert not is_running(int(str(caught.value).split()[-1]))


async def test_a_command_that_a_signal_ends_has_an_unknown_outcome(workspace):
    with pytest.raises(NoAnswerError, match=r"^the command was killed by SIGTERM\nThe end of its stdout:\nbefore$"):
        await workspace.call(SHELL, command="echo before; kill 0", shell=True)
