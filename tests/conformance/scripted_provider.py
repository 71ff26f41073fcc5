"""A tools file that logs its input, and answers with the entry that is saved under the call's idempotency key."""

import json
import time
from pathlib import Path

from goduration import Duration

from chainwright.starter import current_call


def play(given, args):
    call = current_call()
    note = {"input": given, "args": args, "policy": dict(call.policy)}
    Path(f"{call.idempotency_key}.got").write_text(json.dumps(note))
    entry = json.loads(Path(f"{call.idempotency_key}.entry").read_text())
    if "sleep" in entry:
        time.sleep(Duration.parse(entry["sleep"]).total_seconds())
    if "error" in entry:
        raise RuntimeError(entry["error"])
    return entry["result"]


def register(manager):
    manager.register_tool("play", play)
