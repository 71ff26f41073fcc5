"""Stores the result of each local activity, so that it returns the same result when Temporal runs it again.

Temporal records local activities only when their workflow task ends. If that task is lost, they all run again, although
a quick tool call among them may have made its side effect. With their results stored, the run repeats its earlier path
exactly, even where a template is random, and so finds each call finished.
"""

from collections.abc import Awaitable, Callable

from temporalio import activity

from ..runtime.store import Store
from ..schemas.contracts import PROCESS_LOST, StartInput, StepInput
from .once import Result, claimed, stable_id
from .wrapper import application_error


def checkpoint_name(given: StartInput | StepInput) -> str:
    """Return a name that is the same whenever this execution of the workflow schedules this input."""
    return f"step-{stable_id(activity.info().workflow_run_id, given.replace(stored_only=False).encode().decode())}"


async def checkpointed(
    store: Store,
    given: StartInput | StepInput,
    kind: type[Result],
    work: Callable[[], Awaitable[Result]],
    *,
    calls_tool: bool = False,
) -> Result | None:
    """Return the stored result for this input, or else do the work and store its result.

    With `given.stored_only` no work is done, and `None` means that nothing is stored.
    """
    key = given.key if isinstance(given, StartInput) else given.run.key
    async with claimed(store, key, checkpoint_name(given), kind) as step:
        if step.result or given.stored_only:
            return step.result
        if calls_tool and activity.info().is_local:
            # Temporal retries a workflow task forever, so a tool that kills its worker must become an ordinary
            # activity, whose losses the workflow counts.
            if step.earlier_starts:
                raise application_error(PROCESS_LOST, "the call was interrupted with its workflow task")
            await step.start(repeatable=True)
        result = await work()

        async def built() -> Result:
            return result

        return await step.finish(built)
