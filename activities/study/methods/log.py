"""`TrialLog`, through which a search runs its trials, and replays those that finished before it was paused."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from ....schemas.study import Candidate, Inputs, Trial

Evaluate = Callable[[list[Candidate]], list[Trial]]
"""Runs the candidates, at once if it likes, and returns their trials in the same order."""


class OutOfEvaluationsError(Exception):
    """The search asked for more trials than it may have."""


def trial_key(inputs: Inputs) -> str:
    return json.dumps(inputs, sort_keys=True)


class TrialLog:
    """A study's trials as its search sees them.

    A search works in rounds, and a round depends only on the trials before it. So the trials of the last round are
    hidden at first, and the search finds them again as it repeats that round.
    """

    def __init__(self, limit: int, finished: Sequence[Trial], evaluate: Evaluate) -> None:
        self.limit = limit
        self.round = finished[-1].round if finished else 0
        self.trials: list[Trial] = []
        self._evaluate = evaluate
        self._by_inputs: dict[str, Trial] = {}
        self._hidden = deque(trial for trial in finished if trial.round == self.round)
        self._add(trial for trial in finished if trial.round != self.round)

    def next_round(self) -> None:
        self.reveal()
        self.round += 1

    def has_tried(self, inputs: Inputs) -> bool:
        return trial_key(inputs) in self._by_inputs

    def run(self, batch: Sequence[Inputs], method: str) -> list[Trial]:
        """Return a trial for each of the inputs, and run only those that have not been tried."""
        keys = [trial_key(inputs) for inputs in batch]
        for key in keys:
            if self._hidden and key not in self._by_inputs and len(self.trials) < self.limit:
                # Another machine's rounding, or a higher limit, can take the replay elsewhere. No trial is lost by it.
                self.reveal(1 if key == trial_key(self._hidden[0].inputs) else None)
        new = {key: inputs for key, inputs in zip(keys, batch, strict=True) if key not in self._by_inputs}
        self.append(list(new.values()), method)
        return [self._by_inputs[key] for key in keys]

    def append(self, batch: Sequence[Inputs], method: str) -> None:
        """Run a trial for each of the inputs, repeated or not. Raises `OutOfEvaluationsError` if some do not fit."""
        fitting = batch[: max(self.limit - len(self.trials), 0)]
        candidates = [
            Candidate(number=number, round=self.round, method=method, inputs=inputs)
            for number, inputs in enumerate(fitting, len(self.trials) + 1)
        ]
        if candidates:
            self._add(self._evaluate(candidates))
        if len(fitting) < len(batch):
            raise OutOfEvaluationsError

    def reveal(self, count: int | None = None) -> None:
        """Add the next hidden trials, or all of them, to `trials`."""
        self._add([self._hidden.popleft() for _ in range(count or len(self._hidden))])

    def _add(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            self.trials.append(trial)
            self._by_inputs[trial_key(trial.inputs)] = trial
