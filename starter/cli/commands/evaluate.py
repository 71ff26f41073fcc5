"""The `eval` command. Every command loads this module, so its heavier imports are inside the function."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from ....schemas import limits
from ....schemas.errors import ChainwrightError, RefusedError
from .. import terminal
from ..options import (
    AsJson,
    ChainName,
    InputType,
    MaxCost,
    MaxModelCalls,
    MaxTokens,
    MaxToolCalls,
    budget_of,
    read_vars,
)
from ..session import open_project, wait


def evaluate(
    chain: ChainName,
    file: Annotated[Path, typer.Argument(metavar="CASES", help="JSON Lines or CSV, with `input` and `expect`.")],
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="PROVIDER/MODEL", help="Use this model in every task. Repeat it to compare models."),
    ] = None,
    against: Annotated[str | None, typer.Option(metavar="OTHER", help="A workflow to compare with.")] = None,
    judge: Annotated[str | None, typer.Option(metavar="WORKFLOW", help="A workflow that scores each output.")] = None,
    min_pass: Annotated[
        float, typer.Option(metavar="RATE", help="Exit with 1 if NAME's pass rate is lower, on any model.")
    ] = 0.9,
    allow_tool: Annotated[
        list[str] | None,
        typer.Option(metavar="TOOL", help="Really call this tool, although it is not read-only. * matches any text."),
    ] = None,
    input_type: Annotated[InputType | None, typer.Option(help="How to read an input, as for `run --batch`.")] = None,
    var: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A value for {{var:NAME}}.")] = None,
    given_id: Annotated[
        str | None, typer.Option("--id", help="The same id again resumes, and runs only what is new or has changed.")
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=limits.BATCH_CONCURRENCY, metavar="N", help="Cases at once.")
    ] = 16,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    max_model_calls: MaxModelCalls = None,
    max_tool_calls: MaxToolCalls = None,
    as_json: AsJson = False,
) -> None:
    """Run a workflow on a file of cases with real models, and print its pass rate.

    A case stops where it would call a tool that is not read-only, ask a person or wait for an event. One budget covers
    all workflows and models, and the judge. The exit code is 1 below --min-pass, and 2 if the command was refused.

    \b
    chainwright eval triage cases.jsonl --max-cost 1
    chainwright eval triage cases.csv --model ollama/qwen3:8b --model anthropic/claude-haiku-4-5
    chainwright eval reply cases.jsonl --against reply-old --judge grade --json
    """
    import asyncio
    from dataclasses import replace

    from ....runtime.settings import load_settings
    from ....schemas.budget import flag_of, with_overrides
    from ....schemas.stored import EvaluationRules
    from ...batch.runs import LineConfig
    from ...evaluation.cases import read_cases
    from ...evaluation.runner import Evaluation
    from ...evaluation.variants import Variant
    from ...runs.checks import new_id
    from ..evaluation_view import show_evaluation
    from .batch import BatchProgress, chain_converter, open_input

    if not 0 <= min_pass <= 1:
        raise RefusedError("--min-pass is a rate from 0 to 1, such as 0.9")
    if against == chain:
        raise RefusedError(f"--against names {chain} itself; give another workflow, or the file of an earlier version")
    starter, variables = open_project()[1], read_vars(var or [])
    settings, rules = load_settings(starter.project), EvaluationRules(allowed_tools=tuple(sorted(allow_tool or ())))
    budget = with_overrides(settings.budget, budget_of(max_tokens, max_cost, max_model_calls, max_tool_calls))

    async def prepare(name: str, kind: InputType | None) -> Variant:
        compiled = replace(await starter.compile(name), evaluation=rules)
        return Variant(name, LineConfig(compiled, kind.value if kind else None, variables, model=settings.model))

    async def run() -> dict[str, Any]:
        variants = [await prepare(name, input_type) for name in (chain, against) if name is not None]
        if model:
            variants = [each.on_model(name) for each in variants for name in dict.fromkeys(model)]
        grader = None if judge is None else await prepare(judge, None)
        # A whole row as the input would show the model what is expected.
        converter = replace(chain_converter(input_type, variants[0].plan.input_schema), rows_as_objects=None)
        lines, _ = open_input(file, converter)
        cases = read_cases(lines, str(file), has_judge=grader is not None)
        batch_id = new_id("eval") if given_id is None else given_id
        progress = BatchProgress(len(cases), quiet=False, all_warnings=False)
        resume = f"run the same command {'again' if given_id else f'with --id {shlex.quote(batch_id)}'}"
        with Evaluation(
            starter.project,
            batch_id,
            variants,
            grader,
            budget=budget,
            concurrency=concurrency,
            resume=given_id is not None,
            on_poll=progress.show_waits,
        ) as evaluation:
            terminal.say("\n".join((f"evaluation {batch_id}", *lines.notes)))
            try:
                async with progress.show_totals(evaluation.progress):
                    results = await evaluation.run(cases, str(file))
            except (asyncio.CancelledError, ChainwrightError):
                if evaluation.has_started:
                    terminal.say(f"\nstopped; to continue, {resume}")
                raise
        if limit := evaluation.budget.reached:
            terminal.say(f"the budget ran out; to continue, raise {flag_of(limit)} and {resume}")
        below = [each for each in results["variants"] if each["workflow"] == chain and each["pass_rate"] < min_pass]
        return {"id": batch_id, "min_pass": min_pass, "below_min_pass": [each["name"] for each in below], **results}

    report = wait(run())
    (terminal.show_json if as_json else show_evaluation)(report)
    if below := report["below_min_pass"]:
        terminal.say(f"the pass rate of {', '.join(below)} is below {min_pass:g} (--min-pass)")
        raise typer.Exit(terminal.FAILED)
