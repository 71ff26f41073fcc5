"""Reading a batch's input, and writing its table."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainwright.schemas.errors import RefusedError
from chainwright.schemas.simulation import AdapterSpec
from chainwright.starter.batch import lines
from chainwright.starter.batch.names import RunNames
from chainwright.starter.batch.results import Result, ResultTable
from chainwright.starter.batch.rows import ChainInputs, read_rows
from chainwright.starter.batch.sweeps import TaskInputs

FIELDS = {"mass_kg": "number", "blades": "integer", "label": "string", "iced": "boolean", "points": "array"}
WING = AdapterSpec(
    domain="WING",
    name="wing",
    version="1",
    capabilities=(),
    modes=("SIMULATION",),
    input_schema={"properties": {name: {"type": kind} for name, kind in FIELDS.items()}},
    outputs=("lift",),
)


def read(data, reading=None, name="standard input"):
    stream = io.BufferedReader(io.BytesIO(data.encode() if isinstance(data, str) else data))
    return list(read_rows(stream, name, reading or ChainInputs()).rows)


def inputs(*arguments, **options):
    return [row.fault or row.input for row in read(*arguments, **options)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", ['{"input": "Zoë"}\n\n{"id": 2, "input": "项目"}', "id,input\n1,Zoë\n\n2,项目"])
def test_lines_are_read_however_they_were_saved(text, newline, encoding):
    assert inputs(text.replace("\n", newline).encode(encoding)) == ["Zoë", "项目"]


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        (b"not json", "not valid JSON"),
        (b'{"input": "open', "not valid JSON"),
        (b'["input"]', "not a JSON object"),
        (b'{"text": "a"}', '"input" is missing'),
        (b'{"input": "caf\xe9"}', "not text"),
        (b'{"input": NaN}', "NaN"),
        (b'{"input": ' + b"[" * 5_000, "nested"),
    ],
    ids=range(7),
)
def test_a_bad_line_gets_its_error_and_number_and_loses_no_other(bad, fault):
    rows = read(bad + b'\n{"input": ""}\n\n' + bad + b'\n{"input": "a\xe2\x80\xa8b"}\n')

    assert [(row.line, row.input) for row in rows] == [(1, None), (2, ""), (4, None), (5, "a\u2028b")]
    assert fault in rows[0].fault
    assert fault in rows[2].fault


def test_a_line_past_the_limit_is_skipped_to_its_end(monkeypatch):
    monkeypatch.setattr(lines, "LINE_CHARS", 20)

    rows = read(json.dumps({"input": "x" * 100}) + '\n{"input": "next"}\n')

    assert "up to 20 characters" in rows[0].fault
    assert rows[1:] == [(2, "next", None)]


def test_a_stray_quotation_mark_costs_one_row():
    rows = read('id,input\n1,"never closed\n2,two\n3,a,b\n4,four\n')

    assert [(row.line, row.input) for row in rows] == [(2, None), (3, "two"), (4, None), (5, "four")]
    assert "quotation mark" in rows[0].fault
    assert "3 cells" in rows[2].fault


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text('ab ,;\t"\n{=é', max_size=8), max_size=5), st.sampled_from(",;\t"))
def test_any_cells_that_a_spreadsheet_writes_come_back(cells, separator):
    table = io.StringIO()
    csv.writer(table, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([("id", "Input"), *enumerate(cells)])

    assert inputs(table.getvalue()) == cells


def test_a_table_needs_an_input_column_unless_its_rows_are_objects():
    with pytest.raises(RefusedError, match=r'orders\.csv:1: no column is named "input"'):
        read("id,text\n1,a\n", name="orders.csv")

    assert inputs("id,text\n1,a\n", ChainInputs(takes_objects=True)) == [{"id": "1", "text": "a"}]


@pytest.mark.parametrize(("data", "advice"), [(b"PK\x03\x04....", "as CSV"), (b'\n[\n{"input": "a"}\n]', "jq -c")])
def test_a_workbook_and_a_json_list_are_refused(data, advice):
    with pytest.raises(RefusedError, match=advice):
        read(data)


def test_a_column_of_remarks_is_left_out_of_a_sweep_with_a_note():
    rows = read_rows(io.BufferedReader(io.BytesIO(b"blades,Remarks\n3,cheap\n")), "s.csv", TaskInputs(WING))

    assert [row.input for row in rows.rows] == [{"blades": 3}]
    assert 's.csv:1: the column "Remarks" is left out' in rows.notes[0]


def test_a_sweep_s_cells_take_the_types_of_the_task_s_inputs():
    table = 'Wing study\n\nMass kg;blades;label;iced;points\n1,5;3;007;TRUE;"[1, 2]"\n2;;;no;\nheavy;;;;\n'

    first, second, third = inputs(table, TaskInputs(WING))

    assert first == {"mass_kg": 1.5, "blades": 3, "label": "007", "iced": True, "points": [1, 2]}
    assert second == {"mass_kg": 2.0, "iced": False}
    assert third.startswith("mass_kg: ")


@pytest.mark.parametrize("header", ["blades,mas_kg", "mas_kg"])
def test_a_misspelt_column_refuses_the_sweep(header):
    with pytest.raises(RefusedError, match='did you mean "mass_kg"'):
        read(f"{header}\n1\n", TaskInputs(WING))


def test_text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers():
    table = ResultTable(["label", "status"], ["lift"])
    result = Result(2, "FAILED", "r", {"label": "=1+1", "status": 'a,"b"\rc'}, {"lift": -1.5}, "@error")

    assert list(csv.reader(io.StringIO(f"{table.header}\n{table.row(result)}", newline=""))) == [
        ["line", "label", "input.status", "lift", "status", "error", "run"],
        ["2", "'=1+1", 'a,"b"\rc', "-1.5", "FAILED", "'@error", "r"],
    ]


def test_a_line_s_run_follows_its_content_and_equal_lines_have_one_each():
    def names(*given, shared="chain"):
        return list(map(RunNames("monday", shared).next, given))

    a, b, a_again = names("a", "b", "a")

    assert len({a, b, a_again, *names("a", shared="other vars")}) == 4
    assert names("new", "b", "a", "a")[1:] == [b, a, a_again]
