"""The provider `documents`: finds text files and reads them in parts. Add a reader for PDF or Word here."""

from pathlib import Path
from typing import Any

from chainwright.starter import ToolManager

_SUFFIXES = (".md", ".rst", ".txt")
_PART_CHARS = 12_000


def find_parts(folder: str) -> list[dict[str, Any]]:
    """List the parts of the text files in a folder and below it, leaving out hidden ones."""
    root = Path(folder.strip())
    if not root.is_dir():
        raise ValueError(f"there is no folder {root.absolute()}")
    return [
        {"file": str(file), "part": number}
        for file in sorted(root.rglob("*"))
        if file.suffix.lower() in _SUFFIXES and file.is_file()
        if not any(name.startswith(".") for name in file.relative_to(root).parts)
        for number in range(1, len(_parts(file)) + 1)
    ]


def read_part(file: str, part: int) -> str:
    """Read one part of a file, counting from 1."""
    return _parts(Path(file))[part - 1]


def _parts(file: Path) -> list[str]:
    """Split the text into parts, between paragraphs where that is possible."""
    text, parts = _text(file.read_bytes()).replace("\r\n", "\n").replace("\r", "\n").strip(), []
    while len(text) > _PART_CHARS:
        cut = text.rfind("\n\n", _PART_CHARS // 2, _PART_CHARS)
        cut = _PART_CHARS if cut < 0 else cut
        parts.append(text[:cut])
        text = text[cut:].lstrip()
    return [*parts, text] if text else parts


def _text(raw: bytes) -> str:
    try:
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")


def register(manager: ToolManager) -> None:
    # Both only read, so after a crash the engine may call them again without asking.
    manager.tool(find_parts, read_only=True)
    manager.tool(read_part, read_only=True)
