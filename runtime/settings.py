"""Settings: `chainwright.toml`, overridden by `CHAINWRIGHT_*` variables. They never hold a secret, only its name."""

import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from ..schemas.budget import Budget
from ..schemas.errors import RefusedError
from ..schemas.text import SUGGESTED_MODEL, decode_text
from .model_settings import BackendSettings, Price, RetrySettings
from .project import Project
from .service_settings import ServiceSettings

_PREFIX = "CHAINWRIGHT_"
_KERF_MODEL = "claude-cli/default"
_WEEK = 7 * 24 * 3600


class Settings(BaseSettings):
    model_config = SettingsConfigDict(frozen=True, extra="forbid", env_prefix=_PREFIX, env_ignore_empty=True)

    model: str | None = None
    backends: dict[str, BackendSettings] = Field(default_factory=dict)
    prices: dict[str, Price] = Field(default_factory=dict)
    openapi: dict[str, ServiceSettings] = Field(default_factory=dict)
    retry: RetrySettings = RetrySettings()
    budget: Budget = Budget()
    max_steps: int = Field(default=10_000, ge=1)
    call_timeout_seconds: float = Field(default=600, gt=0, le=_WEEK)
    """For one call of a task that has no `timeout`."""
    history_events: int = Field(default=1_000, ge=20, le=10_000)
    """A run continues as new once its Temporal history is this long."""
    network_scope: str = Field(default="local", min_length=1, max_length=200)
    task_approval_seconds: float = Field(default=_WEEK, gt=0, le=520 * _WEEK)
    store: str | Path | None = None
    """A folder, or as text the address of a bucket."""
    store_instance_credentials: bool = False
    task_queue: str = Field(default="chainwright", min_length=1)
    ui_url: str | None = None
    temporal_binary: Path | None = None
    webhook_url: str | None = Field(default=None, pattern=r"^https?://[^/\s]+\S*$", repr=False)
    """Told of each new ask. The signing key is in `CHAINWRIGHT_WEBHOOK_SECRET`, which is no setting."""

    @field_validator("model")
    @classmethod
    def _names_a_provider(cls, model: str | None) -> str | None:
        if model is not None and not all(part.strip() for part in model.partition("/")):
            example = f"openai/{name}" if (name := model.strip("/")) else SUGGESTED_MODEL
            raise ValueError(f'write it as provider/model, such as "{example}"')
        return model

    @field_validator("store")
    @classmethod
    def _is_a_folder_or_a_bucket(cls, store: str | Path | None) -> str | Path | None:
        if not isinstance(store, str) or "://" not in store:
            return store if store is None else Path(store)
        if not re.fullmatch(r"s3://[\w.-]{3,255}(/\w[\w.=-]*)*/?", store, re.ASCII):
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
    file = project.settings_file
    try:
        settings = Settings(**_read(file))
        if settings.model is None and project.made_by_kerf:
            # kerf's users have the `claude` program, and often no API key. As a default, it does not count as set.
            return Settings.model_construct(settings.model_fields_set, **dict(settings) | {"model": _KERF_MODEL})
        return settings
    except ValidationError as error:
        raise RefusedError("\n".join(_explain(file, problem) for problem in error.errors())) from None
    except (OSError, ValueError) as error:
        raise RefusedError(f"{file}: {error}") from None


def _read(file: Path) -> dict[str, Any]:
    values = tomllib.loads(re.sub(r"\r\n?", "\n", decode_text(file.read_bytes()))) if file.exists() else {}
    # pydantic-settings would take these as instructions to itself.
    if private := [key for key in values if key.startswith("_")]:
        raise ValueError(f"{private[0]}: no such setting")
    return values


def _explain(file: Path, problem: Any) -> str:
    path = [str(part) for part in problem["loc"]]
    variable = _PREFIX + path[0].upper()
    place = variable if os.environ.get(variable) else f"{file}: {'.'.join(path)}"
    if problem["type"] != "extra_forbidden":
        return f"{place}: {problem['msg'].removeprefix('Value error, ')}"
    if len(path) > 1 and path[-1] in Settings.model_fields:
        return f"{place}: no such setting here; move {path[-1]} above the file's first [table]"
    known = list(_section_of(path).model_fields)
    nearest = difflib.get_close_matches(path[-1], known, n=1)
    return f"{place}: no such setting; " + (f'did you mean "{nearest[0]}"?' if nearest else f"use {', '.join(known)}")


def _section_of(path: list[str]) -> type[BaseModel]:
    """The model that has no field for the last part of the path."""
    if len(path) == 1:
        return Settings
    annotation: Any = Settings.model_fields[path[0]].annotation
    return (get_args(annotation) or (annotation,))[-1]
