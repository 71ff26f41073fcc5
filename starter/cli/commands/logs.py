"""The commands that list and count a project's ended runs, in kerf's output formats."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ....schemas.errors import RunNotFoundError
from ....schemas.text import plural
from .. import terminal
from ..options import AsJson
from ..session import wait

if TYPE_CHECKING:
    from ...runs.logs import RunLog

Workflow = Annotated[str | None, typer.Option("--workflow", metavar="NAME", help="Only this workflow's runs.")]


def logs(
    last: Annotated[int, typer.Option(min=0, metavar="N", help="How many to show.")] = 10,
    workflow: Workflow = None,
    as_json: AsJson = False,
) -> None:
    """Show the latest runs that have ended, with the start of their input and their result.

    Of a result above 16 KB, only --json gives more than the start. The files that kerf left in logs/ count too.

    \b
    chainwright logs --last 3 --workflow classify
    """
    runs = wait(_run_log(full_results=as_json).latest(last, workflow or None))
    if as_json:
        terminal.show_json([run.log for run in runs])
        return
    for run in runs:
        terminal.show(f"\n--- {terminal.one_line(run.id, 300)} ---")
        terminal.show_json(run.log)
    if not runs:
        terminal.show("No matching logs found.")


def stats(workflow: Workflow = None, as_json: AsJson = False) -> None:
    """Count runs, fallbacks and errors, and add up tokens and cost.

    The files that kerf left in logs/ count too.
    """
    counts = wait(_run_log().stats(workflow or None))
    if as_json:
        terminal.show_json(counts)
        return
    terminal.show(f"Total runs: {counts['total_runs']}")
    if not counts["total_runs"]:
        return
    terminal.show("\nWorkflows:")
    for name, count in counts["workflows"].items():
        terminal.show(f"  {terminal.one_line(name, 200)}: {count}")
    terminal.show(
        f"\nLLM runs: {counts['llm_runs']}\n"
        f"Tool-only runs: {counts['tool_only_runs']}\n"
        f"Fallback triggered: {counts['fallback_triggered']} ({counts['fallback_rate']:.1%})\n"
        f"Errors: {counts['error_count']}\n"
        f"Success rate: {counts['success_rate']:.1%}"
    )
    if "usage" in counts:
        _show_usage(counts["usage"])


def _show_usage(usage: dict[str, Any]) -> None:
    headers = ("CALLS", "TOKENS IN", "TOKENS OUT", "COST")
    rows: list[tuple[str, ...]] = [("WORKFLOW", "STEP", "RUNS", *headers)]
    for name, spent in usage["workflows"].items():
        rows.append((name, "", f"{spent['runs']:,}", *_usage_cells(spent)))
        rows += [("", step, "", *_usage_cells(each)) for step, each in spent["steps"].items()]
    terminal.show("\nSpent on models:")
    terminal.show_table([*rows, ("(all)", "", f"{usage['runs']:,}", *_usage_cells(usage))])
    terminal.show("\nCostliest runs:")
    terminal.show_table([("ID", *headers), *((run["id"], *_usage_cells(run)) for run in usage["costliest_runs"])])
    if unpriced := usage["unpriced_calls"]:
        terminal.show(f"\nCosts leave out {plural(unpriced, 'call')} with no known price; see [prices].")


def _usage_cells(spent: dict[str, Any]) -> tuple[str, ...]:
    cost = "unknown" if spent["unpriced_calls"] and not spent["cost"] else f"${spent['cost']:,.4f}"
    return (*(f"{spent[key]:,}" for key in ("model_calls", "input_tokens", "output_tokens")), cost)


def flagged(
    ids: Annotated[list[str] | None, typer.Argument(metavar="ID", help="Only these.  [default: all]")] = None,
    workflow: Workflow = None,
    rerun: Annotated[bool, typer.Option("--rerun", help="Run their inputs again.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the results that a kerf workflow flagged for review, or run them again.

    A rerun uses the workflow as it is now, and takes the flagged result's place in this list. Each prints one line of
    JSON. The exit code is 1 if any ends with an error again.

    \b
    chainwright flagged
    chainwright flagged --workflow classify --rerun
    """
    errors = 0

    def show_rerun(line: dict[str, Any]) -> None:
        nonlocal errors
        errors += isinstance(line["result"], dict) and "error" in line["result"]
        terminal.show(json.dumps(line, ensure_ascii=False))

    async def list_or_rerun() -> None:
        run_log = _run_log(full_results=as_json)
        found = [each for each in await run_log.flagged(workflow or None) if not ids or each.run.id in ids]
        runs = [each.run for each in found]
        if missing := sorted({*(ids or ())} - {run.id for run in runs}):
            raise RunNotFoundError(f'there is no flagged result "{missing[0]}"; `chainwright flagged` lists them')
        if rerun:
            await run_log.rerun(found, show_rerun)
            terminal.say(f"{plural(len(found), 'input')} run again, {errors:,} with an error")
        elif as_json:
            terminal.show_json([{**run.log, "id": run.id} for run in runs])
        elif runs:
            rows = [
                (run.id, run.workflow, terminal.one_line(str(run.log.get("input_preview")), 40), str(error))
                for run in runs
                for error in [run.log["result"]["error"]]
            ]
            terminal.show_table([("ID", "WORKFLOW", "INPUT", "ERROR"), *rows])
        else:
            terminal.say("nothing is flagged")

    wait(list_or_rerun())
    if errors:
        raise typer.Exit(terminal.FAILED)


def _run_log(*, full_results: bool = False) -> "RunLog":
    from ....runtime.project import Project
    from ...runs.logs import RunLog

    return RunLog(Project.find(), full_results=full_results)
