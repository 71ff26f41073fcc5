"""`make bench`: one agent loop on Chainwright, a hand-written Temporal workflow, Pydantic AI, LangGraph and DBOS."""

import argparse
import sys
from statistics import median
from typing import Any

from harness import PEERS, EngineProcess, Harness, Targets, open_harness

RESULT_BYTES = 4096
SHORT, LONG = 40, 160
RUNS, STEPS = 200, 5

Answers = dict[str, list[dict[str, Any]]]


def interleaved(
    harness: Harness, engines: dict[str, EngineProcess], rounds: int, *workloads: dict[str, int]
) -> list[Answers]:
    """Run each workload on each engine, with another engine first in each round. An engine drops one that fails."""
    found: list[Answers] = [{name: [] for name in engines} for _ in workloads]
    names = list(engines)
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for name in names[number % len(names) :] + names[: number % len(names)]:
            for workload, answers in zip(workloads, found, strict=True):
                if not any("error" in each for each in answers[name]):
                    answers[name].append(engines[name].measure(**workload) | {"turn": harness.last_turn()})
    return found


def median_of(answers: list[dict[str, Any]], key: str) -> float | None:
    return None if "error" in answers[-1] else median(each[key] for each in answers)


def table_cells(answers: list[dict[str, Any]], turns: int) -> str:
    if "error" in answers[-1]:
        return f"fails at turn {answers[-1]['turn']}".rjust(36)
    times = sorted(each["seconds"] * 1000 / turns for each in answers)
    return f"{median(times):9.1f} {f'({times[0]:.0f} to {times[-1]:.0f})':<16}{median_of(answers, 'bytes') / 1e6:10.2f}"


def measure_loops(harness: Harness, engines: dict[str, EngineProcess], rounds: int, targets: Targets) -> None:
    short, long = interleaved(harness, engines, rounds, *({"turns": n, "size": RESULT_BYTES} for n in (SHORT, LONG)))
    print(f"\n{'':<12}" + "".join(f"{f'{n} turns: ms a turn':>20}{'MB':>16}" for n in (SHORT, LONG)))
    for name in engines:
        print(f"{name:<12}{table_cells(short[name], SHORT)}{table_cells(long[name], LONG)}")
    for name in engines:
        for answer in (short[name][-1], long[name][-1]):
            if "error" in answer:
                (sys.exit if name in ("chainwright", "baseline") else print)(f"{name}: {answer['error']}")
    ours = median_of(short["chainwright"], "seconds")
    for name, most in (("baseline", 1.3), ("pydantic_ai", 0.65)):
        if name in engines:
            targets.check(f"a turn, against {name}", ours / median_of(short[name], "seconds"), most=most)
    slower = median_of(long["chainwright"], "seconds") / LONG / (ours / SHORT)
    targets.check(f"a turn at {LONG} turns, against {SHORT}", slower, most=1.2)
    targets.check(f"MB stored at {LONG} turns", median_of(long["chainwright"], "bytes") / 1e6, most=1.5)


def measure_throughput(harness: Harness, engines: dict[str, EngineProcess], rounds: int, targets: Targets) -> None:
    pair = {name: engines[name] for name in ("chainwright", "baseline")}
    (answers,) = interleaved(harness, pair, rounds, {"runs": RUNS, "steps": STEPS})
    for name, each in answers.items():
        if "error" in each[-1]:
            sys.exit(f"{name}: {each[-1]['error']}")
    rates = {name: RUNS / median_of(each, "seconds") for name, each in answers.items()}
    print(f"\n{RUNS} runs of {STEPS} steps at once, a second: " + ", ".join(f"{k} {v:.1f}" for k, v in rates.items()))
    targets.check("runs a second, against the baseline", rates["chainwright"] / rates["baseline"], least=0.8)


def main() -> None:
    parts = {"loops": measure_loops, "throughput": measure_throughput}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--only", choices=parts)
    options, targets = parser.parse_args(), Targets()
    with open_harness() as harness:
        engines = {name: harness.start_engine(name) for name in ("chainwright", "baseline", *options.peers)}
        for engine in engines.values():
            # Imports, connections and the tools' processes are start-up, which is measured elsewhere.
            if error := engine.measure(turns=5, size=RESULT_BYTES).get("error"):
                sys.exit(error)
        for name, part in parts.items():
            if options.only in (None, name):
                part(harness, engines, options.rounds, targets)
    targets.exit_if_missed()


if __name__ == "__main__":
    main()
