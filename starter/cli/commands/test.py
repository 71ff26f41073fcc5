"""The command that runs chain tests."""

# ruff: noqa: PT028 - `test` is a command

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ....runtime.project import Project
from ....schemas.errors import RefusedError
from .. import terminal
from ..options import AsJson
from ..session import wait

if TYPE_CHECKING:
    from ...testing.runner import CaseResult, SuiteResults


def test(
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="PATH", help="Files or folders.  [default: the project's tests/]")
    ] = None,
    only: Annotated[str, typer.Option(metavar="TEXT", help="Only the tests with this text in their name.")] = "",
    record: Annotated[
        str | None, typer.Option(metavar="ID", help="Write a test from this run, to PATH or into tests/, and run it.")
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, max=86_400, metavar="SECONDS", help="The time for each test.")] = 60,
    as_json: AsJson = False,
) -> None:
    """Run chain tests: the real engine, with scripted models, tools and people.

    It lists the branches that no test takes. The exit code is 1 if a test failed, and 2 if a file is invalid.

    \b
    chainwright test
    chainwright test tests/refund.yaml --only rejected
    chainwright test --record order-17
    """
    from ....runtime.settings import load_settings
    from ...testing.runner import load_suites, run_tests

    settings = load_settings(project := Project.find())
    if record is not None:
        from ...testing.record import record_test

        if paths and len(paths) > 1:
            raise RefusedError("--record writes one file, so give at most one PATH")
        paths = [wait(record_test(project, settings, record, paths[0] if paths else None))]
        terminal.say(f"wrote {paths[0]}. It holds the run's input, replies and results: read it before you commit it")
    files = load_suites(project, settings, paths or [])
    results = wait(
        run_tests(
            project,
            settings,
            files,
            only=only,
            seconds=timeout,
            on_result=(lambda _: None) if as_json else _show_result,
        )
    )
    if as_json:
        terminal.show_json(results.model_dump(mode="json"))
    else:
        _show_coverage(results)
    failed = sum(not each.passed for each in results.tests)
    terminal.say(f"{len(results.tests) - failed} of {terminal.plural(len(results.tests), 'test')} passed")
    if failed:
        raise typer.Exit(terminal.FAILED)


def _show_result(result: "CaseResult") -> None:
    _show(f"{'ok    ' if result.passed else 'FAILED'}  {result.file}: {terminal.one_line(result.name)}")
    for each in result.differences:
        first, _, rest = each.message.partition("\n")
        place = ": ".join(filter(None, (f"{result.file}:{each.line}" if each.line else result.file, each.place)))
        _show(f"  {place}: {first}\n{textwrap.indent(rest, '    ')}")


def _show_coverage(results: "SuiteResults") -> None:
    _show("")
    for each in results.coverage:
        taken = each.branches - len(each.untaken)
        _show(f"{each.chain}: {taken} of {each.branches} branches taken{'; no test takes' if each.untaken else ''}")
        for branch in each.untaken:
            _show(f"  {branch.task} → {branch.goto}" + (f" ({branch.condition})" if branch.condition else ""))


def _show(text: str) -> None:
    # Always escape, because a CI log interprets escape sequences although it is not a terminal.
    terminal.show(terminal.escape_controls(text))
