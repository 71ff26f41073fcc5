"""The provider `words`: a tools file's name is its provider's name."""

import re
from collections import Counter
from typing import TypedDict

from chainwright.starter import ToolManager


class Counts(TypedDict):
    """With a result of this type, `chainwright validate` finds a misspelt field in a chain."""

    words: int
    frequent: list[str]


def count(text: str, top: int = 3) -> Counts:
    """Count the words in a text, and find the most frequent."""
    words = re.findall(r"\w+(?:'\w+)*", text.lower())
    return {"words": len(words), "frequent": [word for word, _ in Counter(words).most_common(top)]}


def register(manager: ToolManager) -> None:
    # read_only: after a crash the engine may call it again without asking anyone, and an evaluation may call it.
    manager.tool(count, read_only=True)
