"""A tools file that plays the `tool_script` of case.json for the provider that it is named after."""

import json
import time
from pathlib import Path

from chainwright.starter import current_call

PROVIDER = Path(__file__).stem
LOG = Path("calls.jsonl")


def scripted(tool, entries):
    def call(given, args):
        earlier = [json.loads(line) for line in LOG.read_text().split("\n")[:-1]] if LOG.exists() else []
        note = {"provider": PROVIDER, "tool": tool, "input": given, "args": args, "policy": dict(current_call().policy)}
        with LOG.open("a") as log:
            log.write(json.dumps(note) + "\n")
        entry = entries[sum((each["provider"], each["tool"]) == (PROVIDER, tool) for each in earlier)]
        if "sleep" in entry:
            from goduration import Duration

            time.sleep(Duration.parse(entry["sleep"]).total_seconds())
        if "error" in entry:
            raise RuntimeError(entry["error"])
        return entry["result"]

    return call


def register(manager):
    case = json.loads(Path("case.json").read_text())
    if PROVIDER in case.get("unavailable_providers", ()):
        raise ConnectionError("its tools cannot be listed")
    for tool, entries in case["tool_script"][PROVIDER].items():
        manager.register_tool(tool, scripted(tool, entries))
