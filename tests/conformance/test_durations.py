from datetime import datetime

import pytest

from chainwright.compiler.durations import format_layout, parse_duration
from support.cases import duration_parameters, line_cases

CASES = line_cases("durations.jsonl")


@pytest.mark.parametrize(("text", "case"), list(duration_parameters()))
def test_a_duration_parses_as_it_did_in_go(text, case):
    if case.get("error"):
        with pytest.raises(ValueError, match="duration"):
            parse_duration(text)
    else:
        assert parse_duration(text) == case["expect"]


@pytest.mark.parametrize("case", [c for c in CASES if c["kind"] == "layout"], ids=lambda case: case["layout"])
def test_a_layout_formats_as_it_did_in_go(case):
    assert format_layout(datetime.fromisoformat(case["time"]), case["layout"]) == case["expect"]
