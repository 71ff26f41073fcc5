"""Recognises images and PDFs by their content. Tool processes import this, so it needs only the standard library."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Literal

PDF = "application/pdf"
TEXT = "text/plain"
FIGURE_NOTE = "[This page also has a picture, which you have not been given.]"
"""Ends the text of such a page of a PDF, so that a model does not answer as if it had seen the whole page."""

Media = Literal["images", "pdf"]
"""The kinds of file that only some models read."""

_SIGNATURES = {
    # Readers accept a byte order mark or blank lines before the header.
    PDF: re.compile(rb"(?:\xef\xbb\xbf)?\s{0,1000}%PDF-\d"),
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
}
# TIFF, BMP, HEIC and AVIF, which most models do not take.
_OTHER_IMAGE = re.compile(rb"II\*\0|MM\0\*|BM.{4}\0{4}|.{4}ftyp(?:hei[cx]|mif1|avif)", re.DOTALL)


@dataclass(frozen=True)
class ReturnedFile:
    """An image or a PDF that a tool has returned, and that is not stored yet."""

    content: bytes
    name: str = ""
    reference: dict[str, Any] = field(default_factory=dict)
    """The object that takes the file's place in the result. The engine fills it in when it stores the file."""
    placeholder: str = field(default_factory=lambda: os.urandom(16).hex())
    """What takes its place in a result that is text. The engine replaces it with the file's id."""


def media_type_of(content: bytes) -> str | None:
    """Return the media type of a PDF, or of an image in a format that models take."""
    return next((media_type for media_type, start in _SIGNATURES.items() if start.match(content)), None)


def is_image_or_pdf(content: bytes) -> bool:
    """Return whether the content would mean nothing to a model as Base64, even if it cannot be attached either."""
    return bool(media_type_of(content) or _OTHER_IMAGE.match(content))
