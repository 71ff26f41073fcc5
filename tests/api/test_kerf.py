"""`POST /execute`, as kerf's callers use it."""

TOOLS = """
def fussy(value, params):
    raise ValueError("too short")

def register(manager):
    manager.register_tool("fussy", fussy)
"""
EXTRACT = {
    "task_type": "structured_extraction",
    "template_params": {"fields": "name"},
    "schema_path": "schemas/person.json",
    "fallback": "flag",
}


async def execute(api, name, status=200, **fields):
    return await api.post("/execute", {"workflow_name": name, "input_data": " a  b ", **fields}, None, status)


async def test_results_and_errors_have_kerfs_shapes(idle_api):
    project = idle_api.project
    project.write("tools/fussy.py", TOOLS)
    project.write("workflows/clean.json", {"tool_chain": [{"tool": "normalize_text"}]})
    project.write("workflows/fussy.json", {"tool_chain": [{"tool": "fussy"}]})
    project.write("workflows/invalid.json", {"task_type": "classification"})
    await project.work()

    assert await execute(idle_api, "clean", ignored=1) == {"output": "a b"}
    assert "too short" in await execute(idle_api, "fussy", 422)
    assert "categories" in await execute(idle_api, "invalid", 422)
    assert "missing" in await execute(idle_api, "missing", 404)
    assert "input_data" in await idle_api.post("/execute", {"workflow_name": "clean"}, None, 422)


async def test_fallback_enabled_turns_off_only_the_schema_check(api):
    api.project.write("workflows/extract.json", EXTRACT)
    api.project.write("schemas/person.json", {"type": "object", "required": ["name"]})
    api.project.model.script(
        *[{"content": text} for text in ('{"name": "Ana"}', '{"age": 3}', '{"age": 3}', "No JSON.")]
    )

    assert await execute(api, "extract") == {"name": "Ana"}
    assert (await execute(api, "extract"))["flagged"] is True
    assert await execute(api, "extract", fallback_enabled=False) == {"age": 3}
    assert (await execute(api, "extract", fallback_enabled=False))["flagged"] is True
