"""How the registry routes provider names, and explains those that it cannot."""

import pytest

from chainwright.activities.tools.errors import ToolError
from support.mcp_project import configure, entry


async def test_an_unknown_provider_gets_the_closest_name(harness):
    harness.write_tool("crm", "1")
    with pytest.raises(ToolError, match=r'^no tool provider "CRM"; did you mean "crm"\?$'):
        await harness.call("CRM.run")


@pytest.mark.parametrize("name", ["_private", "../outside", "", "nul\0"])
async def test_only_a_providers_file_can_be_called(harness, name):
    harness.write_tool("_private", "1")
    harness.write_tool("../outside", "1")
    assert "no tool provider" in (await harness.registry.list([name])).unavailable[name]


async def test_a_missing_tool_is_explained_without_a_call(harness):
    configure(harness.root, desk=entry(), left=entry() | {"env": {"REGION": "${NOT_SET_ANYWHERE}"}})
    assert await harness.registry.why_missing("desk", "write") is None
    assert 'did you mean "write"' in await harness.registry.why_missing("desk", "wrte")
    assert "set NOT_SET_ANYWHERE" in await harness.registry.why_missing("left", "write")


async def test_a_tools_file_of_the_same_name_wins_and_the_listing_says_so(harness):
    configure(harness.root, desk=entry())
    harness.write_tool("desk", "'from Python'")
    assert await harness.data("desk") == "from Python"
    assert "rename one" in (await harness.registry.list(["desk"])).unavailable["desk in mcp.json"]
