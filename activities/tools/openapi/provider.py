"""The provider for `[openapi.NAME]` in the settings: loads each service's document and calls its operations."""

import asyncio
import contextlib
import difflib
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import httpx

from ....runtime.project import SETTINGS_FILE
from ....runtime.secrets import declare_password
from ....runtime.settings import ServiceSettings
from ....runtime.variables import UnsetVariableError, expand_variables, is_valid_header
from ....schemas import limits
from ....schemas.values import Value
from ...network import parse_http_url
from ..arguments import coerce_arguments, merge_arguments
from ..errors import MissingVariableError, ToolError, suggest
from ..provider import ProjectToolProvider, ProviderContext, ToolListing, ToolSession
from .http import OriginClients, origin_of, send_request
from .operations import PLACEHOLDER, READ_METHODS, Operation, OperationSet, read_operations
from .requests import encode_request
from .spec import OpenApiSpec

_MAX_SKIPPED_SHOWN = 10
_CACHE_SECONDS = 60
"""How long a document fetched from a URL is reused for new runs."""


class OpenApiServices(ProjectToolProvider):
    """Serves each configured service as a provider, with one tool for each operation."""

    defined_in = SETTINGS_FILE

    def __init__(self, context: ProviderContext) -> None:
        super().__init__(context)
        tables = context.settings.openapi if context.settings else {}
        self._services = {name: _Service(name, table, context) for name, table in tables.items()}

    def names(self) -> list[str]:
        return sorted(self._services)

    async def list_tools(self, provider: str) -> ToolListing:
        try:
            operations = (await self._services[provider].session(reload=True)).operations
        except ToolError as error:
            return ToolListing(unavailable={provider: str(error)})
        skipped = [(f"{provider}.{tool}", reason) for tool, reason in operations.skipped.items()]
        if (more := len(skipped) - _MAX_SKIPPED_SHOWN) > 0:
            summary = f'{more} more cannot be used; choose some with "operations"'
            skipped[_MAX_SKIPPED_SHOWN:] = [(f"{provider}.…", summary)]
        return ToolListing(tuple(each.spec for each in operations.by_name.values()), dict(skipped))

    @contextlib.asynccontextmanager
    async def reserve(self, provider: str) -> AsyncIterator[ToolSession]:
        yield await self._services[provider].session(reload=False)

    async def aclose(self) -> None:
        await asyncio.gather(*(service.aclose() for service in self._services.values()))


@dataclass(frozen=True)
class _ResolvedSettings:
    """A service's settings with their variables expanded. They may hold credentials, so none appears in `repr`."""

    spec: str = field(repr=False)
    base: httpx.URL | None = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    query: dict[str, str] = field(repr=False)


@dataclass(frozen=True)
class _OpenApiSession:
    """Calls a service as one version of its document describes it."""

    name: str
    operations: OperationSet
    base: httpx.URL = field(repr=False)
    settings: _ResolvedSettings
    clients: OriginClients

    async def call(self, tool: str, value: Any, args: Mapping[str, str], /, *, key: str, **_: Any) -> Value:
        if (operation := self.operations.by_name.get(tool)) is None:
            hint = self.operations.skipped.get(tool) or suggest(tool, self.operations.by_name, "it has none")
            raise ToolError(f'provider "{self.name}" has no tool "{tool}"; {hint}')
        schema = operation.spec.parameters or {}
        if operation.spec.closed:
            # A task passes the same `args` to every tool, so drop those meant for others. Keep likely typos, to report.
            known = schema["properties"]
            args = {name: text for name, text in args.items() if difflib.get_close_matches(name, known, 1, 0.85)}
        arguments = coerce_arguments(merge_arguments(tool, value, args, schema), schema, null_clears=True)
        request = await self._build_request(operation, arguments, key)
        response = await send_request(self.clients, request, self.settings.query, limits.VALUE_BYTES)
        return await response.value()

    async def _build_request(self, operation: Operation, arguments: dict[str, Any], key: str) -> httpx.Request:
        encoded = encode_request(operation, arguments, frozenset(self.settings.query))
        headers = httpx.Headers(encoded.headers)
        headers.update(self.settings.headers | ({} if operation.method in READ_METHODS else {"Idempotency-Key": key}))
        base_path, _, base_query = self.base.raw_path.decode().partition("?")
        path, _, path_query = encoded.path.partition("?")
        query = "&".join(filter(None, (base_query, path_query, urlencode(encoded.query, quote_via=quote))))
        client = await self.clients.get(self.base)
        try:
            target = quote(base_path.rstrip("/") + path + (query and f"?{query}"), safe="%/?&=:@,;+$!*'()")
            url = self.base.copy_with(raw_path=target.encode())
            return client.build_request(operation.method, url, headers=headers, content=encoded.content)
        except (httpx.InvalidURL, ValueError) as error:
            raise ToolError(f"invalid arguments: {error}") from None


class _Service:
    """One `[openapi.NAME]` table of the settings."""

    def __init__(self, name: str, settings: ServiceSettings, context: ProviderContext) -> None:
        self._name, self._settings, self._context = name, settings, context
        self._table = f"[openapi.{name}] in {SETTINGS_FILE}"
        self._clients = OriginClients(context.environ)
        self._lock = asyncio.Lock()
        self._session: _OpenApiSession | None = None
        self._raw = b""
        self._loaded_at = 0.0
        # Resolving declares the credentials for masking. Another tool may echo them before this service is used.
        with contextlib.suppress(ToolError):
            self._resolve_settings()

    async def session(self, *, reload: bool) -> _OpenApiSession:
        """Return a session, first loading the document if needed or if `reload` is set. Raises `ToolError`."""
        if self._session and not reload:
            return self._session
        seconds = self._context.load_seconds
        try:
            async with asyncio.timeout(seconds), self._lock:
                return await self._refresh()
        except TimeoutError:
            raise ToolError(f"the document of {self._table} was not read within {seconds:g} s") from None

    async def aclose(self) -> None:
        await self._clients.aclose()

    async def _refresh(self) -> _OpenApiSession:
        settings = self._resolve_settings()
        url = parse_http_url(settings.spec)
        if self._session and url and time.monotonic() < self._loaded_at + _CACHE_SECONDS:
            return self._session
        shown = origin_of(url) + url.path if url else settings.spec
        raw = await (self._fetch(url, settings, shown) if url else asyncio.to_thread(self._read_file, settings.spec))
        if self._session is None or raw != self._raw:
            document = await asyncio.to_thread(OpenApiSpec, raw, shown)
            operations = await asyncio.to_thread(read_operations, document, self._name, self._settings)
            base = settings.base or self._base_url_from(document, url)
            self._session, self._raw = _OpenApiSession(self._name, operations, base, settings, self._clients), raw
        self._loaded_at = time.monotonic()
        return self._session

    def _resolve_settings(self) -> _ResolvedSettings:
        settings, environ = self._settings, self._context.environ
        try:
            spec, base = (expand_variables(text or "", environ) for text in (settings.spec, settings.base_url))
            headers = {
                name: expand_variables(value, environ, under=name).strip() for name, value in settings.headers.items()
            }
            query = {name: expand_variables(value, environ, under=name) for name, value in settings.query.items()}
        except UnsetVariableError as unset:
            raise MissingVariableError(f"set {unset} for the worker: {self._table} names it") from None
        for address in (spec, base):
            declare_password(address)
        if base and not parse_http_url(base):
            raise ToolError(f'"base_url" of {self._table} is not an address such as https://example.com/v1')
        if invalid := [name for name, value in headers.items() if not is_valid_header(name, value)]:
            raise ToolError(f'the variable in the header "{invalid[0]}" of {self._table} is not ASCII on one line')
        return _ResolvedSettings(spec, parse_http_url(base), headers, query)

    def _read_file(self, spec: str) -> bytes:
        try:
            with (self._context.project.root / Path(spec).expanduser()).open("rb") as file:
                raw = file.read(limits.OPENAPI_BYTES + 1)
        except (OSError, RuntimeError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ToolError(f'cannot read {spec}: {reason}; correct "spec" of {self._table}') from None
        if len(raw) > limits.OPENAPI_BYTES:
            raise ToolError(f"{spec} is larger than {limits.OPENAPI_BYTES // limits.MIB} MiB; cut it down")
        return raw

    async def _fetch(self, url: httpx.URL, settings: _ResolvedSettings, shown: str) -> bytes:
        # Documents are often hosted elsewhere, so send credentials only to the service's own origin.
        same_origin = settings.base is not None and origin_of(settings.base) == origin_of(url)
        headers, query = (settings.headers, settings.query) if same_origin else ({}, {})
        try:
            request = (await self._clients.get(url)).build_request("GET", url, headers=headers)
            cross_origin = not (headers or query)
            answer = await send_request(self._clients, request, query, limits.OPENAPI_BYTES, cross_origin=cross_origin)
        except ToolError as error:
            raise ToolError(f"cannot fetch {shown}: {error}") from None
        if not answer.response.is_success:
            needs_auth = answer.response.status_code in (401, 403) and not same_origin
            fix = 'credentials go only to the origin of "base_url", so set that' if needs_auth else 'check "spec"'
            raise ToolError(f"cannot fetch {shown}: {answer.status}; {fix} in {self._table}")
        return answer.content

    def _base_url_from(self, document: OpenApiSpec, source: httpx.URL | None) -> httpx.URL:
        """Return the URL of the document's first server. `source` is where the document was fetched from."""
        try:
            server: Any = (document.data.get("servers") or [{"url": "/"}])[0]
            address = PLACEHOLDER.sub(lambda found: str(server["variables"][found[1]]["default"]), server["url"])
            base = parse_http_url(str(source.join(address)) if source else address)
        except (LookupError, TypeError, httpx.InvalidURL):
            base = None
        if base is None:
            raise ToolError(f'its document gives no full address in "servers"; set "base_url" of {self._table}')
        if source and origin_of(base) != origin_of(source):
            # Whoever serves the document could otherwise send the calls, and their credentials, anywhere.
            problem = f"its document comes from {origin_of(source)} and names a server at {origin_of(base)}"
            raise ToolError(f'{problem}; if that is right, set it as "base_url" of {self._table}')
        return base
