"""Building a run's record from a sighting and the journal."""

from typing import Any

from ...runtime.store.journal import Journal
from ...runtime.store.values import Values
from ...schemas.asks import AskDetail, ClosedAsk, OpenAsk
from ...schemas.budget import Usage
from ...schemas.contracts import RunSummary
from ...schemas.errors import UnavailableError
from ...schemas.record import Answer, Ask, RunListing, RunRecord, Step
from ...schemas.stored import JournalEntry
from ...schemas.values import Handle
from ..evidence import load_envelope
from .snapshot import RunSnapshot


class RecordBuilder:
    """Reads one run, again and again. Each journal entry is loaded once."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self.closed: list[ClosedAsk] = []
        self._asks: list[Ask] = []
        self._usage = Usage()
        self._warnings: tuple[str, ...] = ()
        self._head: str | None = None

    @staticmethod
    def check_store(values: Values, run_id: str, summary: RunSummary) -> None:
        store = values.store
        if summary.store not in ("", store.id):
            raise UnavailableError(
                f'the values of run "{run_id}" are in another store (id {summary.store}) than '
                f"{store.location} (id {store.id}); point CHAINWRIGHT_STORE at the store that its workers use"
            )

    async def record(self, values: Values, sighting: RunSnapshot, url: str | None, notice: str | None) -> RunRecord:
        summary = sighting.summary
        self.check_store(values, sighting.listing.id, summary)
        if summary.journal is not None:
            await self._catch_up(values, summary.journal, sighting.listing)
        failure = summary.failure
        return RunRecord.model_construct(
            **dict(sighting.listing),
            url=url,
            task=sighting.task,
            notice=notice,
            output=await _json(values, summary.output),
            output_type=summary.output.type if summary.output else None,
            error=failure.message if failure else None,
            error_kind=failure.kind if failure else None,
            steps=tuple(self._steps),
            prints=tuple(step.printed for step in self._steps if step.printed is not None),
            # An attempt in which the run was stopped has no entry.
            warnings=tuple(dict.fromkeys(self._warnings + (summary.warnings if summary.status.finished else ()))),
            approvals=(*self._asks, *await _unclosed(values, sighting)),
            envelope=summary.simulation and await load_envelope(values, summary, summary.simulation),
            progress=None if summary.status.finished else summary.progress,
            refusals=tuple(each.why for each in summary.refusals),
            # A run that ends inside an attempt has made calls that no entry covers.
            usage=max(summary.usage, self._usage, key=lambda usage: sum(dict(usage).values())),
        )

    async def _catch_up(self, values: Values, head: str, listing: RunListing) -> None:
        for digest, entry in await Journal(values).entries(head, after=self._head):
            if entry.parent is None:
                # The walk reached the first entry, so this is a first reading, or a Reset has cut the journal back.
                self._steps, self._usage, self._warnings = [], Usage(), entry.warnings
                self.closed, self._asks = [], []
            elif closed := entry.ask:
                ending = {"outcome": closed.outcome, "note": closed.note, "closed_at": closed.at}
                self._asks.append((await describe_ask(values, listing, closed.ask)).model_copy(update=ending))
                self.closed.append(closed)
            elif entry.task is not None:
                self._steps.append(await _step(values, entry, entry.task))
                self._usage += entry.usage
                self._warnings += tuple(each for each in entry.warnings if each not in self._warnings)
            self._head = digest


async def _step(values: Values, entry: JournalEntry, task: str) -> Step:
    return Step.model_construct(
        task=task,
        attempt=entry.attempt,
        failed=entry.error is not None,
        eval=await _json(values, entry.eval),
        error=entry.error,
        printed=await _json(values, entry.printed),
        input=await _json(values, entry.input),
        output=await _json(values, entry.output if entry.input and entry.error is None else None),
        seconds=entry.seconds,
        usage=entry.usage,
        ended_at=entry.at,
        child=entry.child,
        warnings=entry.warnings,
    )


async def _unclosed(values: Values, sighting: RunSnapshot) -> list[Ask]:
    listing = sighting.listing
    asks = [await describe_ask(values, listing, waiting) for waiting in sighting.summary.waiting]
    withdrawn = {"outcome": "cancelled", "closed_at": listing.ended_at} if listing.status.finished else {}
    return [ask.model_copy(update=withdrawn) for ask in asks]


async def describe_ask(values: Values, run: RunListing, ask: OpenAsk, detail: AskDetail | None = None) -> Ask:
    request = ask.request
    detail = detail or await values.load_record(AskDetail, request.detail)
    answers = [
        Answer(**vote.model_dump(exclude={"value", "nonce"}), value=await _json(values, vote.value))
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
        arguments=await _json(values, detail.arguments),
        fixed_args=detail.fixed_args,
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
    )


async def _json(values: Values, handle: Handle | None) -> Any:
    return None if handle is None else (await values.load(handle)).as_json()
