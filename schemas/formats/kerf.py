"""The kerf workflow format."""

from typing import Any, Literal, get_args

from pydantic import Field

from ..base import Frozen
from ..plan import ToolStep

TaskType = Literal["summarization", "classification", "structured_extraction"]
Fallback = Literal["retry", "deterministic", "flag"]
TASK_TYPES: tuple[TaskType, ...] = get_args(TaskType)
FALLBACKS: tuple[Fallback, ...] = get_args(Fallback)


class KerfWorkflow(Frozen):
    """Tools that process a text one after another, followed by at most one model call."""

    tool_chain: tuple[ToolStep, ...] = Field(default=(), description="Each step's output is the next one's input.")
    task_type: TaskType | None = Field(default=None, description="What to ask the model. Null asks nothing.")
    template_params: dict[str, Any] = Field(
        default_factory=dict, description="`categories` for classification, `fields` for structured_extraction."
    )
    schema_path: str | None = Field(default=None, description="The reply's JSON Schema, from the project's root.")
    fallback: Fallback = Field(default="retry", description="What a failed call or a bad reply leads to.")


def json_schema() -> dict[str, Any]:
    """Return the format's JSON Schema, for editors."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **KerfWorkflow.model_json_schema()}
