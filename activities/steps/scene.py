"""What a step works with: the worker's services, the pinned run, and the run's state at that step."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from cachetools import LRUCache

from ...compiler import macros, templates
from ...compiler.pinning import macro_scope
from ...compiler.policy_arguments import inherited
from ...compiler.reads import strings_in
from ...compiler.templates import References
from ...runtime.journal import Journal, RunState
from ...runtime.ledgers import Ledgers
from ...runtime.project import Project
from ...runtime.values import Values
from ...schemas import limits
from ...schemas.contracts import Attempt, RunRef
from ...schemas.pin import Library, Pin
from ...schemas.plan import Plan, RetryRules, Task
from ...schemas.text import clip
from ...schemas.usage import Usage
from ...schemas.values import Handle, Value
from ..kerf.tool_chains import ToolChains
from ..models.backends import Backends
from ..rendering import Renderer
from ..simulation.laboratory import Laboratory
from ..tools.toolbox import Toolbox
from .catalogue import Catalogue
from .errors import AttemptError, FatalError

_CACHED_PINS = 256
_WARNING_CHARS = 300


@dataclass(frozen=True)
class Services:
    project: Project
    values: Values
    journal: Journal
    ledgers: Ledgers
    renderer: Renderer
    backends: Backends
    toolbox: Toolbox
    tool_chains: ToolChains
    laboratory: Laboratory
    environ: Mapping[str, str]
    _pins: "LRUCache[str, Pinned]" = field(default_factory=lambda: LRUCache(_CACHED_PINS))
    _libraries: "LRUCache[str, Library]" = field(default_factory=lambda: LRUCache(_CACHED_PINS))

    async def library(self, digest: str) -> Library:
        if (library := self._libraries.get(digest)) is None:
            library = self._libraries[digest] = await self.values.load_record(Library, digest)
        return library

    async def pinned(self, run: RunRef) -> "Pinned":
        if (pinned := self._pins.get(run.pin)) is None:
            pin = await self.values.load_record(Pin, run.pin)
            pinned = self._pins[run.pin] = Pinned(pin, await self.values.load_record(Plan, pin.plan))
        return pinned


@dataclass(frozen=True)
class Pinned:
    pin: Pin
    plan: Plan

    @cached_property
    def tasks(self) -> dict[str, Task]:
        return {task.id: task for task in self.plan.tasks}

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.plan, self.pin.tools)


@dataclass(frozen=True)
class Scene:
    """One task, in one state of one run."""

    services: Services
    run: RunRef
    pinned: Pinned
    task: Task
    state: RunState

    @property
    def values(self) -> Values:
        return self.services.values

    @property
    def retry(self) -> RetryRules:
        use = self.task.model
        return use.retry if use.asks_once or use.retry != RetryRules() else self.pinned.pin.retry

    @property
    def instruction(self) -> str:
        return self._expand(self.task.instruction or "", "instruction")

    @property
    def policies(self) -> dict[str, dict[str, str]]:
        """The `tools_policies` for this task's calls, with their macros expanded."""
        policies = self.task.scope.policies
        if self.task.tool is None and (offering := self.pinned.tasks.get(self.state.calls_from or "")):
            policies = inherited(policies, offering.scope.policies)
        try:
            return policies and macros.expand_policies(policies, self._macro_scope)
        except macros.MacroError as error:
            # Only a run of an earlier release can have started without the var.
            raise FatalError(self.task.id, f"tools_policies: {error}") from None

    @property
    def _macro_scope(self) -> macros.MacroScope:
        return macro_scope(self.pinned.plan, self.pinned.pin, self.task, self.run.started, self.state.counters)

    def at(self, state: RunState, task: Task | None = None) -> "Scene":
        return replace(self, state=state, task=task or self.task)

    async def render(self, template: str, dot: Value | None = None, *, strict: bool = True) -> str:
        """Render with `dot`, or else with the variables. Only a message for people may show a missing value."""
        source = self._expand(template, "template")
        return await self.services.renderer.text(source, dot or await self._variables([source]), strict=strict)

    async def render_data(self, shape: Any) -> Any:
        return await self.services.renderer.data(shape, await self._variables(list(strings_in(shape))))

    async def render_data_text(self, source: str) -> str:
        return await self.services.renderer.data_text(source, await self._variables([source]))

    def _expand(self, text: str, kind: macros.Field) -> str:
        return macros.expand(text, self._macro_scope, kind) if "{{" in text else text

    async def _variables(self, sources: list[str]) -> dict[str, Value]:
        """Only those that the templates can read: a 20 MB input should cost nothing where it is not used."""
        names: set[str] = set()
        for found in (_references(source) for source in sources if "{{" in source):
            names.update(found.names, self.state.variables if found.whole else ())
        return {name: await self.values.load(handle) for name in names if (handle := self.state.variable(name))}


@dataclass
class Work:
    """One activity's share of an attempt. It sums what its calls consume, whether or not the attempt succeeds."""

    scene: Scene
    attempt: Attempt
    seconds: float = 0
    usage: Usage = Usage()  # noqa: RUF009 - immutable
    ledger: str | None = None
    failed_items: int = 0
    callee: str | None = None
    _warnings: tuple[str, ...] = ()

    def warn(self, text: str) -> None:
        """For the run's record."""
        self._warnings += (clip(text, _WARNING_CHARS),)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Of the whole attempt. They travel in the history, so they are few."""
        return tuple(dict.fromkeys(self.attempt.warnings + self._warnings))[: limits.WARNINGS]

    @property
    def place(self) -> tuple[str, int]:
        """The task and the number of this visit to it. Unlike a count of steps, this survives a Reset elsewhere."""
        return self.attempt.task, self.scene.state.visits.get(self.attempt.task, 0)

    @property
    def time_left(self) -> float | None:
        timeout = self.scene.task.timeout
        return None if timeout is None else timeout - self.attempt.seconds - self.seconds

    @property
    def call_seconds(self) -> float:
        """How long the next call may take."""
        return self.scene.pinned.pin.call_timeout if self.time_left is None else self.time_left

    @property
    def out_of_time(self) -> str:
        if self.scene.task.timeout is None:
            return f"no result within {self.call_seconds:g} s; give the task a timeout, or raise call_timeout_seconds"
        return f"its timeout of {self.scene.task.timeout:g} s ran out"

    async def load(self, *accepted: str) -> Value:
        """The value to work on, if it has one of the accepted types."""
        found = self.attempt.value
        if accepted and found.type not in accepted:
            hint = "" if accepted == ("chat_history",) else "; a prompt_template can turn it into text"
            raise AttemptError(f"{self.scene.task.handler} takes {' or '.join(accepted)} input, not {found.type}{hint}")
        return await self.scene.values.load(found)


@dataclass(frozen=True)
class Done:
    """A handler's result."""

    output: Handle
    eval: str
    detour: str | None = None
    """Where to go without the task's `eval`, `print` and branches."""
    unless_routed: AttemptError | None = None
    """For a refusal or a result that is no good: what the attempt ends with if the chain would ignore the eval."""


@dataclass(frozen=True)
class Partial:
    """One tool call is answered, and the attempt goes on."""

    conversation: Handle


@lru_cache(maxsize=512)
def _references(source: str) -> References:
    return templates.references(source)
