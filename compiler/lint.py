"""Lint: mistakes in a chain that is well formed. All of them are reported together."""

import re
from collections.abc import Iterator
from typing import Any

from ..schemas.plan import END, Plan, Task
from . import macros, templates
from .flow import Flow, Move, variable_names
from .handlers import HANDLERS, NUMERIC_OPERATORS, TEXT_OPERATORS, output_template, possible_evals
from .places import DataPath
from .report import Report, listed, quoted, shortened

_SPACED_MACRO = re.compile(r"\{\{(?:\s+var\s*|var\s+):[^}]*\}\}")
_VARIABLE = re.compile(r"\{\{-?\s*\.\w[^}]*\}\}")
_HYPHENATED = re.compile(r"\{\{(?:-\s)?\s*+\.(\w++)((?:-\w++)++)")


def lint(plan: Plan, flow: Flow, report: Report) -> None:
    ids, variables = dict.fromkeys(task.id for task in plan.tasks), dict.fromkeys(variable_names(plan))
    for index, task in enumerate(plan.tasks):
        check = _TaskLint(task, ("tasks", index), report, ids, variables)
        check.branches()
        check.texts()
        check.fixed_texts()
        if task.id in flow.reachable:
            check.input(flow)


class _TaskLint:
    def __init__(
        self, task: Task, path: DataPath, report: Report, ids: dict[str, None], variables: dict[str, None]
    ) -> None:
        self._task = task
        self._facts = HANDLERS[task.handler]
        self._path = path
        self._report = report
        self._ids = ids
        self._variables = variables

    def branches(self) -> None:
        task, evals = self._task, possible_evals(self._task)
        if self._facts.needs_labels and not task.labels:
            message = 'the model has no labels to choose from; add a branch with "operator": "equals" for each'
            self._error("route_without_labels", ("transition", "branches"), message)
        if evals is None:
            return
        gives = (
            f"the eval of {task.handler} is {listed(map(quoted, evals))}" if evals else f"{task.handler} has no eval"
        )
        for index, branch in enumerate(task.branches):
            path, matches = ("transition", "branches", index, "when"), TEXT_OPERATORS.get(branch.operator)
            fault = f"{branch.operator} {quoted(branch.when)} never matches, as {gives}"
            if branch.operator in NUMERIC_OPERATORS:
                self._error("dead_branch", path, f"{fault}; give the task an eval that yields a number")
            elif matches and evals and not any(matches(one, branch.when) for one in evals):
                message = f"{fault}; {self._report.suggest(branch.when, evals, 'to test anything else, set eval')}"
                tolerated = any(matches(one, branch.when) for one in self._facts.tolerated_evals)
                if task.tool and branch.when == "denied":
                    message = f"{fault}; a denied call goes to on_denied"
                if self._facts.rejects_dead_text and not tolerated:
                    self._error("dead_branch", path, message)
                else:
                    message = f"{fault}; a failure goes to on_failure" if tolerated else message
                    self._report.warn("no_effect", (*self._path, *path), message, task.id)

    def texts(self) -> None:
        task = self._task
        for key, text, is_template, sees_variables in (
            ("system_instruction", task.instruction, False, False),
            ("prompt_template", task.prompt_template, True, True),
            ("output_template", task.output_template, bool(output_template(task)), False),
            ("print", task.print_template, True, True),
        ):
            if text:
                self._macros((key,), text)
                if is_template:
                    self._template((key,), macros.placeholders(text), sees_variables=sees_variables)
        for path, text in _strings(task.scope.policies, ("execute_config", "tools_policies")):
            self._macros(path, text)
        shape = task.input_template.shape if task.input_template else None
        for path, text in (*_strings(shape, ("with",)), *_strings(task.eval_template, ("eval",))):
            self._data_template(path, text)
        if task.question.text:
            self._data_template((task.handler, "question"), task.question.text)
        for path, text in _strings(task.callee and task.callee.vars, (task.handler, "vars")):
            self._data_template(path, text)

    def fixed_texts(self) -> None:
        """A macro or a variable that is left as text would silently match nothing, or reach a tool as it is."""
        task, config = self._task, "execute_config"
        fixed = [(("transition", "branches", index, "when"), each.when) for index, each in enumerate(task.branches)]
        fixed += [((config, "tools"), name) for name in task.scope.selection or ()]
        fixed += [((config, "hide_tools"), name) for name in task.scope.hidden]
        fixed += [((config, "retry_policy", "fallback_model_id"), task.model.retry.fallback_model or "")]
        fixed += [(("approval", "approvers"), name) for name in task.question.gate.approvers]
        for path, text in fixed:
            if macros.has_macro(text) or _VARIABLE.search(text):
                advice = "to compare two values, compute an eval" if path[-1] == "when" else "write the name itself"
                self._error("bad_template", path, f"{path[-1]} takes no macros and is not a template; {advice}")
        for path, text in _strings(task.scope.policies, (config, "tools_policies")):
            if _VARIABLE.search(text):
                self._error("bad_template", path, "tools_policies is not a template; pass the value as {{var:name}}")

    def input(self, flow: Flow) -> None:
        task, accepts = self._task, self._facts.accepts
        if task.input_var and not flow.can_be_set(task.input_var, task):
            if task.input_var in self._variables:
                advice = "use a variable of a task that runs earlier; error variables need an on_failure on the way"
            else:
                advice = self._report.suggest(task.input_var, self._variables, 'use "input" or an earlier task\'s id')
            message = f"no path to this task sets {quoted(task.input_var)}; {advice}"
            self._error("unknown_input_var", ("input_var",), message)
        for move, types in flow.arrivals(task):
            # No type at all means a variable that is never set, which is reported where it is read.
            if accepts is not None and types and "any" not in types and not types & accepts:
                key, source = self._source(move)
                message = (
                    f"{task.handler} takes {listed(sorted(accepts))}, but {source} gives {listed(sorted(types))}; "
                    + ("use input_var to choose another input" if move else f"change or remove {key}")
                )
                self._error("input_type", (key,), message)

    def _source(self, move: Move | None) -> tuple[str, str]:
        if move:
            how = "the denial of " if move.denied else "the failure of " if move.failed else ""
            return "handler", f"{how}task {quoted(move.source)}"
        key = "prompt_template" if self._task.prompt_template else "with" if self._task.input_template else "input_var"
        return key, f"its {key}"

    def _macros(self, path: DataPath, text: str) -> None:
        key = _field(path)
        # In a template it is a syntax error, which is reported as such.
        if path[0] in ("system_instruction", "execute_config") and (spaced := _SPACED_MACRO.search(text)):
            message = f"{shortened(spaced[0])} in {key} would stay as it is; write {{{{var:name}}}}, with no spaces"
            self._error("bad_template", path, message)
        if macros.has_empty_var(text):
            self._error("empty_var_macro", path, f"{key} has a var macro with no name; write {{{{var:name}}}}")
        for payload in dict.fromkeys(macros.edge_counts(text)):
            if fault := self._edge_count_fault(payload):
                self._error("bad_edge_count", path, f"{{{{edge_count:{shortened(payload)}}}}} in {key} {fault}")

    def _edge_count_fault(self, payload: str) -> str | None:
        edge = macros.parse_edge(payload.strip())
        if edge is None:
            return "is not a move; write from->to, with two task ids"
        if edge[1] == END:
            return "is always 0, as the move to end is not counted; count a move between two tasks"
        for name in edge:
            if name not in self._ids:
                advice = self._report.suggest(name, self._ids, "name a task of this chain")
                return f"names {quoted(name)}, which is not a task; {advice}"
        return None

    def _data_template(self, path: DataPath, text: str) -> None:
        fields = {"question": "a question", "vars": "vars"}[str(path[1])] if path[0] in HANDLERS else "with and eval"
        hint = f"; macros do not work in {fields}" if macros.has_macro(text) else ""
        self._template(path, text, sees_variables=True, hint=hint)

    def _template(self, path: DataPath, source: str, *, sees_variables: bool, hint: str = "") -> None:
        if "{{" not in source:
            return
        try:
            templates.check(source)
        except templates.TemplateError as error:
            name = _HYPHENATED.search(source) if sees_variables else None
            if name and name[1] not in self._variables:
                spelled = shortened(name[1] + name[2])
                message = f'a name after a dot ends at the hyphen; write index . "{spelled}" for .{spelled}'
                self._error("unknown_template_var", path, f"{_field(path)}: {message}")
            else:
                self._error(
                    "bad_template", path, f"{_within(path, source, error.line)}: {shortened(str(error), 300)}{hint}"
                )
            return
        for name, line in templates.references(source).leading if sees_variables else ():
            if name not in self._variables:
                advice = self._report.suggest(name, self._variables, f"for a field of the input, write .input.{name}")
                message = (
                    f"{_within(path, source, line)}: there is no variable {quoted(name)}; {shortened(advice, 200)}"
                )
                self._error("unknown_template_var", path, message)

    def _error(self, kind: str, path: DataPath, message: str) -> None:
        self._report.error(kind, (*self._path, *path), message, self._task.id)


def _within(path: DataPath, source: str, line: int | None) -> str:
    return f"{_field(path)}, line {line}" if line and "\n" in source.rstrip() else _field(path)


def _field(path: DataPath) -> str:
    return "with" if path[0] == "with" else ".".join(map(str, path))


def _strings(shape: Any, path: DataPath) -> Iterator[tuple[DataPath, str]]:
    if isinstance(shape, str):
        yield path, shape
    elif isinstance(shape, dict | list):
        for step, item in shape.items() if isinstance(shape, dict) else enumerate(shape):
            yield from _strings(item, (*path, step))
