"""The checks of `chainwright doctor`. None starts a run or calls a model."""

import os
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from ..activities.asks.notify import DeliveryError, addresses, service_at
from ..activities.asks.webhook import signing_key
from ..activities.handlers import HANDLERS
from ..activities.models.client import ModelClient
from ..activities.models.providers import provider_names
from ..activities.simulation.registry import AdapterRegistry
from ..activities.tools.registry import ToolRegistry
from ..compiler.chain.resolve import HOW_TO_SET_A_MODEL, project_policy
from ..compiler.compile import compile_definition
from ..runtime import telemetry
from ..runtime.processes import log_relay
from ..runtime.project import Project, definitions_in
from ..runtime.settings import Settings, load_settings
from ..runtime.temporal.client import TemporalTarget, count_workers, describe_namespace, has_search_attributes
from ..schemas.errors import ChainwrightError
from ..schemas.summary import SEARCH_ATTRIBUTES
from .connection import Connection, LazyStore, open_store
from .embedded import EmbeddedServer, EmbeddedStatus
from .runs.asks import open_asks
from .runs.reader import RunReader, no_worker_message


@dataclass(frozen=True)
class SetupCheck:
    """One line of the report. A `problem` makes the command fail."""

    subject: str
    verdict: Literal["ok", "note", "problem"]
    detail: str


def _ok(subject: str, detail: str) -> SetupCheck:
    return SetupCheck(subject, "ok", detail)


def _note(subject: str, detail: str) -> SetupCheck:
    return SetupCheck(subject, "note", detail)


def _problem(subject: str, detail: str | Exception) -> SetupCheck:
    return SetupCheck(subject, "problem", str(detail))


async def check_setup(project: Project) -> list[SetupCheck]:
    """Check the project's files, settings, providers, store and Temporal, in the order of the report."""
    checks = [_project(project), _chains(project), _policy(project)]
    try:
        settings = load_settings(project)
    except ChainwrightError as error:
        return [*checks, *await _user_code(project, None), _problem("settings", error)]
    models = ModelClient(settings, os.environ)
    checks += await _user_code(project, settings)
    checks += [_model(settings, models), *_providers(settings, models)]
    checks += [_store(project, settings), _tracing(), *_webhook(settings), *_notifications(settings)]
    try:
        cluster = TemporalTarget.configured()
        checks += await (_cluster(project, settings, cluster) if cluster else _embedded(project, settings))
    except ChainwrightError as error:
        checks.append(_problem("temporal", error))
    return checks


def _project(project: Project) -> SetupCheck:
    if project.settings_file.exists() or project.made_by_kerf:
        return _ok("project", str(project.root))
    return _note("project", f"{project.root} has no chainwright.toml; `chainwright init` makes a project")


def _chains(project: Project) -> SetupCheck:
    files = definitions_in(project.workflows)
    if invalid := [
        file.name
        for file in files
        if any(each.severity == "error" for each in compile_definition(file, HANDLERS, project=project).findings)
    ]:
        return _problem("chains", f"errors in {', '.join(invalid)}; `chainwright validate` lists them")
    return _ok("chains", f"{len(files)} in workflows/, none with errors")


def _policy(project: Project) -> SetupCheck:
    try:
        policy = project_policy(project.policy_file)
    except ChainwrightError as error:
        return _problem("policy", error)
    if policy is None:
        return _ok("policy", "no policy.json, so project tools and reads are allowed, and other calls ask")
    return _ok("policy", f"policy.json; rules: {len(policy.rules)}")


def _webhook(settings: Settings) -> list[SetupCheck]:
    if settings.webhook_url is None:
        return []
    try:
        signing_key(os.environ)
    except DeliveryError as error:
        return [_problem("webhook", error)]
    return [_ok("webhook", "set, with its key (no request was sent)")]


def _notifications(settings: Settings) -> list[SetupCheck]:
    found = addresses(os.environ)
    for address in found:
        try:
            service_at(address)
        except DeliveryError as error:
            return [_problem("notify", f"{address.name}: {error}")]
    if found and settings.serve_url is None and TemporalTarget.configured():
        return [_note("notify", "messages have no link to the inbox; set serve_url")]
    return [_ok("notify", f"{', '.join(each.name for each in found)} (no message was sent)")] if found else []


async def _user_code(project: Project, settings: Settings | None) -> list[SetupCheck]:
    """Load the project's tools and adapters. Their own output is hidden, since the checks report the errors."""
    with log_relay.muted():
        return [*await _tools(project, settings), *await _adapters(project)]


async def _tools(project: Project, settings: Settings | None) -> list[SetupCheck]:
    async with aclosing(ToolRegistry(project, settings)) as registry:
        listing = await registry.list(registry.providers())
    counts = Counter(tool.provider for tool in listing.tools)
    loaded = (
        ", ".join(f"{provider} ({count})" for provider, count in counts.items())
        or "none in tools/, mcp.json or the settings"
    )
    problems = [_problem("tools", why) for why in listing.unavailable.values()]
    return [_ok("tools", loaded), *problems] if counts or not problems else problems


async def _adapters(project: Project) -> list[SetupCheck]:
    async with aclosing(AdapterRegistry(project)) as registry:
        listing = await registry.listing()
    problems = [_problem("adapters", why) for why in listing.unavailable.values()]
    return [_ok("adapters", ", ".join(adapter.domain for adapter in listing.adapters)), *problems]


def _model(settings: Settings, models: ModelClient) -> SetupCheck:
    if settings.model is None:
        return _note("model", f"no default; for chains that need one, {HOW_TO_SET_A_MODEL}")
    provider, _, model = settings.model.partition("/")
    if problem := models.problem(provider):
        return _problem("model", problem)
    unpriced = "; it has no price, so a cost limit is refused" if models.cost(provider, model, 1, 1) is None else ""
    return _ok("model", f"{settings.model} (no request was sent){unpriced}")


def _providers(settings: Settings, models: ModelClient) -> list[SetupCheck]:
    problems = {name: models.problem(name) for name in provider_names(settings)}
    usable = [
        f"{name} ({', '.join(variables)})" if (variables := models.variables(name)) else name
        for name, problem in problems.items()
        if problem is None
    ]
    default = (settings.model or "").partition("/")[0]
    notes = [problem for name in settings.backends if name != default and (problem := problems[name])]
    notes += [
        f'the price of "{name}" applies to nothing; name it provider/model, with one of {", ".join(problems)}'
        for name in settings.prices
        if name.partition("/")[0] not in problems or "/" not in name
    ]
    return [_ok("providers", ", ".join(usable) or "none"), *(_note("providers", each) for each in notes)]


def _store(project: Project, settings: Settings) -> SetupCheck:
    if settings.store is None and not project.state.exists():
        if os.access(project.root, os.W_OK):
            return _ok("store", f"{project.state} will be made")
        return _problem("store", f"{project.state} cannot be made")
    try:
        store = open_store(project, settings)
        store.check()
    except ChainwrightError as error:
        return _problem("store", error)
    keys = f", encrypted with the key {', or '.join(ids)}" if (ids := store.backend.keys.ids) else ""
    return _ok("store", f"{store.location} (id {store.id}){keys}")


def _tracing() -> SetupCheck:
    try:
        telemetry.setup_telemetry()
    except ChainwrightError as error:
        return _problem("tracing", error)
    return _ok("tracing", ", ".join(telemetry.configured_exporters()) or "off; OTEL_EXPORTER_OTLP_ENDPOINT turns it on")


async def _embedded(project: Project, settings: Settings) -> list[SetupCheck]:
    embedded = EmbeddedServer(project, settings)
    embedded.check_storage()
    status, on_hold = embedded.status(), embedded.hold_reason()
    held = [_problem("worker", on_hold)] if on_hold else []
    if status.endpoint is None:
        binary = embedded.installed_binary() or "Temporal's program, which will be downloaded once"
        server = _ok("temporal", f"embedded, not running; the next run starts it with {binary}")
        return [server, *held, _ok("retention", "ten years, unless you have changed it")]
    address = status.endpoint.address
    server = _ok("temporal", f"embedded at {address}, pid {status.server_pid}; UI {status.endpoint.ui_url}")
    connection = Connection(project, settings, target=TemporalTarget(address, advice=f"see {status.server_log}"))
    checks = [server, *(held or [_embedded_worker(status)]), await _retention(connection)]
    return checks + await _stranded_runs(project, settings, connection)


def _embedded_worker(status: EmbeddedStatus) -> SetupCheck:
    if status.worker_pid is None:
        return _problem("worker", f"not running; `chainwright up` starts it, and {status.worker_log} says why")
    outdated = (
        "" if status.worker_is_current else "; tools, settings or environment have changed, so the next run replaces it"
    )
    return _ok("worker", f"pid {status.worker_pid}, log {status.worker_log}{outdated}")


async def _cluster(project: Project, settings: Settings, target: TemporalTarget) -> list[SetupCheck]:
    connection = Connection(project, settings, target=target)
    client = await connection.client()
    checks = [_ok("temporal", f'{target.address}, namespace "{target.namespace}"')]
    with connection.translate_errors():
        workers = await count_workers(client, settings.task_queue)
    if workers:
        checks.append(_ok("worker", f'{workers} polling "{settings.task_queue}"'))
    else:
        checks.append(_problem("worker", no_worker_message(settings.task_queue)))
    if lacking := [name for name in SEARCH_ATTRIBUTES if not await has_search_attributes(client, [name])]:
        names = " ".join(f"--name {name} --type {SEARCH_ATTRIBUTES[name]}" for name in lacking)
        advice = (
            "the namespace lacks our search attributes. Runs work without them, but labels and the UI's filters need "
            f"them. Add them, then restart the workers:\ntemporal operator search-attribute create {names}"
        )
        checks.append(_note("search", advice))
    return [*checks, await _retention(connection), *await _stranded_runs(project, settings, connection)]


async def _retention(connection: Connection) -> SetupCheck:
    with connection.translate_errors():
        namespace = await describe_namespace(await connection.client())
    kept = namespace.config.workflow_execution_retention_ttl.ToTimedelta()
    after = "then its record is gone, and its id is refused until `chainwright gc` frees it"
    days = "1 day" if kept == timedelta(days=1) else f"{kept / timedelta(days=1):,g} days"
    return _ok("retention", f"Temporal keeps an ended run for {days}; {after}")


async def _stranded_runs(project: Project, settings: Settings, connection: Connection) -> list[SetupCheck]:
    """Report unfinished runs whose values the store lacks. Report nothing if there are none."""
    reader = RunReader(connection, LazyStore(project, settings), settings)
    try:
        if stranded := await reader.stranded_runs_error():
            return [_problem("runs", stranded)]
        await open_asks(reader)
    except ChainwrightError as error:
        return [_problem("runs", error)]
    return []
