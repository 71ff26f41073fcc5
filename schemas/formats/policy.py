"""Approval policies: the format that operators write, and the `Policy` that is pinned into a run."""

import re
from typing import Any, Literal, get_args

from pydantic import Field

from .. import limits
from ..base import Frozen, Section
from ..plan import ApprovalRules

Action = Literal["allow", "deny", "approve"]
Op = Literal[
    "eq",
    "glob",
    "host",
    "command_blacklist",
    "command_ask_always",
    "no_command_substitution",
    "command_prefix_allowlist",
    "gt",
    "ge",
    "lt",
    "le",
]

FILE_NAME = "policy.json"

COMMENT_KEY = re.compile(r"^(?://|#|[_$]?(?:description|comments?|notes?)$)")

# The built-in tool providers.
FILES = "local_fs"
BROWSE = "native-fs-browse"
SHELL = "local_shell"
WEB = "native-web"
OLD_WEB = "webtools"


def canonical_provider(name: str) -> str:
    """Return a provider's current name. The web provider also answers to an older one."""
    return WEB if name == OLD_WEB else name


class Condition(Frozen):
    """A compiled test of the argument `key`."""

    key: str
    op: Op
    values: tuple[str, ...] = ()
    """The listed hosts or commands, or else a single text, glob or numeric bound."""


class Rule(Frozen):
    """A compiled rule."""

    provider: str = ""
    """An empty provider or tool matches any."""
    tool: str = ""
    when: tuple[Condition, ...] = ()
    action: Action
    gate: ApprovalRules = ApprovalRules()

    def covers(self, provider: str, tool: str) -> bool:
        return self.provider in ("", canonical_provider(provider)) and self.tool in ("", tool)


class Policy(Frozen):
    """A compiled policy."""

    version: Literal[1]
    default_action: Action = "approve"
    rules: tuple[Rule, ...] = ()
    """Every rule of the file, in order, since decisions name a rule by its number."""


class WrittenCondition(Section):
    """A test of one argument of the call."""

    required = ("key", "op")

    key: str = Field("", description="The argument's name. An input that is text is called `stdin`.")
    op: str = Field("", description="How the argument is tested.", json_schema_extra={"enum": list(get_args(Op))})
    value: Any = Field(
        None,
        description="What it is tested against. Hosts, programs and prefixes are separated by commas.",
        json_schema_extra={"type": ["string", "number", "boolean"]},
    )


class WrittenEscalation(Section):
    """Who is also asked if an ask stays open. It keeps its id and its votes. Not in contenox."""

    required = ("after", "add")

    after: str = Field("", description='The time since the ask opened, such as "3d".')
    add: tuple[str, ...] = Field((), description="The people who are told, and may answer from then on.")


REMIND = 'When to remind people of an ask that is still open, such as ["1d", "3d"] after it opened.'


class WrittenRule(Section):
    """What happens to the calls that match."""

    required = ("action",)

    tools: str = Field("", description="A provider's name, such as `crm` for tools/crm.py. Empty or `*` is any.")
    tool: str = Field("", description="A tool's name within its provider. Empty or `*` is any.")
    when: tuple[WrittenCondition, ...] = Field((), description="Conditions, which must all hold.")
    action: str = Field(
        "", description="Run the call, refuse it, or ask a person.", json_schema_extra={"enum": list(get_args(Action))}
    )
    timeout_s: int = Field(
        0, ge=-1, le=limits.ASK_SECONDS, description="Seconds until the ask expires. 0 is seven days, and -1 is never."
    )
    on_timeout: str = Field(
        "", description="An ask that expires denies the call.", json_schema_extra={"enum": ["", "deny", "approve"]}
    )
    approvers: tuple[str, ...] = Field(
        (), min_length=1, max_length=limits.APPROVERS, description="Who may answer; else anyone. Not in contenox."
    )
    quorum: int = Field(1, ge=1, le=limits.QUORUM, description="How many people must approve. Not in contenox.")
    authenticated: bool = Field(False, description="Count only answers from the HTTP API. Not in contenox.")
    remind: tuple[str, ...] = Field((), max_length=limits.REMINDERS, description=f"{REMIND} Not in contenox.")
    escalate: WrittenEscalation | None = Field(None, description="Who is also asked, and when. Not in contenox.")


class WrittenPolicy(Section):
    """Which tool calls run, which are refused, and which wait for a person."""

    version: int = Field(1, ge=0, le=1, description="The version of the format.")
    default_action: str = Field(
        "",
        description="What happens to a call that no rule matches; `approve` if left out.",
        json_schema_extra={"enum": ["", *get_args(Action)]},
    )
    rules: tuple[WrittenRule, ...] = Field((), description="Tried in order; the first that matches decides.")
    compute: Any = Field(None, description="For contenox; not enforced.")
    attention: Any = Field(None, description="For contenox; not used.")
    trusted_binaries: Any = Field(None, description="For contenox; not enforced.")


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema for editors. Like the compiler, it rejects unknown keys in rules and conditions."""
    schema = WrittenPolicy.model_json_schema()
    for section in (WrittenPolicy, WrittenRule, WrittenCondition, WrittenEscalation):
        described = schema["$defs"].get(section.__name__, schema)
        described.pop("title")
        if section.required:
            described["patternProperties"] = {COMMENT_KEY.pattern: {}}
            described["additionalProperties"] = False
        for key, field in described["properties"].items():
            field.pop("title", None)
            field.pop("default", None)
            if key not in section.required and "type" in field:
                field["type"] = [*(field["type"] if isinstance(field["type"], list) else [field["type"]]), "null"]
                if "enum" in field:
                    field["enum"] = [*field["enum"], None]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Chainwright policy", **schema}
