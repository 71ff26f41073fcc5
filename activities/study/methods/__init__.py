"""The numerics of studies. They do no I/O, and depend only on a study and its trials.

Importing this package loads SciPy, which takes most of a second.
"""

from collections.abc import Sequence
from contextlib import suppress

from ....schemas.study import Calibration, Conclusion, Optimization, Study, Trial, Uncertainty
from . import calibration, estimates, optimization, uncertainty
from .log import Evaluate, OutOfEvaluationsError, TrialLog

__all__ = ["Evaluate", "conclude", "search"]


def search(study: Study, trials: Sequence[Trial], evaluate: Evaluate) -> None:
    """Choose the trials that follow `trials` and pass them to `evaluate`, until the study is over.

    `evaluate` may raise to pause the search. Called again with the trials finished by then, it chooses the same ones.
    """
    log = TrialLog(study.max_evaluations, trials, evaluate)
    with suppress(OutOfEvaluationsError):
        match study:
            case Optimization():
                optimization.search(study, log)
            case Calibration():
                calibration.search(study, log)
            case Uncertainty():
                uncertainty.search(study, log)


def conclude(study: Study, trials: Sequence[Trial]) -> Conclusion:
    """Return what the trials show, whether or not the study is over."""
    if all(trial.outputs is None for trial in trials):
        why = f"All {len(trials):,} trials failed. The first: {trials[0].error}" if trials else "No trial has finished."
        return Conclusion(summary=why, failed=True)
    match study:
        case Optimization():
            return optimization.conclude(study, trials)
        case Calibration():
            return estimates.conclude(study, trials)
        case Uncertainty():
            return uncertainty.conclude(study, trials)
