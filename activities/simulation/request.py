"""Accepting or refusing a task request. The client does it before anything starts, and the worker again."""

import difflib
import math

from ...schemas import limits
from ...schemas.errors import RefusedError
from ...schemas.simulation_contracts import AcceptedRequest
from ...schemas.text import clip
from ..tools.errors import suggest
from .adapter import AdapterError, InputError
from .registry import AdapterRegistry

_MISSPELT = 0.8
"""A `task_type` that is as similar as this to the name of the adapter's loop was meant to be that name."""


async def accept_request(laboratory: AdapterRegistry, order: AcceptedRequest) -> AcceptedRequest:
    """The order with its adapter and normalised inputs. One with no adapter is accepted, to end `BLOCKED`."""
    request, caller = order.request, order.caller
    for field, claimed, real in (
        ("authorized_principal", request.authorized_principal, caller.principal),
        ("network_scope", request.network_scope, caller.scope),
    ):
        if claimed is not None and claimed != real:
            raise RefusedError(f'{field} is "{claimed[:100]}", but yours is "{real}"; correct it or leave it out')
    if (adapter := await laboratory.spec(request.domain)) is None:
        return order.model_copy(update={"adapter": None})
    try:
        inputs = await laboratory.normalise(request.domain, request.inputs)
    except (InputError, AdapterError) as error:
        raise RefusedError(str(error)) from None
    given = order.given
    if given is None:
        given = tuple(name for name, value in request.inputs.items() if value is not None)
    request = request.model_copy(update={"inputs": inputs})
    order = order.model_copy(update={"adapter": adapter, "request": request, "given": given})
    _check_names(order)
    _check_constraints(order)
    return order


def _check_names(order: AcceptedRequest) -> None:
    """Refuse a misplaced input, a misspelt loop and every constraint that nothing enforces."""
    request, loop = order.request, order.adapter and order.adapter.loop
    if misplaced := next((key for key in request.unknown_keys if key in request.inputs), None):
        raise RefusedError(f'"{misplaced}" would have no effect where it is; it belongs in inputs')
    meant = [loop.task_type.casefold()] if loop and request.task_type not in ("SIMULATION", loop.task_type) else []
    if loop and difflib.get_close_matches(request.task_type.casefold(), meant, cutoff=_MISSPELT):
        raise RefusedError(
            f'{request.domain} has no loop called "{request.task_type}"; did you mean "{loop.task_type}"?'
        )
    enforced = [*([loop.tolerance] if loop else []), *(["max_iterations"] if order.loops else [])]
    for name in request.constraints:
        if name in enforced:
            continue
        if name in request.inputs:
            advice = "it belongs in inputs"
        elif loop and name == "max_iterations":
            advice = f'this task runs once, so remove it, or set task_type to "{loop.task_type}"'
        else:
            advice = suggest(name[:100], enforced, f"{request.domain} takes no constraints, so remove it")
        raise RefusedError(f"nothing would enforce constraints.{clip(name, 100)}; {advice}")


def _check_constraints(order: AcceptedRequest) -> None:
    if (loop := order.adapter and order.adapter.loop) is None:
        return
    constraints, greatest = order.constraints, loop.greatest_tolerance or math.inf
    if loop.tolerance in constraints and not _between(constraints[loop.tolerance], loop.least_tolerance, greatest):
        raise RefusedError(
            f"constraints.{loop.tolerance} must be a number from {loop.least_tolerance:g} to {greatest:g}"
        )
    rounds = constraints.get("max_iterations")
    if order.loops and not (_between(rounds, 1, limits.ROUNDS) and rounds == order.rounds):
        raise RefusedError(f"constraints.max_iterations must be a whole number from 1 to {limits.ROUNDS}")


def _between(value: object, least: float, greatest: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= greatest
