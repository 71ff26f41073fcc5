"""The inbox as an approver uses it, on a desktop and on a phone, with hostile text in every field.

Set INBOX_SCREENSHOTS to a folder to keep a picture of each page.
"""

import json
import os
from pathlib import Path

import pytest
from playwright.async_api import expect

from support.api import BOTH, asking, serving
from support.builders import agent, calls, chain, gated, probe, task
from support.web_ui import waiting

HOSTILE = "</textarea></title>\"'><img src=x onerror=alert(1)><script>alert(2)</script><b class=evil>&lt;"
NAME = "<b class=evil>\"Ana'"
ARGUMENTS = {
    HOSTILE: HOSTILE,
    "account": 2**70 + 1,
    "amount": 120.0,
    "code": "007",
    "note": "\nDear Ben,\n\n  it is on its way. ",
    "mail": "a\r\nb",
    "file": "invoice\u202efdp.exe",
    "coupon": "",
    "cc": None,
    "urgent": False,
    "lines": [{"sku": "W" * 150, "tags": ["a", "b"]}],
}
CRASH = """
import os

def register(manager):
    manager.register_tool("send", lambda given, args: os._exit(1))
"""


class Approver:
    """A person at a browser tab."""

    def __init__(self, page, api, screen):
        self.page, self.api, self.screen, self.faults = page, api, screen, []
        page.on("dialog", lambda dialog: self.faults.append(dialog.message))
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("console", lambda message: "Security Policy" in message.text and self.faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(api.url) or self.faults.append(request.url))

    def link(self, name=NAME):
        return f"{self.api.url}/inbox/sign-in#{self.api.tokens.add(name, 'local', BOTH, link=True)[1]}"

    async def sign_in(self, name=NAME):
        await self.page.goto(self.link(name))
        await expect(self.page.get_by_role("button", name="Sign in")).to_be_focused()
        assert "#" not in await self.page.evaluate("location.href")
        await self.page.keyboard.press("Enter")
        await self.sees("Waiting for you")

    async def open(self, ask):
        await self.page.goto(f"{self.api.url}/inbox/asks/{ask.id}")

    async def press(self, name):
        await self.page.get_by_role("button", name=name).or_(self.page.get_by_role("link", name=name)).first.click()

    async def fill(self, label, text):
        await self.page.get_by_role("textbox", name=label).fill(text)

    async def sees(self, text, picture=None, within="main"):
        """Wait for a text. Check that no text has become markup, and that the page fits the screen."""
        await expect(self.page.locator(within)).to_contain_text(text)
        await self.page.wait_for_load_state()
        assert await self.page.locator(".evil, main img, body script").count() == 0
        assert await self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert self.faults == []
        if picture and (folder := os.environ.get("INBOX_SCREENSHOTS")):
            await self.page.screenshot(path=Path(folder, f"{picture}-{self.screen}.png"), full_page=True)


@pytest.fixture(params=["desktop", "phone"])
async def ana(request, page, project):
    await page.set_viewport_size({"width": 1100 if request.param == "desktop" else 360, "height": 740})
    async with serving(project) as api:
        yield Approver(page, api, request.param)


async def test_a_models_call_is_read_edited_and_approved_and_its_run_is_followed(ana, page, project):
    project.write("policy.json", gated(authenticated=True))
    project.model.script(calls(ARGUMENTS) | {"content": HOSTILE}, {"content": f"Refunded. {HOSTILE}"})
    run, labels = f"<b class=evil>/{ana.screen}?#", {"team": "<b class=evil>"}
    await project.start(agent(id=HOSTILE), HOSTILE, id=run, vars={"v": HOSTILE}, labels=labels)
    await waiting(project, run)

    await ana.sign_in()
    await ana.sees("probe.work", "inbox")
    await ana.press("probe.work")
    await ana.sees(HOSTILE, within="#history")
    for shown in (HOSTILE, str(2**70 + 1), "120.0", "invoiceU+202Efdp.exe", "empty text", "null"):
        await ana.sees(shown, within="#arguments")
    await ana.sees("Approve", "ask")
    await ana.press("Edit first")
    await ana.fill("account", "12x")
    await ana.fill("code", "008")
    await ana.press("Review changes")
    await ana.sees("Give a whole number", "edit")
    await ana.fill("account", str(2**70 + 3))
    await ana.fill("mail", f"a\n{HOSTILE}")
    await ana.press("Review changes")
    await ana.press("Keep editing")
    await ana.fill("amount", "99")
    await ana.press("Review changes")
    await ana.sees("What you approve", "review")
    await expect(page.locator("#changes h3")).to_have_text(["account", "amount", "code", "mail"])
    await ana.fill("Reason", HOSTILE)
    await ana.press("Approve with changes")
    await ana.sees("You approved.", "approved")

    (answer,) = (await project.result(run)).approvals[0].answers
    edited = ARGUMENTS | {"account": 2**70 + 3, "amount": 99.0, "code": "008", "mail": f"a\r\n{HOSTILE}"}
    assert [json.dumps(call["input"], sort_keys=True) for call in project.calls] == [json.dumps(edited, sort_keys=True)]
    assert (answer.by, answer.authenticated, answer.reason) == (NAME, True, HOSTILE)

    await ana.press("Answered")
    await ana.sees("you approved", "answered")
    await ana.press("Runs")
    await ana.fill("Labels", "team=other")
    await ana.press("Filter")
    await ana.sees("No run matches")
    await ana.fill("Since", HOSTILE)
    await ana.press("Filter")
    await ana.sees("not a time in the past")
    await ana.fill("Since", "1h")
    await ana.fill("Labels", "team=<b class=evil>")
    await ana.press("Filter")
    await ana.sees(run, "runs")
    await ana.press(run)
    await page.locator("#summary-2").click()
    await ana.sees(f"Refunded. {HOSTILE}", "run", within="#messages")
    assert "/namespaces/" in await page.get_by_role("link", name="Open in Temporal").get_attribute("href")
    await ana.press("All of step 2")
    await ana.sees(str(2**70 + 3), "step")


async def test_a_question_a_failure_and_an_unknown_outcome_are_settled_in_turn(ana, page, project):
    schema = {
        "type": "object",
        "required": ["size", "count"],
        "properties": {
            "size": {"enum": ["small", HOSTILE], "description": HOSTILE},
            "count": {"type": "integer", "minimum": 1, "title": f"Count {HOSTILE}"},
            "extras": {"type": "array", "items": {"enum": ["box", "card", "bow"]}},
            "gift": {"type": "boolean"},
            "message": {"type": "string"},
        },
    }
    project.write("tools/mail.py", CRASH)
    tasks = (
        task("which", "ask", ask={"question": HOSTILE, "schema": schema}, goto="check"),
        probe("check", args={"fail": HOSTILE}, goto="send"),
        task("send", "tools", tools={"name": "mail", "tool_name": "send"}, goto="end"),
    )
    run = await project.start(chain(*tasks, on_error="pause"))
    question = await project.ask(run)
    link = ana.link()

    await ana.open(question)
    await ana.sees("paste it here to go on", "signed-out")
    await page.get_by_label("Your personal link").fill(link)
    await ana.press("Sign in")
    await page.get_by_role("radio", name=HOSTILE).check()
    for extra in ("box", "bow"):
        await page.get_by_role("checkbox", name=extra).check()
    await ana.fill("Count", "0")
    await ana.press("Send answer")
    await ana.sees("minimum", "question", within="[role=alert]")
    await ana.fill("Count", "2")
    await ana.press("Send answer")
    await ana.sees("You answered.")

    await ana.open(failure := await project.ask(run, after=question))
    await ana.sees(HOSTILE, "failure", within="h1")
    await ana.fill("Its result", '{"id": 9007199254740993}')
    await ana.press("Mark as done")
    await ana.sees("You marked it as done.")
    await ana.open(unknown := await project.ask(run, after=failure))
    await ana.sees("9007199254740993", "unknown", within="#arguments")
    await ana.press("Try again")
    await ana.sees("You chose to try again.")
    await ana.open(await project.ask(run, after=unknown))
    await ana.press("Mark as failed")
    await ana.sees("You marked it as failed.")

    assert project.calls[0]["input"] == {"size": HOSTILE, "count": 2, "extras": ["box", "bow"]}
    outcomes = [ask.outcome for ask in (await project.client.status(run)).approvals]
    assert outcomes[:4] == ["answered", "done", "retried", "failed"]


async def test_the_keyboard_alone_rejects_an_ask_that_another_has_approved(ana, page, project):
    ask = await waiting(project, run := await project.start(asking(question=HOSTILE, quorum=2), HOSTILE))
    await project.client.answer(ask.id, "approve", by="<b class=evil>Ben", reason=HOSTILE)
    await ana.sign_in()

    async def keys(*names):
        for name in names:
            await page.keyboard.press(name)

    await keys("Tab", "Enter", "Tab", "Enter")
    await ana.sees("1 of 2 approvals", "quorum", within="#votes")
    await ana.sees("<b class=evil>Ben approved")
    await keys("Tab", "Enter", "Tab", "Tab", "Tab", "Enter")
    await ana.sees("Give a reason")
    await expect(page.get_by_role("alert")).to_be_focused()
    await keys("Tab", "N", "o", "Tab", "Tab", "Enter")
    await ana.sees("You rejected.")

    record = await project.result(run)
    assert (record.status, record.approvals[0].answers[-1].reason) == ("BLOCKED", "No")
    await ana.press("Sign out")
    await ana.sees("Your personal link")
    await ana.open(ask)
    await ana.sees("Your personal link")


async def test_the_owner_needs_no_link_and_a_run_page_follows_its_run(page, project):
    async with serving(project) as api:
        owner = Approver(page, api, "desktop")
        ask = await project.ask(run := await project.start(asking(approvers=["ben"])))
        await page.goto(f"{api.url}/inbox/runs/{run}")
        await page.locator("#summary-1").click()
        await owner.sees("Waiting for a person", "waiting")

        await project.client.answer(ask.id, "approve", by="ben")

        await owner.sees("Completed", within="h1")
        await expect(page.locator("#step-1")).to_have_attribute("open", "")
        await expect(page.locator("#summary-1")).to_be_focused()

        await owner.open(await project.ask(run := await project.start(asking(approvers=["ben"]))))
        await owner.fill("Your name", "ben")
        await page.keyboard.press("Enter")
        await owner.fill("Reason", "Enter in a field gave no verdict")
        await owner.press("Reject")
        await owner.sees("ben rejected")
        assert not (await project.result(run)).approvals[0].answers[0].authenticated


async def test_a_page_of_another_origin_can_link_to_an_ask_but_neither_read_nor_answer_it(page, project):
    async with serving(project) as api, serving(project) as elsewhere:
        ask = await project.ask(run := await project.start(asking()))
        await Approver(page, api, "desktop").sign_in()
        url = f"{api.url}/inbox/asks/{ask.id}"
        fields = f'<input name="digest" value="{ask.digest}"><button name="action" value="approve">Win</button>'

        async def visit_elsewhere():
            await page.goto(f"{elsewhere.url}/health")
            await page.set_content(f'<form method="post" action="{url}">{fields}</form><a href="{url}">Look</a>')

        await visit_elsewhere()
        assert await page.evaluate("url => fetch(url, {credentials: 'include'}).then(() => 1, () => 0)", url) == 0
        await page.get_by_role("button", name="Win").click()
        await expect(page.locator("main")).to_contain_text("came from another site")
        await visit_elsewhere()
        await page.get_by_role("link", name="Look").click()
        await expect(page.locator("h1")).to_have_text("Go?")
        assert (await project.client.status(run)).approvals[0].answers == ()
