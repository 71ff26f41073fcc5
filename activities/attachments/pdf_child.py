"""The entry point of the child process that reads PDFs. A bad file can make the parser spin or fill the memory."""

import io
import logging
from collections.abc import Callable, Iterator
from typing import Any

from pypdf import PageObject, PdfReader
from pypdf.generic import DictionaryObject

from ...schemas import limits
from ...schemas.files import FIGURE_NOTE
from ...schemas.text import clip, valid_unicode

# A scanner's name or a page number is often the only text on a scanned page.
_STAMP_CHARS = 100
# A blank page may have a border. Letters that were turned into outlines have many more segments.
_BORDER_SEGMENTS = 50
# Smaller images are logos. One that fills the page is its background, or the scan that its text was recognised from.
_FIGURE_SHARES = 0.05, 0.9


def serve() -> Callable[[tuple[bytes, bool]], list[str | None] | str]:
    """Return the request handler."""
    # pypdf logs every flaw that it works around.
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    return lambda request: _pages(*request)


def _pages(content: bytes, with_text: bool) -> list[str | None] | str:
    """Return each page's `_text_of`, or "" unless `with_text` is set. For an unusable file, return the reason."""
    try:
        reader = PdfReader(io.BytesIO(content))
        if reader.is_encrypted:
            return "is encrypted; attach a copy without a password, such as `qpdf --decrypt` writes"
        if not 1 <= len(reader.pages) <= limits.PDF_PAGES:
            return f"has {len(reader.pages):,} pages, and a PDF may have 1 to {limits.PDF_PAGES:,}"
        pages, room = [], limits.ATTACHMENT_BYTES
        for page in reader.pages:
            pages.append(_text_of(page) if with_text else "")
            if (room := room - len(pages[-1] or "")) < 0:
                return f"has more than {limits.ATTACHMENT_BYTES:,} characters of text; split it"
    except MemoryError:
        return f"takes more than {limits.PDF_MEMORY_BYTES // limits.MIB} MiB of memory to read"
    except Exception as error:  # On a damaged file, pypdf raises built-in errors as well as its own.
        return f"is a damaged PDF ({clip(str(error), 200)}); save or export it again"
    return pages


def _text_of(page: PageObject) -> str | None:
    """Return a page's text, or `None` if what it shows is a picture, such as a scan."""
    image_area, segments = 0.0, 0

    def measure(operator: bytes, _operands: Any, matrix: list[float], _text_matrix: Any) -> None:
        nonlocal image_area, segments
        segments += operator in (b"l", b"c", b"v", b"y", b"re")
        # An image is a unit square that the matrix enlarges. `Do` also draws groups, which are seldom enlarged.
        if operator in (b"Do", b"INLINE IMAGE") and (area := abs(matrix[0] * matrix[3] - matrix[1] * matrix[2])) > 2:
            image_area += area

    text = page.extract_text(visitor_operand_before=measure).strip()
    share = image_area and image_area / max(abs(page.mediabox.width * page.mediabox.height), 1)
    if (share > 0.5 and len(text) < _STAMP_CHARS) or (not text and (share or segments > _BORDER_SEGMENTS)):
        return None
    note = [FIGURE_NOTE] if _FIGURE_SHARES[0] <= share < _FIGURE_SHARES[1] else []
    return valid_unicode("\n".join([text, *dict.fromkeys(_filled_in(page)), *note])).strip()


def _filled_in(page: PageObject) -> Iterator[str]:
    """Yield the values of a form's fields and the text that was typed onto the page. Neither is in its content."""
    annotations = page.annotations if isinstance(page.annotations, list) else ()
    for annotation in (each.get_object() for each in annotations):
        if not isinstance(annotation, DictionaryObject):
            continue
        if (kind := annotation.get("/Subtype")) == "/FreeText":
            yield str(annotation.get_inherited("/Contents", ""))
        elif kind == "/Widget" and isinstance(value := annotation.get_inherited("/V"), str | list) and value:
            yield f"{annotation.get_inherited('/TU') or annotation.get_inherited('/T')}: {value}"
