"""`make bench-batch`: a batch against kerf's on the same project and model, and the memory that a long one takes.

kerf 0.1.2 is installed in a scratch environment and makes the project. The model is a shell script named `claude` that
takes 200 ms, and its folder is all of the PATH, so no real one can be found.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

KERF = "kerf==0.1.2"
CHAINWRIGHT = Path(sysconfig.get_path("scripts"), "chainwright")
TARGET_SHARE = 1 / 3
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

    def install_kerf(self) -> Path:
        subprocess.run([sys.executable, "-m", "venv", self.folder / "kerf"], check=True)
        subprocess.run([self.folder / "kerf/bin/pip", "install", "-q", "--disable-pip-version-check", KERF], check=True)
        return self.folder / "kerf/bin/kerf"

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
    print(f"{name:<34}{seconds:>7.1f} s ({spread}); CPU ms a line: {', '.join(cpu)}", flush=True)
    return seconds


def compare_with_kerf(bench: BatchBenchmark, kerf: Path, lines: int, count: int) -> list[str]:
    """Time both programs on the same batch, and return the targets that were missed."""
    cold, theirs, ours = bench.batch(CHAINWRIGHT, lines, {}), [], []
    for _ in range(count):
        theirs.append(bench.batch(kerf, lines, {}))
        ours.append(bench.batch(CHAINWRIGHT, lines, bench.services()))
    print(f"{lines:,} lines, medians of {count}, load {os.getloadavg()[0]:.1f}")
    slow = _row("kerf", lines, theirs)
    share = _row("Chainwright", lines, ours) / slow
    _row("Chainwright's very first command", lines, [cold])
    print(f"share of kerf's time: {share:.2f}, and {cold.seconds / slow:.2f} with the server's start\n")
    return [f"{share:.2f} of kerf's time is more than a third"] if share > TARGET_SHARE else []


def measure_memory(bench: BatchBenchmark, lines: int) -> list[str]:
    """Watch memory during one long batch, and return the targets that were missed."""
    measured, missed = bench.batch(CHAINWRIGHT, lines, bench.services(), "--id", "long"), []
    _row(f"Chainwright, {lines:,} lines", lines, [measured])
    print("highest resident MB in each quarter of the time")
    for name, samples in measured.megabytes.items():
        quarters = [max(samples[len(samples) * n // 4 : len(samples) * (n + 1) // 4 + 1]) for n in range(4)]
        print(f"  {name:<10}" + "".join(f"{each:>7.0f}" for each in quarters))
        if name != "server" and quarters[3] - quarters[1] > FLAT_MB:
            missed.append(f"the {name}'s memory grew by {quarters[3] - quarters[1]:.0f} MB")
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=200, help="against kerf")
    parser.add_argument("--trials", type=int, default=3, help="against kerf; 0 leaves that out")
    parser.add_argument("--long", type=int, default=10_000, help="lines of the long batch; 0 leaves it out")
    options = parser.parse_args()
    if options.lines < 1 or min(options.trials, options.long) < 0:
        parser.error("--lines must be at least 1, and the others at least 0")
    with tempfile.TemporaryDirectory(prefix="chainwright-batch-") as folder:
        bench = BatchBenchmark(Path(folder))
        bench.command(kerf := bench.install_kerf(), "init")
        try:
            missed = compare_with_kerf(bench, kerf, options.lines, options.trials) if options.trials else []
            missed += measure_memory(bench, options.long) if options.long else []
        finally:
            bench.command(CHAINWRIGHT, "down")
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
