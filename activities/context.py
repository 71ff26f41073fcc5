"""`StepContext`, which is all that a handler works with, and `Done`, which it returns when its task has succeeded."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ..compiler import macros, templates
from ..compiler.chain.resolve import macro_scope
from ..compiler.policy.evaluate import inherit_tool_options
from ..compiler.source.positions import strings_in
from ..runtime.store.journal import RunState
from ..schemas import limits
from ..schemas.base import Section
from ..schemas.budget import Usage
from ..schemas.call_log import ModelCallRecord, ToolCallRecord
from ..schemas.contracts import RunRef, StepInput
from ..schemas.plan import RetryRules, Task
from ..schemas.stored import Origin, Undo
from ..schemas.text import clip
from ..schemas.values import Handle, Value
from .errors import AttemptError, FatalError, NotStartedError, StopError
from .loaded_run import LoadedRun
from .once import ClaimedCall, Made, Result, once
from .tools.current_call import Caller, RunInfo

if TYPE_CHECKING:
    from .services import Services

_WARNING_CHARS = 300
_SHORT_TASK_RETRY = RetryRules(max_attempts=6, initial_backoff=1, max_backoff=30, jitter=0.25)

Config = TypeVar("Config", bound=Section)

_references = lru_cache(maxsize=512)(templates.references)


@dataclass(frozen=True)
class Done:
    """The result of a task that has succeeded."""

    output: Handle
    eval: str
    """The text that the task's branches test."""
    goto: str | None = None
    """If set, the run goes here, and the task's `eval`, `print` and branches are skipped."""
    unless_routed: AttemptError | None = None
    """For a refusal or a bad result: the error that ends the attempt unless the chain branches on the eval."""


class CallCost(Protocol):
    """The part of a call's stored result that counts towards its attempt."""

    @property
    def seconds(self) -> float: ...

    @property
    def usage(self) -> Usage: ...

    @property
    def warning(self) -> str | None: ...


class TaskContext:
    """One task of one run, with the variables as they are at that point. It renders the task's templates."""

    def __init__(self, services: "Services", run: RunRef, loaded: LoadedRun, task: Task, state: RunState) -> None:
        self.services = services
        self.values = services.values
        self.run = run
        self.loaded = loaded
        self.pin = loaded.pin
        self.plan = loaded.plan
        self.task = task
        self.handler = services.handlers[task.handler]
        self.state = state

    def at(self, state: RunState, task: Task | None = None) -> "TaskContext":
        """Return the context of this task, or of another, in a later state."""
        return TaskContext(self.services, self.run, self.loaded, task or self.task, state)

    def config(self, kind: type[Config]) -> Config:
        """Return the settings that the task gives under its handler's name."""
        return kind.model_validate(self.task.config or {})

    @property
    def retry_rules(self) -> RetryRules:
        """The task's `retry_policy`, or else the run's default."""
        use, default = self.task.model, self.pin.retry
        if self.task.short and default.max_attempts == 1 and not default.asks_once:
            return _SHORT_TASK_RETRY.replace(**default.model_dump(exclude_defaults=True))
        return use.retry if use.asks_once or use.retry != RetryRules() else default

    @property
    def instruction(self) -> str:
        """The task's `system_instruction`, with its macros expanded."""
        return self._expand(self.task.instruction or "", "instruction")

    @property
    def tool_policies(self) -> dict[str, dict[str, str]]:
        """The `tools_policies` for this task's calls, with their macros expanded."""
        policies = self.task.scope.policies
        if self.task.tool is None and (offering := self.loaded.tasks.get(self.state.calls_from or "")):
            policies = inherit_tool_options(policies, offering.scope.policies)
        try:
            return policies and macros.expand_policies(policies, self._macro_scope)
        except macros.MacroError as error:
            # Only a run that an earlier release started can lack the var.
            raise FatalError(self.task.id, f"tools_policies: {error}") from None

    async def render(self, template: str, dot: Value | None = None, *, strict: bool = True) -> str:
        """Render a text template with `dot`, or else with the variables. `strict` makes a missing value an error."""
        if self.task.short and strict:
            return await self.render_data_text(template)
        source = self._expand(template, "template")
        given = dot or await self._variables([source])
        return await self.services.renderer.text(source, given, strict=strict, as_json=self.task.short)

    async def render_data(self, shape: Any) -> Any:
        """Render JSON whose strings are data templates."""
        shape = self._with_macros(shape) if self.task.short else shape
        sources = [source for _, source in strings_in(shape)]
        return await self.services.renderer.data(shape, await self._variables(sources), as_json=self.task.short)

    async def render_data_text(self, source: str) -> str:
        """Render one data template as text."""
        source = self._with_macros(source) if self.task.short else source
        return await self.services.renderer.data_text(source, await self._variables([source]), as_json=self.task.short)

    def _with_macros(self, shape: Any) -> Any:
        if isinstance(shape, dict):
            return {key: self._with_macros(item) for key, item in shape.items()}
        if isinstance(shape, list):
            return [self._with_macros(item) for item in shape]
        return self._expand(shape, "template") if isinstance(shape, str) else shape

    @property
    def _macro_scope(self) -> macros.MacroScope:
        return macro_scope(self.plan, self.pin, self.task, self.run.started, self.state.counters)

    def _expand(self, text: str, kind: macros.Field) -> str:
        return macros.expand(text, self._macro_scope, kind) if "{{" in text else text

    def inputs_of(self, templates: list[str]) -> list[str]:
        """Return texts that identify these data templates and the values that they read. Nothing is rendered."""
        sources = self._with_macros(templates) if self.task.short else templates
        return [*filter(None, sources), *(each.encode().decode() for each in self._handles(sources).values())]

    async def _variables(self, sources: list[str]) -> dict[str, Value]:
        """Load only the variables that these templates can read, so that an unused 20 MB input costs nothing."""
        return {name: await self.values.load(handle) for name, handle in self._handles(sources).items()}

    def _handles(self, sources: list[str]) -> dict[str, Handle]:
        names: set[str] = set()
        for found in (_references(source) for source in sources if "{{" in source):
            names.update(found.names, self.state.variables if found.whole else ())
        return {name: handle for name in sorted(names) if (handle := self.state.variable(name))}


class StepContext(TaskContext):
    """One step of an attempt at a task. It adds up what the step's calls use, whether or not the attempt succeeds."""

    def __init__(self, services: "Services", loaded: LoadedRun, state: RunState, step: StepInput) -> None:
        super().__init__(services, step.run, loaded, loaded.tasks[step.task], state)
        self.step = step
        self.seconds = 0.0
        self.usage = Usage()
        self.ledger: str | None = None
        """A `call` or a `map` sets this, `failed_items` and `child` for the fields of the same names in the journal."""
        self.failed_items = 0
        self.child: str | None = None
        self.calls: list[ModelCallRecord | ToolCallRecord] = []
        """The calls of this step, as `show` gives them."""
        self.undos: tuple[Undo, ...] = ()
        self.may_call = True
        """False in `check_call`, where a step raises `CallNeededError` in place of calling its tool."""
        self._warnings: list[str] = []

    @classmethod
    async def load(cls, services: "Services", step: StepInput) -> "StepContext":
        return cls(services, await services.load_run(step.run), await services.journal.state(step.journal), step)

    async def input(self, *accepted: str) -> Value:
        """Load the value to work on. If types are given, the attempt fails on any other."""
        handle = self.step.value
        if accepted and handle.type not in accepted:
            hint = "" if accepted == ("chat_history",) else "; a prompt_template can turn it into text"
            raise AttemptError(f"{self.task.handler} takes {' or '.join(accepted)} input, not {handle.type}{hint}")
        return await self.values.load(handle)

    async def once(
        self, name: str, kind: type[Result], make: Callable[[ClaimedCall[Result]], Awaitable[Made]]
    ) -> Result | Made:
        """Return the stored result of this run's call `name`, or else make the call."""

        async def unless_cancelled(call: ClaimedCall[Result]) -> Made:
            if self.step.settling and not call.earlier_starts:
                raise NotStartedError
            return await make(call)

        return await once(self.values.store, self.run.key, name, kind, unless_cancelled)

    def must_finish(self, *, repeatable: bool) -> bool:
        """Return whether the step's tool call outlasts a cancel. A repeatable one does if it has an undo."""
        return self.run.settles and (not repeatable or self.task.undo is not None)

    def count(self, call: CallCost) -> None:
        """Add a call's time, usage and warning to the step's."""
        self.seconds += call.seconds
        self.usage += call.usage
        if call.warning:
            self.warn(call.warning)

    def warn(self, text: str) -> None:
        """Add a warning to the run's record."""
        self._warnings.append(clip(text, _WARNING_CHARS))

    async def denied(self, why: str) -> Done:
        """Return the result that leads a refused call to `on_denied`. Without that, stop the run as `BLOCKED`."""
        expired = self.task.short and self.step.approval is not None and self.step.approval.outcome == "expired"
        if (target := self.task.on_expired if expired else self.task.on_denied) is None:
            raise StopError(why, "blocked")
        return Done(await self.values.save_text(why), "expired" if expired else "denied", goto=target)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The warnings of the whole attempt. They go into the workflow history, so their number is limited."""
        return tuple(dict.fromkeys((*self.step.warnings, *self._warnings)))[: limits.WARNINGS]

    @property
    def visit(self) -> tuple[str, int]:
        """The task's id and the number of this visit to it. Unlike a count of steps, this is stable across a Reset."""
        return self.task.id, self.state.visits.get(self.task.id, 0)

    @property
    def origin(self) -> Origin:
        """The id and the vars of the run at the top, which this run passes on to its child workflows."""
        known = self.pin.origin and self.pin.origin.run_id
        return Origin(run_id=known or self.services.activity.workflow_id, vars=self.pin.trusted_vars)

    @property
    def run_info(self) -> RunInfo:
        """What a tool is told about whom the run serves."""
        origin, caller = self.origin, self.pin.caller
        verified = Caller(caller.principal, caller.scope) if caller.authenticated else None
        return RunInfo(run_id=origin.run_id, vars=origin.vars, caller=verified)

    @property
    def time_left(self) -> float | None:
        """The seconds left of the task's `timeout`, if it has one."""
        return None if self.task.timeout is None else self.task.timeout - self.step.seconds - self.seconds

    @property
    def call_seconds(self) -> float:
        """The seconds that the next call may take."""
        return self.pin.call_timeout if self.time_left is None else self.time_left

    @property
    def timeout_message(self) -> str:
        if self.task.timeout is None:
            return f"no result within {self.call_seconds:g} s; give the task a timeout, or raise call_timeout_seconds"
        return f"its timeout of {self.task.timeout:g} s ran out"
