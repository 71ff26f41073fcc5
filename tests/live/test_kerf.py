"""Structured output from a real model. It is too small to judge its answers, so these check their shape."""

import jsonschema
import pytest

from support.builders import chain, task

pytestmark = pytest.mark.live

BOOKING = {
    "type": "object",
    "properties": {"guest": {"type": "string", "maxLength": 40}, "nights": {"type": "integer", "minimum": 0}},
    "required": ["guest", "nights"],
    "additionalProperties": False,
}
NOTE = "Li Wei would like a room for 2 nights."


@pytest.fixture
async def live(real_model, project):
    provider, variable = ("ollama", "OLLAMA_HOST") if real_model.server == "ollama" else ("openai", "OPENAI_BASE_URL")
    project.configure(providers=(), model=f"{provider}/{real_model.model}")
    await project.spawn(**{variable: real_model.base_url})
    return project


async def test_classification_gives_a_listed_category_and_a_confidence(live):
    workflow = {"task_type": "classification", "template_params": {"categories": "billing, bug, question"}}

    record = await live.run(workflow, "I was charged twice on my bill.")

    assert record.output.get("category") in ("billing", "bug", "question"), record.output
    assert record.output["confidence"] in ("high", "medium", "low")


async def test_extraction_gives_the_fields_and_fits_a_schema_if_there_is_one(live):
    live.write("schemas/booking.json", BOOKING)
    workflow = {"task_type": "structured_extraction", "template_params": {"fields": "guest, nights"}}

    free = await live.run(workflow, NOTE)
    held = await live.run({**workflow, "schema_path": "schemas/booking.json"}, NOTE)

    assert free.output.keys() >= {"guest", "nights"}, free.output
    jsonschema.validate(held.output, BOOKING)


async def test_a_chains_extract_task_fits_its_schema(live):
    settings = {"temperature": 0, "max_tokens": 100}

    record = await live.run(chain(task("read", "extract", extract={"schema": BOOKING}, execute_config=settings)), NOTE)

    assert record.status == "COMPLETED", record.error
    jsonschema.validate(record.output, BOOKING)
