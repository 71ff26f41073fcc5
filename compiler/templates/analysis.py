"""Checks that the names in a template exist, and finds out which of the run's variables it reads.

The functions' signatures are here, not in `functions`, so that checking a template imports no implementation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ...schemas.text import valid_unicode
from .errors import TemplateError, did_you_mean
from .parser import (
    TOO_DEEP,
    AccessNode,
    Body,
    ControlNode,
    FunctionNode,
    LiteralNode,
    PipelineNode,
    TemplateCallNode,
    Term,
    parse,
)

_MAX_CACHED_CHARS = 64 * 1024


class FunctionSignature(NamedTuple):
    """The types of the required parameters, and the type of any further arguments."""

    required: tuple[str, ...]
    variadic: str | None

    @classmethod
    def parse(cls, text: str) -> "FunctionSignature":
        """Read a list of types such as "string any..."."""
        kinds = text.split()
        variadic = kinds.pop().removesuffix("...") if text.endswith("...") else None
        return cls(tuple(kinds), variadic)


# Each key lists parameter types, and its value lists the functions that take them.
_BY_PARAMETERS = {
    "": "hello now uuidv4",
    "any": """add1 add1f ago ceil deepCopy duration durationRound empty float64 floor htmlDate int int64 kindOf len
        mustDeepCopy mustToJson mustToPrettyJson mustToRawJson not sortAlpha toDecimal toJson toPrettyJson toRawJson
        toString toStrings typeOf""",
    "any...": "add addf all any cat coalesce dict dig html js list print println quote squote tuple urlquery",
    "any any": "deepEqual div ge gt has le lt mod mustHas ne sub",
    "any any...": "and biggest call default divf index max maxf min minf mul mulf or subf",
    "any any any...": "eq",
    "any any bool": "ternary",
    "any int float...": "round",
    "any string": "htmlDateInZone",
    "dict": "urlJoin values",
    "dict...": "keys",
    "dict dict...": "merge mergeOverwrite mustMerge mustMergeOverwrite",
    "dict string": "get hasKey unset",
    "dict string...": "omit pick",
    "dict string any": "set",
    "int": "randAlpha randAlphaNum randAscii randBytes randNumeric until",
    "int...": "seq",
    "int int": "randInt",
    "int int int": "untilStep",
    "int int string": "abbrevboth substr",
    "int list": "chunk mustChunk",
    "int string": "abbrev indent nindent repeat trunc wrap",
    "int string string": "wrapWith",
    "int string string string string": "derivePassword",
    "list": """compact first initial last mustCompact mustFirst mustInitial mustLast mustRest mustReverse mustUniq rest
        reverse uniq""",
    "list...": "concat",
    "list any": "append mustAppend mustPrepend mustPush prepend push",
    "list any...": "mustSlice mustWithout slice without",
    "string": """adler32sum atoi b32dec b32enc b64dec b64enc base bcrypt camelcase clean dir ext fail fromJson
        genPrivateKey initials isAbs kebabcase lower mustFromJson nospace osBase osClean osDir osExt osIsAbs
        regexQuoteMeta semver sha1sum sha256sum sha512sum shuffle snakecase swapcase title trim untitle upper
        urlParse""",
    "string any": "date join kindIs typeIs typeIsLike",
    "string any...": "printf",
    "string any any int": "genSelfSignedCert",
    "string any any int any": "genSignedCert",
    "string any any int any string": "genSignedCertWithKey",
    "string any any int string": "genSelfSignedCertWithKey",
    "string any string": "dateInZone date_in_zone",
    "string dict...": "pluck",
    "string int": "genCA",
    "string int string": "genCAWithKey splitn",
    "string string": """buildCustomCert contains decryptAES encryptAES hasPrefix hasSuffix htpasswd mustRegexFind
        mustRegexMatch mustToDate regexFind regexMatch semverCompare split splitList toDate trimAll trimPrefix
        trimSuffix trimall""",
    "string string int": "mustRegexFindAll mustRegexSplit plural regexFindAll regexSplit",
    "string string string": """mustRegexReplaceAll mustRegexReplaceAllLiteral regexReplaceAll regexReplaceAllLiteral
        replace""",
    "string time": "dateModify date_modify mustDateModify must_date_modify",
    "time": "unixEpoch",
}

SIGNATURES = {name: FunctionSignature.parse(key) for key, names in _BY_PARAMETERS.items() for name in names.split()}

_IMPURE = frozenset(
    {"now", "ago", "durationRound", "uuidv4", "shuffle", "bcrypt", "htpasswd", "encryptAES"}
    # These print the current time when their argument is not a time.
    | {"date", "dateInZone", "date_in_zone", "htmlDate", "htmlDateInZone"}
    | {name for name in SIGNATURES if name.startswith(("rand", "gen"))}
)
_MUTATING = frozenset({"set", "unset", "merge", "mergeOverwrite", "mustMerge", "mustMergeOverwrite"})

_UNSUPPORTED = {
    **dict.fromkeys(("env", "expandenv"), "templates cannot read the environment; pass the value as a var"),
    "getHostByName": "templates cannot use the network",
    **dict.fromkeys(("toYaml", "fromYaml", "required", "include", "tpl", "lookup"), "it belongs to Helm, not to Sprig"),
}


@dataclass(frozen=True)
class References:
    """What a template reads when its dot is the run's variables."""

    names: frozenset[str] = frozenset()
    """The variables that it may read by name."""
    whole: bool = False
    """Whether it uses the variables as a whole, and so may read any of them."""
    leading: tuple[tuple[str, int], ...] = ()
    """The name and line of each action that starts with `.name`."""
    impure: bool = False
    """Whether it may read the clock or draw random numbers."""


def parse_template(source: str) -> "ParsedTemplate":
    """Parse and check a template, reusing the result for a recent source."""
    return _parse_cached(source) if len(source) <= _MAX_CACHED_CHARS else ParsedTemplate(source)


class ParsedTemplate:
    """A syntax tree in which every function and `$variable` is known to exist."""

    def __init__(self, source: str) -> None:
        visitor = _NameVisitor()
        try:
            self.body, self._definitions = parse(valid_unicode(source))
            # A named template sees the variables only if a call passes them on, which counts as reading all of them.
            for body in self._definitions.values():
                visitor.visit_body(body, {"$"}, set())
            visitor.visit_body(self.body, {"$"}, {".", "$"})
        except RecursionError:
            raise TemplateError(TOO_DEEP) from None
        impure = not visitor.functions.isdisjoint(_IMPURE)
        self.references = References(frozenset(visitor.names), visitor.whole, tuple(visitor.leading), impure)
        self.mutates_dicts = not visitor.functions.isdisjoint(_MUTATING)
        self.compiled: dict[PipelineNode, Callable[..., Any]] = {}
        """The interpreter stores compiled pipelines here, so that they are cached with the template."""
        self._calls = visitor.calls

    def called_body(self, call: TemplateCallNode) -> Body:
        """Return the body of the named template that `call` refers to."""
        if call.name not in self._definitions:
            advice = did_you_mean(call.name, self._definitions)
            raise TemplateError(f'the template "{call.name}" is not defined{advice}', call.line)
        return self._definitions[call.name]

    def check_template_calls(self) -> None:
        """Raise if any call names an undefined template. Rendering, as in Go, raises only on reaching the call."""
        for call in self._calls:
            self.called_body(call)


_parse_cached = lru_cache(maxsize=512)(ParsedTemplate)


class _NameVisitor:
    """Walks a tree and collects the names that it uses.

    `scope` holds the declared `$variables`. `roots` holds those of "." and "$" that still refer to the run's variables.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.whole = False
        self.leading: list[tuple[str, int]] = []
        self.functions: set[str] = set()
        self.calls: list[TemplateCallNode] = []

    def visit_body(self, body: Body, scope: set[str], roots: set[str]) -> None:
        for node in body:
            match node:
                case PipelineNode():
                    first = node.commands[0].terms[0]
                    reads_field = isinstance(first, AccessNode) and first.root == "." and first.fields
                    if reads_field and "." in roots and not node.variables:
                        self.leading.append((reads_field[0], first.line))
                    self._visit_pipeline(node, scope, roots)
                case ControlNode(keyword, pipeline):
                    inner = set(scope)
                    self._visit_pipeline(pipeline, inner, roots, max_variables=2 if keyword == "range" else 1)
                    self.visit_body(node.body, inner, roots if keyword == "if" else roots - {"."})
                    self.visit_body(node.else_body or [], inner, roots)
                case TemplateCallNode():
                    self.calls.append(node)
                    if node.pipeline:
                        self._visit_pipeline(node.pipeline, scope, roots)

    def _visit_pipeline(self, pipeline: PipelineNode, scope: set[str], roots: set[str], max_variables: int = 1) -> None:
        for command in pipeline.commands:
            terms = command.terms
            match terms:
                # `index . "name"` reads one variable, although it mentions all of them.
                case [
                    FunctionNode(name="index" | "get" | "hasKey"),
                    AccessNode(root=root, fields=[]),
                    LiteralNode(value=str(name)),
                    *rest,
                ] if root in roots:
                    self.names.add(name)
                    terms = rest
            for term in terms:
                self._visit_term(term, scope, roots)
        if len(pipeline.variables) > max_variables:
            raise TemplateError("too many variables; a range sets at most two, and any other action one", pipeline.line)
        for variable in pipeline.variables:
            if pipeline.assigns:
                _check_declared(variable, scope, pipeline.line)
            scope.add(variable)

    def _visit_term(self, term: Term, scope: set[str], roots: set[str]) -> None:
        match term:
            case FunctionNode():
                _check_function(term)
                self.functions.add(term.name)
            case AccessNode(root=PipelineNode() as pipeline):
                self._visit_pipeline(pipeline, scope, roots)
            case AccessNode(root=root) if root in roots:
                self.names.update(term.fields[:1])
                self.whole |= not term.fields
            case AccessNode(root=str(variable)) if variable != ".":
                _check_declared(variable, scope, term.line)


def _check_function(function: FunctionNode) -> None:
    name = function.name
    if name in SIGNATURES:
        return
    advice = did_you_mean(name, SIGNATURES)
    if name in _UNSUPPORTED:
        advice = f": {_UNSUPPORTED[name]}"
    elif not advice or name in ("input", "previous_output", "last_error"):
        advice = f"; to read a variable, write .{name}"
    raise TemplateError(f'there is no function "{name}"{advice}', function.line)


def _check_declared(variable: str, scope: set[str], line: int) -> None:
    if variable not in scope:
        advice = did_you_mean(variable, scope - {"$"}) or f"; declare it with {variable} := ..."
        raise TemplateError(f"{variable} is not declared here{advice}", line)
