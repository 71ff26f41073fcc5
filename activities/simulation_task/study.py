"""The life of a study's step: it resumes the search, runs trials for a few seconds, and says what they show.

A step ends early when a person or the proposer is needed. Each trial is claimed and stored by itself, and the search
depends only on the trials before it, so a step that is lost finds its trials finished when it runs again.
"""

import asyncio
import json
import os
import queue
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

from ...runtime.json_data import to_jsonable
from ...runtime.store.trials import TrialPages
from ...schemas.asks import AskDetail, AskRequest
from ...schemas.budget import Usage
from ...schemas.contracts import ChildStart, Failure
from ...schemas.plan import ApprovalRules
from ...schemas.simulation import Result
from ...schemas.simulation_contracts import AcceptedRequest, StageInput, StageResult
from ...schemas.stored import JournalEntry
from ...schemas.study import Candidate, Conclusion, Optimization, Study, Trial
from ...schemas.text import clip
from ...schemas.values import Value
from ..asks.create import new_ask
from ..once import stable_id
from ..services import Services
from ..simulation.names import with_values
from .proposer import Proposer
from .trials import PauseError, TrialRunner

STEP_SECONDS = 2
"""How long a step keeps starting trials. Progress is published between steps."""

# A search that is slow to resume gets longer steps, so that resuming stays a small part of the work.
_WORK_PER_RESUME = 4
_NOTE_CHARS = 800


async def run_study_step(pages: TrialPages, services: Services, stage: StageInput) -> StageResult:
    accepted = await services.values.load_record(AcceptedRequest, stage.run.pin)
    # The methods take a second to import, so only a worker that runs a study does, and not on its event loop.
    await asyncio.to_thread(import_module, "..study.methods", __package__)
    return await _Step(services, accepted, stage).run(pages)


class _Step:
    def __init__(self, services: Services, accepted: AcceptedRequest, stage: StageInput) -> None:
        assert accepted.study is not None
        assert stage.study is not None
        self._services, self._accepted, self._stage = services, accepted, stage
        self._study, self._state, self._journal = accepted.study, stage.study, stage.journal
        self._runner = TrialRunner(services, accepted, stage.run.key, stored_only=stage.stopping)
        self._started = time.monotonic()
        self._deadline: float | None = None
        self._trials: list[Trial] = []
        self._awaiting: Candidate | None = None
        """The trial that may not start until a person agrees."""
        self._child: ChildStart | None = None

    async def run(self, pages: TrialPages) -> StageResult:
        values, study = self._services.values, self._study
        self._trials += await pages.load(self._state.page)
        finished, failure = True, None
        try:
            if isinstance(study, Optimization) and study.proposer:
                await self._follow_proposer(study)
            else:
                await _search(study, tuple(self._trials), self._evaluate)
        except PauseError as pause:
            finished, failure = False, pause.failure
        new, seconds = self._trials[self._state.trials :], round(time.monotonic() - self._started, 4)
        conclusion, answer = await self._conclude()
        await self._record_trials(new, seconds, conclusion.notes if finished else ())
        self._state = self._state.replace(
            page=await pages.append(self._state.page, new),
            trials=len(self._trials),
            conclusion=await values.save_record(conclusion),
            seconds=self._state.seconds + seconds,
        )
        if not (finished or failure or self._stage.stopping):
            pages.keep(self._state.page, self._trials)
        note = conclusion.summary if finished else self._progress(conclusion)
        return StageResult(
            journal=self._journal,
            seconds=seconds,
            result=answer,
            outputs=await values.save(Value("json", conclusion.output)) if conclusion.output else None,
            note=clip(note.removesuffix("."), _NOTE_CHARS),
            passed=not conclusion.failed,
            failure=failure,
            ask=self._awaiting and await self._create_ask(self._awaiting, note),
            study=self._state,
            proposer=self._child,
            finished=finished,
        )

    async def _follow_proposer(self, study: Optimization) -> None:
        """Run the trials of the proposer's last round, and then pause for its next round if the search goes on."""
        proposer = Proposer(self._services, self._accepted, study, self._stage.run)
        if self._state.proposer and self._state.proposer.running:
            self._state, entry, failure = await proposer.read_round(self._state, self._trials)
            await self._append_to_journal(**entry)
            if failure:
                # The study's own cancel has stopped the proposer, so only a side effect is worth reporting.
                raise PauseError(None if self._stage.stopping and failure.kind != "outcome_unknown" else failure)
        await self._evaluate(await proposer.pending(self._state, len(self._trials)))
        if proposer.is_done(self._state, len(self._trials)):
            return
        if not self._stage.stopping:
            self._require_time()
            self._state, self._child = await proposer.start_round(self._state, self._trials)
        raise PauseError

    async def _evaluate(self, candidates: Sequence[Candidate]) -> list[Trial]:
        """Return the candidates' trials, or raise `PauseError` after running as many as this step may."""
        if self._deadline is None:
            now = time.monotonic()
            self._deadline = now + max(STEP_SECONDS, _WORK_PER_RESUME * (now - self._started))
        first = len(self._trials)
        while rest := candidates[len(self._trials) - first :]:
            if self._is_overdue():
                raise PauseError
            self._require_time()
            await self._run_at_once(rest[: self._approved_count(rest[0])])
            if (last := self._trials[-1]).unknown:
                advice = "it is never run again; check what it did, and a retry goes on with the next trial"
                message = f"trial {last.number} acts on the world and gave no result ({last.error}); {advice}"
                raise PauseError(Failure(kind="outcome_unknown", task=f"trial {last.number}", message=message))
        return self._trials[first:]

    def _is_overdue(self) -> bool:
        has_progress = len(self._trials) > self._state.trials
        return has_progress and not self._stage.stopping and time.monotonic() > (self._deadline or 0)

    def _require_time(self) -> None:
        timeout, used = self._accepted.timeout, self._state.seconds + time.monotonic() - self._started
        if timeout is not None and used >= timeout and not self._stage.stopping:
            raise PauseError(Failure(kind="budget", message=f"the task's timeout left the study only {timeout:.3g} s"))

    def _approved_count(self, candidate: Candidate) -> int | None:
        """Return how many trials may run from this one on, or pause if a person has to be asked first."""
        acts, done = self._accepted.has_side_effects, len(self._trials)
        if (every := 1 if acts else self._study.approve_every) is None:
            return None
        if done % every == 0 and (done or acts):
            asked = stable_id(done, json.dumps(candidate.inputs) if acts else None)
            if not (self._state.approved and self._state.asked == asked):
                self._state = self._state.replace(asked=asked, approved=False)
                self._awaiting = None if self._stage.stopping else candidate
                raise PauseError
        return every - done % every

    async def _run_at_once(self, candidates: Sequence[Candidate]) -> None:
        """Run candidates in order and `parallel` at a time. Keep those that finished with none missing before them."""
        pending, finished = iter(candidates), dict[int, Trial]()

        async def work() -> None:
            while not self._is_overdue() and (candidate := next(pending, None)):
                finished[candidate.number] = await self._runner.run(candidate)
                while trial := finished.pop(len(self._trials) + 1, None):
                    self._trials.append(trial)
                self._require_time()

        parallel = 1 if self._stage.stopping else self._study.parallel or os.cpu_count() or 1
        workers = [asyncio.create_task(work()) for _ in candidates[:parallel]]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)

    async def _conclude(self) -> tuple[Conclusion, str | None]:
        """Return what the trials show, and the digest of the `Result` that it rests on."""
        from ..study.methods import conclude

        conclusion = await asyncio.to_thread(conclude, self._study, self._trials)
        output = to_jsonable(conclusion.output)
        answer = self._trials[conclusion.trial - 1].result if conclusion.trial else None
        if answer and "best" in output:
            outputs = (await self._services.values.load_record(Result, answer)).outputs
            output = {**output, "best": {**output["best"], "outputs": outputs}}
        if not self._trials and self._state.rounds:
            conclusion = conclusion.replace(summary="The proposer gave no inputs that could be tried.")
        return conclusion.replace(output=output), answer

    def _progress(self, conclusion: Conclusion) -> str:
        failed = sum(trial.outputs is None for trial in self._trials)
        count = f"{len(self._trials):,} of {self._study.max_evaluations:,} trials"
        count += f", {failed:,} failed" if failed else ""
        return f"{count}. {conclusion.summary}" if self._trials else count

    async def _create_ask(self, candidate: Candidate, progress: str) -> AskRequest:
        accepted, values, arguments = self._accepted, self._services.values, None
        assert accepted.adapter is not None
        if accepted.has_side_effects:
            modes = " and ".join(mode for mode in accepted.adapter.modes if mode != "SIMULATION")
            task = f"trial {candidate.number}"
            question = f"May {accepted.adapter.name} run {task}? It declares {modes} action."
            arguments = await values.save(Value("json", with_values(accepted.request.inputs, candidate.inputs)))
        else:
            more = min(self._study.approve_every or 1, self._study.max_evaluations - len(self._trials))
            task, question = "more trials", f"May the study go on, for up to {more:,} more?"
        text = f"{question}\nObjective: {accepted.request.objective}\nSo far: {progress}"
        rules = ApprovalRules(expires=self._services.settings.task_approval_seconds)
        seed = stable_id(self._stage.run.key, "trials", self._stage.asks)
        ask = await new_ask(
            self._services, seed, "approval", task, rules, AskDetail(question=text, arguments=arguments)
        )
        return ask.replace(takes_value=False)

    async def _record_trials(self, new: Sequence[Trial], seconds: float, notes: Sequence[str]) -> None:
        if not new:
            return
        values, failed = self._services.values, [trial for trial in new if trial.outputs is None]
        usage = Usage(repeated_calls=sum(trial.repeats for trial in new))
        self._state = self._state.replace(usage=self._state.usage + usage)
        counts = f"{len(new) - len(failed):,} verified" + (f", {len(failed):,} failed" if failed else "")
        await self._append_to_journal(
            task=f"trials {new[0].number} to {new[-1].number}" if new[1:] else f"trial {new[0].number}",
            seconds=seconds,
            usage=usage,
            warnings=tuple(clip(note, _NOTE_CHARS) for note in notes),
            eval=await values.save_text(counts),
            printed=await values.save_text(f"trial {failed[0].number}: {failed[0].error}") if failed else None,
        )

    async def _append_to_journal(self, **fields: Any) -> None:
        entry = JournalEntry(parent=self._journal, at=datetime.now(UTC), **fields)
        self._journal, _ = await self._services.journal.append(entry)


async def _search(
    study: Study, trials: Sequence[Trial], evaluate: Callable[[list[Candidate]], Awaitable[list[Trial]]]
) -> None:
    """Run the search, which blocks, in a thread, and the trials that it asks for in this task."""
    loop = asyncio.get_running_loop()
    batches: asyncio.Queue[list[Candidate] | None] = asyncio.Queue()
    replies: queue.SimpleQueue[list[Trial] | None] = queue.SimpleQueue()

    def wait_for_trials(candidates: list[Candidate]) -> list[Trial]:
        loop.call_soon_threadsafe(batches.put_nowait, candidates)
        if (reply := replies.get()) is None:
            raise PauseError
        return reply

    def run_search() -> None:
        from ..study.methods import search

        with suppress(PauseError):
            search(study, trials, wait_for_trials)

    # The thread is not the default executor's, whose few threads the trials themselves need.
    executor = ThreadPoolExecutor(1, "search")
    searching = loop.run_in_executor(executor, run_search)
    searching.add_done_callback(lambda _: batches.put_nowait(None))
    try:
        while (batch := await batches.get()) is not None:
            replies.put(await evaluate(batch))
        await searching
    finally:
        replies.put(None)
        executor.shutdown(wait=False)
