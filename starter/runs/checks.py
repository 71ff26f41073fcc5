"""Checks on the arguments of a new run. Each raises `RefusedError` before any workflow exists.

The simulation and model packages are slow to load and most starts need neither, so functions import them.
"""

import asyncio
import json
import os
import pwd
import re
import secrets
import uuid
from collections.abc import Callable, Mapping
from contextlib import aclosing
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from ...activities.handlers import HANDLERS
from ...compiler import macros
from ...compiler.chain.resolve import HOW_TO_SET_A_MODEL, PinError, choose_models, with_model_vars
from ...compiler.findings import Findings
from ...compiler.link import plan_of
from ...compiler.source.document import parse_json, read_document
from ...runtime.inputs import checked_vars, typed_input
from ...runtime.project import Project
from ...runtime.settings import UNSUPPORTED_PROVIDERS, Settings
from ...runtime.store import digest_of
from ...runtime.telemetry.spans import trace_id
from ...schemas import limits
from ...schemas.budget import Budget
from ...schemas.errors import InvalidChainError, RefusedError
from ...schemas.formats.simulation_task import SimulationRequest
from ...schemas.plan import Plan
from ...schemas.simulation import MeasurementSource
from ...schemas.simulation_contracts import AcceptedRequest
from ...schemas.stored import Caller, ModelChoice, Origin, RunConfig
from ..definitions import compile_source


def checked_id(run_id: str) -> str:
    if not run_id.strip() or not run_id.isprintable() or len(run_id.encode()) > limits.RUN_ID_BYTES:
        raise RefusedError(f"a run's id is printable text of 1 to {limits.RUN_ID_BYTES} bytes")
    return run_id


def new_id(name: str) -> str:
    """Return a random run id that starts with a form of `name`."""
    stem = re.sub(r"[^\w.-]+", "-", name)[:40].strip("-.") or "run"
    return f"{stem}-{secrets.token_hex(5)}"


def inherit_vars(earlier: RunConfig | None, given: dict[str, str]) -> tuple[dict[str, str], Origin | None]:
    """Return an earlier run's vars under the given ones, and what tools get instead if a model can have set some."""
    if earlier is None:
        return given, None
    # Vars that came from the default model are dropped, so that they follow the current default.
    variables, trusted = checked_vars(earlier.given_vars | given), earlier.trusted_vars | given
    return variables, None if trusted == variables else Origin(vars=trusted)


def request_digest(*parts: Any) -> str:
    """Return a digest that is equal for two identical start requests."""
    return digest_of(json.dumps(parts, sort_keys=True).encode())[:32]


@cache
def os_user_name() -> str:
    """Return the operating system's name for this user. `$USER` is not used, because anyone can set it."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def with_inputs(
    request: SimulationRequest, inputs: Any, measurements: MeasurementSource | None
) -> tuple[SimulationRequest, tuple[str, ...]]:
    """Return the task with its `inputs` overridden by the caller's, and notes on how measurements were read."""
    if isinstance(inputs, str):
        inputs = parse_json(inputs, "the input") if inputs.strip() else {}
    if not isinstance(overrides := typed_input(inputs, None).data, dict):
        raise RefusedError('the input of a simulation task is a JSON object that overrides its "inputs"')
    request = request.replace(inputs={**request.inputs, **overrides})
    if measurements is None:
        return request, ()
    from ...compiler.measurements.reader import read_measurements

    readings = read_measurements(measurements)
    return request.with_measurements(readings.pairs, readings.file), readings.notes


async def accept_simulation(
    project: Project, request: SimulationRequest, caller: Caller, file: Path | None = None
) -> AcceptedRequest:
    """Check a simulation task against its adapter, and return the accepted request. `file` is where it was written."""
    from ...activities.simulation.registry import AdapterRegistry
    from ...activities.simulation.request import accept_request
    from ...activities.simulation.study_request import ConstraintError

    draft = AcceptedRequest(
        request=request,
        caller=caller,
        task_id=str(uuid.uuid4()),
        trace_id=trace_id(),
        created_at=datetime.now(UTC),
        data_file=request.data_file,
    )
    try:
        if (name := request.proposer) is not None and project.definition(name) is None:
            raise ConstraintError(("proposer",), f"names nothing in workflows/; {project.suggest_definition(name)}")
        await asyncio.to_thread(proposer_plan, project, request)
        async with aclosing(AdapterRegistry(project)) as adapters:
            return await accept_request(adapters, draft)
    except ConstraintError as error:
        if file is None:
            raise
        findings = Findings(read_document(file), strict=False)
        findings.error("bad_constraint", findings.document.locate(error.path, key=True) or error.path, str(error))
        raise InvalidChainError(findings.all) from None


def proposer_plan(project: Project, request: SimulationRequest) -> Plan | None:
    """Return the plan of a study's proposer, if it has one. Raises `InvalidChainError` for its mistakes."""
    if (name := request.proposer) is None or (file := project.definition(name)) is None:
        return None
    compiled = compile_source(project, Path(os.path.relpath(file)), strict=False)
    compiled.require()
    return plan_of(name, compiled)


def require_model(plan: Plan, variables: Mapping[str, str], settings: Settings, budget: Budget) -> None:
    """Refuse a chain whose models the embedded worker certainly cannot use. The worker checks everything else."""
    try:
        choices = preview_models(plan, variables, settings.model)
    except PinError as error:
        if HOW_TO_SET_A_MODEL in str(error):
            raise RefusedError(str(error)) from None
        return
    try:
        _require_supported_providers(settings, choices)
        if budget.cost is not None:
            from ...activities.calls.usage import require_prices
            from ...activities.models.client import ModelClient

            models = ModelClient(settings, os.environ)
            require_prices(models, plan, preview_models(plan, variables, settings.model, models.problem))
    except PinError as error:
        raise RefusedError(str(error)) from None


def preview_models(
    plan: Plan,
    variables: Mapping[str, str],
    default_model: str | None,
    provider_problem: Callable[[str], str | None] = lambda _: None,
) -> Mapping[str, ModelChoice]:
    """Return the model that each task would be pinned to if the run started now, or raise `PinError`."""
    system, arch = macros.host()
    caller, variables = Caller(principal="", scope=""), with_model_vars(variables, default_model)
    config = RunConfig(plan="", caller=caller, vars=variables, os=system, arch=arch, call_timeout=1)
    return choose_models(plan, HANDLERS, config, datetime.now(UTC), default_model, provider_problem)


def _require_supported_providers(settings: Settings, choices: Mapping[str, ModelChoice]) -> None:
    for task, choice in choices.items():
        if all(name in UNSUPPORTED_PROVIDERS and name not in settings.backends for name in choice.providers):
            from ...activities.models.providers import unknown_provider_message

            raise PinError(task, unknown_provider_message(choice.providers[0], settings))
