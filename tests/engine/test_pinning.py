"""A run keeps the plan, model and tool list that it started with, and says what keeps it from starting."""

import json

from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest

from support.lab import PROBE, chain, chat, kill, probe, reply_of, task, until, when


async def test_edits_to_the_chain_the_model_and_the_tool_list_do_not_reach_a_started_run(lab):
    def definition(text):
        talk = chat(config={"tools": ["*"]}, prompt_template=text)
        return chain(probe(tool="read", args={"until": "go"}, goto="chat"), talk)

    lab.write("workflows/job.json", definition("as it was"))
    worker = await lab.spawn()
    lab.model.script({"content": "Fine."})
    run = await lab.start("job")
    await lab.call(1)

    kill(worker)
    lab.write("workflows/job.json", definition("edited"))
    lab.write("tools/extra.py", PROBE)
    lab.configure(model="scripted/newer")
    lab.write("go", "")
    await lab.spawn()

    assert reply_of(await lab.result(run)) == "Fine."
    body = lab.model.requests[0].body
    assert (body["model"], body["messages"][0]["content"]) == ("main", "as it was")
    assert [tool["function"]["name"] for tool in body["tools"]] == ["probe__read", "probe__work"]


async def test_with_no_model_set_the_error_says_how_to_set_one_before_any_step(lab):
    lab.configure(model=None)
    for config in ({}, {"model": "{{var:model}}"}):
        record = await lab.run(chain(probe(goto="chat"), chat(config=config)))

        assert (record.error_kind, record.steps, lab.calls) == ("setup", (), [])
        assert "CHAINWRIGHT_MODEL=provider/model" in record.error


async def test_a_missing_var_that_is_not_the_model_is_named_alone(lab):
    lab.configure(model=None)
    record = await lab.run(chain(task("a", prompt_template="{{var:region}}")))

    assert "region" in record.error
    assert "CHAINWRIGHT_MODEL" not in record.error


async def test_the_vars_model_and_provider_default_to_the_default_model(lab):
    lab.configure(model="scripted/org/name")
    definition = chain(task("a", prompt_template="{{var:provider}} {{var:model}}"))

    assert (await lab.run(definition)).output == "scripted org/name"
    assert (await lab.run(definition, vars={"model": "mine"})).output == "scripted mine"


async def test_a_provider_that_we_lack_fails_the_run_before_any_step(lab):
    record = await lab.run(chain(probe(goto="chat"), chat(config={"provider": "bedrock", "model": "m"})))

    assert (record.error_kind, lab.calls) == ("setup", [])
    assert "bedrock" in record.error


async def test_a_broken_tools_file_is_left_out_with_a_warning(lab):
    lab.write("tools/broken.py", "import not_installed\n")
    lab.model.script({"content": "Fine."})
    record = await lab.run(chain(chat(config={"tools": ["*"]})))

    assert reply_of(record) == "Fine."
    assert ["tools/broken.py:1" in warning for warning in record.warnings] == [True]


async def test_a_worker_that_sees_another_store_says_so_and_the_run_waits_for_the_right_one(lab, tmp_path):
    stranger = await lab.spawn(CHAINWRIGHT_STORE=str(tmp_path / "elsewhere"))
    run = await lab.start(chain(probe()))

    assert "elsewhere" in (await lab.notice(run, "another value store")).notice
    stranger.terminate()
    await lab.work()
    assert (await lab.result(run)).output == "done"


async def test_a_store_that_fails_after_a_call_retries_the_write_and_not_the_call(lab, caplog):
    run = await lab.start(chain(probe(args={"until": "go", "bytes": "5000"})))
    await lab.call(1)
    values, aside = lab.store / "values", lab.store / "aside"
    values.rename(aside)
    values.write_text("not a folder")

    lab.write("go", "")
    await until(lambda: "holding a finished call's result" in caplog.text, "a failed write")
    values.unlink()
    aside.rename(values)

    assert len((await lab.result(run)).output) == 5000
    assert len(lab.calls) == 1


async def test_a_key_is_in_no_history_stored_value_log_or_error(lab):
    secret = "sk-planted-0123456789"
    lab.configure(key="LAB_KEY")
    await lab.spawn(LAB_KEY=secret)
    lab.write(
        "tools/leak.py", "import os\ndef register(m): m.register_tool('t', lambda a, b: int(os.environ['LAB_KEY']))"
    )
    lab.model.script({"error": {"status": 401, "message": f"bad key {secret}"}})
    record = await lab.run(
        chain(chat(on_failure="leak"), task("leak", "tools", tools={"name": "leak", "tool_name": "t"}))
    )

    assert lab.model.requests[0].headers["authorization"] == f"Bearer {secret}"
    assert [step.failed for step in record.steps] == [True, True]
    files = [path.read_bytes() for path in lab.root.parent.rglob("*") if path.is_file()]
    events = [event.SerializeToString() for history in await lab.histories(record.id) for event in history.events]
    assert not [each for each in (*files, *events, json.dumps(record.error).encode()) if secret.encode() in each]


async def test_a_namespace_without_our_search_attributes_still_runs(lab, monkeypatch):
    request = RegisterNamespaceRequest(namespace=lab.queue, workflow_execution_retention_period={"seconds": 86400})
    await (await lab.temporal()).workflow_service.register_namespace(request)
    monkeypatch.setenv("TEMPORAL_NAMESPACE", lab.queue)

    assert (await lab.run(chain(probe()))).output == "done"


async def test_a_provider_that_nobody_has_is_named_as_the_run_starts(lab):
    record = await lab.run(
        chain(task("a", branches=[when("equals", "noop", "end")], goto="b"), task("b", "tools", tools={"name": "prob"}))
    )

    assert record.status == "COMPLETED"
    assert [warning.split(":")[0] for warning in record.warnings] == ['the tools of "prob" are left out']
