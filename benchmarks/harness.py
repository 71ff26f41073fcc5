"""What the benchmarks share: a Temporal server, a loopback model, and a process for each engine under test."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import httpx

from support.temporal_server import TemporalServer

HERE = Path(__file__).parent
ENVIRONMENTS = HERE.parent / ".peers"
PEERS = {
    "pydantic_ai": ("pydantic-ai-slim[openai,temporal]==2.82.0",),
    "langgraph": ("langgraph==1.3.6", "langgraph-checkpoint-sqlite==3.1.2", "langchain-openai==1.8.11"),
    "dbos": ("dbos==3.9.0", "openai==3.76.1"),
}
_PACKAGES = PEERS | {"kerf": ("kerf==0.1.2",)}
# The embedded server's default. The harness starts a server with the same tuning, but a worker takes it for a cluster.
_EMBEDDED_SETTINGS = {"CHAINWRIGHT_HEARTBEAT_TIMEOUT_SECONDS": "3"}


def clean_environment(folder: Path) -> None:
    """Keep the benchmark from reaching the developer's cluster, model or collector."""
    for name in os.environ.keys() - {"CHAINWRIGHT_TEMPORAL_BINARY"}:
        if name.startswith(("CHAINWRIGHT_", "TEMPORAL_", "OTEL_", "LANGSMITH_", "LANGCHAIN_", "DBOS")):
            del os.environ[name]
    os.environ["TEMPORAL_CONFIG_FILE"] = str(folder / "none.toml")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def python_for(name: str) -> str:
    """Return the Python that runs an engine. A peer gets a virtual environment, installed on first use."""
    if name not in _PACKAGES:
        return sys.executable
    folder, wanted = ENVIRONMENTS / name, "\n".join(_PACKAGES[name])
    done = folder / "installed"
    if not done.exists() or done.read_text() != wanted:
        print(f"installing {' '.join(_PACKAGES[name])}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *_PACKAGES[name]], check=True)
        done.write_text(wanted)
    return str(folder / "bin" / "python")


def spread(values: Sequence[float]) -> str:
    """Return the median, followed by the range."""
    return f"{median(values):,.1f} ({min(values):,.1f} to {max(values):,.1f})"


class EngineProcess:
    """One engine's process. engines/common.py describes its requests and answers."""

    def __init__(self, process: subprocess.Popen[str], folder: Path, log: Path) -> None:
        self.process, self.folder, self._log = process, folder, log

    def measure(self, **workload: int) -> dict[str, Any]:
        print(json.dumps(workload), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            sys.exit(f"an engine's process died:\n{self._log.read_text()[-3000:]}")
        return json.loads(line)


class Harness:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self._stack = folder, stack
        self._http = stack.enter_context(httpx.Client(trust_env=False))
        self.temporal = stack.enter_context(TemporalServer(folder / "temporal"))
        self.model_url = self._spawn([sys.executable, HERE / "loop_model.py"]).stdout.readline().strip()

    def start_engine(self, name: str, **environment: str) -> EngineProcess:
        folder = Path(tempfile.mkdtemp(prefix=name, dir=self.folder))
        known = {"BENCH_MODEL_URL": f"{self.model_url}/v1", "BENCH_TEMPORAL": self.temporal.address}
        known |= _EMBEDDED_SETTINGS
        with (log := folder.with_suffix(".log")).open("w") as errors:
            command = [python_for(name), HERE / "engines" / f"on_{name}.py"]
            process = self._spawn(command, cwd=folder, stderr=errors, env=os.environ | known | environment)
        return EngineProcess(process, folder, log)

    def set_model(self, *, seconds: float, calls: int) -> None:
        """Make the model take this long for each turn, and ask for this many tool calls."""
        self._http.put(self.model_url, json={"seconds": seconds, "calls": calls}).raise_for_status()

    def last_turn(self) -> int:
        return self._http.get(self.model_url).json()

    def _spawn(self, command: list[Any], **options: Any) -> subprocess.Popen[str]:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


@contextmanager
def open_harness() -> Iterator[Harness]:
    with tempfile.TemporaryDirectory(prefix="chainwright-bench-") as folder, ExitStack() as stack:
        clean_environment(Path(folder))
        yield Harness(Path(folder), stack)


class Targets:
    """Prints each figure beside its target, and all of them again at the end."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._missed = 0

    def check(
        self,
        what: str,
        value: float,
        *,
        most: float | None = None,
        least: float | None = None,
        below: float | None = None,
    ) -> None:
        if most is not None:
            met, target = value <= most, f"at most {most:.3g}"
        elif least is not None:
            met, target = value >= least, f"at least {least:.3g}"
        else:
            met, target = value < below, f"below {below:.3g}"
        self._missed += not met
        self.show(what, value, f"{target:<14}{'met' if met else 'MISSED'}")

    def show(self, what: str, value: float, target: str = "no target") -> None:
        self._lines.append(f"{what:<68}{value:>8.3f}  {target}")
        print(self._lines[-1], flush=True)

    def exit_if_missed(self) -> None:
        print("\nAll results", *self._lines, sep="\n", flush=True)
        if self._missed:
            sys.exit(f"Missed targets: {self._missed}.")
