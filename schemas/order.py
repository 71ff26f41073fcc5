"""A simulation task as it was accepted. It lives in the store, and a task's envelope is drawn from it."""

from datetime import datetime
from typing import Any

from .base import Frozen
from .pin import Caller
from .simulation import AdapterSpec
from .task import TaskRequest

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

    @property
    def loops(self) -> bool:
        loop = self.adapter and self.adapter.loop
        return loop is not None and self.request.task_type == loop.task_type

    @property
    def constraints(self) -> dict[str, Any]:
        """With a loop's defaults."""
        loop = self.adapter and self.adapter.loop
        defaults = (
            {"max_iterations": DEFAULT_ROUNDS, loop.tolerance: loop.default_tolerance} if loop and self.loops else {}
        )
        return {**defaults, **self.request.constraints}

    @property
    def rounds(self) -> int:
        return int(self.constraints["max_iterations"]) if self.loops else 1

    @property
    def tolerance(self) -> float | None:
        """A single run has one only if the request gives it."""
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
