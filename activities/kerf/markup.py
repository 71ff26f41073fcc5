"""The text of an HTML document or fragment."""

import html
import re
from html.parser import HTMLParser

_UNREAD = ("script", "style")
_BLOCK = re.compile(
    r"address|article|aside|blockquote|body|br|caption|d[dlt]|details|dialog|div|fieldset|figcaption|figure|footer|form"
    r"|h[1-6r]|head|header|legend|li|main|menu|nav|[ou]l|option|p|pre|section|summary|table|t[dhr]|title"
)


def text_of(markup: str) -> str:
    reader = _Reader()
    reader.feed(markup)
    reader.finish()
    return "".join(reader.pieces)


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._unread = False
        self._between_blocks = False

    def finish(self) -> None:
        # What `close` does with an unfinished tail, such as `a<b`, differs between Python's patch releases.
        if not self.rawdata.startswith("<!--"):
            self.handle_data(html.unescape(self.rawdata))

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._meet(tag, opens=True)

    def handle_endtag(self, tag: str) -> None:
        self._meet(tag, opens=False)

    def handle_data(self, data: str) -> None:
        if self._unread or not data:
            return
        if self._between_blocks and self.pieces and not (self.pieces[-1][-1].isspace() or data[0].isspace()):
            self.pieces.append("\n")
        self._between_blocks = False
        self.pieces.append(data)

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        try:
            return super().parse_marked_section(i, report)
        except AssertionError:
            # The library's word for `<![` before anything that it does not know. Browsers see a comment.
            return self.parse_bogus_comment(i)

    def _meet(self, tag: str, *, opens: bool) -> None:
        if tag in _UNREAD:
            self._unread = opens
        elif _BLOCK.fullmatch(tag):
            self._between_blocks = True
