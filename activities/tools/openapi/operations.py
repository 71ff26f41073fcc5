"""Turns the operations of an OpenAPI document into tools, and records where each argument goes in the request."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from ....runtime.settings import ServiceSettings
from ....schemas import limits
from ....schemas.plan import ToolSpec
from ....schemas.text import clip
from ..errors import ToolError, suggest
from .spec import OpenApiSpec, SchemaInliner, SpecError

READ_METHODS = ("GET", "HEAD")
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_FORM = "application/x-www-form-urlencoded"
_METHODS = ("get", "head", "post", "put", "patch", "delete")
_BODY_METHODS = ("POST", "PUT", "PATCH")
_LOCATIONS = ("path", "query", "header")
"""If two parameters have the same name, the one whose location comes first here keeps it."""
_STYLES = ("simple", "form", "spaceDelimited", "pipeDelimited", "deepObject", "json")
_HEALTH_PATHS = ("/health", "/healthz", "/ready", "/readyz", "/metrics")
_DESCRIPTION_CHARS = 1_000
_RESERVED_HEADERS = re.compile(
    "(?i)accept(-encoding)?|authorization|connection|content-(encoding|length|type)|cookie|expect|host|idempotency-key"
    "|proxy-.*|te|transfer-encoding|upgrade|x-(http-)?method(-override)?"
)


@dataclass(frozen=True)
class RequestParameter:
    """A value that has its own location in the request."""

    argument: str
    """The name of the tool's argument. It equals `name` unless a parameter in another location has taken that."""
    name: str
    location: str
    """`path`, `query`, `header`, or `body` for a property of the body."""
    required: bool = False
    style: str = ""
    explode: bool = False
    keys: frozenset[str] | None = None
    """The declared keys, if the value is an object. An empty set allows any key."""
    fallback: str | None = None
    """The argument whose value is used if this one is omitted."""


@dataclass(frozen=True)
class RequestBody:
    """How an operation's arguments form its body."""

    media_type: str
    required: bool
    argument: str | None
    """The argument that is the whole body, or `None` if each property of the body is an argument."""
    is_open: bool = False
    """Whether undeclared arguments become additional properties."""


@dataclass(frozen=True)
class Operation:
    """One method and path of a service, and the tool that calls it."""

    spec: ToolSpec
    method: str
    path: str
    parameters: tuple[RequestParameter, ...]
    body: RequestBody | None
    reserved: frozenset[str]
    """The names of parameters that a caller cannot set."""


@dataclass(frozen=True)
class OperationSet:
    """The operations of one document, by tool name."""

    by_name: dict[str, Operation]
    skipped: dict[str, str]
    """The reason for each operation that cannot be offered, by the name that its tool would have had."""


def is_json(media_type: str) -> bool:
    return media_type.partition(";")[0].strip().lower().endswith(("/json", "+json"))


def read_operations(document: OpenApiSpec, provider: str, settings: ServiceSettings) -> OperationSet:
    """Read the operations that the settings select. Raises `ToolError` if there are too many."""
    result, names, size = OperationSet({}, {}), set[str](), 0
    for path, method, item in _walk_paths(document, result):
        name = _unique(_tool_name(path, method, item[method]), names)
        if not any(fnmatchcase(name, pattern) for pattern in settings.operations):
            continue
        try:
            operation = _OperationBuilder(document, settings).build(provider, name, path, method, item)
        except SpecError as error:
            result.skipped[name] = f"{method.upper()} {clip(path, 200)}: {error}"
            continue
        result.by_name[name] = operation
        size += len(operation.spec.encode())
        if len(result.by_name) > limits.PROVIDER_TOOLS or size > limits.LISTING_BYTES:
            limit = f"{limits.PROVIDER_TOOLS:,} tools or {limits.LISTING_BYTES // limits.MIB} MiB"
            raise ToolError(f'its operations come to more than {limit}; choose some with "operations"')
    for pattern in settings.operations:
        if not any(fnmatchcase(name, pattern) for name in names):
            hint = suggest(pattern, names, "the document has none")
            result.skipped[pattern] = f'"{pattern}" in "operations" names no operation; {hint}'
    return result


def _walk_paths(document: OpenApiSpec, result: OperationSet) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each path, method and path item. Path items that cannot be resolved are added to `result.skipped`."""
    for path, node in (document.data.get("paths") or {}).items():
        if path.startswith("x-") or path.rstrip("/") in _HEALTH_PATHS:
            continue
        try:
            item = document.resolve(node or {})
        except SpecError as error:
            result.skipped[path] = f"{clip(path, 200)}: {error}"
        else:
            yield from ((path, method, item) for method in item if method in _METHODS)


def _tool_name(path: str, method: str, operation: Any) -> str:
    declared = (operation.get("operationId") or operation.get("x-tool-name")) if isinstance(operation, dict) else None
    last = path.rstrip("/").rpartition("/")[2].replace("{", "").replace("}", "")
    return str(declared or f"{last or 'root'}_{method}")


def _unique(name: str, taken: set[str]) -> str:
    """Return the name, with a numeric suffix if it is taken, and add it to `taken`."""
    unique, number = name, 1
    while unique in taken:
        unique = f"{name}_{(number := number + 1)}"
    taken.add(unique)
    return unique


class _OperationBuilder:
    """Builds one `Operation`, collecting the JSON Schema of its arguments along the way."""

    def __init__(self, document: OpenApiSpec, settings: ServiceSettings) -> None:
        self._document, self._settings = document, settings
        self._schemas = SchemaInliner(document)
        self._fixed = {("query", name) for name in settings.query} | {("header", n.lower()) for n in settings.headers}
        self._parameters: list[RequestParameter] = []
        self._reserved: set[str] = set()
        self._properties: dict[str, Any] = {}
        self._required: list[str] = []

    def build(self, provider: str, name: str, path: str, method: str, item: dict[str, Any]) -> Operation:
        if not path.startswith("/"):
            raise SpecError(f'its path "{clip(path, 80)}" does not start with /')
        operation, method = self._document.resolve(item[method]), method.upper()
        servers = operation.get("servers") or item.get("servers")
        if servers and servers != self._document.data.get("servers") and not self._settings.base_url:
            raise SpecError('it has "servers" of its own; give it a table with that "base_url"')
        declared = self._declared_parameters(path, item, operation)
        for (location, _), fields in sorted(declared.items(), key=lambda entry: _LOCATIONS.index(entry[0][0])):
            self._add_parameter(location, fields, {each["name"] for each in declared.values()})
        # A PUT replaces the resource that its path names, so a body without that name would erase it.
        path_name = PLACEHOLDER.fullmatch(path.rstrip("/").rpartition("/")[2]) if method == "PUT" else None
        body = self._body(operation.get("requestBody") or {}, method, path_name and path_name[1])
        texts = (str(operation.get(key) or "").strip() for key in ("summary", "description"))
        schema: dict[str, Any] = {"type": "object", "properties": self._properties}
        schema |= {"required": [*dict.fromkeys(self._required)]} if self._required else {}
        closed = not (body and body.is_open)
        spec = ToolSpec(
            provider=provider,
            name=name,
            description=clip("\n".join(dict.fromkeys(filter(None, texts))) or f"{method} {path}", _DESCRIPTION_CHARS),
            parameters=schema | {"additionalProperties": False} if closed else schema,
            repeatable=method in READ_METHODS,
            read_only=method in READ_METHODS,
            gated=method not in READ_METHODS,
            closed=closed,
        )
        return Operation(spec, method, path, tuple(self._parameters), body, frozenset(self._reserved))

    def _declared_parameters(
        self, path: str, item: dict[str, Any], operation: dict[str, Any]
    ) -> dict[tuple[str, str], Any]:
        """Return the parameters that a caller may set, by location and name."""
        # Documents often forget to declare a placeholder.
        declared = {("path", name): {"name": name} for name in PLACEHOLDER.findall(path)}
        for node in (item.get("parameters") or [], operation.get("parameters") or []):
            if not isinstance(node, list):
                raise SpecError('its "parameters" are not a list')
            for fields in map(self._document.resolve, node):
                location, name = str(fields.get("in")), str(fields.get("name") or "")
                if location not in (*_LOCATIONS, "cookie"):
                    problem = f'its parameter "{clip(name, 80)}" is in "{clip(location, 40)}"'
                    raise SpecError(f"{problem}; write path, query, header or cookie")
                key = location, name.lower() if location == "header" else name
                if key in declared or (name and self._caller_may_set(*key)):
                    declared[key] = fields | {"name": name}
                else:
                    self._reserved.add(name)
        return declared

    def _caller_may_set(self, location: str, name: str) -> bool:
        allowed = location == "query" or (location == "header" and not _RESERVED_HEADERS.fullmatch(name))
        return allowed and (location, name) not in self._fixed

    def _add_parameter(self, location: str, fields: dict[str, Any], names: Set[str]) -> None:
        name, node = fields["name"], fields
        style = str(fields.get("style") or ("form" if location == "query" else "simple"))
        if isinstance(content := fields.get("content"), dict) and content:
            style, node = "json", self._document.resolve(next(iter(content.values())) or {})
        schema = _as_object(self._schemas.inline(node.get("schema", {"type": "string"})))
        description = {"description": fields["description"]} if isinstance(fields.get("description"), str) else {}
        required = location == "path" or fields.get("required") is True
        argument = self._add_argument(name, location, schema | description, names, required=required)
        self._parameters.append(
            _with_style(RequestParameter(argument, name, location, required), style, fields, schema)
        )

    def _add_argument(self, name: str, location: str, schema: Any, names: Set[str], *, required: bool) -> str:
        """Add an argument and return its name. If `name` is taken, use `location_name`, avoiding the other `names`."""
        argument = _unique(f"{location}_{name}", {*names, *self._properties}) if name in self._properties else name
        self._properties[argument] = schema
        self._required += [argument] if required else []
        return argument

    def _body(self, node: Any, method: str, path_name: str | None) -> RequestBody | None:
        """Add the body's arguments. A property called `path_name` defaults to the path parameter of that name."""
        fields = self._document.resolve(node)
        content, required = self._document.resolve(fields.get("content") or {}), fields.get("required") is True
        usable = [each for test in (is_json, _is_any, is_form, _is_text) for each in content if test(each)]
        if not usable:
            if not content:
                return None
            raise SpecError(f"its body is {next(iter(content))}, and only JSON, forms and text can be sent")
        media_type = "application/json" if "*" in usable[0] and not _is_text(usable[0]) else usable[0]
        media = self._document.resolve(content[usable[0]] or {})
        schema = _as_object(self._schemas.inline(media.get("schema", {})))
        if _is_text(media_type) or (members := _object_properties(schema)) is None:
            name = "request_body" if "body" in self._properties else "body"
            argument = self._add_argument(name, "body", schema, set(), required=required)
            return RequestBody(media_type.replace("*", "plain"), required, argument)
        properties, needed = members
        for name in dict.fromkeys([*properties, *needed]):
            member, fallback = properties.get(name, {}), path_name if name == path_name else None
            is_needed = name in needed and not fallback
            argument = self._add_argument(name, "body", member, {*properties, *needed}, required=is_needed)
            # The service validates its own body, but could not report a missing argument by the name that we gave it.
            parameter = RequestParameter(argument, name, "body", is_needed and argument != name, fallback=fallback)
            encoding = _as_object(_as_object(media.get("encoding")).get(name)) if is_form(media_type) else {}
            if encoding.keys() & {"style", "explode"}:
                parameter = _with_style(parameter, str(encoding.get("style") or "form"), encoding, _as_object(member))
            elif is_json(str(encoding.get("contentType"))):
                parameter = replace(parameter, style="json")
            self._parameters.append(parameter)
        is_open = schema.get("additionalProperties") is not False or "patternProperties" in schema
        return RequestBody(media_type, required or method in _BODY_METHODS, None, is_open)


def _with_style(
    parameter: RequestParameter, style: str, fields: dict[str, Any], schema: dict[str, Any]
) -> RequestParameter:
    if style not in _STYLES:
        raise SpecError(f'its parameter "{parameter.name}" has the style {clip(style, 40)}, which is not supported')
    members = _object_properties(schema) if schema.keys() & {"type", "properties", "allOf", "anyOf", "oneOf"} else None
    # Restrict an object to its declared keys, unless it explicitly allows additional properties.
    keys = members and frozenset(() if schema.get("additionalProperties", False) is not False else members[0])
    return replace(parameter, style=style, explode=fields.get("explode", style == "form") is True, keys=keys)


def _object_properties(schema: dict[str, Any]) -> tuple[dict[str, Any], list[str]] | None:
    """Return an object schema's properties and required names, or `None` if it allows other types too."""
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        # FastAPI writes an optional body as its schema or null.
        non_null = [choice for choice in map(_as_object, choices) if choice.get("type") != "null"]
        if "properties" not in schema:
            return _object_properties(non_null[0]) if len(non_null) == 1 else None
    if schema.get("type", "object") not in ("object", ["object"], ["object", "null"]):
        return None
    properties, required = dict(schema.get("properties", {})), list(schema.get("required", ()))
    for part in schema.get("allOf", ()):
        if (members := _object_properties(_as_object(part))) is None:
            return None
        properties, required = members[0] | properties, required + members[1]
    return properties, required


def _as_object(schema: Any) -> dict[str, Any]:
    return schema if isinstance(schema, dict) else {}


def _is_any(media_type: str) -> bool:
    return media_type in ("*/*", "application/*")


def is_form(media_type: str) -> bool:
    return media_type.startswith(_FORM)


def _is_text(media_type: str) -> bool:
    return media_type.startswith("text/")
