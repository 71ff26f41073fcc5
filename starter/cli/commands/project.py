"""The commands for writing, checking and testing a project's files."""

import os
import re
import textwrap
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ....runtime.project import Project, definitions_in
from ....schemas.errors import RefusedError
from ....schemas.text import plural
from ... import project_files
from .. import terminal
from ..options import AsJson, Strict
from ..session import open_reader, wait

if TYPE_CHECKING:
    from ....compiler.findings import Compiled
    from ....compiler.simulation import CompiledSimulation
    from ....schemas.errors import Finding
    from ...testing.runner import CaseResult, SuiteResults

# The second form is what contenox calls its policy files.
_POLICY_NAME = re.compile(r"policy\.json|hitl-policy-.*\.json")


def init(folder: Annotated[Path, typer.Argument(help="Where to make it.")] = Path()) -> None:
    """Make a project: settings, example chains and kerf workflows, and a tools file."""
    for file, created in project_files.init_project(folder):
        terminal.say(f"{'created' if created else 'kept':<9}{file}")
    terminal.say("\nTry it, with no model or key:  chainwright run hello 'Some text to count.'")


add = typer.Typer(name="add", help="Add a workflow, a tool or an MCP server to the project.", no_args_is_help=True)
NewName = Annotated[str, typer.Argument(metavar="NAME", help="What to call it.")]


@add.command("workflow")
def add_workflow(name: NewName) -> None:
    """Write an empty kerf workflow, or a chain if NAME ends in .yaml."""
    terminal.show(f"Created workflows/{project_files.add_workflow(Project.find(), name).name}")


@add.command("tool")
def add_tool(name: NewName) -> None:
    """Write a tools file with one tool, for chains and kerf workflows."""
    terminal.show(f"Created tools/{project_files.add_tool(Project.find(), name).name}")


@add.command("mcp")
def add_mcp(name: NewName) -> None:
    """Add a server to mcp.json, for you to fill in."""
    project_files.add_mcp_server(Project.find(), name)
    terminal.show(f"Added MCP config for '{name}' to mcp.json")


def list_project(as_json: AsJson = False) -> None:
    """List the project's workflows, of every format, and its tools files."""
    from ....activities.tools.reload import SourceFolder

    project = Project.find()
    found = {"workflows": project.names(), "tools": SourceFolder(project.tools).names()}
    if as_json:
        terminal.show_json(found)
        return
    sections = []
    for folder, names in found.items():
        none = "(none)" if (project.root / folder).is_dir() else f"(no {folder}/ directory)"
        sections.append(
            "\n  ".join((f"{folder.title()}:", *(terminal.one_line(name, 300) for name in names or [none])))
        )
    terminal.show("\n\n".join(sections))


def validate(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH", help="Files, folders or chain names.  [default: the project's workflows/]"),
    ] = None,
    strict: Strict = False,
    as_json: AsJson = False,
) -> None:
    """Check chains, kerf workflows, simulation tasks and the project's policy, without running anything.

    The exit code is 2 if any has an error, as when `run` refuses it.

    \b
    chainwright validate
    chainwright validate --strict workflows/triage.yaml
    """
    from ....activities.handlers import HANDLERS
    from ....compiler.compile import compile_definition
    from ....compiler.policy.compile import compile_policy

    project = Project.find()
    files = _files_to_validate(project, paths or [])
    policies = [file for file in files if _POLICY_NAME.fullmatch(file.name)]
    files = [file for file in files if file not in policies]
    own_policy = Path(os.path.relpath(project.policy_file))
    if os.path.lexists(own_policy) and not any(file.resolve() == own_policy.resolve() for file in policies):
        policies.append(own_policy)
    compiled_policies = {file.resolve(): compile_policy(file, strict=strict) for file in policies}
    checked = [
        _with_adapter_findings(project, file, compile_definition(file, HANDLERS, strict=strict, project=project))
        for file in files
    ]
    findings = [
        finding for found in (*(each.findings for each in compiled_policies.values()), *checked) for finding in found
    ]
    findings += [] if paths else _mcp_findings(project, strict)
    if as_json:
        terminal.show_json([finding.model_dump(mode="json") for finding in findings])
    elif findings:
        terminal.show(terminal.escape_controls("\n".join(map(str, findings))))
    errors = sum(finding.severity == "error" for finding in findings)
    valid = sum(all(finding.severity != "error" for finding in found) for found in checked)
    terminal.say(
        f"{valid} of {plural(len(files), 'chain')} valid{', policy checked' if compiled_policies else ''}: "
        f"{plural(errors, 'error')}, {plural(len(findings) - errors, 'warning')}"
    )
    if errors:
        raise typer.Exit(terminal.REFUSED)


def _with_adapter_findings(
    project: Project, file: Path, compiled: "Compiled | CompiledSimulation"
) -> "tuple[Finding, ...]":
    """Return a definition's findings. For a simulation task, add what its adapter finds in its inputs."""
    from ....compiler.simulation import CompiledSimulation

    if not isinstance(compiled, CompiledSimulation) or compiled.request is None:
        return compiled.findings
    import asyncio

    from ....schemas.errors import Finding, InvalidChainError
    from ....schemas.stored import Caller
    from ...runs.checks import accept_simulation

    request = compiled.request
    # The submitter is not known yet, so assume the one that the task names.
    caller = Caller(principal=request.authorized_principal or "", scope=request.network_scope or "")
    if "fit" in request.constraints and request.constraints.get("match") is not None:
        # The measurements come with each run, so one reading stands in for them.
        request = request.replace(constraints={"measurements": [[0, 0]], **request.constraints})
    try:
        accepted = asyncio.run(accept_simulation(project, request, caller, file))
    except InvalidChainError as error:
        return (*compiled.findings, *error.findings)
    except RefusedError as error:
        return (*compiled.findings, Finding(severity="error", kind="bad_inputs", message=str(error), file=str(file)))
    notes = [("no_effect", each) for each in accepted.warnings]
    notes += [] if accepted.adapter else [("no_adapter", f"no adapter here has the domain {request.domain}")]
    return (
        *compiled.findings,
        *(Finding(severity="warning", kind=kind, message=text, file=str(file)) for kind, text in notes),
    )


def _mcp_findings(project: Project, strict: bool) -> "list[Finding]":
    """Return the findings in `mcp.json`. They are warnings unless `strict`, since a run works without a server."""
    from ....activities.tools.mcp.config import MCP_FILE, read_mcp_config

    changes = {"severity": "error" if strict else "warning", "file": os.path.relpath(project.root / MCP_FILE)}
    return [finding.replace(**changes) for finding in read_mcp_config(project.root).findings]


def _files_to_validate(project: Project, paths: list[str]) -> list[Path]:
    from ...definitions import find_definition

    files: list[Path] = []
    for name in paths or [os.path.relpath(project.workflows)]:
        if paths and not os.path.isdir(name):  # noqa: PTH112 - it does not raise on an impossible name
            files.append(find_definition(project, name))
        elif found := definitions_in(Path(name)):
            files += found
        else:
            raise RefusedError(f"there is no .json or .yaml file in {name}; name a file, or run `chainwright init`")
    return list(dict.fromkeys(files))


class SchemaFormat(StrEnum):
    CHAIN = "chain"
    KERF = "kerf"
    POLICY = "policy"
    TASK = "task"
    TEST = "test"


def schema(of: Annotated[SchemaFormat, typer.Argument(help="Which format.")] = SchemaFormat.CHAIN) -> None:
    """Print a format's JSON Schema, for editors.

    \b
    chainwright schema > task-chain.schema.json
    """
    from ....activities.handlers import HANDLERS
    from ....compiler.compile import chain_schema
    from ....schemas.formats import chain_test, kerf, policy, simulation_task

    schemas = {
        SchemaFormat.CHAIN: lambda: chain_schema(HANDLERS),
        SchemaFormat.KERF: kerf.json_schema,
        SchemaFormat.POLICY: policy.json_schema,
        SchemaFormat.TASK: simulation_task.json_schema,
        SchemaFormat.TEST: chain_test.json_schema,
    }
    terminal.show_json(schemas[of]())


def graph(
    chain: Annotated[
        str | None, typer.Argument(metavar="NAME", help="A name in workflows/, or a JSON or YAML file.")
    ] = None,
    run_id: Annotated[
        str | None, typer.Option("--run", metavar="ID", help="Draw this run's chain, and mark the path that it took.")
    ] = None,
) -> None:
    """Draw a chain as a Mermaid flowchart.

    A run is drawn with its chain as it was at the start. Its path is green, the task at which it failed is red, and
    its current task is amber.

    \b
    chainwright graph triage
    chainwright graph --run order-17
    """
    from ....activities.handlers import HANDLERS
    from ....compiler.chain.mermaid import mermaid
    from ....schemas.plan import Plan
    from ...definitions import compile_source

    if run_id is not None and chain is None:
        from ...runs.path import path_taken

        plan, path = wait(path_taken(open_reader(), run_id))
        terminal.show(mermaid(plan, HANDLERS, path))
    elif chain is None or run_id is not None:
        raise RefusedError("give either a chain's name, or --run with a run's id")
    elif isinstance(plan := compile_source(Project.find(), chain, strict=False).require(), Plan):
        terminal.show(mermaid(plan, HANDLERS))
    else:
        raise RefusedError(f"{chain} is a simulation task, which has no graph")


def run_chain_tests(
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
            on_result=(lambda _: None) if as_json else _show_test_result,
        )
    )
    if as_json:
        terminal.show_json(results.model_dump(mode="json"))
    else:
        _show_coverage(results)
    failed = sum(not each.passed for each in results.tests)
    terminal.say(f"{len(results.tests) - failed} of {plural(len(results.tests), 'test')} passed")
    if failed:
        raise typer.Exit(terminal.FAILED)


def _show_test_result(result: "CaseResult") -> None:
    _show_escaped(f"{'ok    ' if result.passed else 'FAILED'}  {result.file}: {terminal.one_line(result.name)}")
    for each in result.differences:
        first, _, rest = each.message.partition("\n")
        place = ": ".join(filter(None, (f"{result.file}:{each.line}" if each.line else result.file, each.place)))
        _show_escaped(f"  {place}: {first}\n{textwrap.indent(rest, '    ')}")


def _show_coverage(results: "SuiteResults") -> None:
    _show_escaped("")
    for each in results.coverage:
        taken = each.branches - len(each.untaken)
        _show_escaped(
            f"{each.chain}: {taken} of {each.branches} branches taken{'; no test takes' if each.untaken else ''}"
        )
        for branch in each.untaken:
            _show_escaped(f"  {branch.task} → {branch.goto}" + (f" ({branch.condition})" if branch.condition else ""))


def _show_escaped(text: str) -> None:
    # Always escape, because a CI log interprets escape sequences although it is not a terminal.
    terminal.show(terminal.escape_controls(text))
