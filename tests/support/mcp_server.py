"""An MCP server over stdio, without the SDK: it starts at once, and can misbehave as no SDK would.

It notes its start and each request in the file that its first argument names. Further arguments are quirks.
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


def note(event, **fields):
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
    """Every tool but `count` does what its arguments say, and else gives them back."""
    global count
    orders = params.get("arguments", {})
    if params["name"] == "count":
        count += 1
        return {"result": text(str(count))}
    if "exit_unless" in orders and not Path(orders["exit_unless"]).exists():
        print("out of luck", file=sys.stderr, flush=True)
        os._exit(3)
    time.sleep(float(orders.get("sleep", 0)))
    if "variable" in orders:
        said = f"it is {os.environ[orders['variable']]}"
        print(said, file=sys.stderr, flush=True)
        print(said, flush=True)
        forms = {
            "error": {"error": {"code": -32603, "message": said}},
            "failure": {"result": text(said) | {"isError": True}},
        }
        return forms.get(orders.get("as"), {"result": text(said)})
    if "surroundings" in orders:
        return {"result": text(json.dumps({"env": dict(os.environ), "cwd": str(Path.cwd()), "args": QUIRKS}))}
    if "escaped" in orders:
        return {"result": text(json.loads(f'"{orders["escaped"]}"'))}
    if "bytes" in orders:
        return {"result": text("x" * orders["bytes"])}
    return orders.get("answer") or {"result": text(json.dumps(orders))}


def answer(method, params):
    if method == "initialize":
        info = {"name": "plain", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
    if method == "tools/list":
        return {"result": listing(params)}
    return call(params) if method == "tools/call" else {"result": {}}


def main():
    note("start")
    if "stubborn" in QUIRKS:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        note("helper", helper=subprocess.Popen(["sleep", "120"]).pid)
    if "broken" in QUIRKS:
        sys.exit("the database is missing")
    print("Listening on standard input.", flush=True)
    for line in [] if "mute" in QUIRKS else sys.stdin:
        request = json.loads(line)
        note(request["method"], **request.get("params", {}))
        if "id" in request:
            reply = answer(request["method"], request.get("params", {}))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
    note("end of input")
    if {"stubborn", "mute"} & set(QUIRKS):
        time.sleep(120)


main()
