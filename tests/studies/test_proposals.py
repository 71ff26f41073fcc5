"""What a proposer is told, and which of its proposals become trials."""

import pytest

from chainwright.activities.simulation_task.proposals import judge_proposals, proposer_input
from chainwright.schemas.formats.simulation_task import SimulationRequest
from chainwright.schemas.study import Choices, Optimization, Proposals, Range, Trial
from chainwright.schemas.values import Value

VARY = {"x": Range(low=-1, high=1), "bolts": Range(low=1, high=9, integer=True), "gear": Choices(choices=(1, "low"))}
STUDY = Optimization(kind="OPTIMIZATION", vary=VARY, output="cost", max_evaluations=3)
TRIED = {"x": 0.0, "bolts": 2, "gear": 1}


def trial(number, cost):
    return Trial(number=number, round=1, method="proposer", inputs=TRIED, outputs={"cost": cost})


@pytest.mark.parametrize(
    ("proposal", "why"),
    [
        ({"gear": 1.0, "bolts": 2.0, "x": -0.0}, "it is the same as trial 1"),
        (TRIED | {"x": 1.01}, "x must be a number from -1 to 1"),
        (TRIED | {"x": "0.5"}, "x must be a number from -1 to 1"),
        (TRIED | {"x": True}, "x must be a number from -1 to 1"),
        (TRIED | {"bolts": 2.5}, "bolts must be a whole number from 1 to 9"),
        (TRIED | {"gear": True}, 'gear must be one of [1, "low"]'),
        (TRIED | {"x": 1, "cost": -99}, "it must be an object with exactly the keys x, bolts, gear"),
        ({"x": 1}, "it must be an object with exactly the keys x, bolts, gear"),
        (None, "it must be an object with exactly the keys x, bolts, gear"),
    ],
)
def test_a_proposal_is_refused_with_the_reason(proposal, why):
    judged = judge_proposals(STUDY, [trial(1, 5)], Value("json", [proposal]), 2)

    assert (judged.accepted, [each["why"] for each in judged.refused]) == ((), [why])


def test_proposals_count_once_and_only_up_to_the_bound():
    proposed = [TRIED | {"bolts": bolts} for bolts in (3, 3, 4, 5, 6)]

    judged = judge_proposals(STUDY, [trial(1, 5)], Value("json", proposed), 2)

    assert [(each.number, each.inputs["bolts"]) for each in judged.accepted] == [(2, 3), (3, 4)]


def test_text_is_read_as_json():
    assert judge_proposals(STUDY, [], Value("string", '[{"x": 1, "bolts": 1, "gear": "low"}]'), 1).accepted
    assert "a JSON list" in judge_proposals(STUDY, [], Value("string", "The best is x = 1."), 1).refused[0]["why"]


@pytest.mark.parametrize(("count", "shown"), [(200, [*range(1, 201)]), (1000, [*range(1, 51), *range(851, 1001)])])
def test_a_long_study_shows_its_best_and_its_latest_trials(count, shown):
    request = SimulationRequest(objective="Least cost", domain="BOWL")

    given = proposer_input(request, STUDY, [trial(number, number) for number in range(1, count + 1)], Proposals())

    assert [each["outputs"]["cost"] for each in given["trials"]] == shown
