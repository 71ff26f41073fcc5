"""`make bench`: one agent loop on Chainwright, a hand-written Temporal workflow, Pydantic AI, LangGraph and DBOS."""

import argparse
import sys
from statistics import median
from typing import Any

from arena import PEERS, Arena, Contender, Targets, arena

RESULT_BYTES = 4096
SHORT, LONG = 40, 160
RUNS, STEPS = 200, 5

Answers = dict[str, list[dict[str, Any]]]


def interleaved(ring: Arena, contenders: dict[str, Contender], rounds: int, *orders: dict[str, int]) -> list[Answers]:
    """Each round has every contender do every order, and begins with another one. One that fails an order drops it."""
    found: list[Answers] = [{name: [] for name in contenders} for _ in orders]
    names = list(contenders)
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for name in names[number % len(names) :] + names[: number % len(names)]:
            for order, answers in zip(orders, found, strict=True):
                if not any("error" in each for each in answers[name]):
                    answers[name].append(contenders[name].order(**order) | {"turn": ring.last_turn()})
    return found


def middle(answers: list[dict[str, Any]], key: str) -> float | None:
    return None if "error" in answers[-1] else median(each[key] for each in answers)


def cells(answers: list[dict[str, Any]], turns: int) -> str:
    if "error" in answers[-1]:
        return f"dies at turn {answers[-1]['turn']}".rjust(36)
    times = sorted(each["seconds"] * 1000 / turns for each in answers)
    return f"{median(times):9.1f} {f'({times[0]:.0f} to {times[-1]:.0f})':<16}{middle(answers, 'bytes') / 1e6:10.2f}"


def loops(ring: Arena, contenders: dict[str, Contender], rounds: int, targets: Targets) -> None:
    short, long = interleaved(ring, contenders, rounds, *({"turns": n, "size": RESULT_BYTES} for n in (SHORT, LONG)))
    print(f"\n{'':<12}" + "".join(f"{f'{n} turns: ms a turn':>20}{'MB':>16}" for n in (SHORT, LONG)))
    for name in contenders:
        print(f"{name:<12}{cells(short[name], SHORT)}{cells(long[name], LONG)}")
    for name in contenders:
        for answer in (short[name][-1], long[name][-1]):
            if "error" in answer:
                (sys.exit if name in ("chainwright", "floor") else print)(f"{name}: {answer['error']}")
    ours = middle(short["chainwright"], "seconds")
    for name, most in (("floor", 1.3), ("pydantic_ai", 0.65)):
        if name in contenders:
            targets.check(f"a turn, against {name}", ours / middle(short[name], "seconds"), most=most)
    slower = middle(long["chainwright"], "seconds") / LONG / (ours / SHORT)
    targets.check(f"a turn at {LONG} turns, against {SHORT}", slower, most=1.2)
    targets.check(f"MB stored at {LONG} turns", middle(long["chainwright"], "bytes") / 1e6, most=1.5)


def throughput(ring: Arena, contenders: dict[str, Contender], rounds: int, targets: Targets) -> None:
    pair = {name: contenders[name] for name in ("chainwright", "floor")}
    (answers,) = interleaved(ring, pair, rounds, {"runs": RUNS, "steps": STEPS})
    for name, each in answers.items():
        if "error" in each[-1]:
            sys.exit(f"{name}: {each[-1]['error']}")
    rates = {name: RUNS / middle(each, "seconds") for name, each in answers.items()}
    print(f"\n{RUNS} runs of {STEPS} steps at once, a second: " + ", ".join(f"{k} {v:.1f}" for k, v in rates.items()))
    targets.check("runs a second, against the floor", rates["chainwright"] / rates["floor"], least=0.8)


def main() -> None:
    parts = {"loops": loops, "throughput": throughput}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--only", choices=parts)
    options, targets = parser.parse_args(), Targets()
    with arena() as ring:
        contenders = {name: ring.contender(name) for name in ("chainwright", "floor", *options.peers)}
        for contender in contenders.values():
            # Imports, connections and the tools' processes are start-up, which is measured elsewhere.
            if error := contender.order(turns=5, size=RESULT_BYTES).get("error"):
                sys.exit(error)
        for name, part in parts.items():
            if options.only in (None, name):
                part(ring, contenders, options.rounds, targets)
    targets.conclude()


if __name__ == "__main__":
    main()
