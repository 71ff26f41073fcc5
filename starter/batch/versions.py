"""What a line's run was made with, and whether that has changed since: the workflow, its models or the adapter."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from cachetools import LRUCache

from ...activities.handlers import HANDLERS
from ...compiler.chain.resolve import PinError, choose_models, with_model_vars
from ...runtime.store.values import Values
from ...schemas.contracts import RunSummary
from ...schemas.formats.simulation_task import SimulationRequest
from ...schemas.plan import Plan, Task
from ...schemas.simulation import AdapterSpec
from ...schemas.simulation_contracts import AcceptedRequest
from ...schemas.stored import ChildConfig, JournalEntry, ModelChoice, RunConfig

_CACHED_PINS = 64


class _Pinned(NamedTuple):
    pin: RunConfig
    plan: Plan
    default_model: str | None
    change: str | None


class Versions:
    def __init__(
        self, values: Values, definition: Plan | SimulationRequest, model: str | None, adapter: AdapterSpec | None
    ) -> None:
        """The arguments are what a line would be run with now. `model` is the default model, if it is known here."""
        self._values, self._definition, self._model, self._adapter = values, definition, model, adapter
        self._pins: LRUCache[str, _Pinned] = LRUCache(_CACHED_PINS)

    async def change(self, summary: RunSummary) -> str | None:
        """What is not as it was for this run, in words."""
        if summary.simulation:
            order = await self._values.load_record(AcceptedRequest, summary.simulation.order)
            return "the adapter has changed" if order.adapter != self._adapter else None
        return (await self._pinned(summary.pin)).change if summary.pin else None

    async def models(self, summary: RunSummary, entries: Sequence[JournalEntry]) -> str | None:
        """The models of the tasks that called one. A task's several candidates are joined by "or"."""
        if summary.pin is None:
            return None
        pin, plan, default_model, _ = await self._pinned(summary.pin)
        tasks, names = {task.id: task for task in plan.tasks}, []
        for entry in entries:
            if not (entry.usage.model_calls and (task := tasks.get(entry.task or ""))):
                continue
            if task.id in pin.choices:
                names.append(_name(pin.choices[task.id], task, requests=entry.usage.model_calls))
            else:
                names += _models_of(plan.callees.values(), pin, pin.vars, default_model)
        return ", ".join(dict.fromkeys(names)) or None

    async def _pinned(self, digest: str) -> _Pinned:
        if digest not in self._pins:
            pin = await self._values.load_record(RunConfig, digest)
            plan = await self._values.load_record(Plan, pin.plan)
            if pin.library:
                model = (await self._values.load_record(ChildConfig, pin.library)).model
            elif "default_model" in pin.defaulted_vars:
                model = f"{pin.vars['default_provider']}/{pin.vars['default_model']}"
            else:
                model = None
            self._pins[digest] = _Pinned(pin, plan, model, self._change(pin, plan, model))
        return self._pins[digest]

    def _change(self, pin: RunConfig, plan: Plan, model: str | None) -> str | None:
        if plan.model_copy(update={"debug": False}) != self._definition.model_copy(update={"debug": False}):
            return "the workflow has been edited"
        if model is None or self._model is None:
            return None
        given = {name: value for name, value in pin.vars.items() if name not in pin.defaulted_vars}
        plans = (plan, *plan.callees.values())
        before, now = (_models_of(plans, pin, with_model_vars(given, each), each) for each in (model, self._model))
        return f"the model has changed from {model} to {self._model}" if before != now else None


def _models_of(
    plans: Iterable[Plan], pin: RunConfig, variables: Mapping[str, str], default_model: str | None
) -> list[str]:
    pin, names = pin.model_copy(update={"vars": variables}), []
    for plan in plans:
        # A callee's models may depend on the vars that it is called with.
        with suppress(PinError):
            choices = choose_models(plan, HANDLERS, pin, datetime.now(UTC), default_model, lambda _: None)
            names += [_name(choices[task.id], task) for task in plan.tasks if task.id in choices]
    return names


def _name(choice: ModelChoice, task: Task, requests: int | None = None) -> str:
    """`requests` is how many the task made, if that is known."""
    retry = task.model.retry
    fell_back = (
        retry.fallback_model and retry.fallback_after > 0 and (requests is None or requests > retry.fallback_after)
    )
    models = dict.fromkeys((*choice.models, *([retry.fallback_model] if fell_back else [])))
    return " or ".join(f"{provider}/{model}" for model in models for provider in choice.providers)
