"""A simulation request, in the format `uim-task/1.0`.

The model follows JSON Schema's rules rather than Python's: 2.0 is an integer, true is no number, and null does not
stand for an absent key.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, StrictStr, WithJsonSchema
from pydantic_core import PydanticCustomError

from ..base import Frozen
from ..record import Status
from ..simulation import DISCOVERY_LOOP, Mode

PROTOCOL_VERSION = "uim-task/1.0"


def _float_to_int(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _reject_null(value: Any) -> Any:
    if value is None:
        raise PydanticCustomError("null", "Input should not be null")
    return value


_Name = Annotated[StrictStr, Field(pattern=r"^[A-Z][A-Z_]{1,60}$")]
_Label = Annotated[StrictStr, Field(max_length=100)]
_OptionalText = Annotated[StrictStr | None, BeforeValidator(_reject_null), WithJsonSchema({"type": "string"})]
_RUNTIME_MS = {"minimum": 50, "maximum": 30_000}
_Milliseconds = Annotated[
    Annotated[int, Field(strict=True, ge=_RUNTIME_MS["minimum"], le=_RUNTIME_MS["maximum"])] | None,
    BeforeValidator(_float_to_int),
    BeforeValidator(_reject_null),
    WithJsonSchema({"type": "integer", **_RUNTIME_MS}),
]
_Attempts = Annotated[int, Field(strict=True, ge=1, le=3), BeforeValidator(_float_to_int)]


class EvidenceRequirements(Frozen):
    minimum_level: StrictStr = Field(
        default="NUMERICAL_SIMULATION",
        description="NUMERICAL_SIMULATION or REPRODUCED_NUMERICAL_RESULT. Any other level blocks the task.",
    )


class ResourceBudget(Frozen):
    model_config = ConfigDict(extra="forbid")

    max_external_usd: float = Field(
        default=0,
        strict=True,
        ge=0,
        le=100_000,
        allow_inf_nan=False,
        description="Above zero, someone other than the submitter has to approve the task.",
    )
    max_runtime_ms: _Milliseconds = Field(
        default=None, description="Computing time over all rounds. If absent, the adapter's own budget, or else 10000."
    )
    max_attempts: _Attempts = Field(default=2, description="How often to try a computation that raises or crashes.")


class ExecutionPolicy(Frozen):
    mode: Mode = Field(default="SIMULATION", description="The adapter has to declare it.")


class SimulationRequest(Frozen):
    """What to compute, how well, and who has to agree."""

    protocol_version: Literal["uim-task/1.0"] = PROTOCOL_VERSION
    objective: StrictStr = Field(min_length=1, max_length=2_000, description="The question, for people to read.")
    domain: _Name = Field(
        description="Picks the adapter: SCIENTIFIC_DISCOVERY, ROBOTICS, AERONAUTICS, or one of the project's own."
    )
    task_type: _Label = Field(
        default="SIMULATION", description=f"The name of an adapter's loop, such as {DISCOVERY_LOOP}, asks for rounds."
    )
    inputs: dict[str, Any] = Field(default_factory=dict, description="The adapter checks them and fills in defaults.")
    constraints: dict[str, Any] = Field(default_factory=dict, description="The tolerance, and a loop's max_iterations.")
    network_scope: _OptionalText = Field(default=None, description="Refuse the task unless this is the caller's scope.")
    authorized_principal: _OptionalText = Field(default=None, description="Refuse the task unless this is the caller.")
    required_capabilities: tuple[_Name, ...] = Field(
        default=(), max_length=12, description="The task is blocked if the adapter lacks one."
    )
    evidence_requirements: EvidenceRequirements = Field(default_factory=EvidenceRequirements)
    resource_budget: ResourceBudget = Field(default_factory=ResourceBudget)
    execution_policy: ExecutionPolicy = Field(default_factory=ExecutionPolicy)
    approval_requirements: tuple[_Label, ...] = Field(
        default=(), max_length=10, description="Names of approvals. Nothing is computed until all are granted."
    )
    _unknown_keys: tuple[str, ...] = ()

    @classmethod
    def from_document(cls, data: Any) -> Self:
        """Validate a document, and remember its unknown keys until an adapter can tell whether they are inputs."""
        request = cls.model_validate(data)
        request._unknown_keys = tuple(key for key in data if key not in cls.model_fields)
        return request

    @property
    def unknown_keys(self) -> tuple[str, ...]:
        """The document's keys that are not fields. They are not stored."""
        return self._unknown_keys


def json_schema() -> dict[str, Any]:
    """Return the request's JSON Schema. `$defs.envelope` describes the envelope in a run's record."""
    schema = SimulationRequest.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        section.pop("title")
        for field in section["properties"].values():
            field.pop("title", None)
            if field.get("default") is None:
                field.pop("default", None)
    schema["$defs"]["envelope"] = _envelope_schema()
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Chainwright simulation task", **schema}


def _envelope_schema() -> dict[str, Any]:
    uuid = {"type": "string", "format": "uuid"}
    added = {
        "task_id": uuid,
        "trace_id": uuid,
        "originator": {"type": "string"},
        "expected_outputs": {"type": "array", "items": {"type": "string"}},
        "status": {"enum": [status.value for status in Status]},
        "created_at": {"type": "string", "format": "date-time"},
        "result_references": {"type": "array", "items": uuid},
    }
    texts = {"type": "array", "items": {"type": "string"}}
    optional = {"reason": {"type": "string"}, "notes": texts, "warnings": texts}
    return {
        "type": "object",
        "required": [*SimulationRequest.model_fields, *added],
        "properties": {"protocol_version": {"const": PROTOCOL_VERSION}, **added, **optional},
    }
