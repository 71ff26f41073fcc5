"""Uses the `claude` program as a model, for users who have a Claude Code subscription and no API key."""

import asyncio
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ....runtime.encryption import without_keys
from ....runtime.processes.group import process_group
from ....runtime.secrets import is_secret_name
from ....schemas import limits
from ....schemas.files import Media
from ....schemas.text import valid_unicode
from ....schemas.values import Message
from ...tools.mcp.config import with_editor_variables
from ..capabilities import with_schema_in_prompt
from ..errors import ModelError, broken_reply, oversized_reply, program_error, sanitize
from ..json_fields import (
    JsonObject,
    as_amount,
    as_count,
    as_label,
    as_object,
    as_objects,
    as_one_or_more_objects,
    as_text,
    decode_json,
    encode_json,
)
from ..protocols.anthropic import FINISH_REASONS, image_block, record_anthropic_usage
from ..protocols.messages import reject_audio, system_text
from ..types import ModelReply, ModelRequest, OnText, UsageDetails
from .base import ModelBackend

_DEFAULT_MODEL = "default"

_NOT_INSTALLED = (
    'provider "claude-cli" runs the `claude` program, which is not on the worker\'s PATH. Install Claude '
    "Code and run `claude` once to log in, or name another model, such as CHAINWRIGHT_MODEL=ollama/qwen3:8b"
)
# A model call may be repeated, and the tool policy cannot see inside it. So the program gets neither its own file and
# shell tools nor the MCP servers that the user has set up for other work.
_BASE_OPTIONS = ("-p", "--tools=", "--strict-mcp-config")
_TEXT_INPUT_OPTIONS = ("--output-format", "json")
_JSON_INPUT_OPTIONS = ("--input-format", "stream-json", "--output-format", "stream-json", "--verbose")
# In text input, the program runs `/word` as a command and reads `@path` as a file. JSON input can turn that off.
_COMMAND_OR_MENTION = re.compile(r"\A\s*/|(?<![A-Za-z0-9])@")
_EFFORTS = {"minimal": "low"}
_MAX_ARGUMENT_BYTES = 100 * limits.KIB
_MAX_STDERR_BYTES = 64 * limits.KIB
_TERMINAL_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[@-Z\\-_])")


class ClaudeCliBackend(ModelBackend):
    """Runs `claude -p` once for each request."""

    # Each request is a process of several hundred megabytes.
    max_concurrency = 16
    needs_price = False
    no_tools_reason = "the `claude` program cannot call a chain's tools"

    def problem(self) -> str | None:
        return None if self._find_program() else _NOT_INSTALLED

    async def accepted_media(self, model: str) -> Collection[Media]:
        return ("images",)

    async def complete(self, request: ModelRequest, on_text: OnText | None, usage: UsageDetails) -> ModelReply:
        try:
            reply = _parse_reply(request, usage, *await self._run(request))
        except ModelError as error:
            secrets = [value for name, value in self.environ.items() if is_secret_name(name)]
            message = f"{sanitize(f'{self.provider}/{request.model}', ())}: {sanitize(str(error), secrets)}"
            if error.kind == "auth":
                message = f"{message.rstrip('.')}; run `claude` once to log in"
            failure = error.with_message(message)
        else:
            if on_text and reply.content:
                on_text(reply.content)
            return reply
        # Raise outside the `except` block, so that the original error, which may hold a secret, is not the context.
        raise failure

    def _find_program(self) -> str | None:
        found = shutil.which("claude", path=self.environ.get("PATH", ""))
        return found and str(Path(found).absolute())

    async def _run(self, request: ModelRequest) -> tuple[int, str, str]:
        """Run the program, and return its exit code, stdout and stderr."""
        if request.tools:
            raise ModelError(f"{self.no_tools_reason}; use the provider anthropic", "capacity")
        reject_audio(request.messages)
        if (program := self._find_program()) is None:
            raise ModelError(_NOT_INSTALLED, "no_model")
        options, prompt = _options_and_input(request)
        # The program refuses to start if CLAUDECODE is set, which marks a nested session.
        environ = {name: value for name, value in without_keys(self.environ).items() if name != "CLAUDECODE"}
        if request.mcp_config:
            environ = with_editor_variables(request.mcp_config.parent, environ)
        try:
            # Use files, because an MCP server that the program started could hold a pipe open after it exits.
            with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
                stdin.write(prompt)
                stdin.seek(0)
                streams: dict[str, Any] = {"stdin": stdin, "stdout": out, "stderr": err}
                with process_group() as group:
                    process = await asyncio.create_subprocess_exec(
                        program, *options, **streams, cwd=self.root, env=environ, process_group=group
                    )
                    code = await process.wait()
                if out.seek(0, os.SEEK_END) > limits.VALUE_BYTES:
                    raise oversized_reply()
                out.seek(0)
                err.seek(0)
                return code, _clean_output(out.read(limits.VALUE_BYTES)), _clean_output(err.read(_MAX_STDERR_BYTES))
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot run {program}: {error}") from None


def _options_and_input(request: ModelRequest) -> tuple[list[str], bytes]:
    # Each value is joined to its option with `=`, so that it cannot be mistaken for another option.
    options: list[str] = [*_BASE_OPTIONS]
    if request.model != _DEFAULT_MODEL:
        options.append(f"--model={request.model}")
    if request.think == "off":
        options.append("--thinking=disabled")
    elif request.think:
        options.append(f"--effort={_EFFORTS.get(request.think, request.think)}")
    if request.mcp_config:
        options.append(f"--mcp-config={request.mcp_config}")
    if request.schema:
        schema = json.dumps(request.schema)
        if request.schema.get("type") == "object" and len(schema) <= _MAX_ARGUMENT_BYTES:
            options.append(f"--json-schema={schema}")
        else:
            request = with_schema_in_prompt(request)

    prompt = valid_unicode(_prompt(request))
    images = [image for message in request.messages for image in message.images]
    if not images and not _COMMAND_OR_MENTION.search(prompt):
        return [*options, *_TEXT_INPUT_OPTIONS], prompt.encode()
    content = [*map(image_block, images), {"type": "text", "text": prompt}]
    message: JsonObject = {"type": "user", "session_id": "", "message": {"role": "user", "content": content}}
    message |= {"parent_tool_use_id": None, "client_composed": True}
    return [*options, *_JSON_INPUT_OPTIONS], encode_json(message) + b"\n"


def _prompt(request: ModelRequest) -> str:
    turns = [message for message in request.messages if message.role != "system"]
    if all(message.role == "user" for message in turns):
        texts = [message.content for message in turns]
    else:
        texts = [*map(_transcribe, turns), "Write the assistant's next reply to this conversation, and nothing else."]
    return "\n\n".join(filter(None, [system_text(request.messages), *texts])) or "Continue."


def _transcribe(message: Message) -> str:
    calls = [f"[calls {call.function.name} with {call.function.arguments}]" for call in message.calls]
    return "\n".join([f"<{message.role}>", *filter(None, [message.content]), *calls, f"</{message.role}>"])


def _clean_output(output: bytes) -> str:
    return _TERMINAL_ESCAPES.sub("", output.decode("utf-8-sig", "replace")).strip()


def _parse_reply(request: ModelRequest, usage: UsageDetails, code: int, stdout: str, stderr: str) -> ModelReply:
    # The output is one object, one event on each line, or a list of events if the user's settings turn on verbosity.
    document = decode_json(stdout)
    events = as_one_or_more_objects(document) or as_objects([decode_json(line) for line in stdout.split("\n")])
    result = next((each for each in reversed(events) if each.get("type") == "result" or "result" in each), None)
    if code < 0 and result is None:
        raise broken_reply(f"the program was killed by signal {-code}")
    if result is None:
        raise ModelError(f"the program exited with code {code} and no result: {stderr or stdout or 'no output'}")
    record_anthropic_usage(usage, as_object(result.get("usage")))
    usage.cost = as_amount(result.get("total_cost_usd"))
    if code > 0 or result.get("is_error") or as_text(result.get("subtype")).startswith("error"):
        errors = result.get("errors")
        message = as_text(result.get("result")) or "; ".join(map(str, errors if isinstance(errors, list) else ()))
        codes = [as_text(event.get("error")) for event in reversed(events)]
        reason = message or stderr or as_text(result.get("subtype")) or f"the program exited with code {code}"
        raise program_error(reason, as_count(result.get("api_error_status")), codes)

    structured = result.get("structured_output")
    content = as_text(result.get("result")) if structured is None else json.dumps(structured, ensure_ascii=False)
    stop_reason = as_label(result.get("stop_reason"))
    return ModelReply(
        content=valid_unicode(content),
        # The program produces structured output by calling a tool of its own, so "tool_use" is a normal ending.
        finish_reason="stop" if stop_reason in ("", "tool_use") else FINISH_REASONS.get(stop_reason, stop_reason),
        model=as_label(_main_model(as_object(result.get("modelUsage")))) or request.model,
        usage=usage.totals,
        dropped=tuple(name for name in ("temperature", "max_tokens") if getattr(request, name) is not None),
    )


def _main_model(by_model: JsonObject) -> str:
    """Return the model that cost most. The program also uses a small model for background tasks."""
    return max(by_model, key=lambda name: as_amount(as_object(by_model[name]).get("costUSD")) or 0, default="")
