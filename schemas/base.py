"""The base classes of every model that is stored, crosses a process boundary or is read from a user's file."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """An immutable record.

    Records are stored and sent without the fields that hold their default, so a default is part of the stored format
    and never changes. Unknown fields are ignored, which lets workers of two releases share a queue during an upgrade.
    """

    model_config = ConfigDict(frozen=True, defer_build=True, validate_by_name=True, serialize_by_alias=True)

    def encode(self) -> bytes:
        """Return the record as compact JSON, the form in which it is stored and hashed."""
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True, by_alias=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these fields changed. Unlike `model_copy`, this rejects a misspelt field."""
        if unknown := changes.keys() - self.__dict__.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}")
        return self.model_copy(update=changes)


def _mark_required(schema: dict[str, Any], section: Any) -> None:
    if section.required:
        schema["required"] = list(section.required)


class Section(Frozen):
    """An object in a file that users write. The compiler fills it field by field, guided by its annotations.

    Every field has a default, even one that the author must give, so that a file with mistakes can be checked for more.
    """

    model_config = ConfigDict(json_schema_extra=_mark_required)

    required: ClassVar[tuple[str, ...]] = ()
    """The keys that the JSON Schema marks as required."""
