"""A batch against kerf's on the same project and model, and the memory that a long one takes.

kerf 0.1.2 has an environment of its own, and makes the project. The model is a shell script named `claude` that
takes 200 ms, and its folder is all of the PATH, so no real one can be found.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from harness import Targets, python_for

CHAINWRIGHT = Path(sysconfig.get_path("scripts"), "chainwright")
FLAT_MB = 10
"""How much the last quarter's memory may exceed the second's. The first quarter fills the caches."""
SAMPLE_SECONDS = 0.5

# kerf gives the prompt as an argument, and shares the batch's own standard input, which must be left alone.
CLAUDE = r"""#!/bin/sh
prompt="$*"
case "$prompt" in *ticket-*) ;; *) prompt=$(/bin/cat) ;; esac
number=${prompt##*ticket-}
number=${number%%.*}
echo "$number" >> "$CALL_LOG"
/bin/sleep 0.2
printf '{"type": "result", "result": "{\\"summary\\": \\"%s\\"}"}\n' "$number"
"""


@dataclass
class BatchMeasurement:
    seconds: float
    cpu: dict[str, float]
    megabytes: dict[str, list[float]]


class BatchBenchmark:
    def __init__(self, folder: Path) -> None:
        self.folder, self.project, self.calls = folder, folder / "project", folder / "calls"
        self.kerf = Path(python_for("kerf")).with_name("kerf")
        self.project.mkdir()
        (folder / "bin").mkdir()
        (folder / "bin/claude").write_text(CLAUDE)
        (folder / "bin/claude").chmod(0o755)
        self.environment = {name: os.environ[name] for name in ("HOME", "XDG_CACHE_HOME") if name in os.environ}
        self.environment |= {
            "PATH": str(folder / "bin"),
            "CALL_LOG": str(self.calls),
            "TEMPORAL_CONFIG_FILE": str(folder / "none.toml"),
            "CHAINWRIGHT_TEMPORAL_BINARY": os.environ.get(
                "CHAINWRIGHT_TEMPORAL_BINARY", shutil.which("temporal") or ""
            ),
        }

    def command(self, *words: str | Path) -> str:
        done = subprocess.run(words, cwd=self.project, env=self.environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(map(str, words))} failed:\n{done.stderr}")
        return done.stdout

    def services(self) -> dict[str, psutil.Process]:
        up = json.loads(self.command(CHAINWRIGHT, "up", "--json"))
        return {name: psutil.Process(up[f"{name}_pid"]) for name in ("worker", "server")}

    def batch(self, program: Path, lines: int, services: dict[str, psutil.Process], *flags: str) -> BatchMeasurement:
        given, results = self.folder / "lines.jsonl", self.folder / "results.jsonl"
        given.write_text("".join(json.dumps({"input": f"About  ticket-{n}. It broke."}) + "\n" for n in range(lines)))
        self.calls.write_text("")
        before, own = {name: _cpu(each) for name, each in services.items()}, os.times()
        with given.open() as stdin, results.open("w") as stdout:
            started = time.monotonic()
            words = [program, "run", "summarize", "--batch", *flags]
            process = subprocess.Popen(words, cwd=self.project, env=self.environment, stdin=stdin, stdout=stdout)
            megabytes = _sample(process, {"command": psutil.Process(process.pid), **services})
            seconds = time.monotonic() - started
        cpu = {"command": sum(os.times()[2:4]) - sum(own[2:4])}
        cpu |= {name: _cpu(each) - before[name] for name, each in services.items()}
        expected = [str(number) for number in range(lines)]
        if [json.loads(line).get("summary") for line in results.read_text().splitlines()] != expected:
            sys.exit(f"{program.name} gave wrong results, starting with:\n{results.read_text()[:1_000]}")
        if sorted(self.calls.read_text().split()) != sorted(expected):
            sys.exit(f"{program.name} did not call the model once for each line")
        return BatchMeasurement(seconds, cpu, megabytes)


def _cpu(process: psutil.Process) -> float:
    """Return the processor seconds, including children that have ended, such as the model."""
    return sum(process.cpu_times()[:4])


def _sample(command: subprocess.Popen[bytes], watched: dict[str, psutil.Process]) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in watched}
    while command.returncode is None:
        for name, process in watched.items():
            if resident := process.memory_info().rss:
                samples[name].append(resident / 1e6)
        with suppress(subprocess.TimeoutExpired):
            command.wait(SAMPLE_SECONDS)
    return samples


def _row(name: str, lines: int, trials: list[BatchMeasurement]) -> float:
    seconds = statistics.median(each.seconds for each in trials)
    spread = f"{min(each.seconds for each in trials):.1f} to {max(each.seconds for each in trials):.1f}"
    cpu = [f"{part} {statistics.median(t.cpu[part] for t in trials) / lines * 1_000:.0f}" for part in trials[0].cpu]
    print(f"  {name:<34}{seconds:>7.1f} s ({spread}); CPU ms a line: {', '.join(cpu)}", flush=True)
    return seconds


@contextmanager
def _kerf_project() -> Iterator[BatchBenchmark]:
    with tempfile.TemporaryDirectory(prefix="chainwright-batch-") as folder:
        bench = BatchBenchmark(Path(folder))
        bench.command(bench.kerf, "init")
        try:
            yield bench
        finally:
            bench.command(CHAINWRIGHT, "down")


def compare_with_kerf(options: Namespace, targets: Targets) -> None:
    """Time both programs on the same batch. kerf mostly sleeps and its time hardly varies, so it runs once."""
    lines = options.lines
    print(f"a batch of {lines:,} lines with a model that takes 200 ms")
    with _kerf_project() as bench:
        cold = _row("Chainwright's very first command", lines, [bench.batch(CHAINWRIGHT, lines, {})])
        theirs = _row("kerf", lines, [bench.batch(bench.kerf, lines, {})])
        trials = [bench.batch(CHAINWRIGHT, lines, bench.services()) for _ in range(options.rounds)]
    targets.check(f"a batch of {lines:,} lines, against kerf", _row("Chainwright", lines, trials) / theirs, most=1 / 3)
    targets.show("the same with the server's first start", cold / theirs)


def measure_memory(options: Namespace, targets: Targets) -> None:
    """Watch memory during one long batch."""
    with _kerf_project() as bench:
        measured = bench.batch(CHAINWRIGHT, options.long_lines, bench.services(), "--id", "long")
    _row(f"Chainwright, {options.long_lines:,} lines", options.long_lines, [measured])
    print("highest resident MB in each quarter of the time")
    for name, samples in measured.megabytes.items():
        quarters = [max(samples[len(samples) * n // 4 : len(samples) * (n + 1) // 4 + 1]) for n in range(4)]
        print(f"  {name:<10}" + "".join(f"{each:>7.0f}" for each in quarters))
        if name != "server":
            targets.check(f"MB that the {name} grew by in a long batch", quarters[3] - quarters[1], most=FLAT_MB)
