"""The `call` and `map` handlers. A `call` is a map of one item.

The step runs again whenever a callee has ended. Each time it puts the endings on record in the ledger, then either
gives the workflow its orders or ends the attempt.
"""

import asyncio
import json
import shlex
from itertools import chain, islice

from ...compiler.templates import TemplateError
from ...runtime.ledgers import Ledger
from ...schemas import limits
from ...schemas.budget import Budget, left_of, limits_of
from ...schemas.contracts import Failure, Orders
from ...schemas.ledger import Item, Terms
from ...schemas.plan import Callee
from ...schemas.values import Value
from . import callees
from .errors import AttemptError, FatalError, MustCallError, StarvedError, StopError
from .refusals import denied
from .scene import Done, Work
from .shares import second_shares, shares

_LISTED_FAILURES = 3


async def call(work: Work, callee: Callee) -> Done:
    attempt, ledgers = work.attempt, work.scene.services.ledgers
    ledger = await ledgers.take(attempt.ledger) if attempt.ledger else Ledger(await _terms(work, callee))
    total = len(await _inputs(work, ledger)) if work.scene.task.handler == "map" else 1
    starved = await _note_endings(work, ledger, callee)
    running, halts = len(ledger.having("running")), _halts(work, ledger, callee)

    starts = ()
    if not (attempt.draining or attempt.stopping or halts or starved):
        due = _due(work, ledger, callee, total)
        starts = await callees.start(work, ledger, callee, due) if due else ()
    goes_on = bool(starts or running or attempt.stopping)
    work.ledger = await ledgers.save(ledger, keep=goes_on)
    if goes_on:
        orders = Orders(starts=starts, cancels=halts, progress=_progress(work, ledger, total))
        unknown = _unknown_outcomes(ledger) if attempt.stopping else None
        raise MustCallError(
            orders, Failure(kind="outcome_unknown", task=attempt.task, message=unknown) if unknown else None
        )
    if starved:
        raise StarvedError(starved)
    return await _result(work, ledger, callee)


async def _result(work: Work, ledger: Ledger, callee: Callee) -> Done:
    task, number = work.scene.task, work.attempt.number
    work.callee = ledger.items[0].run if task.handler == "call" else None
    failed = [] if callee.collects else [item for item in ledger.having("failed").values() if item.attempt == number]
    error, blocked = _described(work, failed), any(item.blocked for item in failed)
    # A further attempt takes those callees up again, and they ask an operator. Nothing else may act on a guess.
    if (unknown := _unknown_outcomes(ledger)) and (blocked or not failed or number >= task.retries):
        others = _described(work, [item for item in failed if not item.unknown])
        raise StopError("\n".join(filter(None, (others, unknown))), "outcome_unknown")
    refused = [item for item in ledger.having("failed").values() if item.blocked]
    if callee.collects and refused and task.on_denied:
        return await denied(work, _described(work, refused))
    if blocked:
        return await denied(work, error)
    if failed:
        raise AttemptError(error)
    if task.handler == "map":
        return await _map_result(work, ledger)
    output = ledger.items[0].output
    assert output is not None, "the callee has neither failed nor been stopped"
    return Done(output, "completed")


def _described(work: Work, failed: list[Item]) -> str:
    numbered = work.scene.task.handler == "map"
    return _first_few(
        [
            f"{f'item {item.index}: ' if numbered else ''}in the run {item.run}, {item.error}"
            for item in sorted(failed, key=lambda item: item.index)
        ]
    )


def _interrupted(ledger: Ledger) -> list[Item]:
    """Return the items that ended in the middle of a side effect."""
    return [item for state in ("failed", "cancelled") for item in ledger.having(state).values() if item.unknown]


def _unknown_outcomes(ledger: Ledger) -> str:
    return _first_few([f"in the run {item.run}, {item.unknown}" for item in _interrupted(ledger)])


def _first_few(lines: list[str]) -> str:
    more = [f"and {len(lines) - _LISTED_FAILURES:,} more items"] if len(lines) > _LISTED_FAILURES else []
    return "\n".join([*lines[:_LISTED_FAILURES], *more])


async def _terms(work: Work, callee: Callee) -> Terms:
    scene = work.scene
    if scene.pinned.pin.depth >= limits.CALL_DEPTH:
        problem = f"calls may nest {limits.CALL_DEPTH} deep, and this would be one more; does the recursion end?"
        raise FatalError(scene.task.id, problem)
    try:
        own = {name: await scene.render_data_text(template) for name, template in callee.vars.items()}
    except TemplateError as error:
        raise FatalError(scene.task.id, f"{scene.task.handler}.vars: {error}") from None
    return Terms(input=work.attempt.input, vars={**scene.pinned.pin.vars, **own})


async def _inputs(work: Work, ledger: Ledger) -> list[object]:
    if ledger.inputs is None:
        value = await work.scene.values.load(ledger.terms.input)
        if not isinstance(value.data, list):
            kind = "an object" if isinstance(value.data, dict) else value.type
            raise AttemptError(f'map takes a list, not {kind}; pick one with "with", as in "{{{{ .input.items }}}}"')
        if len(value.data) > limits.MAP_ITEMS:
            raise AttemptError(f"map takes up to {limits.MAP_ITEMS:,} items, and has {len(value.data):,}; split them")
        ledger.inputs = value.data
    return ledger.inputs


async def _note_endings(work: Work, ledger: Ledger, callee: Callee) -> Failure | None:
    """The failure of a callee that had all the budget, and used it up."""
    running = set(work.attempt.running)
    ended = [item for item in ledger.having("running").values() if item.run not in running]
    we_cancelled = work.attempt.stopping or _halts(work, ledger, callee)
    starved = None
    for item, failure in await asyncio.gather(*(callees.ending(work, item, we_cancelled) for item in ended)):
        work.usage += item.usage - ledger.items[item.index].usage
        ledger.note(item)
        if failure and failure.limit and (item.has_all or (failure.limit not in limits_of(item.share) and not running)):
            starved = failure
    return starved


def _halts(work: Work, ledger: Ledger, callee: Callee) -> bool:
    """Whether an item's failure has decided this attempt."""
    failed = () if callee.collects else ledger.having("failed").values()
    return any(item.failed_in(work.attempt.number) for item in failed)


def _due(work: Work, ledger: Ledger, callee: Callee, total: int) -> list[tuple[int, Budget, bool]]:
    """The items to start now, each with its share, and whether that is all that is left."""
    left, running = left_of(work.attempt.allowance, work.usage), ledger.having("running").values()
    if starved := ledger.having("starved"):
        if not running:
            # Only with all that is left can it tell whether the budget itself is reached.
            return [(min(starved), left, True)]
        if any(item.limit and item.limit not in limits_of(left) for item in starved.values()):
            # It has reached its own default limit, so no share would help.
            return []
        given = second_shares(left, (item.share for item in running), len(starved), ledger.largest)
        return [(index, share, False) for index, share in zip(sorted(starved), given, strict=False)]
    # A map that collects errors has only failures of this attempt, unless an operator retries it.
    failed = ledger.having("failed").values() if work.attempt.number else ()
    hopeful = (item for item in failed if item.prospect != "none" or not callee.collects)
    again = (item.index for item in hopeful if item.attempt < work.attempt.number)
    waiting = chain(again, ledger.having("cancelled"), range(len(ledger.items), total))
    if not callee.collects:
        # These ask an operator, so they go first and alone: another item's failure would cancel their asks.
        if any(item.unknown for item in running):
            return []
        waiting = [item.index for item in _interrupted(ledger)] or waiting
    indexes = list(islice(waiting, callee.concurrency - len(running)))
    given = shares(left, (item.share for item in running), len(indexes), ledger.largest)
    if indexes and not running and len(given) <= 1:
        return [(indexes[0], left, bool(limits_of(left)))]
    return [(index, share, False) for index, share in zip(indexes, given, strict=False)]


def _progress(work: Work, ledger: Ledger, total: int) -> str | None:
    done, failed = len(ledger.having("done")), len(ledger.having("failed"))
    text = f"{done + failed:,} of {total:,} items" + (f", {failed:,} failed" if failed else "")
    running = len(ledger.having("running"))
    if (work.attempt.draining or ledger.having("starved")) and len(ledger.items) < total:
        text += f"; the next start when the {running:,} running {'has' if running == 1 else 'have'} ended"
    return text if work.scene.task.handler == "map" else None


async def _map_result(work: Work, ledger: Ledger) -> Done:
    values, failed = work.scene.values, ledger.having("failed")
    results, size = [], 0
    for index, given in enumerate(await _inputs(work, ledger)):
        item = ledger.items[index]
        output = None if item.output is None else (await values.load(item.output)).as_json()
        results.append(
            {"index": index, "input": given, "ok": item.error is None, "output": output, "error": item.error}
        )
        if (size := size + len(json.dumps(results[-1], ensure_ascii=False).encode())) > limits.VALUE_BYTES:
            most = limits.VALUE_BYTES // limits.MIB
            raise AttemptError(f"the results are above {most} MiB by item {index}; have the callee return less")
    work.failed_items = len(failed)
    _point_to_failures(work, ledger)
    return Done(await values.save(Value("json", results)), "partial" if failed else "ok")


def _point_to_failures(work: Work, ledger: Ledger) -> None:
    """In warnings, because the ids are random: in the output they would change later prompts after a Reset."""
    failed = sorted(ledger.having("failed"))
    for index in failed[:_LISTED_FAILURES]:
        status = f"chainwright status {shlex.quote(ledger.items[index].run)}"
        among = f" ({len(failed):,} did in all)" if len(failed) > 1 and index == failed[0] else ""
        why = f" ({ledger.items[index].error})" if ledger.items[index].blocked else ""
        work.warn(f'item {index} of "{work.attempt.task}" failed{among}; see `{status}`{why}')
