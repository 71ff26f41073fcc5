"""The protocol in docs/extending.md, added with one file and one line, works from `chainwright.toml`."""

import json
import os
import re
import subprocess
import sys

from models.streams import event

from support.extending import example_blocks, extended_package
from support.model_server import ModelServer

HEADING = "Add a model protocol"
# This is what `chainwright doctor --model` runs after its other checks.
CHECK_MODEL = """
import asyncio, dataclasses, json, pathlib
from chainwright.runtime.project import Project
from chainwright.starter.model_check import check_model

checks = asyncio.run(check_model(Project(pathlib.Path.cwd())))
print(json.dumps([dataclasses.astuple(check) for check in checks]))
"""


class AcmeServer(ModelServer):
    paths = re.compile(r"()/generate")

    def rejection_for(self, request):
        return None if request.headers.get("x-acme-key") == "acme-key" else "wrong key"

    def stream_for(self, entry, request, request_bytes):
        return map(event, [*entry["events"], {"stop": "end", "tokens": {"in": 9, "out": 2}}])


def test_the_example_protocol_carries_text_tool_calls_schemas_and_usage(tmp_path):
    environ = os.environ | extended_package(tmp_path / "site", HEADING) | {"ACME_API_KEY": "acme-key"}
    call = {"name": "weather__get_weather", "args": {"city": "Paris"}}
    replies = [{"text": "Hel"}, {"text": "lo"}], [{"call": call}], [{"text": "Sunny"}], [{"text": '{"city": "Paris"}'}]

    with AcmeServer(*({"events": events} for events in replies)) as server:
        settings = example_blocks(HEADING)["chainwright.toml"].replace("http://localhost:8000", server.origin)
        (tmp_path / "chainwright.toml").write_text(settings)
        output = subprocess.check_output([sys.executable, "-P", "-c", CHECK_MODEL], cwd=tmp_path, env=environ)

    assert json.loads(output) == [
        ["text", "ok", 'acme/small answered "Hello"'],
        ["tool call", "ok", 'it called the tool, took its result and answered "Sunny"'],
        ["schema", "ok", "the reply fits"],
        ["cost", "note", "4 model calls, 44 tokens; no price is known for this model"],
    ]
    assert server.requests[2].body["turns"][1:] == [
        {"role": "assistant", "text": "", "calls": [call]},
        {"role": "tool", "text": "18 degrees, sunny"},
    ]
    assert server.requests[3].body["schema"]["required"] == ["city"]
