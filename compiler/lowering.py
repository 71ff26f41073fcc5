"""Turns a valid chain into a `Plan`: one spelling for "not given", times in seconds, values within their range."""

from typing import cast

from ..schemas import chain as written
from ..schemas.plan import (
    Branch,
    DataTemplate,
    Handler,
    ModelUse,
    Operator,
    Plan,
    RetryRules,
    Task,
    ToolName,
    ToolScope,
    edge_name,
)
from . import macros
from .durations import parse_duration
from .handlers import COUNTER_OPERATOR, HANDLERS, NUMERIC_OPERATORS


def lower(chain: written.Chain) -> Plan:
    """Tasks and branches keep their order, so an index in the plan is an index in the document."""
    return Plan(
        version=1,
        id=chain.id,
        description=chain.description,
        debug=chain.debug,
        token_limit=_limit(chain.token_limit),
        tasks=tuple(map(_task, chain.tasks)),
    )


def _task(task: written.TaskDefinition) -> Task:
    handler, config = cast(Handler, task.handler), task.execute_config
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
        tool=ToolName(provider=task.tools.name, name=task.tools.tool_name) if HANDLERS[handler].needs_tool else None,
        output_template=task.output_template or None,
        eval_template=task.eval or None,
        print_template=task.print or None,
        branches=tuple(map(_branch, task.transition.branches)),
        on_failure=task.transition.on_failure or None,
        retries=max(task.retry_on_failure, 0),
        timeout=_seconds(task.timeout),
    )


def _model(config: written.ExecuteConfig) -> ModelUse:
    cap = config.max_tokens
    return ModelUse(
        models=_candidates(config.model, *config.models),
        providers=_candidates(config.provider, *config.providers),
        temperature=config.temperature,
        max_tokens=cap if isinstance(cap, str) and macros.has_macro(cap) else macros.parse_max_tokens(cap),
        think=config.think,
        shift=config.shift,
        retry=_retry(config.retry_policy),
    )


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
        goto=None if branch.goto in ("", written.END) else branch.goto,
        edge=edge_name(*edge) if edge else None,
    )


def _candidates(*names: str) -> tuple[str, ...]:
    return tuple(name for name in names if name.strip())


def _limit(number: int) -> int | None:
    return number if number > 0 else None


def _seconds(duration: str | int) -> float | None:
    nanoseconds = parse_duration(duration or "0") if isinstance(duration, str) else duration
    return nanoseconds / 1e9 if nanoseconds > 0 else None
