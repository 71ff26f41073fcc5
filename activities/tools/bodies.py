"""The body of an HTTP response as text."""

from contextlib import suppress

import httpx

from ...schemas.text import NotTextError, clip, decode_text, valid_unicode


def body_text(response: httpx.Response, body: bytes) -> str:
    """In the charset that the response declares, or else read like a file. Binary content becomes a note."""
    with suppress(NotTextError):
        if "\0" not in (text := _as_declared(body, response.charset_encoding) or decode_text(body)):
            return text
    media_type = response.headers.get("content-type", "unknown type").partition(";")[0]
    return f"[content left out: {clip(media_type, 100)}, {len(body):,} bytes]"


def _as_declared(body: bytes, charset: str | None) -> str | None:
    # Python counts these two as encodings, and takes quadratic time for them.
    if charset and charset.lower() not in ("idna", "punycode"):
        with suppress(LookupError, ValueError):
            return valid_unicode(body.decode(charset, "replace")).removeprefix("\ufeff")
    return None
