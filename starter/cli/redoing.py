"""The commands that take up a run which has ended."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from . import terminal
from .options import AsJson, MaxCost, MaxModelCalls, MaxTokens, MaxToolCalls, RunId, budget_of
from .session import client, wait

if TYPE_CHECKING:
    from ..client import Client

Detach = Annotated[bool, typer.Option("--detach", help="Print the run's id and do not wait.")]


def retry(
    run_id: RunId,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_model_calls: MaxModelCalls = None,
    max_tool_calls: MaxToolCalls = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Go on from a failure, a reached budget or a cancel.

    The run keeps its id, its chain and all that succeeded. Of a map, only the items that failed run again, and then
    what follows. A budget counts what the run has used so far. To go on with an edited chain, use fork.

    \b
    chainwright retry triage-3f9a1c07be
    chainwright retry research-77 --max-cost 5
    """
    budget = budget_of(max_tokens, max_cost, max_model_calls, max_tool_calls)

    async def start(connected: "Client") -> str:
        await connected.retry(run_id, budget=budget)
        return run_id

    _follow(start, detach, as_json)


def fork(
    run_id: RunId,
    start: Annotated[
        str, typer.Option("--from", metavar="TASK[:VISIT]", help="Where to begin. Visits count from 1; else the last.")
    ],
    chain: Annotated[
        str | None, typer.Option(metavar="NAME", help="The chain to go on with, if not the run's own file.")
    ] = None,
    var: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Replaces one of the run's vars.")] = None,
    new_id: Annotated[str | None, typer.Option("--id", help="The new run's id.")] = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_model_calls: MaxModelCalls = None,
    max_tool_calls: MaxToolCalls = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Start a new run from a task of one that has ended.

    It has the variables and counters of that moment, and the chain as it is on disk now. No earlier call is made
    again. Later side effects are, and approvals are asked afresh.

    \b
    chainwright fork report-3f9a1c07be --from summarise
    chainwright fork agent-77 --from think:3 --var tone=formal
    """
    from .inputs import read_vars

    given, budget = read_vars(var or []), budget_of(max_tokens, max_cost, max_model_calls, max_tool_calls)
    _follow(
        lambda connected: connected.fork(run_id, start, chain=chain, vars=given, id=new_id, budget=budget),
        detach,
        as_json,
    )


def _follow(start: Callable[["Client"], Awaitable[str]], detach: bool, as_json: bool) -> None:
    from .following import conclude, follow

    async def start_and_follow() -> int:
        connected = client()
        run_id = await start(connected)
        if not detach:
            return await conclude(connected, await follow(connected, run_id), as_json)
        terminal.say(f"started; follow it with `{terminal.command('result', run_id)}`")
        terminal.show((await connected.status(run_id)).model_dump_json(indent=2) if as_json else run_id)
        return 0

    raise typer.Exit(wait(start_and_follow()))
