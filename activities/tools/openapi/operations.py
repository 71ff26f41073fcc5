"""The operations of an OpenAPI document, as tools."""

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
from .spec import OpenApiSpec, Schemas, UnusableError

READS = ("GET", "HEAD")
_FORM = "application/x-www-form-urlencoded"
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_METHODS = ("get", "head", "post", "put", "patch", "delete")
_WITH_BODY = ("POST", "PUT", "PATCH")
_PLACES = ("path", "query", "header")
"""Of two parameters with one name, the earlier here keeps it."""
_STYLES = ("simple", "form", "spaceDelimited", "pipeDelimited", "deepObject", "json")
_PROBES = ("/health", "/healthz", "/ready", "/readyz", "/metrics")
_DESCRIPTION_CHARS = 1_000
_NOT_FOR_CALLERS = re.compile(
    "(?i)accept(-encoding)?|authorization|connection|content-(encoding|length|type)|cookie|expect|host|idempotency-key"
    "|proxy-.*|te|transfer-encoding|upgrade|x-(http-)?method(-override)?"
)


@dataclass(frozen=True)
class Parameter:
    """A value with a place of its own in the request."""

    argument: str
    """What the caller calls it. That is its name, unless another place has the same one."""
    name: str
    place: str
    """`path`, `query`, `header`, or `body` for a property of the body."""
    required: bool = False
    style: str = ""
    explode: bool = False
    keys: frozenset[str] | None = None
    """Those that it declares, if it is an object."""
    fallback: str | None = None
    """The argument that stands in for it if it is left out."""


@dataclass(frozen=True)
class Body:
    media_type: str
    required: bool
    argument: str | None
    """The one argument that is the whole body. With none, the body is an object of its properties."""
    is_open: bool = False
    """Whether arguments that are no parameter become further properties."""


@dataclass(frozen=True)
class Operation:
    spec: ToolSpec
    method: str
    path: str
    parameters: tuple[Parameter, ...]
    body: Body | None
    withheld: frozenset[str]
    """The names of parameters that a caller cannot set."""


@dataclass(frozen=True)
class Operations:
    by_name: dict[str, Operation]
    left_out: dict[str, str]
    """Why, by the name that the tool would have had."""


def is_json(media_type: str) -> bool:
    return media_type.partition(";")[0].strip().lower().endswith(("/json", "+json"))


def operations_of(description: OpenApiSpec, provider: str, settings: ServiceSettings) -> Operations:
    found, names, size = Operations({}, {}), set[str](), 0
    for path, method, item in _listed(description, found):
        name = _unique(_name_of(path, method, item[method]), names)
        if not any(fnmatchcase(name, pattern) for pattern in settings.operations):
            continue
        try:
            operation = found.by_name[name] = _Reading(description, settings).of(provider, name, path, method, item)
        except UnusableError as error:
            found.left_out[name] = f"{method.upper()} {clip(path, 200)}: {error}"
            continue
        size += len(operation.spec.encode())
        if len(found.by_name) > limits.PROVIDER_TOOLS or size > limits.LISTING_BYTES:
            most = f"{limits.PROVIDER_TOOLS:,} tools or {limits.LISTING_BYTES // limits.MIB} MiB"
            raise ToolError(f'its operations come to more than {most}; choose some with "operations"')
    for pattern in settings.operations:
        if not any(fnmatchcase(name, pattern) for name in names):
            advice = suggest(pattern, names, "the document has none")
            found.left_out[pattern] = f'"{pattern}" in "operations" names no operation; {advice}'
    return found


def _listed(description: OpenApiSpec, found: Operations) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for path, written in (description.data.get("paths") or {}).items():
        if path.startswith("x-") or path.rstrip("/") in _PROBES:
            continue
        try:
            item = description.follow(written or {})
        except UnusableError as error:
            found.left_out[path] = f"{clip(path, 200)}: {error}"
        else:
            yield from ((path, method, item) for method in item if method in _METHODS)


def _name_of(path: str, method: str, operation: Any) -> str:
    given = (operation.get("operationId") or operation.get("x-tool-name")) if isinstance(operation, dict) else None
    last = path.rstrip("/").rpartition("/")[2].replace("{", "").replace("}", "")
    return str(given or f"{last or 'root'}_{method}")


def _unique(name: str, taken: set[str]) -> str:
    unique, number = name, 1
    while unique in taken:
        unique = f"{name}_{(number := number + 1)}"
    taken.add(unique)
    return unique


class _Reading:
    """One operation, and the schema of its arguments as that grows."""

    def __init__(self, description: OpenApiSpec, settings: ServiceSettings) -> None:
        self._description, self._settings = description, settings
        self._schemas = Schemas(description)
        self._fixed = {("query", name) for name in settings.query} | {("header", n.lower()) for n in settings.headers}
        self._parameters: list[Parameter] = []
        self._withheld: set[str] = set()
        self._properties: dict[str, Any] = {}
        self._required: list[str] = []

    def of(self, provider: str, name: str, path: str, method: str, item: dict[str, Any]) -> Operation:
        if not path.startswith("/"):
            raise UnusableError(f'its path "{clip(path, 80)}" does not begin with /')
        operation, method = self._description.follow(item[method]), method.upper()
        servers = operation.get("servers") or item.get("servers")
        if servers and servers != self._description.data.get("servers") and not self._settings.base_url:
            raise UnusableError('it has "servers" of its own; give it a table with that "base_url"')
        declared = self._declared(path, item, operation)
        for (place, _), fields in sorted(declared.items(), key=lambda entry: _PLACES.index(entry[0][0])):
            self._add_parameter(place, fields, {each["name"] for each in declared.values()})
        # A PUT replaces the resource that its path names, so a body without that name would erase it.
        kept = PLACEHOLDER.fullmatch(path.rstrip("/").rpartition("/")[2]) if method == "PUT" else None
        body = self._body(operation.get("requestBody") or {}, method, kept and kept[1])
        texts = (str(operation.get(key) or "").strip() for key in ("summary", "description"))
        schema: dict[str, Any] = {"type": "object", "properties": self._properties}
        schema |= {"required": [*dict.fromkeys(self._required)]} if self._required else {}
        closed = not (body and body.is_open)
        spec = ToolSpec(
            provider=provider,
            name=name,
            description=clip("\n".join(dict.fromkeys(filter(None, texts))) or f"{method} {path}", _DESCRIPTION_CHARS),
            parameters=schema | {"additionalProperties": False} if closed else schema,
            repeatable=method in READS,
            gated=method not in READS,
            closed=closed,
        )
        return Operation(spec, method, path, tuple(self._parameters), body, frozenset(self._withheld))

    def _declared(self, path: str, item: dict[str, Any], operation: dict[str, Any]) -> dict[tuple[str, str], Any]:
        # Documents often forget to declare a placeholder.
        declared = {("path", name): {"name": name} for name in PLACEHOLDER.findall(path)}
        for written in (item.get("parameters") or [], operation.get("parameters") or []):
            if not isinstance(written, list):
                raise UnusableError('its "parameters" are not a list')
            for fields in map(self._description.follow, written):
                place, name = str(fields.get("in")), str(fields.get("name") or "")
                if place not in (*_PLACES, "cookie"):
                    problem = f'its parameter "{clip(name, 80)}" is in "{clip(place, 40)}"'
                    raise UnusableError(f"{problem}; write path, query, header or cookie")
                key = place, name.lower() if place == "header" else name
                if key in declared or (name and self._is_for_callers(*key)):
                    declared[key] = fields | {"name": name}
                else:
                    self._withheld.add(name)
        return declared

    def _is_for_callers(self, place: str, name: str) -> bool:
        allowed = place == "query" or (place == "header" and not _NOT_FOR_CALLERS.fullmatch(name))
        return allowed and (place, name) not in self._fixed

    def _add_parameter(self, place: str, fields: dict[str, Any], names: Set[str]) -> None:
        name, written = fields["name"], fields
        style = str(fields.get("style") or ("form" if place == "query" else "simple"))
        if isinstance(content := fields.get("content"), dict) and content:
            style, written = "json", self._description.follow(next(iter(content.values())) or {})
        schema = _as_object(self._schemas.plain(written.get("schema", {"type": "string"})))
        said = {"description": fields["description"]} if isinstance(fields.get("description"), str) else {}
        required = place == "path" or fields.get("required") is True
        argument = self._offer(name, place, schema | said, names, required=required)
        self._parameters.append(_styled(Parameter(argument, name, place, required), style, fields, schema))

    def _offer(self, name: str, place: str, schema: Any, names: Set[str], *, required: bool) -> str:
        """Add an argument and return its name, which is none of the other `names` if it cannot be its own."""
        argument = _unique(f"{place}_{name}", {*names, *self._properties}) if name in self._properties else name
        self._properties[argument] = schema
        self._required += [argument] if required else []
        return argument

    def _body(self, written: Any, method: str, kept: str | None) -> Body | None:
        fields = self._description.follow(written)
        content, required = self._description.follow(fields.get("content") or {}), fields.get("required") is True
        usable = [each for test in (is_json, _is_any, is_form, _is_text) for each in content if test(each)]
        if not usable:
            if not content:
                return None
            raise UnusableError(f"its body is {next(iter(content))}, and only JSON, forms and text can be sent")
        media_type = "application/json" if "*" in usable[0] and not _is_text(usable[0]) else usable[0]
        media = self._description.follow(content[usable[0]] or {})
        schema = _as_object(self._schemas.plain(media.get("schema", {})))
        if _is_text(media_type) or (members := _members(schema)) is None:
            name = "request_body" if "body" in self._properties else "body"
            argument = self._offer(name, "body", schema, set(), required=required)
            return Body(media_type.replace("*", "plain"), required, argument)
        properties, needed = members
        for name in dict.fromkeys([*properties, *needed]):
            own, fallback = properties.get(name, {}), kept if name == kept else None
            is_needed = name in needed and not fallback
            argument = self._offer(name, "body", own, {*properties, *needed}, required=is_needed)
            # The service checks its body, but could not tell the caller of a name that only we use.
            parameter = Parameter(argument, name, "body", is_needed and argument != name, fallback=fallback)
            encoding = _as_object(_as_object(media.get("encoding")).get(name)) if is_form(media_type) else {}
            if encoding.keys() & {"style", "explode"}:
                parameter = _styled(parameter, str(encoding.get("style") or "form"), encoding, _as_object(own))
            elif is_json(str(encoding.get("contentType"))):
                parameter = replace(parameter, style="json")
            self._parameters.append(parameter)
        is_open = schema.get("additionalProperties") is not False or "patternProperties" in schema
        return Body(media_type, required or method in _WITH_BODY, None, is_open)


def _styled(parameter: Parameter, style: str, fields: dict[str, Any], schema: dict[str, Any]) -> Parameter:
    if style not in _STYLES:
        raise UnusableError(f'its parameter "{parameter.name}" has the style {clip(style, 40)}, which is not supported')
    members = _members(schema) if schema.keys() & {"type", "properties", "allOf", "anyOf", "oneOf"} else None
    # Only an object that lists its keys, and does not ask for others, is held to them.
    keys = members and frozenset(() if schema.get("additionalProperties", False) is not False else members[0])
    return replace(parameter, style=style, explode=fields.get("explode", style == "form") is True, keys=keys)


def _members(schema: dict[str, Any]) -> tuple[dict[str, Any], list[str]] | None:
    """The properties of an object and which of them are required; none if the schema allows something else."""
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        # FastAPI writes an optional body as its schema or null.
        real = [choice for choice in map(_as_object, choices) if choice.get("type") != "null"]
        if "properties" not in schema:
            return _members(real[0]) if len(real) == 1 else None
    if schema.get("type", "object") not in ("object", ["object"], ["object", "null"]):
        return None
    properties, required = dict(schema.get("properties", {})), list(schema.get("required", ()))
    for part in schema.get("allOf", ()):
        if (members := _members(_as_object(part))) is None:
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
