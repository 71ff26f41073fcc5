"""Converting Python values to JSON data."""

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import itertools
import json
import pathlib
import random
import uuid

import pydantic
import pytest

from chainwright.runtime.json_data import NotJsonError, to_jsonable
from chainwright.schemas import limits
from support.random_data import NUMBERS, random_data


class Colour(enum.StrEnum):
    RED = "red"


class Loud(str):
    def __str__(self):
        return "LOUD"


class Count(int):
    pass


@dataclasses.dataclass
class Point:
    x: float
    tags: tuple


class Upload(pydantic.BaseModel):
    day: datetime.date
    body: bytes
    password: pydantic.SecretStr | None = None


DAY = datetime.date(2024, 2, 29)


def nested(levels):
    data = 1
    for _ in range(levels):
        data = [data]
    return data


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"a\ud800": ["b\udfffc"]}, {"a\ufffd": ["b\ufffdc"]}),
        ([float("nan"), float("-inf"), 1.5, True], [None, None, 1.5, True]),
        (["é".encode(), b"\xff\x00", bytearray(b"x")], ["é", "/wA=", "x"]),
        ((1, range(2), collections.deque("a"), {"k": 1}.values()), [1, [0, 1], ["a"], [1]]),
        ({"b", 10, "a", 9, None}, [9, 10, "a", "b", None]),
        ((n * n for n in range(3)), [0, 1, 4]),
        (Point(float("nan"), (1,)), {"x": None, "tags": [1]}),
        (Upload(day=DAY, body=b"hi", password="x"), {"day": "2024-02-29", "body": "hi", "password": "**********"}),
        (Upload(day=DAY, body=b"\xff"), {"day": "2024-02-29", "body": "/w==", "password": None}),
        (datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.UTC), "2024-01-02T03:00:00+00:00"),
        (datetime.timedelta(minutes=1), 60.0),
        ([decimal.Decimal("0.10"), decimal.Decimal("NaN")], ["0.10", None]),
        ([uuid.UUID(int=1), pathlib.Path("a/b")], ["00000000-0000-0000-0000-000000000001", "a/b"]),
        ([Colour.RED, Loud("quiet"), Count(3)], ["red", "quiet", 3]),
        (array.array("d", [1, float("inf")]), [1.0, None]),
        (type("Tensor", (), {"tolist": lambda _: [[1], [2]]})(), [[1], [2]]),
        (collections.Counter("aa"), {"a": 2}),
        ({1: 0, None: 0, (1, "a"): 0, DAY: 0}, {"1": 0, "null": 0, '[1,"a"]': 0, "2024-02-29": 0}),
    ],
)
def test_python_values_become_plain_json(data, expected):
    # repr tells 1 from 1.0 and True, and an enum from its text.
    assert repr(to_jsonable(data)) == repr(expected)


def test_subclasses_of_text_and_numbers_become_the_exact_types():
    assert [type(item) for item in to_jsonable([Loud("a"), Count(1)])] == [str, int]
    assert [type(key) for item in to_jsonable([{"a": 1}, {Loud("a"): 1}]) for key in item] == [str, str]


def test_an_unknown_object_is_named_with_its_path():
    with pytest.raises(NotJsonError, match=r'^\$\.rows\[1\]\["the owner"\]: a value of type complex is not JSON'):
        to_jsonable({"rows": [1, {"the owner": 1j}]})


def test_a_cycle_is_named_with_its_path():
    data = {"items": []}
    data["items"].append(data)
    with pytest.raises(NotJsonError, match=r"^\$\.items\[0\]: the value contains itself"):
        to_jsonable(data)


def test_a_cycle_that_branches_is_refused():
    data = []
    data.extend([data] * 1000)
    with pytest.raises(NotJsonError, match="contains itself"):
        to_jsonable(data)


def test_a_value_used_twice_is_no_cycle():
    shared = [1]
    assert to_jsonable([shared, shared]) == [[1], [1]]


def test_keys_that_become_the_same_text_are_refused():
    with pytest.raises(NotJsonError, match="two keys"):
        to_jsonable({1: "a", "1": "b"})


def test_nesting_is_allowed_up_to_the_limit():
    assert to_jsonable(nested(limits.NESTING)) == nested(limits.NESTING)
    with pytest.raises(NotJsonError, match="nested more than"):
        to_jsonable(nested(limits.NESTING + 1))


def test_an_integer_too_long_to_print_is_refused():
    assert json.loads(json.dumps(to_jsonable(10**3999))) == 10**3999
    with pytest.raises(NotJsonError, match=r"\$\[0\]: an integer has more than 4,000 digits"):
        to_jsonable([-(10**5000)])


def test_text_is_measured_in_bytes():
    assert len(to_jsonable("x" * limits.VALUE_BYTES)) == limits.VALUE_BYTES
    with pytest.raises(NotJsonError, match=f"{limits.VALUE_BYTES + 2:,} bytes"):
        to_jsonable("é" * (limits.VALUE_BYTES // 2 + 1))


def test_escapes_count_towards_the_size():
    with pytest.raises(NotJsonError, match="the limit is 64 MiB"):
        to_jsonable(["\0" * (limits.VALUE_BYTES // 5)])


def test_an_endless_generator_is_refused():
    with pytest.raises(NotJsonError, match="at least"):
        to_jsonable(itertools.repeat("x" * 10_000))


def test_json_data_is_unchanged():
    rng = random.Random(1)

    def text():
        return "".join(rng.choices('aé😀\0"', k=rng.randint(0, 5)))

    for _ in range(500):
        data = random_data(rng, text, text, NUMBERS, depth=4)
        assert repr(to_jsonable(data)) == repr(data)
