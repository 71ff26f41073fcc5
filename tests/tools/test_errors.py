"""The message of a `ToolError`."""

from chainwright.activities.tools.errors import ToolError
from chainwright.schemas import limits


def test_a_secret_is_masked_before_the_message_is_cut(monkeypatch):
    monkeypatch.setenv("CRM_TOKEN", "abcdefghijkl")
    assert "abc" not in str(ToolError("x" * (limits.ERROR_CHARS - 6) + "abcdefghijkl" + "y" * 10))


def test_settings_that_only_resemble_secrets_are_left_alone(monkeypatch):
    monkeypatch.setenv("MAX_TOKENS", "4096")
    monkeypatch.setenv("GIT_AUTHOR_NAME", "somebody")
    assert str(ToolError("somebody sent 4096")) == "somebody sent 4096"
