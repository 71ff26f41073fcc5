"""A simulation task as it was accepted. It lives in the store, and a task's envelope is drawn from it."""

from datetime import datetime
from typing import Any

from .base import Frozen
from .formats.simulation_task import TaskRequest
from .simulation import AdapterSpec
from .stored import Caller

DEFAULT_RUNTIME_MS = 10_000
DEFAULT_ROUNDS = 4


class Order(Frozen):
    request: TaskRequest
    """With its inputs normalised, if there is an adapter."""
    adapter: AdapterSpec | None = None
    caller: Caller
    task_id: str
    trace_id: str
    created_at: datetime
    given: tuple[str, ...] | None = None
    """The inputs that the request itself gave. It is None before they are normalised, and in the first releases."""
    format_warnings: tuple[str, ...] = ()
    """What reading the request found, if no command has shown it."""

    @property
    def loops(self) -> bool:
        loop = self.adapter and self.adapter.loop
        return loop is not None and self.request.task_type == loop.task_type

    @property
    def constraints(self) -> dict[str, Any]:
        """With their defaults."""
        loop = self.adapter and self.adapter.loop
        defaults: dict[str, Any] = {"max_iterations": DEFAULT_ROUNDS} if self.loops else {}
        # The first releases gave a single run no default tolerance, and their orders still say so.
        if loop and (self.loops or self.given is not None):
            defaults[loop.tolerance] = loop.default_tolerance
        return {**defaults, **self.request.constraints}

    @property
    def chooses_inputs(self) -> bool:
        """Whether it is a single run that may change inputs, which the request left open, to meet its tolerance."""
        if self.adapter is None or self.given is None or self.loops:
            return False
        left_open = self.request.inputs.keys() - self.given
        return bool(left_open) if self.adapter.loop else self.adapter.step_input in left_open

    @property
    def warnings(self) -> list[str]:
        """What the request says that has no effect."""
        request, found = self.request, list(self.format_warnings)
        if self.adapter and request.task_type != "SIMULATION" and not self.loops:
            hint = f'; its loop is "{self.adapter.loop.task_type}"' if self.adapter.loop else ""
            found.append(f'{request.domain} has no loop called "{request.task_type}", so it runs once{hint}')
        return found

    @property
    def rounds(self) -> int:
        return int(self.constraints["max_iterations"]) if self.loops else 1

    @property
    def tolerance(self) -> float | None:
        loop = self.adapter and self.adapter.loop
        return self.constraints.get(loop.tolerance) if loop else None

    @property
    def runtime_ms(self) -> int:
        own = self.adapter.max_runtime_ms if self.adapter else None
        return self.request.resource_budget.max_runtime_ms or own or DEFAULT_RUNTIME_MS

    @property
    def acts_on_the_world(self) -> bool:
        return self.adapter is not None and self.adapter.acts_on_the_world

    @property
    def attempts(self) -> int:
        return 1 if self.acts_on_the_world else self.request.resource_budget.max_attempts
