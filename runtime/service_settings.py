"""The settings about OpenAPI services."""

from pydantic import BaseModel, ConfigDict, Field, field_validator

from .secrets import is_secret_name
from .variables import has_reference, invalid_reference, is_valid_header


class ServiceSettings(BaseModel):
    """A service whose operations are the tools of a provider. Its texts may refer to the worker's variables."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    spec: str = Field(min_length=1)
    """A path from the project's root, or a URL."""
    base_url: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    query: dict[str, str] = Field(default_factory=dict)
    operations: tuple[str, ...] = Field(default=("*",), min_length=1)
    """Glob patterns of the tools' names."""

    @field_validator("spec", "base_url")
    @classmethod
    def _refers_to_variables(cls, text: str | None) -> str | None:
        _check_references(text or "")
        return text

    @field_validator("headers", "query")
    @classmethod
    def _holds_no_secret(cls, pairs: dict[str, str]) -> dict[str, str]:
        for name, value in pairs.items():
            _check_references(value)
            if is_secret_name(name.replace("-", "_")) and not has_reference(value):
                raise ValueError(f'"{name}" looks like a credential; keep it in a variable, and write "${{VARIABLE}}"')
        return pairs

    @field_validator("headers")
    @classmethod
    def _fits_http(cls, headers: dict[str, str]) -> dict[str, str]:
        if odd := [name for name, value in headers.items() if not is_valid_header(name, value)]:
            raise ValueError(f"{odd[0]!r} has a line break or a character that an HTTP header does not allow")
        return headers


def _check_references(text: str) -> None:
    if stray := invalid_reference(text):
        raise ValueError(f"{stray} names no environment variable; write ${{NAME}} or ${{NAME:-default}}")
