"""Lint of a valid chain: errors that would show only at run time, and warnings about what is probably not meant."""

import re
from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter

from ...schemas.base import Section
from ...schemas.formats.chain import TaskDefinition
from ...schemas.plan import END, Plan, Task, edge_name
from .. import macros, templates
from ..findings import Findings, listed, quoted, shortened
from ..handlers import COUNTER_OPERATOR, NUMERIC_OPERATORS, TEXT_OPERATORS, Handlers, HandlerSpec
from ..source.positions import DataPath, strings_in
from .dataflow import DataFlow, variable_names
from .fields import can_be_boolean, unknown_fields
from .graph import Edge, TaskGraph
from .loops import unbounded_loops
from .read import Draft
from .short import Variables

_SPACED_MACRO = re.compile(r"\{\{(?:\s+var\s*|var\s+):[^}]*\}\}")
_VARIABLE = re.compile(r"\{\{-?\s*\.\w[^}]*\}\}")
_HYPHENATED = re.compile(r"\{\{(?:-\s)?\s*+\.(\w++)((?:-\w++)++)")
_VARIABLE_NAME = re.compile(r"\{\{-?\s*+\.(\w+)")
_SHOWN_TASKS = 8

_Ignored = Iterator[tuple[DataPath, str]]
"""Settings that have no effect, each with its path in the task and a message."""


def lint(draft: Draft, plan: Plan, findings: Findings, handlers: Handlers) -> None:
    flow = DataFlow(TaskGraph(plan, handlers))
    # A branch also reads the tasks of the chain around it.
    tasks = [*(task.id for task in plan.tasks), *(name for name in draft.variables if name != "input")]
    ids, variables = (
        dict.fromkeys(task.id for task in plan.tasks),
        {name: draft.variables.get(name) for name in variable_names(tasks)},
    )
    for index, (written, task) in enumerate(zip(draft.chain.tasks, plan.tasks, strict=True)):
        check = _TaskLint(task, handlers[task.handler], ("tasks", index), findings, ids, variables)
        check.branches()
        check.texts(draft.expansions[index].templates if task.short else ())
        check.fixed_texts()
        if task.id in flow.reachable:
            check.input(flow)
        else:
            keys = "a next, a case" if task.short else "a goto"
            message = f"no run can reach this task; name it in {keys} or an on_failure, or remove it"
            findings.warn("unreachable_task", ("tasks", index), message, task.id)
        for kind, path, message in _warnings(written, task, handlers, variables):
            findings.warn(kind, ("tasks", index, *path), message, task.id)
    _warn_of_loops(plan, flow, findings)


class _TaskLint:
    """Reports the errors in one task."""

    def __init__(
        self,
        task: Task,
        handler: HandlerSpec,
        path: DataPath,
        findings: Findings,
        ids: Collection[str],
        variables: Variables,
    ) -> None:
        self._task = task
        self._handler = handler
        self._path = path
        self._findings = findings
        self._ids = ids
        self._variables = variables

    def branches(self) -> None:
        task, evals = self._task, self._handler.possible_evals(self._task)
        if self._handler.needs_labels and not task.labels:
            message = 'the model has no labels to choose from; add a branch with "operator": "equals" for each'
            self._error("route_without_labels", ("transition", "branches"), message)
        if evals is None:
            return
        gives = (
            f"the eval of {task.handler} is {listed(map(quoted, evals))}" if evals else f"{task.handler} has no eval"
        )
        for index, branch in enumerate(task.branches):
            path, matches = ("transition", "branches", index, "when"), TEXT_OPERATORS.get(branch.operator)
            problem = f"{branch.operator} {quoted(branch.when)} never matches, as {gives}"
            if branch.operator in NUMERIC_OPERATORS:
                self._error("dead_branch", path, f"{problem}; give the task an eval that yields a number")
            elif matches and evals and not any(matches(one, branch.when) for one in evals):
                message = f"{problem}; {self._findings.suggest(branch.when, evals, 'to test anything else, set eval')}"
                tolerated = any(matches(one, branch.when) for one in self._handler.tolerated_evals)
                if task.tool and branch.when == "denied":
                    message = f"{problem}; a denied call goes to on_denied"
                if self._handler.rejects_dead_branches and not tolerated:
                    self._error("dead_branch", path, message)
                else:
                    message = f"{problem}; a failure goes to on_failure" if tolerated else message
                    self._findings.warn("no_effect", (*self._path, *path), message, task.id)

    def texts(self, more: Iterable[tuple[DataPath, str]]) -> None:
        """Check the task's templates and macros, and the `more` that its verb has."""
        task = self._task
        for key, text, is_template, sees_variables in (
            ("system_instruction", task.instruction, task.short, task.short),
            ("prompt_template", task.prompt_template, True, True),
            ("output_template", task.output_template, bool(self._handler.output_template(task)), False),
            ("print", task.print_template, True, True),
        ):
            if text:
                self._macros((key,), text)
                if is_template:
                    self._template((key,), macros.placeholders(text), sees_variables=sees_variables)
        for path, text in strings_in(task.scope.policies, ("execute_config", "tools_policies")):
            self._macros(path, text)
        shape = task.input_template.shape if task.input_template else None
        for path, text in (*strings_in(shape, ("with",)), *strings_in(task.eval_template, ("eval",)), *more):
            self._data_template(path, text)
        for text in task.attach:
            self._data_template(("attach",) if task.short else (task.handler, "attach"), text)
        if task.question.text:
            self._data_template((task.handler, "question"), task.question.text)
        for path, text in strings_in(task.callee and task.callee.vars, (task.handler, "vars")):
            self._data_template(path, text)

    def fixed_texts(self) -> None:
        """Report macros and variables in fields that expand neither, where they would match nothing or reach a tool."""
        task, config = self._task, "execute_config"
        fixed = [(("transition", "branches", index, "when"), each.when) for index, each in enumerate(task.branches)]
        fixed += [((config, "tools"), name) for name in task.scope.selection or ()]
        fixed += [((config, "hide_tools"), name) for name in task.scope.hidden]
        fixed += [((config, "retry_policy", "fallback_model_id"), task.model.retry.fallback_model or "")]
        fixed += [(("approval", "approvers"), name) for name in task.question.gate.approvers]
        for path, text in fixed:
            if macros.has_macro(text) or _VARIABLE.search(text):
                computed = "a switch" if task.short else "an eval"
                advice = f"to compare two values, compute {computed}" if path[-1] == "when" else "write the name itself"
                self._error(
                    "bad_template",
                    path,
                    f"{self._field(path) if task.short else path[-1]} takes no macros and is not a template; {advice}",
                )
        for path, text in strings_in(task.scope.policies, (config, "tools_policies")):
            if _VARIABLE.search(text):
                self._error("bad_template", path, "tools_policies is not a template; pass the value as {{var:name}}")

    def input(self, flow: DataFlow) -> None:
        task, accepts = self._task, self._handler.accepts
        if task.input_var and not flow.can_be_set(task.input_var, task):
            if task.input_var in self._variables:
                advice = "use a variable of a task that runs earlier; error variables need an on_failure on the way"
            else:
                advice = self._findings.suggest(task.input_var, self._variables, 'use "input" or an earlier task\'s id')
            message = f"no path to this task sets {quoted(task.input_var)}; {advice}"
            self._error("unknown_input_var", ("input_var",), message)
        for edge, types in flow.input_types(task):
            # No type at all means a variable that is never set, which is reported where it is read.
            if accepts is not None and types and "any" not in types and not types & accepts:
                (key, source), chooser = self._source(edge), "with" if task.short else "input_var"
                name = self._handler.written_name(task)
                message = f"{name} takes {listed(sorted(accepts))}, but {source} gives {listed(sorted(types))}; " + (
                    f"use {chooser} to choose another input" if edge else f"change or remove {self._field((key,))}"
                )
                self._error("input_type", (key,), message)

    def _source(self, edge: Edge | None) -> tuple[str, str]:
        if edge:
            how = "the denial of " if edge.denied else "the failure of " if edge.failed else ""
            return "handler", f"{how}task {quoted(edge.source)}"
        key = "prompt_template" if self._task.prompt_template else "with" if self._task.input_template else "input_var"
        return key, f"its {self._field((key,))}"

    def _macros(self, path: DataPath, text: str) -> None:
        key = self._field(path)
        # In a template it is a syntax error, which is reported as such.
        is_plain = path[0] in ("system_instruction", "execute_config") and not self._task.short
        if is_plain and (spaced := _SPACED_MACRO.search(text)):
            message = f"{shortened(spaced[0])} in {key} would stay as it is; write {{{{var:name}}}}, with no spaces"
            self._error("bad_template", path, message)
        if macros.has_empty_var(text):
            self._error("empty_var_macro", path, f"{key} has a var macro with no name; write {{{{var:name}}}}")
        for payload in dict.fromkeys(macros.edge_counts(text)):
            if problem := self._edge_count_problem(payload):
                self._error("bad_edge_count", path, f"{{{{edge_count:{shortened(payload)}}}}} in {key} {problem}")

    def _edge_count_problem(self, payload: str) -> str | None:
        edge = macros.parse_edge(payload.strip())
        if edge is None:
            return "is not a move; write from->to, with two task ids"
        if edge[1] == END:
            return "is always 0, as the move to end is not counted; count a move between two tasks"
        for name in edge:
            if name not in self._ids:
                advice = self._findings.suggest(name, self._ids, "name a task of this chain")
                return f"names {quoted(name)}, which is not a task; {advice}"
        return None

    def _data_template(self, path: DataPath, text: str) -> None:
        if self._task.short:
            self._macros(path, text)
            is_valid = self._template(path, source := macros.placeholders(text), sees_variables=True)
            # The placeholder of a macro says nothing about its value.
            if path == ("if",) and is_valid and not (source == "0" != text or can_be_boolean(source, self._variables)):
                example = 'as in "{{gt .order.total 100}}" or "{{not (empty .order.note)}}"'
                self._error(
                    "bad_if", path, f"if must give true or false, and {quoted(text)} does not; write it {example}"
                )
            return
        fields = "with and eval" if path[0] in ("with", "eval") else "a question" if path[1] == "question" else path[1]
        hint = f"; macros do not work in {fields}" if macros.has_macro(text) else ""
        self._template(path, text, sees_variables=True, hint=hint)

    def _template(self, path: DataPath, source: str, *, sees_variables: bool, hint: str = "") -> bool:
        """Report the template's mistakes, and return whether it can be parsed."""
        if "{{" not in source:
            return True
        try:
            templates.check(source)
        except templates.TemplateError as error:
            name = _HYPHENATED.search(source) if sees_variables else None
            if name and name[1] not in self._variables:
                spelled = shortened(name[1] + name[2])
                message = f'a name after a dot ends at the hyphen; write index . "{spelled}" for .{spelled}'
                self._error("unknown_template_var", path, f"{self._field(path)}: {message}")
            else:
                self._error(
                    "bad_template",
                    path,
                    f"{self._within(path, source, error.line)}: {shortened(str(error), 300)}{hint}",
                )
            return False
        for line, name, owner, known in unknown_fields(source, self._variables) if sees_variables else ():
            place = self._within(path, source, line)
            if owner:
                has = f"its fields are {', '.join(known)}" if known else "its schema gives it no fields"
                advice = shortened(self._findings.suggest(name, known, has), 200)
                self._error("unknown_field", path, f"{place}: {shortened(owner)} has no field {quoted(name)}; {advice}")
            # As in contenox, a full task may test a name that does not exist, as long as no action starts with it.
            elif self._task.short or (name, line) in templates.references(source).leading:
                advice = self._findings.suggest(name, known, f"for a field of the input, write .input.{name}")
                message = f"{place}: there is no variable {quoted(name)}; {shortened(advice, 200)}"
                self._error("unknown_template_var", path, message)
        return True

    def _error(self, kind: str, path: DataPath, message: str) -> None:
        self._findings.error(kind, (*self._path, *path), message, self._task.id)

    def _within(self, path: DataPath, source: str, line: int | None) -> str:
        return f"{self._field(path)}, line {line}" if line and "\n" in source.rstrip() else self._field(path)

    def _field(self, path: DataPath) -> str:
        """Return the name under which the author wrote this part of the task."""
        written = self._findings.written((*self._path, *path))[2:]
        return str(written[0]) if path[0] == "with" else ".".join(map(str, written))


def _warn_of_loops(plan: Plan, flow: DataFlow, findings: Findings) -> None:
    indexes = {task.id: index for index, task in enumerate(plan.tasks)}
    for cycle in unbounded_loops(plan, flow.edges):
        first = cycle[0]
        index, field = indexes[first.source], (str(first.exit),)
        if first.branch is not None:
            field = ("transition", "branches", first.branch, "goto")
        elif not plan.tasks[index].short:
            field = ("transition", *field)
        short = {edge.source for edge in cycle if plan.tasks[indexes[edge.source]].short}
        findings.warn("unbounded_cycle", ("tasks", index, *field), _describe_loop(cycle, short), first.source)


def _warnings(
    written: TaskDefinition, task: Task, handlers: Handlers, variables: Collection[str]
) -> Iterator[tuple[str, DataPath, str]]:
    """Yield the kind, path and message of each warning about one task."""
    for path, message in (
        *_ignored_fields(written, task, handlers),
        *_ignored_branches(written),
        *_ignored_expiry(task),
        *_ignored_templates(task, variables),
    ):
        yield "no_effect", path, message
    cap = task.model.max_tokens
    if isinstance(cap, str) and not macros.has_macro(cap):
        message = f"max_tokens {quoted(cap)} is not a number of tokens, so the run will fail before its first step"
        yield "bad_max_tokens", ("execute_config", "max_tokens"), f"{message}; use a whole number, or 0 for no limit"


def _describe_loop(cycle: list[Edge], short: set[str]) -> str:
    tasks = [shortened(edge.source) for edge in cycle]
    route = " -> ".join([*tasks[:_SHOWN_TASKS], *(["…"] if len(tasks) > _SHOWN_TASKS else []), tasks[0]])
    # A task that fails or is denied never reads its branches, so the counter must be on one that succeeds.
    edge = next((edge for edge in cycle if edge.branch is not None), None)
    if edge is None and short:
        fix = "put a task with max_visits on it that is neither skipped nor fails, or use retry_on_failure"
    elif edge and edge.source in short:
        fix = f"give {quoted(edge.source)} a max_visits"
    elif edge is None:
        fix = "put a noop task with an edge_traversed_at_least branch on it, or use retry_on_failure"
    else:
        counted = quoted(edge_name(edge.source, edge.target), length=300)
        branch = f'{{"operator": "{COUNTER_OPERATOR}", "edge": {counted}, "when": "10", "goto": "end"}}'
        fix = f"give {quoted(edge.source)} a first branch such as {branch}"
    return f"no counter ends the loop {route}, so it may continue until a budget or the step limit stops it; {fix}"


def _ignored_fields(written: TaskDefinition, task: Task, handlers: Handlers) -> _Ignored:
    handler = handlers[task.handler]
    for field in () if task.short else sorted({key for each in handlers.values() for key in each.keys}):
        if field not in handler.keys and _is_given(attrgetter(field)(written)):
            readers = listed(name for name, other in handlers.items() if field in other.keys)
            yield tuple(field.split(".")), f"{task.handler} ignores {field}; remove it, or use the handler {readers}"
    if task.callee and task.timeout is not None:
        yield ("timeout",), f"{task.handler} ignores timeout; give the tasks of its workflow one"
    if written.on_error == "pause" and task.on_failure:
        yield ("on_error",), "a failure goes to on_failure, so the task never pauses; remove one of them"
    if not handler.succeeds:
        leads_on = any(branch.goto for branch in task.branches)
        for path, given in ((("print",), written.print), (("eval",), written.eval), (("transition",), leads_on)):
            if given:
                unread = "branches are" if path == ("transition",) else f"{path[0]} is"
                name, unread = handler.written_name(task), "next, cases and print are" if task.short else unread
                yield path, f"{name} always fails, so its {unread} never read; only on_failure leads on"


def _is_given(value: object) -> bool:
    if isinstance(value, Section):
        return any(getattr(value, name) for name in value.model_fields_set)
    return bool(value)


def _ignored_branches(task: TaskDefinition) -> _Ignored:
    has_default = False
    for index, branch in enumerate(task.transition.branches):
        path = ("transition", "branches", index)
        if branch.edge and branch.operator != COUNTER_OPERATOR:
            yield (*path, "edge"), f"{branch.operator} ignores edge; remove it, or use {COUNTER_OPERATOR}"
        if has_default and branch.operator == "default":
            yield path, "only the first default branch is ever taken; remove this one"
        has_default = has_default or branch.operator == "default"


def _ignored_expiry(task: Task) -> _Ignored:
    if task.question.gate.expires is None and task.on_expired:
        yield ("on_expired",), "the question never expires; remove on_expired, or set expires"
    if task.question.gate.expires is None and not task.eval_template:
        for index, branch in enumerate(task.branches):
            if (branch.operator, branch.when) == ("equals", "expired"):
                yield (
                    ("transition", "branches", index),
                    "the question never expires; remove this branch, or set expires",
                )


def _ignored_templates(task: Task, variables: Collection[str]) -> _Ignored:
    def names_variable(text: str) -> bool:
        return any(match[1] in variables for match in _VARIABLE_NAME.finditer(text))

    if task.instruction and not task.short and names_variable(task.instruction):
        yield ("system_instruction",), "system_instruction is not a template; use variables in prompt_template"
    for key, text in task.scope.args.items():
        if names_variable(text) or macros.has_macro(text):
            yield ("tools", "args", key), "args are passed as written; compute a tool's arguments in with"
