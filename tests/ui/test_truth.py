"""What the Temporal web UI says of a run is true, and enough to act on."""

import json
import re

from playwright.async_api import expect

from support.builders import agent, call, calls, chain, each, gated, probe, task, work
from support.web_ui import details_say, listed, open_run, open_tab, panel, refusal, row, send_answer, waiting

NOTE = "Arrived  broken;\nthe customer sent `photos` {runId} and wants no replacement, see " + "a1/" * 50
DATED = r"at \d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC"
COPY = """paragraph => {
    getSelection().selectAllChildren(paragraph);
    return getSelection().toString();
}"""


async def copied(page, title):
    """Return the JSON below a title, as selecting it in the browser gives it."""
    return json.loads(await panel(page).locator(f"p:has(> strong:text-is('{title}')) + p").first.evaluate(COPY))


async def offered(page):
    return json.loads(await panel(page).locator("pre", has_text='"digest"').inner_text())


async def test_arguments_are_copied_and_edited_and_the_page_keeps_who_decided_what(project, page, temporal):
    project.configure(ui_url=temporal.ui_url, history_events=20)
    project.write("policy.json", gated())
    given = {"note": NOTE, "amount": 4800}
    run = await project.start(chain(probe("pay", goto="tip"), probe("tip", input_var="input")), given)
    first = await waiting(project, run)
    await open_run(page, project, run, "User Metadata")

    await details_say(page, "To edit, add value with all the arguments")
    arguments, payload = await copied(page, "Arguments"), await offered(page)
    assert arguments == given
    assert await panel(page).evaluate("main => main.scrollWidth <= main.clientWidth")

    await project.signal(run, {**payload, "digest": "wrong"})
    await refusal(project, run)
    await listed(project, f"WorkflowId = '{run}' AND ExecutionStatus = 'Running'")
    await open_run(page, project, run, "User Metadata")
    await details_say(page, re.compile(f"^\\s*Refused answer to {first.id} {DATED}"))

    edit = {"by": "Ana", "reason": "a typing error", "value": {**arguments, "amount": 480}}
    await send_answer(page, json.dumps(payload | edit))
    second = await project.ask(run, after=first)
    assert [each["input"] for each in project.calls] == [{"note": NOTE, "amount": 480}]
    await project.signal(run, {"ask": second.id, "action": "reject", "by": "Bo", "reason": "paid already"})
    await project.result(run)
    await listed(project, f"WorkflowId = '{run}' AND ExecutionStatus = 'Failed'")
    await open_run(page, project, run, "User Metadata")

    await details_say(
        page, re.compile(f"Rejected {DATED}: task tip, tool probe.work\\s+reject by Bo .*\\s+paid already")
    )
    await details_say(page, re.compile(f"approve by Ana \\(not verified\\) {DATED}\\s+a typing error"))
    assert (await copied(page, "Before"), await copied(page, "After")) == (given, edit["value"])


async def test_a_long_argument_hides_no_other_and_a_blank_name_is_shown_as_unnamed(project, page):
    project.write("policy.json", gated())
    schema = {"type": "object", "required": ["colour"]}
    tasks = probe("pay", goto="which"), task("which", "ask", ask={"schema": schema})
    run = await project.start(chain(*tasks), {"note": "word " * 340, "scan": "x" * 9_000, "amount": 4800})
    ask = await waiting(project, run)
    await project.signal(run, {"ask": ask.id, "action": "answer"})
    await refusal(project, run)
    await open_run(page, project, run, "User Metadata")

    await details_say(page, "Arguments, shortened")
    await expect(panel(page)).to_contain_text("Refused answer")
    shown = await copied(page, "Arguments")
    assert (list(shown), shown["amount"]) == (["note", "scan", "amount"], 4800)
    receipt = await project.client.answer(ask.id, "approve", value={**shown, "amount": 480})
    assert "the web UI has shortened" in receipt.message

    await send_answer(page, json.dumps(await offered(page)))
    await project.ask(run, after=ask)
    await details_say(page, "approve by unnamed")
    await expect(panel(page)).not_to_contain_text("Refused answer")
    assert await copied(page, "The answer must fit this JSON Schema") == schema
    assert (await project.client.status(run)).approvals[0].answers[0].by == "unnamed"


async def test_the_timeline_names_tasks_and_shows_as_calls_only_those_that_were_made(project, page):
    rules = [
        {"tools": "probe", "action": action, "when": [{"key": "give", "op": "eq", "value": action}], **more}
        for action, more in (("deny", {}), ("approve", {"timeout_s": -1}))
    ]
    project.write("policy.json", {"default_action": "allow", "rules": rules})
    project.model.script(calls({"give": "deny"}, {"give": "approve"}, {"give": "allow"}), {"content": "Done."})
    definition = agent()
    definition["tasks"].insert(0, task("prepare", goto="think"))
    run = await project.start(definition)
    ask = await waiting(project, run)
    await open_run(page, project, run)

    await expect(row(page, f"approval {ask.id}: see the User Metadata tab")).to_have_count(1)
    await expect(row(page, "run_step prepare")).to_have_count(1)
    await expect(row(page, "check_call act: probe.work")).to_have_count(2)
    await expect(row(page, "call_tool")).to_have_count(0)

    await project.client.answer(ask.id, "reject")
    await project.result(run)
    await page.reload()
    await expect(row(page, "judge_answer act")).to_have_count(1)
    await expect(row(page, "record_ask act: rejected")).to_have_count(1)
    await expect(row(page, "call_tool")).to_have_count(1)
    await expect(row(page, "core_patch")).to_have_count(0)
    assert [each["input"] for each in project.calls] == [{"give": "allow"}]


async def test_an_unknown_outcome_is_not_green_and_a_failed_run_names_the_command_that_goes_on(project, page):
    run = await project.start(chain(probe("pay", args={"until": "go"}, timeout="1s")))
    ask = await waiting(project, run)
    await open_run(page, project, run)

    await expect(row(page, f"unknown outcome {ask.id}: see the User Metadata tab")).to_have_count(1)
    await row(page, "call_tool •").click()
    await expect(page.get_by_text("Activity Task Failed")).to_be_visible()
    await expect(page.get_by_text("Activity Task Completed")).to_have_count(0)

    await project.client.answer(ask.id, "fail")
    await project.result(run)
    await page.reload()
    await expect(page.locator("main")).to_contain_text(re.compile(f'task .?"pay.?" failed.*chainwright retry {run}'))
    await expect(page.locator("main")).not_to_contain_text(re.compile(r"workflows/base\.py|Traceback"))
    await open_tab(page, "User Metadata")
    await details_say(page, re.compile(f"Failed\\s+Chain test, task pay.*timeout.*chainwright retry {run}", re.DOTALL))


async def test_a_map_links_to_the_item_that_waits_and_a_terminated_run_offers_no_answer(project, page):
    project.write("workflows/item.json", chain(call("sign"), id="item"))
    project.write("workflows/sign.json", chain(task("review", "approval"), id="sign"))
    run = await project.start(chain(each("item")), ["a"])
    await open_run(page, project, run, "User Metadata")

    await details_say(page, "A child workflow waits for a person")
    await expect(panel(page)).to_contain_text("Waiting for approval at task review")
    link = panel(page).get_by_role("link").first
    child = await link.inner_text()
    await waiting(project, child)
    async with page.context.expect_page() as opening:
        await link.click()
    page = await opening.value
    await open_tab(page, "User Metadata")
    await details_say(page, "Send a Signal")

    await (await project.temporal()).get_workflow_handle(child).terminate()
    await page.reload()
    await details_say(page, re.compile(r"Terminated\s+Chain sign, task review"))
    await expect(panel(page)).not_to_contain_text(re.compile("Waiting|digest"))


async def test_the_page_says_what_branches_wait_for_and_that_work_is_being_undone(project, page):
    book = {"id": "book", **work(), "undo": work(until="go")}
    branches = {"nap": {"sleep": "1d"}, "paid": {"wait": {"event": "paid", "key": "A-17"}}}
    run = await project.start(chain(book, {"id": "both", "parallel": branches}))
    await open_run(page, project, run, "User Metadata")

    await details_say(
        page, re.compile("0 of 2 branches(?=.*Sleeping at task)(?=.*Waiting for an event at task)", re.DOTALL)
    )
    paid = next(each.run_id for each in (await project.client.status(run)).waits if each.event)
    await open_run(page, project, paid, "User Metadata")
    await details_say(page, "It waits for the event paid with the key A-17, until")

    await (await project.temporal()).get_workflow_handle(run).cancel()
    await project.call(2)
    await open_run(page, project, run, "User Metadata")
    await details_say(page, re.compile(r"task undo book\s+Progress: undoing its work"))
