"""A worker's activities, and the services that they share."""

from collections.abc import Mapping

from ..runtime.journal import Journal
from ..runtime.ledgers import Ledgers
from ..runtime.project import Project
from ..runtime.settings import Settings
from ..runtime.store import Store
from ..runtime.values import Values
from .boundary import Boundary
from .chain import ChainActivities
from .gate import GateActivities
from .kerf.tool_chains import ToolChains
from .models.backends import Backends
from .rendering import Renderer
from .simulation.laboratory import Laboratory
from .steps.scene import Services
from .task import TaskActivities
from .tools.toolbox import Toolbox


class Activities:
    def __init__(
        self,
        project: Project,
        settings: Settings,
        environ: Mapping[str, str],
        *,
        backends: Backends | None = None,
        toolbox: Toolbox | None = None,
        tool_chains: ToolChains | None = None,
    ) -> None:
        values = Values(Store.of(project, settings))
        self.store = values.store
        self._boundary = boundary = Boundary(values.store)
        self._services = services = Services(
            project=project,
            values=values,
            journal=Journal(values),
            ledgers=Ledgers(values),
            renderer=Renderer(),
            backends=backends or Backends(settings, environ, root=project.root),
            toolbox=toolbox or Toolbox(project, settings, environ, values.store),
            tool_chains=tool_chains or ToolChains(project),
            laboratory=Laboratory(project),
            environ=environ,
        )
        self.all = [
            *ChainActivities(services, project, settings, boundary).all(),
            *TaskActivities(services, settings, boundary).all(),
            *GateActivities(services, settings, boundary).all(),
        ]

    async def drain(self) -> None:
        """Wait for the calls that Temporal has given up on."""
        await self._boundary.lifeline.drain()

    async def aclose(self) -> None:
        services = self._services
        for service in (
            services.toolbox,
            services.tool_chains,
            services.laboratory,
            services.renderer,
            services.backends,
        ):
            await service.aclose()
