"""`undo`: what is undone, in which order, and what `retry` and `fork` do afterwards."""

import os
import signal

import pytest

from chainwright.schemas import RefusedError
from chainwright.schemas.budget import Budget
from support.builders import calls, chain, gated, work
from support.project import is_running, kill, until
from support.settling import child_of, until_settling
from support.waits import waiting

STOP = {"id": "stop", "fail": "no"}
ASK = {"id": "ask", "approval": "Go on?"}


def booking(name, undo=None, **given):
    """Return a task that gives its name, and whose undo gives that with a minus sign."""
    return {"id": name, **work(**{"give": name, **given}), "undo": work(give=f"-{{{{.{name}}}}}", **(undo or {}))}


def ledger(project):
    return [each["input"]["give"] for each in project.calls]


async def decide(project, run, action, after=None, **fields):
    ask = await project.ask(run, after)
    await project.client.answer(ask.id, action, **fields)
    return ask


async def test_each_visit_that_succeeded_is_undone_newest_first_across_continue_as_new(project):
    project.configure(history_events=20)
    count = {"id": "n", "set": "{{.n | default 0 | add 1}}"}
    loop = {**booking("book", give="{{.n}}"), "switch": "{{.n}}", "cases": {"12": "skipped"}, "next": "n"}
    skipped, failing = {**booking("skipped"), "if": False}, booking("last", fail="boom")

    record = await project.run(chain(count, loop, skipped, failing), budget=Budget(tool_calls=13))

    assert ledger(project) == [*range(1, 13), "last", *(f"-{n}" for n in range(12, 0, -1))]
    assert (record.status, record.task, "boom" in record.error) == ("FAILED", "last", True)
    assert [step.task for step in record.steps[-13:]] == ["(undo)", *["undo book"] * 12]
    assert (len({each["key"] for each in project.calls}), record.usage.tool_calls) == (25, 25)


async def test_completing_a_budget_and_the_step_limit_undo_nothing(project):
    two = chain(booking("a"), booking("b"))

    assert (await project.run(two)).output == "b"
    assert (await project.run(two, budget=Budget(tool_calls=1))).error_kind == "budget"
    project.configure(max_steps=2)
    spins = {"id": "both", "parallel": {"spin": {"set": 1, "next": "spin"}}}
    assert (await project.run(chain(booking("a"), {"id": "spin", "set": 1, "next": "spin"}))).error_kind == "step_limit"
    assert (await project.run(chain(booking("a"), spins))).error_kind == "step_limit"
    project.write("workflows/spin.json", chain({"id": "spin", "set": 1, "next": "spin"}))
    assert (await project.run(chain(booking("a"), {"id": "sub", "call": "spin"}))).error_kind == "step_limit"
    assert ledger(project) == ["a", "b", "a", "a", "a", "a"]


async def test_a_retry_goes_on_from_the_earliest_undone_task_with_new_keys_and_a_fork_cannot_keep_it(project, caplog):
    mail = {"id": "mail", **work(give="mail")}
    run = await project.start(chain({"id": "first", **work(give="first")}, booking("a"), mail, booking("b"), ASK))
    ask = await decide(project, run, "reject")
    assert ((await project.result(run)).status, ledger(project)[4:]) == ("BLOCKED", ["-b", "-a"])
    project.write("workflows/test.json", chain(mail))
    with pytest.raises(RefusedError, match=r'has undone "a".*fork from "a:1" or earlier'):
        await project.client.fork(run, "mail")

    await project.client.retry(run)
    ask = await decide(project, run, "reject", await decide(project, run, "retry", ask))
    await project.result(run)
    await project.client.retry(run)
    await decide(project, run, "approve", await decide(project, run, "retry", ask))

    record = await project.result(run)
    assert (record.status, ledger(project)) == ("COMPLETED", ["first", *["a", "mail", "b", "-b", "-a"] * 3][:-2])
    assert len({each["key"] for each in project.calls}) == len(project.calls)
    assert record.warnings[0].endswith('which were not: probe.work in "mail"')
    assert record.warnings[0] in caplog.text


async def retried(project, run, *actions, **fields):
    """Retry the run and answer its asks in turn. Return their kinds and tasks, and the record."""
    await project.client.retry(run)
    asks = [None]
    for action in actions:
        asks.append(await decide(project, run, action, asks[-1], **fields))
    return [(ask.kind, ask.task) for ask in asks[1:]], await project.result(run)


@pytest.mark.long
async def test_a_retry_pays_again_only_if_an_operator_says_so_or_the_chain_has_failed_the_attempt_itself(project):
    pay = {"id": "pay", **work(give="pay")}
    bank = {"id": "bank", "wait": {"event": "bank", "key": "{{.pay}}"}}
    run = await project.start(chain(booking("a"), pay, bank, {**STOP, "if": "{{not .bank}}"}))
    await waiting(project, run)
    await project.client.cancel(run)
    await project.result(run)

    asks, record = await retried(project, run, "fail")
    assert (asks, "its repetition was refused" in record.error) == ([("repeat", "pay")], True)
    await project.client.send_event("bank", False, key="pay")
    asks, record = await retried(project, run, "done")
    assert (asks, record.task, ledger(project).count("pay")) == ([("repeat", "pay")], "stop", 1)
    await project.client.send_event("bank", True, key="pay")
    asks, record = await retried(project, run)

    assert (record.status, ledger(project)) == ("COMPLETED", ["a", "pay", "-a", *["a", "-a"] * 2, "a", "pay"])


@pytest.mark.long
async def test_each_lasting_visit_of_a_loop_a_branch_or_a_wait_is_asked_about_in_every_retry(project):
    count = {"id": "n", "set": "{{add (.n | default 0) 1}}"}
    pay = {"id": "pay", **work(give="pay {{.n}}"), "cases": {"pay 1": "n"}, "next": "all"}
    inner = {"parallel": {"deep": [{"id": "mail", **work(give="mail")}, {"id": "got", "wait": "reply"}]}}
    last = {**ASK, "with": ["{{.pay}}", "{{.all.one.deep}}"]}
    await project.client.send_event("reply", "yes")
    run = await project.start(chain(booking("a"), count, pay, {"id": "all", "parallel": {"one": inner}}, last))
    await decide(project, run, "reject")
    await project.result(run)

    first, _ = await retried(project, run, *["done"] * 4, "reject")
    second, record = await retried(project, run, "done", "retry", "done", "done", "approve")

    assert first == second == [*(("repeat", task) for task in ("pay", "pay", "mail", "got")), ("approval", "ask")]
    assert record.output == ["pay 2", "yes"]
    assert ledger(project) == ["a", "pay 1", "pay 2", "mail", "-a", "a", "-a", "a", "pay 2"]


@pytest.mark.long
async def test_an_agent_and_a_call_are_asked_about_as_a_whole_and_a_resumed_child_asks_for_itself(project):
    project.model.script(calls({"give": "agent"}), {"content": "Done."})
    project.write("workflows/mail.json", chain({"id": "mail", **work(give="mail")}))
    project.write("workflows/order.json", chain(booking("y"), {"id": "pay", **work(give="pay")}, ASK))
    later = {"id": "act", "agent": "Go", "tools": ["probe"]}, {"id": "sub", "call": "mail"}
    top = await project.start(chain(booking("a"), *later, {**ASK, "with": "{{.act}} {{.sub}}"}))
    await decide(project, top, "reject")
    await project.result(top)
    parent = await project.start(chain({"id": "order", "call": "order"}))
    await decide(project, parent, "reject")
    await project.result(parent)

    (whole, record), (own, resumed) = (
        await retried(project, top, "done", "done", "approve"),
        await retried(project, parent, "done", "approve"),
    )

    assert (whole[:2], own[0]) == ([("repeat", "act"), ("repeat", "sub")], ("repeat", "pay"))
    assert (record.output, resumed.output) == ("Done. mail", "pay")
    assert ledger(project) == ["a", "agent", "mail", "-a", "y", "pay", "-y", "a", "y"]


@pytest.mark.long
async def test_a_visit_whose_undo_was_given_up_and_that_is_taken_as_done_is_undone_once(project):
    run = await project.start(chain(booking("a"), booking("b", {"fail": "down"}), ASK))
    await decide(project, run, "fail", await decide(project, run, "reject"))
    await project.result(run)

    asks, record = await retried(project, run, "done", "reject", "done")

    assert (asks, record.status) == ([("repeat", "b"), ("approval", "ask"), ("failure", "undo b")], "BLOCKED")
    assert ledger(project) == ["a", "b", "-b", "-a", "a", "-a", "-b"]


@pytest.mark.long
async def test_a_cancel_lets_the_side_effect_finish_and_undoes_it_and_a_second_changes_nothing(project):
    tasks = booking("a"), booking("b", {"until": "then"}, until="go"), booking("c")
    run = await project.start(chain(*tasks))
    call = await project.slow_call(run, 2)
    await project.client.cancel(run)
    await until_settling(project, run)
    assert is_running(call["pid"])
    project.write("go", "")
    await project.call(3)
    await project.client.cancel(run)
    assert (await project.client.status(run)).progress == 'undoing its work, after a cancel at "c"'
    project.write("then", "")

    record = await project.result(run)
    assert (record.status, record.error, ledger(project)) == ("CANCELLED", None, ["a", "b", "-b", "-a"])


@pytest.mark.long
async def test_a_cancelled_run_whose_call_keeps_losing_its_worker_asks_an_operator_and_then_undoes(project):
    run = await project.start(chain(booking("a"), booking("b", until="go") | {"tool": "probe.read"}, booking("c")))
    await project.slow_call(run, 2)
    await project.client.cancel(run)
    await until_settling(project, run)
    # The first call belongs to the cancelled activity, so its loss is not among the five.
    for count in range(2, 8):
        os.kill((await project.call(count))["pid"], signal.SIGKILL)

    ask = await decide(project, run, "done", value="b")

    record = await project.result(run)
    assert (ask.kind, record.status, record.error) == ("lost_worker", "CANCELLED", None)
    assert ledger(project) == ["a", *["b"] * 6, "-b", "-a"]


@pytest.mark.long
async def test_a_cancel_at_an_ask_undoes_across_continue_as_new_and_one_during_a_failures_undos_waits(project):
    project.configure(history_events=20)
    names = "abcdefgh"
    run = await project.start(chain(*map(booking, names), ASK))
    await project.ask(run)
    await project.client.cancel(run)

    record = await project.result(run)
    assert (record.status, [ask.outcome for ask in record.approvals]) == ("CANCELLED", ["cancelled"])
    assert ledger(project)[8:] == [f"-{name}" for name in reversed(names)]
    last = (await project.histories(run))[-1].events
    assert last[0].workflow_execution_started_event_attributes.continued_execution_run_id
    assert last[-1].HasField("workflow_execution_canceled_event_attributes")

    run = await project.start(chain(booking("x"), booking("y", {"until": "go"}), STOP))
    await project.slow_call(run, 19)
    await project.client.cancel(run)
    project.write("go", "")
    assert ((await project.result(run)).status, ledger(project)[16:]) == ("FAILED", ["x", "y", "-y", "-x"])


async def test_an_unknown_outcome_is_settled_before_anything_is_undone(project):
    run = await project.start(chain(booking("a"), {**booking("b", until="go"), "timeout": "200ms"}, booking("c")))
    ask = await project.ask(run)
    await project.client.cancel(run)

    await project.client.answer(ask.id, "done", value="found")

    assert (ask.kind, (await project.result(run)).status) == ("unknown_outcome", "CANCELLED")
    # On a busy machine the call can time out before it is logged.
    assert [each for each in ledger(project) if each != "b"] == ["a", "-found", "-a"]


@pytest.mark.long
async def test_an_idempotent_tool_with_an_undo_is_tried_again_but_does_not_fail_without_an_answer(project):
    slow = {**booking("b"), **work("read", give="b", until="go"), "timeout": "200ms", "retry_on_failure": 1}
    run = await project.start(chain(slow, STOP))

    ask = await decide(project, run, "done", value="found")

    record = await project.result(run)
    assert (ask.kind, [step.failed for step in record.steps[:2]]) == ("unknown_outcome", [True, False])
    assert (ledger(project)[-1], record.warnings) == ("-found", ())


async def test_an_undo_that_is_gated_fails_or_cannot_be_built_asks_and_the_others_still_run(project):
    project.write("policy.json", gated())

    def reading(name, undo):
        return {"id": name, **work("read", give=name), "undo": undo}

    tasks = (
        reading("a", work(give="-a")),
        reading("b", work("read", give="{{.b.missing}}")),
        reading("c", work("read", give="-c", fail="down")),
    )
    run = await project.start(chain(*tasks, STOP))
    asks = [None]
    for action in ("retry", "fail", "done", "reject", "retry", "approve"):
        asks.append(await decide(project, run, action, asks[-1]))

    record = await project.result(run)
    assert [(ask.task, ask.kind) for ask in asks[1:]] == [
        *[("undo c", "failure")] * 2,
        ("undo b", "failure"),
        *[("undo a", kind) for kind in ("approval", "failure", "approval")],
    ]
    assert (record.status, record.task, ledger(project)) == ("FAILED", "stop", ["a", "b", "c", "-c", "-c", "-a"])
    assert any(each.startswith('"c" was not undone: given up') for each in record.warnings)


@pytest.mark.long
async def test_branches_are_undone_with_their_parent_and_a_retry_keeps_what_was_not(project):
    branches = {
        "done": {key: value for key, value in booking("done").items() if key != "id"},
        "kept": work(give="kept"),
        "nested": {"parallel": {"deep": [{"id": "mail", **work(give="mail")}, booking("half", until="go"), ASK]}},
    }
    run = await project.start(chain({"id": "all", "parallel": branches}))
    await project.call(4)

    async def two_finished():
        return (await project.client.status(run)).progress == "2 of 3 branches"

    await until(two_finished)
    project.write("go", "")
    ask = await decide(project, run, "reject")

    record = await project.result(run)
    assert (record.status, ledger(project)[4:]) == ("BLOCKED", ["-half", "-done"])
    assert [step.task for step in record.steps[-2:]] == ["undo all/nested/deep/half", "undo all/done"]
    await project.client.retry(run)
    await decide(project, run, "approve", ask)
    record = await project.result(run)
    assert (record.output, record.warnings) == ({"done": "done", "kept": "kept", "nested": {"deep": "half"}}, ())
    assert (sorted(ledger(project)[6:]), len({each["key"] for each in project.calls})) == (["done", "half"], 8)


async def test_a_retry_from_before_a_parallel_names_only_the_side_effects_that_its_branches_have_left(project):
    branches = {"one": [booking("b"), {"id": "mail", **work(give="mail")}, booking("c", fail="sold out")]}
    run = (await project.run(chain(booking("a"), {"id": "all", "parallel": branches}))).id

    await project.client.retry(run)
    ask = await decide(project, run, "retry")

    assert (ask.kind, ask.task) == ("repeat", "mail")
    assert (await project.result(run)).warnings[0].endswith('which were not: probe.work in "mail"')
    assert ledger(project) == ["a", "b", "mail", "c", "-b", "-a"] * 2


async def test_a_retry_does_not_start_an_agent_again_that_has_made_a_side_effect(project):
    project.model.script(calls({}), {"content": "odd"})
    record = await project.run(chain({"id": "a", "agent": "Go", "tools": ["probe"], "cases": {"yes": "end"}}))

    with pytest.raises(RefusedError, match='cannot go back to "a"'):
        await project.client.retry(record.id)


async def test_a_cancel_undoes_what_the_branches_have_done_so_far(project):
    run = await project.start(chain(booking("a"), {"id": "all", "parallel": {"one": [booking("b"), ASK]}}))
    await project.ask(run)
    await project.client.cancel(run)

    assert ((await project.result(run)).status, ledger(project)) == ("CANCELLED", ["a", "b", "-b", "-a"])


async def test_a_called_workflow_undoes_itself_only_if_it_fails_and_an_undo_can_be_a_call(project):
    project.write("workflows/fine.json", chain(booking("inner")))
    project.write("workflows/back.json", chain({"id": "back", **work(give="-call {{.input}}")}))
    project.write("workflows/broken.json", chain(booking("x"), STOP))
    project.write("workflows/mailing.json", chain(booking("y"), {"id": "mail", **work(give="mail")}, STOP))
    first = {"id": "first", "call": "fine", "undo": {"call": "back"}}

    await project.run(chain(first, {"id": "second", "call": "broken", "retry_on_failure": 1}))
    record = await project.run(chain({"id": "sub", "call": "mailing", "retry_on_failure": 1}))

    assert ledger(project) == ["inner", "x", "-x", "x", "-x", "-call inner", "y", "mail", "-y"]
    assert len({each["key"] for each in project.calls}) == len(project.calls)
    assert 'that would repeat probe.work in "mail"' in record.error


@pytest.mark.long
async def test_a_call_that_completes_in_spite_of_a_cancel_is_undone(project):
    project.write("workflows/slow.json", chain({"id": "slow", **work(give="slow", until="go")}))
    run = await project.start(chain({"id": "sub", "call": "slow", "undo": work(give="-{{.sub}}")}, booking("never")))
    await project.call(1)
    child = await child_of(project, run)
    await project.client.cancel(run)
    await until_settling(project, child)
    project.write("go", "")

    assert ((await project.result(run)).status, ledger(project)) == ("CANCELLED", ["slow", "-slow"])


@pytest.mark.long
async def test_a_cancel_undoes_the_quick_calls_of_a_lost_workflow_task_once_and_a_kill_repeats_no_undo(project):
    project.write("tools/bomb.py", BOMB)
    worker = await project.spawn()
    project.write("worker.pid", str(worker.pid))
    bomb = {"id": "bomb", "tool": "bomb.kill", "undo": work(give="-bomb")}
    await project.run(chain({"id": "warm", "tool": "bomb.warm"}, {"id": "up", **work(give="warm")}))
    run = await project.start(chain(booking("a"), booking("b", {"until": "go"}), booking("c"), bomb, booking("d")))
    await until(lambda: worker.poll() is not None, "the worker's death")
    await project.client.cancel(run)
    worker = await project.spawn()

    ask = await decide(project, run, "done")
    await project.call(7)
    kill(worker)
    await project.spawn()
    second = await decide(project, run, "done", ask)

    assert [(each.task, each.kind) for each in (ask, second)] == [(it, "unknown_outcome") for it in ("bomb", "undo b")]
    assert (await project.result(run)).status == "CANCELLED"
    assert ledger(project) == ["warm", "a", "b", "c", "-bomb", "-c", "-b", "-a"]


BOMB = """
import os, signal, time
from pathlib import Path

def kill(given, args):
    os.kill(int(Path("worker.pid").read_text()), signal.SIGKILL)
    time.sleep(60)

def register(manager):
    manager.register_tool("kill", kill)
    manager.register_tool("warm", lambda given, args: "")
"""
