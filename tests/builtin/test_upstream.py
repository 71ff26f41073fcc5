"""The chains that contenox publishes, run as they are with a scripted model and the real built-in tools."""

import json
import os
import re
from pathlib import Path

import pytest

from chainwright.activities.models.protocols.names import wire_name

BUILT_IN = {"local_fs", "local_shell", "native-fs-browse", "native-web", "webtools"}
VARS = {"think": "off"}

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        "UPSTREAM_CHAINS" not in os.environ, reason="set UPSTREAM_CHAINS to a folder of contenox's chains"
    ),
]


def providers_of(definition):
    """Those that the chain names, in whatever way."""
    named = set()
    for task in definition["tasks"]:
        config = task.get("execute_config") or {}
        named |= {*config.get("tools", ()), *config.get("tools_policies", ()), task.get("tools", {}).get("name", "*")}
    return named - {"*"}


def labels_of(definition):
    routes = [task for task in definition["tasks"] if task["handler"] == "route"]
    branches = [branch for route in routes for branch in route["transition"]["branches"]]
    return [branch["when"] for branch in branches if branch["operator"] == "equals"]


def uses(project, definition):
    """For each provider: a call, and what its result must hold."""
    lists = re.findall(r'"_allowed_commands": "([^"]*)"', json.dumps(definition))
    has_cat = all("cat" in each.split(",") for each in lists)
    command, printed = ("cat notes.md", "buy milk") if has_cat else ("git --version", "git version")
    return {
        "local_fs": ("read_file", {"path": "notes.md"}, "buy milk"),
        "local_shell": ("local_shell", {"command": command}, printed),
        "webtools": ("web_get", {"url": project.model.origin}, "has a private address"),
    }


def model(label, calls):
    """It calls each tool that it is offered once, and otherwise answers with the label."""

    def respond(request):
        offered = {tool["function"]["name"] for tool in request.body.get("tools", ())}
        if any(message["role"] == "tool" for message in request.body["messages"]):
            return {"content": label}
        wanted = [(f"{provider}.{name}", arguments) for provider, (name, arguments, _) in calls.items()]
        made = [{"name": name, "arguments": arguments} for name, arguments in wanted if wire_name(name) in offered]
        return {"tool_calls": made} if made else {"content": label}

    return respond


async def test_every_upstream_chain_runs_to_its_end_or_names_the_provider_that_it_lacks(project, subtests):
    paths = sorted(Path(os.environ["UPSTREAM_CHAINS"]).glob("*.json"))
    assert paths
    backends = [
        f'[backends.{name}]\nbase_url = "{project.model.url_for(name)}"\nprotocol = "chat"'
        for name in ("scripted", "openai", "gemini", "ollama")
    ]
    project.write(
        "chainwright.toml", "\n".join([f'task_queue = "{project.queue}"', 'model = "scripted/main"', *backends])
    )
    project.write("policy.json", {"default_action": "allow"})
    project.write("notes.md", "buy milk")
    for path in paths:
        definition = json.loads(path.read_text("utf-8"))
        named, calls = providers_of(definition), uses(project, definition)
        for label in labels_of(definition) or ["done"]:
            with subtests.test(chain=path.name, label=label):
                project.model.respond = model(label, calls)
                record = await project.run(path, vars=VARS)
                lacking = named - BUILT_IN
                assert set(re.findall(r'the tools of "([^"]+)" are left out', " ".join(record.warnings))) == lacking
                if record.status != "COMPLETED":
                    assert any(f'no tool provider "{name}"' in record.error for name in lacking), record.error
                    continue
                assert not [step for step in record.steps if step.error]
                messages = record.output["messages"]
                assert messages[-1]["content"] == label
                results = [message["content"] for message in messages if message["role"] == "tool"]
                expected = [text for provider, (_, _, text) in calls.items() if provider in named]
                assert all(text in result for text, result in zip(expected, results, strict=True)), results
