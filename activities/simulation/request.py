"""Accepts or refuses a simulation request. The client does this before anything starts, and the worker again."""

import difflib
import math
from typing import TYPE_CHECKING

from ...schemas import limits
from ...schemas.errors import RefusedError
from ...schemas.simulation import Loop
from ...schemas.simulation_contracts import AcceptedRequest
from ...schemas.text import clip
from ..tools.errors import suggest
from .adapter import AdapterError, InputError

if TYPE_CHECKING:
    # `chainwright validate` imports this module, and needs none of the code that runs adapters.
    from .registry import AdapterRegistry

# A `task_type` that is this similar to the name of the adapter's loop is taken for a typo.
_TYPO_SIMILARITY = 0.8


async def accept_request(adapters: "AdapterRegistry", draft: AcceptedRequest) -> AcceptedRequest:
    """Return the request with its adapter and normalised inputs, or raise `RefusedError`.

    A request for a domain that has no adapter is accepted, so that it ends as `BLOCKED`.
    """
    request = draft.request
    for field, claimed, actual in (
        ("authorized_principal", request.authorized_principal, draft.caller.principal),
        ("network_scope", request.network_scope, draft.caller.scope),
    ):
        if claimed is not None and claimed != actual:
            raise RefusedError(f'{field} is "{claimed[:100]}", but yours is "{actual}"; correct it or leave it out')
    if (adapter := await adapters.spec(request.domain)) is None:
        return draft.replace(adapter=None)
    try:
        inputs = await adapters.normalise(request.domain, request.inputs)
    except (InputError, AdapterError) as error:
        raise RefusedError(str(error)) from None
    if misplaced := next((key for key in request.unknown_keys if key in inputs), None):
        raise RefusedError(f'"{misplaced}" would have no effect where it is; it belongs in inputs')
    given = draft.given
    if given is None:
        given = tuple(name for name, value in request.inputs.items() if value is not None)
    accepted = draft.replace(adapter=adapter, request=request.replace(inputs=inputs), given=given)
    if adapter.loop:
        _check_task_type(accepted, adapter.loop)
    _check_constraint_names(accepted, adapter.loop)
    if adapter.loop:
        _check_constraint_values(accepted, adapter.loop)
    return accepted


def _check_task_type(accepted: AcceptedRequest, loop: Loop) -> None:
    domain, task_type = accepted.request.domain, accepted.request.task_type
    if task_type in ("SIMULATION", loop.task_type):
        return
    if difflib.get_close_matches(task_type.casefold(), [loop.task_type.casefold()], cutoff=_TYPO_SIMILARITY):
        raise RefusedError(f'{domain} has no loop called "{task_type}"; did you mean "{loop.task_type}"?')


def _check_constraint_names(accepted: AcceptedRequest, loop: Loop | None) -> None:
    """Refuse a constraint that nothing would enforce."""
    request = accepted.request
    enforced = [*([loop.tolerance] if loop else []), *(["max_iterations"] if accepted.loops else [])]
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


def _check_constraint_values(accepted: AcceptedRequest, loop: Loop) -> None:
    least, greatest = loop.least_tolerance, loop.greatest_tolerance or math.inf
    if not _is_between(accepted.tolerance, least, greatest):
        raise RefusedError(f"constraints.{loop.tolerance} must be a number from {least:g} to {greatest:g}")
    rounds = accepted.constraints.get("max_iterations")
    if accepted.loops and not (_is_between(rounds, 1, limits.ROUNDS) and rounds == accepted.rounds):
        raise RefusedError(f"constraints.max_iterations must be a whole number from 1 to {limits.ROUNDS}")


def _is_between(value: object, least: float, greatest: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= greatest
