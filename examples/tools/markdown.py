"""The provider `markdown`: finds pages and checks their links to files and headings. It never uses the network."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt  # Installed with Chainwright, through rich.
from markdown_it.token import Token

from chainwright.starter import ToolManager

_PARSER = MarkdownIt("commonmark").enable("table")


def find_pages(folder: str) -> dict[str, list[str]]:
    """List the Markdown files in a folder and below it, leaving out hidden ones."""
    root = Path(folder.strip())
    if not root.is_dir():
        raise ValueError(f"there is no folder {root.absolute()}")
    pages = (page for page in sorted(root.rglob("*.md")) if page.is_file())
    return {"pages": [str(page) for page in pages if not any(p.startswith(".") for p in page.relative_to(root).parts)]}


def check_page(page: Path) -> dict[str, object]:
    """Count a page's local links, and list those that lead nowhere."""
    links = [link for link in _links(page) if not re.match(r"[A-Za-z][A-Za-z0-9+.-]*:|/", link)]
    broken = [{"page": page, "link": unquote(link), "why": why} for link in links if (why := _why_broken(page, link))]
    return {"page": page, "links": len(links), "broken": broken}


def _why_broken(page: Path, link: str) -> str | None:
    parts = urlsplit(link)
    target = page.parent / unquote(parts.path) if parts.path else page
    if not target.exists():
        return "no such file"
    if parts.fragment and target.suffix == ".md" and unquote(parts.fragment).lower() not in _anchors(target):
        return "no such heading"
    return None


def _links(page: Path) -> Iterator[str]:
    for block in _parse(page):
        for token in block.children or ():
            if link := token.attrGet("href") or token.attrGet("src"):
                yield str(link)


def _anchors(page: Path) -> Iterator[str]:
    """Return each heading's anchor, as GitHub makes it."""
    tokens, seen = _parse(page), Counter[str]()
    for position, token in enumerate(tokens):
        if token.type == "heading_open":
            words = tokens[position + 1].children or ()
            title = "".join(word.content for word in words if word.type in ("text", "code_inline"))
            anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def _parse(page: Path) -> list[Token]:
    return _parse_bytes(page.read_bytes())


@lru_cache(maxsize=64)  # Many links lead to the same page.
def _parse_bytes(raw: bytes) -> list[Token]:
    return _PARSER.parse(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace"))


def register(manager: ToolManager) -> None:
    # Both only read, so after a crash the engine may call them again without asking.
    manager.tool(find_pages, read_only=True)
    manager.tool(check_page, read_only=True)
