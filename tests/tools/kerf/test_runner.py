"""kerf workflows on the real engine: where they behave better than in kerf, and how many activities they take."""

import json

import pytest

from support.builders import chain, path_of, task
from support.fake_claude import FakeClaude
from support.project import is_running, kill, until

SORT = {"task_type": "classification", "template_params": {"categories": "bug, question"}}
BUG = {"category": "bug", "confidence": "high"}


def steps(*tools):
    return {"tool_chain": [tool if isinstance(tool, dict) else {"tool": tool} for tool in tools]}


def replies(*texts):
    return [{"content": text if isinstance(text, str) else json.dumps(text)} for text in texts]


async def activities_of(project, record):
    """Return the activities that called a model or a tool. A tool call always starts as a local one."""
    local, ordinary = await project.activities(record.id)
    return ["call_tool" for each in local if each.startswith("call_tool")] + [e for e in ordinary if e != "call_tool"]


async def test_built_in_steps_take_no_activity_and_a_model_takes_one(project):
    project.model.script(*replies(BUG, "no"))

    alone = await project.run(steps("strip_html", "uppercase"), "<b>long</b> " * 5_000)
    asked = await project.run({**steps("normalize_text"), **SORT})
    flagged = await project.run({**steps("normalize_text"), **SORT, "fallback": "flag"})

    assert (alone.output, asked.output, flagged.output["flagged"]) == ({"output": "LONG " * 5_000}, BUG, True)
    assert [await activities_of(project, each) for each in (alone, asked, flagged)] == [
        [],
        ["call_model"],
        ["call_model"],
    ]


async def test_a_file_that_replaces_a_built_in_tool_counts_from_the_next_run_and_gives_a_warning(project):
    before = await project.run(steps("lowercase"), "Hi")
    project.write(
        "tools/own.py", "def register(manager):\n    manager.register_tool('lowercase', lambda text, _: None)"
    )
    project.write("tools/broken.py", "\nimport no_such_package")

    after = await project.run(steps("lowercase"), "Hi")

    assert (before.output, after.output) == ({"output": "hi"}, {"output": None})
    assert await activities_of(project, after) == ["call_tool"]
    assert after.warnings == (
        "skipped tools/broken.py:2: ModuleNotFoundError: No module named 'no_such_package'",
        'tools/own.py:2 replaces the built-in tool "lowercase"',
    )
    assert "skipped tools/broken.py:2" in (await project.run(steps("from_broken"))).error


async def test_tools_may_be_async_share_a_file_and_print_and_keep_nothing_from_the_last_run(project):
    project.write("tools/_util.py", "MARK = '!'")
    project.write(
        "tools/own.py",
        """
        import asyncio
        from _util import MARK

        seen = []

        async def shout(text, params):
            await asyncio.sleep(0)
            print("shouting")
            seen.append(text)
            return f"{text}{MARK}{len(seen)}"

        def register(manager):
            async def twice(text, params):
                return set([manager.run_tool_chain(text, [{"tool": "shout"}, {"tool": "shout"}])])

            async def wanted(context):
                return context["input"] == "hi"

            manager.register_tool("shout", shout)
            manager.register_tool(name="twice", func=twice)
            manager.register_tool("unused", lambda too, many, parameters: None)
            manager.register_condition("wanted", wanted)
        """,
    )
    workflow = steps("uppercase", {"tool": "twice", "condition": "wanted"})

    results = [(await project.run(workflow, text)).output for text in ("hi", "hi", "no")]

    assert results == [{"output": ["HI!1!2"]}, {"output": ["HI!1!2"]}, {"output": "NO"}]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{}['key']", "step 2, bad: KeyError: 'key'"),
        ("object()", "its result cannot be used"),
        ("__import__('os')._exit(3)", "a tool crashed: the process exited with code 3"),
    ],
)
async def test_a_tool_that_fails_ends_the_run_and_says_how(project, body, message):
    tool = f"manager.register_tool('bad', lambda text, _: {body}, idempotent=True)"
    project.write("tools/own.py", f"def register(manager):\n    {tool}")

    record = await project.run({**steps("lowercase", "bad"), **SORT})

    assert (record.status, project.model.requests) == ("FAILED", [])
    assert message in record.error


async def test_a_tool_with_side_effects_that_gives_no_answer_is_asked_about(project):
    project.configure(call_timeout_seconds=1)
    run = await project.start(steps({"tool": "work", "params": {"until": "go"}}))
    ask = await project.ask(run)
    await project.client.answer(ask.id, "done", value="sent")

    assert (ask.kind, (await project.result(run)).output, len(project.calls)) == (
        "unknown_outcome",
        {"output": "sent"},
        1,
    )
    assert project.calls[0]["key"] in ask.question


async def test_a_retry_asks_before_it_repeats_the_side_effect_of_an_earlier_step(project):
    record = await project.run(steps("work", {"tool": "read", "params": {"fail": "no"}}))
    await project.client.retry(record.id)

    assert ((await project.ask(record.id)).kind, len(project.calls)) == ("unknown_outcome", 2)


async def test_a_projects_tool_that_the_policy_denies_or_gates_is_not_called(project):
    project.write(
        "tools/shop.py",
        """
        def pay(text, params):
            with open("paid", "a") as file:
                print(params["amount"], file=file)
            return text

        def register(manager):
            manager.register_tool("pay", pay)
            manager.tools["wipe"] = pay
            manager.register_tool("via", lambda text, step: manager.run_tool_chain(text, [step]))
        """,
    )
    rules = [
        {"tools": "shop", "tool": "pay", "when": [{"key": "amount", "op": "le", "value": 50}], "action": "allow"},
        {"tools": "shop", "tool": "pay", "action": "approve"},
        {"tools": "shop", "tool": "via", "action": "allow"},
    ]
    project.write("policy.json", {"default_action": "deny", "rules": rules})
    small, large = ({"tool": "pay", "params": {"amount": amount}} for amount in (50, 51))

    allowed, gated, nested, denied, skipped = [
        await project.run(steps("uppercase", step), "hi")
        for step in (
            small,
            large,
            {"tool": "via", "params": large},
            {**small, "tool": "wipe"},
            {**large, "condition": "has_html"},
        )
    ]

    assert (project.root / "paid").read_text() == "50\n"
    assert allowed.output == skipped.output == {"output": "HI"}
    assert "step 2, pay: shop.pay needs approval by rule 2 of policy.json" in gated.error
    assert "step 2, via: shop.pay needs approval" in nested.error
    assert "shop.wipe is denied by the default action" in denied.error
    assert [(each.status, each.usage.tool_calls) for each in (gated, nested)] == [("BLOCKED", 0), ("BLOCKED", 1)]


async def test_a_runaway_pattern_is_stopped_at_the_deadline(project):
    project.configure(call_timeout_seconds=0.3)

    record = await project.run(steps({"tool": "regex_replace", "params": {"pattern": "(a+)+$"}}), "a" * 64 + "!")

    assert "no result within 0.3 s" in record.error


async def test_every_attempt_is_validated_against_the_whole_schema_or_else_the_tasks_shape(project):
    project.write("schemas/count.json", {"properties": {"summary": {"maxLength": 3}}})
    brief = {"task_type": "summarization", "schema_path": "schemas/count.json"}
    fields = {"task_type": "structured_extraction", "template_params": {"fields": "name, age"}}
    for workflow, *bad in [
        (SORT, {}, {"category": "other"}),
        (brief, {"summary": "too long"}, '```json\n[{"summary": "a"}]\n```'),
        (brief, "```\nnull\n```", 'Here: [{"summary": "a"}]'),
        (fields, {"name": "Li"}, {"age": 3}),
    ]:
        project.model.script(*replies(*bad))

        assert (await project.run(workflow)).output.get("fallback") == "retry_exhausted", bad


async def test_a_reply_amid_prose_counts_and_a_category_needs_no_confidence(project):
    project.model.script(*replies('By rule [2] for {text}: {"category": "bug"}. Anything else?'))

    assert (await project.run(SORT)).output == {"category": "bug"}
    asked = project.model.requests[0].body["response_format"]["json_schema"]["schema"]
    assert asked["required"] == ["category", "confidence"]


async def test_the_model_gets_params_literally_and_any_value_as_json(project):
    literal = "{{date}}, {{var:team}}, {{.input}}"
    workflow = {**SORT, **steps("extract_json"), "template_params": {"categories": literal}}
    project.model.script(*replies("no"))

    record = await project.run({**workflow, "fallback": "deterministic"}, 'see {"é": [1.0, null]}')

    system, user = (message["content"] for message in project.model.requests[0].body["messages"])
    assert literal in system
    assert user == json.dumps(record.output["fallback_output"], ensure_ascii=False) == '{"é": [1.0, null]}'


async def test_an_empty_text_reaches_the_model_and_comes_back_as_it_was(project):
    project.model.script(*replies("no"))

    record = await project.run({**SORT, "fallback": "deterministic"}, " ")

    assert (record.output, len(project.model.requests)) == ({"fallback_output": " "}, 1)


async def test_a_chain_maps_a_kerf_workflow_and_uses_its_tools(project):
    def text(id, tool, goto, **args):  # noqa: A002
        return task(id, "tools", goto, tools={"name": "text", "tool_name": tool, "args": args})

    project.write("workflows/shout.json", steps("uppercase"))
    project.write(
        "tools/kerfs.py",
        """
        def register(manager):
            manager.register_condition("never", lambda context: False)
            manager.register_tool("find", lambda text, _: manager.run_tool_chain(text, [{"tool": "extract_json"}]))
        """,
    )
    swap = {**text("swap", "regex_replace", "find", replacement="1"), "with": {"text": "{{.cut}}", "pattern": "b"}}
    find = task("find", "tools", "each", tools={"name": "kerfs", "tool_name": "find"})
    each = task("each", "map", map={"workflow": "shout"})

    record = await project.run(
        chain(text("cut", "truncate", "swap", max_length="11"), swap, find, each), '["a", "bc"] ['
    )

    assert record.status == "COMPLETED", record.error
    assert [item["output"] for item in record.output] == [{"output": "A"}, {"output": "1C"}]


async def test_a_kerf_project_asks_the_claude_program_and_passes_it_the_mcp_servers_that_are_configured(
    project, monkeypatch
):
    claude = FakeClaude(project.root.parent / "bin", default=json.dumps(BUG))
    monkeypatch.setenv("PATH", claude.path)
    project.write(".kerf", "")
    project.configure(providers=(), model=None)

    for server in ({"command": ""}, {"command": "docs-server"}, {"type": "http", "url": "http://127.0.0.1:1/mcp"}):
        project.write("mcp.json", {"mcpServers": {"docs": server}})
        assert (await project.run(SORT, "It crashes")).output == BUG

    assert [any("--mcp-config" in each for each in call["arguments"]) for call in claude.calls] == [False, True, True]
    assert "It crashes" in claude.calls[0]["prompt"]


@pytest.mark.long
async def test_an_idempotent_tool_chain_whose_worker_dies_runs_again_and_one_that_finished_does_not(project):
    project.model.script({"sleep": 60}, *replies(BUG))
    worker = await project.spawn()
    run = await project.start({**steps({"tool": "read", "params": {"until": "go"}}), **SORT})
    first = await project.call(1)
    kill(worker)
    await until(lambda: not is_running(first["pid"]), "the tool to end with its worker")
    (project.root / "go").touch()
    worker = await project.spawn()
    await project.requests(1)
    kill(worker)
    await project.spawn()

    record = await project.result(run)

    assert (record.output, [attempt for _, attempt, _ in path_of(record)]) == (BUG, [0, 0])
    assert [call["key"] for call in project.calls] == [first["key"]] * 2
