"""The `extract` handler."""

import json

import pytest

from chainwright.schemas import InvalidChainError
from support.builders import chain, path_of, task, when

SCHEMA = {
    "type": "object",
    "properties": {"size": {"$ref": "#/$defs/size"}, "tags": {"type": "array", "items": {"pattern": "^[a-z]+$"}}},
    "required": ["size"],
    "$defs": {"size": {"type": "integer", "minimum": 1}},
}


def extracting(**fields):
    return task("read", "extract", **{"extract": {"schema": SCHEMA}, **fields})


async def test_the_result_is_data_that_later_tasks_can_branch_on(project):
    project.write("schemas/size.json", SCHEMA)
    project.model.script({"content": '{"size": 12}'})
    read = extracting(
        extract={"schema_path": "schemas/size.json"},
        system_instruction="Find the size.",
        eval="{{ .read.size }}",
        branches=[when("gt", "10", "big")],
        goto="end",
    )

    record = await project.run(chain(read, task("big")), {"note": "twelve"})

    assert (record.output, path_of(record)) == ({"size": 12}, [("read", 0, "12"), ("big", 0, "noop")])
    body = project.model.requests[0].body
    assert body["response_format"]["json_schema"]["schema"]["required"] == ["size"]
    assert body["messages"][0]["content"].startswith("Find the size.")
    assert json.loads(body["messages"][1]["content"]) == {"note": "twelve"}


async def test_json_is_found_in_a_fence_or_amid_prose(project):
    replies = [
        '```json\n{"size": 1}\n```',
        'Here: {"size": 1}. Done.',
        'As [1] says: {"size": 1}',
        '```\n{"size": 0}\n```\nNo:\n```\n{"size": 1}\n```',
    ]
    for reply in replies:
        project.model.script({"content": reply})
        assert (await project.run(chain(extracting()))).output == {"size": 1}, reply


async def test_each_invalid_reply_is_a_failed_attempt_that_says_why(project):
    replies = {
        "I cannot": "is not JSON",
        '{"size": NaN}': "is not JSON",
        '{"size": 0}': "$.size: 0 is less than the minimum",
        '{"size": 1, "tags": ["A"]}': "$.tags[0]",
        '{"inner": {"size": 1}, "cut": "o': "is not JSON",
    }
    project.model.script(*({"content": reply} for reply in replies), {"content": '{"size": 2}'})

    record = await project.run(chain(extracting(retry_on_failure=len(replies))))

    assert record.output == {"size": 2}
    for step, why in zip(record.steps, replies.values(), strict=False):
        assert why in step.error


async def test_a_further_attempt_shows_the_model_its_reply_and_what_is_wrong_with_it(project):
    cut_off = {"content": '{"size', "finish_reason": "length"}
    project.model.script({"content": '{"size": 0}'}, cut_off, {"content": '{"size": 2}'})

    record = await project.run(chain(extracting(retry_on_failure=2)))

    first, second, third = (request.body["messages"] for request in project.model.requests)
    *asked, reply, correction = second
    assert (record.output, asked, third) == ({"size": 2}, first, first)
    assert (reply, correction["role"]) == ({"role": "assistant", "content": '{"size": 0}'}, "user")
    assert "$.size: 0 is less than the minimum" in correction["content"]


async def test_a_schema_that_points_to_a_server_is_refused_and_not_fetched(project):
    with pytest.raises(InvalidChainError, match="no schema inside it"):
        await project.client.start(
            chain(extracting(extract={"schema": {"$ref": f"{project.model.origin}/schema.json"}}))
        )

    assert project.model.requests == []


async def test_an_operators_result_must_fit_the_schema(project):
    project.model.script({"content": "no"})
    run = await project.start(chain(extracting(on_error="pause")))
    ask = await project.ask(run)

    assert (await project.client.answer(ask.id, "done", value={"size": 0})).state == "refused"
    await project.client.answer(ask.id, "done", value={"size": 3})

    record = await project.result(run)
    assert (record.output, record.steps[-1].eval) == ({"size": 3}, "extracted")


async def test_the_model_sees_the_images_of_a_conversation(project):
    project.model.script({"content": '{"size": 3}'})
    picture = {"role": "user", "content": "How big?", "images": [{"data": "aGk=", "mime_type": "image/png"}]}

    record = await project.run(chain(extracting()), {"messages": [picture]}, input_type="chat_history")

    assert record.output == {"size": 3}
    assert "data:image/png;base64,aGk=" in json.dumps(project.model.requests[0].body["messages"][1])


@pytest.mark.parametrize("layout", ["First I thought %s, but it is %s.", "```json\n%s\n```\nNo:\n```json\n%s\n```"])
async def test_a_reply_with_a_draft_and_a_correction_is_not_guessed_at(project, layout):
    project.model.script({"content": layout % ('{"size": 35}', '{"size": 42}')}, {"content": '{"size": 42}'})
    record = await project.run(chain(extracting(retry_on_failure=1)))

    assert (record.output, "holds 2 different JSON values" in record.steps[0].error) == ({"size": 42}, True)
