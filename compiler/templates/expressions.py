"""Compiles a pipeline to a function of dot and the `$variables`.

A template reaches only dict keys, a record's fields, and the functions and methods in our tables: never an attribute
of a Python object.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .analysis import Template
from .calls import Terms, bind_function, call_method, has_method
from .errors import TemplateError, suggestion
from .model import NULL, Missing, Record, describe, is_true
from .rendering import condition
from .syntax import nodes

Variables = list[list[Any]]
"""Name and value of each variable in scope, innermost last."""
Expression = Callable[..., Any]
"""Takes dot, the variables, and the piped value if there is one."""


def variable(variables: Variables, name: str) -> list[Any]:
    for entry in reversed(variables):
        if entry[0] == name:
            return entry
    raise TemplateError(f"{name} is not declared here")


def compile_pipeline(template: Template, pipeline: nodes.PipeNode) -> Expression:
    commands = [
        (_command(template, command.arguments, piped=index > 0), template.line(command.start))
        for index, command in enumerate(pipeline.commands)
    ]
    names = [declared.name for declared in pipeline.declarations]

    # The author has allowed for a missing value in all that is piped to a `default`.
    firsts = [command.arguments[0] for command in pipeline.commands]
    defaults = [
        at for at, term in enumerate(firsts) if isinstance(term, nodes.IdentifierNode) and term.name == "default"
    ]
    for at in range(1, max(defaults, default=0)):
        commands[at] = _allowing_missing(commands[at][0]), commands[at][1]

    def evaluate(dot: Any, variables: Variables) -> Any:
        value = None
        for command, line in commands:
            try:
                value = command(dot, variables) if value is None else command(dot, variables, value)
            except TemplateError as error:
                error.line = error.line or line
                raise
            if value is None:
                value = NULL
        for name in names:
            if pipeline.is_assignment:
                variable(variables, name)[1] = value
            else:
                variables.append([name, value])
        return value

    return evaluate


def _allowing_missing(command: Expression) -> Expression:
    def evaluate(*arguments: Any) -> Any:
        with condition():
            return command(*arguments)

    return evaluate


def _command(template: Template, terms: Sequence[nodes.TermNode], *, piped: bool) -> Expression:
    if isinstance(terms[0], nodes.NilNode):
        return _refusal("nil can only be a function's argument")
    return _term(template, terms[0], [*terms[1:], None] if piped else terms[1:])


def _refusal(message: str) -> Expression:
    """Go reports these mistakes only if they are reached."""

    def refuse(*_: Any) -> NoReturn:
        raise TemplateError(message)

    return refuse


def _term(template: Template, term: nodes.TermNode, terms: Terms = ()) -> Expression:
    """`terms` are the arguments that `term` is given."""
    arguments = [_term(template, argument) for argument in terms if argument is not None]
    match term:
        case nodes.IdentifierNode("and" | "or" as name):
            return _short_circuit(arguments, name == "or") if terms else _refusal(f"{name} takes at least 1 argument")
        case nodes.IdentifierNode(name):
            function = bind_function(name, terms)
            return lambda dot, variables, *piped: function([*[get(dot, variables) for get in arguments], *piped])
        case nodes.FieldNode() | nodes.VariableNode() | nodes.ParenthesizedNode() if term.fields:
            return _chain(_root(template, term), term.fields, arguments, terms, template.excerpt(term))
    if terms:
        return _refusal(f"{template.excerpt(term)} is not a function, so it takes no arguments")
    return _root(template, term)


def _root(template: Template, term: nodes.TermNode) -> Expression:
    """A term without its fields."""
    match term:
        case nodes.DotNode() | nodes.FieldNode():
            return lambda dot, _: dot
        case nodes.VariableNode(name):
            return lambda _, variables: variable(variables, name)[1]
        case nodes.ParenthesizedNode(pipeline):
            return compile_pipeline(template, pipeline)
    try:
        value = _constant(term)
    except ValueError:
        return _refusal(f"{template.excerpt(term)} is not a number that fits 64 bits")
    return lambda _dot, _variables: value


def _short_circuit(operands: list[Expression], stop_at: bool) -> Expression:
    def evaluate(dot: Any, variables: Variables, *piped: Any) -> Any:
        value = None
        for operand in operands:
            value = operand(dot, variables)
            if is_true(value) == stop_at:
                return value
        return piped[0] if piped else value

    return evaluate


def _chain(root: Expression, fields: Sequence[str], arguments: list[Expression], terms: Terms, text: str) -> Expression:
    missing = Missing(text)

    def evaluate(dot: Any, variables: Variables, *piped: Any) -> Any:
        value = root(dot, variables)
        for count, name in enumerate(fields, 1):
            if isinstance(value, dict):
                value = value.get(name, missing)
            elif type(value) is Missing:
                # Go gives up here, before it looks at any arguments.
                return missing
            elif not has_method(value, name):
                value = _record_field(value, name, text)
            elif count < len(fields):
                value = call_method(value, name, (), [])
            else:
                return call_method(value, name, terms, [*[get(dot, variables) for get in arguments], *piped])
        if terms:
            raise TemplateError(f"{text} is not a function, so it takes no arguments")
        return value

    return evaluate


def _record_field(value: Any, name: str, text: str) -> Any:
    advice = ""
    if isinstance(value, Record):
        if name in value.fields:
            return value.fields[name]
        advice = suggestion(name, value.fields) or f"; its fields are {', '.join(value.fields)}"
    elif isinstance(value, str) and value.lstrip().startswith("{"):
        advice = "; if it holds JSON, decode it with fromJson"
    raise TemplateError(f'in {text}, {describe(value)} has no field "{name}"{advice}')


def _constant(term: nodes.TermNode) -> Any:
    match term:
        case nodes.StringNode() | nodes.BoolNode():
            return term.value
        case nodes.CharacterNode():
            return ord(term.value)
        case nodes.NumberNode() | nodes.ComplexNode():
            return _number(term.text.replace("_", "").lower())
    return None


def _number(text: str) -> complex:
    digits = text.lstrip("+-")
    if text.endswith("i"):
        return complex(text[:-1] + "j")
    if digits.startswith("0x") and "p" in digits:
        return float.fromhex(text)
    if not digits.startswith("0x") and ("." in digits or "e" in digits):
        return float(text)
    number = int(text, 8 if digits.startswith("0") and digits.isdigit() else 0)
    if number >= 2**63:
        raise ValueError(text)
    return number
