"""The operations of an OpenAPI document, as tools."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from ....runtime.service_settings import ServiceSettings
from ....schemas import limits
from ....schemas.text import clip
from ....schemas.tools import ToolSpec
from ..errors import ToolError, suggest
from .description import Description, Schemas, UnusableError

READS = ("GET", "HEAD")
FORM = "application/x-www-form-urlencoded"
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_METHODS = ("get", "head", "post", "put", "patch", "delete")
_WITH_BODY = ("POST", "PUT", "PATCH")
_PROBES = ("/health", "/healthz", "/ready", "/readyz", "/metrics")
_DESCRIPTION_CHARS = 1_000
_NOT_FOR_CALLERS = re.compile(
    "(?i)accept(-encoding)?|authorization|connection|content-(encoding|length|type)|cookie|expect|host|idempotency-key"
    "|proxy-.*|te|transfer-encoding|upgrade|x-(http-)?method(-override)?"
)


@dataclass(frozen=True)
class Parameter:
    name: str
    place: str
    """`path`, `query` or `header`."""
    required: bool
    style: str = ""
    explode: bool = False
    keys: frozenset[str] | None = None
    """Those that it declares, if it is an object."""


@dataclass(frozen=True)
class Body:
    media_type: str
    required: bool
    argument: str | None
    """The one argument that is the whole body. With none, the body is an object of the arguments left over."""
    properties: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Operation:
    spec: ToolSpec
    method: str
    path: str
    parameters: tuple[Parameter, ...]
    body: Body | None


@dataclass(frozen=True)
class Operations:
    by_name: dict[str, Operation]
    left_out: dict[str, str]
    """Why, by the name that the tool would have had."""


def is_json(media_type: str) -> bool:
    return media_type.partition(";")[0].strip().lower().endswith(("/json", "+json"))


def operations_of(description: Description, provider: str, settings: ServiceSettings) -> Operations:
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


def _listed(description: Description, found: Operations) -> Iterator[tuple[str, str, dict[str, Any]]]:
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

    def __init__(self, description: Description, settings: ServiceSettings) -> None:
        self._description = description
        self._schemas = Schemas(description)
        self._fixed = {("query", name) for name in settings.query} | {("header", n.lower()) for n in settings.headers}
        self._properties: dict[str, Any] = {}
        self._required: list[str] = []

    def of(self, provider: str, name: str, path: str, method: str, item: dict[str, Any]) -> Operation:
        if not path.startswith("/"):
            raise UnusableError(f'its path "{clip(path, 80)}" does not begin with /')
        operation, method = self._description.follow(item[method]), method.upper()
        parameters = tuple(self._parameters(path, item, operation))
        body = self._body(operation["requestBody"]) if operation.get("requestBody") and method in _WITH_BODY else None
        texts = (str(operation.get(key) or "").strip() for key in ("summary", "description"))
        schema = {"type": "object", "properties": self._properties}
        spec = ToolSpec(
            provider=provider,
            name=name,
            description=clip("\n".join(dict.fromkeys(filter(None, texts))) or f"{method} {path}", _DESCRIPTION_CHARS),
            parameters=schema | ({"required": [*dict.fromkeys(self._required)]} if self._required else {}),
            repeatable=method in READS,
            gated=method not in READS,
        )
        return Operation(spec, method, path, parameters, body)

    def _parameters(self, path: str, item: dict[str, Any], operation: dict[str, Any]) -> Iterator[Parameter]:
        # Documents often forget to declare a placeholder.
        declared: dict[tuple[str, str], dict[str, Any]] = {("path", name): {} for name in PLACEHOLDER.findall(path)}
        for written in (item.get("parameters") or [], operation.get("parameters") or []):
            if not isinstance(written, list):
                raise UnusableError('its "parameters" are not a list')
            for fields in map(self._description.follow, written):
                place, name = str(fields.get("in")), str(fields.get("name") or "")
                if (place, name) in declared or (name and self._is_for_callers(place, name)):
                    declared[place, name] = fields
        for (place, name), fields in declared.items():
            yield self._parameter(place, name, fields)

    def _is_for_callers(self, place: str, name: str) -> bool:
        if place == "header":
            return (place, name.lower()) not in self._fixed and not _NOT_FOR_CALLERS.fullmatch(name)
        return place == "query" and (place, name) not in self._fixed

    def _parameter(self, place: str, name: str, fields: dict[str, Any]) -> Parameter:
        style, written = str(fields.get("style") or ("form" if place == "query" else "simple")), fields
        if isinstance(content := fields.get("content"), dict) and content:
            style, written = "json", self._description.follow(next(iter(content.values())) or {})
        if style in ("label", "matrix"):
            raise UnusableError(f'its parameter "{name}" has the style {style}, which is not supported')
        schema = _as_object(self._schemas.plain(written.get("schema", {"type": "string"})))
        said = {"description": fields["description"]} if isinstance(fields.get("description"), str) else {}
        self._properties.setdefault(name, schema | said)
        required = place == "path" or fields.get("required") is True
        self._required += [name] if required else []
        members = _members(schema) if schema.keys() & {"type", "properties", "allOf", "anyOf", "oneOf"} else None
        keys = members and frozenset(members[0])
        return Parameter(name, place, required, style, fields.get("explode", style == "form") is True, keys)

    def _body(self, written: Any) -> Body | None:
        fields = self._description.follow(written)
        content, required = self._description.follow(fields.get("content") or {}), fields.get("required") is True
        usable = [each for test in (is_json, _is_any, _is_form, _is_text) for each in content if test(each)]
        if not usable:
            if not content:
                return None
            raise UnusableError(f"its body is {next(iter(content))}, and only JSON, forms and text can be sent")
        media_type = "application/json" if "*" in usable[0] and not _is_text(usable[0]) else usable[0]
        schema = _as_object(self._schemas.plain(self._description.follow(content[usable[0]] or {}).get("schema", {})))
        if not _is_text(media_type) and (members := _members(schema)) is not None:
            self._properties = members[0] | self._properties
            self._required += members[1]
            return Body(media_type, required, None, frozenset(members[0]))
        argument = "request_body" if "body" in self._properties else "body"
        self._properties[argument] = schema
        self._required += [argument] if required else []
        return Body(media_type.replace("*", "plain"), required, argument)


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


def _is_form(media_type: str) -> bool:
    return media_type.startswith(FORM)


def _is_text(media_type: str) -> bool:
    return media_type.startswith("text/")
