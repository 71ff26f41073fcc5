"""A fake `claude` program. Give the worker `PATH=fake.path`, on which no other `claude` can be found.

An entry of the script answers one call; when the script is empty, `default` does. Text is the reply. An object has:

    result           the reply
    error            a failure with this text, and `status` for the API's HTTP status
    fields           more fields of the result object
    stdout, stderr   exact output in place of a result, and `code` for the exit code
    sleep            seconds to wait first
    child            first start a process that sleeps, and note its id
"""

import json
import os
import sys
from pathlib import Path

# It takes the prompt from its input or, as kerf passes it, from the argument after -p.
_PROGRAM = r"""
import fcntl, json, os, sys, time

home, arguments = os.path.dirname(os.path.realpath(sys.argv[0])), sys.argv[1:]
after = arguments[arguments.index("-p") + 1 :][:1]
prompt = after[0] if after and not after[0].startswith("--") else sys.stdin.buffer.read().decode()
call = {"arguments": arguments, "prompt": prompt, "cwd": os.getcwd(), "pid": os.getpid(), "environ": list(os.environ)}
if "--input-format" in arguments:
    call["message"] = json.loads(prompt)
    call["prompt"] = "".join(part.get("text", "") for part in call["message"]["message"]["content"])

with open(os.path.join(home, "script.json"), "r+") as file:
    fcntl.flock(file, fcntl.LOCK_EX)
    script = json.load(file)
    entry = script["entries"].pop(0) if script["entries"] else script["default"]
    entry = {"result": entry} if isinstance(entry, str) else entry
    file.seek(0), file.truncate(), json.dump(script, file), file.flush()
    if entry.get("child"):
        call["child"] = os.posix_spawn(sys.executable, [sys.executable, "-c", "import time; time.sleep(120)"], {})
    with open(os.path.join(home, "calls.jsonl"), "a") as log:
        log.write(json.dumps(call) + "\n")

time.sleep(entry.get("sleep", 0))
failed = "error" in entry
result = {
    "type": "result",
    "subtype": "success",
    "is_error": failed,
    "api_error_status": entry.get("status"),
    "result": entry.get("error", entry.get("result", "")),
    "total_cost_usd": 0.002,
    "usage": {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 5},
    **entry.get("fields", {}),
}
events = [{"type": "system", "subtype": "init"}, result] if "stream-json" in arguments else [result]
exact = "stdout" in entry or "stderr" in entry
sys.stdout.buffer.write((entry.get("stdout", "") if exact else "\n".join(map(json.dumps, events)) + "\n").encode())
sys.stderr.write(entry.get("stderr", ""))
sys.exit(entry.get("code", int(failed)))
"""


class FakeClaude:
    def __init__(self, folder, *entries, default=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._default = {"error": "the fake's script has no entry left"} if default is None else default
        (self.folder / "program.py").write_text(_PROGRAM)
        program = self.folder / "claude"
        # Through sh, since the interpreter's path may be too long for a #! line, or hold a space.
        program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{self.folder}/program.py" "$@"\n')
        program.chmod(0o755)
        self.script(*entries)

    @property
    def path(self):
        return os.pathsep.join([str(self.folder), path_without_claude()])

    def script(self, *entries):
        """Replace the script."""
        (self.folder / "script.json").write_text(json.dumps({"entries": entries, "default": self._default}))

    @property
    def calls(self):
        """Each has `arguments`, `prompt`, `cwd`, `pid`, and `environ`, the names of its variables."""
        log = self.folder / "calls.jsonl"
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def path_without_claude():
    folders = os.environ.get("PATH", "").split(os.pathsep)
    return os.pathsep.join(folder for folder in folders if folder and not os.path.lexists(Path(folder, "claude")))
