"""kerf's built-in tools and conditions.

A tool raises `ValueError` for input or params that it cannot use. Its docstring is the description that models see.
"""

import html
import json
import re
from collections.abc import Callable
from html.parser import HTMLParser
from typing import Any, NoReturn

from ....compiler.kerf_params import REGEX_FLAGS, find_param_error

Params = dict[str, Any]
KerfTool = Callable[[Any, Params], Any]
KerfCondition = Callable[[dict[str, Any]], Any]

_DEFAULT_THRESHOLD = 500
_DEFAULT_MAX_LENGTH = 1_000
_TYPE_NAMES = {
    dict: "an object",
    list: "a list",
    type(None): "null",
    bool: "true or false",
    int: "a number",
    float: "a number",
}


def normalize_text(text: str, _: Params) -> str:
    """Trim a text, and turn each run of whitespace into one space."""
    return " ".join(text.split())


def lowercase(text: str, _: Params) -> str:
    """Put a text in lower case."""
    return text.lower()


def uppercase(text: str, _: Params) -> str:
    """Put a text in upper case."""
    return text.upper()


def truncate(text: str, params: Params) -> str:
    """Keep the first max_length characters of a text."""
    return text[: params.get("max_length", _DEFAULT_MAX_LENGTH)]


def count_tokens(text: str, _: Params) -> dict[str, Any]:
    """Estimate a text's tokens from its number of words."""
    return {"token_count": len(text.split()) * 4 // 3, "text": text}


def regex_replace(text: str, params: Params) -> str:
    """Replace every match of a regular expression in a text."""
    flags = sum(flag for letter, flag in REGEX_FLAGS.items() if letter in params.get("flags", ""))
    try:
        return re.sub(params["pattern"], params.get("replacement", ""), text, flags=flags)
    except (re.error, IndexError) as error:
        raise ValueError(f"the replacement does not fit the pattern: {error}") from None


def strip_html(text: str, _: Params) -> str:
    """Give the text of some HTML, without tags, comments, scripts and styles."""
    return _TextExtractor().extract(text)


def extract_json(text: str, _: Params) -> Any:
    """Find the first JSON object or array in a text."""
    decoder = json.JSONDecoder(parse_constant=_reject_constant)
    for opening in re.finditer(r'\{\s*["}]|\[', text):
        try:
            return decoder.raw_decode(text, opening.start())[0]
        except ValueError:
            continue
        except RecursionError:
            raise ValueError("the JSON in the text is nested too deeply") from None
    raise ValueError("the text holds no JSON object or array")


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def route_by_length(text: str, params: Params) -> Any:
    """Give routes.short_text for a text shorter than the threshold, and routes.long_text otherwise."""
    route = "short_text" if len(text) < params.get("threshold", _DEFAULT_THRESHOLD) else "long_text"
    if (name := params["routes"].get(route)) is None:
        raise ValueError(f'the text has {len(text):,} characters, and the param "routes" has no "{route}"; add it')
    return name


def _with_validation(tool: KerfTool) -> KerfTool:
    """Wrap a tool so that it checks the type of its input and its params."""
    # These two only measure and slice, so they accept a list in kerf, and workflows may rely on that.
    accepted = (str, list) if tool in (truncate, route_by_length) else str

    def run(value: Any, params: Params) -> Any:
        if not isinstance(value, accepted):
            raise ValueError(f"it needs text, and got {_TYPE_NAMES.get(type(value), f'a {type(value).__name__}')}")
        if error := find_param_error(tool.__name__, params):
            raise ValueError(error[1])
        return tool(value, params)

    run.__doc__ = tool.__doc__
    return run


def always_true(_: dict[str, Any]) -> bool:
    return True


def has_long_input(context: dict[str, Any]) -> bool:
    value = context.get("last_output", "")
    return isinstance(value, str) and len(value) > context.get("long_input_threshold", _DEFAULT_THRESHOLD)


def has_html(context: dict[str, Any]) -> bool:
    value = context.get("last_output")
    # Search twice, because one pattern for the whole tag takes quadratic time on `<a<a<a…`.
    opening = re.search(r"<[A-Za-z]", value) if isinstance(value, str) else None
    return opening is not None and opening.string.find(">", opening.end()) >= 0


TOOLS: dict[str, KerfTool] = {
    tool.__name__: _with_validation(tool)
    for tool in (
        normalize_text,
        lowercase,
        uppercase,
        truncate,
        count_tokens,
        regex_replace,
        strip_html,
        extract_json,
        route_by_length,
    )
}
CONDITIONS: dict[str, KerfCondition] = {each.__name__: each for each in (always_true, has_long_input, has_html)}


_HIDDEN_TAGS = ("script", "style")
_BLOCK_TAG = re.compile(
    r"address|article|aside|blockquote|body|br|caption|d[dlt]|details|dialog|div|fieldset|figcaption|figure|footer|form"
    r"|h[1-6r]|head|header|legend|li|main|menu|nav|[ou]l|option|p|pre|section|summary|table|t[dhr]|title"
)


class _TextExtractor(HTMLParser):
    """Collects the visible text of HTML, with a line break between blocks that no whitespace separates."""

    def __init__(self) -> None:
        super().__init__()
        self._pieces: list[str] = []
        self._hidden = False
        self._between_blocks = False

    def extract(self, markup: str) -> str:
        self.feed(markup)
        # Avoid `close`, whose handling of an unfinished tail such as `a<b` differs between Python's patch releases.
        if not self.rawdata.startswith("<!--"):
            self.handle_data(html.unescape(self.rawdata))
        return "".join(self._pieces)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._handle_tag(tag, opens=True)

    def handle_endtag(self, tag: str) -> None:
        self._handle_tag(tag, opens=False)

    def handle_data(self, data: str) -> None:
        if self._hidden or not data:
            return
        if self._between_blocks and self._pieces and not (self._pieces[-1][-1].isspace() or data[0].isspace()):
            self._pieces.append("\n")
        self._between_blocks = False
        self._pieces.append(data)

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        try:
            return super().parse_marked_section(i, report)
        except AssertionError:
            # The library raises this for `<![` followed by an unknown keyword. Browsers treat that as a comment.
            return self.parse_bogus_comment(i)

    def _handle_tag(self, tag: str, *, opens: bool) -> None:
        if tag in _HIDDEN_TAGS:
            self._hidden = opens
        elif _BLOCK_TAG.fullmatch(tag):
            self._between_blocks = True
