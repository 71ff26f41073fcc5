"""Accepts or refuses a simulation request. The client does this before anything starts, and the worker again."""

import difflib
import math
from typing import TYPE_CHECKING

from ...schemas import limits
from ...schemas.errors import RefusedError
from ...schemas.formats.simulation_task import SimulationRequest
from ...schemas.formats.study import STUDY_FORMATS, Constraints, StudyConstraints, constraints_format
from ...schemas.simulation import Loop
from ...schemas.simulation_contracts import AcceptedRequest
from ..tools.errors import suggest
from .adapter import AdapterError, InputError
from .study_request import ConstraintError, accept_study, requirements

if TYPE_CHECKING:
    # `chainwright validate` imports this module, and needs none of the code that runs adapters.
    from .registry import AdapterRegistry

# A `task_type` that is this similar to the name of the adapter's loop is taken for a typo.
_TYPO_SIMILARITY = 0.8
_UNENFORCED = "nothing would enforce {name}; {problem}"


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
    given = draft.given
    if given is None:
        given = tuple(name for name, value in request.inputs.items() if value is not None)
    accepted = draft.replace(adapter=adapter, given=given)
    written = constraints_format(request.task_type, request.constraints).model_validate(request.constraints)
    if not isinstance(written, StudyConstraints):
        _check_task_type(request, adapter.loop)
    try:
        if isinstance(written, StudyConstraints):
            study, inputs = await accept_study(adapters, adapter, request, written)
            accepted = accepted.replace(study=study)
        else:
            inputs = await adapters.normalise(request.domain, request.inputs)
            accepted = accepted.replace(require=requirements(adapter, written))
    except (InputError, AdapterError) as error:
        raise RefusedError(str(error)) from None
    names = {*inputs, *adapter.input_schema.get("properties", ())}
    if misplaced := next((key for key in request.unknown_keys if key in names), None):
        raise RefusedError(f'"{misplaced}" would have no effect where it is; it belongs in inputs')
    accepted = accepted.replace(request=request.replace(inputs=inputs))
    _check_constraint_names(accepted, adapter.loop, written, names)
    if adapter.loop:
        _check_constraint_values(accepted, adapter.loop)
    return accepted


def _check_task_type(request: SimulationRequest, loop: Loop | None) -> None:
    """Refuse a request that is no study, if it was meant as one or as the adapter's loop."""
    domain, task_type = request.domain, request.task_type
    for kind, study in STUDY_FORMATS.items():
        if study.main_key in request.constraints and not (loop and loop.tolerance == study.main_key):
            raise ConstraintError((study.main_key,), f'for a study, set task_type to "{kind}"', _UNENFORCED)
    if task_type in ("SIMULATION", loop and loop.task_type):
        return
    if study := STUDY_FORMATS.get(task_type):
        needs = f'needs "{study.main_key}" for {task_type}; add it, or remove task_type to run once'
        raise ConstraintError((), needs)
    if loop and difflib.get_close_matches(task_type.casefold(), [loop.task_type.casefold()], cutoff=_TYPO_SIMILARITY):
        raise RefusedError(f'{domain} has no loop called "{task_type}"; did you mean "{loop.task_type}"?')


def _check_constraint_names(
    accepted: AcceptedRequest, loop: Loop | None, written: Constraints, inputs: set[str]
) -> None:
    """Refuse a constraint that nothing would enforce."""
    request = accepted.request
    enforced = [*([loop.tolerance] if loop else []), *(["max_iterations"] if accepted.loops else [])]
    enforced += type(written).model_fields
    for name in request.constraints:
        if name in enforced:
            continue
        if name in inputs:
            advice = "it belongs in inputs"
        elif loop and name == "max_iterations" and not accepted.study:
            advice = f'this task runs once, so remove it, or set task_type to "{loop.task_type}"'
        else:
            advice = suggest(name[:100], enforced, "")
        raise ConstraintError((name,), advice, _UNENFORCED)


def _check_constraint_values(accepted: AcceptedRequest, loop: Loop) -> None:
    least, greatest = loop.least_tolerance, loop.greatest_tolerance or math.inf
    if not _is_between(accepted.tolerance, least, greatest):
        raise RefusedError(f"constraints.{loop.tolerance} must be a number from {least:g} to {greatest:g}")
    rounds = accepted.constraints.get("max_iterations")
    if accepted.loops and not (_is_between(rounds, 1, limits.ROUNDS) and rounds == accepted.rounds):
        raise RefusedError(f"constraints.max_iterations must be a whole number from 1 to {limits.ROUNDS}")


def _is_between(value: object, least: float, greatest: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= greatest
