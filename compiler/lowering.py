"""Turns a valid chain into a `Plan`: one spelling for "not given", times in seconds, values within their range."""

from collections.abc import Mapping
from typing import Any, cast

from ..schemas import chain as written
from ..schemas import limits
from ..schemas.plan import (
    END,
    Branch,
    Callee,
    DataTemplate,
    Extraction,
    Gate,
    Handler,
    ModelUse,
    Operator,
    Plan,
    Question,
    RetryRules,
    Task,
    ToolName,
    ToolScope,
    edge_name,
)
from . import macros
from .durations import parse_duration
from .handlers import COUNTER_OPERATOR, HANDLERS, NUMERIC_OPERATORS
from .report import quoted

_DAY_SECONDS = 24 * 3600
_MOST_DAYS = 3650


def lower(chain: written.Chain, schemas: Mapping[str, dict[str, Any]]) -> Plan:
    """Tasks and branches keep their order, so an index in the plan is an index in the document.

    `schemas` has the file of each `schema_path`.
    """
    return Plan(
        version=1,
        id=chain.id,
        description=chain.description,
        debug=chain.debug,
        token_limit=_limit(chain.token_limit),
        tasks=tuple(_task(task, chain.on_error, schemas) for task in chain.tasks),
    )


def parse_expiry(text: str) -> float | None:
    """The seconds that `expires` stands for; `None` is never. Raises `ValueError`."""
    if not text:
        return limits.ASK_SECONDS
    if text == "never":
        return None
    try:
        seconds = parse_duration(text) / 1e9
    except ValueError as error:
        raise ValueError(f'{error}; for no deadline, write "never"') from None
    if not 0 < seconds <= _MOST_DAYS * _DAY_SECONDS:
        raise ValueError(f'{quoted(text)} must be above zero and at most {_MOST_DAYS}d; for no deadline, write "never"')
    return seconds


def _task(task: written.TaskDefinition, on_error: str, schemas: Mapping[str, dict[str, Any]]) -> Task:
    handler, config = cast(Handler, task.handler), task.execute_config
    calls_tool = HANDLERS[handler].needs_tool
    schema = schemas.get(task.extract.schema_path, task.extract.schema_)
    return Task(
        id=task.id,
        handler=handler,
        description=task.description,
        input_var=task.input_var or None,
        prompt_template=task.prompt_template or None,
        input_template=None if task.with_ in (None, "") else DataTemplate(shape=task.with_),
        input_max_bytes=_limit(task.input_max_bytes),
        instruction=task.system_instruction or None,
        model=_model(config),
        scope=ToolScope(
            selection=config.tools,
            hidden=config.hide_tools,
            client_tools=config.pass_clients_tools,
            args=task.tools.args,
            policies=config.tools_policies,
        ),
        tool=ToolName(provider=task.tools.name, name=task.tools.tool_name) if calls_tool else None,
        output_template=task.output_template or None,
        question=_question(task),
        extraction=Extraction(json_schema=schema if handler == "extract" else None),
        callee=_callee(task),
        eval_template=task.eval or None,
        print_template=task.print or None,
        branches=tuple(map(_branch, task.transition.branches)),
        on_failure=task.transition.on_failure or None,
        on_denied=(task.transition.on_denied or None) if "transition.on_denied" in HANDLERS[handler].reads else None,
        pauses=(task.on_error or on_error) == "pause",
        retries=max(task.retry_on_failure, 0),
        timeout=_seconds(task.timeout),
    )


def _question(task: written.TaskDefinition) -> Question:
    approval, ask = task.approval, task.ask
    if task.handler == "approval":
        gate = Gate(
            approvers=tuple(name.strip() for name in approval.approvers),
            quorum=approval.quorum,
            authenticated=approval.authenticated,
            expires=parse_expiry(approval.expires),
        )
        return Question(text=approval.question or None, gate=gate, editable=approval.editable)
    if task.handler == "ask":
        gate = Gate(expires=parse_expiry(ask.expires))
        return Question(text=ask.question or None, gate=gate, answer_schema=ask.schema_)
    return Question()


def _callee(task: written.TaskDefinition) -> Callee | None:
    if task.handler == "map":
        block, collects = task.map, task.map.on_item_error == "collect"
        return Callee(workflow=block.workflow, vars=block.vars, concurrency=block.concurrency, collects=collects)
    return Callee(workflow=task.call.workflow, vars=task.call.vars) if task.handler == "call" else None


def _model(config: written.ExecuteConfig) -> ModelUse:
    return ModelUse(
        models=_candidates(config.model, *config.models),
        providers=_candidates(config.provider, *config.providers),
        temperature=config.temperature,
        max_tokens=_max_tokens(config.max_tokens),
        think=config.think,
        shift=config.shift,
        allow_truncated=config.allow_truncated,
        retry=_retry(config.retry_policy),
        asks_once=config.retry_policy.max_attempts == 1,
    )


def _max_tokens(cap: int | str) -> int | str | None:
    """Text that is no number is left for the start of a run, which expands its macros or fails on it."""
    try:
        return macros.parse_max_tokens(cap)
    except ValueError:
        return cap


def _retry(policy: written.RetryPolicy) -> RetryRules:
    return RetryRules(
        max_attempts=max(policy.max_attempts, 1),
        initial_backoff=_seconds(policy.initial_backoff) or RetryRules().initial_backoff,
        max_backoff=_seconds(policy.max_backoff),
        jitter=min(max(policy.jitter, 0), 1),
        rate_limit_min_wait=_seconds(policy.rate_limit_min_wait) or 0,
        fallback_model=policy.fallback_model_id or None,
        fallback_after=max(policy.fallback_after, 0),
    )


def _branch(branch: written.Branch) -> Branch:
    counts = branch.operator == COUNTER_OPERATOR
    edge = macros.parse_edge(branch.edge) if counts else None
    return Branch(
        operator=cast(Operator, branch.operator),
        when=branch.when.strip() if counts or branch.operator in NUMERIC_OPERATORS else branch.when,
        goto=None if branch.goto in ("", END) else branch.goto,
        edge=edge_name(*edge) if edge else None,
    )


def _candidates(*names: str) -> tuple[str, ...]:
    return tuple(name for name in names if name.strip())


def _limit(number: int) -> int | None:
    return number if number > 0 else None


def _seconds(duration: str | int) -> float | None:
    nanoseconds = parse_duration(duration or "0") if isinstance(duration, str) else duration
    return nanoseconds / 1e9 if nanoseconds > 0 else None
