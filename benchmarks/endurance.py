"""One long agent loop with 32 KB results under `shift`: its time a turn and the worker's memory along the way."""

import sys
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
from harness import Targets, open_harness

RESULT_BYTES = 32 * 1024
TOKEN_LIMIT = 32_000
PARTS = 8


def measure(options: Namespace, targets: Targets) -> None:
    turns = options.turns
    print(f"{turns:,} turns with results of 32 KB and a token_limit of {TOKEN_LIMIT:,}, in {PARTS} parts")
    with ThreadPoolExecutor() as threads, open_harness() as harness:
        # A turn is two steps, so the default limit would end the run.
        settings = {"CHAINWRIGHT_MAX_STEPS": str(2 * turns + 10), "BENCH_TOKEN_LIMIT": str(TOKEN_LIMIT)}
        client = harness.start_engine("chainwright", **settings)
        if error := client.measure(turns=1, size=RESULT_BYTES).get("error"):
            sys.exit(error)
        # Only the worker's memory counts. The client gathers the run's record, which grows by design.
        worker, samples = psutil.Process(int((client.folder / "worker.pid").read_text())), [[] for _ in range(PARTS)]
        run = threads.submit(client.measure, turns=turns, size=RESULT_BYTES)
        while not wait([run], timeout=0.1).done:
            if (turn := harness.last_turn()) < turns:
                samples[turn * PARTS // turns].append((turn, time.perf_counter(), worker.memory_info().rss / 1e6))
    if error := run.result().get("error"):
        sys.exit(error)
    if any(not part or part[0][0] == part[-1][0] for part in samples):
        sys.exit(f"{turns} turns are too few to time each of {PARTS} parts; raise --turns.")
    times = [(last[1] - first[1]) * 1000 / (last[0] - first[0]) for first, *_, last in samples]
    peaks = [max(megabytes for *_, megabytes in part) for part in samples]
    print(f"  {run.result()['seconds']:.0f} s, {run.result()['bytes'] / 1e6:.0f} MB stored")
    print("  ms a turn:           " + "".join(f"{each:7.1f}" for each in times))
    print("  the worker's peak MB:" + "".join(f"{each:7.0f}" for each in peaks))
    # The first part fills the caches.
    targets.check(f"time a turn in the last part of {turns:,}, against the second", times[-1] / times[1], most=1.2)
    targets.check(f"memory in the last part of {turns:,} turns, against the second", peaks[-1] / peaks[1], most=1.1)
