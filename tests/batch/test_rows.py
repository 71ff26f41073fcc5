"""Reading a batch's input, and writing its table."""

import csv
import io
import json
import random

import pytest

from chainwright.compiler.source import tables
from chainwright.schemas.errors import RefusedError
from chainwright.schemas.simulation import AdapterSpec
from chainwright.starter.batch.results import CsvResults, LineResult
from chainwright.starter.batch.rows import ChainConverter, SweepConverter, read_rows
from chainwright.starter.batch.runs import LineIds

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


def read(data, converter=None, name="standard input"):
    stream = io.BufferedReader(io.BytesIO(data.encode() if isinstance(data, str) else data))
    return list(read_rows(stream, name, converter or ChainConverter()).rows)


def inputs(*arguments, **options):
    return [row.error or row.input for row in read(*arguments, **options)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", ['{"input": "Zoë"}\n\n{"id": 2, "input": "项目"}', "id,input\n1,Zoë\n\n2,项目"])
def test_lines_are_read_however_they_were_saved(text, newline, encoding):
    assert inputs(text.replace("\n", newline).encode(encoding)) == ["Zoë", "项目"]


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (b"not json", "not valid JSON"),
        (b'{"input": "open', "not valid JSON"),
        (b"// exported on Monday", "a comment"),
        (b"```", "Markdown fence"),
        (b'["input"]', "not a JSON object"),
        (b'{"text": "a"}', '"input" is missing'),
        (b'{"input": "caf\x81"}', "not text"),
        (b'{"input": NaN}', "NaN"),
        (b'{"input": ' + b"[" * 5_000, "nested"),
    ],
    ids=range(9),
)
def test_a_bad_line_gets_its_error_and_number_and_loses_no_other(bad, error):
    rows = read(bad + b'\n{"input": ""}\n\n' + bad + b'\n{"input": "a\xe2\x80\xa8b"}\n')

    assert [(row.line, row.input) for row in rows] == [(1, None), (2, ""), (4, None), (5, "a\u2028b")]
    assert error in rows[0].error
    assert error in rows[2].error


def test_a_line_past_the_limit_is_skipped_to_its_end(monkeypatch):
    monkeypatch.setattr(tables, "LINE_BYTES", 20)

    rows = read(json.dumps({"input": "x" * 100}) + '\n{"input": "next"}\n')

    assert "up to 20 bytes" in rows[0].error
    assert rows[1:] == [(2, "next", None, {})]


def test_a_stray_quotation_mark_costs_one_row():
    rows = read('id,input\n1,"never closed\n2,two\n3,a,b\n4,four\n')

    assert [(row.line, row.input) for row in rows] == [(2, None), (3, "two"), (4, None), (5, "four")]
    assert "quotation mark" in rows[0].error
    assert "3 cells" in rows[2].error


@pytest.mark.parametrize("separator", ",;\t")
def test_any_cells_that_a_spreadsheet_writes_come_back(separator):
    rng = random.Random(separator)
    for _ in range(50):
        cells = ["".join(rng.choices('ab ,;\t"\n{=é', k=rng.randint(0, 8))) for _ in range(rng.randint(0, 5))]
        table = io.StringIO()
        csv.writer(table, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([("id", "Input"), *enumerate(cells)])

        assert inputs(table.getvalue()) == cells


def test_a_table_needs_an_input_column_unless_its_rows_are_objects():
    with pytest.raises(RefusedError, match=r'orders\.csv:1: no column is named "input"'):
        read("id,text\n1,a\n", name="orders.csv")

    assert inputs("id,text\n1,a\n", ChainConverter(rows_as_objects=True)) == [{"id": "1", "text": "a"}]


OBJECTS = ChainConverter(rows_as_objects=True)
ORDERS = "id,customer,amount\n1,Ada,10\n2,Bo,20\n"


def test_a_table_from_excel_in_windows_1252_is_read():
    assert inputs("id;input\r\n1;Größe in €\r\n".encode("cp1252")) == ["Größe in €"]


@pytest.mark.parametrize(
    "title", ["Orders March,,\n", "Orders March\n", "# exported\n", "Orders\nAuthor,Bo\n,,\n", "sep=,\n"]
)
def test_the_header_is_found_below_a_title(title):
    assert inputs(title + ORDERS, OBJECTS) == [
        {"id": "1", "customer": "Ada", "amount": "10"},
        {"id": "2", "customer": "Bo", "amount": "20"},
    ]


def test_a_cell_that_says_input_is_data():
    table = "port,direction,volts\nA,output,5\nB,input,3\nC,output,12\n"

    assert [row["direction"] for row in inputs(table, OBJECTS)] == ["output", "input", "output"]
    with pytest.raises(RefusedError, match='1: no column is named "input"'):
        read(table)


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ("port,direction\nA,output\nB,input\nC,output\n", 'could be this line, "port, direction", or line 3'),
        ("direction\noutput\ninput\noutput\n", "or line 3"),
        ("text\nHello, world\nBye, now\n", "or line 2"),
        ("Orders\n\nname\nAda\nBo\n", "or line 3"),
        ("Orders,March,final\n" + ORDERS, "or line 2"),
        ("Author,Bo,\n" + ORDERS, "or line 2"),
        ("Author,Bo,\nname,city,job\nAda,Rome,cook\n", "column 3, which has no name"),
        ("Author,Bo\nname,city,job\nAda,Rome,cook\n", "delete what is above the header"),
        ("1,Ada,10\n2,Bo,20\n", "looks like a value"),
    ],
)
def test_a_table_whose_header_is_ambiguous_is_refused_whole(table, problem):
    with pytest.raises(RefusedError, match=problem):
        read(table, OBJECTS)


@pytest.mark.parametrize("converter", [ChainConverter(), OBJECTS])
def test_rows_of_units_and_of_totals_are_refused_and_not_run(converter):
    units, ada, total = read("id,input,amount\n,,$\n1,Ada,10\nTotal,,10\n", converter)

    assert ("row of units" in units.error, ada.error, "row of totals" in total.error) == (True, None, True)


@pytest.mark.parametrize("seed", range(5))
def test_a_table_is_read_whole_or_refused_whatever_its_title_and_cells(seed):
    rng, outcomes = random.Random(seed), set()
    for _ in range(100):
        names = rng.sample(["id", "port", "name", "note"], rng.randint(2, 4))
        cells = ["input", "Ada", "3", "1.5", "a, b", "x;y", "two\nlines", "2024-03-01", ""]
        rows = [[f"row {number}", *rng.choices(cells, k=len(names) - 1)] for number in range(rng.randint(1, 5))]
        title = rng.choice([[], [["Orders"]], [["Orders", *[""] * (len(names) - 1)]], [["Orders"], []]])
        table = io.StringIO()
        csv.writer(table, delimiter=rng.choice(",;\t")).writerows([*title, names, *rows])
        try:
            assert inputs(table.getvalue(), OBJECTS) == [dict(zip(names, row, strict=True)) for row in rows]
            outcomes.add("read")
        except RefusedError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_an_index_with_no_name_is_kept():
    assert inputs(",name,city\n0,Ada,Rome\n", OBJECTS) == [{"column 1": "0", "name": "Ada", "city": "Rome"}]


def test_a_column_of_sentences_keeps_its_commas():
    assert inputs("input\nHello, world\nBye; now\n") == ["Hello, world", "Bye; now"]
    assert inputs("text\nHello, world\nBye\nNow\n", OBJECTS)[0] == {"text": "Hello, world"}


def test_a_row_that_ends_before_its_input_is_not_run_with_an_empty_one():
    assert "ends before" in inputs("id,input\n1,a\n1 row exported\n")[1]


@pytest.mark.parametrize(("data", "advice"), [(b"PK\x03\x04....", "as CSV"), (b'\n[\n{"input": "a"}\n]', "jq -c")])
def test_a_workbook_and_a_json_list_are_refused(data, advice):
    with pytest.raises(RefusedError, match=advice):
        read(data)


def test_a_column_of_remarks_is_left_out_of_a_sweep_with_a_note():
    rows = read_rows(io.BufferedReader(io.BytesIO(b"blades,Remarks\n3,cheap\n")), "s.csv", SweepConverter(WING))

    assert [row.input for row in rows.rows] == [{"blades": 3}]
    assert 's.csv:1: the column "Remarks" is left out' in rows.notes[0]


def test_a_sweep_s_cells_take_the_types_of_the_task_s_inputs():
    table = 'Wing study\n\nMass kg;blades;label;iced;points\n1,5;3;007;TRUE;"[1, 2]"\n2;;;no;\nheavy;;;;\n'

    first, second, third = inputs(table, SweepConverter(WING))

    assert first == {"mass_kg": 1.5, "blades": 3, "label": "007", "iced": True, "points": [1, 2]}
    assert second == {"mass_kg": 2.0, "iced": False}
    assert third.startswith("mass_kg: ")


@pytest.mark.parametrize("header", ["blades,mas_kg", "mas_kg"])
def test_a_misspelt_column_refuses_the_sweep(header):
    with pytest.raises(RefusedError, match='did you mean "mass_kg"'):
        read(f"{header}\n1\n", SweepConverter(WING))


def test_a_column_that_is_no_input_refuses_the_sweep_unless_it_is_marked():
    with pytest.raises(RefusedError, match='no input "Weight"'):
        read("blades,Weight\n3,1.5\n", SweepConverter(WING))

    assert inputs("blades,# Weight\n3,1.5\n", SweepConverter(WING)) == [{"blades": 3}]


def test_text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers():
    table = CsvResults(["label", "status"], ["lift"])
    result = LineResult(2, "FAILED", "r", {"label": "=1+1", "status": 'a,"b"\rc'}, {"lift": -1.5}, "@error")

    assert list(csv.reader(io.StringIO(f"{table.header(())}\n{table.row(result)}", newline=""))) == [
        ["line", "label", "input.status", "lift", "status", "error", "run", "warnings"],
        ["2", "'=1+1", 'a,"b"\rc', "-1.5", "FAILED", "'@error", "r", ""],
    ]


def test_a_line_s_run_id_depends_on_its_content_and_equal_lines_have_one_each():
    def names(*given, shared="chain"):
        return list(map(LineIds("monday", shared).next, given))

    a, b, a_again = names("a", "b", "a")

    assert len({a, b, a_again, *names("a", shared="other vars")}) == 4
    assert names("new", "b", "a", "a")[1:] == [b, a, a_again]


def test_a_first_row_of_text_above_rows_with_numbers_is_data_under_a_plain_header():
    rows = inputs("sku,size\nshirt,M\nshoe,42\nboot,44\n", ChainConverter(rows_as_objects=True))
    assert [row["size"] for row in rows] == ["M", "42", "44"]


def test_an_input_that_could_be_a_unit_is_run():
    assert inputs("input,result\nUSD,\n(none),\nJPY,\n") == ["USD", "(none)", "JPY"]
