"""The embedded server's web UI in a real browser: its owner reads the text, and other pages get nothing."""

import asyncio

import pytest
from playwright.async_api import async_playwright, expect

from chainwright.runtime.project import Project
from chainwright.runtime.settings import Settings
from chainwright.starter.embedded import EmbeddedServer
from support.builders import chain, chat, probe
from support.model_server import ModelServer
from support.project import TEST_WAIT_SECONDS, ProjectHarness, until


def long_text(word):
    return f"{word}-start {'filler ' * 200}{word}-end"


@pytest.fixture
async def site(tmp_path):
    with ModelServer() as model:
        project = ProjectHarness(tmp_path / "project", model)
        project.embedded = EmbeddedServer(Project(project.root), Settings())
        yield project
        await asyncio.to_thread(project.embedded.stop, 0)


@pytest.fixture
async def tab(chromium):
    expect.set_options(timeout=TEST_WAIT_SECONDS * 1_000)
    offline = "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", offline])
        page = await browser.new_page(viewport={"width": 1280, "height": 1000}, reduced_motion="reduce")
        page.set_default_timeout(TEST_WAIT_SECONDS * 1_000)
        yield page
        await browser.close()


async def open_run(tab, project, run, view=""):
    """Open a run's page. The UI resolves a link through Temporal's list, which lags."""

    async def is_listed():
        return run in [each.id for each in await project.client.runs()]

    await until(is_listed, "the run in the list")
    await tab.goto((await project.client.status(run)).url)
    await tab.get_by_role("tab", name=view or "Timeline").click()


async def test_the_owner_reads_long_values_as_text(site, tab):
    site.model.respond = lambda _: {"content": long_text("reply")}
    tasks = chat(prompt_template=long_text("prompt"), goto="note"), probe("note", args={"give": long_text("result")})
    run = await site.client.start(chain(*tasks), long_text("input"))
    assert (await site.result(run)).output == long_text("result")
    assert len(site.embedded.status().pages_pids) == 1

    await open_run(tab, site, run, "Event History")
    for word in ("input", "result"):
        await expect(tab.get_by_text(f"{word}-start").first).to_be_visible()
    await tab.get_by_text("call_model").first.click()
    for word in ("prompt", "reply"):
        await expect(tab.get_by_text(f"{word}-start").first).to_be_visible()
