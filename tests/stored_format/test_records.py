"""Stored records and activity payloads keep their field names and defaults.

A field that holds its default is left out of the encoding, so a changed default would change what old records mean.
`fields.json` may gain fields that have a default. Nothing in it may change.
"""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from chainwright.activities.calls.model import ModelCallResult
from chainwright.activities.calls.side_effects import ToolCallResult
from chainwright.activities.simulation_task.stages import StageAttempt
from chainwright.runtime.store.metadata import RunIdRecord, Tenant
from chainwright.runtime.store.values import ConversationDelta
from chainwright.schemas.asks import AskDetail
from chainwright.schemas.budget import Usage
from chainwright.schemas.contracts import StepResult
from chainwright.schemas.plan import Plan
from chainwright.schemas.run_state import ResumePoint, StartInput, StartResult
from chainwright.schemas.simulation import Result
from chainwright.schemas.simulation_contracts import (
    AcceptedRequest,
    SimulationStartInput,
    SimulationStartResult,
    StageInput,
    StageResult,
)
from chainwright.schemas.stored import ChildConfig, JournalEntry, MapDelta, RunConfig, StartRequest
from chainwright.schemas.study import Conclusion, Proposals, Trial, TrialPage
from chainwright.schemas.summary import RunSummary
from chainwright.schemas.values import FunctionCall, Handle, Message, ToolCall
from chainwright.schemas.wait_contracts import AnswerCheck, AnswerCheckResult, RecordAskInput, WebhookInput

RECORDS = {
    "announce_ask input": WebhookInput,
    "ask detail": AskDetail,
    "begin_run input": StartInput,
    "begin_run result": StartResult,
    "begin_task input": SimulationStartInput,
    "begin_task result": SimulationStartResult,
    "child config": ChildConfig,
    "conclusion": Conclusion,
    "conversation": ConversationDelta,
    "journal entry": JournalEntry,
    "judge_answer input": AnswerCheck,
    "judge_answer result": AnswerCheckResult,
    "map delta": MapDelta,
    "memo": RunSummary,
    "message": Message,
    "model call result": ModelCallResult,
    "namespace": Tenant,
    "pin": RunConfig,
    "plan": Plan,
    "proposals": Proposals,
    "record_ask input": RecordAskInput,
    "resume point": ResumePoint,
    "run id": RunIdRecord,
    "simulation request": AcceptedRequest,
    "simulation result": Result,
    "stage call result": StageAttempt,
    "stage input": StageInput,
    "stage result": StageResult,
    "start request": StartRequest,
    "step result": StepResult,
    "tool call result": ToolCallResult,
    "trial": Trial,
    "trial page": TrialPage,
}
GOLDEN = json.loads(Path(__file__).with_name("fields.json").read_text("utf-8"))
REQUIRED = "(required)"


def models_in(annotation):
    if isinstance(annotation, type) and get_args(annotation) == () and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from models_in(argument)


def fields_of(model, prefix="", seen=None, known=()):
    """Map the path of each stored key to its default. A model is listed where it first occurs or is `known`."""
    seen, fields = seen if seen is not None else {model}, {}
    model.model_rebuild()
    for name, field in model.model_fields.items():
        path = prefix + (field.serialization_alias or name)
        default = REQUIRED if field.is_required() else field.get_default(call_default_factory=True)
        fields[path] = json.loads(default.encode()) if isinstance(default, BaseModel) else to_jsonable_python(default)
        for inner in models_in(field.annotation):
            if inner not in seen or any(each.startswith(f"{path}.") for each in known):
                seen.add(inner)
                fields |= fields_of(inner, f"{path}.", seen, known)
    return fields


@pytest.mark.parametrize("record", RECORDS)
def test_a_record_keeps_its_fields_and_defaults(record):
    fields = fields_of(RECORDS[record], known=GOLDEN[record])

    assert {path: fields.get(path, "(gone)") for path in GOLDEN[record]} == GOLDEN[record]


@pytest.mark.parametrize("record", RECORDS)
def test_a_new_field_has_a_default(record):
    new = {path: default for path, default in fields_of(RECORDS[record]).items() if path not in GOLDEN[record]}

    assert [path for path in new if new[path] == REQUIRED and path.rpartition(".")[0] not in new] == []


def test_a_record_is_encoded_as_compact_json_in_field_order_without_defaults():
    entry = JournalEntry(
        parent="ab12",
        task="pay",
        output=Handle(type="json", inline={"é": [1, 2.5]}),
        at=datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC),
        usage=Usage(tool_calls=1),
    )
    message = Message(role="assistant", calls=(ToolCall(id="c1", function=FunctionCall(name="a.b", arguments="{}")),))

    assert entry.encode().decode() == (
        '{"parent":"ab12","task":"pay","output":{"type":"json","inline":{"é":[1,2.5]}},"at":"2026-01-02T03:04:05Z",'
        '"usage":{"tool_calls":1}}'
    )
    assert (
        message.encode() == b'{"role":"assistant","callTools":[{"id":"c1","function":{"name":"a.b","arguments":"{}"}}]}'
    )
