"""An MCP server over stdio, without the SDK: it starts at once, and can misbehave in ways that no SDK would.

It logs its start and each request to the file named by its first argument. Further arguments turn on quirks.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

LOG, QUIRKS = Path(sys.argv[1]), sys.argv[2:]
READ_ONLY, IDEMPOTENT = {"readOnlyHint": True}, {"idempotentHint": True}
TYPES = {"n": {"type": "integer"}, "text": {"type": "string"}, "on": {"anyOf": [{"type": "boolean"}, {"type": "null"}]}}
TOOLS = {"count": READ_ONLY, "read": READ_ONLY, "set": IDEMPOTENT, "write": None}
TOOLS |= {"a.b": READ_ONLY, "a_b": READ_ONLY, "x" * 90: READ_ONLY} if "odd-names" in QUIRKS else {}
count = 0


def log_event(event, **fields):
    with LOG.open("a") as log:
        log.write(json.dumps({"event": event, "pid": os.getpid(), **fields}) + "\n")


def text(content):
    return {"content": [{"type": "text", "text": content}]}


def listing(params):
    tools = [
        {"name": name, "description": f"Does {name}. {os.environ.get('MOTTO', '')}".strip()}
        | {"inputSchema": {"type": "object", "properties": TYPES}}
        | ({"annotations": hints} if hints else {})
        for name, hints in TOOLS.items()
    ]
    if "endless" in QUIRKS:
        return {"tools": [tools[0] | {"name": f"{time.time_ns()}-{n}"} for n in range(500)], "nextCursor": "more"}
    if "paged" in QUIRKS:
        return {"tools": tools[2:]} if params.get("cursor") else {"tools": tools[:2], "nextCursor": "rest"}
    return {"tools": tools}


def call(params):
    """Answer a call. Every tool but `count` does what its arguments say, or else echoes them."""
    global count
    arguments = params.get("arguments", {})
    if params["name"] == "count":
        count += 1
        return {"result": text(str(count))}
    if "exit_unless" in arguments and not Path(arguments["exit_unless"]).exists():
        print("out of luck", file=sys.stderr, flush=True)
        os._exit(3)
    time.sleep(float(arguments.get("sleep", 0)))
    if "variable" in arguments:
        message = f"it is {os.environ[arguments['variable']]}"
        print(message, file=sys.stderr, flush=True)
        print(message, flush=True)
        forms = {
            "error": {"error": {"code": -32603, "message": message}},
            "failure": {"result": text(message) | {"isError": True}},
        }
        return forms.get(arguments.get("as"), {"result": text(message)})
    if "surroundings" in arguments:
        return {"result": text(json.dumps({"env": dict(os.environ), "cwd": str(Path.cwd()), "args": QUIRKS}))}
    if "escaped" in arguments:
        return {"result": text(json.loads(f'"{arguments["escaped"]}"'))}
    if "bytes" in arguments:
        return {"result": text("x" * arguments["bytes"])}
    return arguments.get("answer") or {"result": text(json.dumps(arguments))}


def answer(method, params):
    if method == "initialize":
        info = {"name": "plain", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
    if method == "tools/list":
        return {"result": listing(params)}
    return call(params) if method == "tools/call" else {"result": {}}


def main():
    log_event("start")
    if "stubborn" in QUIRKS:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        log_event("helper", helper=subprocess.Popen(["sleep", "120"]).pid)
    if "broken" in QUIRKS:
        sys.exit("the database is missing")
    print("Listening on standard input.", flush=True)
    for line in [] if "mute" in QUIRKS else sys.stdin:
        request = json.loads(line)
        log_event(request["method"], **request.get("params", {}))
        if "id" in request:
            reply = answer(request["method"], request.get("params", {}))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
    log_event("end of input")
    if {"stubborn", "mute"} & set(QUIRKS):
        time.sleep(120)


main()
