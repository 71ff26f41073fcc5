"""A run pins its plan, model and tool list as it starts, and reports what prevents it from starting."""

import json

from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest

from support.builders import chain, chat, probe, reply_of, task, when
from support.project import PROBE, kill, until


async def test_edits_to_the_chain_the_model_and_the_tool_list_do_not_reach_a_started_run(project):
    def definition(text):
        talk = chat(config={"tools": ["*"]}, prompt_template=text)
        return chain(probe(tool="read", args={"until": "go"}, goto="chat"), talk)

    project.write("workflows/job.json", definition("as it was"))
    worker = await project.spawn()
    project.model.script({"content": "Fine."})
    run = await project.start("job")
    await project.call(1)

    kill(worker)
    project.write("workflows/job.json", definition("edited"))
    project.write("tools/extra.py", PROBE)
    project.configure(model="scripted/newer")
    project.write("go", "")
    await project.spawn()

    assert reply_of(await project.result(run)) == "Fine."
    body = project.model.requests[0].body
    assert (body["model"], body["messages"][0]["content"]) == ("main", "as it was")
    assert [tool["function"]["name"] for tool in body["tools"]] == ["probe__read", "probe__work"]


async def test_with_no_model_set_the_error_says_how_to_set_one_before_any_step(project):
    project.configure(model=None)
    for config in ({}, {"model": "{{var:model}}"}):
        record = await project.run(chain(probe(goto="chat"), chat(config=config)))

        assert (record.error_kind, record.steps, project.calls) == ("setup", (), [])
        assert "CHAINWRIGHT_MODEL=provider/model" in record.error


async def test_a_missing_var_that_is_not_the_model_is_named_alone(project):
    project.configure(model=None)
    record = await project.run(chain(task("a", prompt_template="{{var:region}}")))

    assert "region" in record.error
    assert "CHAINWRIGHT_MODEL" not in record.error


async def test_the_vars_model_and_provider_default_to_the_default_model(project):
    project.configure(model="scripted/org/name")
    definition = chain(task("a", prompt_template="{{var:provider}} {{var:model}}"))

    assert (await project.run(definition)).output == "scripted org/name"
    assert (await project.run(definition, vars={"model": "mine"})).output == "scripted mine"


async def test_a_provider_that_is_not_supported_fails_the_run_before_any_step(project):
    record = await project.run(chain(probe(goto="chat"), chat(config={"provider": "bedrock", "model": "m"})))

    assert (record.error_kind, project.calls) == ("setup", [])
    assert "bedrock" in record.error


async def test_a_broken_tools_file_is_left_out_with_a_warning(project):
    project.write("tools/broken.py", "import not_installed\n")
    project.model.script({"content": "Fine."})
    record = await project.run(chain(chat(config={"tools": ["*"]})))

    assert reply_of(record) == "Fine."
    assert ["tools/broken.py:1" in warning for warning in record.warnings] == [True]


async def test_a_worker_that_sees_another_store_says_so_and_the_run_waits_for_the_right_one(project, tmp_path):
    other_worker = await project.spawn(CHAINWRIGHT_STORE=str(tmp_path / "elsewhere"))
    run = await project.start(chain(probe()))

    assert "elsewhere" in (await project.notice(run, "another value store")).notice
    other_worker.terminate()
    await project.work()
    assert (await project.result(run)).output == "done"


async def test_a_store_that_fails_after_a_call_retries_the_write_and_not_the_call(project, caplog):
    run = await project.start(chain(probe(args={"until": "go", "bytes": "5000"})))
    await project.call(1)
    away = project.store.rename(project.store.with_name("away"))

    project.write("go", "")
    await until(lambda: "holding a finished call's result" in caplog.text, "a failed write")
    away.rename(project.store)

    assert len((await project.result(run)).output) == 5000
    assert len(project.calls) == 1


async def test_a_key_is_in_no_history_stored_value_log_or_error(project):
    secret = "sk-planted-0123456789"
    project.configure(key="MODEL_KEY")
    await project.spawn(MODEL_KEY=secret)
    project.write(
        "tools/leak.py", "import os\ndef register(m): m.register_tool('t', lambda a, b: int(os.environ['MODEL_KEY']))"
    )
    project.model.script({"error": {"status": 401, "message": f"bad key {secret}"}})
    record = await project.run(
        chain(chat(on_failure="leak"), task("leak", "tools", tools={"name": "leak", "tool_name": "t"}))
    )

    assert project.model.requests[0].headers["authorization"] == f"Bearer {secret}"
    assert [step.failed for step in record.steps] == [True, True]
    files = [path.read_bytes() for path in project.root.parent.rglob("*") if path.is_file()]
    events = [event.SerializeToString() for history in await project.histories(record.id) for event in history.events]
    assert not [each for each in (*files, *events, json.dumps(record.error).encode()) if secret.encode() in each]


async def test_a_namespace_without_our_search_attributes_still_runs(project, monkeypatch):
    request = RegisterNamespaceRequest(namespace=project.queue, workflow_execution_retention_period={"seconds": 86400})
    await (await project.temporal()).workflow_service.register_namespace(request)
    monkeypatch.setenv("TEMPORAL_NAMESPACE", project.queue)

    assert (await project.run(chain(probe()))).output == "done"


async def test_a_provider_that_does_not_exist_is_named_as_the_run_starts(project):
    record = await project.run(
        chain(task("a", branches=[when("equals", "noop", "end")], goto="b"), task("b", "tools", tools={"name": "prob"}))
    )

    assert record.status == "COMPLETED"
    assert [warning.split(":")[0] for warning in record.warnings] == ['the tools of "prob" are left out']
