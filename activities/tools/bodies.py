"""Decodes the body of an HTTP response, for the web and OpenAPI tools."""

from contextlib import suppress

import httpx

from ...schemas.text import NotTextError, clip, decode_text, valid_unicode


def body_text(response: httpx.Response, body: bytes) -> str:
    """Decode the body with its declared charset, or else as a file would be. Binary content becomes a short note."""
    with suppress(NotTextError):
        if "\0" not in (text := _decode_with(body, response.charset_encoding) or decode_text(body)):
            return text
    media_type = response.headers.get("content-type", "unknown type").partition(";")[0]
    return f"[content left out: {clip(media_type, 100)}, {len(body):,} bytes]"


def _decode_with(body: bytes, charset: str | None) -> str | None:
    # Python accepts these two as encodings, but takes quadratic time to decode them.
    if charset and charset.lower() not in ("idna", "punycode"):
        with suppress(LookupError, ValueError):
            return valid_unicode(body.decode(charset, "replace")).removeprefix("\ufeff")
    return None
