"""References within one JSON document."""

from typing import Any


def pointed_at(document: Any, reference: Any) -> Any:
    """The part that a `$ref` such as `#/$defs/item` names, or None if it names no part of this document.

    Percent-escapes must have been decoded.
    """
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node = document
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(key)] if isinstance(node, list) else node[key]
        except (LookupError, TypeError, ValueError):
            return None
    return node
