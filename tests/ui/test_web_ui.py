"""The Temporal web UI in a real browser, used as `docs/guides/web-ui.md` tells an operator to."""

import json
import re
import uuid

from playwright.async_api import expect

from support.builders import after, chain, gated, probe, task
from support.project import kill
from support.web_ui import details_say, listed, open_tab, panel, paste, refusal, send_answer, waiting

REFUND = {"order": "A-1042", "amount": 500, "note": "Arrived broken; the customer sent photos and wants no replacement"}
OWN_ELEMENTS = {"H3", "P", "STRONG", "CODE", "PRE", "H4", "WBR"}


async def test_an_operator_follows_the_link_is_refused_and_then_approves(project, page, temporal):
    project.configure(ui_url=temporal.ui_url, history_events=40)
    project.write("policy.json", gated())
    look = probe("look", "read", branches=[after("look->look", 20, "pay")], goto="look")
    run = await project.start(chain(look, probe("pay", input_var="input"), id="refund"), REFUND)
    link = (await project.client.status(run)).url
    ask = await waiting(project, run)
    assert len(await project.histories(run)) > 1

    await page.goto(link)
    await expect(page.get_by_role("button", name="check_call pay: probe.work")).to_be_visible()
    await expect(page.get_by_role("button", name=f"approval {ask.id}: see the User Metadata tab")).to_be_visible()
    await open_tab(page, "User Metadata")
    await expect(panel(page)).to_contain_text("Waiting for approval Chain refund, task pay, tool probe.work")
    question, payload = await panel(page).locator("pre").all_inner_texts()
    assert question.replace("\n", "") == ask.question
    assert await panel(page).evaluate("main => main.scrollWidth <= main.clientWidth")

    await send_answer(page, payload.replace("approve", "aprove"))
    await refusal(project, run)
    await details_say(page, 'the payload\'s "action" is wrong')
    assert [call["input"] for call in project.calls].count(REFUND) == 1

    # The form keeps its last text, and typing over that races with its editor.
    await page.goto(link)
    await send_answer(page, payload.replace('"by": ""', '"by": "Ana"'))
    record = await project.result(run)
    assert ([answer.by for answer in record.approvals[0].answers], project.calls[-1]["input"]) == (["Ana"], REFUND)
    await listed(project, f"WorkflowId = '{run}' AND ExecutionStatus = 'Completed'")
    await page.goto(link)
    await expect(page.get_by_test_id("workflow-status").first).to_have_text("Completed")


async def test_with_no_worker_an_operator_finds_the_waiting_run_and_answers(project, page, temporal):
    name = f"refund-{uuid.uuid4().hex[:6]}"
    project.write("policy.json", gated())
    worker = await project.spawn()
    await project.run(chain(task("nothing"), id=name))
    await project.ask(await project.start(chain(task("which", "ask"), id=name)))
    run = await project.start(chain(probe(), id=name))
    ask = await waiting(project, run)
    await listed(project, f"ChainwrightChain = '{name}' AND ChainwrightStatus != 'EXECUTING'", 3)
    kill(worker)

    await page.goto(f"{temporal.ui_url}/namespaces/default/workflows")
    filters = [("Chain", name, 3), ("Status", "WAITING_APPROVAL", 2), ("WaitingFor", "approval", 1)]
    for attribute, value, left in filters:
        await page.get_by_role("button", name="Add Filter").click()
        await page.get_by_role("menuitem", name=f"Chainwright{attribute}").click()
        await page.get_by_role("textbox", name="Value").fill(value)
        await page.get_by_role("button", name="Apply").click()
        await expect(page.get_by_test_id("workflows-summary-configurable-table-row")).to_have_count(left)
    await page.get_by_role("link", name=run).click()
    await open_tab(page, "Memo")
    await expect(page.locator("main")).to_contain_text("WAITING_APPROVAL")
    await send_answer(page, json.dumps({"ask": ask.id, "action": "approve"}), worker=False)

    await project.work()
    assert ((await project.result(run)).status, len(project.calls)) == ("COMPLETED", 1)


async def test_a_run_is_started_from_the_form_and_its_reset_repeats_no_side_effect(project, page, temporal):
    run = uuid.uuid4().hex
    project.write("workflows/refund.json", chain(probe("pay")))
    await project.work()

    await page.goto(f"{temporal.ui_url}/namespaces/default/workflows/start-workflow")
    for field, text in {"Workflow ID": run, "Task Queue": project.queue, "Workflow Type": "ChainWorkflow"}.items():
        await page.get_by_role("textbox", name=field).fill(text)
    await paste(page, page.locator("main"), json.dumps({"chain": "refund", "input": REFUND}))
    await page.get_by_role("button", name="Start Workflow").click()
    await project.call(1)
    first = await project.result(run)
    (before,) = await project.histories(run)

    await listed(project, f"WorkflowId = '{run}'")
    await page.goto(first.url)
    await expect(page.get_by_role("button", name="call_tool pay: probe.work")).to_be_visible()
    await page.get_by_role("button", name="Reset", exact=True).click()
    form = page.locator("dialog[open]")
    await form.locator("button:has(input)").click()
    await form.get_by_role("option", name="WorkflowTaskCompleted").first.click()
    await form.get_by_role("button", name="Confirm").click()
    await listed(project, f"WorkflowId = '{run}' AND ExecutionStatus = 'Completed'", 2)

    (again,) = await project.histories(run)
    assert again.events[-1].event_time != before.events[-1].event_time
    assert [step.task for step in (await project.result(run)).steps] == ["pay"]
    assert [call["input"] for call in project.calls] == [REFUND]


async def test_hostile_text_is_only_ever_text(project, page, temporal):
    bait = f"{temporal.ui_url}/bait"
    short = f"`` <img src=/bait> ![i](/bait) **b**\u202e\n# h {bait} `"
    long = (
        f"{short}\n```\n[link]({bait})\n\n````\n<script>fetch('/bait')</script>\n~~~\n    ```\n<{bait}>\r```\r\x1b[2J"
    )
    wide = "支払𠮷" * 18
    requested = []
    page.on("request", lambda request: requested.append(request.url.partition("?")[0]))

    async def only_text(name="current-details", pieces=1):
        await expect(panel(page, name)).to_contain_text("<img src=/bait> ![i](/bait) **b**\\u202e")
        elements = await panel(page, name).evaluate("main => [...main.querySelectorAll('*')].map(each => each.tagName)")
        assert set(elements) <= OWN_ELEMENTS
        assert elements.count("H3") == (name == "current-details")
        text = await panel(page, name).inner_text()
        assert not re.search("[\u202e\x1b]", text)
        assert text.replace("\n", "").count("<img src=/bait>") == pieces
        for own in await panel(page, name).locator("h3, strong").all_inner_texts():
            assert re.fullmatch("[A-Za-z >]{6,}", own)

    project.write(
        "tools/odd.py", f"def register(manager):\n    manager.register_tool({short!r}, lambda given, args: 1 / 0)"
    )
    approvers = [f"`` <img src=/bait> [a](/bait) {bait}", "Ana"]
    project.write("policy.json", {"rules": [{"tools": "odd", "action": "approve", "approvers": approvers}]})
    call = task(short + wide, "tools", tools={"name": "odd", "tool_name": short}, goto="end", on_error="pause")
    sign = task("sign", "approval", approval={"question": "{{.input}}"}, goto=call["id"])
    # A run's id is made from its chain's, and the UI's own links would then have the word that is looked for below.
    run = await project.start(chain(sign, call, id=short + wide * 2), long, id=project.queue)
    ask = await waiting(project, run)

    await page.goto((await project.client.status(run)).url)
    await open_tab(page, "User Metadata")
    await only_text("summary")
    await only_text(pieces=3)  # The chain, the question and the arguments.

    await project.client.answer(ask.id, "approve")
    ask = await project.ask(run, after=ask)
    await project.signal(run, {"ask": short, "action": "approve", "by": short})
    await refusal(project, run)
    await details_say(page, "Refused answer")
    # The chain, task and tool, three in the refusal, the question, arguments and approver, and the first decision's.
    await only_text(pieces=10)

    await project.client.answer(ask.id, "approve", by="Ana")
    ask = await project.ask(run, after=ask)
    await project.client.answer(ask.id, "fail", by=short, reason=long)
    error = (await project.result(run)).error
    await page.reload()
    await expect(panel(page)).to_contain_text("Failed")
    assert "<img" in error
    # The chain and task, and in the decisions: two tasks, a tool, three times the arguments, a name and a reason.
    await only_text(pieces=10 + error.count("<img src=/bait>"))

    await open_tab(page, "Timeline")
    label = page.get_by_role("button", name="call_tool •").filter(has_text="<img src=/bait>").first
    await label.click()
    await expect(page.get_by_text("Activity Task Scheduled")).to_be_visible()
    await expect(page.locator("[src*=bait]:not(iframe), [href*=bait]")).to_have_count(0)
    assert [url for url in requested if "bait" in url or not url.startswith(temporal.ui_url)] == []
