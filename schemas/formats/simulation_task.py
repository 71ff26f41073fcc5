"""A simulation request, in the format `uim-task/1.0`.

The model follows JSON Schema's rules rather than Python's: 2.0 is an integer, true is no number, and null does not
stand for an absent key.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, StrictStr, WithJsonSchema
from pydantic.json_schema import models_json_schema
from pydantic_core import PydanticCustomError

from ..base import Frozen
from ..record import Status
from ..simulation import DISCOVERY_LOOP, DataFile, Mode
from .study import STUDY_FORMATS, Constraints, float_to_int

PROTOCOL_VERSION = "uim-task/1.0"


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
    BeforeValidator(float_to_int),
    BeforeValidator(_reject_null),
    WithJsonSchema({"type": "integer", **_RUNTIME_MS}),
]
_Attempts = Annotated[int, Field(strict=True, ge=1, le=3), BeforeValidator(float_to_int)]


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
        default=None,
        description="Computing time of all rounds, or of one trial. If absent, the adapter's budget, or else 10000.",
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
        default="SIMULATION",
        description=f"{', '.join(STUDY_FORMATS)}, or the name of an adapter's loop, such as {DISCOVERY_LOOP}.",
    )
    inputs: dict[str, Any] = Field(default_factory=dict, description="The adapter checks them and fills in defaults.")
    constraints: dict[str, Any] = Field(
        default_factory=dict, description="The tolerance, limits on outputs, and the settings of a loop or a study."
    )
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
    _data_file: DataFile | None = None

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

    @property
    def data_file(self) -> DataFile | None:
        """The file that `with_measurements` was given. It is stored beside the request."""
        return self._data_file

    @property
    def proposer(self) -> str | None:
        """The name of the workflow that chooses the trials, if this is such a study."""
        name = self.constraints.get("proposer")
        return name if self.task_type == "OPTIMIZATION" and isinstance(name, str) else None

    def with_measurements(self, pairs: list[list[float]], file: DataFile) -> Self:
        """Return the request with measurements: for a calibration to match, or else as an input of the adapter."""
        part = "constraints" if self.task_type == "CALIBRATION" and "fit" in self.constraints else "inputs"
        request = self.replace(**{part: {**getattr(self, part), "measurements": pairs}})
        request._data_file = file
        return request


def json_schema() -> dict[str, Any]:
    """Return the request's JSON Schema. `$defs.envelope` describes the envelope in a run's record."""
    schema = SimulationRequest.model_json_schema()
    models = [(model, "validation") for model in (Constraints, *STUDY_FORMATS.values())]
    schema["$defs"] |= models_json_schema(models)[1]["$defs"]  # pyright: ignore[reportArgumentType]
    schema["properties"]["constraints"]["properties"] = schema["$defs"].pop("Constraints")["properties"]
    schema["allOf"] = [
        {
            "if": {"properties": {"task_type": {"const": kind}}, "required": ["task_type"]},
            "then": {"properties": {"constraints": {"$ref": f"#/$defs/{model.__name__}"}}, "required": ["constraints"]},
        }
        for kind, model in STUDY_FORMATS.items()
    ]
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
        # Only a chain sleeps or waits for an event, and the protocol has no such status.
        "status": {"enum": [status.value for status in Status if status is not Status.WAITING]},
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
