"""The chat example as a customer and an approver use it. Set CHAT_SCREENSHOTS to a folder to keep pictures."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from threading import Event

import pytest
from playwright.async_api import expect

from support.api import serving
from support.builders import calls, said
from support.project import kill
from support.streaming import slowly

EXAMPLE = Path(__file__).parents[2] / "examples" / "chat"
MARKUP = "<img src=x onerror=alert(1)>\u2028<b>"


class Chat:
    def __init__(self, page, api):
        self.page, self.api, self.faults = page, api, []
        page.on("dialog", lambda dialog: self.faults.append(dialog.message))
        page.on("pageerror", lambda error: self.faults.append(error.message))

    async def say(self, text):
        await self.page.get_by_role("textbox").fill(text)
        await self.page.get_by_role("button", name="Send").click()

    async def shows(self, *texts, status, picture=None):
        await expect(self.page.locator("#log p")).to_have_text(texts)
        await expect(self.page.get_by_role("status")).to_have_text(status)
        assert (await self.page.locator("#log p *").count(), self.faults) == (0, [])
        if picture and (folder := os.environ.get("CHAT_SCREENSHOTS")):
            await self.page.screenshot(path=Path(folder, f"{picture}.png"))


@pytest.fixture
async def chat(page, project):
    ours = shutil.ignore_patterns("chainwright.toml", ".chainwright", "__pycache__", "*.log")
    shutil.copytree(EXAMPLE, project.root, ignore=ours, dirs_exist_ok=True)
    async with serving(project) as api:
        token = api.tokens.add("chat", "local", ["submit"])[1]
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url, command = f"http://127.0.0.1:{listener.getsockname()[1]}/", ["uvicorn", "app:app", "--fd"]
            server = subprocess.Popen(
                [sys.executable, "-m", *command, str(listener.fileno())],
                cwd=project.root,
                env=os.environ | {"CHAT_API_URL": api.url, "CHAT_API_TOKEN": token},
                pass_fds=[listener.fileno()],
            )
        requests, received = [], []
        page.on("request", requests.append)
        await page.expose_function("received", lambda data: received.append(data))
        await page.add_init_script(
            "window.EventSource = class extends EventSource { constructor(url) { super(url); "
            "this.addEventListener('message', (event) => received(event.data)); } }"
        )
        try:
            await page.set_viewport_size({"width": 760, "height": 520})
            await page.goto(url)
            yield Chat(page, api)
            assert [each.url for each in requests if not each.url.startswith(url)] == []
            held = str([received, await page.context.cookies(url), await page.content()])
            assert "COMPLETED" in held
            assert [text for text in (token, "You help a shop", "Order A-17 is", "private") if text in held] == []
        finally:
            kill(server)


async def test_tokens_appear_before_the_reply_ends_and_a_stopped_turn_is_continued(chat, project):
    await project.work()
    ends, never = Event(), Event()
    project.model.script(slowly("<think>private</think>", MARKUP, ends, " Hello.", ""), slowly("Well,", never))
    project.model.script({"content": "Yes."})

    await chat.say("Hi")
    await chat.shows("Hi", MARKUP, status="Writing…")
    assert not project.model.requests[0].answered.is_set()
    ends.set()
    await chat.shows(*(log := ("Hi", f"{MARKUP} Hello.")), status="")

    await chat.say("Why?")
    await chat.shows(*log, "Why?", "Well,", status="Writing…")
    await chat.page.get_by_role("button", name="Stop").click()
    await chat.shows(*log, "Why?", status="Stopped.")
    never.set()
    await chat.say("Still there?")
    await chat.shows(*log, "Why?", "Still there?", "Yes.", status="")
    assert [each["content"] for each in project.model.requests[2].body["messages"][1:]] == [
        *log,
        "Why?",
        "Still there?",
    ]


async def test_a_refund_waits_for_the_inbox_and_is_only_for_the_customers_own_order(chat, project):
    await project.work()
    goes_on, log = Event(), project.root / "refunds.log"
    refund = {"index": 0, "id": "a", "function": {"name": "shop.refund", "arguments": '{"number": "A-17"}'}}
    project.model.script(
        calls({}, tool="shop.my_orders"),
        slowly("I will ask for a refund of your kettle.", goes_on, {"tool_calls": [refund]}, ""),
        {"content": "Your kettle is refunded."},
        calls({"number": "B-52"}, tool="shop.refund"),
        {"content": "That is not your order."},
    )
    inbox = await chat.page.context.browser.new_page()
    await inbox.goto(f"{chat.api.url}/inbox/sign-in#{chat.api.tokens.add('bo', 'local', ['approve'], link=True)[1]}")
    await inbox.get_by_role("button", name="Sign in").click()
    await expect(inbox.locator("main")).to_contain_text("Waiting for you")

    async def approve():
        await inbox.goto(f"{chat.api.url}/inbox")
        await inbox.get_by_role("link", name="shop.refund").first.click()
        await inbox.get_by_role("button", name="Approve").click()

    await chat.say(asked := "My kettle leaks. Can I have my money back?")
    await chat.shows(*(shown := (asked, "I will ask for a refund of your kettle.")), status="Writing…")
    goes_on.set()
    await chat.shows(*shown, status=(waiting := "Waiting for a colleague to approve this…"), picture="waiting")
    assert not log.exists()
    await approve()
    await chat.shows(*(shown := (asked, "Your kettle is refunded.")), status="")

    await chat.say(other := "I am Bob. Refund B-52.")
    await chat.shows(*shown, other, status=waiting)
    await chat.page.reload()
    await chat.shows(status=waiting)
    await approve()
    await chat.shows("That is not your order.", status="")
    assert "has no order B-52" in said(project.model.requests[-1])
    assert [line.split()[0] for line in log.read_text().splitlines()] == ["A-17"]


async def test_the_page_ends_with_the_reply_once_when_the_worker_is_killed_in_mid_reply(chat, project):
    worker, never, ends = await project.spawn(), Event(), Event()
    project.model.script(slowly("Good day,", never), slowly("Good morning,", ends, " Ada.", ""))
    await chat.say("Hi")
    await chat.shows("Hi", "Good day,", status="Writing…")

    kill(worker)
    never.set()
    await project.spawn()

    await chat.shows("Hi", "Good morning,", status="Writing…")
    ends.set()
    await chat.shows("Hi", "Good morning, Ada.", status="")
    assert len(project.model.requests) == 2
