"""An HTTP response as a tool's result."""

import asyncio
import json
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from ....runtime.json_data import to_jsonable
from ....schemas.text import clip
from ..bodies import body_text
from ..errors import ToolError

_ERROR_BODY_CHARS = 2_000
_LAST_CHARACTER = re.compile(rb"[\xc2-\xf4][\x80-\xbf]{0,2}\Z")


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
        if len(body) <= most:
            return cls(response, bytes(body), cut=False)
        # With half of a character at its end, UTF-8 would be taken for another encoding.
        last = _LAST_CHARACTER.search(body, max(most - 3, 0), most)
        return cls(response, bytes(body[: last.start() if last else most]), cut=True)

    def failure(self) -> ToolError:
        response = self.response
        detail = response.headers.get("location") if response.is_redirect else body_text(self.response, self.body)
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
        text = body_text(self.response, self.body)
        if self.cut:
            return f"{text}\n[Cut at {len(self.body):,} bytes, by _max_response_bytes.]"
        with suppress(ValueError, RecursionError):
            return to_jsonable(json.loads(text, parse_constant=int))
        return text
