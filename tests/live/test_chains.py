"""Whole chains on a real model. It is too small to judge its answers, so these check their shape."""

import json

import jsonschema
import pytest

from support.builders import after, chain, chat, path_of, reply_of, task, when
from support.command import Command
from support.evaluations import evaluate, workflow, write_cases

pytestmark = pytest.mark.live

BRIEF = {"temperature": 0, "max_tokens": 60, "allow_truncated": True}
WEATHER = """
def register(manager):
    manager.register_tool(
        "get_weather",
        lambda given, args: f"It is 18 degrees and sunny in {given['city']}.",
        description="Get the current weather in a city",
        parameters={"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
        idempotent=True,
    )
"""


@pytest.fixture
async def live(real_model, project):
    provider, variable = ("ollama", "OLLAMA_HOST") if real_model.server == "ollama" else ("openai", "OPENAI_BASE_URL")
    project.configure(providers=(), model=f"{provider}/{real_model.model}")
    project.write("tools/weather.py", WEATHER)
    await project.spawn(**{variable: real_model.base_url})
    return project


async def test_a_route_takes_the_branch_of_its_eval_and_passes_its_input_on(live):
    labels = ["billing", "bug"]
    branches = [when("equals", label, label) for label in labels]
    sort = task("sort", "route", "other", branches, system_instruction="Sort this ticket.", execute_config=BRIEF)

    record = await live.run(chain(sort, *map(task, [*labels, "other"])), "I was charged twice on my bill.")

    assert (record.status, record.output) == ("COMPLETED", "I was charged twice on my bill."), record.error
    routed, taken = record.steps
    assert taken.task == (routed.eval if routed.eval in labels else "other")
    assert routed.usage.output_tokens > 0


async def test_doctor_tries_the_model(real_model, live):
    variable = "OLLAMA_HOST" if real_model.server == "ollama" else "OPENAI_BASE_URL"

    ended = await Command(live.root)("doctor", "--model", "--json", **{variable: real_model.base_url})

    checks = {check["subject"]: check for check in ended.json}
    assert [checks[subject]["verdict"] for subject in ("text", "tool call", "schema")] == ["ok"] * 3, checks
    assert checks["cost"]["detail"].startswith("4 model calls")


async def test_a_chat_adds_one_reply_and_counts_its_tokens(live):
    record = await live.run(chain(chat(config=BRIEF, system_instruction="Be brief.")), "What is the capital of France?")

    assert reply_of(record).strip()
    assert [message["role"] for message in record.output["messages"]] == ["system", "user", "assistant"]
    assert record.usage.model_calls == 1
    assert record.usage.input_tokens > 0
    assert 0 < record.usage.output_tokens <= BRIEF["max_tokens"]


async def test_a_tool_loop_runs_the_call_and_gives_the_model_its_result(live):
    branches = [after("think->act", 1, "end"), when("equals", "tool_call", "act")]
    think = chat("think", {**BRIEF, "tools": ["weather"]}, branches=branches, goto="end")

    # With most other wordings this model writes prose instead of a call.
    prompt = 'Call the weather__get_weather tool with city "Paris".'
    record = await live.run(chain(think, task("act", "execute_tool_calls", goto="think")), prompt)

    assert record.status == "COMPLETED", record.error
    assert path_of(record)[:2] == [("think", 0, "tool_call"), ("act", 0, "tools_executed")]
    _, asked, result, answered = record.output["messages"]
    (call,) = asked["callTools"]
    assert call["function"]["name"] == "weather.get_weather"
    assert result["tool_call_id"] == call["id"]
    assert result["content"] == f"It is 18 degrees and sunny in {json.loads(call['function']['arguments'])['city']}."
    assert answered["role"] == "assistant"
    assert record.steps[2].usage.input_tokens > record.steps[0].usage.input_tokens


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "boolean"},
        {"enum": ["billing", "bug"]},
        {"type": "object", "properties": {"kind": {"enum": ["billing", "bug"]}}, "required": ["kind"]},
    ],
)
async def test_llm_gives_json_that_fits_a_schema_of_any_type(live, schema):
    sort = {"id": "sort", "llm": "Is this about billing? {{.input}}", "schema": schema}

    record = await live.run(chain({**sort, "temperature": 0, "max_tokens": 60}), "I was charged twice on my bill.")

    assert record.status == "COMPLETED", record.error
    jsonschema.validate(record.output, schema)


async def test_an_agent_calls_its_tool_and_is_asked_again_with_the_result(live):
    prompt = 'Call the weather__get_weather tool with city "Paris".'
    answer = {"id": "answer", "agent": prompt, "tools": ["weather.get_weather"], "max_turns": 4}

    record = await live.run(chain({**answer, "temperature": 0, "max_tokens": 200}))

    # This model may repeat its call instead of answering, and then the turns must run out.
    assert record.output or "after its max_turns of 4" in record.error, record.error
    assert 2 <= record.usage.model_calls <= record.usage.tool_calls + 1


async def test_eval_tells_a_working_prompt_from_a_broken_one(live):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin", "Spain": "Madrid"}
    workflow(live, "good", chat(config=BRIEF, prompt_template="What is the capital of {{.input}}?"))
    workflow(live, "broken", chat(config=BRIEF, prompt_template="How many letters has the word {{.input}}?"))
    write_cases(live, *((country, {"contains": capital}) for country, capital in capitals.items()))

    report = await evaluate(Command(live.root), "good", "--against", "broken", "--min-pass", "0.8")

    good, broken = report["variants"]
    print(*(f"{each['name']}: {each['passed']} of 5, {each['interval']}" for each in (good, broken)))
    assert [each["passed"] + each["failed"] for each in (good, broken)] == [5, 5], report["cases"]
    assert good["passed"] >= 4 > 1 >= broken["passed"]
    assert sum(case["differs"] for case in report["cases"]) >= 3
    assert good["usage"]["output_tokens"] > 0
