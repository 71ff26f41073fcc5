"""Checks the input of a chain's workflow, which a person may have typed into the web UI."""

from typing import Any

from pydantic import ValidationError

from ..schemas.contracts import Failure
from ..schemas.run_state import RunRequest
from ..schemas.text import clip
from .scheduling import RunFailedError

_START_BY_NAME_KEYS = {"chain", "input", "input_type", "vars", "budget"}


def parse_request(arguments: tuple[Any, ...]) -> RunRequest:
    # The arguments are untyped, because ones that do not fit a signature would hang the run instead of failing it.
    problem = ""
    if len(arguments) == 1 and isinstance(given := arguments[0], dict):
        try:
            request = RunRequest.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            problem = f'; its "{first["loc"][0]}" is wrong: {first["msg"]}'
        else:
            if request.launch or request.position or request.resume or given.keys() <= _START_BY_NAME_KEYS:
                return request
        if unknown := sorted(given.keys() - _START_BY_NAME_KEYS):
            problem = f'; it cannot have "{clip(unknown[0], 50)}"'
    shape = 'one JSON object like {"chain": "NAME", "input": "…"}, with "vars", "input_type" and "budget" if needed'
    raise RunFailedError(Failure(kind="setup", message=f"the input must be {shape}{problem}"))
