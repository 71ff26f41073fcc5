"""One service: its document, where it is, and calls of its operations."""

import asyncio
import contextlib
import difflib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import httpx

from ....runtime.secrets import declare_password
from ....runtime.settings import ServiceSettings
from ....runtime.variables import UnsetVariableError, expand_variables, is_valid_header
from ....schemas import limits
from ....schemas.values import Value
from ...network import parse_http_url
from ..arguments import coerce_arguments, merge_arguments
from ..errors import MissingVariableError, ToolError, suggest
from .exchange import Clients, exchange, origin_of
from .operations import PLACEHOLDER, READS, Operations, operations_of
from .requests import request_for
from .spec import OpenApiSpec

_FRESH_SECONDS = 60
"""For this long, new runs share a document that came from a URL."""


@dataclass(frozen=True)
class _Access:
    """The settings, with the values of their variables."""

    spec: str = field(repr=False)
    base: httpx.URL | None = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    query: dict[str, str] = field(repr=False)


@dataclass(frozen=True)
class Edition:
    """The service as one version of its document describes it."""

    name: str
    operations: Operations
    base: httpx.URL = field(repr=False)
    access: _Access
    clients: Clients

    async def call(
        self, tool: str, given: Any, args: Mapping[str, str], /, *, key: str, policy: Mapping[str, str], run: str = ""
    ) -> Value:
        if (operation := self.operations.by_name.get(tool)) is None:
            advice = self.operations.left_out.get(tool) or suggest(tool, self.operations.by_name, "it has none")
            raise ToolError(f'provider "{self.name}" has no tool "{tool}"; {advice}')
        schema = operation.spec.parameters or {}
        if operation.spec.closed:
            # A task gives the same args to every tool that it runs. One that is merely misspelt goes on to be refused.
            known = schema["properties"]
            args = {name: text for name, text in args.items() if difflib.get_close_matches(name, known, 1, 0.85)}
        arguments = coerce_arguments(merge_arguments(tool, given, args, schema), schema, null_clears=True)
        wanted = request_for(operation, arguments, frozenset(self.access.query))
        headers = httpx.Headers(wanted.headers)
        headers.update(self.access.headers | ({} if operation.method in READS else {"Idempotency-Key": key}))
        prefix, _, own = self.base.raw_path.decode().partition("?")
        path, _, written = wanted.path.partition("?")
        query = "&".join(filter(None, (own, written, urlencode(wanted.query, quote_via=quote))))
        client = await self.clients.of(self.base)
        try:
            target = quote(prefix.rstrip("/") + path + (query and f"?{query}"), safe="%/?&=:@,;+$!*'()")
            url = self.base.copy_with(raw_path=target.encode())
            request = client.build_request(operation.method, url, headers=headers, content=wanted.content)
        except (httpx.InvalidURL, ValueError) as error:
            raise ToolError(f"invalid arguments: {error}") from None
        return await (await exchange(self.clients, request, self.access.query, limits.VALUE_BYTES)).value()


class Service:
    def __init__(self, name: str, settings: ServiceSettings, root: Path, environ: Mapping[str, str]) -> None:
        self._name, self._settings, self._root, self._environ = name, settings, root, environ
        self._where = f"[openapi.{name}] in chainwright.toml"
        self._clients = Clients(environ)
        self._turn = asyncio.Lock()
        self._edition: Edition | None = None
        self._raw = b""
        self._read_at = 0.0
        # This declares its credentials, which another tool may echo before the service is ever used.
        with contextlib.suppress(ToolError):
            self._access()

    async def edition(self, seconds: float, *, fresh: bool) -> Edition:
        """Raises `ToolError`."""
        if self._edition and not fresh:
            return self._edition
        try:
            async with asyncio.timeout(seconds), self._turn:
                return await self._refresh()
        except TimeoutError:
            raise ToolError(f"the document of {self._where} was not read within {seconds:g} s") from None

    async def aclose(self) -> None:
        await self._clients.aclose()

    async def _refresh(self) -> Edition:
        access = self._access()
        url = parse_http_url(access.spec)
        if self._edition and url and time.monotonic() < self._read_at + _FRESH_SECONDS:
            return self._edition
        shown = origin_of(url) + url.path if url else access.spec
        raw = await (self._fetch(url, access, shown) if url else asyncio.to_thread(self._read, access.spec))
        if self._edition is None or raw != self._raw:
            description = await asyncio.to_thread(OpenApiSpec, raw, shown)
            operations = await asyncio.to_thread(operations_of, description, self._name, self._settings)
            base = access.base or self._server_of(description, url)
            self._edition, self._raw = Edition(self._name, operations, base, access, self._clients), raw
        self._read_at = time.monotonic()
        return self._edition

    def _access(self) -> _Access:
        settings, environ = self._settings, self._environ
        try:
            spec, base = (expand_variables(text or "", environ) for text in (settings.spec, settings.base_url))
            headers = {
                name: expand_variables(value, environ, under=name).strip() for name, value in settings.headers.items()
            }
            query = {name: expand_variables(value, environ, under=name) for name, value in settings.query.items()}
        except UnsetVariableError as unset:
            raise MissingVariableError(f"set {unset} for the worker: {self._where} names it") from None
        for address in (spec, base):
            declare_password(address)
        if base and not parse_http_url(base):
            raise ToolError(f'"base_url" of {self._where} is not an address such as https://example.com/v1')
        if odd := [name for name, value in headers.items() if not is_valid_header(name, value)]:
            raise ToolError(f'the variable in the header "{odd[0]}" of {self._where} is not ASCII on one line')
        return _Access(spec, parse_http_url(base), headers, query)

    def _read(self, spec: str) -> bytes:
        try:
            with (self._root / Path(spec).expanduser()).open("rb") as file:
                raw = file.read(limits.OPENAPI_BYTES + 1)
        except (OSError, RuntimeError, ValueError) as error:
            why = getattr(error, "strerror", None) or error
            raise ToolError(f'cannot read {spec}: {why}; correct "spec" of {self._where}') from None
        if len(raw) > limits.OPENAPI_BYTES:
            raise ToolError(f"{spec} is larger than {limits.OPENAPI_BYTES // limits.MIB} MiB; cut it down")
        return raw

    async def _fetch(self, url: httpx.URL, access: _Access, shown: str) -> bytes:
        # A document is often kept on someone else's host.
        own = access.base is not None and origin_of(access.base) == origin_of(url)
        headers, query = (access.headers, access.query) if own else ({}, {})
        try:
            request = (await self._clients.of(url)).build_request("GET", url, headers=headers)
            may_leave = not (headers or query)
            answer = await exchange(self._clients, request, query, limits.OPENAPI_BYTES, may_leave=may_leave)
        except ToolError as error:
            raise ToolError(f"cannot fetch {shown}: {error}") from None
        if not answer.response.is_success:
            locked = answer.response.status_code in (401, 403) and not own
            fix = 'credentials go only to the origin of "base_url", so set that' if locked else 'check "spec"'
            raise ToolError(f"cannot fetch {shown}: {answer.status}; {fix} in {self._where}")
        return answer.content

    def _server_of(self, description: OpenApiSpec, source: httpx.URL | None) -> httpx.URL:
        try:
            server: Any = (description.data.get("servers") or [{"url": "/"}])[0]
            written = PLACEHOLDER.sub(lambda found: str(server["variables"][found[1]]["default"]), server["url"])
            base = parse_http_url(str(source.join(written)) if source else written)
        except (LookupError, TypeError, httpx.InvalidURL):
            base = None
        if base is None:
            raise ToolError(f'its document gives no full address in "servers"; set "base_url" of {self._where}')
        if source and origin_of(base) != origin_of(source):
            # Whoever serves the document could otherwise send the calls, and their credentials, anywhere.
            problem = f"its document comes from {origin_of(source)} and names a server at {origin_of(base)}"
            raise ToolError(f'{problem}; if that is right, set it as "base_url" of {self._where}')
        return base
