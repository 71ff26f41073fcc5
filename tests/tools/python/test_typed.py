"""The `manager` API and typed tools."""

import datetime
import functools
import socket
from typing import Annotated, Literal

import pydantic
import pytest

from chainwright.activities.tools.current_call import current_call
from chainwright.activities.tools.errors import ToolError
from chainwright.activities.tools.python.manager import ToolCollector, ToolManager


class Book(pydantic.BaseModel):
    title: str
    year: int = 0


def search(query: str, limit: Annotated[int, pydantic.Field(ge=1, description="At most.")] = 10, tags: list[str] = ()):
    """Search the catalogue."""
    return [query, limit, list(tags)]


def registered(fn, **options):
    collector = ToolCollector()
    ToolManager(collector).tool(fn, **options)
    (tool,) = collector.tools.values()
    return tool


def test_the_managers_public_names_are_those_of_kerf_plus_tool():
    kerf_names = ["conditions", "load_project_tools", "register_condition", "register_tool", "run_tool_chain", "tools"]

    assert {name for name in dir(ToolManager()) if not name.startswith("_")} == {*kerf_names, "tool"}


def test_every_form_registers_and_returns_the_function():
    collector = ToolCollector()
    manager, tools = ToolManager(collector), collector.tools
    returned = [manager.tool(search), manager.tool(name="find", idempotent=True)(search), manager.tool(search, "seek")]
    assert returned == [search] * 3
    assert {name: tool.idempotent for name, tool in tools.items()} == {"search": False, "find": True, "seek": False}


def test_the_docstring_and_the_signature_describe_the_tool():
    tool = registered(search)
    assert tool.description == "Search the catalogue."
    assert tool.parameters == {
        "type": "object",
        "properties": {
            "query": {"type": "string"},
            "limit": {"type": "integer", "minimum": 1, "default": 10, "description": "At most."},
            "tags": {"type": "array", "items": {"type": "string"}, "default": []},
        },
        "required": ["query"],
        "additionalProperties": False,
    }


def test_a_property_called_title_stays_in_the_schema():
    def shelve(book: Book, title: str): ...

    schema = registered(shelve).parameters
    assert schema["properties"]["title"] == schema["$defs"]["Book"]["properties"]["title"] == {"type": "string"}
    assert "title" not in schema["$defs"]["Book"]


@pytest.mark.parametrize(
    ("value", "args", "expected"),
    [
        ({"query": "a", "limit": 2}, {"limit": "3"}, ["a", 3, []]),
        ("a", {}, ["a", 10, []]),
        (5, {}, ["5", 10, []]),
        ("4", {"query": "a"}, ["a", 4, []]),
        (None, {"query": "a"}, ["a", 10, []]),
        ("[1]", {"tags": '["x"]'}, ["[1]", 10, ["x"]]),
        ("a", {"for_another_tool": "1"}, ["a", 10, []]),
    ],
)
def test_arguments_come_from_the_input_and_the_args(value, args, expected):
    assert registered(search).fn(value, args) == expected


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ({}, "query is required"),
        ({"query": "a", "limit": 0}, "limit: Input should be greater than or equal to 1 (got 0)"),
        ({"query": "a", "limt": 1}, 'limt is not a parameter (did you mean "limit"?)'),
        ({"query": "a", "tags": ["x", None]}, "tags.1: Input should be a valid string (got null)"),
        ({"query": ["x"] * 1000}, "query: Input should be a valid string"),
    ],
)
def test_bad_arguments_get_a_short_error(value, problem):
    with pytest.raises(ToolError) as caught:
        registered(search).fn(value, {})
    assert str(caught.value) == f"invalid arguments: {problem}"


def test_every_kind_of_parameter_is_filled():
    def odd(
        day: "datetime.date", /, schema, _hidden: int = 1, *, mode: Literal["a"] = pydantic.Field("a"), **rest: int
    ):
        return day, schema, _hidden, mode, rest

    result = registered(odd).fn({"day": "2024-02-29", "schema": [1]}, {"more": "2"})
    assert result == (datetime.date(2024, 2, 29), [1], 1, "a", {"more": 2})


def test_the_return_annotation_is_not_evaluated():
    def count(n: int) -> "ImportedForTypeCheckers":  # noqa: F821
        return n

    assert registered(count).fn("1", {}) == 1


def test_a_tool_without_parameters_ignores_a_text_input():
    assert registered(lambda: "pong", name="ping").fn("hello", {}) == "pong"


def test_methods_partials_and_callable_objects_are_tools():
    class Doubler:
        def __call__(self, n: int):
            return 2 * n

    assert registered(Doubler(), name="double").fn("2", {}) == 4
    assert registered(Doubler().__call__, name="double").fn("2", {}) == 4
    assert registered(functools.partial(search, "a")).fn("2", {}) == ["a", 2, []]


def test_a_validation_error_inside_the_tool_is_not_blamed_on_the_arguments():
    with pytest.raises(pydantic.ValidationError):
        registered(lambda: Book(), name="book").fn(None, {})


def test_a_type_that_json_cannot_express_is_rejected():
    def send(connection: socket.socket): ...

    with pytest.raises(ValueError, match=r'tool "send" has a type that JSON cannot give: .*socket'):
        registered(send)


@pytest.mark.parametrize(
    ("register", "advice"),
    [
        (lambda manager: manager.tool(lambda: 1), "has no name"),
        (lambda manager: manager.tool("lookup"), "name="),
        (lambda manager: manager.register_tool("", print), "needs a name"),
        (lambda manager: manager.register_tool("a", None), "needs a function"),
        (lambda manager: manager.register_tool("a", print, parameters="{}"), "as a dict"),
        (lambda manager: manager.register_tool("a", print, idempotent="false"), "True or False"),
    ],
)
def test_an_invalid_registration_says_what_to_do(register, advice):
    with pytest.raises(ValueError, match=advice):
        register(ToolManager())


async def test_a_typed_async_tool_runs_in_a_child(harness):
    harness.write(
        "dates.py",
        """
        from __future__ import annotations
        import dataclasses, datetime

        @dataclasses.dataclass
        class Stay:
            start: datetime.date
            nights: int

        def register(manager):
            @manager.tool
            async def end(stay: Stay) -> datetime.date:
                return stay.start + datetime.timedelta(stay.nights)
        """,
    )
    assert await harness.data("dates.end", {"stay": {"start": "2024-02-28", "nights": 2}}) == "2024-03-01"
    with pytest.raises(ToolError, match=r"^invalid arguments: stay\.nights is required$"):
        await harness.call("dates.end", {"stay": {"start": "2024-02-28"}})


def test_there_is_no_current_call_outside_a_tool():
    with pytest.raises(RuntimeError, match="only while Chainwright is calling a tool"):
        current_call()
