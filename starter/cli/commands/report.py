"""The command that exports a simulation task's evidence, and checks an export."""

import hashlib
import json
import re
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ....runtime.project import Project
from ....schemas.errors import RefusedError
from .. import terminal
from ..session import open_reader, wait

if TYPE_CHECKING:
    from ...report.recompute import CheckOutcome

_NAME_CHARS = 80
_INDENTED_CHARS = 10_000_000


def report(
    run_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="The id of a simulation, a chain or a sweep.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Where to write. Default: report-ID.html.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the evidence as JSON, or write it to --output.")
    ] = False,
    check: Annotated[
        Path | None, typer.Option("--check", metavar="FILE", help="Recompute an exported page or JSON file.")
    ] = None,
) -> None:
    """Write the evidence of a simulation, a study, a sweep or a chain as one HTML page, or check it.

    --check exits with 0 if the evidence holds, 1 if it does not, and 2 if the file is not evidence.

    \b
    chainwright report cooling-1
    chainwright report cooling-1 --json > evidence.json
    chainwright report --check evidence.json
    """
    if check is not None:
        if run_id is not None or output is not None or as_json:
            raise RefusedError("--check takes only a file; leave out the id, --output and --json")
        _show(wait(_check(check)))
    elif run_id is None:
        raise RefusedError("give a run's id, which `chainwright runs` lists, or --check FILE")
    else:
        _export(run_id, output, as_json)


def _export(run_id: str, output: Path | None, as_json: bool) -> None:
    from ...runs.evidence import load_evidence

    evidence = wait(load_evidence(open_reader(), run_id))
    if as_json:
        # Keep to ASCII, so that a shell's redirection cannot change the encoding.
        # Indentation would double the size of a large study or sweep, perhaps beyond what --check reads.
        text = json.dumps(data := evidence.model_dump(mode="json"))
        text = (json.dumps(data, indent=2) if len(text) < _INDENTED_CHARS else text) + "\n"
        if output is None:
            terminal.show(text)
            return
    else:
        from ...report.page import render

        text = render(evidence)
    name = file_name(run_id, ".json" if as_json else ".html")
    path = Path(name) if output is None else output / name if output.is_dir() else output
    try:
        path.write_text(text, "utf-8", newline="\n")
    except OSError as error:
        raise RefusedError(f"cannot write {path}: {error.strerror}; choose another place with --output") from None
    terminal.show(str(path))


def file_name(run_id: str, suffix: str) -> str:
    """Return a safe file name for a run. If that changes the id, add a digest so that two runs never share a file."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "-", run_id)[:_NAME_CHARS]
    if safe != run_id:
        safe = f"{safe.strip('-')}-{hashlib.sha256(run_id.encode(errors='replace')).hexdigest()[:8]}"
    return f"report-{safe}{suffix}"


async def _check(path: Path) -> "list[CheckOutcome]":
    from ....activities.simulation.registry import AdapterRegistry
    from ...report.check import check_export
    from ...report.exports import read_export

    export = read_export(path)
    async with aclosing(AdapterRegistry(Project.find())) as adapters:
        return await check_export(export, adapters)


def _show(outcomes: "list[CheckOutcome]") -> None:
    for outcome in outcomes:
        terminal.show(f"{outcome.subject}: " + (f"holds: {outcome.remark}" if outcome.holds else "DOES NOT HOLD"))
        for error in outcome.problems:
            terminal.show(f"  {terminal.one_line(error, 500)}")
    if not all(outcome.holds for outcome in outcomes):
        terminal.show("The evidence does not hold.")
        raise typer.Exit(terminal.FAILED)
    terminal.show(
        "The evidence holds. Its objective, names, approvals, times and any chain's outcome cannot be recomputed."
    )
