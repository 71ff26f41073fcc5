"""The base class of adapters. It is public, so whatever is added here stays."""

import inspect
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from pydantic import BaseModel

from ...schemas.simulation import (
    COMMON_CAPABILITIES,
    AdapterSpec,
    Experiment,
    Loop,
    Mode,
    Proposal,
    Result,
    Verification,
)
from ..tools.errors import ToolError


class Adapter:
    """A simulation and its check. Subclass it in a file in the project's `adapters/` folder.

    Each method is called on a new instance, perhaps on another machine, so nothing kept on `self` reaches the next.
    """

    domain: ClassVar[str]
    version: ClassVar[str] = "1"
    """Change it when the results change: a record is only reproduced by the version that made it."""
    capabilities: ClassVar[Sequence[str]] = ()
    modes: ClassVar[Sequence[Mode]] = ("SIMULATION",)
    Inputs: ClassVar[Any]
    """A pydantic model. Unknown keys, NaN and infinity are refused whatever its configuration says."""
    outputs: ClassVar[Sequence[str]] = ()
    """The names that `run` and `verify` must give between them."""
    loop: ClassVar[Loop | None] = None
    max_runtime_ms: ClassVar[int | None] = None
    """The budget of a request that names none."""
    step_input: ClassVar[str | None] = None
    """In place of `verify`: the input to halve, to see what the outputs converge to."""
    step_tolerance: ClassVar[float] = 1e-3
    """The error that step halving may find in an output, as a fraction of its size."""

    def run(self, inputs: Any) -> Experiment | Mapping[str, Any]:
        """Compute the outputs. The same inputs must give the same outputs."""
        raise NotImplementedError

    def verify(self, inputs: Any, experiment: Experiment) -> Verification:
        """Check the experiment by other means than those of `run`."""
        raise NotImplementedError

    def feedback(self, rounds: Sequence[Result], tolerance: float) -> Proposal | None:
        """The inputs to change after the last of `rounds`, or None if nothing would help.

        A single run calls it too, to choose the inputs that its request left open. Those in `rounds[-1].fixed` stay.
        """
        raise NotImplementedError


class InputError(Exception):
    """The inputs do not fit the adapter's model. The message names each field, as in `inputs.mass_kg`."""

    def __init__(self, message: str) -> None:
        super().__init__(str(ToolError(message)))


class AdapterError(Exception):
    """An adapter is missing, or it raised, crashed or gave something unusable."""

    def __init__(self, message: str) -> None:
        super().__init__(str(ToolError(message)))


_NAME = re.compile(r"[A-Z][A-Z_]{1,60}")
_MODES = ("SIMULATION", "PHYSICAL", "EXTERNAL")


def defines(adapter: type[Adapter], method: str) -> bool:
    return getattr(adapter, method) is not getattr(Adapter, method)


def spec_of(adapter: type[Adapter]) -> AdapterSpec:
    """Raises `AdapterError` for the first thing wrong with the class."""
    for faults in (_faults_of_attributes, _faults_of_methods, _faults_of_loop):
        if fault := next(faults(adapter), None):
            raise AdapterError(f"{adapter.__name__} {fault}")
    step = adapter.step_input
    return AdapterSpec(
        domain=adapter.domain,
        name=adapter.__name__,
        version=adapter.version,
        description=inspect.cleandoc(adapter.__doc__ or ""),
        capabilities=tuple(dict.fromkeys((*COMMON_CAPABILITIES, *adapter.capabilities))),
        modes=tuple(adapter.modes),
        input_schema={**adapter.Inputs.model_json_schema(), "additionalProperties": False},
        outputs=tuple(adapter.outputs),
        loop=adapter.loop,
        max_runtime_ms=adapter.max_runtime_ms,
        step_input=step and (adapter.Inputs.model_fields[step].alias or step),
    )


def _faults_of_attributes(adapter: type[Adapter]) -> Iterator[str]:
    domain, model = getattr(adapter, "domain", None), getattr(adapter, "Inputs", None)
    if not isinstance(domain, str) or not _NAME.fullmatch(domain):
        yield 'needs a `domain` of 2 to 61 capital letters and underscores, such as "HEAT_TRANSFER"'
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        yield "needs `Inputs`, a pydantic model"
    if not isinstance(adapter.version, str):
        yield 'needs its `version` as text, such as "1"'
    for name in ("capabilities", "modes", "outputs"):
        names = getattr(adapter, name)
        if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
            yield f'needs its `{name}` as a tuple of names; one alone is written ("NAME",)'
    if not all(map(_NAME.fullmatch, adapter.capabilities)):
        yield "needs its `capabilities` in capital letters and underscores"
    if not adapter.modes or not set(adapter.modes) <= set(_MODES):
        yield f"needs one or more `modes` out of {', '.join(_MODES)}"
    if (budget := adapter.max_runtime_ms) is not None and not (isinstance(budget, int) and budget > 0):
        yield "needs its `max_runtime_ms` as a whole number above 0"


def _faults_of_methods(adapter: type[Adapter]) -> Iterator[str]:
    if not defines(adapter, "run"):
        yield "has no `run` method"
    for method in ("run", "verify", "feedback"):
        if inspect.iscoroutinefunction(getattr(adapter, method)):
            yield f"has an async `{method}`; make it a plain function, as it has a process to itself"
    if adapter.step_input is None:
        if not defines(adapter, "verify"):
            yield "has no check; add a `verify` method, or name a `step_input` to halve"
        return
    if _acts(adapter):
        yield "acts on the world and runs at most once, so step halving cannot check it; add a `verify` method"
    if defines(adapter, "verify"):
        yield "has both `verify` and `step_input`; keep one"
    field = adapter.Inputs.model_fields.get(adapter.step_input)
    if field is None or field.annotation is not float:
        yield f'has the `step_input` "{adapter.step_input}", which must name a float field of its Inputs'
    if not (isinstance(adapter.step_tolerance, int | float) and 0 < adapter.step_tolerance < math.inf):
        yield "needs a `step_tolerance` above 0"


def _faults_of_loop(adapter: type[Adapter]) -> Iterator[str]:
    if (loop := adapter.loop) is None:
        return
    if not isinstance(loop, Loop):
        yield "needs its `loop` as a chainwright.schemas.Loop"
    if _acts(adapter):
        yield "acts on the world and runs at most once, so it cannot have a `loop`"
    if not defines(adapter, "feedback"):
        yield "has a `loop` but no `feedback` method to choose the next round"
    if loop.task_type in ("", "SIMULATION", "ADAPTIVE_DISCOVERY_LOOP") and adapter.domain != "SCIENTIFIC_DISCOVERY":
        yield f'needs a `task_type` of its own for its loop, not "{loop.task_type}"'
    greatest = math.inf if loop.greatest_tolerance is None else loop.greatest_tolerance
    if not (loop.least_tolerance <= loop.default_tolerance <= greatest and math.isfinite(loop.default_tolerance)):
        yield "has a loop whose `default_tolerance` is outside its own limits"


def _acts(adapter: type[Adapter]) -> bool:
    return any(mode != "SIMULATION" for mode in adapter.modes)
