"""The tables of `chainwright.toml` that concern models: `[backends]`, `[retry]` and `[prices]`."""

from pydantic import BaseModel, ConfigDict, Field

from ..schemas import limits

UNSUPPORTED_PROVIDERS = {
    "bedrock": ("https://bedrock-runtime.REGION.amazonaws.com/openai/v1", "AWS_BEARER_TOKEN_BEDROCK"),
    "vertex-google": ("https://HOST/v1", "VERTEX_API_KEY"),
}
"""Providers that have no client here, each with an OpenAI-compatible address and a key variable to suggest."""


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
