"""Accepting or refusing a task request. The client does it before anything starts, and the worker again."""

import math

from ...schemas import limits
from ...schemas.errors import RefusedError
from ...schemas.order import Order
from ..simulation.laboratory import AdapterError, InputError, Laboratory


async def accepted(laboratory: Laboratory, order: Order) -> Order:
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
    order = order.model_copy(update={"adapter": adapter, "request": request.model_copy(update={"inputs": inputs})})
    _check_constraints(order)
    return order


def _check_constraints(order: Order) -> None:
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


def cautions(order: Order) -> list[str]:
    """What the request says that will have no effect."""
    if order.adapter is None:
        return []
    loop, request = order.adapter.loop, order.request
    read = [*([loop.tolerance] if loop else []), *(["max_iterations"] if order.loops else [])]
    others = f"this task reads only {' and '.join(read)}" if read else "this task reads no constraint"
    found = [
        f'the constraint "{name[:100]}" is not enforced: {others}' for name in request.constraints if name not in read
    ]
    if request.task_type != "SIMULATION" and not order.loops:
        hint = f'; its loop is "{loop.task_type}"' if loop else ""
        found.append(f'{request.domain} has no loop called "{request.task_type}", so it runs once{hint}')
    return found[:20]
