"""The settings about models."""

from pydantic import BaseModel, ConfigDict, Field


class BackendSettings(BaseModel):
    """A server that speaks OpenAI's Chat Completions, under a provider name of the user's choice."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    base_url: str
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")


class Price(BaseModel):
    """US dollars for a million tokens."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    input: float = Field(ge=0)
    output: float = Field(ge=0)
