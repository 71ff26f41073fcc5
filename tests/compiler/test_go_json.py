import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainwright.compiler.go_json import to_json
from chainwright.compiler.templates import render
from chainwright.schemas.values import Value

DATA = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**53), 2**53)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ({"b": [], "a": {}, "B": [None, True]}, '{"B":[null,true],"a":{},"b":[]}'),
        ([3.0, -0.0, 1e20, 1e21, 1e-6, 1.5e-7, 1e-10], "[3,-0,100000000000000000000,1e+21,0.000001,1.5e-7,1e-10]"),
        ({"<": "&>é\u2028\x01\b\x7f"}, '{"\\u003c":"\\u0026\\u003eé\\u2028\\u0001\\b\x7f"}'),
        ("\ud800", '"\\ufffd"'),
        (2**64 + 1, "18446744073709551617"),
    ],
)
def test_data_is_written_as_go_writes_it(data, text):
    assert to_json(data) == text


def test_nan_is_refused():
    with pytest.raises(ValueError, match="NaN"):
        to_json([float("nan")])


@settings(derandomize=True, deadline=None, max_examples=100)
@given(DATA)
def test_the_text_reads_back_and_is_what_a_template_writes(data):
    assert json.loads(to_json(data), parse_int=float) == data
    assert to_json(data) == render("{{toJson .}}", Value("json", data))
