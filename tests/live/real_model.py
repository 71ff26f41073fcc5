"""A small real model, SmolLM2-360M-Instruct, on two real servers. Run this file to set them up ahead of the tests.

Everything goes into `.live/` at the repository's root. Ollama converts the published weights, and llama-server reads
the file that it makes. The model's own chat template drops tools, so each server gets a template from this folder.
"""

import asyncio
import hashlib
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from filelock import FileLock

HERE = Path(__file__).resolve().parent
HOME = HERE.parents[1] / ".live"
MODEL = "smollm2"
SERVERS = ("llama-server", "ollama")

_REPOSITORY = "HuggingFaceTB/SmolLM2-360M-Instruct"
_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
# A prefix each: Ollama crashes when it finds llama.cpp's libraries beside its own.
_PACKAGES = {"ollama": "ollama", "llama-server": "llama.cpp"}
_WEIGHTS = HOME / f"{MODEL}.gguf"
_SCRATCH = HOME / "scratch"
_START_SECONDS = 120


@dataclass(frozen=True)
class RealModel:
    server: str
    base_url: str
    model: str = MODEL


def set_up():
    """Install whatever is missing. A step that was interrupted is done again."""
    HOME.mkdir(exist_ok=True)
    with FileLock(HOME / "lock"):
        for program, package in _PACKAGES.items():
            _once(program, f"{package} * cpu*", _install)
        _once("model", hashlib.sha256((HERE / "Modelfile").read_bytes()).hexdigest(), _import_model)
        shutil.rmtree(_SCRATCH, ignore_errors=True)


@contextmanager
def serve(server):
    with _ollama() if server == "ollama" else _llama_server() as origin:
        yield RealModel(server, f"{origin}/v1")


def _once(name, version, make):
    stamp = HOME / f"{name}.done"
    if not stamp.exists() or stamp.read_text() != version:
        print(f"Setting up {name} in {HOME}", flush=True)
        stamp.unlink(missing_ok=True)
        shutil.rmtree(HOME / name, ignore_errors=True)
        make(HOME / name, version)
        stamp.write_text(version)


def _install(prefix, spec):
    import rattler

    async def install():
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=_SCRATCH / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, prefix, cache_dir=_SCRATCH / "packages", execute_link_scripts=False, show_progress=False
        )

    asyncio.run(install())


def _import_model(store, _):
    from huggingface_hub import hf_hub_download

    for name in _FILES:
        hf_hub_download(_REPOSITORY, name, local_dir=_SCRATCH / _REPOSITORY.partition("/")[2])
    shutil.copy(HERE / "Modelfile", _SCRATCH)
    with _ollama() as origin:

        def ollama(*arguments):
            command = [_program("ollama"), *arguments]
            done = subprocess.run(command, env=_ollama_environ(origin), cwd=_SCRATCH, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"ollama {arguments[0]} failed: {done.stderr[-2000:]}")
            return done.stdout

        ollama("create", MODEL, "--quantize", "q8_0", "--file", "Modelfile")
        lines = ollama("show", MODEL, "--modelfile").splitlines()
    _WEIGHTS.unlink(missing_ok=True)
    _WEIGHTS.hardlink_to(next(line.removeprefix("FROM ") for line in lines if line.startswith("FROM ")))

    # The import leaves two larger copies of the weights, which no manifest names.
    manifests = "".join(path.read_text() for path in (store / "manifests").rglob("*") if path.is_file())
    for path in (store / "blobs").iterdir():
        if path.name.replace("-", ":") not in manifests:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _program(name):
    return HOME / name / "bin" / name


def _ollama_environ(origin):
    settings = {"HOME": HOME, "OLLAMA_MODELS": HOME / "model", "OLLAMA_HOST": origin, "OLLAMA_NO_CLOUD": 1}
    return os.environ | {name: str(value) for name, value in settings.items()}


def _ollama():
    origin = f"http://127.0.0.1:{_free_port()}"
    return _running("ollama", ["serve"], _ollama_environ(origin), origin, "/api/version")


def _llama_server():
    port = _free_port()
    arguments = ["--model", _WEIGHTS, "--alias", MODEL, "--chat-template-file", HERE / "tools.jinja"]
    arguments += f"--host 127.0.0.1 --port {port} --ctx-size 2048 --parallel 1 --threads 1 --offline".split()
    return _running("llama-server", arguments, os.environ, f"http://127.0.0.1:{port}", "/health")


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _running(name, arguments, environ, origin, health_path):
    log = HOME / f"{name}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [_program(name), *arguments],
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_healthy(origin + health_path):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(
                    f"{name} did not start; the end of {log}:\n{log.read_text(errors='replace')[-2000:]}"
                )
            time.sleep(0.2)
        yield origin
    finally:
        # The whole group, since Ollama runs the model in a child process.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_healthy(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


if __name__ == "__main__":
    set_up()
