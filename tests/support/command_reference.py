"""The text of docs/reference/commands.md, from the commands' own help. `make docs` runs this file to write it."""

from pathlib import Path

from typer.main import get_command
from typer.testing import CliRunner

from chainwright.starter.cli.app import app

PAGE = Path(__file__).resolve().parents[2] / "docs/reference/commands.md"
COMMANDS = list(get_command(app).commands)

_OPENING = """\
# Commands

<!-- `make docs` writes this page from the commands' help. -->

Results go to stdout, and all else to stderr. The exit code is 0 for success, 1 if a run did not complete or a command
failed, 2 if it was refused before anything started, and 130 after Ctrl-C.
"""


def reference():
    sections = [f"## {name}\n\n{_help(name)}" for name in COMMANDS]
    return "\n".join([_OPENING, _help(), *sections])


def _help(*command):
    shown = CliRunner().invoke(app, [*command, "--help"], prog_name="chainwright", terminal_width=110)
    assert shown.exit_code == 0, shown.output
    return f"```text\n{shown.stdout.rstrip()}\n```\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
