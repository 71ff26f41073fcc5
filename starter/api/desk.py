"""The client through which one request is served, as its caller and within its scope."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer

from ...runtime.store import digest_of
from ...runtime.store.metadata import ForgottenRunError, IdTakenError
from ...schemas.budget import Budget, limits_of
from ...schemas.formats.simulation_task import SimulationRequest
from ...schemas.record import Receipt, RunRecord
from ...schemas.values import ValueType
from ..client import Client
from ..runs import asks
from ..runs.start import CompiledDefinition, RunStarter
from .office import Identity, Office
from .scopes import ScopedLookout
from .tokens import Role

T = TypeVar("T")

# For the OpenAPI document alone: the guard reads the header.
_BEARER = HTTPBearer(auto_error=False, description="From `chainwright token add`. Not needed until there is one.")


class Desk(Client):
    def __init__(self, request: Request) -> None:
        self._request = request
        self.office: Office = request.app.state.office
        self.identity: Identity = request.state.identity
        self._project, self._settings, self._link = self.office.project, self.office.settings(), self.office.link
        self._lookout = ScopedLookout(self._project, self._settings, self._link, self.identity.caller.scope)
        self._launcher = RunStarter(self._project, self._settings, self._lookout)

    async def workflow(self, name: str) -> CompiledDefinition:
        """The name is looked up among the project's files, and never used as a path."""
        if (file := await asyncio.to_thread(self._project.definition, name)) is None:
            advice = await asyncio.to_thread(self._project.suggest_definition, name)
            raise HTTPException(404, f'the project has no workflow "{name}"; {advice}')
        return await self._launcher.prepare(file)

    async def submit(
        self,
        prepared: CompiledDefinition,
        key: str | None,
        given: Any = "",
        *,
        input_type: ValueType | None = None,
        variables: Mapping[str, str] | None = None,
        budget: Budget | None = None,
    ) -> str:
        caller = self.identity.caller
        if is_task := isinstance(definition := prepared.definition, SimulationRequest):
            self._check_claims(definition)
        run_id = None if key is None else f"api-{digest_of(json.dumps([caller.scope, key]).encode())[:24]}"
        try:
            async with self.office.task_turns if is_task else nullcontext():
                return await self._launcher.start(
                    prepared,
                    given,
                    input_type=input_type,
                    vars=variables,
                    id=run_id,
                    budget=self._capped(budget),
                    caller=caller,
                )
        except IdTakenError as error:
            forgotten = isinstance(error, ForgottenRunError)
            which = "that is no longer kept" if forgotten else "with another workflow, input or vars"
            raise HTTPException(
                409, f"this Idempotency-Key has started a run {which}; a new run needs a new key"
            ) from None

    async def send(self, ask_id: str, fields: dict[str, Any]) -> Receipt:
        return await asks.answer(self._lookout, ask_id, fields, authenticated=self.identity.authenticated)

    async def patiently(self, work: Awaitable[T], seconds: float | None = None) -> T | None:
        """The work's result, unless first the time is up, the caller hangs up or the server stops."""
        task = asyncio.ensure_future(work)
        rivals = (asyncio.create_task(self.office.closing.wait()), asyncio.create_task(self._hung_up()))
        try:
            done, _ = await asyncio.wait((task, *rivals), timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in (task, *rivals):
                each.cancel()
        result = task.result() if task in done else None
        # The token may have been removed meanwhile.
        self.office.identify(self._request.headers.get("authorization"))
        return result

    def shown(self, record: RunRecord) -> RunRecord:
        # The web UI is the operator's, and shows every scope.
        url = None if self.identity.authenticated else record.url
        return self.office.redact.record(record).model_copy(update={"url": url})

    async def _hung_up(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass

    def _check_claims(self, task: SimulationRequest) -> None:
        caller = self.identity.caller
        for field, real in (("authorized_principal", caller.principal), ("network_scope", caller.scope)):
            if getattr(task, field) not in (None, real):
                raise HTTPException(403, f'the task\'s {field} is not yours, which is "{real}"')

    def _capped(self, budget: Budget | None) -> Budget:
        """A caller can lower the project's limits, and never raise one."""
        asked, ours = limits_of(budget or Budget()), limits_of(self._settings.budget)
        return Budget.model_validate({name: min(limit, ours.get(name, limit)) for name, limit in asked.items()})


def _desk_for(role: Role) -> Callable[..., Awaitable[Desk]]:
    async def desk(request: Request, _: Annotated[object, Depends(_BEARER)]) -> Desk:
        if role not in request.state.identity.roles:
            raise HTTPException(403, f'this needs a token with the role "{role}"')
        return Desk(request)

    return desk


Submitter = Annotated[Desk, Depends(_desk_for("submit"))]
Approver = Annotated[Desk, Depends(_desk_for("approve"))]
