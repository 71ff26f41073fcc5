"""A client's way to Temporal: the configured cluster, or the project's embedded server, started when needed."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import quote

from temporalio.client import Client
from temporalio.service import RPCError

from ..runtime.project import Project
from ..runtime.settings import Settings
from ..runtime.store import Store
from ..runtime.telemetry import setup_telemetry
from ..runtime.temporal.client import TemporalTarget, connect, connection_error, has_search_attributes, namespace_id
from ..schemas.errors import RefusedError, UnavailableError
from .embedded import EmbeddedServer


class Connection:
    def __init__(
        self,
        project: Project,
        settings: Settings,
        announce: Callable[[str], None],
        *,
        server: TemporalTarget | None = None,
    ) -> None:
        """A given `server` is used like a cluster, so nothing is ever started."""
        cluster = server or TemporalTarget.configured()
        self.embedded = None if cluster else EmbeddedServer(project, settings, announce)
        self.target = cluster or TemporalTarget("")
        self.on_hold: str | None = None
        """Why nothing runs in the project, once the link has connected."""
        self._project, self._settings, self._announce = project, settings, announce
        self._ui_url = settings.ui_url
        self._client: Client | None = None
        self._turn = asyncio.Lock()
        self._searchable = None if cluster else True
        self._namespace_id: str | None = None

    @property
    def never_ran(self) -> bool:
        """There is no server to ask about runs, and starting one would find none."""
        return self.embedded is not None and not self._project.state.exists()

    async def client(self, *, starting: bool = False) -> Client:
        """With `starting`, the embedded worker is first replaced if tools, settings or environment have changed."""
        async with self._turn:
            if self._client is None or starting:
                await self._bring_up(fresh_worker=starting)
            if self._client is None:
                self._client = await connect(self.target, setup_telemetry())
            return self._client

    async def active_client(self) -> Client:
        """For changing something. A copied or restored project refuses that until it is adopted."""
        if self.on_hold:
            await self.revive()
        client = await self.client()
        if self.on_hold:
            raise RefusedError(self.on_hold)
        return client

    async def is_searchable(self, client: Client) -> bool:
        """Whether the namespace has our search attributes."""
        async with self._turn:
            if self._searchable is None:
                self._searchable = await has_search_attributes(client)
        return self._searchable

    async def namespace_id(self) -> str:
        if self._namespace_id is None:
            self._namespace_id = await namespace_id(await self.client())
        return self._namespace_id

    async def revive(self) -> None:
        """Restart what has died of the embedded server and worker, unless they were stopped on purpose."""
        if self.embedded is None:
            return
        await asyncio.to_thread(self.embedded.check_storage)
        if (await asyncio.to_thread(self.embedded.status)).stopped:
            raise UnavailableError("the embedded server was stopped; unfinished runs go on after `chainwright up`")
        async with self._turn:
            await self._bring_up(fresh_worker=False)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turn Temporal's errors into ours."""
        try:
            yield
        except RPCError as error:
            if self.embedded is not None:
                self.embedded.check_storage()
            raise connection_error(self.target, error) from None

    def url(self, run_id: str) -> str | None:
        if self._ui_url is None:
            return None
        # Without an execution's id, the link outlives continue-as-new.
        namespace, workflow = quote(self.target.namespace, safe=""), quote(run_id, safe="")
        return f"{self._ui_url.rstrip('/')}/namespaces/{namespace}/workflows/{workflow}"

    async def _bring_up(self, *, fresh_worker: bool) -> None:
        if self.embedded is None:
            return
        if self._client is None:
            # A worker that is already running would not tell of a lost store.
            await asyncio.to_thread(Store.of, self._project, self._settings)
        endpoint = await asyncio.to_thread(self.embedded.ensure, fresh_worker=fresh_worker)
        if endpoint.on_hold and not self.on_hold:
            self._announce(f"note: {endpoint.on_hold}")
        self._ui_url, self.on_hold = endpoint.ui_url, endpoint.on_hold
        if endpoint.address != self.target.address:
            advice = f"run `chainwright doctor`, and see {self._project.state / 'server.log'}"
            self.target, self._client = TemporalTarget(endpoint.address, advice=advice), None
