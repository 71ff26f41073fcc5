"""The `claude` program as a model, for those who have a subscription and no API key."""

import asyncio
import json
import os
import re
import shutil
import signal
import tempfile
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from ...runtime.encryption import without_keys
from ...runtime.secrets import is_secret_name
from ...schemas import limits
from ...schemas.values import Message
from ..tools.mcp.config import with_editor_variables
from .errors import ModelError, broken_reply, oversized_reply, presentable, program_error
from .json_fields import as_amount, as_count, as_label, as_object, as_objects, as_text, decoded, encoded, valid_unicode
from .protocols.anthropic import FINISH_REASONS
from .protocols.messages import image_type, refuse_audio, system_text
from .providers import CLAUDE_PROGRAM
from .reply_schemas import asked_in_words
from .types import ModelReply, ModelRequest, UsageDetails

DEFAULT_MODEL = "default"

_MISSING = (
    f'provider "{CLAUDE_PROGRAM}" runs the `claude` program, which is not on the worker\'s PATH. Install Claude '
    "Code and run `claude` once to log in, or name another model, such as CHAINWRIGHT_MODEL=ollama/qwen3:8b"
)
# A model call may be repeated and no policy sees inside it, so the program gets neither its file and shell tools nor
# the MCP servers of the user's other work.
_ALWAYS = ("-p", "--tools=", "--strict-mcp-config")
_PLAIN = ("--output-format", "json")
_VERBATIM = ("--input-format", "stream-json", "--output-format", "stream-json", "--verbose")
# In a plain prompt the program takes `/word` for a command, and `@path` for a file to read.
_ACTED_ON = re.compile(r"\A\s*/|(?<![A-Za-z0-9])@")
_EFFORTS = {"minimal": "low"}
_ARGUMENT_BYTES = 100 * limits.KIB
_COMPLAINT_BYTES = 64 * limits.KIB
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[@-Z\\-_])")
# Its input is a pipe from the worker, which closes however the worker ends.
_WATCHDOG = ("/bin/sh", "-c", "read _; kill -s KILL 0")


class ClaudeProgram:
    states_cost = True

    def __init__(self, environ: Mapping[str, str], root: Path | None) -> None:
        self._environ = environ
        self._root = root

    def problem(self) -> str | None:
        return None if self._path() else _MISSING

    def attributes(self) -> dict[str, Any]:
        return {}

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None] | None, metering: UsageDetails
    ) -> ModelReply:
        try:
            reply = _reply(request, metering, *await self._run(request))
        except ModelError as error:
            secrets = [value for name, value in self._environ.items() if is_secret_name(name)]
            message = f"{presentable(f'{CLAUDE_PROGRAM}/{request.model}', ())}: {presentable(str(error), secrets)}"
            if error.kind == "auth":
                message = f"{message.rstrip('.')}; run `claude` once to log in"
            failure = error.with_message(message)
        else:
            if on_text and reply.content:
                on_text(reply.content)
            return reply
        # Raised out here so that the original, which may hold a secret, is not its context.
        raise failure

    def _path(self) -> str | None:
        found = shutil.which("claude", path=self._environ.get("PATH", ""))
        return found and str(Path(found).absolute())

    async def _run(self, request: ModelRequest) -> tuple[int, str, str]:
        if request.tools:
            raise ModelError("the `claude` program cannot call a chain's tools; use the provider anthropic", "capacity")
        refuse_audio(request.messages)
        if (program := self._path()) is None:
            raise ModelError(_MISSING, "no_model")
        options, given = _invocation(request)
        # With CLAUDECODE set, the program believes that it was started by itself and refuses.
        environ = {name: value for name, value in without_keys(self._environ).items() if name != "CLAUDECODE"}
        if request.mcp_config:
            environ = with_editor_variables(request.mcp_config.parent, environ)
        try:
            # Files, since a server that the program started could hold a pipe open after it has ended.
            with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
                stdin.write(given)
                stdin.seek(0)
                async with _process_group() as group:
                    streams: dict[str, Any] = {"stdin": stdin, "stdout": out, "stderr": err}
                    process = await asyncio.create_subprocess_exec(
                        program, *options, **streams, cwd=self._root, env=environ, process_group=group
                    )
                    code = await process.wait()
                if out.seek(0, os.SEEK_END) > limits.VALUE_BYTES:
                    raise oversized_reply()
                out.seek(0)
                err.seek(0)
                return code, _plain(out.read(limits.VALUE_BYTES)), _plain(err.read(_COMPLAINT_BYTES))
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot run {program}: {error}") from None


@asynccontextmanager
async def _process_group() -> AsyncGenerator[int]:
    """A group whose processes are killed on leaving, and when this process dies."""
    watchdog = await asyncio.create_subprocess_exec(*_WATCHDOG, stdin=asyncio.subprocess.PIPE, env={}, process_group=0)
    try:
        yield watchdog.pid
    finally:
        # macOS answers EPERM for a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(watchdog.pid, signal.SIGKILL)
        await watchdog.wait()


def _invocation(request: ModelRequest) -> tuple[list[str], bytes]:
    """The options and the input. Each value is joined to its option, so that none can pass for another option."""
    options: list[str] = [*_ALWAYS]
    if request.model != DEFAULT_MODEL:
        options.append(f"--model={request.model}")
    if request.think == "off":
        options.append("--thinking=disabled")
    elif request.think:
        options.append(f"--effort={_EFFORTS.get(request.think, request.think)}")
    if request.mcp_config:
        options.append(f"--mcp-config={request.mcp_config}")
    if request.schema:
        schema = json.dumps(request.schema)
        if request.schema.get("type") == "object" and len(schema) <= _ARGUMENT_BYTES:
            options.append(f"--json-schema={schema}")
        else:
            request = asked_in_words(request)

    prompt = valid_unicode(_prompt(request))
    images = [image for message in request.messages for image in message.images]
    if not images and not _ACTED_ON.search(prompt):
        return [*options, *_PLAIN], prompt.encode()
    sources = [{"type": "base64", "media_type": image_type(image), "data": image.data} for image in images]
    content = [*({"type": "image", "source": source} for source in sources), {"type": "text", "text": prompt}]
    message = {"type": "user", "session_id": "", "message": {"role": "user", "content": content}}
    return [*options, *_VERBATIM], encoded({**message, "parent_tool_use_id": None, "client_composed": True}) + b"\n"


def _prompt(request: ModelRequest) -> str:
    turns = [message for message in request.messages if message.role != "system"]
    if all(message.role == "user" for message in turns):
        said = [message.content for message in turns]
    else:
        said = [*map(_transcribed, turns), "Write the assistant's next reply to this conversation, and nothing else."]
    return "\n\n".join(filter(None, [system_text(request.messages), *said])) or "Continue."


def _transcribed(message: Message) -> str:
    calls = [f"[calls {call.function.name} with {call.function.arguments}]" for call in message.calls]
    return "\n".join([f"<{message.role}>", *filter(None, [message.content]), *calls, f"</{message.role}>"])


def _plain(output: bytes) -> str:
    return _ESCAPES.sub("", output.decode("utf-8-sig", "replace")).strip()


def _reply(request: ModelRequest, metering: UsageDetails, code: int, output: str, complaint: str) -> ModelReply:
    # One object; a list of events, where the user's settings ask for verbosity; or one event a line.
    whole = decoded(output)
    events = as_objects([whole]) or as_objects(whole) or as_objects([decoded(line) for line in output.split("\n")])
    result = next((each for each in reversed(events) if each.get("type") == "result" or "result" in each), None)
    if code < 0 and result is None:
        raise broken_reply(f"the program was killed by signal {-code}")
    if result is None:
        raise ModelError(f"the program exited with code {code} and no result: {complaint or output or 'no output'}")
    _read_usage(result, metering)
    if code > 0 or result.get("is_error") or as_text(result.get("subtype")).startswith("error"):
        errors = result.get("errors")
        said = as_text(result.get("result")) or "; ".join(map(str, errors if isinstance(errors, list) else ()))
        codes = [as_text(event.get("error")) for event in reversed(events)]
        reason = said or complaint or as_text(result.get("subtype")) or f"the program exited with code {code}"
        raise program_error(reason, as_count(result.get("api_error_status")), codes)

    structured = result.get("structured_output")
    content = as_text(result.get("result")) if structured is None else json.dumps(structured, ensure_ascii=False)
    stop_reason = as_label(result.get("stop_reason"))
    return ModelReply(
        content=valid_unicode(content),
        # A reply to a schema is a call of the program's own tool.
        finish_reason="stop" if stop_reason in ("", "tool_use") else FINISH_REASONS.get(stop_reason, stop_reason),
        model=as_label(_main_model(as_object(result.get("modelUsage")))) or request.model,
        usage=metering.usage,
        dropped=tuple(name for name in ("temperature", "max_tokens") if getattr(request, name) is not None),
    )


def _read_usage(result: dict[str, Any], metering: UsageDetails) -> None:
    usage = as_object(result.get("usage"))
    metering.cached_tokens = as_count(usage.get("cache_read_input_tokens"))
    metering.cache_write_tokens = as_count(usage.get("cache_creation_input_tokens"))
    metering.cost = as_amount(result.get("total_cost_usd"))
    read = as_count(usage.get("input_tokens")) + metering.cached_tokens + metering.cache_write_tokens
    metering.count(read, as_count(usage.get("output_tokens")))


def _main_model(used: dict[str, Any]) -> str:
    """The program also asks a small model for chores of its own."""
    return max(used, key=lambda name: as_amount(as_object(used[name]).get("costUSD")) or 0, default="")
