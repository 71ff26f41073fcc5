"""The commands for recurring runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ....runtime.project import Project
from .. import terminal
from ..options import (
    AsJson,
    InputType,
    Labels,
    MaxCost,
    MaxModelCalls,
    MaxTokens,
    MaxToolCalls,
    Strict,
    budget_of,
    input_schema,
    parse_by_schema,
    read_input,
    read_vars,
)
from ..session import wait

if TYPE_CHECKING:
    from ...schedules import ScheduleListing, Schedules

ScheduleId = Annotated[str, typer.Argument(metavar="ID", help="The schedule's id.")]

schedule = typer.Typer(name="schedule", help="Run a workflow on a schedule.", no_args_is_help=True)


@schedule.command()
def add(
    chain: Annotated[str, typer.Argument(metavar="NAME", help="A name in workflows/.")],
    text: Annotated[str | None, typer.Argument(metavar="INPUT", help="The input of every run.")] = None,
    cron: Annotated[
        str | None, typer.Option(metavar="EXPRESSION", help="Minute, hour, day of month, month and day of week.")
    ] = None,
    every: Annotated[str | None, typer.Option(metavar="DURATION", help="An interval, such as 15m or 24h.")] = None,
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="For --cron, such as Europe/Berlin.")] = "UTC",
    overlap: Annotated[bool, typer.Option("--overlap", help="Start a run even if the last has not ended.")] = False,
    schedule_id: Annotated[str | None, typer.Option("--id", help="The schedule's id.  [default: NAME]")] = None,
    input_file: Annotated[Path | None, typer.Option(help="Read the input from this file, now.")] = None,
    input_type: Annotated[InputType | None, typer.Option(help="How to read the input, as for `run`.")] = None,
    var: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A value for {{var:NAME}}.")] = None,
    label: Labels = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_model_calls: MaxModelCalls = None,
    max_tool_calls: MaxToolCalls = None,
    strict: Strict = False,
) -> None:
    """Add a schedule, and print its id. A budget is for each run.

    \b
    chainwright schedule add report --cron "30 9 * * MON-FRI" --timezone Europe/Berlin --max-cost 0.50
    chainwright schedule add check-links docs --every 6h --id links
    """
    from ....runtime.project import Project
    from ...definitions import compile_source
    from ...runs.labels import parse_labels
    from ...schedules import Timing, request_for

    # Only `--input-file -` reads standard input, which in a script may be a pipe that never closes.
    value = read_input("" if text is None and input_file is None else text, input_file, input_type or InputType.STRING)
    if input_type is None and (project := Project.find()).definition(chain):
        schema = input_schema(compile_source(project, chain, strict=False).require())
        value = parse_by_schema(value, schema) if schema else value
    budget = budget_of(max_tokens, max_cost, max_model_calls, max_tool_calls)
    request = request_for(chain, value, input_type.value if input_type else None, read_vars(var or []), budget)
    timing = Timing(cron=cron, every=every, timezone=timezone, overlap=overlap)
    added = wait(
        _schedules().add(request, timing, schedule_id=schedule_id, strict=strict, labels=parse_labels(label or []))
    )
    terminal.say(f"the first run is at {_next(added)}")
    terminal.show(added.id)


@schedule.command("list")
def list_schedules(as_json: AsJson = False) -> None:
    """List the project's schedules."""
    found = wait(_schedules().list())
    if as_json:
        terminal.show_json([each.model_dump(mode="json") for each in found])
    elif found:
        rows = [(s.id, s.chain, _when(s), _next(s), *_counts(s), s.last_run or "") for s in found]
        terminal.show_table([("ID", "WORKFLOW", "WHEN", "NEXT", "RUNS", "SKIPPED", "LAST RUN"), *rows])
    else:
        terminal.say("There are no schedules.")


@schedule.command()
def pause(schedule_id: ScheduleId) -> None:
    """Start no further run until the schedule is resumed."""
    wait(_schedules().pause(schedule_id))
    terminal.say(f"paused; to resume: {terminal.command('schedule resume', schedule_id)}")


@schedule.command()
def resume(schedule_id: ScheduleId) -> None:
    """Resume a schedule. Runs that were due during the pause are not made up for."""
    wait(_schedules().resume(schedule_id))
    terminal.say("resumed")


@schedule.command()
def remove(schedule_id: ScheduleId) -> None:
    """Remove a schedule. Its runs stay, and unfinished ones continue."""
    wait(_schedules().remove(schedule_id))
    terminal.say("removed")


def _schedules() -> "Schedules":
    from ....runtime.settings import load_settings
    from ...schedules import Schedules

    project = Project.find()
    return Schedules(project, load_settings(project))


def _when(listing: "ScheduleListing") -> str:
    return f"every {listing.every}" if listing.every else f"{listing.cron} ({listing.timezone})"


def _counts(listing: "ScheduleListing") -> list[str]:
    return ["" if count is None else str(count) for count in (listing.runs, listing.skipped)]


def _next(listing: "ScheduleListing") -> str:
    from zoneinfo import ZoneInfo

    if listing.next_at is None:
        return "paused" if listing.paused else "on hold" if listing.runs is None else "never"
    moment = listing.next_at if listing.timezone == "UTC" else listing.next_at.astimezone(ZoneInfo(listing.timezone))
    return f"{moment:%Y-%m-%d %H:%M:%S %Z}"
