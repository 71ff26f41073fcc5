"""Builds `mcp.json` entries for the server in mcp_server.py, and reads its log."""

import json
import sys
from pathlib import Path

_SERVER = str(Path(__file__).with_name("mcp_server.py"))
_LOG = "mcp.jsonl"


def entry(*quirks, **fields):
    return {"command": sys.executable, "args": ["-I", "-S", _SERVER, _LOG, *quirks], **fields}


def configure(root, **servers):
    root.mkdir(exist_ok=True)
    (root / "mcp.json").write_text(json.dumps({"mcpServers": servers}, indent=2))


def seen(root, event):
    lines = (root / _LOG).read_text().split("\n")[:-1] if (root / _LOG).exists() else []
    return [record for record in map(json.loads, lines) if record["event"] == event]
