"""When a model program is given the project's `mcp.json`."""

from pathlib import Path

from ..tools.mcp.entries import FILE, Entry, read_entries


def lent_servers(root: Path) -> Path | None:
    """The whole file, once a server in it is filled in. Until then it holds only what `add mcp` wrote."""
    return root / FILE if any(isinstance(each, Entry) for each in read_entries(root).servers.values()) else None


def why_not_lent(root: Path) -> list[str]:
    findings = () if lent_servers(root) else read_entries(root).findings
    return [f"the model is given no {FILE}: {each.message}" for each in findings]
