"""The findings about `sleep` and `wait`."""

import pytest

from support.compiling import compile_source


@pytest.mark.parametrize(
    ("verb", "severity", "line", "text"),
    [
        ("sleep: soon", "error", 4, "is not a duration"),
        ("sleep: 30", "error", 4, "30"),
        ("sleep: -1h", "error", 4, "from 0s to 3650d"),
        ("sleep:\n      until: 2001-01-01T00:00:00Z", "warning", 5, "has passed"),
        ("sleep:\n      until: 2030-01-01 09:00", "error", 5, "no time zone"),
        ("sleep:\n      until: 9999-12-31T23:59:59-12:00", "error", 5, "days away"),
        ("sleep:\n      until: '{{.input'", "error", 5, "until"),
        ("wait: {key: a}", "error", 4, "wait.event must have"),
        ("wait:\n      event: a\n      kye: b", "error", 6, "key"),
        ("wait:\n      event: a\n      key: ''", "error", 6, "wait.key must have"),
        ("wait:\n      event: a\n      expires: 1y", "error", 6, '"never"'),
        ("wait:\n      event: a\n      schema: {type: nope}", "error", 6, "schema"),
        ("wait: {event: a, expires: never}\n    on_expired: end", "warning", 5, "never expires"),
        ("wait: a\n    timeout: 1h", "warning", 5, "wait.expires"),
    ],
)
def test_a_mistake_is_reported_at_its_line(tmp_path, verb, severity, line, text):
    (file := tmp_path / "chain.yaml").write_text(f"id: a\ntasks:\n  - id: b\n    {verb}\n")

    (finding,) = compile_source(file).findings

    assert (finding.severity, finding.line, text in finding.message) == (severity, line, True), finding
