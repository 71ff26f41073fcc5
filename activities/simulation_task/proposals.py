"""What a proposer is told, and which of its proposals become trials. Nothing else that it says has any effect."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ...compiler.source.document import parse_json
from ...schemas.errors import RefusedError
from ...schemas.formats.simulation_task import SimulationRequest
from ...schemas.formats.study import float_to_int
from ...schemas.study import Candidate, Choices, Inputs, Optimization, Proposals, Range, Trial
from ...schemas.text import clip
from ...schemas.values import Value
from ..simulation.results import is_number

# Each round's input is stored, and a model has to read it, so it cannot grow with the study.
_SHOWN_TRIALS, _SHOWN_BEST = 200, 50
_SHOWN_REFUSALS = 10
_PROPOSAL_CHARS = 300


def proposer_input(
    request: SimulationRequest, study: Optimization, trials: Sequence[Trial], last: Proposals
) -> dict[str, Any]:
    def rank(trial: Trial) -> tuple[float, float]:
        if trial.outputs is None:
            return math.inf, 0
        return study.miss(trial.outputs), trial.outputs[study.output] * (-1 if study.maximize else 1)

    best = {trial.number for trial in sorted(trials, key=rank)[:_SHOWN_BEST]}
    latest = [trial.number for trial in trials if trial.number not in best][_SHOWN_BEST - _SHOWN_TRIALS :]
    return {
        "objective": request.objective,
        "inputs": request.inputs,
        "vary": {name: axis.model_dump(mode="json", exclude_defaults=True) for name, axis in study.vary.items()},
        "maximize" if study.maximize else "minimize": study.output,
        "require": {name: each.model_dump(exclude_none=True) for name, each in study.require.items()},
        "trials": [
            {"inputs": trial.inputs, "error": trial.error}
            if trial.outputs is None
            else {"inputs": trial.inputs, "outputs": trial.outputs, "feasible": not study.miss(trial.outputs)}
            for trial in (trials[number - 1] for number in sorted((*best, *latest)))
        ],
        "refused": list(last.refused),
        "evaluations_left": study.max_evaluations - len(trials),
    }


def judge_proposals(study: Optimization, trials: Sequence[Trial], output: Value, round_number: int) -> Proposals:
    """Return the proposals that are in range, new and within the budget, and the reasons for refusing the others."""
    if not isinstance(proposed := _as_json(output), list):
        return Proposals(refused=(_refusal(proposed, "the output must be a JSON list of objects of inputs"),))
    tried = {_key(trial.inputs): trial.number for trial in trials}
    accepted: list[Candidate] = []
    refused: list[dict[str, str]] = []
    for proposal in proposed:
        if (number := len(trials) + len(accepted) + 1) > study.max_evaluations:
            break
        try:
            inputs = _checked(study, proposal)
            if (earlier := tried.setdefault(_key(inputs), number)) != number:
                raise ValueError(f"it is the same as trial {earlier}")
        except ValueError as error:
            refused += [_refusal(proposal, str(error))] if len(refused) < _SHOWN_REFUSALS else []
        else:
            accepted.append(Candidate(number=number, round=round_number, method="proposer", inputs=inputs))
    return Proposals(accepted=tuple(accepted), refused=tuple(refused))


def _as_json(output: Value) -> Any:
    """Return the proposer's output as data. Text, or a conversation's last message, is read as JSON if it is that."""
    data = output.data
    if output.type == "chat_history":
        data = data.messages[-1].content if data.messages else ""
    if isinstance(data, str):
        with suppress(RefusedError):
            return parse_json(data, "the output")
    return data


def _checked(study: Optimization, proposal: Any) -> Inputs:
    if not isinstance(proposal, dict) or proposal.keys() != study.vary.keys():
        raise ValueError(f"it must be an object with exactly the keys {', '.join(study.vary)}")
    return {name: _checked_value(name, axis, proposal[name]) for name, axis in study.vary.items()}


def _checked_value(name: str, axis: Range | Choices, value: Any) -> Any:
    if isinstance(axis, Choices):
        for choice in axis.choices:
            if _key(float_to_int(choice)) == _key(float_to_int(value)):
                return choice
        raise ValueError(f"{name} must be one of {_key(axis.choices)}")
    if not (is_number(value) and axis.low <= value <= axis.high) or (axis.integer and value != int(value)):
        raise ValueError(f"{name} must be a {'whole ' * axis.integer}number from {axis.low:g} to {axis.high:g}")
    # Adding zero turns -0.0 into 0.0, which would otherwise pass for a new value.
    return int(value) if axis.integer else value + 0.0


def _key(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _refusal(proposal: Any, why: str) -> dict[str, str]:
    return {"proposal": clip(_key(proposal), _PROPOSAL_CHARS), "why": clip(why, _PROPOSAL_CHARS)}
