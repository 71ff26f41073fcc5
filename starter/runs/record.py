"""Builds a run's public record from its snapshot and its journal, and a simulation's envelope."""

from collections.abc import Sequence
from typing import Any

from ...runtime.secrets import without_secrets
from ...runtime.store.journal import Journal
from ...runtime.store.values import Values
from ...schemas.asks import AskDetail, ClosedAsk, OpenAsk
from ...schemas.budget import Usage
from ...schemas.errors import UnavailableError
from ...schemas.record import Answer, Ask, RunListing, RunRecord, Step
from ...schemas.simulation import Result
from ...schemas.simulation_contracts import AcceptedRequest
from ...schemas.stored import JournalEntry
from ...schemas.summary import RunSummary, SimulationProgress
from ...schemas.values import Handle
from .snapshot import RunSnapshot


def check_store(values: Values, run_id: str, summary: RunSummary) -> None:
    """Raise `UnavailableError` if the run's values are in another store."""
    store = values.store
    if summary.store not in ("", store.id):
        raise UnavailableError(
            f'the values of run "{run_id}" are in another store (id {summary.store}) than '
            f"{store.location} (id {store.id}); point CHAINWRIGHT_STORE at the store that its workers use"
        )


class RecordBuilder:
    """Builds successive records of one run, loading each journal entry only once."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self.closed_asks: list[ClosedAsk] = []
        self._asks: list[Ask] = []
        self._usage = Usage()
        self._warnings: tuple[str, ...] = ()
        self._head: str | None = None
        self.last_visits: list[JournalEntry] = []
        """The newest entry that has an output, after those in a row that have the same one."""

    async def build(self, values: Values, snapshot: RunSnapshot, url: str | None, notice: str | None) -> RunRecord:
        summary = snapshot.summary
        check_store(values, snapshot.listing.id, summary)
        if summary.journal is not None:
            await self._read_new_entries(values, summary.journal, snapshot.listing)
        failure = summary.failure
        return RunRecord.model_construct(
            **dict(snapshot.listing),
            url=url,
            task=snapshot.task,
            notice=notice,
            output=await _load_json(values, summary.output),
            output_type=summary.output.type if summary.output else None,
            error=failure.message if failure else None,
            error_kind=failure.kind if failure else None,
            steps=tuple(self._steps),
            prints=tuple(step.printed for step in self._steps if step.printed is not None),
            # The attempt in which a run was stopped has no journal entry, so its warnings are in the summary.
            warnings=tuple(dict.fromkeys(self._warnings + (summary.warnings if summary.status.finished else ()))),
            approvals=(*self._asks, *await _pending_asks(values, snapshot)),
            envelope=summary.simulation and await load_envelope(values, summary, summary.simulation),
            progress=None if summary.status.finished else summary.progress,
            refusals=tuple(each.why for each in summary.refusals),
            # A run that ends inside an attempt has made calls that no journal entry counts.
            usage=max(summary.usage, self._usage, key=lambda usage: sum(dict(usage).values())),
        )

    async def _read_new_entries(self, values: Values, head: str, listing: RunListing) -> None:
        for digest, entry in await Journal(values).entries(head, after=self._head):
            if entry.parent is None:
                # This is the first entry: either the first read, or a workflow reset has shortened the journal.
                self._steps, self._usage, self._warnings = [], Usage(), entry.warnings
                self.closed_asks, self._asks = [], []
            elif closed := entry.ask:
                ask = await describe_ask(values, listing, closed.ask)
                self._asks.append(ask.replace(outcome=closed.outcome, note=closed.note, closed_at=closed.at))
                self.closed_asks.append(closed)
            elif entry.task is not None:
                self._steps.append(await _step_of(values, entry, entry.task))
                self._usage += entry.usage
                self._warnings += tuple(each for each in entry.warnings if each not in self._warnings)
            if entry.output:
                if self.last_visits and self.last_visits[-1].output != entry.output:
                    self.last_visits.clear()
                self.last_visits.append(entry)
            self._head = digest
            self.on_entry(digest, entry)

    def on_entry(self, digest: str, entry: JournalEntry) -> None:
        """Receive each journal entry, oldest first. This is for subclasses."""


async def _step_of(values: Values, entry: JournalEntry, task: str) -> Step:
    return Step.model_construct(
        task=task,
        attempt=entry.attempt,
        failed=entry.error is not None,
        eval=await _load_json(values, entry.eval),
        error=entry.error,
        printed=await _load_json(values, entry.printed),
        input=await _load_json(values, entry.input),
        output=await _load_json(values, entry.output if entry.input and entry.error is None else None),
        seconds=entry.seconds,
        usage=entry.usage,
        ended_at=entry.at,
        child=entry.child,
        warnings=entry.warnings,
        skipped=entry.skipped,
    )


async def _pending_asks(values: Values, snapshot: RunSnapshot) -> list[Ask]:
    """Return the asks that the journal has not closed. If the run has ended, they count as cancelled."""
    listing = snapshot.listing
    asks = [await describe_ask(values, listing, waiting) for waiting in snapshot.summary.waiting]
    if listing.status.finished:
        return [ask.replace(outcome="cancelled", closed_at=listing.ended_at) for ask in asks]
    return asks


async def describe_ask(values: Values, run: RunListing, ask: OpenAsk, detail: AskDetail | None = None) -> Ask:
    """Return the public form of an ask, as an open one, with its content loaded from the store."""
    request = ask.request
    detail = detail or await values.load_record(AskDetail, request.detail)
    answers = [
        Answer(**vote.model_dump(exclude={"value", "nonce"}), value=await _load_json(values, vote.value))
        for vote in ask.votes
    ]
    return Ask(
        id=request.id,
        run_id=run.id,
        chain=run.chain,
        kind=request.kind,
        task=request.task,
        tool=request.tool,
        question=detail.question,
        arguments=await _load_json(values, detail.arguments),
        fixed_args=without_secrets(detail.fixed_args, only_certain=True),
        value_schema=detail.value_schema,
        digest=request.digest,
        actions=request.actions,
        approvers=request.gate.approvers,
        quorum=request.gate.quorum,
        authenticated=request.gate.authenticated,
        opened_at=ask.opened_at,
        expires_at=ask.expires_at,
        answers=tuple(answers),
        outcome=None,
        note="",
        closed_at=None,
        editable=request.kind == "approval" and request.takes_value,
        escalated_to=ask.added,
        undelivered=ask.delivery_problem,
    )


async def _load_json(values: Values, handle: Handle | None) -> Any:
    return None if handle is None else (await values.load(handle)).as_json()


async def load_envelope(values: Values, summary: RunSummary, progress: SimulationProgress) -> dict[str, Any]:
    """Return the `uim-task/1.0` envelope: the request with its defaults, and the simulation's status."""
    accepted = await values.load_record(AcceptedRequest, progress.order)
    request = accepted.request.model_dump(mode="json")
    results = await load_results(values, progress.results)
    shown = results[-1 if progress.reported is None else progress.reported] if results else None
    echoed = ("objective", "domain", "task_type", "required_capabilities", "approval_requirements")
    return {
        "task_id": accepted.task_id,
        "protocol_version": request["protocol_version"],
        "originator": accepted.caller.principal,
        "authorized_principal": accepted.caller.principal,
        "network_scope": accepted.caller.scope,
        **{name: request[name] for name in (*echoed, "evidence_requirements", "execution_policy")},
        # The first round of a single run has the inputs that were chosen for it.
        "inputs": results[0].inputs if results and not accepted.study else request["inputs"],
        "constraints": accepted.constraints,
        "resource_budget": {**request["resource_budget"], "max_runtime_ms": accepted.runtime_ms},
        "expected_outputs": list(accepted.adapter.outputs) if accepted.adapter else [],
        "status": summary.status.value,
        "reason": summary.failure.message if summary.failure else progress.timeline[-1].reason,
        "notes": list(shown.notes) if shown else [],
        "warnings": accepted.warnings,
        "created_at": accepted.created_at.isoformat(),
        "trace_id": accepted.trace_id,
        "result_references": [result.id for result in results],
    }


async def load_results(values: Values, digests: Sequence[str]) -> tuple[Result, ...]:
    return tuple([await values.load_record(Result, digest) for digest in digests])
