"""Resolves a plan for one run: its policy, and the tools, models and macros of each task."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from ...schemas.formats.policy import OLD_WEB, WEB, Policy
from ...schemas.plan import Plan, Task, ToolSpec
from ...schemas.stored import ModelChoice, RunConfig
from ...schemas.text import SUGGESTED_MODEL
from ..handlers import Handlers
from ..macros import MacroError, MacroScope, expand, expand_policies, parse_max_tokens, parse_think
from ..policy.compile import compile_policy
from ..source.positions import strings_in

HOW_TO_SET_A_MODEL = (
    f"set CHAINWRIGHT_MODEL=provider/model (such as {SUGGESTED_MODEL} with OPENAI_API_KEY, or ollama/qwen3:8b), "
    'or put model = "provider/model" in chainwright.toml'
)
_USUAL_PROVIDER = "openai"


class PinError(Exception):
    """The plan cannot run with these vars and settings."""

    def __init__(self, task: str, problem: str) -> None:
        super().__init__(f'task "{task}": {problem}')
        self.task = task


def project_policy(file: Path) -> Policy | None:
    """Return the project's policy, if it has one. Raises `InvalidChainError`, so that a broken one stops the run."""
    # A broken link counts as a policy, which then cannot be read.
    return compile_policy(file).require() if os.path.lexists(file) else None


def selects(selection: Sequence[str] | None, provider: str) -> bool:
    """Return whether a task's `tools` list selects the provider."""
    if selection is None or any(f"!{name}" in selection for name in names_of(provider)):
        return False
    return "*" in selection or provider in selection


def names_of(provider: str) -> tuple[str, ...]:
    """Return all names of a provider. An exclusion or `hide_tools` entry applies under any of them."""
    return (WEB, OLD_WEB) if provider in (WEB, OLD_WEB) else (provider,)


def providers_used(plan: Plan, available: Iterable[str]) -> list[str]:
    called = {task.tool.provider for task in plan.tasks if task.tool}
    selections = {task.scope.selection for task in plan.tasks}
    return [name for name in available if name in called or any(selects(each, name) for each in selections)]


def names_provider(plan: Plan, provider: str) -> bool:
    """Return whether the plan names a built-in provider. `*` does not count, or it would grow with each release."""
    used = {name for task in plan.tasks for name in (*(task.scope.selection or ()), task.tool and task.tool.provider)}
    # A provider's other name, where it only sets policy keys, must not bring the tools a second time.
    if used.intersection(names := names_of(provider)):
        return provider in used
    return provider == next((name for name in names if any(name in task.scope.policies for task in plan.tasks)), None)


def missing_providers(plan: Plan, available: Iterable[str]) -> list[str]:
    """Return the providers that a task calls or offers by name, and that do not exist."""
    named = {name for task in plan.tasks for name in task.scope.selection or () if name[:1] not in ("*", "!", "")}
    named |= {task.tool.provider for task in plan.tasks if task.tool}
    return sorted(named - set(available))


def tools_named(task: Task) -> list[str]:
    """Return the providers and tools that a task calls, offers or leaves out by name."""
    scope = task.scope
    providers = [name.removeprefix("!") for name in scope.selection or () if name != "*"]
    return [*([str(task.tool)] if task.tool else []), *providers, *scope.only, *scope.hidden]


def misspelt_rules(policy: Policy, providers: Sequence[str], tools: Sequence[ToolSpec]) -> list[str]:
    """Return warnings about rules that look misspelt and so match nothing. `tools` are the tools in use."""
    warnings = []
    for number, rule in enumerate(policy.rules, 1):
        if rule.provider and rule.provider not in providers:
            written, known = rule.provider, list(providers)
        else:
            written, known = rule.tool, [tool.name for tool in tools if rule.provider in ("", tool.provider)]
        by_lower = {name.lower(): name for name in known}
        if written and written not in known and (near := difflib.get_close_matches(written.lower(), by_lower, 1, 0.8)):
            warnings.append(f'rule {number} of policy.json names "{written}"; did you mean "{by_lower[near[0]]}"?')
    return warnings[:20]


def with_model_vars(given: Mapping[str, str], default_model: str | None) -> dict[str, str]:
    """Return the caller's vars, with the default model under the names that chains use for it."""
    if default_model is None:
        return dict(given)
    provider, _, model = default_model.partition("/")
    defaults = {"model": model, "provider": provider, "default_model": model, "default_provider": provider}
    return {**given, **{name: value for name, value in defaults.items() if not _look_up(given, name)}}


def _look_up(given: Mapping[str, str], name: str) -> str | None:
    return given.get(name) or given.get(name.replace("_", "-"))


def macro_scope(plan: Plan, pin: RunConfig, task: Task, started: datetime, counters: Mapping[str, int]) -> MacroScope:
    tools: dict[str, list[str]] = {}
    for tool in selected_tools(pin.tools, task.scope.selection):
        tools.setdefault(tool.provider, []).append(tool.name)
    return MacroScope(
        vars=pin.vars,
        chain_id=plan.branch_of or plan.id,
        tools=tools,
        started=started,
        os=pin.os,
        arch=pin.arch,
        counters=counters,
    )


def selected_tools(tools: Iterable[ToolSpec], selection: Sequence[str] | None) -> list[ToolSpec]:
    return [tool for tool in tools if selects(selection, tool.provider)]


def choose_models(
    plan: Plan,
    handlers: Handlers,
    pin: RunConfig,
    started: datetime,
    default_model: str | None,
    problem: Callable[[str], str | None],
) -> dict[str, ModelChoice]:
    """Return the model settings of each task that uses a model, by task id.

    Every task's macros are expanded here once, so that a missing var stops the run before any call.
    `problem` says why a provider cannot be used, if it cannot.
    """
    choices = {}
    for task in plan.tasks:
        scope = macro_scope(plan, pin, task, started, {})
        try:
            choice = _expand_task(task, scope)
        except (MacroError, ValueError) as error:
            raise PinError(task.id, _explain(error, task, scope, default_model)) from None
        if handlers[task.handler].uses_model:
            choices[task.id] = _with_defaults(task, choice, default_model, problem)
    return choices


def _expand_task(task: Task, scope: MacroScope) -> ModelChoice:
    expand(task.instruction or "", scope, "instruction")
    expand_policies(task.scope.policies, scope)
    for template in (task.prompt_template, task.output_template, task.print_template):
        expand(template or "", scope, "template")
    if task.short:
        shape, passed = task.input_template and task.input_template.shape, task.callee and task.callee.vars
        shape = [shape, list(task.attach), task.undo and task.undo.input_template and task.undo.input_template.shape]
        for _, text in strings_in([shape, passed, task.condition, task.eval_template, task.question.text, task.config]):
            expand(text, scope, "template")

    def names(texts: Iterable[str]) -> tuple[str, ...]:
        expanded = (expand(text, scope, "setting").strip() for text in texts)
        return tuple(dict.fromkeys(filter(None, expanded)))

    use = task.model
    max_tokens = expand(use.max_tokens, scope, "setting") if isinstance(use.max_tokens, str) else use.max_tokens
    models, providers = names(use.models), names(use.providers)
    if task.short and models and "/" in models[0]:
        provider, _, model = models[0].partition("/")
        models, providers = (model,), (provider,)
    return ModelChoice(
        models=models,
        providers=providers,
        max_tokens=parse_max_tokens(max_tokens),
        think=parse_think(expand(use.think, scope, "setting")),
    )


def _explain(error: Exception, task: Task, scope: MacroScope, default_model: str | None) -> str:
    """Return the error's text, and how to set a model if that would have given the missing var."""
    if default_model is None:
        try:
            _expand_task(task, replace(scope, vars=with_model_vars(scope.vars, "some/model")))
        except (MacroError, ValueError) as other:
            if str(other) == str(error):
                return str(error)
        return f"{error}. No model is set: {HOW_TO_SET_A_MODEL}"
    return str(error)


def _with_defaults(
    task: Task, choice: ModelChoice, default_model: str | None, problem: Callable[[str], str | None]
) -> ModelChoice:
    provider, _, model = (default_model or f"{_USUAL_PROVIDER}/").partition("/")
    if not choice.models and not model:
        raise PinError(task.id, f"no model is set; {HOW_TO_SET_A_MODEL}")
    problems = {name: problem(name) for name in choice.providers or (provider,)}
    if not (usable := tuple(name for name, why in problems.items() if why is None)):
        raise PinError(task.id, "\n".join(filter(None, problems.values())))
    return choice.model_copy(update={"models": choice.models or (model,), "providers": usable})
