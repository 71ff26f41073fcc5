"""The settings about OpenAPI services."""

from pydantic import BaseModel, ConfigDict


class ServiceSettings(BaseModel):
    """A service whose operations are the tools of a provider."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    spec: str
