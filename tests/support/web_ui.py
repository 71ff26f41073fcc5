"""Steps in the Temporal web UI, for Playwright."""

import re
from contextlib import suppress

from playwright.async_api import expect

from support.project import until


def panel(page, name="current-details"):
    return page.frame_locator(f"#user-metadata-{name}").locator("main")


async def open_tab(page, name):
    await page.get_by_role("tab", name=name).click()


async def choose(page, action):
    await page.get_by_role("button", name="More Actions").click()
    await page.get_by_role("menuitem", name=action).click()
    return page.locator("dialog[open]")


async def paste(page, form, text):
    await form.locator(".cm-content").click()
    await page.keyboard.press("ControlOrMeta+A")
    await page.keyboard.insert_text(text)
    await form.get_by_text("Encoding").click()


async def send_answer(page, text, *, worker=True):
    form = await choose(page, "Send a Signal")
    if worker:
        await form.get_by_role("button", name="Select a signal").click()
        await form.get_by_role("option", name="Custom").click()
    await form.locator("input#signal-name").fill("answer")
    await paste(page, form, text)
    await form.get_by_role("button", name="Submit").click()
    await expect(form).to_have_count(0)


async def refusal(project, run):
    async def refusals():
        return (await project.client.status(run)).refusals

    return (await until(refusals, "a refusal"))[-1]


async def listed(project, query, count=1):
    """Wait until Temporal lists the runs. Its list lags behind, and the UI resolves a link through it."""

    async def counted():
        return (await (await project.temporal()).count_workflows(query)).count == count

    await until(counted, query)


async def waiting(project, run):
    ask = await project.ask(run)
    await listed(
        project, f"WorkflowId = '{run}' AND ExecutionStatus = 'Running' AND ChainwrightWaitingFor = '{ask.kind}'"
    )
    return ask


async def open_run(page, project, run, tab=None):
    await listed(project, f"WorkflowId = '{run}' AND ExecutionStatus != 'ContinuedAsNew'")
    await page.goto((await project.client.status(run)).url)
    if tab:
        await open_tab(page, tab)


async def details_say(page, text):
    """Refresh Current Details until they have this text."""

    async def shown():
        await page.keyboard.press("r")
        with suppress(AssertionError):
            await expect(panel(page)).to_contain_text(text, timeout=3_000)
            return True

    await until(shown, f"Current Details to say {text!r}")


def row(page, label):
    """Return the Timeline's rows whose text matches this regular expression."""
    return page.locator("svg g[role=button]").filter(has_text=re.compile(label))
