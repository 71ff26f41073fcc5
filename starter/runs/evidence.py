"""Loads the evidence of a simulation, of every simulation below a chain, or of every row of a sweep."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...runtime.store.journal import Journal
from ...runtime.store.map_state import MapStates
from ...runtime.store.trials import TrialPages
from ...runtime.store.values import Values
from ...schemas import limits
from ...schemas.errors import RefusedError, RunNotFoundError
from ...schemas.evidence import ChainOutcome, Evidence, StudyEvidence
from ...schemas.record import Ask, RunRecord
from ...schemas.simulation_contracts import AcceptedRequest
from ...schemas.study import Conclusion, Study, StudyState
from ...schemas.summary import SimulationProgress
from .labels import QUERY_SAFE
from .reader import MAX_PAGE_SIZE, RunReader
from .record import load_results
from .snapshot import RunSnapshot

_READS_AT_ONCE = 16


class NoEvidenceError(RefusedError):
    """The run is not a simulation task, and has run none."""


@dataclass
class _Found:
    """What some runs and their descendants hold."""

    tasks: list[Evidence] = field(default_factory=list)
    approvals: list[Ask] = field(default_factory=list)
    """The asks of the chains that ran no simulation."""
    missing: list[str] = field(default_factory=list)


async def load_evidence(reader: RunReader, run_id: str) -> Evidence:
    """Return the evidence so far. For a chain or a batch, it is that of the last simulation, with the `others`."""
    loader, sweep = _Loader(reader, run_id), None
    with reader.connection.translate_errors():
        try:
            found = await loader.load(run_id)
        except RunNotFoundError:
            if not (rows := await _rows_of_batch(reader, run_id)):
                raise
            found, sweep = await loader.load_all(rows), run_id
    if not found.tasks:
        raise NoEvidenceError(f'"{run_id}" is not a simulation task and has run none; `chainwright status` shows it')
    *others, last = sorted(found.tasks, key=lambda task: task.timeline[0].at)
    return last.replace(others=tuple(others), sweep=sweep)


async def _rows_of_batch(reader: RunReader, batch_id: str) -> list[str]:
    """Return the id of each row's latest run."""
    # Only the part of the id that needs no escaping goes into the query.
    prefix = re.split(r"[^A-Za-z0-9 ._-]", f"{batch_id}.")[0]
    row_id = re.compile(rf"({re.escape(batch_id)}\.[0-9a-f]{{20}}(?:-[0-9]+)?)(?:\.try([0-9]+))?")
    latest: dict[str, tuple[int, str]] = {}
    query = f"WorkflowId STARTS_WITH '{prefix}'" if prefix else "ParentWorkflowId IS NULL"
    async for run, _ in reader.list(query, MAX_PAGE_SIZE):
        if row := row_id.fullmatch(run.id):
            latest[row[1]] = max(latest.get(row[1], (0, "")), (int(row[2] or 0), run.id))
            _check_size(batch_id, len(latest))
    return sorted(run_id for _, run_id in latest.values())


def _check_size(run_id: str, tasks: int) -> None:
    if tasks > limits.REPORTED_TASKS:
        raise RefusedError(
            f'"{run_id}" has more than {limits.REPORTED_TASKS:,} simulations, which is the most that a report covers; '
            "report one of them by its own id"
        )


class _Loader:
    def __init__(self, reader: RunReader, root: str) -> None:
        self._reader, self._root = reader, root
        self._seen: set[str] = set()
        self._tasks = 0

    async def load(self, run_id: str) -> _Found:
        snapshot, record = await self._reader.read(run_id)
        if progress := snapshot.summary.simulation:
            self._tasks += 1
            _check_size(self._root, self._tasks)
            return _Found([await _task_evidence(self._reader.values, record, progress)])
        below = await self.load_all(await self._children(snapshot))
        # A chain's record also has the open asks of its children.
        known = {ask.id for task in below.tasks for each in (task, *task.chains) for ask in each.approvals}
        asks = list({ask.id: ask for ask in (*record.approvals, *below.approvals) if ask.id not in known}.values())
        if not below.tasks:
            return _Found(approvals=asks, missing=below.missing)
        outcome = ChainOutcome(
            run_id=record.id,
            chain=record.chain,
            status=record.status,
            error=record.error,
            approvals=tuple(asks),
            missing=tuple(below.missing),
        )
        return _Found([task.replace(chains=(outcome, *task.chains)) for task in below.tasks])

    async def load_all(self, run_ids: Sequence[str]) -> _Found:
        new, found = [each for each in dict.fromkeys(run_ids) if each not in self._seen], _Found()
        self._seen.update(new)
        for start in range(0, len(new), _READS_AT_ONCE):
            group = new[start : start + _READS_AT_ONCE]
            outcomes = await asyncio.gather(*map(self.load, group), return_exceptions=True)
            for run_id, outcome in zip(group, outcomes, strict=True):
                if isinstance(outcome, RunNotFoundError):
                    found.missing.append(run_id)
                elif isinstance(outcome, BaseException):
                    raise outcome
                else:
                    found.tasks += outcome.tasks
                    found.approvals += outcome.approvals
                    found.missing += outcome.missing
        return found

    async def _children(self, snapshot: RunSnapshot) -> list[str]:
        """Return the ids of a chain's children, with those of the steps that a fork took over."""
        values, summary, run = self._reader.values, snapshot.summary, snapshot.listing
        journal, children, entries = Journal(values), [], []
        if head := summary.journal:
            entries = [*await journal.effective_entries(head, inherited=True), *await journal.entries(head)]
        for step in (*dict(entries).values(), *filter(None, [snapshot.attempt])):
            items = (await MapStates(values).take(step.ledger)).items.values() if step.ledger else ()
            children += [step.child, *(item.run for item in items)]
        children += [summary.child, *snapshot.children]
        # A step that runs several simulations records only the last. Temporal's index has them all, a moment later.
        if any(children) and QUERY_SAFE.fullmatch(run.id):
            listed = self._reader.list(f"ParentWorkflowId = '{run.id}'", MAX_PAGE_SIZE)
            children += [child.id async for child, _ in listed if child.started_at >= run.started_at]
        return [child for child in children if child]


async def _task_evidence(values: Values, record: RunRecord, progress: SimulationProgress) -> Evidence:
    accepted = await values.load_record(AcceptedRequest, progress.order)
    results = await load_results(values, progress.results)
    return Evidence(
        format="chainwright-evidence/1",
        run_id=record.id,
        envelope=record.envelope or {},
        timeline=progress.timeline,
        approvals=record.approvals,
        results=results,
        reported=None if progress.reported is None else results[progress.reported].id,
        tolerance=accepted.tolerance,
        computing_seconds=progress.seconds,
        adapter=accepted.adapter,
        data_file=accepted.data_file,
        require=accepted.require,
        study=accepted.study and await _study_evidence(values, accepted.study, progress.study),
    ).with_digest()


async def _study_evidence(values: Values, study: Study, state: StudyState | None) -> StudyEvidence:
    conclusion = Conclusion(summary="No trial has finished.", failed=True)
    if state and state.conclusion:
        conclusion = await values.load_record(Conclusion, state.conclusion)
    trials = await TrialPages(values).load(state.page if state else None)
    return StudyEvidence(question=study, trials=trials, conclusion=conclusion)
