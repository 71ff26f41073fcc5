"""Makes the API's documentation true for the project that is served."""

from copy import deepcopy
from typing import Any

from .auth import AppState

_WITH_TOKENS = (
    "`/asks` needs a token with the role `approve`, and the rest one with `submit`. In the examples, replace "
    "`WORKFLOW` with a name in the project's `workflows/`."
)
_WITHOUT_TOKENS = "This project has no tokens, so none is needed, and only this machine is served."
_NO_WORKFLOWS = "It has no workflows yet: add one to `workflows/`, and put its name in place of `WORKFLOW`."


def for_project(document: dict[str, Any], state: AppState) -> dict[str, Any]:
    """Return the OpenAPI document with what a caller needs now, and examples that name one of the workflows."""
    document, name = deepcopy(document), "WORKFLOW"
    if state.tokens() is not None:
        # The document itself needs no token, so it must not name a workflow.
        notes = [_WITH_TOKENS]
    else:
        names = state.project.names()
        name = "hello" if "hello" in names else min(names, default=name)
        notes = [_WITHOUT_TOKENS] if names else [_WITHOUT_TOKENS, _NO_WORKFLOWS]
        document["components"].pop("securitySchemes", None)
        for operation in (each for path in document["paths"].values() for each in path.values()):
            operation.pop("security", None)
    document["info"]["description"] = " ".join([document["info"]["description"], *notes])
    schemas = document["components"]["schemas"]
    schemas["Start"]["examples"] = [{"workflow": name, "input": "Hi."}]
    schemas["Execute"]["examples"] = [{"workflow_name": name, "input_data": "Hi."}]
    return document
