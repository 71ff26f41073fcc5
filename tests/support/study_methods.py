"""Runs a study's search against a plain function, with no Temporal server or adapter."""

import math

from chainwright.activities.study.methods import search
from chainwright.schemas.study import Trial


class PausedError(Exception):
    pass


def run_search(study, function, trials=(), pause_after=math.inf):
    """Return all trials once the search has ended, or has run `pause_after` new ones."""
    trials, stop = list(trials), len(trials) + pause_after

    def evaluate(candidates):
        for candidate in candidates:
            if len(trials) == stop:
                raise PausedError
            assert candidate.number == len(trials) + 1
            try:
                result = {"outputs": function(**candidate.inputs)}
            except ArithmeticError as error:
                result = {"error": str(error)}
            trials.append(Trial(**dict(candidate), **result))
        return trials[-len(candidates) :]

    try:
        search(study, tuple(trials), evaluate)
    except PausedError:
        assert len(trials) == stop
    return trials


def branin(x, y):
    """Return Branin's function, whose minimum is 0.397887."""
    valley = y - 5.1 * x**2 / (4 * math.pi**2) + 5 * x / math.pi - 6
    return {"cost": valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10}
