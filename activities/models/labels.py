"""Reading the label of a `route` from a model's answer."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

_FENCED = re.compile(r"```(?:\w*\n)?(.*)```", re.DOTALL)
_LIST_OR_HEADING = re.compile(r"^(?:[-+>](?! *\d)|•|#+)\s+")
_MARKS = " \t\r\n*_`\"'“”‘’„‚«»‹›「」『』()[]"  # noqa: RUF001 - quotation marks
_STOPS = ".,:;!?…。、，！？।"  # noqa: RUF001 - other scripts' punctuation
_BETWEEN_WORDS = re.compile(r"(?<=[^\W_])[\s\\_-]+(?=[^\W_])")


def label_of(answer: str, labels: Sequence[str]) -> str | None:
    """Return the one label that is the whole answer, apart from case, quotes, punctuation and Markdown."""
    for spelling in (str.strip, lambda text: text.strip().casefold(), _bare):
        if said := spelling(answer):
            matches = {label for label in labels if spelling(label) == said}
            if len(matches) == 1:
                return matches.pop()
    return None


def label_in_json(answer: str, labels: Sequence[str]) -> str | None:
    """Like `label_of`, for an answer that may be an object with the label as its only value."""
    with suppress(ValueError, RecursionError, AttributeError):
        (value,) = json.loads(_unfenced(answer)).values()
        answer = value if isinstance(value, str) else json.dumps(value)
    return label_of(answer, labels)


def mentions_a_label(answer: str, labels: Sequence[str]) -> bool:
    said = _BETWEEN_WORDS.sub(" ", answer.casefold())
    return any((_bare(label) or label) in said for label in labels)


def _bare(text: str) -> str:
    # Signs that tell labels apart stay: those of `C++`, `C#`, `-1`, `<5` and `.5`.
    text = _LIST_OR_HEADING.sub("", _unfenced(text)).lstrip(_MARKS + "¡¿").rstrip(_MARKS + _STOPS)
    text = text[1:-1] if text.startswith("<") and text.endswith(">") else text
    return _BETWEEN_WORDS.sub(" ", text.casefold())


def _unfenced(text: str) -> str:
    fenced = _FENCED.fullmatch(text.strip())
    return (fenced[1] if fenced else text).strip()
