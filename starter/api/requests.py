"""The API's request bodies and parameters. The class names are public, as schema names in the OpenAPI document."""

import json
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Header, Path
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from ...schemas import limits
from ...schemas.asks import AnswerAction
from ...schemas.budget import Budget
from ...schemas.values import ValueType

_NAME_CHARS = 255


def _finite(value: Any) -> Any:
    """Refuse `NaN` and `1e999`. Python parses them, they later become null, and a null edit is a plain approval."""
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise ValueError("it has a number that is not finite") from None
    except RecursionError:
        raise ValueError(f"it is nested more than {limits.NESTING} deep") from None
    return value


_Json = Annotated[Any, AfterValidator(_finite)]
_Workflow = Annotated[str, Field(max_length=_NAME_CHARS, description="A name in the project's `workflows/`.")]

RunId = Annotated[str, Path(description="The run's id, percent-encoded."), AfterValidator(unquote)]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=_NAME_CHARS,
        description="Within a scope, the same key never starts a second run.",
    ),
]


class Execute(BaseModel):
    """A request in kerf's format. As in kerf, other fields are ignored."""

    workflow_name: _Workflow
    input_data: str
    fallback_enabled: bool = Field(True, description="False leaves a kerf workflow's reply unchecked by its schema.")


class Start(BaseModel):
    """A request to start a run."""

    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"workflow": "hello", "input": "Hi."}]})

    workflow: _Workflow
    input: _Json = Field("", description="Any JSON. For a simulation task, an object that overrides its `inputs`.")
    input_type: ValueType | None = Field(None, description="By default it follows the value.")
    vars: dict[str, str] = Field(default_factory=dict)
    budget: Budget | None = Field(None, description="It can lower the project's limits, and not raise them.")


class Verdict(BaseModel):
    """An answer to an ask."""

    # Unknown fields are refused: a misspelt `value` would approve the arguments that the sender meant to edit.
    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"action": "approve", "reason": "OK"}]})

    action: AnswerAction
    reason: str = Field("", max_length=limits.REASON_CHARS)
    value: _Json = Field(None, description="The edit for `approve`, the answer for `answer`, the result for `done`.")
    digest: str = Field("", max_length=limits.NAME_CHARS, description="If given, it must be the ask's digest.")
    by: str | None = Field(
        None, max_length=limits.NAME_CHARS, description="Who answers. With a token, it can only be its principal."
    )
