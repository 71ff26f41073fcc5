"""Turns a valid chain into a `Plan`, in which "not given" has one form, times are seconds and values are in range."""

from collections.abc import Sequence
from typing import cast

from ...schemas.formats import chain as written
from ...schemas.plan import (
    END,
    Branch,
    DataTemplate,
    ModelUse,
    Operator,
    Plan,
    RetryRules,
    Task,
    ToolName,
    ToolScope,
    edge_name,
)
from .. import macros
from ..durations import parse_duration
from ..handlers import COUNTER_OPERATOR, NUMERIC_OPERATORS, Handlers, HandlerSpec, TaskFields
from ..verbs import Schema


def lower(
    chain: written.Chain, handlers: Handlers, handler_fields: Sequence[TaskFields], input_schema: Schema | None
) -> Plan:
    """Return the plan. Tasks and branches keep their order, so an index in the plan is an index in the document."""
    tasks = zip(chain.tasks, handler_fields, strict=True)
    return Plan(
        version=1,
        id=chain.id,
        description=chain.description,
        debug=chain.debug,
        token_limit=_limit(chain.token_limit),
        input_schema=input_schema,
        tasks=tuple(_task(task, handlers[task.handler], chain.on_error, fields) for task, fields in tasks),
    )


def _task(task: written.TaskDefinition, handler: HandlerSpec, on_error: str, handler_fields: TaskFields) -> Task:
    config = task.execute_config
    return Task(
        id=task.id,
        handler=task.handler,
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
        tool=ToolName(provider=task.tools.name, name=task.tools.tool_name) if handler.needs_tool else None,
        output_template=task.output_template or None,
        eval_template=task.eval or None,
        print_template=task.print or None,
        branches=tuple(map(_branch, task.transition.branches)),
        on_failure=task.transition.on_failure or None,
        on_denied=(task.transition.on_denied or None) if "transition.on_denied" in handler.reads else None,
        pauses=(task.on_error or on_error) == "pause",
        retries=max(task.retry_on_failure, 0),
        timeout=_seconds(task.timeout),
    ).replace(**handler_fields)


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
    """Return the number. Other text is kept for the start of a run, which expands its macros or fails on it."""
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


def _branch(branch: written.BranchSection) -> Branch:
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
