"""The entry point of the child process that reads PDFs. A bad file can make the parser spin or fill the memory."""

import io
import logging
from collections.abc import Callable

from pypdf import PdfReader

from ...schemas import limits
from ...schemas.text import clip, valid_unicode


def serve() -> Callable[[tuple[bytes, bool]], list[str] | str]:
    """Return the request handler."""
    # pypdf logs every flaw that it works around.
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    return lambda request: _pages(*request)


def _pages(content: bytes, with_text: bool) -> list[str] | str:
    """Return one text for each page, which is empty unless `with_text` is set, or else why the file cannot be used."""
    try:
        reader = PdfReader(io.BytesIO(content))
        if reader.is_encrypted:
            return "is encrypted; attach a copy without a password, such as `qpdf --decrypt` writes"
        if not 1 <= len(reader.pages) <= limits.PDF_PAGES:
            return f"has {len(reader.pages):,} pages, and a PDF may have 1 to {limits.PDF_PAGES:,}"
        pages, room = [], limits.ATTACHMENT_BYTES
        for page in reader.pages:
            pages.append(valid_unicode(page.extract_text()).strip() if with_text else "")
            if (room := room - len(pages[-1])) < 0:
                return f"has more than {limits.ATTACHMENT_BYTES:,} characters of text; split it"
    except MemoryError:
        return f"takes more than {limits.PDF_MEMORY_BYTES // limits.MIB} MiB of memory to read"
    except Exception as error:  # On a damaged file, pypdf raises built-in errors as well as its own.
        return f"is a damaged PDF ({clip(str(error), 200)}); save or export it again"
    return pages
