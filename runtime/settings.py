"""Loads `chainwright.toml`, which `CHAINWRIGHT_*` variables override. A setting names a secret, and never holds one."""

import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from ..schemas import limits
from ..schemas.budget import Budget
from ..schemas.errors import RefusedError
from ..schemas.files import Media
from ..schemas.text import SUGGESTED_MODEL, decode_text
from .project import Project
from .secrets import is_secret_name
from .variables import has_reference, invalid_reference, is_valid_header

_PREFIX = "CHAINWRIGHT_"
_KERF_MODEL = "claude-cli/default"
_WEEK = 7 * 24 * 3600

UNSUPPORTED_PROVIDERS = {
    "bedrock": ("https://bedrock-runtime.REGION.amazonaws.com/openai/v1", "AWS_BEARER_TOKEN_BEDROCK"),
    "vertex-google": ("https://HOST/v1", "VERTEX_API_KEY"),
}
"""Providers that have no client here, each with an OpenAI-compatible address and a key variable to suggest."""
BUCKET_URL = re.compile(r"s3://[\w.-]{3,255}(/\w[\w.=-]*)*/?", re.ASCII)


class BackendSettings(BaseModel):
    """Defines a provider if it has a `base_url`, and otherwise adjusts the built-in provider of that name."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    base_url: str | None = None
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    protocol: str | None = None
    """A name from the registry in `activities/models/protocols`, checked when the provider is resolved."""
    max_concurrency: int | None = Field(default=None, ge=1)
    requests_per_minute: float | None = Field(default=None, gt=0)
    context_window: int | None = Field(default=None, ge=1)
    """In tokens, for Ollama."""
    accepts: frozenset[Media] | None = None
    """The kinds of attachment that its models read, where their names do not tell."""


class RetrySettings(BaseModel):
    """The `retry_policy` of the tasks that have none. The waits are durations, such as "2s"."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_attempts: int = Field(default=1, ge=1, le=limits.MODEL_REQUESTS)
    initial_backoff: str | None = None
    max_backoff: str | None = None
    rate_limit_min_wait: str | None = None
    jitter: float = Field(default=0, ge=0, le=1)


class Price(BaseModel):
    """A model's rates, in US dollars for a million tokens."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cached_input: float | None = Field(default=None, ge=0)
    cache_write: float | None = Field(default=None, ge=0)


class ServiceSettings(BaseModel):
    """An OpenAPI service, whose operations become the tools of one provider. Its strings may hold `${VARIABLE}`."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    spec: str = Field(min_length=1)
    """A path relative to the project's root, or a URL."""
    base_url: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    query: dict[str, str] = Field(default_factory=dict)
    operations: tuple[str, ...] = Field(default=("*",), min_length=1)
    """Glob patterns that select tools by name."""

    @field_validator("spec", "base_url")
    @classmethod
    def _check_references(cls, text: str | None) -> str | None:
        if invalid := invalid_reference(text or ""):
            raise ValueError(f"{invalid} names no environment variable; write ${{NAME}} or ${{NAME:-default}}")
        return text

    @field_validator("headers", "query")
    @classmethod
    def _reject_literal_secrets(cls, pairs: dict[str, str]) -> dict[str, str]:
        for name, value in pairs.items():
            cls._check_references(value)
            if is_secret_name(name.replace("-", "_")) and not has_reference(value):
                raise ValueError(f'"{name}" looks like a credential; keep it in a variable, and write "${{VARIABLE}}"')
        return pairs

    @field_validator("headers")
    @classmethod
    def _check_headers(cls, headers: dict[str, str]) -> dict[str, str]:
        if invalid := [name for name, value in headers.items() if not is_valid_header(name, value)]:
            raise ValueError(f"{invalid[0]!r} has a line break or a character that an HTTP header does not allow")
        return headers


class Settings(BaseSettings):
    """A project's settings. `docs/reference/settings.md` describes each one."""

    model_config = SettingsConfigDict(frozen=True, extra="forbid", env_prefix=_PREFIX, env_ignore_empty=True)

    model: str | None = None
    backends: dict[str, BackendSettings] = Field(default_factory=dict)
    prices: dict[str, Price] = Field(default_factory=dict)
    openapi: dict[str, ServiceSettings] = Field(default_factory=dict)
    retry: RetrySettings = RetrySettings()
    budget: Budget = Budget()
    max_steps: int = Field(default=10_000, ge=1)
    call_timeout_seconds: float = Field(default=600, gt=0, le=_WEEK)
    """The limit on one call of a task that has no `timeout`."""
    heartbeat_timeout_seconds: float = Field(default=15, ge=1, le=3600)
    """How long a dead worker goes unnoticed. A cluster may bill heartbeats; the embedded server's default is lower."""
    history_events: int = Field(default=1_000, ge=20, le=10_000)
    """A run continues as new once its Temporal history is this long."""
    network_scope: str = Field(default="local", min_length=1, max_length=200)
    task_approval_seconds: float = Field(default=_WEEK, gt=0, le=520 * _WEEK)
    store: str | Path | None = None
    """After validation, a `Path` is a folder and a `str` is the URL of a bucket."""
    store_instance_credentials: bool = False
    task_queue: str = Field(default="chainwright", min_length=1)
    ui_url: str | None = None
    serve_url: str | None = Field(default=None, pattern=r"^https?://[^/\s]+\S*$")
    """Where people reach `chainwright serve`, for links to the inbox."""
    temporal_binary: Path | None = None
    webhook_url: str | None = Field(default=None, pattern=r"^https?://[^/\s]+\S*$", repr=False)
    """Receives each new ask. The signing key is not a setting; it is read from `CHAINWRIGHT_WEBHOOK_SECRET`."""

    @field_validator("model")
    @classmethod
    def _check_model(cls, model: str | None) -> str | None:
        if model is not None and not all(part.strip() for part in model.partition("/")):
            example = f"openai/{name}" if (name := model.strip("/")) else SUGGESTED_MODEL
            raise ValueError(f'write it as provider/model, such as "{example}"')
        return model

    @field_validator("store")
    @classmethod
    def _parse_store(cls, store: str | Path | None) -> str | Path | None:
        if not isinstance(store, str) or "://" not in store:
            return store if store is None else Path(store)
        if not BUCKET_URL.fullmatch(store):
            raise ValueError("write a folder, or s3://BUCKET/PREFIX in letters, digits, _, . and -")
        return store

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # The file's values arrive as arguments, and the environment wins over the file.
        return env_settings, init_settings


def load_settings(project: Project) -> Settings:
    """Return the project's settings, or raise `RefusedError` with one line for each mistake."""
    file = project.settings_file
    try:
        settings = Settings(**_read_toml(file))
        if settings.model is None and project.made_by_kerf:
            # kerf's users have the `claude` program, and often no API key. A default is not in `model_fields_set`.
            return Settings.model_construct(settings.model_fields_set, **dict(settings) | {"model": _KERF_MODEL})
        return settings
    except ValidationError as error:
        raise RefusedError("\n".join(_explain(file, problem) for problem in error.errors())) from None
    except (OSError, ValueError) as error:
        raise RefusedError(f"{file}: {error}") from None


def _read_toml(file: Path) -> dict[str, Any]:
    values = tomllib.loads(re.sub(r"\r\n?", "\n", decode_text(file.read_bytes()))) if file.exists() else {}
    # pydantic-settings would take a key such as `_env_file` as an option of its own.
    if private := [key for key in values if key.startswith("_")]:
        raise ValueError(f"{private[0]}: no such setting")
    return values


def _explain(file: Path, problem: Any) -> str:
    """Return one line for one of pydantic's errors: where the setting came from, and what is wrong with it."""
    path = [str(part) for part in problem["loc"]]
    variable = _PREFIX + path[0].upper()
    source = variable if os.environ.get(variable) else f"{file}: {'.'.join(path)}"
    if problem["type"] != "extra_forbidden":
        return f"{source}: {problem['msg'].removeprefix('Value error, ')}"
    if len(path) > 1 and path[-1] in Settings.model_fields:
        return f"{source}: no such setting here; move {path[-1]} above the file's first [table]"
    known = list(_section_of(path).model_fields)
    nearest = difflib.get_close_matches(path[-1], known, n=1)
    return f"{source}: no such setting; " + (f'did you mean "{nearest[0]}"?' if nearest else f"use {', '.join(known)}")


def _section_of(path: list[str]) -> type[BaseModel]:
    """Return the model of the table in which the last key of the path stands."""
    if len(path) == 1:
        return Settings
    annotation: Any = Settings.model_fields[path[0]].annotation
    return (get_args(annotation) or (annotation,))[-1]
