"""Stores the result of each step, so that it returns the same result when Temporal runs it again.

Temporal records local activities only when their workflow task ends. If that task is lost, they all run again, although
a quick tool call among them may have made its side effect. With their results stored, the run repeats its earlier path
exactly, even where a template is random, and so finds each call finished.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from temporalio import activity

from ..runtime.store import Store, digest_of
from ..schemas.contracts import PROCESS_LOST, StepInput
from ..schemas.run_state import StartInput
from .once import Result
from .wrapper import application_error

_CANCELLED = b""
"""Stored in place of a result, so that a worker whose task Temporal has given up does not start the step later."""
_CLAIM_WAIT_SECONDS = 1


def checkpoint_name(given: StartInput | StepInput, execution: str | None = None) -> str:
    """Return a name that is the same whenever this execution of the workflow, or the given one, has this input."""
    content = given.model_dump_json(exclude={"stored_only", "continued_from"}, exclude_defaults=True)
    return f"step-{digest_of(f'{execution or activity.info().workflow_run_id} {content}'.encode())[:32]}"


async def checkpointed(
    store: Store,
    given: StartInput | StepInput,
    name: str,
    kind: type[Result],
    work: Callable[[], Awaitable[Result]],
    *,
    calls_tool: bool = False,
) -> Result | None:
    """Return the result that is stored under the input's `checkpoint_name`, or else do the work and store its result.

    `None` means that the run was cancelled before the work was done.
    """
    key = given.key if isinstance(given, StartInput) else given.run.key
    # A workflow task that is tried again has a longer history, so it may continue as new before steps that have run.
    earlier = isinstance(given, StepInput) and given.continued_from
    if earlier and (stored := await store.result(key, checkpoint_name(given, earlier))):
        return kind.model_validate_json(stored)
    if given.stored_only:
        return _decoded(kind, await _cancel_unless_stored(store, key, name))
    if isinstance(given, StepInput) and given.settling:
        # The step that was cancelled may still be making its side effect. Once its claim is free, it has ended.
        async with store.claim(key, checkpoint_name(given.replace(settling=False))) as claim:
            if finished := _decoded(kind, await claim.finish(_CANCELLED)):
                return finished

    async with store.claim(key, name) as claim:
        if (stored := await claim.result()) is not None:
            return _decoded(kind, stored)
        if calls_tool and activity.info().is_local:
            # Temporal retries a workflow task forever, so a tool that kills its worker must become an ordinary
            # activity, whose losses the workflow counts.
            if claim.starts:
                raise application_error(PROCESS_LOST, "the call was interrupted with its workflow task")
            await claim.start(repeatable=True)
        result = await work()
        # On a bucket, an owner that was presumed dead may have stored its result first, and that one counts.
        stored = await claim.finish(encoded := result.encode())
        return result if stored == encoded else _decoded(kind, stored)


def _decoded(kind: type[Result], stored: bytes | None) -> Result | None:
    return None if stored is None or stored == _CANCELLED else kind.model_validate_json(stored)


async def _cancel_unless_stored(store: Store, key: str, name: str) -> bytes | None:
    # The step may be running on another worker, and a cancelled run does not wait for that.
    with suppress(TimeoutError):
        async with asyncio.timeout(_CLAIM_WAIT_SECONDS), store.claim(key, name) as claim:
            return await claim.finish(_CANCELLED)
    return await store.result(key, name)
