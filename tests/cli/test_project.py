"""The commands that need no server, and refusals that come before one starts."""

import json
import runpy
from importlib.metadata import version

import jsonschema
import pytest

from chainwright.compiler.source.document import read_document
from chainwright.schemas import limits
from chainwright.starter import ToolManager
from support.builders import chain, task

TYPO = """\
id: typo
tasks:
  - id: first
    handler: noop
    transition:
      branches:
        - {operator: default, goto: secnod}
  - id: second
    handler: noop
"""


async def test_the_version_is_the_package_s(alone):
    assert (await alone("--version")).out == f"chainwright {version('chainwright')}\n"


async def test_init_makes_a_strictly_valid_project_and_keeps_what_is_there(alone):
    mine = alone.folder / "tools" / "words.py"
    mine.parent.mkdir()
    mine.write_text("# mine")

    assert (await alone("init")).out == ""

    assert mine.read_text() == "# mine"
    assert "7 of 7 chains valid" in (await alone("validate", "--strict")).err
    assert "is a project already" in (await alone("init", code=1)).err


async def test_the_chains_of_init_and_add_name_an_editors_schema_that_accepts_them(alone):
    await alone("init")
    await alone("add", "workflow", "new.yaml")

    chains = sorted((alone.folder / "workflows").glob("*.yaml"))
    assert len(chains) == 3
    for file in chains:
        schema = file.parent / file.read_text().splitlines()[0].removeprefix("# yaml-language-server: $schema=")
        jsonschema.validate(read_document(file).data, json.loads(schema.read_text()))


async def test_init_gives_a_kerf_project_its_settings_and_no_second_workflow_of_one_name(alone):
    (alone.folder / ".kerf").touch()
    (alone.folder / "workflows").mkdir()
    (alone.folder / "workflows" / "classify.yaml").write_text(json.dumps(chain(task("mine"))))

    await alone("init")

    assert (alone.folder / "chainwright.toml").exists()
    assert "mine" in (await alone("graph", "classify")).out


async def test_add_writes_valid_stubs_that_list_shows_and_replaces_nothing(alone):
    assert (await alone("add", "workflow", "tidy")).out == "Created workflows/tidy.json\n"
    await alone("add", "workflow", "2.yaml")
    await alone("add", "tool", "2fa-check")

    assert "exists already" in (await alone("add", "workflow", "2", code=1)).err
    assert "exists already" in (await alone("add", "tool", "2fa-check", code=1)).err
    assert "a name is" in (await alone("add", "tool", "../out", code=2)).err
    assert (await alone("list")).out == "Workflows:\n  2\n  tidy\n\nTools:\n  2fa-check\n"
    await alone("validate", "--strict")
    stub, manager = runpy.run_path(alone.folder / "tools" / "2fa-check.py"), ToolManager()
    stub["register"](manager)
    assert manager.run_tool_chain("same", [{"tool": "2fa-check"}]) == "same"


async def test_add_mcp_keeps_the_other_servers_and_the_file_s_privacy(alone):
    file = alone.folder / "mcp.json"
    file.write_text('{"mcpServers": {"old": {"command": "é"}}}', "utf-8-sig")
    file.chmod(0o600)

    await alone("add", "mcp", "new")

    assert "already" in (await alone("add", "mcp", "old", code=1)).err
    servers = json.loads(file.read_bytes())["mcpServers"]
    assert servers == {"old": {"command": "é"}, "new": {"command": "", "args": [], "env": {}}}
    assert file.stat().st_mode & 0o777 == 0o600


async def test_validate_gives_the_position_and_the_closest_name(alone):
    (alone.folder / "typo.yaml").write_text(TYPO)

    shown = await alone("validate", "typo.yaml", code=2)
    findings = (await alone("validate", "typo.yaml", "--json", code=2)).json

    assert shown.out.startswith("typo.yaml:7:")
    assert '"second"' in shown.out
    assert [(each["kind"], each["task"], each["line"]) for each in findings] == [("unknown_goto", "first", 7)]


async def test_a_warning_is_an_error_only_under_strict(alone):
    (alone.folder / "odd.yaml").write_text("id: odd\ntasks: [{id: a, handler: noop, timout: 1s}]")

    assert '"timeout"' in (await alone("validate", "odd.yaml")).out
    assert '"timeout"' in (await alone("run", "odd.yaml", "--strict", code=2)).err


async def test_graph_prints_a_flowchart(alone):
    (alone.folder / "two.yaml").write_text(TYPO.replace("secnod", "second"))

    drawn = (await alone("graph", "two.yaml")).out

    assert drawn.startswith("flowchart")
    assert "second" in drawn


async def test_schema_prints_a_schema_that_tells_chains_from_mistakes(alone):
    schema = (await alone("schema")).json

    jsonschema.validate(chain(task("a")), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(chain(task("a", handler="nope")), schema)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["typo.yaml"], ["typo.yaml:7:", '"second"']),
        (["helo"], ['did you mean "hello"']),
        (["ask"], ["CHAINWRIGHT_MODEL"]),
        (["hello", "--input-file", "bad.json", "--input-type", "json"], ["bad.json:2:"]),
        (["hello", "--input-file", "huge.txt"], ["huge.txt", "at most 64 MiB"]),
        (["hello", "--input-file", "absent.txt"], ["absent.txt", "No such file"]),
        (["hello", "--var", "team"], ["NAME=VALUE"]),
    ],
    ids=["goto typo", "name typo", "no model", "bad JSON", "input too large", "no input file", "bad var"],
)
async def test_a_mistake_is_refused_before_any_server_starts(alone, arguments, said):
    workflows = alone.folder / "workflows"
    workflows.mkdir()
    (workflows / "hello.yaml").write_text("id: hello\ntasks: [{id: a, handler: noop}]")
    (workflows / "ask.yaml").write_text("id: ask\ntasks: [{id: a, handler: chat_completion}]")
    (alone.folder / "typo.yaml").write_text(TYPO)
    (alone.folder / "bad.json").write_text('{"a": 1,\n "b": }')
    with (alone.folder / "huge.txt").open("wb") as sparse:
        sparse.truncate(limits.VALUE_BYTES + 1)

    refused = await alone("run", *arguments, code=2)

    assert refused.out == ""
    assert [words for words in said if words not in refused.err] == [], refused.err
    assert not (alone.folder / ".chainwright").exists()


async def test_looking_at_a_folder_where_nothing_ran_starts_nothing(alone):
    assert (await alone("runs", "--json")).json == []
    assert 'no run "x"' in (await alone("status", "x", code=2)).err
    assert "nothing was running" in (await alone("down")).err
    assert list(alone.folder.iterdir()) == []


async def test_doctor_names_each_problem_and_fails(alone):
    await alone("init")
    (alone.folder / "workflows" / "typo.yaml").write_text(TYPO)
    (alone.folder / "tools" / "broken.py").write_text("import no_such_package")

    checks = (await alone("doctor", "--json", code=1, CHAINWRIGHT_MODEL="openai/gpt-4.1-mini")).json

    problems = {check["subject"]: check["detail"] for check in checks if check["verdict"] == "problem"}
    assert list(problems) == ["chains", "tools", "model"]
    assert "typo.yaml" in problems["chains"]
    assert "no_such_package" in problems["tools"]
    assert "OPENAI_API_KEY" in problems["model"]
