"""An HTTP response as a tool's result."""

import asyncio
import json
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from ....runtime.plain_json import plain, plain_text
from ....schemas.text import NotTextError, clip, decode_text
from ..errors import ToolError

_ERROR_BODY_CHARS = 2_000


@dataclass(frozen=True)
class Reply:
    response: httpx.Response
    body: bytes
    cut: bool

    @classmethod
    async def read(cls, response: httpx.Response, most: int) -> "Reply":
        """httpx would unpack each piece whole, and a small piece can hold gigabytes."""
        packing = response.headers.get("content-encoding", "identity").strip().lower()
        unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32) if packing in ("gzip", "x-gzip", "deflate") else None
        body = bytearray()
        async for piece in response.aiter_raw():
            try:
                body += unpacker.decompress(piece, most + 1 - len(body)) if unpacker else piece
            except zlib.error:
                raise httpx.DecodingError(f"the response is not the {packing} data that it claims to be") from None
            if len(body) > most or (unpacker and unpacker.eof):
                break
        else:
            if unpacker and response.num_bytes_downloaded:
                raise httpx.DecodingError(f"the response ends in the middle of its {packing} data")
        return cls(response, bytes(body[:most]), len(body) > most)

    def failure(self) -> ToolError:
        response = self.response
        detail = response.headers.get("location") if response.is_redirect else self._text()
        status = f"HTTP {response.status_code} {response.reason_phrase}".strip()
        return ToolError(f"{status}: {clip(detail, _ERROR_BODY_CHARS)}" if detail else status)

    async def result(self, method: str) -> Any:
        response = self.response
        if not response.is_success:
            raise self.failure()
        if method == "HEAD" or response.status_code == httpx.codes.NO_CONTENT:
            return {"status": response.status_code, "headers": {k.title(): v for k, v in response.headers.items()}}
        return await asyncio.to_thread(self._content)

    def _content(self) -> Any:
        text = self._text()
        if self.cut:
            return f"{text}\n[Cut at {len(self.body):,} bytes, by _max_response_bytes.]"
        with suppress(ValueError, RecursionError):
            return plain(json.loads(text, parse_constant=int))
        return text

    def _text(self) -> str:
        text = None
        if (charset := self.response.charset_encoding) and charset.lower() not in ("idna", "punycode"):
            with suppress(LookupError, ValueError):
                text = plain_text(self.body.decode(charset, "replace")).removeprefix("\ufeff")
        if text is None:
            try:
                text = decode_text(self.body)
            except NotTextError:
                text = self.body.decode(errors="replace")
        kind = self.response.headers.get("content-type", "no stated type")
        return f"[{len(self.body):,} bytes of binary data, of {clip(kind, 100)}.]" if "\0" in text else text
