"""`Adapter`, the public base class of simulations, with the validation of a subclass and of a request's inputs."""

import inspect
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Annotated, Any, ClassVar, get_args

from pydantic import BaseModel, Strict, ValidationError

from ...schemas import limits
from ...schemas.simulation import DISCOVERY_LOOP, AdapterSpec, Experiment, Loop, Mode, Proposal, Result, Verification
from ...schemas.text import clip, valid_unicode
from ..tools.errors import ToolError, suggest

ROUNDING_TOLERANCE = 1e-9
"""The relative difference that rounding alone can cause between two machines."""

_NAME = re.compile(r"[A-Z][A-Z_]{1,60}")
_MODES = get_args(Mode)
_COMMON_CAPABILITIES = ("SIMULATION", "VERIFICATION", "REPRODUCTION")

Number = Annotated[float, Strict()]
"""A float field that refuses `true` and `"10"`."""

_ERRORS_SHOWN = 5
_KEY_CHARS = 60

_Path = Sequence[str | int]


class _SafeError(Exception):
    """Has a message that is safe to store and to show, like a tool's: valid text, bounded, and without secrets."""

    def __init__(self, message: str) -> None:
        super().__init__(str(ToolError(message)))


class InputError(_SafeError):
    """The inputs do not fit the adapter's model. The message names each field, as in `inputs.mass_kg`."""


class AdapterError(_SafeError):
    """An adapter is missing, or it raised, crashed or returned something unusable."""


class Adapter:
    """A simulation and its check. Subclass it in a file in the project's `adapters/` folder.

    Each method is called on a new instance, perhaps on another machine, so nothing kept on `self` reaches the next.
    """

    domain: ClassVar[str]
    version: ClassVar[str] = "1"
    """Change it when the results change. Only the version that made a record can reproduce it."""
    capabilities: ClassVar[Sequence[str]] = ()
    modes: ClassVar[Sequence[Mode]] = ("SIMULATION",)
    Inputs: ClassVar[Any]
    """A pydantic model. Unknown keys, NaN and infinity are refused whatever its configuration says."""
    outputs: ClassVar[Sequence[str]] = ()
    """The names that `run` and `verify` must return between them."""
    units: ClassVar[Mapping[str, str]] = {}
    """For reports: the unit of each input and output that has one, and of the loop's tolerance, by name."""
    loop: ClassVar[Loop | None] = None
    max_runtime_ms: ClassVar[int | None] = None
    """The computing budget of a request that sets none."""
    step_input: ClassVar[str | None] = None
    """Set this instead of writing `verify`. The named input is halved to see what the outputs converge to."""
    step_tolerance: ClassVar[float] = 1e-3
    """The error that step halving may find in an output, as a fraction of the output's size."""

    def run(self, inputs: Any) -> Experiment | Mapping[str, Any]:
        """Compute the outputs. The same inputs must give the same outputs."""
        raise NotImplementedError

    def verify(self, inputs: Any, experiment: Experiment) -> Verification:
        """Check the experiment by a method that is independent of `run`."""
        raise NotImplementedError

    def feedback(self, rounds: Sequence[Result], tolerance: float) -> Proposal | None:
        """Return the inputs to change after the last of `rounds`, or `None` if nothing would help.

        A single run calls this too, to choose the inputs that its request left open. Those in `rounds[-1].fixed` stay.
        """
        raise NotImplementedError

    def reproduction_tolerance(self, inputs: Any) -> tuple[float, float]:
        """Return how far the numbers of `run` and `verify` may differ between machines, as (relative, absolute).

        An adaptive solver takes other steps on another processor, so its results agree only to its own accuracy.
        """
        return ROUNDING_TOLERANCE, 0


def overrides(adapter: type[Adapter], method: str) -> bool:
    return getattr(adapter, method) is not getattr(Adapter, method)


def adapter_spec(adapter: type[Adapter]) -> AdapterSpec:
    """Return what the class declares. Raises `AdapterError` for the first thing that is wrong with it."""
    # The generators are lazy, so each check can rely on all that came before it.
    if error := next(chain(_attribute_errors(adapter), _method_errors(adapter), _loop_errors(adapter)), None):
        raise AdapterError(f"{adapter.__name__} {error}")
    step = adapter.step_input
    return AdapterSpec(
        domain=adapter.domain,
        name=adapter.__name__,
        version=adapter.version,
        description=inspect.cleandoc(adapter.__doc__ or ""),
        capabilities=tuple(dict.fromkeys((*_COMMON_CAPABILITIES, *adapter.capabilities))),
        modes=tuple(adapter.modes),
        input_schema={**adapter.Inputs.model_json_schema(), "additionalProperties": False},
        outputs=tuple(adapter.outputs),
        units=dict(adapter.units),
        loop=adapter.loop,
        max_runtime_ms=adapter.max_runtime_ms,
        step_input=step and (adapter.Inputs.model_fields[step].alias or step),
    )


def _attribute_errors(adapter: type[Adapter]) -> Iterator[str]:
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
    units = adapter.units
    if not isinstance(units, Mapping) or not all(isinstance(each, str) for each in (*units, *units.values())):
        yield 'needs its `units` as a dict of names and units, such as {"mass_kg": "kg"}'
    if not all(map(_NAME.fullmatch, adapter.capabilities)):
        yield "needs its `capabilities` in capital letters and underscores"
    if not adapter.modes or not set(adapter.modes) <= set(_MODES):
        yield f"needs one or more `modes` out of {', '.join(_MODES)}"
    if (budget := adapter.max_runtime_ms) is not None and not (isinstance(budget, int) and budget > 0):
        yield "needs its `max_runtime_ms` as a whole number above 0"


def _method_errors(adapter: type[Adapter]) -> Iterator[str]:
    if not overrides(adapter, "run"):
        yield "has no `run` method"
    for method in ("run", "verify", "feedback"):
        if inspect.iscoroutinefunction(getattr(adapter, method)):
            yield f"has an async `{method}`; make it a plain function, as it has a process to itself"
    if adapter.step_input is None:
        if not overrides(adapter, "verify"):
            yield "has no check; add a `verify` method, or name a `step_input` to halve"
        return
    if _has_side_effects(adapter):
        yield "acts on the world and runs at most once, so step halving cannot check it; add a `verify` method"
    if overrides(adapter, "verify"):
        yield "has both `verify` and `step_input`; keep one"
    field = adapter.Inputs.model_fields.get(adapter.step_input)
    if field is None or field.annotation is not float:
        yield f'has the `step_input` "{adapter.step_input}", which must name a float field of its Inputs'
    if not (isinstance(adapter.step_tolerance, int | float) and 0 < adapter.step_tolerance < math.inf):
        yield "needs a `step_tolerance` above 0"


def _loop_errors(adapter: type[Adapter]) -> Iterator[str]:
    if (loop := adapter.loop) is None:
        return
    if not isinstance(loop, Loop):
        yield "needs its `loop` as a chainwright.schemas.Loop"
    if _has_side_effects(adapter):
        yield "acts on the world and runs at most once, so it cannot have a `loop`"
    if not overrides(adapter, "feedback"):
        yield "has a `loop` but no `feedback` method to choose the next round"
    if loop.task_type in ("", "SIMULATION", DISCOVERY_LOOP) and adapter.domain != "SCIENTIFIC_DISCOVERY":
        yield f'needs a `task_type` of its own for its loop, not "{loop.task_type}"'
    greatest = math.inf if loop.greatest_tolerance is None else loop.greatest_tolerance
    if not (loop.least_tolerance <= loop.default_tolerance <= greatest and math.isfinite(loop.default_tolerance)):
        yield "has a loop whose `default_tolerance` is outside its own limits"


def _has_side_effects(adapter: type[Adapter]) -> bool:
    return any(mode != "SIMULATION" for mode in adapter.modes)


def parse_inputs(model: type[BaseModel], given: Mapping[str, Any]) -> BaseModel:
    """Return the inputs as an instance of the model, or raise `InputError`."""
    try:
        text = json.dumps(given, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(next(_json_errors(given, ()), f"inputs: not JSON data ({error})")) from None
    try:
        return model.model_validate_json(text, extra="forbid")
    except ValidationError as error:
        errors = error.errors(include_url=False, include_input=False)
        messages = [
            f"{_format_path(_error_path(given, detail))}: {_explain(model, detail)}"
            for detail in errors[:_ERRORS_SHOWN]
        ]
        if len(errors) > _ERRORS_SHOWN:
            messages.append(f"and {len(errors) - _ERRORS_SHOWN:,} more")
        raise InputError("; ".join(messages)) from None


def normalise_inputs(model: type[BaseModel], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs as JSON data with the defaults filled in. Normalising them again changes nothing."""
    once = _dump(parse_inputs(model, given))
    # The second pass also catches a bad default, or a "NaN" that a lax model took for a number.
    twice = _dump(parse_inputs(model, once))
    if once != twice:
        changed = ", ".join(key for key in twice if once.get(key) != twice[key])
        raise AdapterError(f"{model.__qualname__} changes {changed} each time it is validated; convert it in `run`")
    return twice


def _dump(inputs: BaseModel) -> dict[str, Any]:
    return inputs.model_dump(mode="json", by_alias=True, round_trip=True, warnings=False)


def _json_errors(data: Any, path: _Path) -> Iterator[str]:
    if isinstance(data, float) and not math.isfinite(data):
        yield f"{_format_path(path)}: must be a finite number"
    elif isinstance(data, str) and valid_unicode(data) != data:
        yield f"{_format_path(path)}: must be valid Unicode"
    elif isinstance(data, Mapping | list | tuple) and len(path) < limits.NESTING:
        for key, member in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from _json_errors(member, (*path, key))


def _error_path(data: Any, detail: Mapping[str, Any]) -> _Path:
    """Return the error's path in the inputs, without the names that pydantic gives to the members of a union."""
    path = []
    for number, step in enumerate(detail["loc"], 1):
        if step in data if isinstance(data, Mapping) else isinstance(data, list | tuple) and step in range(len(data)):
            data = data[step]
            path.append(step)
        elif detail["type"] == "missing" and number == len(detail["loc"]):
            path.append(step)
    return path


def _format_path(path: _Path) -> str:
    return "inputs" + "".join(f"[{step}]" if isinstance(step, int) else f".{clip(step, _KEY_CHARS)}" for step in path)


def _explain(model: type[BaseModel], detail: Mapping[str, Any]) -> str:
    if detail["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        *parents, key = detail["loc"]
        return f"unknown key; {suggest(clip(str(key), _KEY_CHARS), _field_names(model, parents), 'remove it')}"
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return message[:1].lower() + message[1:]


def _field_names(annotation: Any, path: _Path) -> list[str]:
    """Return the keys that are allowed in the object at `path`."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return [key for argument in get_args(annotation) for key in _field_names(argument, path)]
    fields = {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
    names = [step for step in path if isinstance(step, str)]
    return _field_names(fields.get(names[0]), names[1:]) if names else list(fields)
