"""Prints how many recorded cases agree with the original program, differ on purpose, or fail."""

from collections import Counter
from pathlib import Path

ORIGINALS = {
    **dict.fromkeys(("test_chains", "test_templates", "test_template_inputs", "test_durations"), "contenox"),
    "test_kerf": "kerf",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "differs: a recorded case whose right value is in differences.yaml")


def pytest_terminal_summary(terminalreporter):
    counts = {name: Counter() for name in ORIGINALS}
    for outcome in ("passed", "failed", "error"):
        for report in terminalreporter.getreports(outcome):
            file = Path(report.fspath)
            if file.parent.name == "conformance" and file.stem in counts and "is_caught" not in report.nodeid:
                result = "fail" if outcome != "passed" else "differ" if "differs" in report.keywords else "agree"
                counts[file.stem][result] += 1
    for name, count in counts.items():
        if count:
            terminalreporter.write_line(
                f"{name.removeprefix('test_')}: {count['agree']} agree with {ORIGINALS[name]}, "
                f"{count['differ']} differ on purpose, {count['fail']} fail"
            )
