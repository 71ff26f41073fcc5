"""The long-lived objects that all activities of one worker share."""

import json
from collections.abc import Mapping, Sequence

from cachetools import LRUCache, TTLCache
from temporalio import activity
from temporalio.service import RPCError

from ..runtime.project import Project
from ..runtime.settings import Settings
from ..runtime.store import Store
from ..runtime.store.journal import Journal
from ..runtime.store.map_state import MapStates
from ..runtime.store.values import Values
from ..runtime.temporal.client import RPC_TIMEOUT, is_not_found, summary_of
from ..schemas.contracts import RunRef
from ..schemas.plan import Plan
from ..schemas.stored import ChildConfig, RunConfig
from ..schemas.summary import RunSummary
from .attachments.store import Attachments
from .errors import WorkerNotReadyError
from .events import EventDelivery
from .handlers import HANDLERS
from .loaded_run import LoadedRun
from .models.client import ModelClient
from .renderer import Renderer
from .simulation.registry import AdapterRegistry
from .tools.kerf.runner import ToolChains
from .tools.registry import ToolRegistry

_CACHED_RUNS = 256
_KNOWN_OPEN_SECONDS = 1


class CurrentActivity:
    """All that a step needs from Temporal. Handlers get it from here, so that importing them does not load the SDK."""

    def __init__(self) -> None:
        self._known_open: TTLCache[str, None] = TTLCache(_CACHED_RUNS, _KNOWN_OPEN_SECONDS)

    @property
    def workflow_id(self) -> str:
        return activity.info().workflow_id or ""

    @property
    def is_first_try(self) -> bool:
        return activity.info().attempt == 1

    async def describe(self, workflow_id: str) -> tuple[str, RunSummary] | None:
        """Return the Temporal run id and the summary of a workflow's latest execution, if Temporal has one."""
        try:
            description = await activity.client().get_workflow_handle(workflow_id).describe(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if is_not_found(error):
                return None
            raise WorkerNotReadyError(f"cannot read how the run {workflow_id} ended: {error}") from None
        return description.run_id, summary_of(description)

    async def has_ended(self, workflow_id: str) -> bool:
        """Return whether a workflow has ended. Temporal is asked about a running one at most once a second."""
        if workflow_id not in self._known_open:
            if (found := await self.describe(workflow_id)) is None or found[1].status.finished:
                return True
            self._known_open[workflow_id] = None
        return False

    async def ended_children(self, ids: Sequence[str]) -> tuple[str, ...]:
        """Return those of this run's children that have ended. The listing lags, so it only narrows them down."""
        query = f"ParentWorkflowId = {json.dumps(self.workflow_id, ensure_ascii=False)} AND ExecutionStatus = 'Running'"
        listed = {each.id async for each in activity.client().list_workflows(query, rpc_timeout=RPC_TIMEOUT)}
        return tuple([each for each in ids if each not in listed and await self.has_ended(each)])


class Services:
    """The store, the model client, the tools and the other services. Tests replace the optional ones."""

    def __init__(
        self,
        project: Project,
        settings: Settings,
        environ: Mapping[str, str],
        *,
        models: ModelClient | None = None,
        tools: ToolRegistry | None = None,
        tool_chains: ToolChains | None = None,
        renderer: Renderer | None = None,
    ) -> None:
        self.project = project
        self.settings = settings
        self.environ = environ
        self.handlers = HANDLERS
        self.activity = CurrentActivity()
        self.ask_secret: tuple[str, ...] = ()
        """On the embedded server, a secret that goes into the ids of asks, since an id suffices to answer one."""
        self.values = Values(Store.of(project, settings))
        self.journal = Journal(self.values)
        self.attachments = Attachments(self.values.store)
        self.map_states = MapStates(self.values)
        self.events = EventDelivery(self.values)
        self.renderer = renderer or Renderer()
        self.models = models or ModelClient(settings, environ, root=project.root)
        self.tools = tools or ToolRegistry(project, settings, environ, self.values.store)
        self.tool_chains = tool_chains or ToolChains(project)
        self.adapters = AdapterRegistry(project)
        self._runs: LRUCache[str, LoadedRun] = LRUCache(_CACHED_RUNS)
        self._child_configs: LRUCache[str, ChildConfig] = LRUCache(_CACHED_RUNS)

    @property
    def labels_types(self) -> bool:
        """Whether the names of tasks and tools may be in activity types, which Temporal never encrypts."""
        return self.values.store.backend.keys.current is None

    async def load_run(self, run: RunRef) -> LoadedRun:
        if (loaded := self._runs.get(run.pin)) is None:
            pin = await self.values.load_record(RunConfig, run.pin)
            loaded = self._runs[run.pin] = LoadedRun(pin, await self.values.load_record(Plan, pin.plan))
        return loaded

    async def child_config(self, digest: str) -> ChildConfig:
        if (config := self._child_configs.get(digest)) is None:
            config = self._child_configs[digest] = await self.values.load_record(ChildConfig, digest)
        return config

    async def aclose(self) -> None:
        for service in (self.tools, self.tool_chains, self.adapters, self.renderer, self.attachments, self.models):
            await service.aclose()
