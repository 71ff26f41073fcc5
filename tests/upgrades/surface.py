"""What programs can depend on, as one line for each name. A later release may only add lines."""

import importlib
import inspect
import json
import re
import subprocess
import sys
from enum import Enum
from pathlib import Path

from pydantic import BaseModel

from chainwright import schemas
from chainwright.activities.models.protocols import PROTOCOLS
from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.schemas.asks import AnswerSignal


def surface(scratch):
    # The settings take any name as a protocol, and the registry says which ones work.
    protocols = (f"setting .backends[].protocol = {name}" for name in PROTOCOLS)
    return {*_flags(), *_python(), *_formats(), *_routes(scratch), *protocols}


def _flags():
    """Read the commands from the reference page, which another test compares with the real help."""
    reference = (Path(schemas.__file__).parents[1] / "docs/reference/commands.md").read_text("utf-8")
    for section in reference.split("Usage: ")[1:]:
        command = re.match(r"[a-z -]+", section)[0].strip()
        yield command
        for flags in re.findall(r"^  (-\S+(?:(?:, | / )-\S+)*)", section.partition("\nOptions:\n")[2], re.MULTILINE):
            yield from (f"{command} {flag}" for flag in re.findall(r"-[\w-]+", flags))


def _python():
    for module in ("schemas", "starter", "worker"):
        public = importlib.import_module(f"chainwright.{module}")
        for name in public.__all__:
            yield from _members(f"{public.__name__}.{name}", getattr(public, name))


def _members(name, thing):
    yield name
    if inspect.isfunction(thing):
        for place, parameter in enumerate(inspect.signature(thing).parameters.values()):
            yield f"{name}({parameter.name})"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"{name}({parameter.name}) may be argument {place}"
            if parameter.default is not parameter.empty:
                yield f"{name}({parameter.name}) is optional"
    elif inspect.isclass(thing) and issubclass(thing, BaseModel):
        yield from (f"{name}.{field}" for field in thing.model_fields)
    elif inspect.isclass(thing) and issubclass(thing, Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in thing)
    elif inspect.isclass(thing):
        yield from (f"{name} is a {base.__name__}" for base in thing.__mro__[1:] if issubclass(base, Exception))
        for member, value in vars(thing).items():
            if member == "__init__" or not member.startswith("_"):
                yield from _members(f"{name}.{member}", value)


def _formats():
    described = {"setting": Settings.model_json_schema(), "signal": AnswerSignal.model_json_schema()}
    described["record"] = schemas.RunRecord.model_json_schema()
    for name in ("chain", "kerf", "policy", "task", "test"):
        described[name] = json.loads(
            subprocess.check_output([Path(sys.executable).with_name("chainwright"), "schema", name])
        )
    for name, schema in described.items():
        yield from _keys(f"{name} ", schema, schema)


def _keys(path, schema, document, within=()):
    """Yield keys and enum values by their path in the data, since the names of definitions are not public."""
    if not isinstance(schema, dict):
        return
    if (reference := schema.get("$ref")) and reference not in within:
        target = document
        for part in reference.split("/")[1:]:
            target = target[part]
        yield from _keys(path, target, document, (*within, reference))
    yield from (f"{path} = {word}" for word in schema.get("enum", [schema["const"]] if "const" in schema else ()))
    for key, inner in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from _keys(f"{path}.{key}", inner, document, within)
    for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from _keys(path, inner, document, within)
    for inner in (schema.get("items"), schema.get("additionalProperties")):
        yield from _keys(f"{path}[]", inner, document, within)


def _routes(scratch):
    from chainwright.starter.api.app import create_app
    from chainwright.starter.api.auth import AppState

    document = create_app(AppState(Project(scratch), public=False)).openapi()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {path}")
            yield from (f"{route} {each['in']} {each['name']}" for each in operation.get("parameters", ()))
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from _keys(f"{route} body ", content.get("schema"), document)
