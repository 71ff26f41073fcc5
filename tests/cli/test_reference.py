"""The reference pages say what the code does."""

import re

from chainwright.runtime.settings import BackendSettings, Settings
from support.command_reference import PAGE, reference


def test_the_page_of_commands_is_current():
    assert PAGE.read_text("utf-8") == reference(), "run `make docs`"


def test_the_page_of_settings_lists_each_with_its_default():
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", PAGE.with_name("settings.md").read_text("utf-8"), re.MULTILINE))
    fields = Settings.model_fields | BackendSettings.model_fields

    assert set(rows) == set(fields)
    defaults = {name: field.default for name, field in fields.items() if isinstance(field.default, str | int | float)}
    assert {name: rows[name] for name in defaults} == {name: f"`{value}`".lower() for name, value in defaults.items()}
