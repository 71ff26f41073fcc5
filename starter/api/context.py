"""The dependency through which routes act for the caller, within the caller's scope and role."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer

from ...runtime.store import digest_of
from ...runtime.store.metadata import ForgottenRunError, IdTakenError
from ...schemas.budget import Budget, limits_of
from ...schemas.formats.simulation_task import SimulationRequest
from ...schemas.record import RunRecord
from ...schemas.values import AttachedFile, ValueType
from ..runs.start import CompiledDefinition, open_runs
from .auth import AppState, Identity
from .tokens import Role

T = TypeVar("T")

ANSWER_SECONDS = 45
"""How long a request waits to learn what became of an answer."""

# This only describes the header in the OpenAPI document. `AuthMiddleware` checks it.
_BEARER = HTTPBearer(auto_error=False, description="From `chainwright token add`. Not needed until there is one.")


class RequestContext:
    """What a route works with: the caller's identity, and a reader that sees only the runs of the caller's scope."""

    def __init__(self, request: Request) -> None:
        self.app: AppState = request.app.state.shared
        self.identity: Identity = request.state.identity
        self._request = request
        self._settings = self.app.settings()
        self.reader, self._starter = open_runs(
            self.app.project, self._settings, self.app.connection, scope=self.identity.caller.scope
        )

    async def compile(self, name: str) -> CompiledDefinition:
        """Compile one of the project's workflows. The name is looked up among its files, and never used as a path."""
        if (file := await asyncio.to_thread(self.app.project.definition, name)) is None:
            advice = await asyncio.to_thread(self.app.project.suggest_definition, name)
            raise HTTPException(404, f'the project has no workflow "{name}"; {advice}')
        return await self._starter.compile(file)

    async def start(
        self,
        compiled: CompiledDefinition,
        key: str | None,
        value: Any = "",
        *,
        input_type: ValueType | None = None,
        variables: Mapping[str, str] | None = None,
        budget: Budget | None = None,
        labels: Mapping[str, str] | None = None,
        uploads: Sequence[str] = (),
        continues: str | None = None,
    ) -> str:
        """Start a run as the caller and return its id. An idempotency `key` determines the id within the scope."""
        caller = self.identity.caller
        if is_task := isinstance(definition := compiled.definition, SimulationRequest):
            self._check_declared_caller(definition)
        run_id = None if key is None else f"api-{digest_of(json.dumps([caller.scope, key]).encode())[:24]}"
        try:
            async with self.app.simulation_checks if is_task else nullcontext():
                return await self._starter.start(
                    compiled,
                    value,
                    input_type=input_type,
                    vars=variables,
                    id=run_id,
                    budget=self._capped(budget),
                    caller=caller,
                    labels=labels,
                    attach=[AttachedFile(id=each) for each in uploads],
                    continues=continues,
                )
        except IdTakenError as error:
            forgotten = isinstance(error, ForgottenRunError)
            which = "that is no longer kept" if forgotten else "with another principal, workflow, input or vars"
            raise HTTPException(
                409, f"this Idempotency-Key has started a run {which}; a new run needs a new key"
            ) from None

    async def until_interrupted(self, work: Awaitable[T], seconds: float | None = None) -> T | None:
        """Return the result of `work`, or None on a timeout, the caller's disconnect or the server's shutdown."""
        task = asyncio.ensure_future(work)
        interruptions = (asyncio.create_task(self.app.closing.wait()), asyncio.create_task(self._disconnected()))
        try:
            done, _ = await asyncio.wait((task, *interruptions), timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in (task, *interruptions):
                each.cancel()
        result = task.result() if task in done else None
        # Authenticate again, because the token may have been revoked during the wait.
        self.app.identify(self._request)
        return result

    async def record(self, run_id: str) -> RunRecord:
        """Return the run's current record, redacted."""
        return self.redacted(await self.reader.status(run_id))

    def redacted(self, record: RunRecord) -> RunRecord:
        """Return the record without the server's paths."""
        # The web UI shows every scope, so only the operator gets its URL.
        url = None if self.identity.authenticated else record.url
        return self.app.redact.record(record).replace(url=url)

    async def _disconnected(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass

    def _check_declared_caller(self, task: SimulationRequest) -> None:
        """Refuse a simulation task that names another principal or scope than the caller's."""
        caller = self.identity.caller
        for field, real in (("authorized_principal", caller.principal), ("network_scope", caller.scope)):
            if getattr(task, field) not in (None, real):
                raise HTTPException(403, f'the task\'s {field} is not yours, which is "{real}"')

    def _capped(self, budget: Budget | None) -> Budget:
        """Return the caller's budget, which can lower the project's limits but never raise one."""
        requested, ceilings = limits_of(budget or Budget()), limits_of(self._settings.budget)
        return Budget.model_validate({name: min(limit, ceilings.get(name, limit)) for name, limit in requested.items()})


def _context_with_role(role: Role) -> Callable[..., Awaitable[RequestContext]]:
    async def context(request: Request, _: Annotated[object, Depends(_BEARER)]) -> RequestContext:
        request.state.identity.require(role)
        return RequestContext(request)

    return context


Submitter = Annotated[RequestContext, Depends(_context_with_role("submit"))]
Approver = Annotated[RequestContext, Depends(_context_with_role("approve"))]
EventSender = Annotated[RequestContext, Depends(_context_with_role("event"))]
