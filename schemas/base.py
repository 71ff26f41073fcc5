"""The base of every model that crosses a process boundary or is stored."""

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """An immutable record.

    Records are stored and sent without the fields that hold their default, so a default is part of the stored format
    and never changes. Unknown fields are ignored, which lets workers of two releases share a queue during an upgrade.
    """

    model_config = ConfigDict(frozen=True, defer_build=True, validate_by_name=True, serialize_by_alias=True)

    def encode(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True, by_alias=True)
