"""An MCP server for the Markdown files in notes/. Any other server can take its place in mcp.json."""

import re
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

NOTES = Path(__file__).parents[1] / "notes"
# Chainwright asks a person before it calls a tool that lacks this hint.
READ_ONLY = ToolAnnotations(read_only_hint=True)

server = MCPServer("notes", log_level="WARNING")


@server.tool(annotations=READ_ONLY, structured_output=False)
def search(words: str) -> str:
    """Find the lines of the notes that have most of these words."""
    wanted = set(re.findall(r"\w{3,}", words.lower()))
    lines = [(note.stem, line) for note in sorted(NOTES.glob("*.md")) for line in _text(note).splitlines()]
    scored = [(sum(word in line.lower() for word in wanted), f"{name}: {line}") for name, line in lines]
    found = [line for score, line in sorted(scored, key=lambda each: -each[0]) if score]
    return "\n".join(found[:20]) or "No note has these words."


@server.tool(annotations=READ_ONLY, structured_output=False)
def read(name: str) -> str:
    """Read a whole note, by the name that `search` gave."""
    if not (note := _note(name)).is_file():
        raise ToolError(f"there is no note {name}")
    return _text(note)


@server.tool(structured_output=False)
def add(name: str, text: str) -> str:
    """Write a new note."""
    if (note := _note(name)).exists():
        raise ToolError(f"there is a note {name} already")
    note.write_text(text, "utf-8")
    return f"Added the note {name}."


def _note(name: str) -> Path:
    if not re.fullmatch(r"[\w-]{1,80}", name):
        raise ToolError("a note's name has only letters, digits and dashes")
    return NOTES / f"{name}.md"


def _text(note: Path) -> str:
    return note.read_text("utf-8-sig", "replace")


if __name__ == "__main__":
    server.run()
