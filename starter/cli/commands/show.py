"""The commands that find runs and show what they did."""

import os
from typing import Annotated

import typer

from ....schemas import limits
from ....schemas.errors import RefusedError
from ....schemas.text import plural
from .. import terminal
from ..options import AsJson, RunId
from ..session import open_reader, wait


def runs(
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Only runs with this label. Repeat it to need several."),
    ] = None,
    chain: Annotated[str | None, typer.Option(metavar="ID", help="Only runs of the chain with this id.")] = None,
    status: Annotated[
        str | None, typer.Option("--status", metavar="STATUS", help="Such as failed, completed or waiting_approval.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Only runs started since then: 90m, 2d, 2026-01-31.")
    ] = None,
    children: Annotated[bool, typer.Option("--children", help="List child workflows too.")] = False,
    limit: Annotated[int, typer.Option(min=1, help="How many to list.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List runs: unfinished ones, then the latest.

    \b
    chainwright runs --label customer=acme
    chainwright runs --chain triage --status failed --since 2d
    """
    from ....schemas.events import describe_wait
    from ...runs.labels import parse_labels
    from ...runs.search import RunFilter, run_filter

    wanted = run_filter(parse_labels(label or []), chain, status, since, children=children)
    found = wait(open_reader().recent(limit, wanted))
    if as_json:
        terminal.show_json([each.model_dump(mode="json") for each in found])
    elif found:
        optional = {"LABELS": any(run.labels for run in found), "WAITING": any(run.waits for run in found)}
        rows = [("ID", "CHAIN", "STATUS", "STARTED", *(name if used else "" for name, used in optional.items()))]
        for run in found:
            labels = " ".join(f"{key}={value}" for key, value in run.labels.items())
            started = terminal.local_time(run.started_at)
            waits = describe_wait(run.waits[0]) + ", …" * (len(run.waits) > 1) if run.waits else ""
            rows.append((run.id, run.chain, run.status, started, labels, waits))
        terminal.show_table(rows)
    else:
        terminal.say("no runs yet" if wanted == RunFilter() else "no run matches")


def show(
    run_id: RunId,
    step: Annotated[int | None, typer.Option(min=1, metavar="N", help="Show this step in full.")] = None,
    first: Annotated[
        int | None, typer.Option("--from", min=1, metavar="N", help="Start at this step, and not with the last ones.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help=f"How many steps to show.  [default: {limits.STEPS_SHOWN}]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a run sent, received and decided.

    Each step has its requests to models, their raw replies, its tool calls and results, and the branch that it took.
    Long values are cut short, except with --step.

    \b
    chainwright show triage-3f9a1c07be
    chainwright show triage-3f9a1c07be --step 2
    """
    from ...runs.show import show_run, show_step
    from ..run_view import describe_run, describe_step

    if step is None:
        view = wait(show_run(open_reader(), run_id, first, limit or limits.STEPS_SHOWN))
        if first and first > view.step_count:
            terminal.say(f"the run has only {plural(view.step_count, 'step')}")
        lines = describe_run(view)
    elif first or limit:
        raise RefusedError("--from and --limit cannot be used with --step")
    else:
        view = wait(show_step(open_reader(), run_id, step))
        lines = describe_step(view)
    if as_json:
        terminal.show(view.model_dump_json(indent=2))
    else:
        # The lines have escaped the run's text, and this drops their own colours unless stdout is a terminal.
        typer.echo("\n".join(lines), color=False if os.environ.get("NO_COLOR") else None)
