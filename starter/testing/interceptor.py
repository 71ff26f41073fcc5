"""What a test's worker does around each activity: it tells the stand-ins where the run is, and cuts waiting short."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from temporalio import activity, client, worker
from temporalio.exceptions import ApplicationError

from ...activities.wrapper import application_error
from ...compiler.source.positions import DataPath
from ...runtime.store.values import Values
from ...schemas.asks import AskDetail, AskRequest
from ...schemas.contracts import ATTEMPT_FAILED, RUN_FAILED, Failure, StartInput, StepInput, StepResult
from ...schemas.formats.chain_test import ScriptedVerdict
from ...schemas.simulation_contracts import AcceptedRequest, SimulationStartResult, StageInput, StageResult
from .fakes import OFF_SCRIPT
from .script import CONTEXT, Script, ScriptContext, as_text

_AT_ONCE = timedelta(milliseconds=1)


@dataclass(frozen=True)
class PendingAnswer:
    """An ask that is about to open, and the entry that answers it."""

    ask: AskRequest
    place: DataPath
    verdict: ScriptedVerdict


@dataclass(frozen=True)
class ActiveTest:
    """A test that is running."""

    script: Script
    answer: Callable[[PendingAnswer], None]


class ScriptInterceptor(client.Interceptor, worker.Interceptor):
    """A worker takes it over from its client."""

    def __init__(self, values: Values) -> None:
        self.parts: dict[str, ActiveTest] = {}
        """By the id of the test's run, which has no dot. Its children's ids begin with it."""
        self.values = values
        self.chains: dict[str, str] = {}
        self.verdicts: dict[str, ScriptedVerdict | None] = {}

    def intercept_activity(self, next: worker.ActivityInboundInterceptor) -> worker.ActivityInboundInterceptor:  # noqa: A002
        return _Prompting(next, self)


class _Prompting(worker.ActivityInboundInterceptor):
    def __init__(self, inner: worker.ActivityInboundInterceptor, prompter: ScriptInterceptor) -> None:
        super().__init__(inner)
        self._prompter = prompter

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:  # noqa: A002
        run_id, (given,) = activity.info().workflow_id or "", input.args
        part = self._prompter.parts.get(run_id.partition(".")[0])
        if part is None or part.script.fault:
            raise _off_script()
        part.script.runs[run_id] = None
        if isinstance(given, StartInput):
            self._prompter.chains[run_id] = given.request.chain
        cue = ScriptContext(part.script, run_id, self._prompter.chains.get(run_id, ""))
        if isinstance(given, StepInput):
            cue.task, cue.input_type = given.task, given.value.type
        if isinstance(given, StageInput):
            await self._keep_from_the_world(given, cue)
        CONTEXT.set(cue)
        try:
            return await self._with_verdicts(await super().execute_activity(input), cue, part)
        except ApplicationError as error:
            if error.type == ATTEMPT_FAILED:
                outcome = await self._with_verdicts(error.details[0], cue, part)
                raise application_error(ATTEMPT_FAILED, error.message, outcome) from None
            if error.next_retry_delay:
                # A backoff still counts against a `timeout`, at its planned length.
                raise application_error(error.type or "", error.message, final=False, delay=_AT_ONCE) from None
            raise

    async def _keep_from_the_world(self, stage: StageInput, cue: ScriptContext) -> None:
        order = await self._prompter.values.load_record(AcceptedRequest, stage.run.pin)
        if order.acts_on_the_world:
            cue.script.stop((), f"the adapter for {order.request.domain} acts on the world, so no test runs it")
            raise _off_script()

    async def _with_verdicts(self, result: Any, cue: ScriptContext, part: ActiveTest) -> Any:
        if isinstance(result, StepResult | StageResult) and result.ask:
            return result.model_copy(update={"ask": await self._with_verdict(result.ask, cue, part)})
        if isinstance(result, SimulationStartResult):
            return result.model_copy(
                update={"asks": tuple([await self._with_verdict(a, cue, part) for a in result.asks])}
            )
        return result

    async def _with_verdict(self, ask: AskRequest, cue: ScriptContext, part: ActiveTest) -> AskRequest:
        """The ask expires at once if the script says so, and otherwise never."""
        verdicts = self._prompter.verdicts
        # A local activity runs again if its workflow task is lost, and draws up the same ask.
        if ask.id not in verdicts:
            verdicts[ask.id] = await self._verdict_for(ask, cue, part)
        verdict = verdicts[ask.id]
        expires = _AT_ONCE.total_seconds() if verdict and verdict.action == "expire" else None
        return ask.model_copy(update={"gate": ask.gate.model_copy(update={"expires": expires})})

    async def _verdict_for(self, ask: AskRequest, cue: ScriptContext, part: ActiveTest) -> ScriptedVerdict | None:
        values, script, cue.task = self._prompter.values, cue.script, ask.task
        detail = await values.load_record(AskDetail, ask.detail)
        arguments = detail.arguments and (await values.load(detail.arguments)).as_json()
        about = {"task": ask.task, "kind": ask.kind, "tool": ask.tool, "question": detail.question}
        who = {"approvers": list(ask.gate.approvers), "quorum": ask.gate.quorum}
        script.asks.append({**about, "arguments": arguments, **who})
        text = f"{detail.question}\n{as_text(arguments)}"
        if not (taken := script.take(("verdicts",), script.case.verdicts, cue, f"an ask ({ask.kind})", text)):
            return None
        place, verdict = taken
        if verdict.action != "expire":
            part.answer(PendingAnswer(ask, place, verdict))
        elif ask.gate.expires is None:
            script.stop(place, f"the ask {cue.place} never expires")
        return verdict


def _off_script() -> ApplicationError:
    return application_error(RUN_FAILED, OFF_SCRIPT, Failure(kind="stopped", message=OFF_SCRIPT))
