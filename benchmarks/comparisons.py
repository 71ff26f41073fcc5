"""The same workloads on Chainwright, on a hand-written Temporal workflow (the baseline) and on other engines."""

import sys
from argparse import Namespace
from collections.abc import Callable
from statistics import median
from typing import Any

from harness import PEERS, EngineProcess, Harness, Targets, spread

OURS, BASELINE = "chainwright", "baseline"
RESULT_BYTES = 4096
CHAIN_STEPS = 100
TURNS, STORED_TURNS = 40, 160
SLOW_TURNS, MODEL_SECONDS, CALLS_A_TURN = 5, 1, 3
STEPS_A_RUN = 5


class Comparisons:
    """The parts that compare engines. They share one server, and each engine starts when it is first needed."""

    def __init__(self, harness: Harness, options: Namespace, targets: Targets) -> None:
        self._harness, self._options, self._targets = harness, options, targets
        self._engines: dict[str, EngineProcess] = {}

    def steps(self) -> None:
        print(f"ms a step, in a chain of {CHAIN_STEPS} side effects that each append a line to a file")
        times = _summarize(self._seconds(["dbos"], runs=1, steps=CHAIN_STEPS), lambda s: s * 1000 / CHAIN_STEPS)
        self._targets.check("a quick side effect, against the baseline", times[OURS] / times[BASELINE], most=0.4)
        if "dbos" in times:
            self._targets.show("DBOS's quick side effect, against the baseline", times["dbos"] / times[BASELINE])
            self._targets.show("a quick side effect, against dbos", times[OURS] / times["dbos"])

    def turns(self) -> None:
        print(f"ms a turn, in an agent loop of {TURNS} turns with an instant model")
        times = _summarize(self._seconds(list(PEERS), turns=TURNS, size=RESULT_BYTES), lambda s: s * 1000 / TURNS)
        ours, limits = times.pop(OURS), {BASELINE: 0.9, "pydantic_ai": 0.65}
        for name, theirs in times.items():
            if name in limits:
                self._targets.check(f"a turn, against {name}", ours / theirs, most=limits[name])
            else:
                self._targets.show(f"a turn, against {name}", ours / theirs)

    def slow_model(self) -> None:
        print(
            f"ms added to a turn with a {MODEL_SECONDS} s model and {CALLS_A_TURN} tool calls, over {SLOW_TURNS} turns"
        )
        self._started(["pydantic_ai"])
        self._harness.set_model(seconds=MODEL_SECONDS, calls=CALLS_A_TURN)
        seconds = self._seconds(["pydantic_ai"], turns=SLOW_TURNS, size=RESULT_BYTES)
        self._harness.set_model(seconds=0, calls=1)
        added = _summarize(seconds, lambda s: (s / SLOW_TURNS - MODEL_SECONDS) * 1000)
        ours = added.pop(OURS)
        self._targets.show("time added to a turn with a slow model, against the baseline", ours / added.pop(BASELINE))
        for name, theirs in added.items():
            self._targets.check(f"time added to a turn with a slow model, against {name}", ours / theirs, below=1)

    def throughput(self) -> None:
        runs = self._options.runs
        print(f"runs a second, of {runs} at once with {STEPS_A_RUN} quick side effects each")
        rates = _summarize(self._seconds([], runs=runs, steps=STEPS_A_RUN), lambda s: runs / s)
        self._targets.check(
            f"the rate of {runs} runs at once, against the baseline", rates[OURS] / rates[BASELINE], least=1.3
        )

    def storage(self) -> None:
        """Sizes do not vary, so this takes one round."""
        print(f"MB stored by an agent loop of {STORED_TURNS} turns")
        stored = {}
        for name, engine in self._started(list(PEERS)).items():
            answer = engine.measure(turns=STORED_TURNS, size=RESULT_BYTES)
            if name in PEERS and "error" in answer:
                print(f"  {name:<12} fails at turn {self._harness.last_turn()}: {answer['error']}")
            else:
                stored[name] = _succeeded(name, answer)["bytes"] / 1e6
                print(f"  {name:<12} {stored[name]:.2f}")
        self._targets.check(f"MB stored at {STORED_TURNS} turns", stored[OURS], most=1.5)

    def _started(self, peers: list[str]) -> dict[str, EngineProcess]:
        """Return our engine, the baseline, and those of these peers that the options allow."""
        names = [OURS, BASELINE, *(name for name in peers if name in self._options.peers)]
        for name in names:
            if name not in self._engines:
                engine = self._engines[name] = self._harness.start_engine(name)
                # Imports, connections and the tools' processes are start-up, which is measured elsewhere.
                _succeeded(name, engine.measure(turns=5, size=RESULT_BYTES))
        return {name: self._engines[name] for name in names}

    def _seconds(self, peers: list[str], **workload: int) -> dict[str, list[float]]:
        """Time a workload on each engine, with another engine first in each round."""
        engines = self._started(peers)
        names, seconds = list(engines), {name: [] for name in engines}
        for number in range(self._options.rounds):
            for name in names[number % len(names) :] + names[: number % len(names)]:
                seconds[name].append(_succeeded(name, engines[name].measure(**workload))["seconds"])
        return seconds


def _succeeded(name: str, answer: dict[str, Any]) -> dict[str, Any]:
    if "error" in answer:
        sys.exit(f"{name}: {answer['error']}")
    return answer


def _summarize(seconds: dict[str, list[float]], convert: Callable[[float], float]) -> dict[str, float]:
    """Convert each time to the part's unit, print each engine's median and range, and return the medians."""
    figures = {name: list(map(convert, each)) for name, each in seconds.items()}
    for name, each in figures.items():
        print(f"  {name:<12} {spread(each)}")
    return {name: median(each) for name, each in figures.items()}
