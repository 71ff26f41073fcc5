import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainwright.activities.simulation.adapters.cooling import Cooling
from chainwright.activities.simulation.runner import AdapterRunner
from chainwright.compiler.measurements.reader import MAX_READINGS, read_measurements
from chainwright.schemas.errors import RefusedError
from chainwright.schemas.simulation import MeasurementFile
from support.rounds import failed, one_round

LOGS = Path(__file__).with_name("measurements")
DATED = [f"2024-02-01T10:{time}+01:00" for time in ("00:00", "01:00", "01:30", "02:00", "02:30")]
PAIRS = [[0, 100], [30, 62.5], [60, 40]]
PLAIN = "time (s),temperature (°C)\n0,100\n30,62.5\n60,40\n"
FAHRENHEIT = "time (s),temperature (°F)\n0,212\n30,144.5\n60,104\n"


def timed(*times, header="time"):
    return f"{header};temp (°C)\n" + "".join(f"{time};{pair[1]}\n" for time, pair in zip(times, PAIRS, strict=True))


SAME = {
    "plain": PLAIN,
    "byte order mark": PLAIN.encode("utf-8-sig"),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "Windows code page": FAHRENHEIT.encode("cp1252"),
    "old Mac": FAHRENHEIT.replace("\n", "\r").encode("mac_roman"),
    "one-character degree": FAHRENHEIT.replace("°F", "℉"),
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "decimal commas": "Zeit [s];Temperatur [°C]\n0,0;100,0\n30,0;62,5\n60,0;40,0\n",
    "French": "Temps (min);Température (°C)\n0;100\n0,5;62,5\n1;40\n",
    "quoted decimal commas": '"time (s)","temp (C)"\n"0","100"\n"30","62,5"\n"60","40"\n',
    "three decimals": "time_s\ttemp_c\n0\t100.000\n30\t62.500\n60\t40.000\n",
    "sep line": "sep=;\n" + PLAIN.replace(",", ";"),
    "spaces": "# time (s)  temp (C)\n  0  100\n 30  62.5\n 60  40\n",
    "title": '"Run 1" of 2\nStarted,2024-02-01,10:00:00\nInterval,30,Samples,3\n\n' + PLAIN,
    "comments": "# rig 2, 20, 30\n" + PLAIN.replace("30,", "# lid off, 20, 30\n30,"),
    "units row": "Time,Probe\nmin,°F\n0,212\n0.5,144.5\n1,104\n",
    "units row in words": "Time,Temp\nminutes,fahrenheit\n0,212\n0.5,144.5\n1,104\n",
    "two-line heading": 'Time (s),"Temperature\n(°F)"\n0,212\n30,144.5\n60,104\n',
    "blank rows and columns": ",,\n,time (s),temp (C),\n,0,100,\n,,,\n\n,30,62.5,\n,60,40,\n",
    "footer": PLAIN + "\nAverage,67.5\n3 rows exported\nEnd of log\n",
    "footer under an index": "No.,time (s),temp (C)\n1,0,100\n2,30,62.5\n3,60,40\nMax,60,100\n",
    "repeated header": PLAIN.replace("60,", "time (s),temperature (°C)\n60,"),
    "no header but units": "100 °C,0 s\n62.5 °C,30 s\n40 °C,1 min\n",
    "extra columns": ",Humidity (%),TempC,Dew point (°C),elapsedMs\n0,40,100,5,0\n1,41,62.5,5,30000\n2,42,40,5,60000\n",
    "kelvin": "t/s,T/K\n0,373.15\n30,335.65\n60,313.15\n",
    "unit column": "time (s),value,unit\n0,212,F\n30,144.5,F\n60,104,F\n",
    "thousands": 'time_ms,temp_c\n0,100\n"30,000",62.5\n"60,000",40\n',
    "missing readings": "time_s,temp_c\n0,100\n10,\n20,NaN\n30,62.5\n40,#DIV/0!\n50,-999\n60,40\n",
    "newest first": "time_s,temp_c\n60,40\n30,62.5\n0,100\n",
    "midnight": timed("23:59:30", "00:00:00", "00:00:30"),
    "noon": timed("11:59:30 AM", "12:00:00 PM", "12:00:30 PM"),
    "minutes and seconds": timed("00:00", "00:30", "01:00", header="time (mm:ss)"),
    "change of zone": timed("2024-03-31T01:59:30+01:00", "2024-03-31T03:00:00+02:00", "2024-03-31T01:00:30.000Z"),
    "date that does not matter": timed("01/02/2024 10:00:00", "01/02/2024 10:00:30", "01/02/2024 10:01:00"),
    "date order given": timed("1/2/24 23:59:30", "2/2/24 0:00:00", "2/2/24 0:00:30", header="time (dd/mm/yy)"),
    "month by name": timed("Jan 31, 2024 23:59:30", "Feb 1, 2024 00:00:00", "Feb 1, 2024 00:00:30"),
    "date column": "Date,Time,Temp (C)\n31.01.2024,23:59:30,100\n01.02.2024,00:00:00,62.5\n01.02.2024,00:00:30,40\n",
    "clock and elapsed": "Time,Elapsed (s),Temp (C)\n10:00,0,100\n10:00,30,62.5\n10:01,60,40\n",
    "Unix time": timed(1700000000, 1700000030, 1700000060, header="timestamp (s)"),
}

UNITS = {"time_unit": "s", "temperature_unit": "°C"}
WITH_OPTIONS = {
    "no header": ("0,100\n30,62.5\n60,40", UNITS),
    "spaces and decimal commas": ("0,0 100,0\n30,0 62,5\n60,0 40,0\n", UNITS),
    "t and T": ("T,t\n100,0\n62.5,30\n40,60\n", UNITS),
    "minutes under time": ("time,temp_c\n0,100\n0.5,62.5\n1,40\n", {"time_unit": "min"}),
    "type K probe": ("time_s,Temp type K\n0,100\n30,62.5\n60,40\n", {"temperature_unit": "C"}),
    "DOS code page": (FAHRENHEIT.encode("cp437"), {"temperature_unit": "F"}),
    "a name without its unit": ("t (s),Room (C),Water (C)\n0,2,100\n30,2,62.5\n60,2,40\n", {"temperature": "water"}),
    "minutes and seconds": (timed("00:00", "00:30", "01:00"), {"time_unit": "mm:ss"}),
    "day first": (timed("1/2/24 23:59:30", "2/2/24 0:00:00", "2/2/24 0:00:30"), {"time_unit": "dd/mm/yyyy"}),
    "Unix milliseconds": (timed(1700000000000, 1700000030000, 1700000060000), {"time_unit": "ms"}),
    "negative times": (timed(-30, 0, 30, header="time (s)"), {"start": -30}),
}

REFUSED = {
    "two temperatures": ("time,Water (°C),Room temp\n0,100,20\n30,62,20\n", "--temperature COLUMN"),
    "fraction or thousands": (
        timed(0, "1.234", "2.468", header="time (s)").replace("62.5", "62"),
        'line 3: "1.234" could be',
    ),
    "day or month": (timed("01/02/2024 23:59:30", "02/02/2024 00:00:00", "02/02/2024 00:00:30"), "line 3: "),
    "hours or minutes": (timed("00:00", "00:30", "01:00"), "--time-unit mm:ss"),
    "seconds dropped": (timed("2024-02-01 10:00", "2024-02-01 10:00", "2024-02-01 10:01"), "with their seconds"),
    "spreadsheet days": (timed(45323.5, 45323.51, 45323.52), "--time-unit"),
    "Unix milliseconds": (timed(1700000000000, 1700000030000, 1700000060000), "--time-unit"),
    "unknown unit": (timed(0, 1, 2, header="time (m)"), 'the unit of column 1 "time (m)"'),
    "unit only in the title": ("Units: °F\ntime,temp\n0,212\n30,144\n", "--temperature-unit"),
    "a unit on only one of two probes": ("time_s,Water,Room (°C)\n0,100,20\n30,62,20\n", "--temperature COLUMN"),
    "a rate": ("time_s,Slope (°C/min)\n0,100\n30,62\n", "--temperature-unit"),
    "letters for names": ("s,C\n0,100\n30,62\n", "--temperature-unit"),
    "restart": (PLAIN + "0,99\n", 'line 5: "0" is earlier than "60"'),
    "typo in a temperature": (PLAIN.replace("62.5", "6z.5"), 'line 3: "6z.5"'),
    "typo in the last time": (PLAIN.replace("60,", "6O,"), 'line 4: "6O"'),
    "no time": (PLAIN.replace("30,", ","), 'line 3: the temperature "62.5" has no time'),
    "bare decimal commas": (PLAIN.replace("62.5", "62,5"), "line 3: "),
    "row names without a heading": ("time\ttemp\n1\t0\t100\n2\t30\t62.5\n", "line 2: "),
    "one column of decimal commas": ("temp\n20,5\n21,5\n", "--time COLUMN"),
    "index for time": ("Sample,Temp\n1,100\n2,62.5\n", "--time-unit"),
    "three columns, no header": ("1,0,100\n2,30,62.5\n", "--time COLUMN"),
    "falling first column, no header": ("100 s,0 C\n62.5 s,30 C\n40 s,60 C\n", "with --time"),
    "open quote": ('time,temp,note\n0,100,\n30,62.5,"lid\n60,40,\n', "line 3: a quotation mark"),
    "below absolute zero": (PLAIN.replace("62.5", "-300"), "absolute zero"),
    "one reading": ("time_s,temp_c\n0,100\n", "fewer than two"),
    "empty": ("", "no readings"),
    "workbook": (b"PK\x03\x04rest", "save the sheet as CSV"),
    "escape sequence": (PLAIN.replace("62.5", "\x1b[2J"), r"\u001b[2J"),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("measurements") / "log.csv"

    def read(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_measurements(MeasurementFile(path, **options))

    return read


@pytest.mark.parametrize("name", SAME)
def test_the_same_readings_come_out_however_they_were_saved(read, name):
    assert read(SAME[name]).pairs == PAIRS


@pytest.mark.parametrize("name", REFUSED)
def test_a_malformed_or_ambiguous_file_is_refused_with_its_place(read, name):
    content, expected = REFUSED[name]
    with pytest.raises(RefusedError, match=r"log\.csv.*; ") as raised:
        read(content)
    assert expected in str(raised.value)


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_a_file_that_leaves_something_open_is_refused_until_an_option_settles_it(read, name):
    content, options = WITH_OPTIONS[name]
    with pytest.raises(RefusedError) as raised:
        read(content)

    for option in options:
        assert {"start": "--from"}.get(option, f"--{option.replace('_', '-')} ") in str(raised.value)
    assert read(content, **options).pairs == PAIRS


@pytest.mark.parametrize(
    ("name", "options", "start"),
    [
        ("headerless.log", {"temperature": 4, "temperature_unit": "C"}, [[0, 80], [60, 70]]),
        ("kelvin.csv", {"time_unit": "s", "temperature_unit": "K"}, [[0, 79.95], [60, 70.05]]),
        ("multi.csv", {"temperature": "Sensor 2", "temperature_unit": "C"}, [[0, 70], [60, 61]]),
        ("pico.csv", {"temperature": 2, "temperature_unit": "C"}, [[0, 80], [60, 70]]),
        ("runs.csv", {"time": 3, "temperature": 4}, [[0, 70], [60, 61]]),
        (
            "threecol.dat",
            {"time": 1, "time_unit": "min", "temperature": 3, "temperature_unit": "C"},
            [[0, 80], [120, 72]],
        ),
    ],
)
def test_a_logger_s_file_is_fitted_with_just_the_flags_that_its_refusal_names(name, options, start):
    with pytest.raises(RefusedError, match="The columns are:\n  column 1") as raised:
        read_measurements(LOGS / name)

    pairs = read_measurements(MeasurementFile(LOGS / name, **options)).pairs
    result = one_round(AdapterRunner(Cooling), {"measurements": pairs})

    assert re.findall(r"--([\w-]+)", str(raised.value)) == [option.replace("_", "-") for option in options]
    assert pairs[:2] == start
    assert not failed(result)
    assert result.outputs["initial_temperature_c"] == pytest.approx(start[0][1], abs=0.5)


@pytest.mark.parametrize("options", [{}, {"time": 1, "temperature": 3, "temperature_unit": "C"}])
def test_sensors_that_take_turns_are_refused_whatever_the_flags(options):
    with pytest.raises(RefusedError, match=r"2 sensors take turns.*no flag can separate them"):
        read_measurements(MeasurementFile(LOGS / "long.txt", **options))


@pytest.mark.parametrize(
    ("times", "start", "end"),
    [
        (["0", "1", "1.5", "2", "2.5"], 1, "2"),
        (["0", "1", "1.5", "2", "2.5"], "60s", "2min"),
        (["23:58:30", "23:59:30", "00:00:00", "00:00:30", "00:01:00"], "23:59:30", "00:00:45"),
        (["23:58:30", "23:59:30", "00:00:00", "00:00:30", "00:01:00"], "1m", "2m"),
        (DATED, "10:01", "2024-02-01 10:02:00"),
        (DATED, "2024-02-01T09:01:00Z", "10:02:10"),
    ],
)
def test_only_the_span_is_read_and_time_counts_from_its_start(read, times, start, end):
    rows = zip(times, ["warming", 100, 62.5, 40, 90], strict=True)
    text = "time (min);temp (C)\n" + "".join(f"{time};{temperature}\n" for time, temperature in rows)

    assert read(text, start=start, end=end).pairs == PAIRS


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"temperature": "Water"}, '--temperature "Water": there is no such column'),
        ({"time": 2, "temperature": 2}, "give two columns"),
        ({"temperature_unit": "K"}, "leave the flag out"),
        ({"time_unit": "m"}, "give one of s|ms|min"),
        ({"start": "noon"}, '--from "noon"'),
        ({"start": 50, "end": 20}, 'the file runs from "0" to "60"'),
    ],
)
def test_an_option_that_does_not_fit_the_file_is_refused(read, options, problem):
    with pytest.raises(RefusedError, match=re.escape(problem)):
        read(PLAIN, **options)


def test_a_plain_file_needs_no_note(read):
    assert read(PLAIN).notes == ()


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("no header but units", "the time is column 2, and the temperature column 1"),
        ("kelvin", "temperatures were converted from K to °C"),
        ("units row", "times were converted from min to s"),
        ("missing readings", "left out lines 3, 4, 6, 7: no temperature"),
        ("midnight", "the clock passes midnight on line 3"),
    ],
)
def test_what_was_chosen_or_converted_is_noted(read, name, note):
    assert note in read(SAME[name]).notes


def test_a_skipped_hour_is_noted(read):
    times = ("01:59:00", "01:59:30", "03:00:00", "03:00:30")
    assert "clock was put forward" in read("".join(f"{time},20 C\n" for time in times)).notes[-1]


def test_the_most_readings_are_read_and_one_more_is_refused(read):
    text = "time_s,temp_c\n" + "".join(f"{second},20\n" for second in range(MAX_READINGS))
    assert len(read(text).pairs) == MAX_READINGS
    with pytest.raises(RefusedError, match="up to 100,000 readings"):
        read(f"{text}{MAX_READINGS},20\n")


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="cannot read this file"):
        read_measurements(tmp_path / "absent.csv")


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.sampled_from([text for text in SAME.values() if isinstance(text, str)]), st.data())
def test_a_damaged_file_is_read_in_order_or_refused(read, text, data):
    start = data.draw(st.integers(0, len(text)))
    damage = data.draw(st.text('09,;.:"\n\t -#eF/(', max_size=3))
    try:
        times = [time for time, _ in read(text[:start] + damage + text[start + data.draw(st.integers(0, 6)) :]).pairs]
    except RefusedError:
        return
    assert len(times) >= 2
    assert times == sorted(times)


@pytest.mark.parametrize(
    ("header", "flag"),
    [
        *((f"Time (s),{each}", "--temperature-unit") for each in ("Thermocouple K", "Tank F", "Temp °C (K)")),
        *((f"Time (s),Temp {each}", "--temperature-unit") for each in ("(K-Typ)", "(0.1 °C)", "(°C x10)", "m°C")),
        ("Time (10 ms),Temp (°C)", "--time-unit"),
    ],
)
def test_a_label_or_a_scaled_unit_is_not_taken_for_the_unit(tmp_path, header, flag):
    (file := tmp_path / "log.csv").write_text(f"{header}\n0,100\n30,62.5\n60,40\n", "utf-8")
    with pytest.raises(RefusedError, match=flag):
        read_measurements(MeasurementFile(path=file))
