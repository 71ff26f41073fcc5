"""A budget for a whole batch."""

import asyncio
import contextlib
import random
import threading
from subprocess import PIPE

import pytest

from chainwright.schemas.budget import Budget, Usage
from chainwright.schemas.contracts import Failure
from chainwright.schemas.summary import RunSummary
from chainwright.starter.batch.runner import BatchBudget, BudgetSpentError
from support.batches import asked, jsonl, results, shout
from support.builders import chain, chat
from support.command import Command

TWICE = chain(chat("one", goto="two"), chat("two", input_var="input"))
STOPPED = Failure(kind="budget", limit="model_calls", message="stopped")


@pytest.mark.parametrize("seed", range(40))
async def test_lines_of_any_size_use_the_budget_up_and_no_more(seed):
    rng = random.Random(seed)
    needs = [rng.choice([0, 1, 1, 2, 3, 40]) for _ in range(30)]
    limit, concurrency = rng.randint(1, 2 * sum(needs)), rng.choice([1, 3, 16])
    budget, slots, calls = BatchBudget(Budget(model_calls=limit), concurrency), asyncio.Semaphore(concurrency), {}

    async def run(line, need):
        summary = None
        while summary is None or budget.limit_that_stopped(summary):
            async with budget.reserve(line, summary) as share:
                for _ in range(rng.randint(0, 5)):
                    await asyncio.sleep(0)
                calls[line] = min(need, share.model_calls)
                outcome = {"status": "COMPLETED"} if calls[line] == need else {"status": "FAILED", "failure": STOPPED}
                summary = RunSummary(chain="", store="", usage=Usage(model_calls=calls[line]), **outcome)
                budget.count(str(line), summary)

    async def run_in_slot(line, need):
        async with slots:
            with contextlib.suppress(BudgetSpentError):
                await run(line, need)

    await asyncio.wait_for(asyncio.gather(*(run_in_slot(*each) for each in enumerate(needs))), 10)

    assert sum(calls.values()) == min(limit, sum(needs))


@pytest.mark.long
async def test_a_limit_bounds_the_batch_over_all_its_invocations_until_it_is_raised(cli, project):
    project.write("workflows/twice.json", TWICE)
    project.model.respond = shout
    arguments = ("run", "twice", "--batch", "--id", f"{project.queue} o'clock", "--max-model-calls")

    ran = await cli(*arguments, "5", stdin=jsonl(*"abcd"), code=1)
    other_lines = await cli(*arguments, "5", stdin=jsonl("new"), code=1)
    spent = asked(project)
    raised = await cli(*arguments, "8", stdin=jsonl(*"abcd"))

    assert [each["status"] for each in results(ran)] == ["COMPLETED", "COMPLETED", "FAILED", "REFUSED"]
    assert {each["error"] for each in results(ran)[2:] + results(other_lines)} == {
        "the batch reached its budget of 5 model calls (--max-model-calls)"
    }
    assert "2 completed, 2 stopped by the budget" in ran.err
    assert spent == list("aabbc")
    assert [each["output"] for each in results(raised)] == list("ABCD")
    assert sorted(asked(project)) == list("aabbccdd")


@pytest.mark.long
async def test_a_cost_limit_is_exceeded_by_no_more_than_the_calls_in_flight(project):
    project.write("workflows/shout.json", chain(chat()))
    with (project.root / "chainwright.toml").open("a") as settings:
        settings.write('\n[prices."scripted/main"]\ninput = 1.0\noutput = 1.0\n')
    await project.work()
    cli = Command(project.root)
    project.model.respond = lambda r: shout(r) | {"usage": {"prompt_tokens": 1_000, "completion_tokens": 1_000}}

    ran = await cli("run", "shout", "--batch", "--max-cost", "0.01", stdin=jsonl(*map(str, range(500))), code=1)

    assert [each["status"] for each in results(ran)] == ["COMPLETED"] * 5 + ["REFUSED"] * 495
    assert len(project.model.requests) == 5


@pytest.mark.long
async def test_the_budget_in_the_settings_is_for_the_whole_batch_too(cli, project):
    project.write("workflows/shout.json", chain(chat()))
    with (project.root / "chainwright.toml").open("a") as settings:
        settings.write("\n[budget]\nmodel_calls = 2\n")
    project.model.respond = shout

    await cli("run", "shout", "--batch", stdin=jsonl(*"abc"), code=1)
    await cli("run", "shout", "--batch", "--per-line", stdin=jsonl(*"xyz"))

    assert sorted(asked(project)) == list("abxyz")


async def test_a_line_that_is_still_being_looked_up_gets_its_share_before_later_ones():
    budget, order = BatchBudget(Budget(model_calls=2), 4), []

    async def run(line):
        async with budget.reserve(line, None):
            order.append(line)

    with budget.queued(1):
        later = asyncio.create_task(run(2))
        await asyncio.sleep(0)
    await run(1)
    await later

    assert order == [1, 2]


@pytest.mark.long
async def test_a_line_that_a_killed_batch_left_running_counts_against_the_budget(cli, project):
    project.write("workflows/twice.json", TWICE)
    release = threading.Event()
    project.model.respond = lambda r: shout(r) | {"hold": release}
    arguments = ("run", "twice", "--batch", "--id", project.queue, "--max-model-calls", "4")
    async with cli.start(*arguments, stdin=PIPE) as killed:
        killed.process.stdin.write(jsonl("a"))
        await project.requests(1)

    async with cli.start(*arguments, stdin=PIPE) as again:
        again.process.stdin.write(jsonl("b", "c", "a"))
        await again.says("under way")
        release.set()
        ended = (await again.end(b"")).exits(1)

    assert [each["output"] for each in results(ended)] == ["B", None, "A"]
    assert asked(project) == list("aabb")
