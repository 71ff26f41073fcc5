"""The two things that every client operation needs: a connection to Temporal, and the project's value store.

Both open on first use, so that a command which finds nothing to do starts no server and creates no file.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from urllib.parse import quote

from temporalio.client import Client
from temporalio.service import RPCError

from ..runtime.project import Project
from ..runtime.settings import Settings
from ..runtime.store import Store, needs_migration, require_store
from ..runtime.store.values import Values
from ..runtime.telemetry import setup_telemetry
from ..runtime.temporal.client import TemporalTarget, connect, connection_error, has_search_attributes, namespace_id
from ..schemas.errors import RefusedError, UnavailableError
from ..schemas.summary import LABELS_ATTRIBUTE
from .embedded import EmbeddedServer
from .embedded.ports import load_ports

_log = logging.getLogger("chainwright")


def open_store(project: Project, settings: Settings) -> Store:
    """Open the project's store. If that migrates it, an embedded worker that is running is replaced as well."""
    if needs_migration(project, settings) and (embedded := Connection(project, settings).embedded):
        embedded.replace_outdated_worker()
    return Store.of(project, settings)


class LazyStore:
    """The project's value store, opened on first use."""

    def __init__(self, project: Project, settings: Settings) -> None:
        self._project, self._settings = project, settings

    @cached_property
    def values(self) -> Values:
        return Values(open_store(self._project, self._settings))


class Connection:
    """A connection to the configured cluster, or to the project's embedded server, which it starts when needed.

    Give `target` or an open `client` to use that server instead; nothing is started then. `check_worker_once` is for
    callers that start many runs: checking whether the embedded worker is up to date takes longer than starting a run,
    so it is done only on first use.
    """

    def __init__(
        self,
        project: Project,
        settings: Settings,
        *,
        target: TemporalTarget | None = None,
        client: Client | None = None,
        check_worker_once: bool = False,
    ) -> None:
        cluster = (
            TemporalTarget(client.service_client.config.target_host, client.namespace)
            if client
            else target or TemporalTarget.configured()
        )
        self.embedded = None if cluster else EmbeddedServer(project, settings, _log.info)
        self.target = cluster or TemporalTarget("")
        self.on_hold: str | None = None
        """Why the project's runs are paused, if it is a copy that has not been adopted. Set on connecting."""
        self._project, self._settings = project, settings
        self._client = client
        self._ui_url = None if client else settings.ui_url
        self._check_worker_once = check_worker_once
        self._used = False
        self._lock = asyncio.Lock()
        self._searchable = True if self.embedded else None
        self._indexes_labels = self.embedded is not None
        self._namespace_id: str | None = None

    @property
    def never_ran(self) -> bool:
        """Whether the project has never started its embedded server, and so has no runs."""
        return self.embedded is not None and not self._project.state.exists()

    @property
    def serve_url(self) -> str | None:
        """The address of the HTTP API and its inbox, if it is known. This starts nothing."""
        if self._settings.serve_url:
            return self._settings.serve_url.rstrip("/")
        ports = self.embedded and load_ports(self._project)
        return ports.pages_url if ports else None

    async def client(self, *, refresh_worker: bool = False) -> Client:
        """Return Temporal's client.

        With `refresh_worker`, first replace the embedded worker if the tools, settings or environment have changed.
        """
        if self._check_worker_once:
            refresh_worker, self._used = not self._used, True
        async with self._lock:
            if self._client is None or refresh_worker:
                await self._ensure_embedded(refresh_worker=refresh_worker)
            if self._client is None:
                self._client = await connect(self.target, setup_telemetry(), self._project)
            return self._client

    async def writable_client(self) -> Client:
        """Return the client for making a change, which a copied or restored project refuses until it is adopted."""
        if self.on_hold:
            await self.restart_embedded()
        client = await self.client()
        if self.on_hold:
            raise RefusedError(self.on_hold)
        return client

    async def is_searchable(self, client: Client) -> bool:
        """Return whether the namespace has Chainwright's search attributes."""
        async with self._lock:
            if self._searchable is None:
                self._searchable = await has_search_attributes(client)
        return self._searchable

    async def indexes_labels(self) -> bool:
        """Return whether the namespace has the search attribute for labels. A `False` is not remembered."""
        if not self._indexes_labels:
            self._indexes_labels = await has_search_attributes(await self.client(), [LABELS_ATTRIBUTE])
        return self._indexes_labels

    async def namespace_id(self) -> str:
        if self._namespace_id is None:
            self._namespace_id = await namespace_id(await self.client())
        return self._namespace_id

    async def restart_embedded(self) -> None:
        """Restart the embedded server or worker if it has died, unless the user stopped it."""
        if self.embedded is None:
            return
        await asyncio.to_thread(self.embedded.check_storage)
        if (await asyncio.to_thread(self.embedded.status)).stopped:
            raise UnavailableError("the embedded server was stopped; unfinished runs resume after `chainwright up`")
        async with self._lock:
            await self._ensure_embedded(refresh_worker=False)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise `UnavailableError`, with advice, in place of Temporal's `RPCError`."""
        try:
            yield
        except RPCError as error:
            if self.embedded is not None:
                self.embedded.check_storage()
            raise connection_error(self.target, error) from None

    def url(self, run_id: str) -> str | None:
        """Return the run's page in Temporal's web UI, if the UI's address is known."""
        if self._ui_url is None:
            return None
        # The URL names no execution, so that it stays valid after continue-as-new.
        namespace, workflow = quote(self.target.namespace, safe=""), quote(run_id, safe="")
        return f"{self._ui_url.rstrip('/')}/namespaces/{namespace}/workflows/{workflow}"

    async def _ensure_embedded(self, *, refresh_worker: bool) -> None:
        if self.embedded is None:
            return
        if self._client is None:
            # This raises if the store is lost, which a worker that is already running would not report.
            await asyncio.to_thread(require_store, self._project, self._settings)
        endpoint = await asyncio.to_thread(self.embedded.ensure, fresh_worker=refresh_worker)
        if endpoint.on_hold and not self.on_hold:
            _log.info("note: %s", endpoint.on_hold)
        self._ui_url, self.on_hold = endpoint.ui_url, endpoint.on_hold
        if endpoint.address != self.target.address:
            advice = f"run `chainwright doctor`, and see {self._project.state / 'server.log'}"
            self.target, self._client = TemporalTarget(endpoint.address, advice=advice), None
