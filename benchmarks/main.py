"""`make bench`: run the named parts, print each figure beside its target, and exit with 1 on a miss."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import batch
import commands
import endurance
import journal_reads
import parallel
import reading
import search_quality
import studies
from comparisons import Comparisons
from harness import PEERS, Targets, clean_environment, open_harness

COMPARISONS = {
    "steps": Comparisons.steps,
    "turns": Comparisons.turns,
    "slow-model": Comparisons.slow_model,
    "storage": Comparisons.storage,
    "throughput": Comparisons.throughput,
}
OTHER_PARTS = {
    "journal": journal_reads.measure,
    "batch": batch.compare_with_kerf,
    "commands": commands.start_up,
    "parallel": parallel.measure,
    "endurance": endurance.measure,
    "search": search_quality.measure,
    "studies": studies.measure,
    "waiting": commands.waiting,
    "reading": reading.measure,
    "batch-memory": batch.measure_memory,
}
PARTS = [*COMPARISONS, *OTHER_PARTS]
ONLY_ON_REQUEST = ("waiting", "reading", "batch-memory")
SIZES = {
    "--rounds": (3, "how often each time is measured"),
    "--runs": (200, "the runs at once of throughput"),
    "--lines": (200, "the lines of batch"),
    "--turns": (10_000, "the turns of endurance"),
    "--trials": (1_000, "the trials of each of the studies"),
    "--waiting": (2_000, "the open asks of waiting and reading"),
    "--past-runs": (10_000, "the ended runs of reading"),
    "--steps": (2_000, "the steps of the run that reading shows"),
    "--long-lines": (10_000, "the lines of batch-memory"),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    default = [name for name in PARTS if name not in ONLY_ON_REQUEST]
    parser.add_argument(
        "parts", nargs="*", default=default, help=f"of {', '.join(PARTS)}; by default all but the last three"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    for flag, (size, meaning) in SIZES.items():
        parser.add_argument(flag, type=positive, default=size, help=f"{meaning} (default {size:,})")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    return options


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def run_part(name: str, part: Callable[[], None]) -> None:
    print(f"\n== {name}")
    started = time.monotonic()
    part()
    print(f"({time.monotonic() - started:.0f} s, load average {os.getloadavg()[0]:.1f})")


def main() -> None:
    options, targets = parse_options(), Targets()
    sys.stdout.reconfigure(line_buffering=True)
    print(f"Times are medians of {options.rounds} rounds, with the range.")
    if compared := [name for name in COMPARISONS if name in options.parts]:
        with open_harness() as harness:
            comparisons = Comparisons(harness, options, targets)
            for name in compared:
                run_part(name, partial(COMPARISONS[name], comparisons))
    with tempfile.TemporaryDirectory(prefix="chainwright-bench-") as folder:
        clean_environment(Path(folder))
        for name, part in OTHER_PARTS.items():
            if name in options.parts:
                run_part(name, partial(part, options, targets))
    targets.exit_if_missed()


if __name__ == "__main__":
    main()
