"""Runs a study's proposer: one child workflow for each round, all pinned at the start and under one budget."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import Any

from ...schemas import limits
from ...schemas.budget import Budget, Usage, format_amount, limits_of, remaining
from ...schemas.contracts import ChildStart, Failure, RunRef
from ...schemas.errors import RefusedError
from ...schemas.record import Status
from ...schemas.simulation_contracts import AcceptedRequest
from ...schemas.stored import Origin, ParentLink, StartRequest
from ...schemas.study import Candidate, Optimization, Proposals, ProposerRun, StudyState, Trial
from ...schemas.summary import RunSummary
from ...schemas.text import clip
from ...schemas.values import Value
from ..errors import WorkerNotReadyError
from ..once import stable_id
from ..resume import ResumeRules
from ..services import Services
from ..start import pin_workflow
from .proposals import judge_proposals, proposer_input

_IDLE_ROUNDS = 3
_ERROR_CHARS = 2_000


async def pin_proposer(services: Services, accepted: AcceptedRequest) -> AcceptedRequest:
    """Return the request with its proposer's plan, tools, policy and budget fixed. Raises `RefusedError`."""
    if (name := accepted.request.proposer) is None or accepted.study is None:
        return accepted
    config = accepted.proposer
    if config.depth >= limits.CALL_DEPTH:
        raise RefusedError(f"calls may nest {limits.CALL_DEPTH} deep, and the proposer would be one more")
    request, shared = await pin_workflow(services, name, config.model, config.policy, config.budget)
    library = await services.values.save_record(shared)
    pinned = config.replace(plan=request.plan, library=library, policy=request.policy, budget=request.budget)
    return accepted.replace(proposer=pinned)


class Proposer:
    """Starts a proposer's rounds, and reads how they ended. Each method returns the study's state after it."""

    def __init__(self, services: Services, accepted: AcceptedRequest, study: Optimization, run: RunRef) -> None:
        self._services, self._values = services, services.values
        self._accepted, self._study, self._run = accepted, study, run

    def is_done(self, state: StudyState, trials: int) -> bool:
        return trials >= self._study.max_evaluations or state.idle_rounds >= _IDLE_ROUNDS

    async def pending(self, state: StudyState, trials: int) -> Sequence[Candidate]:
        """Return the accepted proposals that have yet to run."""
        return [each for each in (await self._last_proposals(state)).accepted if each.number > trials]

    async def start_round(self, state: StudyState, trials: Sequence[Trial]) -> tuple[StudyState, ChildStart]:
        config, number = self._accepted.proposer, state.rounds + 1
        child = state.proposer or ProposerRun(id="", key=stable_id(self._run.key, "proposer", number))
        if not child.resume:
            # The id is random, so that after a Reset it cannot collide with the child of the abandoned execution.
            stem = self._services.activity.workflow_id.encode()[: limits.RUN_ID_BYTES - 32].decode(errors="ignore")
            child = child.replace(id=f"{stem}.{number}-{secrets.token_hex(4)}")
        # A child counts its usage from its first call, and what is left is for what it does from now on.
        left = limits_of(remaining(config.budget, state.usage))
        budget = Budget.model_validate({name: amount + getattr(child.usage, name) for name, amount in left.items()})
        name = (self._study.proposer or "")[: limits.CHAIN_NAME_CHARS]
        start = ChildStart(id=child.id, label=f"proposer: round {number}", chain=name)
        state = state.replace(proposer=child.replace(running=True))
        if child.resume:
            return state, start.replace(resume=child.resume, budget=budget)
        given = proposer_input(self._accepted.request, self._study, trials, await self._last_proposals(state))
        lineage = stable_id(self._run.key, "proposer", number)
        own = None if config.depth else Origin(run_id=self._services.activity.workflow_id, vars=config.vars)
        request = StartRequest(
            plan=config.plan,
            input=await self._values.save(Value("json", given)),
            caller=self._accepted.caller,
            vars=config.vars,
            policy=config.policy,
            budget=budget,
            origin=config.origin or own,
            kin=ParentLink(
                key=child.key,
                lineage=lineage,
                started=self._run.started,
                library=config.library,
                depth=config.depth + 1,
            ),
        )
        return state, start.replace(launch=await self._values.save_record(request))

    async def read_round(
        self, state: StudyState, trials: Sequence[Trial]
    ) -> tuple[StudyState, dict[str, Any], Failure | None]:
        """Return the state after the child that has ended, the fields of its journal entry, and its failure."""
        assert state.proposer is not None
        child, number = state.proposer.replace(running=False), state.rounds + 1
        task = f"proposer: round {number}"
        if (described := await self._services.activity.describe(child.id)) is None:
            failure = Failure(kind="task", task=task, message="the proposer's run did not start")
            return state.replace(proposer=child), {"task": task, "error": failure.message}, failure
        if not (summary := described[1]).status.finished:
            raise WorkerNotReadyError(f"the run {child.id} has been started again, and has yet to end")
        # A child that started again under its key has read its earlier calls from the store, and counted them again.
        total = Usage(**{name: max(used, getattr(child.usage, name)) for name, used in summary.usage})
        entry = {"task": task, "child": child.id, "usage": total - child.usage, "warnings": summary.warnings}
        state = state.replace(usage=state.usage + entry["usage"])
        if summary.status is not Status.COMPLETED:
            failure = self._failure(task, child.id, summary)
            again = await self._next_try(child.replace(usage=total), summary)
            return state.replace(proposer=again), {**entry, "error": failure.message}, failure

        output = await self._values.load(summary.output) if summary.output else Value("json", None)
        proposals = await asyncio.to_thread(judge_proposals, self._study, trials, output, number)
        entry["eval"] = await self._values.save_text(f"{len(proposals.accepted):,} accepted")
        if refusals := "\n".join(f"refused {each['proposal']}: {each['why']}" for each in proposals.refused):
            entry["printed"] = await self._values.save_text(refusals)
        state = state.replace(
            rounds=number,
            idle_rounds=0 if proposals.accepted else state.idle_rounds + 1,
            proposals=await self._values.save_record(proposals),
            proposer=None,
        )
        return state, entry, None

    async def _last_proposals(self, state: StudyState) -> Proposals:
        return await self._values.load_record(Proposals, state.proposals) if state.proposals else Proposals()

    def _failure(self, task: str, child: str, summary: RunSummary) -> Failure:
        failure = summary.failure or Failure(kind="task", message="it was cancelled")
        if failure.limit and (amount := getattr(self._accepted.proposer.budget, failure.limit)) is not None:
            message = f"the proposer has reached its budget of {format_amount(failure.limit, amount)}"
            return failure.replace(task=task, message=message)
        kind = failure.kind if failure.kind in ("blocked", "outcome_unknown") else "task"
        message = f"the proposer did not complete: in the run {child}, {clip(failure.message, _ERROR_CHARS)}"
        return Failure(kind=kind, task=task, message=message)

    async def _next_try(self, child: ProposerRun, summary: RunSummary) -> ProposerRun:
        """Return how a retry of the study goes on with this round. It repeats no side effect."""
        rules = ResumeRules(self._values, self._services.handlers)
        if resume := await rules.resume_point(summary):
            return child.replace(resume=resume)
        if await rules.restart_policy(summary) == "anew":
            return ProposerRun(id=child.id, key=stable_id(child.key))
        return child.replace(resume=None)
