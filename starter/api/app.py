"""The API as an ASGI application."""

from datetime import timedelta
from importlib.metadata import version
from typing import Any, Literal

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from ...schemas.errors import ChainwrightError
from ...schemas.formats.simulation_task import json_schema
from . import asks, runs, tasks
from .guard import DOCS, Guard
from .office import Office
from .problems import Problem, documented, handle

_HEALTH_TIMEOUT = timedelta(seconds=3)
_DESCRIPTION = (
    "Start a project's workflows and simulation tasks, follow them, and answer what they ask. "
    "`/asks` needs a token with the role `approve`, and the rest one with `submit`."
)
_TASK_EXAMPLE = {"objective": "Find the temperature after 100 s", "domain": "SCIENTIFIC_DISCOVERY"}


def create_app(office: Office) -> FastAPI:
    # With Swagger UI's files, so that the docs need no network and run no other site's script on this origin.
    app = FastAPIOffline(
        title="Chainwright",
        version=version("chainwright"),
        description=_DESCRIPTION,
        docs_url=DOCS,
        redoc_url=None,
        static_url=f"{DOCS}/static",
        swagger_ui_parameters={"validatorUrl": None},
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
        telemetry={"operation_spans": False, "exclude": lambda scope: scope["path"] == "/health"},
    )
    app.state.office = office
    app.add_middleware(Guard, office=office)
    for kind in (HTTPException, RequestValidationError, ChainwrightError, Exception):
        app.add_exception_handler(kind, handle)
    for router in (runs.router, tasks.router, asks.router):
        app.include_router(router, responses=documented(401, 403, 404, 422, 503))
    app.get("/health", tags=["server"], responses=documented(403, 503))(health)
    _complete(app.openapi())
    return app


async def health(request: Request) -> dict[Literal["status"], Literal["ok"]]:
    """Whether Temporal answers. This needs no token."""
    link = request.app.state.office.link
    with link.reporting():
        await (await link.client()).service_client.check_health(timeout=_HEALTH_TIMEOUT)
    return {"status": "ok"}


def _complete(document: dict[str, Any]) -> None:
    """Add what no route's signature tells. A task is checked by the compiler, whose messages are better."""
    task = json_schema()
    del task["$schema"]
    sections = task.pop("$defs")
    for field in task["properties"].values():
        if reference := field.pop("$ref", None):
            field.update(sections[reference.rpartition("/")[2]])
    document["components"]["schemas"] |= {
        "Problem": Problem.model_json_schema(),
        "TaskRequest": {**task, "examples": [_TASK_EXAMPLE]},
        "Envelope": sections["envelope"],
    }
    paths = document["paths"]
    for part, name in (
        (paths["/tasks"]["post"]["requestBody"], "TaskRequest"),
        (paths["/tasks/{run_id}"]["get"]["responses"]["200"], "Envelope"),
    ):
        part["content"]["application/json"]["schema"] = {"$ref": f"#/components/schemas/{name}"}
